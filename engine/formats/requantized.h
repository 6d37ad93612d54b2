/* Tools that quantize an output of quench's again carry its recipe and manifest over, unchanged. */
#ifndef QUENCH_FORMATS_REQUANTIZED_H
#define QUENCH_FORMATS_REQUANTIZED_H

#include "engine/base/error.h"

/* Whether the folder or GGUF file has a manifest, and its tensors have other types than it says. */
enum quench_status output_is_requantized(const char *path, bool *requantized,
                                         struct quench_error *error);

#endif
