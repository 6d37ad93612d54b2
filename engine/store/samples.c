/* The latest calibration tokens, for the next run that would make the same. */
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/store/database.h"

/* SQLite holds a copy of them, which must stay below what tokenizing takes. */
enum { MOST_TOKENS = 1 << 21 };

enum quench_status store_put_samples(struct quench_store *store, uint64_t key,
                                     const struct samples *samples, const struct notes *notes,
                                     struct quench_error *error)
{
    int64_t tokens = samples->starts[samples->count];
    if (tokens > MOST_TOKENS)
        return QUENCH_OK;
    struct builder texts = {0};
    for (int64_t i = 0; i < notes->count; i++)
        builder_append(&texts, notes->items[i].text, (int64_t)strlen(notes->items[i].text) + 1);
    enum quench_status status =
        texts.failed
            ? FAIL_MEMORY(error)
            : database_write(
                  store, "REPLACE INTO samples VALUES (1, ?,?,?,?,?,?)",
                  VALUES(INTEGER(key), INTEGER(samples->fingerprint), INTEGER(samples->longest),
                         BYTES(samples->starts, 8 * (samples->count + 1)),
                         BYTES(samples->ids, 4 * tokens), BYTES(texts.text, texts.length)),
                  error);
    free(texts.text);
    return status;
}

struct reading {
    struct samples *samples;
    struct notes *notes;
};

static void *copy_blob(sqlite3_stmt *row, int column)
{
    const void *blob = sqlite3_column_blob(row, column);
    int bytes = sqlite3_column_bytes(row, column);
    char *copy = blob ? NEW(char, bytes) : NULL;
    return copy ? memcpy(copy, blob, (size_t)bytes) : NULL;
}

static bool read_samples(void *context, sqlite3_stmt *row)
{
    const struct reading *reading = context;
    *reading->samples = (struct samples){.fingerprint = (uint64_t)sqlite3_column_int64(row, 0),
                                         .longest = sqlite3_column_int64(row, 1),
                                         .starts = copy_blob(row, 2),
                                         .ids = copy_blob(row, 3),
                                         .count = sqlite3_column_bytes(row, 2) / 8 - 1};
    const char *texts = row_text(row, 4);
    for (int at = 0; at < sqlite3_column_bytes(row, 4); at += (int)strlen(texts + at) + 1)
        notes_add(reading->notes, QUENCH_WARNING, "%s", texts + at);
    return reading->samples->starts && reading->samples->ids;
}

enum quench_status store_get_samples(struct quench_store *store, uint64_t key,
                                     struct samples *samples, struct notes *notes,
                                     struct quench_error *error)
{
    *samples = (struct samples){0};
    return database_read(
        store, "SELECT fingerprint, longest, starts, ids, notes FROM samples WHERE key = ?",
        VALUES(INTEGER(key)), read_samples, &(struct reading){samples, notes}, error);
}
