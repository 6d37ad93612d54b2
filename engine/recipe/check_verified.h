/* Whether an output is of a kind that the tests have seen load. */
#ifndef QUENCH_RECIPE_CHECK_VERIFIED_H
#define QUENCH_RECIPE_CHECK_VERIFIED_H

#include "engine/recipe/resolve.h"

/* Fills resolution->unverified, and warns of it. */
void verified_check(struct resolution *resolution, struct notes *notes);

#endif
