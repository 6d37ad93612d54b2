/* Content hashes: those remembered for files, and those of what each run has read. */
#include <string.h>

#include "engine/store/database.h"

enum quench_status store_remember_hash(struct quench_store *store, uint64_t stamp, uint64_t hash,
                                       struct quench_error *error)
{
    return database_write(store, "REPLACE INTO hashes VALUES (?, ?)",
                          VALUES(INTEGER(stamp), INTEGER(hash)), error);
}

enum quench_status store_recall_hash(struct quench_store *store, uint64_t stamp, uint64_t *hash,
                                     struct quench_error *error)
{
    *hash = 0;
    return database_number(store, "SELECT hash FROM hashes WHERE stamp = ?", VALUES(INTEGER(stamp)),
                           (int64_t *)hash, error);
}

enum quench_status store_put_source(struct quench_store *store, int64_t run,
                                    const struct source_record *record, struct quench_error *error)
{
    return database_write(store,
                          "INSERT INTO sources VALUES (?,?,?,?,?) ON CONFLICT (run) DO UPDATE"
                          " SET (outline, stamp, sum, blocks) = (?2, ?3, ?4, ?5) WHERE (outline, "
                          "stamp, sum) != (?2, ?3, ?4)"
                          " OR ?5 IS NULL",
                          VALUES(INTEGER(run), INTEGER(record->outline), INTEGER(record->stamp),
                                 INTEGER(record->sum),
                                 BYTES(record->count ? record->blocks : NULL,
                                       record->count * (int64_t)sizeof *record->blocks)),
                          error);
}

static bool read_source(void *context, sqlite3_stmt *row)
{
    struct source_record *record = context;
    record->outline = (uint64_t)sqlite3_column_int64(row, 0);
    record->stamp = (uint64_t)sqlite3_column_int64(row, 1);
    record->sum = (uint64_t)sqlite3_column_int64(row, 2);
    const void *blocks = sqlite3_column_blob(row, 3);
    size_t bytes = (size_t)record->count * sizeof *record->blocks;
    if (blocks && (size_t)sqlite3_column_bytes(row, 3) == bytes)
        memcpy(record->blocks, blocks, bytes);
    else
        record->count = 0;
    return true;
}

enum quench_status store_get_source(struct quench_store *store, int64_t run,
                                    struct source_record *record, struct quench_error *error)
{
    return database_read(store, "SELECT outline, stamp, sum, blocks FROM sources WHERE run = ?",
                         VALUES(INTEGER(run)), read_source, record, error);
}
