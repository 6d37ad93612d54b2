/* Reading a GGUF file, whole or split: keys and tensor records up front, data by position. */
#ifndef QUENCH_FORMATS_GGUF_FILE_H
#define QUENCH_FORMATS_GGUF_FILE_H

#include "engine/base/file.h"
#include "engine/formats/gguf/types.h"

#define GGUF_MAGIC "GGUF"

enum { GGUF_VERSION = 3, GGUF_ALIGNMENT = 32, GGUF_MAX_RANK = 4, GGUF_NAME_ROOM = 64 };

/* The types of keys' values, under the numbers that files hold. */
enum gguf_kind {
    KIND_U8,
    KIND_I8,
    KIND_U16,
    KIND_I16,
    KIND_U32,
    KIND_I32,
    KIND_F32,
    KIND_BOOL,
    KIND_STRING,
    KIND_ARRAY,
    KIND_U64,
    KIND_I64,
    KIND_F64,
    KIND_COUNT
};

/* 0 for strings and arrays. */
int gguf_kind_bytes(enum gguf_kind kind);

/* Of an array only the first item is kept, and of a string the first 64 KiB. */
struct gguf_key {
    char *name;
    enum gguf_kind kind; /* of the value, or of the array's items */
    bool is_array;
    int64_t count;
    int64_t integer;                 /* of an integer or a bool */
    double real;                     /* of any number */
    char *text;                      /* NULL unless there is a string */
    int64_t text_offset, text_bytes; /* of all of that string, in the file */
    int64_t start, items, end;       /* in the file: its record, its first item, and what follows */
};

/* Sets `integer` and `real` from the stored bits of a number of the key's kind. */
void gguf_key_set_number(struct gguf_key *key, uint64_t bits);

struct gguf_tensor {
    char name[GGUF_NAME_ROOM];
    enum gguf_type type; /* in a file that was read, any number */
    int rank;
    int64_t shape[GGUF_MAX_RANK]; /* innermost first, and 1 past the rank */
    int part;
    int64_t offset; /* from the start of the part's file */
    int64_t bytes;
};

int64_t gguf_tensor_elements(const struct gguf_tensor *tensor);

/* Of a type that has traits. */
static inline int64_t gguf_tensor_bytes(const struct gguf_tensor *tensor)
{
    return gguf_run_bytes(tensor->type, tensor->shape[0], 0, gguf_tensor_elements(tensor));
}

/* {0} is a closed one. */
struct gguf {
    struct file *parts;
    int part_count;
    struct gguf_key *keys; /* of the first part */
    int64_t key_count;
    struct gguf_tensor *tensors; /* of all parts, sorted by name */
    int64_t tensor_count;
    int64_t table_bytes; /* RAM held */
};

/* Whether the file starts as a GGUF file does, or `path` stands for the parts of a split one. */
bool gguf_recognise(const char *path);
/*
 * `path` is a file, any part of a split one, or the name that its parts were derived from. Checks
 * that every tensor lies inside its file. On failure nothing is left to close.
 */
enum quench_status gguf_open(struct gguf *gguf, const char *path, struct quench_error *error);
void gguf_close(struct gguf *gguf);

/* Both give NULL if there is none. */
const struct gguf_key *gguf_key(const struct gguf *gguf, const char *name);
const struct gguf_tensor *gguf_tensor(const struct gguf *gguf, const char *name);
/* These give `absent` for a key that is missing or of another kind. */
int64_t gguf_integer(const struct gguf *gguf, const char *name, int64_t absent);
const char *gguf_text(const struct gguf *gguf, const char *name, const char *absent);

#endif
