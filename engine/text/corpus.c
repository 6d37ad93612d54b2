#include "engine/text/corpus.h"

#include <string.h>
#include <strings.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/model.h"
#include "engine/text/chat/formats.h"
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

enum quench_status corpus_encode(struct corpus *corpus, const struct builder *text,
                                 struct corpus_reader reader)
{
    corpus->reader = reader;
    for (int64_t at = 0, end; at < text->length; at = end) {
        end = at + FILTER_BATCH < text->length ? character_start(text->text, at + FILTER_BATCH)
                                               : text->length;
        TRY(take_text(corpus, text->text + at, end - at, end == text->length));
    }
    return QUENCH_OK;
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
    struct quench_error cause;
    enum quench_status status = corpus->joint ? chat_join(&corpus->chat, row, corpus->joint, &cause)
                                              : chat_render(&corpus->chat, row, &cause);
    if (status == QUENCH_BAD_INPUT && corpus->chat.fault == JINJA_UNSUPPORTED) {
        rows_fail(&corpus->rows,
                  "%s, so quench cannot run the model's chat template: give rows of "
                  "input_ids, or ",
                  cause.message);
        return chat_ask_for_format(corpus->error);
    }
    if (status == QUENCH_BAD_INPUT) {
        TRY(report(corpus, REPORT_WORK));
        return refuse_chat(corpus, cause.message);
    }
    if (status != QUENCH_OK)
        return FAIL_MEMORY(corpus->error);
    return corpus_encode(corpus, &corpus->chat.text, corpus->reader);
}

static void split_row(void *context)
{
    const struct corpus_reader *reader = &((struct corpus *)context)->reader;
    reader->end(reader->context);
}

static enum quench_status read_rows(struct corpus *corpus)
{
    const struct corpus_reader *reader = &corpus->reader;
    struct row_sink sink = {take_text, take_id, split_row,
                            take_chat, corpus,  .enough = &corpus->enough};
    while (!corpus->enough) {
        bool more;
        corpus->skipping = corpus->kind == DOCUMENT_CHAT && reader->wants_chat &&
                           !reader->wants_chat(reader->context);
        sink.room = corpus->skipping ? -1 : CONVERSATION_BYTES;
        TRY(rows_next(&corpus->rows, reader->rows ? reader->rows : &sink, &more));
        if (!more)
            break;
        reader->end(reader->context);
        TRY(report(corpus, ROW_WORK));
    }
    return QUENCH_OK;
}

/* ---- Sources ---- */

/* A prompt and its answer are one text, if they were saved so or the model has no template. */
static enum quench_status prepare_chats(struct corpus *corpus)
{
    const struct columns *columns = &corpus->rows.columns;
    const char *format = corpus->chat_format;
    const char *joint =
        !format || strcasecmp(format, CHAT_FORMAT_AUTO) == 0 ? columns->joint : NULL;
    bool as_text = joint && columns->prefers_text;
    enum quench_status status = QUENCH_OK;
    if (!as_text && !corpus->chat.usual.jinja) {
        chat_close(&corpus->chat);
        status = chat_open(&corpus->chat, corpus->model, format, corpus->error);
    }
    if (as_text || (joint && corpus->chat.has_none)) {
        corpus->joint = joint;
        corpus->kind = DOCUMENT_TEXT;
        return QUENCH_OK;
    }
    if (status == QUENCH_BAD_INPUT)
        error_prefix(corpus->error, "%s holds chats", corpus->name);
    return status;
}

enum quench_status corpus_open_tokenizer(struct corpus *corpus)
{
    if (!corpus->tokenizer)
        TRY(tokenizer_open(corpus->model, &corpus->tokenizer, corpus->error));
    corpus->tokenizer->chain.output = take_token;
    corpus->tokenizer->chain.context = corpus;
    corpus->start = corpus->tokenizer->start;
    for (int i = 0; i < corpus->start.count; i++)
        TRY(check_token(corpus, corpus->start.ids[i]));
    return QUENCH_OK;
}

static enum quench_status prepare_tools(struct corpus *corpus)
{
    enum document_kind kind = corpus->rows.columns.kind;
    corpus->kind = kind == DOCUMENT_PLAIN && corpus->several ? DOCUMENT_TEXT : kind;
    corpus->joint = NULL;
    if (corpus->reader.rows)
        return QUENCH_OK;
    if (corpus->kind != DOCUMENT_IDS)
        TRY(corpus_open_tokenizer(corpus));
    if (corpus->kind == DOCUMENT_CHAT)
        TRY(prepare_chats(corpus));
    if (corpus->kind == DOCUMENT_IDS || corpus->kind == DOCUMENT_CHAT) /* they bring their own */
        corpus->start.count = 0;
    return QUENCH_OK;
}

static enum quench_status open_input(struct corpus *corpus, const char *source, int index)
{
    const struct split_files *files = &corpus->dataset.files;
    if (source_is_hub(source))
        return dataset_open_file(&corpus->dataset, index, &corpus->input, corpus->error);
    return input_open_file(&corpus->input, files->count ? files->names[index] : source,
                           corpus->error);
}

static enum quench_status visit_file(struct corpus *corpus, const char *source, int index,
                                     bool read)
{
    enum quench_status status = open_input(corpus, source, index);
    corpus->input.encoding = corpus->encoding;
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
    corpus->name = source;
    corpus->enough = false;
    corpus->refused_count = 0;
    struct split_files *files = &corpus->dataset.files;
    enum quench_status status = QUENCH_OK;
    if (source_is_hub(source))
        status = dataset_open(&corpus->dataset, source, corpus->observer, corpus->error);
    else if (path_is_folder(source))
        status = split_files_in_folder(files, source, corpus->error);
    memory_trim();
    corpus->several = files->count > 1;
    int64_t count = read && corpus->several ? files->count : 1;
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
    tokenizer_close(corpus->tokenizer);
}

int64_t corpus_reading_bytes(const char *source, const char *column)
{
    const int64_t window = 9 * MIB; /* zstd's, and its buffers */
    const int64_t ids = 2 * MOST_MASKED * sizeof(int32_t);
    if (source_is_hub(source) || path_is_folder(source))
        return PARQUET_ROWS.memory + CORPUS_CHAT_BYTES;
    struct quench_error ignored;
    struct input input;
    struct rows rows = {0};
    int64_t bytes = 0;
    if (input_open_file(&input, source, &ignored) == QUENCH_OK) {
        enum codec codec = codec_of_file(&input);
        int64_t size = codec == CODEC_NONE ? input.size : INT32_MAX;
        if (!footer_is_parquet(&input) && !rows_are_arrow(&input))
            input.size = min64(input.size, (codec == CODEC_NONE ? 64 : 4) * KIB);
        bool sure = rows_open(&rows, &input, column) == QUENCH_OK;
        enum document_kind kind = rows.columns.kind;
        bytes =
            (rows.format == &CSV_ROWS ? min64(CSV_ROWS.memory, 2 * size) : rows.format->memory) +
            (codec == CODEC_ZSTD ? window : 0) +
            (kind == DOCUMENT_IDS ? min64(ids, rows.format == &PARQUET_ROWS ? ids : 4 * size)
             : kind == DOCUMENT_CHAT || !sure ? CORPUS_CHAT_BYTES
                                              : 0);
    }
    rows_close(&rows);
    input_close(&input);
    return bytes;
}
