/*
 * share/architectures.jsonl: what the tests found out about each architecture of transformers, with
 * a line for each way of naming its tensors. share/doc/models.md describes the keys.
 */
#ifndef QUENCH_MODEL_VERIFIED_H
#define QUENCH_MODEL_VERIFIED_H

#include "engine/model/model.h"

/* An array of the lines for the model's model_type. NULL when memory runs out. */
json_t *verified_lines(const struct quench_model *model);

/* Whether the tests of its family vouch for its outputs, in place of the list. */
bool verified_as_family(const struct quench_model *model);

/* The first of config.json's architectures, or NULL. */
const char *model_class(const struct quench_model *model);
/* Whether the line is for the model's class, and for what its layers' names start with. */
bool verified_is_of_class(const json_t *line, const struct quench_model *model);
bool verified_is_of_stack(const json_t *line, const struct quench_model *model);

struct short_name {
    char text[LONGEST_TENSOR_NAME + 64];
};

/* "model.layers." */
struct short_name model_stack(const struct quench_model *model);
/* "mlp.experts.#.up_proj", of a module in a layer. */
struct short_name name_within_layer(const struct quench_module *module);

#endif
