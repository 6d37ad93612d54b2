/* The filter that cuts added tokens out of the text, leftmost and longest first. */
#ifndef QUENCH_TEXT_TOKENIZER_ADDED_H
#define QUENCH_TEXT_TOKENIZER_ADDED_H

#include "engine/text/tokenizer/chain.h"

struct added_token {
    char *text;
    int64_t length;
    int32_t id;
    bool lstrip, rstrip; /* it swallows the white space on that side */
    bool single_word;    /* it counts only where no word touches it */
    bool normalized;     /* it is matched after the normalizers */
    bool special;
    bool unusable; /* a config only names it, and the embedding has no row for it: it stays text */
};

struct added_list {
    struct added_token *tokens;
    int64_t count, capacity;
};

/* Copies the text. An empty token is left out. */
enum quench_status added_list_append(struct added_list *list, struct added_token token,
                                     struct quench_error *error);
void added_list_free(struct added_list *list);

/* Rewrites each token as the chain so far would, which must consist of normalizers after its first.
 */
enum quench_status added_normalize(struct chain *chain, struct added_list *list);
/* Sorts the list, which must outlive the chain. */
enum quench_status added_add(struct chain *chain, struct added_list *list);

#endif
