/* Quantizes a sample of a module's rows on every probe grid, to see how their errors compare. */
#ifndef QUENCH_PROBE_TRIAL_H
#define QUENCH_PROBE_TRIAL_H

#include "engine/convert/statistics.h"
#include "engine/probe/injected_error.h"
#include "engine/probe/sensitivity.h"

/* The statistics of one stage's input. */
struct input_stats {
    struct hessian hessian;
    /*
     * Only diagonals, and with no token much larger than the rest: the few huge ones of many
     * models would otherwise decide every comparison, although they bear errors well.
     */
    struct hessian squares, integer_errors, float_errors;
    struct factoring factoring;
};

/* Sums over the pass's tokens, into `stats`, which must not move afterwards. */
void input_stats_collect(struct input_stats *stats, const struct stage_pass *stage,
                         const struct hessian *prior, struct arenas *arenas);

struct trial {
    int module;
    const struct input_stats *inputs; /* NULL for an embedding */
    struct factoring *factoring;      /* NULL if methods round the module without data */
    struct error_ratios *ratios;      /* `share` times the module's are added here */
    double share;
    struct injected_error injected_errors[NOISE_COUNT]; /* out: the reference grid's errors */
};

/* The injected errors stay allocated in `arenas`. */
void trial_run(struct pipeline *pipeline, struct arenas *arenas, struct trial *trial);

#endif
