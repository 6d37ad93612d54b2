/*
 * The one way to read weights. A source is a checkpoint, a finished output, or a wrapper around
 * another source: a quantized checkpoint's decoder, an adapter, an output that is being written.
 * Modules and tensors are numbered as in `model`. Every source is safe from several threads.
 */
#ifndef QUENCH_MODEL_WEIGHTS_H
#define QUENCH_MODEL_WEIGHTS_H

#include "engine/base/error.h"
#include "kernels/input_grid.h"

/* How a quantized source stores a module. */
struct source_scheme {
    char name[32]; /* "INT4-g32", "FP8-128x128", "MXFP4", "Q4_K" */
    struct grid grid;
    int64_t scale_rows; /* that share their scales; 0 for all */
    bool has_codes;     /* the grid says all: weights_read_codes works */
};

/* Rows as a method would leave them on the source's grid: see grid.h. */
struct code_rows {
    uint8_t *codes;
    float *scales, *zeros, *units;
};

/* Of a layer's keys and of its values, in a KV cache of FP8. 0 where they are not rounded. */
struct cache_scales {
    float of[2];
};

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
    enum quench_status (*read_codes)(const struct weight_source *source, int module,
                                     int64_t first_row, int64_t rows, struct code_rows to,
                                     struct quench_error *error);
    enum quench_status (*read_input_scale)(const struct weight_source *source, int module,
                                           struct input_grid *inputs, struct quench_error *error);
    struct cache_scales (*cache_scales)(const struct weight_source *source, int layer);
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
/* Of a module whose source_scheme has codes. No adapter is applied. */
enum quench_status weights_read_codes(const struct weight_source *source, int module,
                                      int64_t first_row, int64_t rows, struct code_rows to,
                                      struct quench_error *error);
/* The grid to which a server rounds the module's inputs. */
struct input_grid weights_input_grid(const struct weight_source *source, int module);
/* Completes that grid, where its scale is calibrated while the source is in use. */
enum quench_status weights_read_input_scale(const struct weight_source *source, int module,
                                            struct input_grid *inputs, struct quench_error *error);
struct cache_scales weights_cache_scales(const struct weight_source *source, int layer);

/* The model's safetensors, as they are stored. */
struct weight_source weights_of_checkpoint(const struct quench_model *model);

/* In place: `values` has room for `count` floats and starts with `count` elements. */
void floats_widen(void *values, enum element type, int64_t count);

#endif
