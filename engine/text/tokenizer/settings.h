/* What a model says about its tokenizer outside tokenizer.json. */
#ifndef QUENCH_TEXT_TOKENIZER_SETTINGS_H
#define QUENCH_TEXT_TOKENIZER_SETTINGS_H

#include "engine/model/model.h"
#include "engine/text/scanner.h"

/* Has `read` go through one of the model's files, if it is there. See model_file_folder. */
enum quench_status model_file_scan(const struct quench_model *model, const char *name,
                                   scanner_visit *read, void *context, struct quench_error *error);
/* The same for text that stands for a file. */
enum quench_status text_scan(const char *name, const struct builder *text, scanner_visit *read,
                             void *context, struct quench_error *error);
/* The same for a small JSON file as a tree, which the caller releases; NULL if it is not there. */
enum quench_status model_file_tree(const struct quench_model *model, const char *name,
                                   json_t **tree, struct quench_error *error);

/*
 * Adds the tokenizer's settings to the object, each as the file that transformers prefers has it:
 * chat_template, the named and the extra special tokens, and a few switches. Files may be absent.
 * added_tokens_decoder, which can be large, is only marked as true.
 */
enum quench_status tokenizer_settings_read(const struct quench_model *model, json_t *settings,
                                           struct quench_error *error);
/* The text of a token that is given as a string or as an object; else NULL. */
const char *tokenizer_token_text(const json_t *token);

#endif
