/* Whether a method can round to the schemes that it has been given. */
#ifndef QUENCH_RECIPE_CHECK_METHOD_H
#define QUENCH_RECIPE_CHECK_METHOD_H

#include "engine/recipe/resolve.h"

/* Whether only the data-free methods can round to the scheme, whatever the module. */
static inline bool scheme_needs_no_data(const struct scheme *scheme)
{
    return scheme->strided || scheme->byte_scales || scheme->byte_zeros;
}

/* Adds a refusal for the first module that it cannot. */
void method_check(const struct resolution *resolution, struct notes *notes);
/* Whether the output can have calibrated scales for its KV cache. If not, adds the refusal. */
bool method_check_cache(const struct resolution *resolution, struct notes *notes);

#endif
