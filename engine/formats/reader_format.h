/* A kind of checkpoint that reader.c can open. Each is a row of its table. */
#ifndef QUENCH_FORMATS_READER_FORMAT_H
#define QUENCH_FORMATS_READER_FORMAT_H

#include "engine/formats/reader.h"

/* The members do what reader.h and weights.h say of the like functions. */
struct reader_format {
    /* By a quick look. The first row that says yes opens the path. */
    bool (*recognises)(const char *path);
    /* Whatever this leaves in *state is closed, also after a failure. `path` outlives it. */
    enum quench_status (*open)(const char *path, const struct quench_model *model, void **state,
                               struct quench_error *error);
    void (*close)(void *state);
    int64_t (*table_bytes)(const void *state);
    enum quench_status (*read_rows)(const void *state, int module, int64_t first_row, int64_t rows,
                                    void *values, enum element *type, struct quench_error *error);
    enum quench_status (*read_vector)(const void *state, int tensor, float *values,
                                      struct quench_error *error);
    struct input_grid (*inputs)(const void *state, int module);        /* optional */
    struct cache_scales (*cache_scales)(const void *state, int layer); /* optional */
};

/* config.json and safetensors. Its quantized modules are read by a row of folder_reader.c. */
extern const struct reader_format folder_reader_format;
extern const struct reader_format gguf_reader_format;

#endif
