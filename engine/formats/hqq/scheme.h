/* HQQ's schemes by name, such as W4A16-g64 and W2A16-g16-axis0-qscale-qzero. */
#ifndef QUENCH_FORMATS_HQQ_SCHEME_H
#define QUENCH_FORMATS_HQQ_SCHEME_H

#include "engine/base/notes.h"
#include "engine/formats/hqq/slabs.h"

/* The shape of a module under a scheme that it accepts. It has no positions yet. */
struct slab_matrix hqq_matrix(const struct quench_module *module, const struct scheme *scheme);

/* These fill the members of struct container that have the same names. */
extern const char *const hqq_usual_schemes[];
enum quench_status hqq_parse_scheme(const struct quench_model *model, const char *text,
                                    struct scheme *scheme, struct quench_error *error);
enum quench_status hqq_name_scheme(struct scheme *scheme, struct quench_error *error);
enum quench_status hqq_accepts(const struct quench_model *model, int module,
                               const struct scheme *scheme, struct quench_error *error);
void hqq_review(const struct qconfig *qconfig, struct notes *notes);

#endif
