/* Probes, each under a key that says what it depends on. */
#include <string.h>

#include "engine/probe/sensitivity.h"
#include "engine/store/database.h"

enum quench_status store_put_probe(struct quench_store *store, uint64_t key, const char *model,
                                   const struct quench_probe *probe, struct quench_error *error)
{
    const struct quench_probe_info *info = &probe->info;
    return database_write(
        store,
        "REPLACE INTO probes (key, created, model, seconds, tokens, tokens_offered, figures)"
        " VALUES (?, strftime('%s'), ?, ?, ?, ?, ?)",
        VALUES(INTEGER(key), TEXT(model), REAL(info->seconds), INTEGER(info->tokens),
               INTEGER(info->tokens_offered),
               BYTES(sensitivity_figures(probe), probe->figure_count * (int64_t)sizeof(float))),
        error);
}

struct finding {
    const struct quench_model *model;
    struct quench_probe *probe;
};

/* A damaged one counts as absent, so that the next probe replaces it. */
static bool read_probe(void *context, sqlite3_stmt *row)
{
    struct finding *finding = context;
    struct quench_probe *probe = sensitivity_new(finding->model);
    if (!probe)
        return false;
    probe->info =
        (struct quench_probe_info){sqlite3_column_int64(row, 0), row_real(row, 1),
                                   sqlite3_column_int64(row, 2), sqlite3_column_int64(row, 3)};
    const void *figures = sqlite3_column_blob(row, 4);
    int64_t bytes = probe->figure_count * (int64_t)sizeof(float);
    bool whole = figures && sqlite3_column_bytes(row, 4) == bytes;
    if (whole)
        memcpy(sensitivity_figures(probe), figures, (size_t)bytes);
    if (whole && sensitivity_is_sound(probe))
        finding->probe = probe;
    else
        quench_probe_free(probe);
    return true;
}

enum quench_status store_has_probe_like(struct quench_store *store,
                                        const struct quench_model *model, bool *has,
                                        struct quench_error *error)
{
    struct quench_probe *blank = sensitivity_new(model);
    if (!blank)
        return FAIL_MEMORY(error);
    int64_t bytes = blank->figure_count * (int64_t)sizeof(float), count = 0;
    quench_probe_free(blank);
    TRY(database_number(store, "SELECT count(*) FROM probes WHERE length(figures) = ?",
                        VALUES(INTEGER(bytes)), &count, error));
    *has = count > 0;
    return QUENCH_OK;
}

enum quench_status store_get_probe(struct quench_store *store, const struct quench_model *model,
                                   uint64_t key, struct quench_probe **probe,
                                   struct quench_error *error)
{
    struct finding finding = {model, NULL};
    enum quench_status status = database_read(
        store, "SELECT created, seconds, tokens, tokens_offered, figures FROM probes WHERE key = ?",
        VALUES(INTEGER(key)), read_probe, &finding, error);
    if (status != QUENCH_OK)
        quench_probe_free(finding.probe);
    *probe = status == QUENCH_OK ? finding.probe : NULL;
    return status;
}
