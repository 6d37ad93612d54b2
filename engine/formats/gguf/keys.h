/* What the writers of an architecture's keys share. */
#ifndef QUENCH_FORMATS_GGUF_KEYS_H
#define QUENCH_FORMATS_GGUF_KEYS_H

#include "engine/formats/gguf/families.h"
#include "engine/formats/gguf/writer.h"

struct keys {
    struct gguf_writer *writer;
    const struct quench_model *model;
    const struct decoder *decoder;
    const struct gguf_family *family;
    int blocks; /* with the prediction layers, whose attention is as that of `full` */
    int full;   /* as gguf_full_layer gives it */
};

typedef int64_t layer_value(const struct keys *keys, int layer);

/* With a value for each of the file's blocks. */
void keys_put_list(const struct keys *keys, const char *key, enum gguf_kind kind, layer_value *of);
/* Those of any recurrent layers, indexers, residual streams and n-gram table. */
void keys_put_mixers(const struct keys *keys);

#endif
