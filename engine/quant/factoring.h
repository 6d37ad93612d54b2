/*
 * GPTQ's preparation of a Hessian: damping, act-order and the Cholesky factor, with more damping if
 * that fails. Unlike GPTQ, it keeps each group's columns together, and with few tokens shrinks the
 * Hessian toward a prior.
 */
#ifndef QUENCH_QUANT_FACTORING_H
#define QUENCH_QUANT_FACTORING_H

#include "engine/quant/cross_term.h"
#include "engine/quant/hessian.h"

enum { FALLBACK_LENGTH = 160, MOST_FACTORED = 8 };

/* The calibration statistics of one stage's input. */
struct stage_stats {
    const struct hessian *hessian;
    const struct hessian *prior; /* optional; without one the prior is the Hessian's diagonal */
    struct cross_term cross_term;
    double effective_tokens; /* (sum g^2)^2 / sum g^4 over the gates g that scaled the tokens */
    int64_t sink_samples;    /* among the Hessian's tokens */
    bool routed;             /* an expert's, which is shrunk however many tokens it has */
};

struct factoring {
    struct stage_stats stats;
    double damp;          /* of the mean diagonal element, added to each */
    double relative_damp; /* of each diagonal element, added to it */
    bool of_expert;       /* one of many that the caller batches: see device_factor_batch */
    struct buffer order, added, failed;
    struct ranked_column *ranking; /* on the host */

    /* The outcome of factoring_prepare: */
    int64_t group;
    bool usable;                    /* if not, round to nearest */
    double data_scale;              /* the Hessian's multiplier in the factored matrix */
    char fallback[FALLBACK_LENGTH]; /* empty if all went as asked */
};

struct factoring factoring_open(struct arenas *arenas, struct stage_stats stats, double damp,
                                double relative_damp);
/* Factors in an order that suits this grid_order_group, unless that is done already. */
void factoring_prepare(struct factoring *factoring, int64_t group);
/* The same for up to MOST_FACTORED of one worker, together. */
void factoring_prepare_all(struct factoring *const *factorings, int count, int64_t group);

#endif
