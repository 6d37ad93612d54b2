#include "engine/text/tokenizer/vocabulary.h"

#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"

static uint32_t *first_slot(const struct slots *slots, uint64_t hash)
{
    return slots->items + (((hash >> 32) * slots->count) >> 32);
}

static uint32_t *next_slot(const struct slots *slots, uint32_t *slot)
{
    return slot + 1 == slots->items + slots->count ? slots->items : slot + 1;
}

/* The slot that holds the token, or the empty one where it belongs. */
static uint32_t *token_slot(const struct vocabulary *vocabulary, const char *text, int64_t length)
{
    uint32_t *slot = first_slot(&vocabulary->token_slots, hash_bytes(0, text, length));
    for (; *slot; slot = next_slot(&vocabulary->token_slots, slot)) {
        const struct token *token = &vocabulary->tokens[*slot - 1];
        if (token[1].start - token->start == length &&
            memcmp(vocabulary->spellings.text + token->start, text, (size_t)length) == 0)
            break;
    }
    return slot;
}

static uint32_t *merge_slot(const struct vocabulary *vocabulary, int32_t left, int32_t right)
{
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    uint32_t *slot = first_slot(&vocabulary->merge_slots, random_next(&pair));
    for (; *slot; slot = next_slot(&vocabulary->merge_slots, slot)) {
        const struct merge *merge = &vocabulary->merges[*slot - 1];
        if (merge->left == left && merge->right == right)
            break;
    }
    return slot;
}

int32_t vocabulary_find(const struct vocabulary *vocabulary, const char *text, int64_t length)
{
    uint32_t item = length > 0 ? *token_slot(vocabulary, text, length) : 0;
    return item ? vocabulary->tokens[item - 1].id : NO_TOKEN;
}

int64_t vocabulary_rank(const struct vocabulary *vocabulary, int32_t left, int32_t right)
{
    return (int64_t)*merge_slot(vocabulary, left, right) - 1;
}

bool vocabulary_index(struct vocabulary *vocabulary)
{
    struct slots *slots = &vocabulary->token_slots;
    slots->count = (uint32_t)(2 * vocabulary->token_count + 1);
    slots->items = NEW(uint32_t, slots->count);
    for (uint32_t i = 0; slots->items && i < vocabulary->token_count; i++) {
        const struct token *token = &vocabulary->tokens[i];
        *token_slot(vocabulary, vocabulary->spellings.text + token->start,
                    token[1].start - token->start) = i + 1;
    }
    return slots->items;
}

/* ---- Reading: one pass counts and the next fills, so that no table is ever grown. ---- */

struct reading {
    struct vocabulary *vocabulary;
    int64_t count, key_bytes, done;
    struct builder pair;
};

static enum quench_status count_item(struct scanner *scanner, void *context)
{
    struct reading *reading = context;
    reading->count++;
    reading->key_bytes += scanner->key.length;
    return scanner_skip(scanner);
}

static enum quench_status measure(struct reading *reading, struct scanner *scanner, char bracket,
                                  struct slots *slots)
{
    struct text_position start = scanner->at;
    TRY(scanner_each(scanner, bracket, count_item, reading));
    scanner->at = start;
    slots->count = (uint32_t)(2 * reading->count + 1);
    slots->items = NEW(uint32_t, slots->count);
    return slots->items ? QUENCH_OK : FAIL_MEMORY(scanner->error);
}

static enum quench_status count_again(struct reading *reading, struct scanner *scanner)
{
    if (reading->done++ == reading->count)
        return scanner_fail(scanner, "the file changed while it was being read: try again");
    return QUENCH_OK;
}

static enum quench_status read_token(struct scanner *scanner, void *context)
{
    TRY(count_again(context, scanner));
    struct vocabulary *vocabulary = ((struct reading *)context)->vocabulary;
    struct token *token = &vocabulary->tokens[vocabulary->token_count];
    const struct builder *key = &scanner->key;
    TRY(scanner_id(scanner, &token->id));
    if (key->length == 0)
        return QUENCH_OK;
    builder_append(&vocabulary->spellings, key->text, key->length);
    if (vocabulary->spellings.failed)
        return FAIL_MEMORY(scanner->error);
    token[1].start = (uint32_t)vocabulary->spellings.length;
    vocabulary->longest = max64(vocabulary->longest, key->length);
    *token_slot(vocabulary, key->text, key->length) = (uint32_t)++vocabulary->token_count;
    return QUENCH_OK;
}

enum quench_status vocabulary_read_tokens(struct vocabulary *vocabulary, struct scanner *scanner)
{
    struct reading reading = {.vocabulary = vocabulary};
    struct builder *spellings = &vocabulary->spellings;
    TRY(measure(&reading, scanner, '{', &vocabulary->token_slots));
    vocabulary->tokens = NEW(struct token, reading.count + 1);
    if (!vocabulary->tokens ||
        !RESERVE(spellings->text, spellings->capacity, reading.key_bytes + 1))
        return FAIL_MEMORY(scanner->error);
    return scanner_each(scanner, '{', read_token, &reading);
}

/* Reads "left right" or ["left", "right"] as the two joined. *cut is -1 for a version line. */
static enum quench_status read_pair(struct scanner *scanner, struct builder *pair, int64_t *cut)
{
    pair->length = 0;
    if (scanner_look(scanner) == '[') {
        TRY(scanner_expect(scanner, '['));
        TRY(scanner_string(scanner, pair));
        *cut = pair->length;
        TRY(scanner_expect(scanner, ','));
        TRY(scanner_string(scanner, pair));
        return scanner_expect(scanner, ']');
    }
    TRY(scanner_string(scanner, pair));
    if (pair->length >= 8 && memcmp(pair->text, "#version", 8) == 0)
        return QUENCH_OK;
    char *space = pair->length ? memchr(pair->text, ' ', (size_t)pair->length) : NULL;
    if (!space)
        return scanner_fail(scanner, "a merge is not two tokens; %s", scanner->advice);
    *cut = space - pair->text;
    memmove(space, space + 1, (size_t)(--pair->length - *cut));
    return QUENCH_OK;
}

static enum quench_status read_merge(struct scanner *scanner, void *context)
{
    struct reading *reading = context;
    struct vocabulary *vocabulary = reading->vocabulary;
    int64_t cut = -1;
    TRY(count_again(reading, scanner));
    TRY(read_pair(scanner, &reading->pair, &cut));
    if (cut < 0)
        return QUENCH_OK;
    int64_t length = reading->pair.length;
    const char *text = length ? reading->pair.text : "";
    struct merge merge = {vocabulary_find(vocabulary, text, cut),
                          vocabulary_find(vocabulary, text + cut, length - cut),
                          vocabulary_find(vocabulary, text, length)};
    if (merge.left == NO_TOKEN || merge.right == NO_TOKEN || merge.result == NO_TOKEN)
        return scanner_fail(scanner, "merge %lld names a token that the vocabulary lacks; %s",
                            (long long)reading->done, scanner->advice);
    vocabulary->merges[vocabulary->merge_count++] = merge;
    *merge_slot(vocabulary, merge.left, merge.right) = (uint32_t)vocabulary->merge_count;
    return QUENCH_OK;
}

enum quench_status vocabulary_read_merges(struct vocabulary *vocabulary, struct scanner *scanner)
{
    struct reading reading = {.vocabulary = vocabulary};
    TRY(measure(&reading, scanner, '[', &vocabulary->merge_slots));
    vocabulary->merges = NEW(struct merge, reading.count);
    if (!vocabulary->merges)
        return FAIL_MEMORY(scanner->error);
    enum quench_status status = scanner_each(scanner, '[', read_merge, &reading);
    free(reading.pair.text);
    return status;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    free(vocabulary->spellings.text);
    free(vocabulary->tokens);
    free(vocabulary->merges);
    free(vocabulary->token_slots.items);
    free(vocabulary->merge_slots.items);
}
