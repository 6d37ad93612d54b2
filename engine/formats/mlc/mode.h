/* MLC's schemes, which it calls modes, and what it demands of a model and a recipe. */
#ifndef QUENCH_FORMATS_MLC_MODE_H
#define QUENCH_FORMATS_MLC_MODE_H

#include "engine/base/notes.h"
#include "engine/formats/scheme.h"

/* In any letter case; NULL if there is none. */
const struct scheme *mlc_mode_find(const char *name);
/* The one mode of a qconfig; of one that is refused, any. */
const struct scheme *mlc_mode_of(const struct qconfig *qconfig);

/* These fill the members of struct container that have the same names. */
extern const char *const mlc_usual_schemes[];
enum quench_status mlc_parse_scheme(const struct quench_model *model, const char *text,
                                    struct scheme *scheme, struct quench_error *error);
enum quench_status mlc_name_scheme(struct scheme *scheme, struct quench_error *error);
enum quench_status mlc_accepts(const struct quench_model *model, int module,
                               const struct scheme *scheme, struct quench_error *error);
enum quench_status mlc_accepts_all(const struct qconfig *qconfig, struct quench_error *error);
void mlc_review(const struct qconfig *qconfig, struct notes *notes);

#endif
