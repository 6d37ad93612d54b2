/* `dynamic`, by which GPTQModel and vLLM learn of modules that differ from a config's scheme. */
#ifndef QUENCH_FORMATS_HF_DYNAMIC_H
#define QUENCH_FORMATS_HF_DYNAMIC_H

#include "engine/formats/scheme.h"

static inline json_int_t dynamic_group_size(const struct grid *grid)
{
    return grid->group ? grid->group : -1;
}

/*
 * Adds `dynamic` to a config that describes the scheme `leading`, if some linear is not stored so.
 * Returns the config, or frees it and returns NULL when memory runs out. It may be NULL already.
 */
json_t *dynamic_add(json_t *config, const struct qconfig *qconfig, int leading);

#endif
