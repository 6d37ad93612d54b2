/* transformers renames some modules as it loads them, and matches targets against its own names. */
#ifndef QUENCH_FORMATS_COMPRESSED_TENSORS_RENAMED_H
#define QUENCH_FORMATS_COMPRESSED_TENSORS_RENAMED_H

#include "engine/formats/scheme.h"

/* As targets_list, with those names added. */
json_t *targets_with_renamed(const struct qconfig *qconfig, int scheme);

#endif
