#include "engine/text/preview.h"

#include <string.h>
#include <utf8proc.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/model.h"
#include "engine/text/tokenizer.h"
#include "engine/text/tokenizer/bpe.h"

enum { MOST_SAMPLES = 64, MOST_TOKENS = 2048 };

struct preview {
    struct quench_preview shown; /* first, so that one pointer is the other */
    struct quench_sample samples[MOST_SAMPLES];
    struct quench_token *tokens;
    struct builder texts; /* each terminated */
    struct notes notes;
};

struct speller {
    const struct tokenizer *tokenizer;
    int32_t *numbers; /* by id: a token's number plus one; below 0, an added token's; 0 for none */
    int16_t bytes[512]; /* by byte-level character */
};

static bool speller_open(struct speller *speller, const struct tokenizer *tokenizer, int64_t size)
{
    *speller = (struct speller){.tokenizer = tokenizer, .numbers = NEW(int32_t, size)};
    if (!speller->numbers || !tokenizer)
        return speller->numbers;
    for (int32_t i = 0; i < tokenizer->vocabulary.token_count; i++)
        if (tokenizer->vocabulary.tokens[i].id < size)
            speller->numbers[tokenizer->vocabulary.tokens[i].id] = i + 1;
    for (int32_t i = 0; i < tokenizer->listed.count; i++)
        if (tokenizer->listed.tokens[i].id < size)
            speller->numbers[tokenizer->listed.tokens[i].id] = -i - 1;
    for (int byte = 0; byte < 256; byte++)
        speller->bytes[bpe_character_of((uint8_t)byte)] = (int16_t)byte;
    return true;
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

/* Gives whether the token is a special one. */
static bool spell(const struct speller *speller, int32_t id, struct builder *out)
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

/* Moves what is waiting to `texts`, but for a last character that is not yet whole. */
static void move_whole_characters(struct builder *waiting, struct builder *texts)
{
    int64_t whole = waiting->length;
    if (whole > 0) {
        int32_t code;
        int64_t last = character_start(waiting->text, whole - 1);
        if (whole - last < 4 &&
            utf8proc_iterate((const uint8_t *)waiting->text + last, whole - last, &code) < 0)
            whole = last;
        for (int64_t i = 0; i < whole; i++)
            builder_append(texts, waiting->text[i] ? waiting->text + i : "?", 1);
        waiting->length -= whole;
        memmove(waiting->text, waiting->text + whole, (size_t)waiting->length);
    }
    builder_append(texts, "", 1);
}

static bool list_tokens(struct preview *preview, const struct samples *samples,
                        const struct speller *speller)
{
    int count = preview->shown.sample_count = (int)min64(samples->count, MOST_SAMPLES);
    struct quench_token *token = preview->tokens =
        NEW(struct quench_token, count * min64(samples->longest, MOST_TOKENS));
    struct builder waiting = {0};
    for (int i = 0; token && i < count; i++) {
        int64_t length = samples->starts[i + 1] - samples->starts[i];
        preview->samples[i] = (struct quench_sample){length, min64(length, MOST_TOKENS), token};
        waiting.length = 0;
        for (int64_t j = 0; j < preview->samples[i].token_count; j++, token++) {
            token->id = samples->ids[samples->starts[i] + j];
            token->special = spell(speller, token->id, &waiting);
            move_whole_characters(&waiting, &preview->texts);
        }
    }
    free(waiting.text);
    if (!token || waiting.failed || preview->texts.failed)
        return false;
    const char *text = preview->texts.text;
    for (struct quench_token *at = preview->tokens; at < token; at++, text += strlen(text) + 1)
        at->text = text;
    return true;
}

static enum quench_status describe(struct preview *preview, const struct quench_model *model,
                                   const struct samples *samples, struct quench_error *error)
{
    struct quench_preview *shown = &preview->shown;
    *shown = (struct quench_preview){samples->count,
                                     samples->starts[samples->count],
                                     samples->longest,
                                     samples->longest,
                                     .note_count = (int)preview->notes.count,
                                     .samples = preview->samples,
                                     .notes = preview->notes.items};
    for (int64_t i = 0; i < samples->count; i++)
        shown->shortest = min64(shown->shortest, samples->starts[i + 1] - samples->starts[i]);
    /* Rows of ids need no tokenizer, and are then shown as numbers. */
    struct tokenizer *tokenizer = NULL;
    if (tokenizer_open(model, &tokenizer, error) == QUENCH_FAILED)
        return QUENCH_FAILED;
    struct speller speller;
    bool listed = speller_open(&speller, tokenizer, model->info.vocabulary_size) &&
                  list_tokens(preview, samples, &speller);
    free(speller.numbers);
    tokenizer_close(tokenizer);
    return listed ? QUENCH_OK : FAIL_MEMORY(error);
}

enum quench_status preview_make(const struct quench_model *model,
                                const struct sample_request *request,
                                const struct quench_observer *observer,
                                struct quench_preview **result, struct quench_error *error)
{
    struct preview *preview = NEW(struct preview, 1);
    if (!preview)
        return FAIL_MEMORY(error);
    struct samples samples;
    enum quench_status status =
        samples_load(model, request, observer, &samples, &preview->notes, error);
    if (status == QUENCH_OK)
        status = describe(preview, model, &samples, error);
    samples_free(&samples);
    if (status == QUENCH_OK)
        *result = &preview->shown;
    else
        quench_preview_free(&preview->shown);
    return status;
}

void quench_preview_free(struct quench_preview *preview)
{
    struct preview *whole = (struct preview *)preview;
    if (!preview)
        return;
    free(whole->tokens);
    free(whole->texts.text);
    notes_free(&whole->notes);
    free(whole);
}
