/* compressed-tensors' config groups, as llm-compressor's modifiers and its checkpoints hold them.
 */
#ifndef QUENCH_RECIPE_IMPORT_CONFIG_GROUPS_H
#define QUENCH_RECIPE_IMPORT_CONFIG_GROUPS_H

#include "engine/recipe/import/translation.h"

/* Whether the object has a `scheme` or `config_groups`. */
bool has_config_groups(const json_t *section);
/*
 * `sections` is an array of such objects, each with its own `ignore`. Where several claim a module,
 * the first has it.
 */
void translate_config_groups(struct translation *translation, const json_t *sections);

/* The library's schemes under quench's names, or the nearest. Empty for unquantized weights. */
struct scheme_name translate_preset(struct translation *translation, const char *preset);
/* `format` is the one for groups that name none; it may be NULL. */
struct scheme_name translate_group(struct translation *translation, const json_t *group,
                                   const char *format);
/* The section's kv_cache_scheme, if it has one. */
void translate_kv_cache(struct translation *translation, const json_t *section);

#endif
