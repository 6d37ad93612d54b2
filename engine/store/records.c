/* What a run records as it goes: modules, warnings, timings and layers' similarities. */
#include <endian.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/store/detail.h"

enum { PIECE_BYTES = 2 * sizeof(uint64_t), PAGE_RECORDS = 64 };

enum quench_status store_put_module(struct quench_store *store, int64_t run,
                                    const struct module_record *record, struct quench_error *error)
{
    const struct quench_module_result *result = &record->result;
    const struct placement *placement = &record->placement;
    uint64_t pieces[MODULE_MAX_PIECES][2] = {{0}};
    for (int i = 0; i < placement->piece_count; i++) {
        pieces[i][0] = htole64((uint64_t)placement->pieces[i].offset);
        pieces[i][1] = htole64((uint64_t)placement->pieces[i].bytes);
    }
    return database_write(
        store,
        "REPLACE INTO modules (run, position, name, scheme, layer, expert, error, error_kind,"
        " tokens, fallback, lp_error, key, checksum, file, pieces)"
        " VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
        VALUES(INTEGER(run), INTEGER(record->index), TEXT(result->name), TEXT(result->scheme),
               INTEGER(result->layer), INTEGER(result->expert), REAL(result->error),
               TEXT(result->error_kind), INTEGER(result->tokens), TEXT(result->fallback),
               REAL(result->lp_error), INTEGER(record->key), INTEGER(record->checksum),
               TEXT(record->file), BYTES(pieces, (int64_t)placement->piece_count * PIECE_BYTES)),
        error);
}

enum quench_status store_has_modules(struct quench_store *store, int64_t run, bool *has,
                                     struct quench_error *error)
{
    int64_t found = 0;
    TRY(database_number(store, "SELECT 1 FROM modules WHERE run = ? LIMIT 1", VALUES(INTEGER(run)),
                        &found, error));
    *has = found;
    return QUENCH_OK;
}

enum quench_status store_forget_results(struct quench_store *store, int64_t run,
                                        struct quench_error *error)
{
    const struct value *id = VALUES(INTEGER(run));
    TRY(database_write(store, "DELETE FROM modules WHERE run = ?", id, error));
    TRY(database_write(store, "DELETE FROM similarities WHERE run = ?", id, error));
    return database_write(store, "DELETE FROM sources WHERE run = ?", id, error);
}

enum quench_status store_add_warning(struct quench_store *store, int64_t run, const char *text,
                                     struct quench_error *error)
{
    return database_write(store, "INSERT OR IGNORE INTO warnings (run, text) VALUES (?, ?)",
                          VALUES(INTEGER(run), TEXT(text)), error);
}

enum quench_status store_add_timing(struct quench_store *store, int64_t run, const char *phase,
                                    double seconds, struct quench_error *error)
{
    return database_write(store,
                          "INSERT INTO timings (run, phase, seconds) VALUES (?1, ?2, ?3)"
                          " ON CONFLICT (run, phase) DO UPDATE SET seconds = seconds + ?3",
                          VALUES(INTEGER(run), TEXT(phase), REAL(seconds)), error);
}

/*
 * Records are read a page at a time and visited with no statement open, so a visitor may be slow,
 * or write, without holding up anyone. ?1 chooses the records; they follow run ?2, position ?3.
 */
#define SELECT_PAGE(condition)                                                                     \
    "SELECT " RESULT_COLUMNS ", key, checksum, file, pieces, run, output, source_fingerprint"      \
    " FROM modules CROSS JOIN runs ON id = run WHERE " condition                                   \
    " ORDER BY run DESC, position LIMIT ?4"

struct page {
    struct region region;
    struct module_record records[PAGE_RECORDS];
    const char *outputs[PAGE_RECORDS];
    int count;
    int64_t last_run, last_position;
};

static struct placement read_placement(sqlite3_stmt *row, int column)
{
    const char *bytes = sqlite3_column_blob(row, column);
    struct placement placement = {
        .piece_count =
            (int)min64(sqlite3_column_bytes(row, column) / PIECE_BYTES, MODULE_MAX_PIECES)};
    for (int i = 0; i < placement.piece_count; i++) {
        uint64_t pair[2];
        memcpy(pair, bytes + (size_t)i * PIECE_BYTES, PIECE_BYTES);
        placement.pieces[i] = (struct piece){(int64_t)le64toh(pair[0]), (int64_t)le64toh(pair[1])};
    }
    return placement;
}

static bool read_record(void *context, sqlite3_stmt *row)
{
    enum { KEY = RESULT_COLUMN_COUNT, CHECKSUM, FILE_NAME, PIECES, RUN, OUTPUT, SOURCE };
    struct page *page = context;
    page->last_run = sqlite3_column_int64(row, RUN);
    page->last_position = sqlite3_column_int64(row, 0);
    page->outputs[page->count] = region_text(&page->region, row_text(row, OUTPUT));
    page->records[page->count++] = (struct module_record){
        .result = result_read(row, &page->region, NULL),
        .index = (int)page->last_position,
        .key = (uint64_t)sqlite3_column_int64(row, KEY),
        .checksum = (uint64_t)sqlite3_column_int64(row, CHECKSUM),
        .file = region_text(&page->region, row_text(row, FILE_NAME)),
        .placement = read_placement(row, PIECES),
        .source = (uint64_t)sqlite3_column_int64(row, SOURCE),
    };
    return !page->region.failed;
}

static enum quench_status visit_pages(struct quench_store *store, const char *sql, int64_t choice,
                                      module_visitor *visit, void *context,
                                      struct quench_error *error)
{
    struct page page = {.last_run = INT64_MAX, .last_position = -1};
    enum quench_status status;
    do {
        page.count = 0;
        status = database_read(store, sql,
                               VALUES(INTEGER(choice), INTEGER(page.last_run),
                                      INTEGER(page.last_position), INTEGER(PAGE_RECORDS)),
                               read_record, &page, error);
        for (int i = 0; status == QUENCH_OK && i < page.count; i++)
            status = visit(context, &page.records[i], page.outputs[i], error);
        region_free(&page.region);
    } while (status == QUENCH_OK && page.count == PAGE_RECORDS);
    return status;
}

enum quench_status store_visit_modules(struct quench_store *store, int64_t run,
                                       module_visitor *visit, void *context,
                                       struct quench_error *error)
{
    return visit_pages(store, SELECT_PAGE("run = ?1 AND position > ?3"), run, visit, context,
                       error);
}

enum quench_status store_visit_key(struct quench_store *store, uint64_t key, module_visitor *visit,
                                   void *context, struct quench_error *error)
{
    return visit_pages(
        store,
        SELECT_PAGE("key = ?1 AND status = 'done' AND run <= ?2 AND (run < ?2 OR position > ?3)"),
        (int64_t)key, visit, context, error);
}

enum quench_status store_put_similarity(struct quench_store *store, int64_t run, uint64_t key,
                                        const struct quench_similarity *similarity,
                                        struct quench_error *error)
{
    return database_write(
        store,
        "REPLACE INTO similarities (run, layer, key, whole, attention, feed_forward, peak,"
        " key_peak, value_peak) VALUES (?,?,?,?,?,?,?,?,?)",
        VALUES(INTEGER(run), INTEGER(similarity->layer), INTEGER(key), REAL(similarity->whole),
               REAL(similarity->attention), REAL(similarity->feed_forward), REAL(similarity->peak),
               REAL(similarity->cache_peaks[0]), REAL(similarity->cache_peaks[1])),
        error);
}

enum quench_status store_claim_similarity(struct quench_store *store, int64_t run, int layer,
                                          uint64_t key, uint64_t source, bool *has,
                                          struct quench_error *error)
{
    if (source)
        TRY(database_write(store,
                           "REPLACE INTO similarities"
                           " SELECT ?1, layer, key, whole, attention, feed_forward, peak,"
                           " key_peak, value_peak"
                           " FROM similarities JOIN runs ON id = run WHERE key = ?3 AND layer = ?2"
                           " AND (run = ?1 OR (status = 'done' AND source_fingerprint = ?4))"
                           " ORDER BY run = ?1 DESC, run DESC LIMIT 1",
                           VALUES(INTEGER(run), INTEGER(layer), INTEGER(key), INTEGER(source)),
                           error));
    int64_t count = 0;
    TRY(database_number(
        store, "SELECT count(*) FROM similarities WHERE run = ?1 AND layer = ?2 AND key = ?3",
        VALUES(INTEGER(run), INTEGER(layer), INTEGER(key)), &count, error));
    *has = count > 0;
    return QUENCH_OK;
}
