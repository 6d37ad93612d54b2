#include "engine/text/speller.h"

#include <string.h>
#include <utf8proc.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/tokenizer/bpe.h"

enum quench_status speller_open(struct speller *speller, const struct quench_model *model,
                                struct quench_error *error)
{
    int64_t size = model->info.vocabulary_size;
    *speller = (struct speller){.numbers = NEW(int32_t, size)};
    if (!speller->numbers)
        return FAIL_MEMORY(error);
    if (tokenizer_open(model, &speller->tokenizer, error) == QUENCH_FAILED)
        return QUENCH_FAILED;
    const struct tokenizer *tokenizer = speller->tokenizer;
    if (!tokenizer)
        return QUENCH_OK;
    for (int32_t i = 0; i < tokenizer->vocabulary.token_count; i++)
        if (tokenizer->vocabulary.tokens[i].id < size)
            speller->numbers[tokenizer->vocabulary.tokens[i].id] = i + 1;
    for (int32_t i = 0; i < tokenizer->listed.count; i++)
        if (tokenizer->listed.tokens[i].id < size)
            speller->numbers[tokenizer->listed.tokens[i].id] = -i - 1;
    for (int byte = 0; byte < 256; byte++)
        speller->bytes[bpe_character_of((uint8_t)byte)] = (int16_t)byte;
    return QUENCH_OK;
}

void speller_close(struct speller *speller)
{
    free(speller->numbers);
    tokenizer_close(speller->tokenizer);
}

static void append_bytes(const struct speller *speller, const char *text, int64_t length,
                         struct builder *out)
{
    if (!speller->tokenizer->byte_level && length == 6 && memcmp(text, "<0x", 3) == 0) {
        builder_append(out, &(char){(char)strtol((char[]){text[3], text[4], 0}, NULL, 16)}, 1);
        return;
    }
    for (int64_t at = 0, size; at < length; at += size) {
        int32_t code;
        size = max64(utf8proc_iterate((const uint8_t *)text + at, length - at, &code), 1);
        if (speller->tokenizer->byte_level && code >= 0 && code < COUNT_OF(speller->bytes))
            builder_append(out, &(char){(char)speller->bytes[code]}, 1);
        else
            builder_append(out, code == 0x2581 ? " " : text + at,
                           code == 0x2581 ? 1 : size); /* ▁ */
    }
}

bool speller_append(const struct speller *speller, int32_t id, struct builder *out)
{
    int32_t number = speller->numbers[id];
    if (number < 0) {
        const struct added_token *added = &speller->tokenizer->listed.tokens[-number - 1];
        builder_append(out, added->text, added->length);
        return added->special;
    }
    if (number > 0) {
        const struct vocabulary *vocabulary = &speller->tokenizer->vocabulary;
        const struct token *token = &vocabulary->tokens[number - 1];
        append_bytes(speller, vocabulary->spellings.text + token->start,
                     token[1].start - token->start, out);
    }
    return false;
}

bool speller_ending(const struct speller *speller, const int32_t *ids, int64_t count, char *text,
                    int64_t size)
{
    struct builder all = {0};
    for (int64_t i = 0; i < count; i++) {
        if (!speller->numbers[ids[i]])
            builder_format(&all, "<%d>", ids[i]);
        speller_append(speller, ids[i], &all);
    }
    int64_t start = max64(all.length - (size - 1), 0);
    while (start && start < all.length && (all.text[start] & 0xc0) == 0x80)
        start++;
    memset(text, 0, (size_t)size);
    for (int64_t i = start; i < all.length; i++)
        text[i - start] = (char)(all.text[i] ? all.text[i] : '?');
    free(all.text);
    return !all.failed;
}
