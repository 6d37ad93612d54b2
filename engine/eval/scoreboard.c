#include "engine/eval/scoreboard.h"

#include <math.h>
#include <stdlib.h>

#include "engine/base/numbers.h"

bool scoreboard_add(struct scoreboard *board, const struct score *score)
{
    double normaliser[2];
    for (int i = 0; i < 2; i++)
        normaliser[i] = score->largest[i] + log(score->sum[i]);
    double divergence = score->logit_gap / score->sum[0] - normaliser[0] + normaliser[1];
    if (!isfinite(divergence))
        return false;
    for (int i = 0; i < 2; i++)
        board->nll[i] += normaliser[i] - score->target[i];
    divergence = fmax(divergence, 0); /* below by rounding only */
    if (board->divergences)
        board->divergences[board->tokens] = (float)divergence;
    board->tokens++;
    board->sum += divergence;
    board->squares += divergence * divergence;
    board->agreements += score->best[0] == score->best[1];
    return true;
}

static int compare_floats(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* Between the two nearest ranks, linearly. */
static double quantile(const float *sorted, int64_t count, double share)
{
    double rank = share * (double)(count - 1);
    int64_t below = (int64_t)floor(rank), above = (int64_t)ceil(rank);
    return sorted[below] + (rank - (double)below) * (sorted[above] - sorted[below]);
}

struct quench_evaluation scoreboard_result(const struct scoreboard *board)
{
    double tokens = (double)board->tokens, mean = board->sum / tokens;
    double variance = fmax(board->squares / tokens - mean * mean, 0);
    qsort(board->divergences, (size_t)board->tokens, sizeof(float), compare_floats);
    return (struct quench_evaluation){
        .tokens = board->tokens,
        .reference_perplexity = exp(board->nll[0] / tokens),
        .perplexity = exp(board->nll[1] / tokens),
        .kl_mean = mean,
        .kl_error = sqrt(variance / fmax(tokens - 1, 1)),
        .kl_median = quantile(board->divergences, board->tokens, 0.5),
        .kl_p99 = quantile(board->divergences, board->tokens, 0.99),
        .top1_agreement = (double)board->agreements / tokens,
    };
}

struct quench_kind_scores scoreboard_means(const struct scoreboard *board)
{
    double tokens = (double)max64(board->tokens, 1);
    return (struct quench_kind_scores){board->tokens, board->sum / tokens,
                                       exp(board->nll[1] / tokens), exp(board->nll[0] / tokens)};
}
