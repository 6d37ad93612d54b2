/* Gathers the added tokens from all of a tokenizer's files, as transformers does. */
#ifndef QUENCH_TEXT_TOKENIZER_ADDED_FILES_H
#define QUENCH_TEXT_TOKENIZER_ADDED_FILES_H

#include "engine/text/tokenizer.h"

/*
 * Fills `listed`, `id_count` and `amended` of a tokenizer that has its settings. The scanner is
 * that of tokenizer.json, and the two places are on line 0 if that lacks them.
 */
enum quench_status added_files_read(struct tokenizer *tokenizer, const struct quench_model *model,
                                    struct scanner *scanner, struct text_position added_tokens,
                                    struct text_position vocab);

#endif
