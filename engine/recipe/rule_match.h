/* Finds which rule wins each module, and remarks on the rules that do nothing. */
#ifndef QUENCH_RECIPE_RULE_MATCH_H
#define QUENCH_RECIPE_RULE_MATCH_H

#include "engine/recipe/resolve.h"

/* Fills the resolution's winners and rules. */
enum quench_status rules_match(const struct quench_recipe *recipe, struct resolution *resolution,
                               struct notes *notes, struct quench_error *error);

#endif
