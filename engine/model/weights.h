/*
 * The one way to read weights. A source is a checkpoint, a finished output, or a wrapper around
 * another source: FP8 scales, an adapter, an output that is being written. Modules and tensors are
 * numbered as in `model`. Every source is safe from several threads.
 */
#ifndef QUENCH_MODEL_WEIGHTS_H
#define QUENCH_MODEL_WEIGHTS_H

#include "engine/base/error.h"
#include "kernels/input_grid.h"

/* A wrapper leaves NULL what it passes on to `inner` unchanged. */
struct weight_source {
    const struct quench_model *model;
    const struct weight_source *inner;
    const void *context;
    enum quench_status (*read_rows)(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error);
    enum quench_status (*read_floats)(const struct weight_source *source, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error);
    struct input_grid (*input_grid)(const struct weight_source *source, int module);
};

/* `values` has room for the rows in f32. They come in a type that holds them exactly, *type. */
enum quench_status weights_read_rows(const struct weight_source *source, int module,
                                     int64_t first_row, int64_t rows, void *values,
                                     enum element *type, struct quench_error *error);
enum quench_status weights_read_f32_rows(const struct weight_source *source, int module,
                                         int64_t first_row, int64_t rows, float *values,
                                         struct quench_error *error);
/* Elements of any floating-point tensor, in storage order. */
enum quench_status weights_read_floats(const struct weight_source *source, int tensor,
                                       int64_t first, float *values, int64_t count,
                                       struct quench_error *error);
/* The whole of a small tensor: a norm's weights, a bias, a convolution's kernel. */
enum quench_status weights_read_tensor(const struct weight_source *source, int tensor,
                                       float *values, struct quench_error *error);
/* The grid to which a server rounds the module's inputs. */
struct input_grid weights_input_grid(const struct weight_source *source, int module);

/* The model's safetensors, as they are stored. */
struct weight_source weights_of_checkpoint(const struct quench_model *model);
/* The same with FP8 tensors multiplied by their block scales. */
struct weight_source weights_with_block_scales(const struct weight_source *stored);

/* In place: `values` has room for `count` floats and starts with `count` elements. */
void floats_widen(void *values, enum element type, int64_t count);

#endif
