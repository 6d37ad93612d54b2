/* Reads files, folders and hub data sets as documents of token ids. */
#ifndef QUENCH_TEXT_CORPUS_H
#define QUENCH_TEXT_CORPUS_H

#include "engine/text/chat/chat.h"
#include "engine/text/hub/dataset.h"
#include "engine/text/rows/rows.h"
#include "engine/text/tokenizer.h"

struct corpus_reader {
    void (*id)(void *context, int32_t id); /* inside the model's vocabulary */
    void (*end)(void *context);            /* of a document */
    /*
     * Optional. Whether the next chat is worth rendering. With it, a chat that cannot be rendered
     * is left out and counted; without it, that is a failure.
     */
    bool (*wants_chat)(void *context);
    void *context;
    const struct row_sink *rows; /* optional: takes the rows as they are, so no model is needed */
};

/* Start from the first group of members. The tokenizer and the template are loaded on need. */
struct corpus {
    const struct quench_model *model;
    const char *column, *chat_format;
    const struct quench_observer *observer;
    struct quench_error *error;
    const char *encoding;

    /* Of the present source: */
    const char *name;
    enum document_kind kind;
    struct start_tokens start;
    bool enough; /* the reader sets this to stop early */
    int64_t refused_count;
    struct quench_error refusal; /* the first */

    struct corpus_reader reader;
    struct tokenizer *tokenizer;
    struct chat chat;
    struct dataset dataset;
    struct input input;
    struct rows rows;
    const char *joint; /* between the parts of a row that is read as text; else NULL */
    bool several;      /* files are in the source */
    bool skipping;     /* the present chat */
    int64_t work;      /* since the observer was last told */
};

/* Finds what can be found wrong with a source from its start. */
enum quench_status corpus_check(struct corpus *corpus, const char *source);
/* corpus->name lasts as long as `source`. */
enum quench_status corpus_read(struct corpus *corpus, const char *source,
                               struct corpus_reader reader);
/* For text that is in memory: the first sets corpus->start, and the second gives one document's
 * ids. */
enum quench_status corpus_open_tokenizer(struct corpus *corpus);
enum quench_status corpus_encode(struct corpus *corpus, const struct builder *text,
                                 struct corpus_reader reader);
void corpus_close(struct corpus *corpus);

/* The row, its messages, the template's values, and its output. */
#define CORPUS_CHAT_BYTES (2 * CONVERSATION_BYTES + JINJA_VALUE_BYTES + JINJA_LONGEST_OUTPUT)

/* The most RAM that reading a source takes, besides the tokenizer. It reads 64 KiB at most. */
int64_t corpus_reading_bytes(const char *source, const char *column);

#endif
