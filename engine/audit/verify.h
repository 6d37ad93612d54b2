/* One checking of an output against its manifest. A fault is noted, and the checking goes on. */
#ifndef QUENCH_AUDIT_VERIFY_H
#define QUENCH_AUDIT_VERIFY_H

#include "engine/audit/manifest.h"

struct verifying {
    const char *path;
    const struct quench_model *source; /* optional */
    const struct quench_observer *observer;
    struct output_doc doc;
    json_t *manifest; /* NULL if there is no usable one */
    bool requantized; /* so the manifest tells only where the weights came from */
    struct notes notes;
    struct quench_verdict *verdict;
};

#define FAULT(verifying, ...) notes_add(&(verifying)->notes, QUENCH_REFUSAL, __VA_ARGS__)

/* That they are all there, finite, and account for the source's. */
enum quench_status verify_tensors(struct verifying *verifying, struct quench_error *error);
enum quench_status verify_source(struct verifying *verifying, struct quench_error *error);
struct disagreement {
    int count;
    char first[LONGEST_TENSOR_NAME];
};

/* Decodes an output, and counts the tensors that cannot have been rounded from the model's. */
enum quench_status verify_values(const char *path, const struct quench_model *model,
                                 const struct quench_observer *observer, struct disagreement *found,
                                 struct quench_error *error);

#endif
