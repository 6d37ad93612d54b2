/* Several runs side by side: errors by module and by layer, the Pareto front, and warnings. */
#include "engine/store/compare.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/store/detail.h"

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

/* A finished run of ours that has no error for a module has left it as it was. */
static double error_of(const struct quench_comparison *comparison,
                       const struct quench_compared_module *module, int run)
{
    const struct quench_run_detail *detail = comparison->runs[run];
    return module->error_kinds[run]                                      ? module->errors[run]
           : detail->error_kind && detail->run.status == QUENCH_RUN_DONE ? 0
                                                                         : NAN;
}

static double change_of(const struct quench_comparison *comparison,
                        const struct quench_compared_module *module)
{
    const char *const *kinds = module->error_kinds;
    double worst = NAN;
    for (int run = 1; run < comparison->run_count; run++)
        if (!kinds[0] || !kinds[run] || strcmp(kinds[0], kinds[run]) == 0)
            worst =
                fmax(worst, error_of(comparison, module, run) / error_of(comparison, module, 0));
    return worst;
}

static int by_change(const void *left, const void *right, void *context)
{
    const struct quench_compared_module *modules = context;
    int a = *(const int *)left, b = *(const int *)right;
    double of_a = fmax(modules[a].change, -1), of_b = fmax(modules[b].change, -1);
    return of_a != of_b ? (of_a < of_b) - (of_a > of_b) : a - b;
}

static void merge_entries(struct quench_comparison *comparison, struct region *region,
                          struct entry *entries, int64_t count)
{
    int names = sort_entries(entries, count), runs = comparison->run_count;
    struct quench_compared_module *modules =
        REGION_NEW(region, struct quench_compared_module, names);
    double *errors = REGION_NEW(region, double, (int64_t)names *runs);
    const char **kinds = REGION_NEW(region, const char *, (int64_t)names *runs);
    int *order = REGION_NEW(region, int, names);
    if (!modules || !errors || !kinds || !order)
        return;
    for (int64_t i = 0; i < (int64_t)names * runs; i++)
        errors[i] = NAN;
    int64_t at = -1;
    for (int64_t i = 0; i < count; i++) {
        const struct quench_module_result *result = entries[i].result;
        if (at < 0 || strcmp(result->name, modules[at].name) != 0) {
            at++;
            modules[at] = (struct quench_compared_module){
                result->name, result->layer, errors + at * runs, kinds + at * runs, NAN};
        }
        errors[at * runs + entries[i].run] = result->error;
        kinds[at * runs + entries[i].run] = result->error_kind;
    }
    for (int i = 0; i < names; i++) {
        modules[i].change = change_of(comparison, &modules[i]);
        order[i] = i;
    }
    qsort_r(order, (size_t)names, sizeof *order, by_change, modules);
    comparison->by_change = order;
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
        for (int i = 0; detail->error_kind && i < detail->module_count; i++)
            *next++ = (struct entry){&detail->modules[i], run, detail_position(detail, i)};
    }
    merge_entries(comparison, region, entries, next - entries);
    free(entries);
    return region_status(region, error);
}

static void merge_layers(struct quench_comparison *comparison, struct region *region)
{
    int64_t layers = 0;
    for (int run = 0; run < comparison->run_count; run++)
        layers = max64(layers, comparison->runs[run]->run.layer_count);
    double *means = REGION_NEW(region, double, layers * comparison->run_count);
    for (int64_t i = 0; means && i < layers * comparison->run_count; i++) {
        const struct quench_run_detail *detail = comparison->runs[i / layers];
        means[i] = i % layers < detail->run.layer_count ? detail->layer_errors[i % layers] : NAN;
    }
    comparison->layer_count = (int)layers;
    comparison->layer_errors = means;
}

/* First by the runs that have it, then by those for which it is the latest. */
static int rank_text(const struct quench_comparison *comparison, uint64_t fingerprint)
{
    int rank = 0;
    for (int i = 0; i < comparison->run_count; i++) {
        const struct quench_run *run = &comparison->runs[i]->run;
        if (quench_run_evaluation(run, fingerprint))
            rank += 1 + comparison->run_count + (run->evaluation.fingerprint == fingerprint);
    }
    return rank;
}

static void list_texts(struct owned_comparison *owned)
{
    struct quench_comparison *comparison = &owned->comparison;
    int most = 0, count = 0;
    for (int i = 0; i < comparison->run_count; i++)
        most += owned->runs[i]->run.evaluation_count;
    struct quench_evaluation *texts = REGION_NEW(&owned->region, struct quench_evaluation, most);
    for (int i = 0; texts && i < comparison->run_count; i++) {
        const struct quench_run *run = &owned->runs[i]->run;
        for (int n = 0; n < run->evaluation_count; n++) {
            uint64_t fingerprint = run->evaluations[n].fingerprint;
            int at = 0, rank = rank_text(comparison, fingerprint);
            while (at < count && texts[at].fingerprint != fingerprint &&
                   rank_text(comparison, texts[at].fingerprint) >= rank)
                at++;
            if (at < count && texts[at].fingerprint == fingerprint)
                continue;
            memmove(texts + at + 1, texts + at, (size_t)(count++ - at) * sizeof *texts);
            texts[at] = run->evaluations[n];
        }
    }
    for (int i = 0; count && i < comparison->run_count; i++) {
        struct quench_run *run = &owned->runs[i]->run;
        if (quench_run_evaluation(run, texts->fingerprint))
            run->evaluation = *quench_run_evaluation(run, texts->fingerprint);
    }
    comparison->texts = texts;
    comparison->text_count = count;
}

double comparison_kl(const struct quench_comparison *comparison, int run)
{
    const struct quench_evaluation *scores = &comparison->runs[run]->run.evaluation;
    return scores->tokens > 0 && scores->fingerprint == comparison->texts->fingerprint
               ? scores->kl_mean
               : NAN;
}

/* quench 0.1.0's fingerprints do not compare with hashes, which leaves the models' names. */
static bool share_source(const struct quench_run *a, const struct quench_run *b)
{
    bool hashed_alike = a->source_fingerprint && b->source_fingerprint &&
                        (a->status != QUENCH_RUN_DONE || b->status != QUENCH_RUN_DONE ||
                         !a->output_fingerprint == !b->output_fingerprint);
    return hashed_alike ? a->source_fingerprint == b->source_fingerprint
                        : strcmp(a->model, b->model) == 0;
}

static bool dominates(const struct quench_comparison *comparison, int one, int other)
{
    const struct quench_run *a = &comparison->runs[one]->run, *b = &comparison->runs[other]->run;
    double a_kl = comparison_kl(comparison, one), b_kl = comparison_kl(comparison, other);
    return share_source(a, b) && a->output_bytes <= b->output_bytes && a_kl <= b_kl &&
           (a->output_bytes < b->output_bytes || a_kl < b_kl);
}

static void find_front(struct quench_comparison *comparison, struct region *region)
{
    bool *on_front = REGION_NEW(region, bool, comparison->run_count);
    for (int run = 0; on_front && run < comparison->run_count; run++) {
        on_front[run] = isfinite(comparison_kl(comparison, run));
        for (int other = 0; other < comparison->run_count; other++)
            on_front[run] &= !dominates(comparison, other, run);
    }
    comparison->on_front = on_front;
}

/* Something that runs must share for their figures to compare; 0 where a run has none. */
struct basis {
    uint64_t (*of)(const struct quench_run_detail *detail);
    const char *otherwise; /* follows "runs 1 and 2" */
};

static uint64_t evaluation_tokens_of(const struct quench_run_detail *detail)
{
    return detail->run.evaluation.tokens > 0 ? detail->run.evaluation.fingerprint : 0;
}

enum { OUTPUT_ERRORS = 1, WEIGHT_ERRORS };

static uint64_t error_kind_of(const struct quench_run_detail *detail)
{
    return !detail->error_kind                         ? 0
           : strcmp(detail->error_kind, "output") == 0 ? OUTPUT_ERRORS
                                                       : WEIGHT_ERRORS;
}

static uint64_t calibration_tokens_of(const struct quench_run_detail *detail)
{
    return detail->run.calibration_tokens > 0 ? detail->run.token_fingerprint : 0;
}

static uint64_t error_target_of(const struct quench_run_detail *detail)
{
    return error_kind_of(detail) != OUTPUT_ERRORS ? 0 : 1 + !strcmp(detail->run.method, "best");
}

static const struct basis bases[] = {
    {evaluation_tokens_of, "were evaluated on different tokens, so their perplexity and KL "
                           "divergence do not compare: evaluate both on the same text"},
    {calibration_tokens_of, "were calibrated on different tokens, so their module errors compare "
                            "only roughly: go by KL divergence"},
    {error_kind_of, "measure module errors differently, one on outputs and one on weights: go by "
                    "KL divergence"},
    {error_target_of,
     "differ in method, and best lets module errors rise to cancel earlier ones: go by KL "
     "divergence"},
};

/* The warning, or NULL if all runs share the basis. */
static const char *check_basis(const struct quench_comparison *comparison, struct region *region,
                               const struct basis *basis)
{
    const struct quench_run_detail *first = NULL;
    for (int i = 0; i < comparison->run_count; i++) {
        const struct quench_run_detail *detail = comparison->runs[i];
        if (!basis->of(detail))
            continue;
        if (!first)
            first = detail;
        if (basis->of(detail) != basis->of(first))
            return region_format(region, "runs %" PRId64 " and %" PRId64 " %s", first->run.id,
                                 detail->run.id, basis->otherwise);
    }
    return NULL;
}

static void find_warnings(struct quench_comparison *comparison, struct region *region)
{
    const char **warnings =
        REGION_NEW(region, const char *, 1 + COUNT_OF(bases) + comparison->run_count);
    if (!warnings)
        return;
    const struct quench_run *first = &comparison->runs[0]->run;
    comparison->one_source = true;
    for (int i = 1; comparison->one_source && i < comparison->run_count; i++) {
        comparison->one_source = share_source(first, &comparison->runs[i]->run);
        if (!comparison->one_source)
            warnings[comparison->warning_count++] = region_format(
                region, "runs %" PRId64 " and %" PRId64 " come from different source models",
                first->id, comparison->runs[i]->run.id);
    }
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
    merge_layers(comparison, region);
    list_texts(owned);
    TRY(region_status(region, error));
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
