#include "engine/text/corpus.h"

#include <ctype.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/model.h"
#include "engine/text/default_text.h"
#include "engine/text/input/codecs.h"
#include "engine/text/parquet/footer.h"
#include "engine/text/sources.h"

/* Work is counted in bytes of text, and a row as ROW_WORK more. */
enum { REPORT_WORK = 1 << 18, ROW_WORK = 64 };

/* ---- Rows to ids ---- */

static enum quench_status report(struct corpus *corpus, int64_t work)
{
    const struct quench_observer *observer = corpus->observer;
    corpus->work += work;
    if (!observer || !observer->progress || corpus->work < REPORT_WORK)
        return QUENCH_OK;
    corpus->work = 0;
    if (observer->progress(observer->context, "tokenizing", corpus->rows.done, corpus->input.size))
        return QUENCH_OK;
    return FAIL(corpus->error, QUENCH_STOPPED, "stopped while tokenizing");
}

static enum quench_status check_token(const struct corpus *corpus, int32_t id)
{
    int64_t size = corpus->model->info.vocabulary_size;
    if (id < size)
        return QUENCH_OK;
    return FAIL_INPUT(corpus->error,
                      "tokenizer.json gives id %d for %s, beyond the model's vocabulary of %lld: "
                      "use the model's own tokenizer, or remove that token from the text",
                      id, corpus->name, (long long)size);
}

static void take_token(void *context, int32_t id)
{
    struct corpus *corpus = context;
    struct chain *chain = &corpus->tokenizer->chain;
    if (chain->status == QUENCH_OK && !corpus->enough)
        chain->status = check_token(corpus, id);
    if (chain->status == QUENCH_OK && !corpus->enough)
        corpus->reader.id(corpus->reader.context, id);
}

static enum quench_status take_text(void *context, const char *text, int64_t length, bool last)
{
    struct corpus *corpus = context;
    struct chain *chain = &corpus->tokenizer->chain;
    TRY(chain_feed(chain, text, length, last));
    if (corpus->enough && !last) /* the next source starts with nothing waiting */
        TRY(chain_feed(chain, "", 0, true));
    return report(corpus, length);
}

static enum quench_status take_id(void *context, int64_t id)
{
    struct corpus *corpus = context;
    long long size = corpus->model->info.vocabulary_size;
    if (id < 0)
        return rows_fail(&corpus->rows, "%lld is not a token id: ids are whole numbers from 0",
                         (long long)id);
    if (id >= size)
        return rows_fail(&corpus->rows,
                         "id %lld is beyond the model's vocabulary of %lld: tokenize the text "
                         "with this model's tokenizer",
                         (long long)id, size);
    corpus->reader.id(corpus->reader.context, (int32_t)id);
    return report(corpus, 1);
}

static enum quench_status refuse_chat(struct corpus *corpus, const char *cause)
{
    enum quench_status status = rows_fail(&corpus->rows, "%s", cause);
    if (corpus->refused_count++ == 0)
        corpus->refusal = *corpus->error;
    return corpus->reader.wants_chat ? QUENCH_OK : status;
}

static enum quench_status take_chat(void *context, json_t *row)
{
    struct corpus *corpus = context;
    if (corpus->skipping)
        return report(corpus, 16 * ROW_WORK);
    if (!row)
        return refuse_chat(corpus, "the chat is over 1 MiB");
    char column[sizeof corpus->rows.columns.name];
    for (size_t i = 0; (column[i] = (char)tolower((unsigned char)corpus->rows.columns.name[i]));
         i++)
        continue;
    struct quench_error cause;
    enum quench_status status = chat_render(&corpus->chat, row, column, &cause);
    if (status == QUENCH_BAD_INPUT) {
        TRY(report(corpus, REPORT_WORK));
        return refuse_chat(corpus, cause.message);
    }
    if (status != QUENCH_OK)
        return FAIL_MEMORY(corpus->error);
    const struct builder *text = &corpus->chat.text;
    for (int64_t at = 0, end; at < text->length; at = end) {
        end = at + FILTER_BATCH < text->length ? character_start(text->text, at + FILTER_BATCH)
                                               : text->length;
        TRY(take_text(corpus, text->text + at, end - at, end == text->length));
    }
    return QUENCH_OK;
}

static enum quench_status read_rows(struct corpus *corpus)
{
    const struct corpus_reader *reader = &corpus->reader;
    struct row_sink sink = {take_text, take_id, take_chat, corpus, .enough = &corpus->enough};
    while (!corpus->enough) {
        bool more;
        corpus->skipping = corpus->kind == DOCUMENT_CHAT && reader->wants_chat &&
                           !reader->wants_chat(reader->context);
        sink.room = corpus->skipping ? -1 : CONVERSATION_BYTES;
        TRY(rows_next(&corpus->rows, &sink, &more));
        if (!more)
            break;
        reader->end(reader->context);
        TRY(report(corpus, ROW_WORK));
    }
    return QUENCH_OK;
}

/* ---- Sources ---- */

static enum quench_status prepare_tools(struct corpus *corpus)
{
    corpus->kind = corpus->rows.columns.kind;
    corpus->start.count = 0;
    if (corpus->kind == DOCUMENT_IDS)
        return QUENCH_OK;
    if (!corpus->tokenizer)
        TRY(tokenizer_open(corpus->model, &corpus->tokenizer, corpus->error));
    corpus->tokenizer->chain.output = take_token;
    corpus->tokenizer->chain.context = corpus;
    if (corpus->kind != DOCUMENT_CHAT) /* a template writes its own start */
        corpus->start = corpus->tokenizer->start;
    for (int i = 0; i < corpus->start.count; i++)
        TRY(check_token(corpus, corpus->start.ids[i]));
    if (corpus->kind != DOCUMENT_CHAT || corpus->chat.template)
        return QUENCH_OK;
    enum quench_status status =
        chat_open(&corpus->chat, corpus->model, corpus->chat_format, corpus->error);
    if (status == QUENCH_BAD_INPUT)
        error_prefix(corpus->error, "%s holds chats", corpus->name);
    return status;
}

static enum quench_status open_input(struct corpus *corpus, const char *source, int index)
{
    if (source && source_is_hub(source))
        return dataset_open_file(&corpus->dataset, index, &corpus->input, corpus->error);
    if (source)
        return input_open_file(&corpus->input, source, corpus->error);
    struct builder *text = &corpus->bundled;
    text->length = 0;
    default_text_append(text, corpus->evaluation);
    return text->failed ? FAIL_MEMORY(corpus->error)
                        : input_open_memory(&corpus->input, corpus->name, text->text, text->length,
                                            corpus->error);
}

static enum quench_status visit_file(struct corpus *corpus, const char *source, int index,
                                     bool read)
{
    enum quench_status status = open_input(corpus, source, index);
    if (status == QUENCH_OK)
        status = rows_open(&corpus->rows, &corpus->input, corpus->column);
    if (status == QUENCH_OK)
        status = prepare_tools(corpus);
    if (status == QUENCH_OK && read)
        status = read_rows(corpus);
    rows_close(&corpus->rows);
    input_close(&corpus->input);
    return status;
}

static enum quench_status visit_source(struct corpus *corpus, const char *source, bool read)
{
    corpus->name = source ? source : "the bundled text";
    corpus->enough = false;
    corpus->refused_count = 0;
    if (!source || !source_is_hub(source))
        return visit_file(corpus, source, 0, read);
    enum quench_status status =
        dataset_open(&corpus->dataset, source, corpus->observer, corpus->error);
    memory_trim();
    int count = read ? corpus->dataset.files.count : 1;
    for (int i = 0; i < count && status == QUENCH_OK && !corpus->enough; i++)
        status = visit_file(corpus, source, i, read);
    dataset_close(&corpus->dataset);
    return status;
}

enum quench_status corpus_check(struct corpus *corpus, const char *source)
{
    return visit_source(corpus, source, false);
}

enum quench_status corpus_read(struct corpus *corpus, const char *source,
                               struct corpus_reader reader)
{
    corpus->reader = reader;
    return visit_source(corpus, source, true);
}

void corpus_close(struct corpus *corpus)
{
    chat_close(&corpus->chat);
    free(corpus->bundled.text);
    tokenizer_close(corpus->tokenizer);
}

int64_t corpus_reading_bytes(const char *source, const char *column)
{
    const int64_t window = 9 * MIB; /* zstd's, and its buffers */
    const int64_t parquet = PARQUET_GROUP_BYTES + window + MIB;
    /* The row, its messages, the template's values, and its output. */
    const int64_t chat = 2 * CONVERSATION_BYTES + JINJA_VALUE_BYTES + JINJA_LONGEST_OUTPUT;
    if (source_is_hub(source))
        return parquet + chat;
    struct quench_error ignored;
    struct input input;
    struct rows rows = {0};
    int64_t bytes = 0;
    if (input_open_file(&input, source, &ignored) == QUENCH_OK) {
        enum codec codec = codec_of_file(&input);
        bool paged = footer_is_parquet(&input), packed = codec == CODEC_ZSTD || codec == CODEC_GZIP;
        input.size = paged ? input.size : min64(input.size, (packed ? 4 : 64) * KIB);
        bool sure = rows_open(&rows, &input, column) == QUENCH_OK &&
                    (rows.columns.kind != DOCUMENT_PLAIN || !rows.columns.seen[0]);
        bool has_chats =
            sure ? rows.columns.kind == DOCUMENT_CHAT : rows.columns.kind != DOCUMENT_IDS;
        bytes = (paged ? parquet : codec == CODEC_ZSTD ? window : 0) + (has_chats ? chat : 0);
    }
    rows_close(&rows);
    input_close(&input);
    return bytes;
}
