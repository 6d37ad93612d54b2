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
    board->nll_squares += pow(normaliser[1] - score->target[1], 2);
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

static double error_of_mean(double sum, double squares, double count)
{
    return sqrt(fmax(squares - sum * sum / count, 0) / fmax(count - 1, 1) / count);
}

static void average_blocks(const struct scoreboard *board, struct quench_evaluation *result)
{
    enum { SHORTEST_BLOCK = 16 };
    int count = result->block_count =
        (int)min64(divide_up(board->tokens, SHORTEST_BLOCK), QUENCH_KL_BLOCKS);
    for (int block = 0; block < count; block++) {
        int64_t first = board->tokens * block / count, end = board->tokens * (block + 1) / count;
        double sum = 0;
        for (int64_t i = first; i < end; i++)
            sum += board->divergences[i];
        result->block_kl[block] = (float)(sum / (double)(end - first));
    }
}

void scoreboard_sum_up(const struct scoreboard *board, struct quench_evaluation *result)
{
    double tokens = (double)board->tokens;
    average_blocks(board, result);
    qsort(board->divergences, (size_t)board->tokens, sizeof(float), compare_floats);
    result->tokens = board->tokens;
    result->reference_perplexity = exp(board->nll[0] / tokens);
    result->perplexity = exp(board->nll[1] / tokens);
    result->perplexity_error =
        result->perplexity * error_of_mean(board->nll[1], board->nll_squares, tokens);
    result->kl_mean = board->sum / tokens;
    result->kl_error = error_of_mean(board->sum, board->squares, tokens);
    result->kl_median = quantile(board->divergences, board->tokens, 0.5);
    result->kl_p99 = quantile(board->divergences, board->tokens, 0.99);
    result->kl_p999 = quantile(board->divergences, board->tokens, 0.999);
    result->kl_max = board->divergences[board->tokens - 1];
    result->top1_agreement = (double)board->agreements / tokens;
}

struct quench_kind_scores scoreboard_means(const struct scoreboard *board)
{
    double tokens = (double)max64(board->tokens, 1);
    return (struct quench_kind_scores){board->tokens, board->sum / tokens,
                                       exp(board->nll[1] / tokens), exp(board->nll[0] / tokens)};
}
