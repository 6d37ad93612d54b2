/* Tokenizers that come without a tokenizer.json, each of which is turned into one. */
#ifndef QUENCH_TEXT_TOKENIZER_OTHER_FILES_H
#define QUENCH_TEXT_TOKENIZER_OTHER_FILES_H

#include "engine/text/tokenizer.h"
#include "engine/text/tokenizer/draft.h"

/* Appends the tokenizer.json that amounts to the model's model_vocabulary_file. */
enum quench_status tokenizer_convert(const struct quench_model *model, struct builder *text,
                                     struct quench_error *error);

/* Their readers. `settings` are those of tokenizer_settings_read. */
enum quench_status sentencepiece_read(struct bpe_draft *draft, const char *path,
                                      const json_t *settings, struct quench_error *error);
enum quench_status tekken_read(struct scanner *scanner, void *draft);
enum quench_status tiktoken_read(struct scanner *scanner, void *draft);

#endif
