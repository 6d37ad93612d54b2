/*
 * What a probe finds. A module's part of the KL divergence is taken as
 *
 *   its divergence on the reference grid  x  (its error on a grid / its error on the reference)
 *
 * and the parts add up. Each is kept for every way in which a method can round.
 */
#ifndef QUENCH_PROBE_SENSITIVITY_H
#define QUENCH_PROBE_SENSITIVITY_H

#include "engine/formats/scheme.h"
#include "engine/probe/grids.h"
#include "engine/quant/method.h"

/* Part of every probe's key: raise it when the figures or their layout change. */
enum { PROBE_VERSION = 5 };

/* GPTQ moves its errors to directions in which the inputs are small, so they spread otherwise. */
enum noise { NOISE_RTN, NOISE_GPTQ, NOISE_COUNT };

enum rounding_kind {
    KIND_RTN,         /* to nearest */
    KIND_IMATRIX,     /* the same, with scales searched by the columns' importance */
    KIND_GPTQ,        /* against the Hessian */
    KIND_GPTQ_SEARCH, /* the same, with scales searched */
    ROUNDING_KINDS
};

/* As multiples of the reference grid's error, unsearched, under the same kind of noise. */
struct error_ratios {
    float weights[PROBE_GRID_COUNT][ROUNDING_KINDS];
    float integer_inputs, float_inputs; /* of rounding the inputs; beside NOISE_RTN */
};

/* A site is one module, or one role of all a layer's routed experts. */
struct quench_probe {
    struct quench_probe_info info;
    int *sites; /* for each module */

    /* One block of floats, which is what is stored: */
    float (*divergences)[NOISE_COUNT]; /* for each module */
    struct error_ratios *ratios;       /* for each site */
    int64_t figure_count;
};

/* With all figures 0. NULL when memory runs out. */
struct quench_probe *sensitivity_new(const struct quench_model *model);
/* Figures from the shapes alone, to find out before a probe whether a fit can succeed. */
struct quench_probe *sensitivity_guess(const struct quench_model *model);
int64_t sensitivity_bytes(const struct quench_model *model);

static inline float *sensitivity_figures(const struct quench_probe *probe)
{
    return probe->divergences[0];
}

/* Whether every figure is finite and none is negative. */
bool sensitivity_is_sound(const struct quench_probe *probe);

/* As in struct quench_probe_info. */
int64_t sensitivity_tokens_offered(const struct quench_recipe *recipe);

/* A scheme and a method, made ready for asking about many modules. */
struct treatment {
    struct grid_estimate grid; /* its factor is 0 if nothing is rounded */
    enum rounding_kind rounding_kind;
    enum input_kind inputs;
    double left; /* the share of the weights' harm that later matrices do not cancel */
};

/* `scheme` is NULL for weights that stay as they are. */
struct treatment treatment_of(const struct scheme *scheme, const struct method *method);
struct treatment treatment_of_reference(const struct method *method);
double sensitivity_divergence(const struct quench_probe *probe, int module,
                              const struct treatment *treatment);

#endif
