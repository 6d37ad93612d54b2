/*
 * Rotated weights, under the keys "prism.hadamard.". A listed matrix is stored as W D S, and
 * llama.cpp turns its input to match. A listed embedding's rows are turned back after the lookup.
 */
#ifndef QUENCH_FORMATS_GGUF_ROTATION_H
#define QUENCH_FORMATS_GGUF_ROTATION_H

#include "engine/base/notes.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/writer.h"

#define GGUF_ROTATION "prism.hadamard."

/* Fills the like member of struct container. */
enum quench_status gguf_rotation_block(const struct quench_model *model, int64_t *block,
                                       struct quench_error *error);
void gguf_review_rotation(const struct qconfig *qconfig, struct notes *notes);
/* Nothing, unless some of the output's contents are rotated. */
void gguf_put_rotation(struct gguf_writer *writer, const struct qconfig *qconfig,
                       const struct content *contents, int64_t count);

static inline bool gguf_is_rotated(const struct gguf *gguf)
{
    return gguf_key(gguf, GGUF_ROTATION "version");
}

/* What a file's keys say. {0} is a closed one. */
struct gguf_rotation {
    struct hadamard *of_tensors; /* NULL if the file is not rotated */
    int8_t *signs;
    bool grouped_values; /* a rotated ssm_out has its columns in the source's order */
    int64_t table_bytes;
};

/* Close it whatever the outcome. */
enum quench_status gguf_rotation_open(struct gguf_rotation *rotation, const struct gguf *gguf,
                                      struct quench_error *error);
void gguf_rotation_close(struct gguf_rotation *rotation);

static inline struct hadamard gguf_rotation_of(const struct gguf_rotation *rotation,
                                               const struct gguf *gguf,
                                               const struct gguf_tensor *tensor)
{
    return rotation->of_tensors ? rotation->of_tensors[tensor - gguf->tensors]
                                : (struct hadamard){0};
}

#endif
