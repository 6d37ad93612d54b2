#include "engine/quant/importance.h"

#include <inttypes.h>
#include <stdio.h>

/* The prior counts as about this many tokens. */
static const double PRIOR_TOKENS = 8;

struct importance importance_open(struct arenas *arenas, int64_t width)
{
    return (struct importance){arenas->worker, width, .columns = arenas_words(arenas, width)};
}

/* The reciprocal of the mean, or 0 if there is nothing to go on. */
static double normaliser(const float *values, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; values && i < count; i++)
        sum += values[i];
    return sum > 0 ? (double)count / sum : 0;
}

static double prior_share(int64_t tokens)
{
    if (tokens < 0 || tokens >= IMPORTANCE_ENOUGH_TOKENS)
        return 0;
    double count = (double)tokens;
    return (1 - count / IMPORTANCE_ENOUGH_TOKENS) * PRIOR_TOKENS / (PRIOR_TOKENS + count);
}

static void describe_fallback(char *text, double share, int64_t tokens, bool has_prior)
{
    const char *prior = has_prior ? "the layer's statistics" : "equal importance";
    if (share == 0)
        text[0] = '\0';
    else if (share < 1)
        snprintf(text, FALLBACK_LENGTH, "few tokens (%" PRId64 "): shrunk toward %s", tokens,
                 prior);
    else
        snprintf(text, FALLBACK_LENGTH, "%s: used %s", tokens ? "inputs all zero" : "no tokens",
                 prior);
}

void importance_set(struct importance *importance, struct squares squares)
{
    struct worker *worker = importance->worker;
    if (!worker_ready(worker))
        return;
    int64_t width = importance->width;
    double own = normaliser(squares.sums, width), prior = normaliser(squares.prior, width);
    double share = own > 0 ? prior_share(squares.tokens) : 1;
    float *columns = worker->host_staging;
    for (int64_t i = 0; i < width; i++)
        columns[i] = (float)((1 - share) * own * squares.sums[i] +
                             share * (prior > 0 ? prior * squares.prior[i] : 1));
    worker->device->upload(worker->device, importance->columns, columns,
                           width * (int64_t)sizeof *columns);
    importance->tokens = max64(squares.tokens, 0);
    describe_fallback(importance->fallback, share, squares.tokens, prior > 0);
}
