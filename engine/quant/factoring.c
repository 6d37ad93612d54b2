#include "engine/quant/factoring.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* With N effective tokens for n columns, the prior counts PRIOR_STRENGTH * n / N times the data. */
static const double PRIOR_STRENGTH = 0.25;
/* A diagonal from fewer tokens than this is mostly noise, and is shrunk toward the identity. */
static const double TOKENS_TO_TRUST_DIAGONAL = 8;
/*
 * Sampled correlations are partly chance, and a sweep that trusts them moves its error into
 * directions that other text uses. So the diagonal is raised by these times their variance, n / N.
 * An expert's inner activations are sparse, and a few tokens make most of each sum: without this,
 * its down projection loses more on held-out text than plain rounding does.
 */
static const double NOISE_DAMP = 0.7, SPARSE_NOISE_DAMP = 4;
/* Below this an f32 factor of a singular matrix can succeed, with pivots that are mere rounding. */
static const double LEAST_DAMP = 1e-4;
static const double MOST_DAMP = 1;

struct ranked_column {
    float group_rank, rank;
    int32_t group, column;
};

/* A = data * H + prior * P + diag(own_diagonal * H + identity), whose mean diagonal is 1. */
struct shrinkage {
    double data, prior, own_diagonal, identity;
};

/* What is added to A's diagonal besides the damping: flat + proportional * that element. */
struct ridge {
    double flat, proportional;
};

struct factoring factoring_open(struct arenas *arenas, struct stage_stats stats, double damp,
                                double relative_damp)
{
    int64_t width = stats.hessian->sums.columns;
    struct factoring factoring = {.stats = stats, .damp = damp, .relative_damp = relative_damp};
    factoring.order = arenas_words(arenas, width);
    factoring.added = arenas_words(arenas, width);
    factoring.failed = arenas_words(arenas, 1);
    factoring.ranking = ARENAS_HOST(arenas, struct ranked_column, width);
    return factoring;
}

/* The reciprocal of the mean diagonal; 0 if there is nothing, or too little for f32, to go on. */
static double normaliser(const struct hessian *hessian)
{
    double mean = hessian ? hessian_mean_diagonal(hessian) : 0;
    return mean > 1e-30 ? 1 / mean : 0;
}

static struct shrinkage choose_shrinkage(const struct stage_stats *stats)
{
    double width = (double)stats->hessian->sums.columns, tokens = stats->effective_tokens;
    double own = normaliser(stats->hessian), prior = normaliser(stats->prior);
    double prior_share = 1;
    if (own > 0)
        prior_share = stats->routed || tokens < width
                          ? PRIOR_STRENGTH * width / (PRIOR_STRENGTH * width + tokens)
                          : 0;
    struct shrinkage shrinkage = {.data = (1 - prior_share) * own, .prior = prior_share * prior};
    if (prior == 0) {
        double trust = own > 0 ? tokens / (tokens + TOKENS_TO_TRUST_DIAGONAL) : 0;
        shrinkage.own_diagonal = prior_share * trust * own;
        shrinkage.identity = prior_share * (1 - trust);
    }
    return shrinkage;
}

static double diagonal_of(const struct stage_stats *stats, struct shrinkage shrinkage,
                          int64_t column)
{
    return (shrinkage.data + shrinkage.own_diagonal) * stats->hessian->diagonal[column] +
           shrinkage.identity +
           (stats->prior ? shrinkage.prior * stats->prior->diagonal[column] : 0);
}

/* The square of the mean root, which a few huge channels do not move. */
static double typical_diagonal(const struct stage_stats *stats, struct shrinkage shrinkage)
{
    int64_t width = stats->hessian->sums.columns;
    double roots = 0;
    for (int64_t i = 0; i < width; i++)
        roots += sqrt(diagonal_of(stats, shrinkage, i));
    return pow(roots / (double)width, 2);
}

static struct ridge choose_ridge(const struct factoring *factoring, struct shrinkage shrinkage)
{
    const struct stage_stats *stats = &factoring->stats;
    struct ridge ridge = {0, factoring->relative_damp};
    if (!stats->routed)
        return ridge;
    /* With s the prior's share, the data's part of A has the variance (1 - s)^2 n / N. */
    bool sparse = !stats->prior;
    double weight = PRIOR_STRENGTH * (double)stats->hessian->sums.columns;
    double share = weight / (weight + stats->effective_tokens);
    share = sparse ? fmin(share, 0.5) : share;
    double variance = share * (1 - share) / PRIOR_STRENGTH;
    ridge.flat =
        (sparse ? SPARSE_NOISE_DAMP : NOISE_DAMP) * variance * typical_diagonal(stats, shrinkage);
    ridge.proportional += sparse ? SPARSE_NOISE_DAMP * variance : 0;
    return ridge;
}

static int compare_ranked(const void *left, const void *right)
{
    const struct ranked_column *a = left, *b = right;
    if (a->group != b->group)
        return a->group_rank != b->group_rank ? (a->group_rank < b->group_rank ? 1 : -1)
                                              : a->group - b->group;
    return a->rank != b->rank ? (a->rank < b->rank ? 1 : -1) : a->column - b->column;
}

/*
 * Act-order: groups by their largest diagonal entry, and each group's columns by theirs,
 * descending. A nested order is built from the inside out.
 */
static void upload_order(const struct factoring *factoring, struct shrinkage shrinkage)
{
    const struct hessian *hessian = factoring->stats.hessian;
    struct ranked_column *ranking = factoring->ranking;
    int64_t width = hessian->sums.columns;
    struct worker *worker = hessian->worker;
    bool nested = factoring->group < 0, tied = factoring->group < ORDER_NESTED;
    int span = tied ? (int)-factoring->group : 1;
    for (int32_t i = 0; i < width; i++)
        ranking[i] = (struct ranked_column){
            .rank = (float)(nested ? i : diagonal_of(&factoring->stats, shrinkage, i)),
            .column = i};
    const int64_t sizes[] = {tied     ? span
                             : nested ? VECTOR
                                      : factoring->group,
                             tied ? 32 : 16, 32, SUPER_BLOCK};
    for (int level = 0; level < (tied ? 2 : nested ? COUNT_OF(sizes) : 1); level++) {
        float *largest = memset(worker->host_staging, 0, (size_t)width * sizeof(float));
        for (int64_t i = 0; i < width; i++) {
            float *own = &largest[tied_line(span, i) / sizes[level]];
            *own = fmaxf(*own, (float)diagonal_of(&factoring->stats, shrinkage, i));
        }
        for (int64_t i = 0; i < width; i++) {
            ranking[i].group = (int32_t)(tied_line(span, ranking[i].column) / sizes[level]);
            ranking[i].group_rank = largest[ranking[i].group];
            ranking[i].rank = level ? (float)-i : ranking[i].rank;
        }
        qsort(ranking, (size_t)width, sizeof *ranking, compare_ranked);
    }
    int32_t *order = worker->host_staging;
    for (int64_t i = 0; i < width; i++)
        order[i] = ranking[i].column;
    worker->device->upload(worker->device, factoring->order, order, width * (int64_t)sizeof *order);
}

static struct factor_op operation_for(const struct factoring *factoring, double damp)
{
    struct shrinkage shrinkage = choose_shrinkage(&factoring->stats);
    const struct hessian *hessian = factoring->stats.hessian;
    struct device *device = hessian->worker->device;
    int64_t width = hessian->sums.columns;
    struct ridge ridge = choose_ridge(factoring, shrinkage);
    float *added = hessian->worker->host_staging;
    for (int64_t i = 0; i < width; i++)
        added[i] =
            (float)(shrinkage.own_diagonal * hessian->diagonal[i] + shrinkage.identity + damp +
                    ridge.flat + ridge.proportional * diagonal_of(&factoring->stats, shrinkage, i));
    device->upload(device, factoring->added, added, width * (int64_t)sizeof *added);

    struct factor_op op = {.hessian = hessian->sums,
                           .scale = (float)shrinkage.data,
                           .prior_scale = (float)shrinkage.prior,
                           .added = factoring->added,
                           .order = factoring->order,
                           .failed = factoring->failed,
                           .of_expert = factoring->of_expert};
    if (shrinkage.prior > 0)
        op.prior = factoring->stats.prior->sums;
    return op;
}

static void describe_fallback(struct factoring *factoring, struct shrinkage shrinkage)
{
    const struct stage_stats *stats = &factoring->stats;
    int64_t width = stats->hessian->sums.columns;
    char *text = factoring->fallback;
    const char *cause = stats->hessian->tokens ? "inputs all zero" : "no tokens";
    if (shrinkage.data == 0)
        snprintf(text, FALLBACK_LENGTH, "%s: %s", cause,
                 shrinkage.prior > 0 ? "used the layer's statistics" : "rounded to nearest");
    else if (stats->effective_tokens < (double)width)
        snprintf(text, FALLBACK_LENGTH,
                 "few tokens (%.0f effective for width %" PRId64 "): shrunk toward %s",
                 stats->effective_tokens, width,
                 shrinkage.prior > 0 ? "the layer's statistics" : "weighted rounding");
    else
        text[0] = '\0';
}

/* Whether there is anything to factor. */
static bool begin_factoring(struct factoring *factoring, int64_t group)
{
    if (factoring->group == group)
        return false;
    factoring->group = group;
    struct shrinkage shrinkage = choose_shrinkage(&factoring->stats);
    describe_fallback(factoring, shrinkage);
    factoring->usable = false;
    factoring->data_scale = shrinkage.data;
    if (shrinkage.data == 0 && shrinkage.prior == 0)
        return false;
    upload_order(factoring, shrinkage);
    return true;
}

/* One wait serves them all. */
static void try_factors(struct factoring *const *factorings, const double *damps, int count)
{
    struct worker *worker = factorings[0]->stats.hessian->worker;
    struct factor_op ops[MOST_FACTORED] = {0};
    int32_t failed[MOST_FACTORED] = {0};
    for (int i = 0; i < count; i++)
        ops[i] = operation_for(factorings[i], damps[i]);
    device_factor_batch(worker->device, ops, count);
    for (int i = 0; i < count; i++)
        worker_fetch(worker, &failed[i], ops[i].failed, sizeof *failed);
    worker_finish(worker);
    for (int i = 0; i < count; i++)
        factorings[i]->usable = !failed[i];
}

static void raise_damping(struct factoring *factoring, double damp)
{
    while (!factoring->usable && damp < MOST_DAMP) {
        damp = fmin(damp * 10, MOST_DAMP);
        try_factors(&factoring, &damp, 1);
    }
    size_t length = strlen(factoring->fallback);
    if (!factoring->usable)
        snprintf(factoring->fallback, FALLBACK_LENGTH, "no Cholesky factor: rounded to nearest");
    else
        snprintf(factoring->fallback + length, FALLBACK_LENGTH - length, "%sdamping raised to %g",
                 length ? "; " : "", damp);
}

void factoring_prepare_all(struct factoring *const *factorings, int count, int64_t group)
{
    assert(count <= MOST_FACTORED);
    struct factoring *begun[MOST_FACTORED];
    double damps[MOST_FACTORED];
    int size = 0;
    for (int i = 0; i < count; i++) {
        if (!begin_factoring(factorings[i], group))
            continue;
        damps[size] = fmax(factorings[i]->damp, LEAST_DAMP);
        begun[size++] = factorings[i];
    }
    if (size)
        try_factors(begun, damps, size);
    for (int i = 0; i < size; i++)
        if (!begun[i]->usable)
            raise_damping(begun[i], damps[i]);
}

void factoring_prepare(struct factoring *factoring, int64_t group)
{
    factoring_prepare_all(&factoring, 1, group);
}
