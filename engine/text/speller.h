/* From token ids back to text, for a person to read. */
#ifndef QUENCH_TEXT_SPELLER_H
#define QUENCH_TEXT_SPELLER_H

#include "engine/text/tokenizer.h"

struct speller {
    struct tokenizer *tokenizer; /* NULL if the model has none that works: rows of ids need none */
    int32_t *numbers; /* by id: a token's number plus one; below 0, an added token's; 0 for none */
    int16_t bytes[512]; /* by byte-level character */
};

/* Close it whatever the outcome. */
enum quench_status speller_open(struct speller *speller, const struct quench_model *model,
                                struct quench_error *error);
void speller_close(struct speller *speller);

/* Appends the token's bytes, and gives whether it is a special one. */
bool speller_append(const struct speller *speller, int32_t id, struct builder *out);
/* As much of the tokens' end as fits; without a tokenizer, as numbers. False if memory runs out. */
bool speller_ending(const struct speller *speller, const int32_t *ids, int64_t count, char *text,
                    int64_t size);

#endif
