/* Which entry of an importance matrix belongs to which module. */
#ifndef QUENCH_FORMATS_IMATRIX_MATCHING_H
#define QUENCH_FORMATS_IMATRIX_MATCHING_H

#include "engine/base/notes.h"
#include "engine/formats/imatrix/reader.h"
#include "engine/formats/scheme.h"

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
