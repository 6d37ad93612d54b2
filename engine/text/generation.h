/* A model's generation settings, with the special tokens of a merged adapter's tokenizer. */
#ifndef QUENCH_TEXT_GENERATION_H
#define QUENCH_TEXT_GENERATION_H

#include "engine/text/tokenizer.h"

#define GENERATION_CONFIG "generation_config.json"

/* Whether the tokenizer is an adapter's, so that the base's configs may name other tokens. */
bool generation_needs_tokens(const struct quench_model *model);
/*
 * In that case changes the ids in a config as transformers' Trainer does: the start and padding
 * tokens are replaced, and the end token goes before the others, or with `replace_end` in the place
 * of a single one. Sets *changed if it changes any.
 */
enum quench_status generation_align(const struct quench_model *model,
                                    const struct tokenizer *tokenizer, json_t *config,
                                    bool replace_end, bool *changed, struct quench_error *error);
/*
 * generation_config.json, aligned, with config.json's special ids where it has none. `tokenizer`
 * may be NULL. The caller releases the result, whatever the outcome.
 */
enum quench_status generation_read(const struct quench_model *model,
                                   const struct tokenizer *tokenizer, json_t **generation,
                                   struct quench_error *error);

#endif
