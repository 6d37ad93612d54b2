#include "engine/text/default_text.h"

#include <string.h>

#include "engine/base/bundled.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/chat/formats.h"

enum { MOST_RESTS = 1 << 19 }; /* tokens */

/* The first samples take one of each, in this order. */
static const struct {
    const char *name;
    enum quench_text_kind kind;
    bool evaluation;
} FILES[] = {
    {"text/calibration-chats.jsonl", QUENCH_TEXT_CHAT, false},
    {"text/calibration-prose.txt", QUENCH_TEXT_PROSE, false},
    {"text/calibration-code.txt", QUENCH_TEXT_CODE, false},
    {"text/calibration-languages.txt", QUENCH_TEXT_LANGUAGES, false},
    {"text/calibration-reasoning.jsonl", QUENCH_TEXT_CHAT, false},
    {"text/calibration-tools.jsonl", QUENCH_TEXT_CHAT, false},
    {"text/calibration-maths.txt", QUENCH_TEXT_PROSE, false},
    {"text/calibration-reference.txt", QUENCH_TEXT_PROSE, false},
    {"text/calibration-dialogue.txt", QUENCH_TEXT_PROSE, false},
    {"text/evaluation-prose.txt", QUENCH_TEXT_PROSE, true},
    {"text/evaluation-chats.jsonl", QUENCH_TEXT_CHAT, true},
    {"text/evaluation-code.txt", QUENCH_TEXT_CODE, true},
    {"text/evaluation-languages.txt", QUENCH_TEXT_LANGUAGES, true},
};

struct document {
    const char *text;
    int64_t length;
};

/* Ids from `taken` on are waiting for a window. */
struct queue {
    int32_t *ids;
    int64_t taken, count, capacity;
    bool failed;
};

struct part {
    enum quench_text_kind kind;
    struct document *documents; /* those not yet read */
    int64_t count, capacity, bytes, windows;
    struct queue queue; /* of the present document */
};

struct packer {
    const struct sample_request *request;
    struct corpus *corpus;
    struct picker *picker;
    struct part parts[COUNT_OF(FILES)];
    struct queue rests; /* of documents that were cut at a window's end */
    uint64_t random;
    int64_t chats, refused;
    struct quench_error refusal; /* the latest */
};

/* A chat is a line. Plain documents have three blank lines between them, as Python has two. */
static bool list_documents(struct part *part, const struct bundled_file *file)
{
    const char *separator = part->kind == QUENCH_TEXT_CHAT ? "\n" : "\n\n\n\n";
    part->bytes = file->length;
    for (const char *at = file->text, *end; *at; at = end + strspn(end, "\n")) {
        end = strstr(at, separator);
        end = end ? end + 1 : at + strlen(at);
        if (!RESERVE(part->documents, part->capacity, part->count + 1))
            return false;
        part->documents[part->count++] = (struct document){at, end - at};
    }
    return true;
}

static void enqueue(void *context, int32_t id)
{
    struct queue *queue = context;
    if (RESERVE(queue->ids, queue->capacity, queue->count + 1))
        queue->ids[queue->count++] = id;
    else
        queue->failed = true;
}

/* Leaves the chat in corpus->chat.text: as plain text if the model's template cannot write it. */
static enum quench_status write_chat(struct packer *packer, struct document document)
{
    struct chat *chat = &packer->corpus->chat;
    json_t *row = json_loadb(document.text, (size_t)document.length, 0, NULL);
    enum quench_status status = !row                ? QUENCH_FAILED
                                : chat->usual.jinja ? chat_render(chat, row, &packer->refusal)
                                                    : QUENCH_BAD_INPUT;
    bool refused = status == QUENCH_BAD_INPUT || (status == QUENCH_OK && !chat->text.length);
    if (refused) {
        status = chat_join(chat, row, "\n\n", packer->corpus->error);
        builder_append(&chat->text, "\n\n", 2);
    }
    json_decref(row);
    packer->chats++;
    packer->refused += refused;
    return status == QUENCH_OK && !chat->text.failed ? QUENCH_OK
                                                     : FAIL_MEMORY(packer->corpus->error);
}

/* Draws one of the part's documents, and puts its ids in the queue. */
static enum quench_status read_document(struct packer *packer, struct part *part)
{
    struct corpus *corpus = packer->corpus;
    struct builder *text = &corpus->chat.text;
    struct document *drawn = &part->documents[random_next(&packer->random) % (uint64_t)part->count];
    struct document document = *drawn;
    *drawn = part->documents[--part->count];
    if (part->kind == QUENCH_TEXT_CHAT) {
        TRY(write_chat(packer, document));
    } else {
        text->length = 0;
        builder_append(text, document.text, document.length);
        builder_append(text, "\n", 1);
    }
    if (text->failed)
        return FAIL_MEMORY(corpus->error);
    part->queue.taken = part->queue.count = 0;
    TRY(corpus_encode(corpus, text, (struct corpus_reader){enqueue, .context = &part->queue}));
    return part->queue.failed ? FAIL_MEMORY(corpus->error) : QUENCH_OK;
}

static bool is_waiting(const struct queue *queue)
{
    return queue->taken < queue->count;
}

/* Whether the window is full afterwards. */
static bool pour(struct packer *packer, struct queue *queue)
{
    struct picker *picker = packer->picker;
    while (is_waiting(queue) && picker->filling.length < picker->length && !picker->failed)
        picker_add(picker, &packer->corpus->start, queue->ids[queue->taken++]);
    return picker->filling.length == picker->length;
}

/*
 * A window should begin as a prompt does, with the start of a document. So one that is cut goes on
 * in the next window only if it began this one, and other rests wait until the text runs short.
 * To be scored, a chat has a window to itself, and plain text runs on.
 */
static enum quench_status fill_window(struct packer *packer, struct part *part)
{
    struct queue *queue = &part->queue;
    bool evaluation = packer->request->evaluation, first = true;
    packer->picker->filling.kind = part->kind;
    for (bool full = pour(packer, queue); !full && part->count; full = pour(packer, queue)) {
        first = packer->picker->filling.length == 0;
        TRY(read_document(packer, part));
        if (evaluation && part->kind == QUENCH_TEXT_CHAT) {
            pour(packer, queue);
            queue->count = 0;
            break;
        }
    }
    for (; !evaluation && !first && is_waiting(queue); queue->taken++)
        if (packer->rests.count < MOST_RESTS)
            enqueue(&packer->rests, queue->ids[queue->taken]);
    return packer->rests.failed ? FAIL_MEMORY(packer->corpus->error) : QUENCH_OK;
}

/* Of the parts with text left, the one that has had the fewest windows for its size; or NULL. */
static struct part *next_part(struct packer *packer)
{
    struct part *best = NULL;
    for (struct part *part = packer->parts; part < packer->parts + COUNT_OF(FILES); part++)
        if ((part->count || is_waiting(&part->queue)) &&
            (!best || part->windows * best->bytes < best->windows * part->bytes))
            best = part;
    return best;
}

static enum quench_status pack(struct packer *packer)
{
    struct picker *picker = packer->picker;
    struct corpus *corpus = packer->corpus;
    for (int i = 0; i < COUNT_OF(FILES); i++) {
        packer->parts[i].kind = FILES[i].kind;
        if (FILES[i].evaluation == packer->request->evaluation &&
            !list_documents(&packer->parts[i], bundled_find(FILES[i].name)))
            return FAIL_MEMORY(corpus->error);
    }
    const char *format = corpus->chat_format;
    enum quench_status status = chat_open(&corpus->chat, corpus->model, format, &packer->refusal);
    if (status == QUENCH_FAILED || (status != QUENCH_OK && !chat_format_is_own(format)))
        return FAIL(corpus->error, status, "%s", packer->refusal.message);
    while (picker_has_room(picker) && !picker->failed && corpus->start.count < picker->length) {
        struct part *part = next_part(packer);
        if (!part && !is_waiting(&packer->rests))
            break;
        if (part) {
            part->windows++;
            TRY(fill_window(packer, part));
        }
        pour(packer, &packer->rests);
        if (picker->filling.length > packer->request->evaluation) /* one token predicts nothing */
            picker_offer(picker);
        picker->filling = (struct window){0};
    }
    return QUENCH_OK;
}

enum quench_status default_text_pick(const struct sample_request *request, struct corpus *corpus,
                                     struct picker *picker, struct notes *notes)
{
    struct packer packer = {request, corpus, picker, .random = request->seed,
                            .refusal.message = "it writes nothing"};
    corpus->name = DEFAULT_TEXT_NAME;
    TRY(corpus_open_tokenizer(corpus));
    enum quench_status status = pack(&packer);
    if (!corpus->chat.has_none && packer.refused > packer.chats / 2)
        notes_add(notes, QUENCH_WARNING,
                  "the bundled chats are read as plain text, since the model's template failed: %s",
                  packer.refusal.message);
    for (int i = 0; i < COUNT_OF(FILES); i++) {
        free(packer.parts[i].documents);
        free(packer.parts[i].queue.ids);
    }
    free(packer.rests.ids);
    return status;
}

int64_t default_text_bytes(bool evaluation)
{
    int64_t bytes = 0;
    for (int i = 0; i < COUNT_OF(FILES); i++)
        bytes += FILES[i].evaluation == evaluation ? bundled_find(FILES[i].name)->length : 0;
    return bytes;
}

const char *quench_text_kind_name(enum quench_text_kind kind)
{
    return (const char *const[]){"prose", "chat", "code", "other languages"}[kind];
}
