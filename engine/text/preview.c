#include "engine/text/preview.h"

#include <string.h>
#include <utf8proc.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/model.h"
#include "engine/text/speller.h"

enum { MOST_SAMPLES = 64, MOST_TOKENS = 2048 };

struct preview {
    struct quench_preview shown; /* first, so that one pointer is the other */
    struct quench_sample samples[MOST_SAMPLES];
    struct quench_token *tokens;
    struct builder texts; /* each terminated */
    struct notes notes;
};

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
            token->special = speller_append(speller, token->id, &waiting);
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
    struct speller speller;
    enum quench_status status = speller_open(&speller, model, error);
    if (status == QUENCH_OK && !list_tokens(preview, samples, &speller))
        status = FAIL_MEMORY(error);
    speller_close(&speller);
    return status;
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
