/* Sets of modules, as quantization configs name them. */
#ifndef QUENCH_FORMATS_HF_TARGETS_H
#define QUENCH_FORMATS_HF_TARGETS_H

#include "engine/formats/scheme.h"

/* Routed experts aside, the modules that a server fuses lie within this many places. */
enum { FUSED_REACH = 8 };

static inline bool stored_alike(const struct qconfig *qconfig, int a, int b)
{
    return qconfig->modules[a].action == qconfig->modules[b].action &&
           qconfig_scheme(qconfig, a) == qconfig_scheme(qconfig, b);
}

/*
 * Names and anchored "re:" patterns that match the modules of a scheme and no others. With NONE,
 * the unquantized ones, the embedding aside. NULL when memory runs out.
 */
json_t *targets_list(const struct qconfig *qconfig, int scheme);
/* The same set as bare patterns, which also match the names under which vLLM joins modules. */
json_t *targets_patterns(const struct qconfig *qconfig, int scheme);
/* The unquantized modules for a match by substring. A layer's experts, if all kept, are one name.
 */
json_t *targets_kept_names(const struct qconfig *qconfig);
/* The end of a module's name that all loaders share, however they nest the model. */
const char *targets_name_ending(const struct quench_model *model, const char *name);

/* The scheme of the first routed expert, else of the first module that has one, else NONE. */
int leading_scheme(const struct qconfig *qconfig);

/* Mixtral's w1, w3 and w2 are gate_proj, up_proj and down_proj to other tools. Else NULL. */
const char *expert_part_alias(const char *part);

/* Keys and values that a layer stores although it uses an earlier one's.  */
bool targets_is_unused(const struct quench_model *model, const struct quench_module *module);
/*
 * Adds the names under which servers also look a module up: Gemma 4's k_proj and v_proj, which some
 * layers lack, Muse's output_gate_proj, and those of the families that loaders rename. False when
 * memory runs out.
 */
bool targets_add_other_names(json_t *list, const struct qconfig *qconfig, int index);

#endif
