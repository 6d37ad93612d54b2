/* An importance matrix as an input, in either of llama.cpp's forms. Values are read when needed. */
#ifndef QUENCH_FORMATS_IMATRIX_H
#define QUENCH_FORMATS_IMATRIX_H

#include "engine/base/notes.h"
#include "engine/formats/gguf/names.h"
#include "engine/formats/scheme.h"

/* In the GGUF form, a weight's name with these gives its two tensors. */
#define IMATRIX_SUMS ".in_sum2"
#define IMATRIX_COUNTS ".counts"

/* The squared inputs of one GGUF tensor: a row for each expert, or one row. */
struct imatrix_entry {
    char name[GGUF_NAME_ROOM];
    int64_t offset, count;              /* f32 */
    int64_t tokens_offset, token_count; /* f32, one for each row; none in the legacy form */
};

/* {0} is a closed one. */
struct imatrix {
    struct file file;
    struct imatrix_entry *entries; /* sorted by name */
    int64_t count, capacity;
    char dataset[256]; /* the end of the name of its first text; empty if it does not say */
    int64_t chunks;
};

/* Reads names and sizes only. On failure nothing is left to close. */
enum quench_status imatrix_open(struct imatrix *imatrix, const char *path,
                                struct quench_error *error);
void imatrix_close(struct imatrix *imatrix);
/* Reads it all, and refuses a value that is negative or not finite. */
enum quench_status imatrix_scan(const struct imatrix *imatrix, uint64_t *fingerprint,
                                struct quench_error *error);

/* NULL if there is none. */
const struct imatrix_entry *imatrix_entry(const struct imatrix *imatrix, const char *name);
/* One row, of an arbitrary scale. *tokens is negative if the file does not tell. */
enum quench_status imatrix_read(const struct imatrix *imatrix, const struct imatrix_entry *entry,
                                int row, float *sums, int64_t width, int64_t *tokens,
                                struct quench_error *error);

/* ---- Which entry belongs to which module ---- */

/* Empty if GGUF has no name for the module. */
struct gguf_name imatrix_name(const struct quench_module *module);
/* Its own entry, or that of a matrix with the same input. NULL if there is none. */
const struct imatrix_entry *imatrix_find(const struct imatrix *imatrix,
                                         const struct quench_module *module);
/* False for the embedding, the head and others that llama-imatrix leaves out. */
bool imatrix_usually_has(const struct quench_module *module);
/* Refuses a file that is another model's, and warns of quantized modules that it lacks. */
void imatrix_review(const struct imatrix *imatrix, const struct qconfig *qconfig,
                    struct notes *notes);

#endif
