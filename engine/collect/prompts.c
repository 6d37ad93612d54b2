#include "engine/collect/prompts.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/bundled.h"
#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/text/corpus.h"
#include "engine/text/sources.h"

struct loading {
    struct corpus corpus;
    json_t *prompts;
    int64_t most;
    struct builder words; /* of a prompt that is plain text */
};

static enum quench_status add_prompt(struct loading *loading, json_t *row)
{
    struct quench_error *error = loading->corpus.error;
    json_t *prompt = json_object();
    enum quench_status status =
        row && prompt
            ? conversation_from_row(row, FORM_CALL_IDS, (struct template_traits){.calls = true},
                                    prompt, error)
            : FAIL_MEMORY(error);
    char *text = json_dumps(prompt, JSON_COMPACT | JSON_SORT_KEYS), key[17];
    if (status == QUENCH_OK && json_array_size(json_object_get(prompt, "messages"))) {
        snprintf(key, sizeof key, "%016" PRIx64, hash_string(0, text ? text : ""));
        if (!text || json_object_set(loading->prompts, key, prompt))
            status = FAIL_MEMORY(error);
    }
    loading->corpus.enough = (int64_t)json_object_size(loading->prompts) >= loading->most;
    free(text);
    json_decref(prompt);
    return status;
}

static enum quench_status take_chat(void *context, json_t *row)
{
    struct loading *loading = context;
    struct corpus *corpus = &loading->corpus;
    if (!row)
        return rows_fail(&corpus->rows, "the prompt is over 1 MiB");
    enum quench_status status = add_prompt(loading, row);
    struct quench_error cause = *corpus->error;
    return status == QUENCH_BAD_INPUT ? rows_fail(&corpus->rows, "%s", cause.message) : status;
}

/* A plain file has a prompt on each line, and a table one in each cell. */
static enum quench_status take_text(void *context, const char *text, int64_t length, bool last)
{
    struct loading *loading = context;
    struct builder *words = &loading->words;
    for (const char *end = text + length; !loading->corpus.enough; text++) {
        const char *stop = loading->corpus.kind == DOCUMENT_PLAIN ? text : end;
        while (stop < end && *stop != '\n' && *stop != '\r')
            stop++;
        builder_append(words, text, stop - text);
        if (words->length > CONVERSATION_BYTES / 2)
            return take_chat(loading, NULL);
        if (stop == end && !last)
            break;
        while (words->length && isspace((unsigned char)words->text[words->length - 1]))
            words->length--;
        builder_append(words, "", 1);
        if (words->failed)
            return FAIL_MEMORY(loading->corpus.error);
        if (*words->text) {
            json_t *row = json_pack("{ss}", "prompt", words->text);
            enum quench_status status = add_prompt(loading, row);
            json_decref(row);
            TRY(status);
        }
        words->length = 0;
        if ((text = stop) == end)
            break;
    }
    return QUENCH_OK;
}

static enum quench_status refuse_id(void *context, int64_t id)
{
    (void)id;
    return rows_fail(&((struct loading *)context)->corpus.rows,
                     "token ids are no prompt: give text or messages");
}

static void end_row(void *context)
{
    ((struct loading *)context)->words.length = 0;
}

/* In a shuffled order, so that any number of them has every kind. */
static enum quench_status load_bundled(struct loading *loading)
{
    json_t *rows = json_array();
    uint64_t random = 0;
    bool failed = !rows;
    for (const struct bundled_file *file = bundled_files; file->name; file++) {
        if (!string_starts_with(file->name, "text/calibration") ||
            !string_ends_with(file->name, ".jsonl"))
            continue;
        for (const char *line = file->text; *line && !failed; line = strchr(line, '\n') + 1)
            failed = json_array_insert_new(rows, random_next(&random) % (json_array_size(rows) + 1),
                                           json_loadb(line, strcspn(line, "\n"), 0, NULL));
    }
    enum quench_status status = failed ? FAIL_MEMORY(loading->corpus.error) : QUENCH_OK;
    for (size_t i = 0; i < json_array_size(rows) && status == QUENCH_OK; i++)
        status = add_prompt(loading, json_array_get(rows, i));
    json_decref(rows);
    return status;
}

enum quench_status prompts_load(const struct quench_text *text, int64_t most,
                                const struct quench_observer *observer, json_t *prompts,
                                struct quench_error *error)
{
    struct loading loading = {
        {.column = text->column, .observer = observer, .error = error, .encoding = text->encoding},
        .prompts = prompts};
    struct row_sink sink = {take_text,
                            refuse_id,
                            end_row,
                            take_chat,
                            &loading,
                            CONVERSATION_BYTES,
                            .enough = &loading.corpus.enough};
    enum quench_status status = text->sources ? QUENCH_OK : load_bundled(&loading);
    for (const char *rest = text->sources; rest && status == QUENCH_OK;) {
        char *source = sources_take(&rest);
        size_t before = json_object_size(prompts);
        loading.most = (int64_t)before + most;
        status = source ? corpus_read(&loading.corpus, source,
                                      (struct corpus_reader){
                                          .end = end_row, .context = &loading, .rows = &sink})
                        : FAIL_MEMORY(error);
        if (status == QUENCH_OK && !json_object_size(prompts))
            status = FAIL_INPUT(error, "%s holds no prompt: give one on each line", source);
        free(source);
    }
    corpus_close(&loading.corpus);
    free(loading.words.text);
    return status;
}
