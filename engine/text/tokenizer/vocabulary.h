/* The two tables of a BPE model: tokens by spelling, and merges by pair. */
#ifndef QUENCH_TEXT_TOKENIZER_VOCABULARY_H
#define QUENCH_TEXT_TOKENIZER_VOCABULARY_H

#include "engine/text/scanner.h"

enum { NO_TOKEN = -1 };

struct token {
    uint32_t start; /* in `spellings`; it ends where the next token starts */
    int32_t id;
};

struct merge {
    int32_t left, right, result;
};

/* Open addressing: a slot holds an item's number plus one, or 0. */
struct slots {
    uint32_t *items;
    uint32_t count;
};

struct vocabulary {
    struct builder spellings;
    struct token *tokens; /* [token_count + 1] */
    struct merge *merges; /* by rank */
    int64_t token_count, merge_count;
    int64_t longest; /* spelling, in bytes */
    struct slots token_slots, merge_slots;
};

/* Each reads the value that the scanner stands at. Tokens come first. */
enum quench_status vocabulary_read_tokens(struct vocabulary *vocabulary, struct scanner *scanner);
enum quench_status vocabulary_read_merges(struct vocabulary *vocabulary, struct scanner *scanner);
/* Makes tokens that were put in by other means findable. False when memory runs out. */
bool vocabulary_index(struct vocabulary *vocabulary);
void vocabulary_free(struct vocabulary *vocabulary);

/* The id, or NO_TOKEN. */
int32_t vocabulary_find(const struct vocabulary *vocabulary, const char *text, int64_t length);
/* The rank of the merge of two ids, or -1. */
int64_t vocabulary_rank(const struct vocabulary *vocabulary, int32_t left, int32_t right);

#endif
