/* The tensors of any checkpoint, under the names and in the types that its files give them. */
#ifndef QUENCH_FORMATS_CATALOG_H
#define QUENCH_FORMATS_CATALOG_H

#include "engine/formats/gguf/rotation.h"
#include "engine/formats/plain.h"

/* Reads start at a multiple of this, which every GGUF block divides, and take no more. */
enum { CATALOG_RUN = 1 << 18 };

enum catalog_kind { CATALOG_SAFETENSORS, CATALOG_GGUF, CATALOG_MLC, CATALOG_MLX };

/* {0} is a closed one. */
struct catalog {
    enum catalog_kind kind;
    int count;
    struct checkpoint checkpoint;
    struct gguf gguf;
    struct gguf_rotation rotation; /* which reading undoes */
};

struct catalog_entry {
    const char *name, *type;
    int rank;
    const int64_t *shape;
    int64_t elements, bytes;
    struct position start;
    bool floats; /* it can be read as numbers */
};

/* A folder of safetensors or of MLC shards, one safetensors file, or a GGUF file. */
enum quench_status catalog_open(struct catalog *catalog, const char *path,
                                struct quench_error *error);
void catalog_close(struct catalog *catalog);
/* In the order of their names. */
struct catalog_entry catalog_at(const struct catalog *catalog, int index);
/* The first whose name is not before `name`; the count if there is none. */
int catalog_seek(const struct catalog *catalog, const char *name);
enum quench_status catalog_read(const struct catalog *catalog, int index, int64_t first,
                                float *values, int64_t count, struct quench_error *error);

#endif
