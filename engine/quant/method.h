/* A method chooses a grid's parameters and codes. */
#ifndef QUENCH_QUANT_METHOD_H
#define QUENCH_QUANT_METHOD_H

#include "kernels/kernels.h"

enum statistic { STATISTIC_NONE, STATISTIC_SQUARES, STATISTIC_HESSIAN };

struct method {
    const char *name;
    int forward_passes; /* none, one model's, or the original's too */
    enum statistic statistic;
    enum search_level search_level;
    double cross_term;    /* its weight: see cross_term.h */
    double relative_damp; /* of each diagonal element of the Hessian, added to it */
    bool row_gain;        /* on every grid: see method_gains_rows */
    bool half_quadratic;  /* minimises the L0.7 norm of the error in the weights */
    const char *scheme;   /* optional: the default scheme, in the formats that have it */
};

/* See engine/text/sink_samples.h. An importance matrix is kept as llama.cpp would make it. */
static inline bool method_adds_sink_samples(const struct method *method)
{
    return method->statistic == STATISTIC_HESSIAN;
}

/* See kernels/row_gain.h. A codebook shrinks the weights most, so every sweep makes up for it. */
static inline bool method_gains_rows(const struct method *method, const struct grid *grid)
{
    return method->row_gain || grid_has_codebook(grid);
}

/* In any letter case. NULL if there is none. */
const struct method *method_find(const char *name);
/* The imatrix method when a file supplies its statistics, so that it needs no forward pass. */
const struct method *method_with_imatrix_file(void);
/* Every name that method_find takes, and NULL past the last. */
const char *method_name_at(int index);

#endif
