/* A run's evaluations: one for each set of tokens. */
#include <string.h>

#include "engine/store/runs.h"

#define FIGURES                                                                                    \
    "tokens, fingerprint, perplexity, reference_perplexity, kl_mean, kl_error, kl_median, kl_p99," \
    " top1_agreement, text, overlaps, kinds, kl_p999, kl_max, perplexity_error, block_kl, worst"

enum quench_status store_put_evaluation(struct quench_store *store, int64_t run,
                                        const struct quench_evaluation *evaluation,
                                        struct quench_error *error)
{
    return database_write(
        store,
        "REPLACE INTO evaluations (run, " FIGURES ")"
        " SELECT id,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,? FROM runs WHERE id = ?",
        VALUES(INTEGER(evaluation->tokens), INTEGER(evaluation->fingerprint),
               REAL(evaluation->perplexity), REAL(evaluation->reference_perplexity),
               REAL(evaluation->kl_mean), REAL(evaluation->kl_error), REAL(evaluation->kl_median),
               REAL(evaluation->kl_p99), REAL(evaluation->top1_agreement), TEXT(evaluation->text),
               INTEGER(evaluation->overlaps), BYTES(evaluation->kinds, sizeof evaluation->kinds),
               REAL(evaluation->kl_p999), REAL(evaluation->kl_max),
               REAL(evaluation->perplexity_error),
               BYTES(evaluation->block_kl, 4LL * evaluation->block_count),
               BYTES(evaluation->worst, sizeof evaluation->worst), INTEGER(run)),
        error);
}

struct reading {
    struct region *region;
    int64_t run;
    struct quench_evaluation *evaluations;
    int count;
};

/* Gives the bytes that it had. One that would not fit reads as none. */
static int read_blob(sqlite3_stmt *row, int column, void *into, int room)
{
    const void *blob = sqlite3_column_blob(row, column);
    int bytes = sqlite3_column_bytes(row, column);
    return blob && bytes <= room && memcpy(into, blob, (size_t)bytes) ? bytes : 0;
}

static bool read_evaluation(void *context, sqlite3_stmt *row)
{
    struct reading *reading = context;
    if (!reading->count)
        reading->evaluations =
            REGION_NEW(reading->region, struct quench_evaluation, sqlite3_column_int(row, 17));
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
                                         .overlaps = sqlite3_column_int(row, 10),
                                         .run = reading->run,
                                         .kl_p999 = row_real(row, 12),
                                         .kl_max = row_real(row, 13),
                                         .perplexity_error = row_real(row, 14)};
    snprintf(scores->text, sizeof scores->text, "%s", row_text(row, 9));
    read_blob(row, 11, scores->kinds, sizeof scores->kinds);
    scores->block_count = read_blob(row, 15, scores->block_kl, sizeof scores->block_kl) / 4;
    read_blob(row, 16, scores->worst, sizeof scores->worst);
    for (struct quench_divergence *at = scores->worst; at < scores->worst + QUENCH_WORST_TOKENS;
         at++)
        at->top[sizeof at->top - 1] = '\0'; /* which ends all texts of a damaged one */
    return true;
}

enum quench_status evaluations_read(struct quench_store *store, struct region *region,
                                    struct quench_run *run, struct quench_error *error)
{
    struct reading reading = {.region = region, .run = run->id};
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
