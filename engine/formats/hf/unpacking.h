/* How one quant_method stores a module in safetensors. Each is a row of folder_reader.c's table. */
#ifndef QUENCH_FORMATS_HF_UNPACKING_H
#define QUENCH_FORMATS_HF_UNPACKING_H

#include "engine/base/json.h"
#include "engine/formats/plain.h"

/* A finished Hugging Face folder, open for reading as the weights of `model`. */
struct shelf {
    const struct quench_model *model;
    const char *path;
    const json_t *quantization; /* its quantization_config, or NULL */
    struct checkpoint checkpoint;
    void *details; /* the unpacking's */
};

/* Where a quantized module is. Only the unpacking knows what the first three members mean. */
struct shelved {
    int tensors[MODULE_MAX_PIECES]; /* of the checkpoint, or NONE */
    int bits, variant;
    struct input_grid inputs;
};

struct unpacking {
    const char *quant_method;
    /* Optional. Checks the config and may set the details, which free_details frees. */
    enum quench_status (*read_config)(struct shelf *shelf, struct quench_error *error);
    void (*free_details)(void *details);
    /*
     * Finds the tensors whose names start with `stem`, and checks all that read_rows relies on.
     * `found` comes with every tensor NONE, and tensors[0] stays so if the module is not quantized.
     */
    enum quench_status (*find)(const struct shelf *shelf, const struct quench_module *module,
                               const char *stem, struct shelved *found, struct quench_error *error);
    /* f32 [rows, columns]. Safe from several threads. */
    enum quench_status (*read_rows)(const struct shelf *shelf, const struct quench_module *module,
                                    const struct shelved *found, int64_t first_row, int64_t rows,
                                    float *values, struct quench_error *error);
};

static inline const struct tensor *shelf_tensor(const struct shelf *shelf, int tensor)
{
    return &shelf->checkpoint.tensors[tensor];
}

/* The tensor named `stem` and then `suffix`, or NONE. */
int shelf_find(const struct shelf *shelf, const char *stem, const char *suffix);
/* The same, for one that the module cannot do without. */
enum quench_status shelf_need(const struct shelf *shelf, const char *stem, const char *suffix,
                              int *tensor, struct quench_error *error);
/* Fails unless `fits`, saying that the tensor is not what the model calls for. */
enum quench_status shelf_require(const struct shelf *shelf, int tensor, bool fits,
                                 struct quench_error *error);
/* An optional I32 tensor that gives each column's group. */
enum quench_status shelf_find_column_groups(const struct shelf *shelf,
                                            const struct quench_module *module, const char *stem,
                                            const char *suffix, int *tensor,
                                            struct quench_error *error);
/* Fails if the config has something under `key`, which would say how the weights are rotated. */
enum quench_status shelf_refuse_rotation(const struct shelf *shelf, const char *key,
                                         struct quench_error *error);
/* Absent for NONE. */
struct position shelf_position(const struct shelf *shelf, int tensor);
/* Of a tensor that holds floats. */
enum element shelf_element(const struct shelf *shelf, int tensor);

bool tensor_has_shape(const struct tensor *tensor, int64_t rows, int64_t columns);
/* Whether its type is an enum element. */
bool tensor_holds_floats(const struct tensor *tensor);

#endif
