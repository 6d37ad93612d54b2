/* A run's evaluations: one for each set of tokens. */
#include <string.h>

#include "engine/store/runs.h"

#define FIGURES                                                                                    \
    "tokens, fingerprint, perplexity, reference_perplexity, kl_mean, kl_error, kl_median, kl_p99," \
    " top1_agreement, text, overlaps, kinds"

enum quench_status store_put_evaluation(struct quench_store *store, int64_t run,
                                        const struct quench_evaluation *evaluation,
                                        struct quench_error *error)
{
    return database_write(store,
                          "REPLACE INTO evaluations (run, " FIGURES ")"
                          " SELECT id,?,?,?,?,?,?,?,?,?,?,?,? FROM runs WHERE id = ?",
                          VALUES(INTEGER(evaluation->tokens), INTEGER(evaluation->fingerprint),
                                 REAL(evaluation->perplexity),
                                 REAL(evaluation->reference_perplexity), REAL(evaluation->kl_mean),
                                 REAL(evaluation->kl_error), REAL(evaluation->kl_median),
                                 REAL(evaluation->kl_p99), REAL(evaluation->top1_agreement),
                                 TEXT(evaluation->text), INTEGER(evaluation->overlaps),
                                 BYTES(evaluation->kinds, sizeof evaluation->kinds), INTEGER(run)),
                          error);
}

struct reading {
    struct region *region;
    struct quench_evaluation *evaluations;
    int count;
};

static bool read_evaluation(void *context, sqlite3_stmt *row)
{
    struct reading *reading = context;
    if (!reading->count)
        reading->evaluations =
            REGION_NEW(reading->region, struct quench_evaluation, sqlite3_column_int(row, 12));
    if (!reading->evaluations)
        return false;
    struct quench_evaluation *scores = &reading->evaluations[reading->count++];
    *scores = (struct quench_evaluation){sqlite3_column_int64(row, 0),
                                         (uint64_t)sqlite3_column_int64(row, 1),
                                         row_real(row, 2),
                                         row_real(row, 3),
                                         row_real(row, 4),
                                         row_real(row, 5),
                                         row_real(row, 6),
                                         row_real(row, 7),
                                         row_real(row, 8),
                                         .overlaps = sqlite3_column_int(row, 10)};
    snprintf(scores->text, sizeof scores->text, "%s", row_text(row, 9));
    const void *kinds = sqlite3_column_blob(row, 11);
    if (kinds && sqlite3_column_bytes(row, 11) == sizeof scores->kinds)
        memcpy(scores->kinds, kinds, sizeof scores->kinds);
    return true;
}

enum quench_status evaluations_read(struct quench_store *store, struct region *region,
                                    struct quench_run *run, struct quench_error *error)
{
    struct reading reading = {.region = region};
    TRY(database_read(store,
                      "SELECT " FIGURES ", count(*) OVER () FROM evaluations WHERE run = ?"
                      " ORDER BY id DESC",
                      VALUES(INTEGER(run->id)), read_evaluation, &reading, error));
    run->evaluations = reading.evaluations;
    run->evaluation_count = reading.count;
    if (reading.count)
        run->evaluation = reading.evaluations[0];
    return QUENCH_OK;
}

const struct quench_evaluation *quench_run_evaluation(const struct quench_run *run,
                                                      uint64_t fingerprint)
{
    for (int i = 0; i < run->evaluation_count; i++)
        if (run->evaluations[i].fingerprint == fingerprint)
            return &run->evaluations[i];
    return NULL;
}
