/* Whether an output is of a kind that the tests have seen load. */
#ifndef QUENCH_RECIPE_CHECK_VERIFIED_H
#define QUENCH_RECIPE_CHECK_VERIFIED_H

#include "engine/recipe/resolve.h"

/* Fills resolution->unverified, and warns of it. `server` may be NULL. */
void verified_check(struct resolution *resolution, const char *server, struct notes *notes);

#endif
