/* A model's tokenizer.json, loaded as a chain of filters. For one thread. */
#ifndef QUENCH_TEXT_TOKENIZER_H
#define QUENCH_TEXT_TOKENIZER_H

#include "engine/model/model.h"
#include "engine/text/tokenizer/added.h"
#include "engine/text/tokenizer/steps.h"
#include "engine/text/tokenizer/vocabulary.h"

/* Ends the message about a tokenizer that cannot be used. */
#define TOKENIZER_WAY_OUT "tokenize the text elsewhere and give JSONL rows of input_ids"

struct tokenizer {
    struct chain chain;             /* set its output, then feed it */
    struct start_tokens start, end; /* what the post-processor puts around a text */
    struct vocabulary vocabulary;
    bool byte_level;
    struct added_list raw, normalized; /* matched before and after the normalizers */

    /* As the files have them, for formats that store the tokenizer: */
    struct added_list listed;
    json_t *sections, *model; /* the small members of the top level, and of "model" */
    json_t *settings;         /* see tokenizer_settings_read */
    int64_t id_count;         /* added tokens included */
    bool amended;             /* other files add to tokenizer.json's added tokens, or change them */
    int64_t added_start, added_end; /* the bytes of that list; without one, just after the "{" */
};

/* Later failures of the chain go to `error` too. */
enum quench_status tokenizer_open(const struct quench_model *model, struct tokenizer **result,
                                  struct quench_error *error);
/*
 * Reads only the second group of members, and so takes any kind of tokenizer in little memory.
 * *result is NULL if the model has no tokenizer.json, and no other files that amount to one.
 */
enum quench_status tokenizer_inspect(const struct quench_model *model, struct tokenizer **result,
                                     struct quench_error *error);
void tokenizer_close(struct tokenizer *tokenizer);

/* Of an added token, or of the one that a setting such as "eos_token" names; else NO_TOKEN. */
int32_t tokenizer_added_id(const struct tokenizer *tokenizer, const char *text);
int32_t tokenizer_named_id(const struct tokenizer *tokenizer, const char *key);

/* The most RAM that opening and using it takes, from the size of its file. */
int64_t tokenizer_bytes(const struct quench_model *model);
/* The part of it for the tokenizer.json that is made in memory, where the model has none. */
int64_t tokenizer_conversion_bytes(const struct quench_model *model);

#endif
