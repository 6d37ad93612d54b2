/* Floating-point data in a file, moved in bounded pieces. */
#ifndef QUENCH_FORMATS_PLAIN_H
#define QUENCH_FORMATS_PLAIN_H

#include "engine/formats/layout.h"
#include "engine/model/precision.h"

/* A place in an open file. A NULL file means "absent". */
struct position {
    const struct file *file;
    int64_t offset;
};

static inline struct position position_after(struct position position, int64_t bytes)
{
    position.offset += bytes;
    return position;
}

/* Stands for the file of a tensor of a source, whose bytes must come through checkpoint_read. */
struct tensor_file {
    struct file file;
    const struct checkpoint *checkpoint;
    int tensor;
};

/* Fills in `file`, and gives the start of the tensor, which only position_read can read. */
struct position position_of_tensor(struct tensor_file *file, const struct checkpoint *checkpoint,
                                   int tensor);
enum quench_status position_read(struct position from, void *bytes, int64_t count,
                                 struct quench_error *error);

/* Whether every value is finite once rounded to `type`. */
bool floats_fit(const float *values, enum element type, int64_t count);
enum quench_status floats_write(struct position to, enum element type, const float *values,
                                int64_t count, struct quench_error *error);
enum quench_status floats_read(struct position from, enum element type, float *values,
                               int64_t count, struct quench_error *error);

struct plain_matrix {
    struct position start;
    enum element type;
    int64_t columns;
    int64_t column_stride; /* in elements, when stored transposed; else 0 */
};

/* A module that is a 2-D tensor of its own, at `start`. */
struct plain_matrix plain_alone(const struct quench_model *model, int module, struct position start,
                                enum element type);
/* A module inside a tensor at `start` that is shaped as its source tensor is. */
struct plain_matrix plain_inside(const struct quench_model *model, int module,
                                 struct position start, enum element type);
/* From the first byte of the first `rows` rows to their last. */
struct piece plain_piece(const struct plain_matrix *matrix, int64_t rows);
/* How many rows of f32 make a convenient buffer. */
int64_t plain_batch_rows(int64_t columns);

enum quench_status plain_write_rows(const struct plain_matrix *matrix, int64_t first_row,
                                    int64_t rows, const float *values, struct quench_error *error);
/* As weights_read_rows. */
enum quench_status plain_read_rows(const struct plain_matrix *matrix, int64_t first_row,
                                   int64_t rows, void *values, enum element *type,
                                   struct quench_error *error);

#endif
