/* A BPE tokenizer that is gathered from other files, and then spelled as a tokenizer.json. */
#ifndef QUENCH_TEXT_TOKENIZER_DRAFT_H
#define QUENCH_TEXT_TOKENIZER_DRAFT_H

#include "engine/text/tokenizer/vocabulary.h"

enum { DRAFT_MOST_TOKENS = 1 << 22, DRAFT_LONGEST_TOKEN = 1 << 12 };

enum piece_kind {
    PIECE_NORMAL,
    PIECE_INERT,   /* no merge gives it: a fallback byte, or padding */
    PIECE_ADDED,   /* cut out of the text before anything else is done */
    PIECE_SPECIAL, /* the same, and a control token */
};

struct piece_traits {
    float score; /* of the pairs that join to it, the highest is merged first */
    enum piece_kind kind;
};

/* Start from {.start = NO_TOKEN, .end = NO_TOKEN}. A lack of memory is reported by bpe_draft_spell.
 */
struct bpe_draft {
    struct vocabulary vocabulary;
    struct piece_traits *traits; /* for each token of the vocabulary */
    int64_t token_capacity, trait_capacity;
    struct builder merges; /* as JSON; if there are none, they follow from the scores */
    json_t *sections;      /* normalizer, pre_tokenizer and decoder */
    bool byte_level, ignore_merges;
    int32_t start, end; /* the ids that go around a text */
    int32_t unknown;    /* unless byte_level */
    bool failed;
};

enum quench_status bpe_draft_add(struct bpe_draft *draft, const char *text, int64_t length,
                                 int32_t id, struct piece_traits traits,
                                 struct quench_error *error);
/* `line` is two tokens and a space between them. */
void bpe_draft_add_merge(struct bpe_draft *draft, const char *line, int64_t length);

/* Before a pattern whose matches stay with the text that follows them. */
#define MERGED_WITH_NEXT "MergedWithNext "
/* Splits at each of the patterns, which end with NULL, and with `gpt2` then as GPT-2 does. */
void bpe_draft_split_bytes(struct bpe_draft *draft, const char *const *patterns, bool gpt2,
                           bool nfc, bool space_prefix);
/* As SentencePiece. `prefix` is Metaspace's prepend_scheme: "first", "always" or "never". */
void bpe_draft_mark_spaces(struct bpe_draft *draft, const char *prefix);

/* NO_TOKEN if there is no such token. Slow. */
int32_t bpe_draft_find(const struct bpe_draft *draft, const char *text);
enum quench_status bpe_draft_spell(struct bpe_draft *draft, struct builder *text,
                                   struct quench_error *error);
void bpe_draft_free(struct bpe_draft *draft);

#endif
