/* Several runs side by side: errors by module and by layer, the Pareto front, and warnings. */
#include "engine/store/compare.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/store/detail.h"

enum { MOST_LAYERS = 1 << 16 };

struct owned_comparison {
    struct quench_comparison comparison;
    struct quench_run_detail **runs;
    struct region region;
};

/* One run's result for one module. */
struct entry {
    const struct quench_module_result *result;
    int run, position;
};

static int by_name(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    int order = strcmp(a->result->name, b->result->name);
    return order ? order : a->run - b->run;
}

static int by_position(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    return a->position == b->position ? by_name(a, b) : a->position < b->position ? -1 : 1;
}

/* Sorts into running order, with the entries of a name together. Returns the count of names. */
static int sort_entries(struct entry *entries, int64_t count)
{
    int names = 0;
    qsort(entries, (size_t)count, sizeof *entries, by_name);
    for (int64_t i = 0; i < count; i++) {
        if (i && strcmp(entries[i].result->name, entries[i - 1].result->name) == 0)
            entries[i].position = entries[i - 1].position; /* the models may differ */
        else
            names++;
    }
    qsort(entries, (size_t)count, sizeof *entries, by_position);
    return names;
}

static void merge_entries(struct quench_comparison *comparison, struct region *region,
                          struct entry *entries, int64_t count)
{
    int names = sort_entries(entries, count), runs = comparison->run_count;
    struct quench_compared_module *modules =
        REGION_NEW(region, struct quench_compared_module, names);
    double *errors = REGION_NEW(region, double, (int64_t)names *runs);
    if (!modules || !errors)
        return;
    for (int64_t i = 0; i < (int64_t)names * runs; i++)
        errors[i] = NAN;
    int64_t at = -1;
    for (int64_t i = 0; i < count; i++) {
        const struct quench_module_result *result = entries[i].result;
        if (at < 0 || strcmp(result->name, modules[at].name) != 0) {
            at++;
            modules[at] =
                (struct quench_compared_module){result->name, result->layer, errors + at * runs};
        }
        errors[at * runs + entries[i].run] = result->error;
    }
    comparison->modules = modules;
    comparison->module_count = names;
}

static enum quench_status merge_modules(struct quench_comparison *comparison, struct region *region,
                                        struct quench_error *error)
{
    int64_t count = 0;
    for (int run = 0; run < comparison->run_count; run++)
        count += comparison->runs[run]->module_count;
    struct entry *entries = NEW(struct entry, count), *next = entries;
    if (!entries)
        return FAIL_MEMORY(error);
    for (int run = 0; run < comparison->run_count; run++) {
        const struct quench_run_detail *detail = comparison->runs[run];
        for (int i = 0; i < detail->module_count; i++)
            *next++ = (struct entry){&detail->modules[i], run, detail_position(detail, i)};
    }
    merge_entries(comparison, region, entries, count);
    free(entries);
    return region_status(region, error);
}

static void average_layers(struct quench_comparison *comparison, struct region *region)
{
    int64_t layers = 0;
    for (int run = 0; run < comparison->run_count; run++)
        layers = min64(max64(layers, comparison->runs[run]->run.layer_count), MOST_LAYERS);
    int64_t cells = layers * comparison->run_count;
    double *means = REGION_NEW(region, double, cells);
    int *counts = REGION_NEW(region, int, cells);
    if (!means || !counts)
        return;
    for (int run = 0; run < comparison->run_count; run++) {
        for (int i = 0; i < comparison->runs[run]->module_count; i++) {
            const struct quench_module_result *module = &comparison->runs[run]->modules[i];
            if (module->layer >= 0 && module->layer < layers && isfinite(module->error)) {
                means[run * layers + module->layer] += module->error;
                counts[run * layers + module->layer]++;
            }
        }
    }
    for (int64_t i = 0; i < cells; i++)
        means[i] = counts[i] ? means[i] / counts[i] : NAN;
    comparison->layer_count = (int)layers;
    comparison->layer_errors = means;
}

static bool is_evaluated(const struct quench_run *run)
{
    return run->evaluation.tokens > 0 && isfinite(run->evaluation.kl_mean);
}

static bool dominates(const struct quench_run *a, const struct quench_run *b)
{
    double a_kl = a->evaluation.kl_mean, b_kl = b->evaluation.kl_mean;
    return is_evaluated(a) && a->output_bytes <= b->output_bytes && a_kl <= b_kl &&
           (a->output_bytes < b->output_bytes || a_kl < b_kl);
}

static void find_front(struct quench_comparison *comparison, struct region *region)
{
    bool *on_front = REGION_NEW(region, bool, comparison->run_count);
    for (int run = 0; on_front && run < comparison->run_count; run++) {
        const struct quench_run *candidate = &comparison->runs[run]->run;
        on_front[run] = is_evaluated(candidate);
        for (int other = 0; other < comparison->run_count; other++)
            on_front[run] &= !dominates(&comparison->runs[other]->run, candidate);
    }
    comparison->on_front = on_front;
}

/* Something that runs must share for their figures to compare; 0 where a run has none. */
struct basis {
    uint64_t (*of)(const struct quench_run *run);
    const char *otherwise; /* follows "runs 1 and 2" */
};

static uint64_t source_of(const struct quench_run *run)
{
    return run->source_fingerprint;
}

/* quench 0.1.0's fingerprints do not compare with hashes, which leaves the models' names. */
static bool may_match(const struct quench_run *a, const struct quench_run *b)
{
    return a->status == QUENCH_RUN_DONE && b->status == QUENCH_RUN_DONE &&
           !a->output_fingerprint != !b->output_fingerprint && strcmp(a->model, b->model) == 0;
}

static uint64_t evaluation_tokens_of(const struct quench_run *run)
{
    return run->evaluation.tokens > 0 ? run->evaluation.fingerprint : 0;
}

static uint64_t calibration_tokens_of(const struct quench_run *run)
{
    return run->calibration_tokens > 0 ? run->token_fingerprint : 0;
}

static uint64_t error_kind_of(const struct quench_run *run)
{
    return run->layers_done == 0 ? 0 : run->calibration_tokens > 0 ? 1 : 2;
}

static uint64_t aim_of(const struct quench_run *run)
{
    return error_kind_of(run) != 1 ? 0 : strcmp(run->method, "best") == 0 ? 1 : 2;
}

static const struct basis bases[] = {
    {source_of, "come from different source models"},
    {evaluation_tokens_of, "were evaluated on different tokens, so their perplexity and KL "
                           "divergence do not compare: evaluate both on the same text"},
    {calibration_tokens_of, "were calibrated on different tokens, so their module errors compare "
                            "only roughly: go by KL divergence"},
    {error_kind_of, "measure module errors differently, one on outputs and one on weights: go by "
                    "KL divergence"},
    {aim_of, "differ in method, and best lets module errors rise to cancel earlier ones: go by KL "
             "divergence"},
};

/* The warning, or NULL if all runs share the basis. */
static const char *check_basis(const struct quench_comparison *comparison, struct region *region,
                               const struct basis *basis)
{
    const struct quench_run *first = NULL;
    for (int i = 0; i < comparison->run_count; i++) {
        const struct quench_run *run = &comparison->runs[i]->run;
        if (!basis->of(run))
            continue;
        if (!first)
            first = run;
        if (basis->of(run) != basis->of(first) &&
            !(basis->of == source_of && may_match(run, first)))
            return region_format(region, "runs %" PRId64 " and %" PRId64 " %s", first->id, run->id,
                                 basis->otherwise);
    }
    return NULL;
}

static void find_warnings(struct quench_comparison *comparison, struct region *region)
{
    const char **warnings =
        REGION_NEW(region, const char *, COUNT_OF(bases) + comparison->run_count);
    if (!warnings)
        return;
    for (int i = 0; i < COUNT_OF(bases); i++) {
        const char *warning = check_basis(comparison, region, &bases[i]);
        if (warning)
            warnings[comparison->warning_count++] = warning;
    }
    for (int i = 0; i < comparison->run_count; i++) {
        const struct quench_run *run = &comparison->runs[i]->run;
        if (run->status != QUENCH_RUN_DONE)
            warnings[comparison->warning_count++] = region_format(
                region, "run %" PRId64 " has not finished (%s, %d of %d layers)", run->id,
                quench_run_status_name(run->status), run->layers_done, run->layer_count);
    }
    comparison->warnings = warnings;
}

static enum quench_status compare(struct quench_store *store, const int64_t *runs, int count,
                                  struct owned_comparison *owned, struct quench_error *error)
{
    struct quench_comparison *comparison = &owned->comparison;
    struct region *region = &owned->region;
    owned->runs = REGION_NEW(region, struct quench_run_detail *, count);
    if (!owned->runs)
        return FAIL_MEMORY(error);
    comparison->runs = (const struct quench_run_detail *const *)owned->runs;
    comparison->run_count = count;
    for (int i = 0; i < count; i++)
        TRY(quench_store_run(store, runs[i], &owned->runs[i], error));
    TRY(merge_modules(comparison, region, error));
    average_layers(comparison, region);
    find_front(comparison, region);
    find_warnings(comparison, region);
    TRY(region_status(region, error));
    return differences_find(comparison, region, error);
}

enum quench_status quench_compare(struct quench_store *store, const int64_t *runs, int count,
                                  struct quench_comparison **result, struct quench_error *error)
{
    *result = NULL;
    if (count < 1)
        return FAIL_INPUT(error, "there are no runs to compare: name some");
    struct owned_comparison *owned = NEW(struct owned_comparison, 1);
    if (!owned)
        return FAIL_MEMORY(error);
    enum quench_status status = compare(store, runs, count, owned, error);
    if (status == QUENCH_OK)
        *result = &owned->comparison;
    else
        quench_comparison_free(&owned->comparison);
    return status;
}

void quench_comparison_free(struct quench_comparison *comparison)
{
    struct owned_comparison *owned = (struct owned_comparison *)comparison;
    if (!owned)
        return;
    for (int i = 0; i < comparison->run_count; i++)
        quench_run_detail_free(owned->runs[i]);
    region_free(&owned->region);
    free(owned);
}
