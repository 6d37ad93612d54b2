/* Reading a folder of safetensors files: headers up front, data by position. */
#ifndef QUENCH_MODEL_SAFETENSORS_H
#define QUENCH_MODEL_SAFETENSORS_H

#include "engine/base/file.h"

enum tensor_type {
    TENSOR_F32,
    TENSOR_BF16,
    TENSOR_F16,
    TENSOR_F64,
    TENSOR_F8_E4M3,
    TENSOR_F8_E5M2,
    TENSOR_F8_E8M0,
    TENSOR_BOOL,
    TENSOR_I8,
    TENSOR_U8,
    TENSOR_I16,
    TENSOR_U16,
    TENSOR_I32,
    TENSOR_U32,
    TENSOR_I64,
    TENSOR_U64,
    TENSOR_TYPE_COUNT
};

const char *tensor_type_name(enum tensor_type type); /* "BF16" */
int64_t tensor_type_bytes(enum tensor_type type);
bool tensor_type_is_float(enum tensor_type type);

enum { TENSOR_MAX_RANK = 6, LONGEST_TENSOR_NAME = 400, LONGEST_HEADER = 100 * 1000 * 1000 };

struct tensor {
    const char *name;
    enum tensor_type type;
    int rank;
    int64_t shape[TENSOR_MAX_RANK];
    int shard;      /* -1 when the tensor's data is not here */
    int origin;     /* in a view: the stored tensor that it is, or -1 if it must be decoded */
    int64_t offset; /* from the start of the shard's file */
    int64_t bytes;
};

int64_t tensor_elements(const struct tensor *tensor);

struct checkpoint {
    struct file *shards;
    int shard_count;
    struct tensor *tensors; /* sorted by name */
    int tensor_count;
    char *names;               /* holds every tensor's name */
    struct running_hash *hash; /* see fingerprint.h */
    /* Of a view, which has no files: it lists a quantized checkpoint as if it were not. */
    const struct checkpoint *stored;
    int64_t table_bytes, opening_bytes; /* RAM held, and taken on top of that while opening */
};

/* The tensors as the files have them, which is what hashes and listings go by. */
static inline const struct checkpoint *checkpoint_stored(const struct checkpoint *checkpoint)
{
    return checkpoint->stored ? checkpoint->stored : checkpoint;
}

static inline bool checkpoint_decodes(const struct checkpoint *checkpoint, int tensor)
{
    return checkpoint->stored && checkpoint->tensors[tensor].origin < 0;
}

/* Checks the index, every header and every length. On failure nothing is left to close. */
enum quench_status checkpoint_open(const char *folder, struct checkpoint *checkpoint,
                                   struct quench_error *error);
/* The same for shards that are cut off after their headers. The tensors cannot be read. */
enum quench_status checkpoint_open_headers(const char *folder, struct checkpoint *checkpoint,
                                           struct quench_error *error);
/* One file of the folder, whatever its name. */
enum quench_status checkpoint_open_file(const char *folder, const char *name,
                                        struct checkpoint *checkpoint, struct quench_error *error);
void checkpoint_close(struct checkpoint *checkpoint);
/* The tensor's index, or -1. */
int checkpoint_find(const struct checkpoint *checkpoint, const char *name);
/* The same, and quicker when the name sorts close to tensor `near`. */
int checkpoint_find_near(const struct checkpoint *checkpoint, const char *name, int near);
/* Raw bytes, from `offset` inside the tensor. Every read of a source must come through here. */
enum quench_status checkpoint_read(const struct checkpoint *checkpoint, int tensor, int64_t offset,
                                   void *bytes, int64_t count, struct quench_error *error);
/* `count` elements from element `first` of a floating-point tensor, widened. No scales. */
enum quench_status checkpoint_read_floats(const struct checkpoint *checkpoint, int tensor,
                                          int64_t first, float *values, int64_t count,
                                          struct quench_error *error);

#endif
