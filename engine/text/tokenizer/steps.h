/* Turns the small sections of tokenizer.json into filters. A NULL or null section is empty. */
#ifndef QUENCH_TEXT_TOKENIZER_STEPS_H
#define QUENCH_TEXT_TOKENIZER_STEPS_H

#include <jansson.h>

#include "engine/text/tokenizer/chain.h"

enum { MOST_START_TOKENS = 8 };

struct start_tokens {
    int32_t ids[MOST_START_TOKENS];
    int count;
};

/* A member that is a string, or `otherwise`. */
const char *steps_string(const json_t *object, const char *key, const char *otherwise);

enum quench_status steps_add_normalizer(struct chain *chain, const json_t *step);
/* Sets *byte_level if BPE is to see bytes rather than characters. */
enum quench_status steps_add_pre_tokenizer(struct chain *chain, const json_t *step,
                                           bool *byte_level);
/* What the post-processor puts before and after a text. */
enum quench_status steps_find_wrapping(const json_t *step, struct start_tokens *start,
                                       struct start_tokens *end, struct quench_error *error);

#endif
