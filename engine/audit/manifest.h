/*
 * The manifest: JSON that says what became of the source's tensors and files, what the output
 * holds, and its checksums. Names are percent-encoded, so that any bytes survive. It is written a
 * piece at a time, and ends with a seal, the checksum of all before it.
 */
#ifndef QUENCH_AUDIT_MANIFEST_H
#define QUENCH_AUDIT_MANIFEST_H

#include "engine/audit/card.h"
#include "engine/audit/checksum.h"
#include "engine/base/string.h"

enum { MANIFEST_VERSION = 1 };

#define MANIFEST_SEAL "\"seal\": \""
/* Names the parts of a GGUF output, from 1, since their own names are the user's to change. */
#define MANIFEST_PART "part-"
#define MANIFEST_MMPROJ "mmproj"

#define FATE_KEPT "kept" /* a tensor, under its own name */
#define FATE_QUANTIZED "quantized"
#define FATE_SPLIT "split" /* fused experts, some or all of which are quantized */
#define FATE_DROPPED "dropped"

struct manifest {
    const struct output *output;
    struct output_doc doc;
    struct builder waiting;
    bool first; /* of the members of an object */
    struct reading reading;
    uint64_t fingerprint;      /* of the output, once finished: as file_set_add_output gives it */
    enum quench_status status; /* the first failure sticks */
    struct quench_error *error;
};

/* No manifest for a GGUF file of this qconfig is longer. */
int64_t manifest_room(const struct qconfig *qconfig, int64_t tensor_count);

/* What `verify --reference` compares. They are of the source without any adapter. */
struct source_hashes {
    uint64_t weights, tokenizer;
};

/* `path` is the output as doc_open takes it. Its other docs must be written already. */
void manifest_begin(struct manifest *manifest, const char *path, const struct output *output,
                    const struct doc_inputs *inputs, struct source_hashes source,
                    struct quench_error *error);
void manifest_add_module(struct manifest *manifest, int module,
                         const struct quench_module_result *result, uint64_t checksum);
/* Reads every file of the output, and closes the manifest. */
enum quench_status manifest_finish(struct manifest *manifest,
                                   const struct quench_observer *observer);

/* `name` is decoded. Any status but OK ends the walk and is returned. */
typedef enum quench_status member_visitor(void *context, const char *name, const json_t *value,
                                          struct quench_error *error);

/* The members of one section of the manifest. */
enum quench_status manifest_visit(const json_t *manifest, const char *section,
                                  member_visitor *visit, void *context, struct quench_error *error);
/* Whether the member is that checksum, in hexadecimal. */
bool checksum_is(const json_t *owner, const char *key, uint64_t checksum);

#endif
