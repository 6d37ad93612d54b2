/* What the parts of a comparison and its exports share. */
#ifndef QUENCH_STORE_COMPARE_H
#define QUENCH_STORE_COMPARE_H

#include "engine/store/region.h"

/* The value of a difference for a run that has none. */
#define ABSENT "-"

/* On the comparison's first text; NaN if the run was not evaluated on that. */
double comparison_kl(const struct quench_comparison *comparison, int run);
/* As the run used it, or ABSENT. It knows what "best" and a default group size came to. */
const char *run_option(const struct quench_run *run, const struct quench_recipe *recipe,
                       const char *key);
/* Sets the differences of a comparison that has its runs. */
enum quench_status differences_find(struct quench_comparison *comparison, struct region *region,
                                    struct quench_error *error);

#endif
