/* Integer schemes by name: W4A16, W3A16-g64-asym, W8A8-channel. */
#ifndef QUENCH_FORMATS_INTEGER_SCHEME_H
#define QUENCH_FORMATS_INTEGER_SCHEME_H

#include "engine/formats/scheme.h"

/* Reads a name of either kind, A16 or A8, without judging or naming it. False if it is neither. */
bool integer_scheme_read(const struct quench_model *model, const char *text, struct scheme *scheme);

/* These fill the members of struct container that have the same names. Only A16 is parsed. */
extern const char *const integer_usual_schemes[];
enum quench_status integer_parse_scheme(const struct quench_model *model, const char *text,
                                        struct scheme *scheme, struct quench_error *error);
enum quench_status integer_name_scheme(struct scheme *scheme, struct quench_error *error);
enum quench_status integer_accepts(const struct quench_model *model, int module,
                                   const struct scheme *scheme, struct quench_error *error);

/* Limits that several formats have. Each refusal names `format`. */
enum quench_status integer_require_usual_group(const struct scheme *scheme, const char *format,
                                               int largest, struct quench_error *error);
/* Neither the embedding nor the head. */
enum quench_status integer_require_inner(const struct quench_module *module, const char *format,
                                         struct quench_error *error);
enum quench_status integer_require_one_group(const struct qconfig *qconfig, const char *format,
                                             struct quench_error *error);

#endif
