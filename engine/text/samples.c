/* Cuts documents into windows as their ids arrive, and says what was amiss. */
#include "engine/text/samples.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/model.h"
#include "engine/text/default_text.h"
#include "engine/text/sources.h"

/* A source whose first chats are all refused is not read, or downloaded, to its end. */
enum { MOST_LEADING_REFUSALS = 20 };

struct cutter {
    const struct sample_request *request;
    struct corpus corpus;
    struct picker picker;
    struct notes *notes;
    bool at_hub, has_rows, has_ids;
};

/* A chat or a row of ids is one sample, however long. */
static bool takes_whole_rows(const struct cutter *cutter)
{
    return cutter->corpus.kind == DOCUMENT_IDS || cutter->corpus.kind == DOCUMENT_CHAT;
}

static void offer(struct cutter *cutter)
{
    struct picker *picker = &cutter->picker;
    picker->share->in_order =
        cutter->request->evaluation || cutter->at_hub || cutter->corpus.kind == DOCUMENT_IDS;
    picker_offer(picker);
    cutter->corpus.enough = picker->failed || (picker->share->in_order && !picker_has_room(picker));
}

static void add_id(void *context, int32_t id)
{
    struct cutter *cutter = context;
    struct picker *picker = &cutter->picker;
    const struct start_tokens *start = &cutter->corpus.start;
    if (start->count >= picker->length) {
        cutter->corpus.enough = true;
        return;
    }
    picker_add(picker, start, id);
    if (picker->filling.length == picker->length && !takes_whole_rows(cutter))
        offer(cutter);
}

/* Whether the window at the end of a document is a sample. */
static bool wants_rest(const struct cutter *cutter)
{
    const struct picker *picker = &cutter->picker;
    bool evaluation = cutter->request->evaluation;
    if (picker->filling.length < (evaluation ? 2 : 1)) /* one token predicts nothing */
        return false;
    if (cutter->corpus.kind != DOCUMENT_PLAIN)
        return true;
    return picker->share->seen == 0 || (!evaluation && picker_has_room(picker));
}

static void end_document(void *context)
{
    struct cutter *cutter = context;
    if (!cutter->corpus.enough && wants_rest(cutter))
        offer(cutter);
    cutter->picker.filling = (struct window){0};
    if (cutter->picker.share->seen == 0 && cutter->corpus.refused_count >= MOST_LEADING_REFUSALS)
        cutter->corpus.enough = true;
}

static bool wants_chat(void *context)
{
    struct picker *picker = &((struct cutter *)context)->picker;
    return picker->share->seen == 0 || picker_wants_next(picker);
}

static enum quench_status read_source(struct cutter *cutter, const char *source,
                                      struct quench_error *error)
{
    struct corpus *corpus = &cutter->corpus;
    cutter->at_hub = source && source_is_hub(source);
    TRY(source ? corpus_read(
                     corpus, source,
                     (struct corpus_reader){add_id, end_document, wants_chat, .context = cutter})
               : default_text_pick(cutter->request, corpus, &cutter->picker, cutter->notes));
    if (cutter->picker.failed)
        return FAIL_MEMORY(error);
    if (cutter->picker.length <= corpus->start.count)
        return FAIL_INPUT(error, "--seq-len %lld leaves no room after the start token: raise it",
                          (long long)cutter->picker.length);
    if (cutter->picker.share->seen == 0 && corpus->refused_count > 0)
        return FAIL_INPUT(error,
                          "%s; no chat could be used: mend the rows, or try another --chat-format",
                          corpus->refusal.message);
    if (cutter->picker.share->seen == 0)
        return FAIL_INPUT(error, "%s has too few tokens for one sample: give more text",
                          corpus->name);
    if (corpus->refused_count > 0)
        notes_add(cutter->notes, QUENCH_WARNING, "chats were left out (%lld); the first is at %s",
                  (long long)corpus->refused_count, corpus->refusal.message);
    cutter->has_rows |= source ? corpus->kind != DOCUMENT_PLAIN : cutter->request->evaluation;
    cutter->has_ids |= corpus->kind == DOCUMENT_IDS;
    cutter->picker.share++;
    return QUENCH_OK;
}

static enum quench_status read_sources(struct cutter *cutter, struct quench_error *error)
{
    const char *list = cutter->request->path;
    enum quench_status status = list ? QUENCH_OK : read_source(cutter, NULL, error);
    /* A fault in the last file should not wait for the first to be read. */
    for (int reading = sources_count(list) == 1; reading <= 1; reading++) {
        for (const char *rest = list; rest && status == QUENCH_OK;) {
            char *source = sources_take(&rest);
            status = !source   ? FAIL_MEMORY(error)
                     : reading ? read_source(cutter, source, error)
                               : corpus_check(&cutter->corpus, source);
            free(source);
        }
    }
    return status;
}

static void warn(const struct cutter *cutter, const struct samples *samples)
{
    const struct sample_request *request = cutter->request;
    const char *name = !request->path                      ? DEFAULT_TEXT_NAME
                       : sources_count(request->path) == 1 ? request->path
                                                           : "the text";
    long long total = samples->starts[samples->count], count = samples->count, cut = 0;
    for (int64_t i = 0; i < count; i++)
        cut += cutter->picker.windows[i].cut;
    if (count < request->count || (!cutter->has_rows && total < count * request->length))
        notes_add(
            cutter->notes, request->evaluation ? QUENCH_NOTE : QUENCH_WARNING,
            "%s gives only %lld tokens in %lld sample%s, where %lld of %lld tokens were asked "
            "for: give more text with %s, or lower --samples",
            name, total, count, count > 1 ? "s" : "", (long long)request->count,
            (long long)request->length, request->evaluation ? "--text" : "--calib");
    else if (!request->evaluation && !cutter->has_ids && total < count * request->length / 8)
        notes_add(
            cutter->notes, QUENCH_WARNING,
            "the rows of %s are short, and %lld of them have only %lld tokens: raise --samples",
            name, count, total);
    /* Some chats are always long, whereas ids were cut to a length on purpose. */
    if (cut > (cutter->has_ids ? 0 : count / 2))
        notes_add(
            cutter->notes, QUENCH_WARNING,
            "%lld of the rows of %s were cut to %lld tokens: raise --seq-len to use them whole",
            cut, name, (long long)request->length);
}

enum quench_status samples_load(const struct quench_model *model,
                                const struct sample_request *request,
                                const struct quench_observer *observer, struct samples *samples,
                                struct notes *notes, struct quench_error *error)
{
    *samples = (struct samples){0};
    if (request->count < 1 || request->count > INT32_MAX || request->length < 1 ||
        request->length > INT32_MAX)
        return FAIL_INPUT(error, "--samples and --seq-len must be from 1 to %d", INT32_MAX);
    struct cutter cutter = {request,
                            {model, request->column, request->chat_format, observer, .error = error,
                             .encoding = request->encoding},
                            .notes = notes};
    int source_count = sources_count(request->path);
    enum quench_status status = picker_open(&cutter.picker, request, source_count)
                                    ? read_sources(&cutter, error)
                                    : FAIL_MEMORY(error);
    if (status == QUENCH_OK && !picker_pack(&cutter.picker, samples))
        status = FAIL_MEMORY(error);
    if (status == QUENCH_OK && !request->path) {
        samples->kinds = NEW(uint8_t, samples->count);
        for (int64_t i = 0; samples->kinds && i < samples->count; i++)
            samples->kinds[i] = cutter.picker.windows[i].kind;
        status = samples->kinds ? QUENCH_OK : FAIL_MEMORY(error);
    }
    if (status == QUENCH_OK)
        warn(&cutter, samples);
    corpus_close(&cutter.corpus);
    picker_free(&cutter.picker, source_count);
    memory_trim();
    return status;
}

void samples_free(struct samples *samples)
{
    if (!samples)
        return;
    free(samples->ids);
    free(samples->starts);
    free(samples->kinds);
    *samples = (struct samples){0};
}

int64_t samples_loading_bytes(const struct quench_model *model,
                              const struct sample_request *request)
{
    int64_t reading = request->path ? 0 : CORPUS_CHAT_BYTES;
    for (const char *rest = request->path; rest;) {
        char *source = sources_take(&rest);
        reading = max64(reading, source ? corpus_reading_bytes(source, request->column) : 0);
        free(source);
    }
    /* One more window, and each sample's start, length and place in the shares. */
    int64_t picking = 4 * min64(request->length, INT32_MAX) + 48 * min64(request->count, INT32_MAX);
    return picking + reading + tokenizer_bytes(model);
}

int64_t samples_held_bytes(const struct sample_request *request)
{
    const char *list = request->path;
    bool at_hub = list && (source_is_hub(list) || strstr(list, "\n" HUB_SOURCE_PREFIX));
    return request->count * (4 * request->length + 8) + (at_hub ? HUB_NETWORK_BYTES : 0) +
           (list ? 0 : default_text_bytes(request->evaluation));
}
