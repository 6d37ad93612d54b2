#include "engine/base/memory.h"
#include "engine/text/corpus.h"
#include "engine/text/sources.h"

struct listing {
    struct corpus corpus;
    quench_row_visitor *row;
    void *context;
    int32_t *ids;
    int64_t count, capacity;
    bool failed;
};

static void add_id(void *context, int32_t id)
{
    struct listing *listing = context;
    if (RESERVE(listing->ids, listing->capacity, listing->count + 1))
        listing->ids[listing->count++] = id;
    else
        listing->failed = listing->corpus.enough = true;
}

static void end_row(void *context)
{
    struct listing *listing = context;
    if (!listing->failed)
        listing->row(listing->context, listing->ids, listing->count);
    listing->count = 0;
}

enum quench_status quench_tokenize_text(const struct quench_model *model,
                                        const struct quench_text *text,
                                        const struct quench_observer *observer,
                                        quench_row_visitor *row, void *context,
                                        struct quench_error *error)
{
    struct listing listing = {{model, text->column, text->chat_format, .observer = observer,
                               .error = error, .encoding = text->encoding},
                              .row = row,
                              .context = context};
    struct corpus_reader reader = {add_id, end_row, .context = &listing};
    enum quench_status status = QUENCH_OK;
    for (const char *rest = text->sources; rest && status == QUENCH_OK && !listing.failed;) {
        char *source = sources_take(&rest);
        status = source ? corpus_read(&listing.corpus, source, reader) : FAIL_MEMORY(error);
        free(source);
    }
    corpus_close(&listing.corpus);
    free(listing.ids);
    return listing.failed ? FAIL_MEMORY(error) : status;
}
