/* Where a model comes from, as far as its path and the front matter of its card tell. */
#ifndef QUENCH_AUDIT_ORIGIN_H
#define QUENCH_AUDIT_ORIGIN_H

#include "engine/formats/imatrix.h"

/*
 * The card's license, license_name, license_link and pipeline_tag as strings, and its language,
 * tags and base_model as lists of them, less any local path. Empty if the folder has no card that
 * can be read, and NULL when memory runs out.
 */
json_t *origin_front_matter(const char *folder);
/* Where the YAML between the two lines of "---" starts, and *end after it; NULL if there is none.
 */
const char *front_matter_find(const char *card, const char **end);

/* The keys that llama.cpp's converter and quantizer record it in. `imatrix` may be a closed one. */
json_t *origin_gguf_keys(const struct qconfig *qconfig, bool calibrated,
                         const struct imatrix *imatrix);

#endif
