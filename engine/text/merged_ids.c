#include "engine/text/merged_ids.h"

#include <inttypes.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/speller.h"

enum { REPLACEMENT = 0xfffd, BYTES_PER_KEY = 144 /* in a JSON object */ };
/* DeepSeek's code shields a lone space with this character, and so makes a space of it too. */
enum { SENTINEL = 0xe000 };

/* Unicode's White_Space. */
static bool is_space(int32_t point)
{
    utf8proc_category_t category = utf8proc_category(point);
    return (point >= '\t' && point <= '\r') || point == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static bool is_whole_text(const struct builder *text)
{
    int32_t point = 0;
    for (int64_t at = 0, size; at < text->length; at += size) {
        size = utf8proc_iterate((const uint8_t *)text->text + at, text->length - at, &point);
        if (size < 1 || point == REPLACEMENT)
            return false;
    }
    return true;
}

/* In lower case, with one space for each run of blanks, and none at the ends unless that is all. */
static void fold(const uint8_t *text, int64_t length, struct builder *key)
{
    int64_t end = 0, kept = 0;
    int32_t point, last = 0;
    for (int64_t at = 0; at < length; last = point) {
        at += utf8proc_iterate(text + at, length - at, &point);
        point = point == '\t' || point == '\r' || point == '\n' ? ' ' : utf8proc_tolower(point);
        if (point == ' ' && last == ' ')
            continue;
        kept++;
        uint8_t bytes[4];
        if (key->length || !is_space(point))
            builder_append(key, bytes,
                           utf8proc_encode_char(point == SENTINEL ? ' ' : point, bytes));
        end = is_space(point) ? end : key->length;
    }
    key->length = end;
    if (kept == 1 && last == ' ')
        builder_append(key, " ", 1);
}

/* Its text, in NFKD without marks and folded; or if it is a part of a character, its spelling. */
static void find_key(const struct speller *speller, int32_t id, struct builder *text,
                     struct builder *key)
{
    const struct vocabulary *vocabulary = &speller->tokenizer->vocabulary;
    text->length = key->length = 0;
    speller_append(speller, id, text);
    bool whole = is_whole_text(text);
    if (!whole && speller->numbers[id] > 0) {
        const struct token *token = &vocabulary->tokens[speller->numbers[id] - 1];
        builder_append(key, vocabulary->spellings.text + token->start,
                       token[1].start - token->start);
    } else if (whole && text->length) {
        uint8_t *plain = NULL;
        int64_t length = utf8proc_map((const uint8_t *)text->text, text->length, &plain,
                                      UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT | UTF8PROC_STRIPMARK);
        key->failed |= length < 0;
        fold(plain, length, key);
        free(plain);
    }
    if (!key->length && text->length)
        builder_append(key, text->text, text->length);
}

/* Numbers the keys in the order in which they first come. Returns their count, or -1. */
static int64_t merge(const struct speller *speller, int32_t *ids, int64_t count)
{
    struct builder text = {0}, key = {0};
    json_t *numbers = json_object();
    bool failed = !numbers;
    for (int32_t id = 0; id < count && !failed; id++) {
        find_key(speller, id, &text, &key);
        const char *bytes = key.length ? key.text : "";
        const json_t *known = json_object_getn(numbers, bytes, (size_t)key.length);
        ids[id] = known ? (int32_t)json_integer_value(known) : (int32_t)json_object_size(numbers);
        failed = text.failed || key.failed ||
                 (!known && json_object_setn_new_nocheck(numbers, bytes, (size_t)key.length,
                                                         json_integer(ids[id])));
    }
    int64_t merged = failed ? -1 : (int64_t)json_object_size(numbers);
    json_decref(numbers);
    free(text.text);
    free(key.text);
    return merged;
}

static enum quench_status load(struct quench_model *model, const struct speller *speller,
                               struct quench_error *error)
{
    struct decoder *decoder = model->decoder;
    if (!speller->tokenizer)
        return FAIL_INPUT(error,
                          "%s hashes tokens by their text, and has no tokenizer.json that quench "
                          "can read: download its own",
                          model->info.source);
    decoder->merged_ids = NEW(int32_t, decoder->vocabulary_size);
    int64_t count =
        decoder->merged_ids ? merge(speller, decoder->merged_ids, decoder->vocabulary_size) : -1;
    if (count < 0)
        return FAIL_MEMORY(error);
    if (count != decoder->merged_count)
        return FAIL_INPUT(error,
                          "the tokenizer of %s has %" PRId64 " tokens that read differently, and "
                          "its n-gram tables were trained on %" PRId64
                          " (engram_compressed_vocab_size): download the model's own tokenizer",
                          model->info.source, count, decoder->merged_count);
    model->table_bytes += decoder->vocabulary_size * (int64_t)sizeof *decoder->merged_ids;
    model->opening_bytes = max64(model->opening_bytes,
                                 tokenizer_bytes(model) + decoder->vocabulary_size * BYTES_PER_KEY);
    return QUENCH_OK;
}

enum quench_status merged_ids_load(struct quench_model *model, struct quench_error *error)
{
    if (!model->decoder || !model->decoder->merged_count || !model->info.has_weights)
        return QUENCH_OK;
    struct speller speller;
    enum quench_status status = speller_open(&speller, model, error);
    if (status == QUENCH_OK)
        status = load(model, &speller, error);
    speller_close(&speller);
    return status;
}
