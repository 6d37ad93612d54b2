/* The stamp of a set of files and, if asked for, the hash of their contents. */
#ifndef QUENCH_AUDIT_FILE_SET_H
#define QUENCH_AUDIT_FILE_SET_H

#include "engine/audit/checksum.h"
#include "engine/base/stamp.h"

struct file_set {
    bool reads; /* else only the stamp is taken */
    struct reading reading;
    struct stamp stamp;
    uint64_t hash; /* a sum over the files, of their checksums keyed by their labels */
};

/* A file, or all in a folder. Anything else adds nothing, and is left for its reader to refuse. */
enum quench_status file_set_add(struct file_set *set, const char *path, const char *label,
                                struct quench_error *error);
/* Whether it holds a model's vocabulary, tokenizer config or chat template. */
bool is_tokenizer_file(const char *name);
/* Those files of a folder. Line endings and JSON's white space do not count. */
enum quench_status file_set_add_tokenizer(struct file_set *set, const char *folder,
                                          struct quench_error *error);
/* The weights and config of a folder or a GGUF file. The hash is then the output's fingerprint. */
enum quench_status file_set_add_output(struct file_set *set, const char *path,
                                       struct quench_error *error);
/* What a file adds to that fingerprint, given its name and checksum in a manifest. */
uint64_t output_fingerprint_part(const char *name, uint64_t checksum);

#endif
