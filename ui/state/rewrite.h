/* Turns "these modules get that scheme" into changes to a recipe's rules. */
#ifndef QUENCH_UI_REWRITE_H
#define QUENCH_UI_REWRITE_H

#include "engine/quench.h"
#include "ui/state/naming.h"

enum { MOST_BATCHES = 16 };

struct rewrite {
    const struct quench_model *model;
    const struct naming *naming;
    const struct quench_plan *plan; /* of the recipe as it is */
    uint8_t *batches;               /* for each module: 0 to leave it, else 1 + its batch */
    int batch_count;
    struct words schemes[MOST_BATCHES]; /* empty to ignore */
    struct text_list *generated; /* patterns written by edits, which later ones may reshape */
};

/* Routers are never quantized, so it does not matter which rules match them. */
bool rewrite_can_change(const struct quench_module *module);
/* NULL if it is kept or dropped. A head that is stored as the embedding has that one's. */
const char *rewrite_scheme_of(const struct quench_plan *plan, int module);
/*
 * Adds the modules that servers fuse with the chosen ones, or `by_tensor` only the experts that
 * are stacked with them, and removes those that cannot change.
 */
int rewrite_close_set(const struct quench_model *model, bool by_tensor, uint8_t *chosen);

/* As quench_plan_try. If it is to `narrow` the batch, those that cannot take the scheme leave it.
 */
enum quench_status rewrite_try(struct rewrite *rewrite, int batch, const char *scheme, bool narrow,
                               const struct quench_probe *probe, struct quench_trial *trial,
                               struct quench_error *error);
/* Sorts one batch into several, by the scheme one step up or down. False if there is no step. */
bool rewrite_step_bits(struct rewrite *rewrite, int direction, struct quench_error *error);

enum quench_status rewrite_apply(const struct rewrite *rewrite, struct quench_recipe *recipe,
                                 struct quench_error *error);

#endif
