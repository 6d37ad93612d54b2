/* The schemes that quench writes as compressed-tensors, under the names of that library's presets.
 */
#ifndef QUENCH_FORMATS_COMPRESSED_TENSORS_SCHEMES_H
#define QUENCH_FORMATS_COMPRESSED_TENSORS_SCHEMES_H

#include "engine/formats/compressed_tensors/packed.h"

/* These fill the members of struct container that have the same names. */
extern const char *const compressed_usual_schemes[];
enum quench_status compressed_parse_scheme(const struct quench_model *model, const char *text,
                                           struct scheme *scheme, struct quench_error *error);
enum quench_status compressed_name_scheme(struct scheme *scheme, struct quench_error *error);
enum quench_status compressed_accepts(const struct quench_model *model, int module,
                                      const struct scheme *scheme, struct quench_error *error);

enum code_form compressed_form(const struct scheme *scheme);
/* As a config's `format` spells it. */
const char *compressed_format_name(const struct scheme *scheme);

#endif
