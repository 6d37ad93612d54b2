#include "engine/store/detail.h"

#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/container.h"
#include "engine/store/runs.h"

enum { MOST_LAYERS = 1 << 16 };

struct owned_detail {
    struct quench_run_detail detail;
    struct region region;
    struct quench_module_result *modules;
    int *positions;
    const char **warnings;
    struct quench_timing *timings;
    struct quench_similarity *similarities;
    int64_t module_capacity, position_capacity, warning_capacity, timing_capacity;
    int64_t similarity_capacity;
};

static const char *shared_text(struct region *region, const char *text, const char *previous)
{
    return previous && strcmp(text, previous) == 0 ? previous : region_text(region, text);
}

struct quench_module_result result_read(sqlite3_stmt *row, struct region *region,
                                        const struct quench_module_result *previous)
{
    static const struct quench_module_result none;
    if (!previous)
        previous = &none;
    const char *fallback = row_text(row, 8);
    return (struct quench_module_result){
        .name = region_text(region, row_text(row, 1)),
        .scheme = shared_text(region, row_text(row, 2), previous->scheme),
        .layer = sqlite3_column_int(row, 3),
        .expert = sqlite3_column_int(row, 4),
        .error = row_real(row, 5),
        .error_kind = shared_text(region, row_text(row, 6), previous->error_kind),
        .lp_error = sqlite3_column_double(row, 9),
        .tokens = sqlite3_column_int64(row, 7),
        .fallback = *fallback ? shared_text(region, fallback, previous->fallback) : NULL,
    };
}

static bool read_module(void *context, sqlite3_stmt *row)
{
    struct owned_detail *owned = context;
    int at = owned->detail.module_count++;
    if (!RESERVE(owned->modules, owned->module_capacity, at + 1) ||
        !RESERVE(owned->positions, owned->position_capacity, at + 1))
        return false;
    owned->positions[at] = sqlite3_column_int(row, 0);
    owned->modules[at] = result_read(row, &owned->region, at ? &owned->modules[at - 1] : NULL);
    return true;
}

static bool read_warning(void *context, sqlite3_stmt *row)
{
    struct owned_detail *owned = context;
    int at = owned->detail.warning_count++;
    if (!RESERVE(owned->warnings, owned->warning_capacity, at + 1))
        return false;
    owned->warnings[at] = region_text(&owned->region, row_text(row, 0));
    return true;
}

static bool read_timing(void *context, sqlite3_stmt *row)
{
    struct owned_detail *owned = context;
    int at = owned->detail.timing_count++;
    if (!RESERVE(owned->timings, owned->timing_capacity, at + 1))
        return false;
    owned->timings[at] =
        (struct quench_timing){region_text(&owned->region, row_text(row, 0)), row_real(row, 1)};
    return true;
}

static bool read_similarity(void *context, sqlite3_stmt *row)
{
    struct owned_detail *owned = context;
    int at = owned->detail.similarity_count++;
    if (!RESERVE(owned->similarities, owned->similarity_capacity, at + 1))
        return false;
    owned->similarities[at] = (struct quench_similarity){
        sqlite3_column_int(row, 0), row_real(row, 1), row_real(row, 2),
        row_real(row, 3),           row_real(row, 4), {row_real(row, 5), row_real(row, 6)}};
    return true;
}

/* An embedding has only a weight error, and that is in no mean with errors of outputs. */
static void average_errors(struct quench_run_detail *detail, struct region *region)
{
    int layers = detail->run.layer_count = (int)min64(detail->run.layer_count, MOST_LAYERS);
    double *means = REGION_NEW(region, double, layers), sum = 0;
    int *counts = REGION_NEW(region, int, layers), count = 0;
    const char *kind = "weight";
    for (int i = 0; i < detail->module_count; i++)
        kind = strcmp(detail->modules[i].error_kind, "output") == 0 ? "output" : kind;
    if (detail->module_count && format_holds_model(detail->run.format))
        detail->error_kind = kind;
    for (int i = 0; means && counts && detail->error_kind && i < detail->module_count; i++) {
        const struct quench_module_result *module = &detail->modules[i];
        if (!isfinite(module->error) || strcmp(module->error_kind, kind) != 0)
            continue;
        sum += module->error;
        count++;
        if (module->layer >= 0 && module->layer < layers) {
            means[module->layer] += module->error;
            counts[module->layer]++;
        }
    }
    for (int i = 0; means && counts && i < layers; i++)
        means[i] = counts[i] ? means[i] / counts[i] : NAN;
    detail->layer_errors = means;
    detail->mean_error = count ? sum / count : NAN;
}

static enum quench_status read_detail(struct quench_store *store, int64_t run,
                                      struct owned_detail *owned, struct quench_error *error)
{
    struct stored_run stored;
    TRY(runs_read_one(store, run, &owned->region, &stored, error));
    const struct value *id = VALUES(INTEGER(run));
    TRY(database_read(store,
                      "SELECT " RESULT_COLUMNS " FROM modules WHERE run = ? ORDER BY position", id,
                      read_module, owned, error));
    TRY(database_read(store, "SELECT text FROM warnings WHERE run = ? ORDER BY id", id,
                      read_warning, owned, error));
    TRY(database_read(store, "SELECT phase, seconds FROM timings WHERE run = ? ORDER BY id", id,
                      read_timing, owned, error));
    TRY(database_read(store,
                      "SELECT layer, whole, attention, feed_forward, peak, key_peak, value_peak"
                      " FROM similarities"
                      " WHERE run = ? ORDER BY layer",
                      id, read_similarity, owned, error));
    owned->detail.run = stored.run;
    owned->detail.similarities = owned->similarities;
    owned->detail.modules = owned->modules;
    owned->detail.warnings = owned->warnings;
    owned->detail.timings = owned->timings;
    average_errors(&owned->detail, &owned->region);
    return region_status(&owned->region, error);
}

enum quench_status quench_store_run(struct quench_store *store, int64_t run,
                                    struct quench_run_detail **result, struct quench_error *error)
{
    *result = NULL;
    struct owned_detail *owned = NEW(struct owned_detail, 1);
    if (!owned)
        return FAIL_MEMORY(error);
    enum quench_status status = read_detail(store, run, owned, error);
    if (status == QUENCH_OK)
        *result = &owned->detail;
    else
        quench_run_detail_free(&owned->detail);
    return status;
}

int detail_position(const struct quench_run_detail *detail, int module)
{
    return ((const struct owned_detail *)detail)->positions[module];
}

void quench_run_detail_free(struct quench_run_detail *detail)
{
    struct owned_detail *owned = (struct owned_detail *)detail;
    if (!owned)
        return;
    region_free(&owned->region);
    free(owned->modules);
    free(owned->positions);
    free(owned->warnings);
    free(owned->timings);
    free(owned->similarities);
    free(owned);
}
