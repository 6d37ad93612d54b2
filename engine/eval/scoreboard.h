/* Sums tokens' scores into perplexities and the distribution of KL divergence. */
#ifndef QUENCH_EVAL_SCOREBOARD_H
#define QUENCH_EVAL_SCOREBOARD_H

#include "kernels/kernels.h"

/* Start from {0}, with a float in `divergences` for every token if it is to be summed up. */
struct scoreboard {
    float *divergences;
    int64_t tokens, agreements;
    double nll[2];       /* sums of -log p(target): the reference's, then the other's */
    double nll_squares;  /* the other's */
    double sum, squares; /* of the divergences */
};

/* False, adding nothing, if the score is not finite. */
bool scoreboard_add(struct scoreboard *board, const struct score *score);
/* Needs one token at least. Sorts the divergences. */
void scoreboard_sum_up(const struct scoreboard *board, struct quench_evaluation *result);
struct quench_kind_scores scoreboard_means(const struct scoreboard *board);

#endif
