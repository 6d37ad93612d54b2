/* Each layer's similarity, under a key that says what it depends on. */
#include "engine/store/database.h"

enum quench_status store_put_similarity(struct quench_store *store, int64_t run, uint64_t key,
                                        const struct quench_similarity *similarity,
                                        struct quench_error *error)
{
    return database_write(
        store,
        "REPLACE INTO similarities (run, layer, key, whole, attention, feed_forward, peak)"
        " VALUES (?,?,?,?,?,?,?)",
        VALUES(INTEGER(run), INTEGER(similarity->layer), INTEGER(key), REAL(similarity->whole),
               REAL(similarity->attention), REAL(similarity->feed_forward), REAL(similarity->peak)),
        error);
}

enum quench_status store_claim_similarity(struct quench_store *store, int64_t run, int layer,
                                          uint64_t key, uint64_t source, bool *has,
                                          struct quench_error *error)
{
    if (source)
        TRY(database_write(store,
                           "REPLACE INTO similarities"
                           " SELECT ?1, layer, key, whole, attention, feed_forward, peak"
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
