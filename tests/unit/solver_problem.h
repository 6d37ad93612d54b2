/* A seeded problem for the solver's operations, on a device of the current variant. */
#ifndef QUENCH_TESTS_SOLVER_PROBLEM_H
#define QUENCH_TESTS_SOLVER_PROBLEM_H

#include "tests/unit/kernel_harness.h"

#define INTEGERS(bits_, group_, symmetric_, type)                                                  \
    {                                                                                              \
        .bits = (bits_), .group = (group_), .symmetric = (symmetric_), .scale_type = (type)        \
    }

/* One matrix with its statistics, and what the solver made of it. */
struct problem {
    struct device *device;
    struct buffer workspace;
    int64_t workspace_bytes;
    int64_t rows, width, stride, groups;
    struct grid grid;
    float *hessian, *prior, *added;
    float scale, prior_scale;
    int32_t *order;
    float *weights, *errors;        /* [rows, stride] */
    float *cross_term, *importance; /* optional: [rows, stride] and [width] */
    enum search_level search_level;
    float tensor_scale;
    bool gain;
    uint8_t *codes;
    float *scales, *zeros, *units, *energies, *losses;
};

/* From -1 to 1. */
double uniform(uint64_t *seed);

struct problem new_problem(int64_t rows, int64_t width, struct grid grid, int threads);
void free_problem(struct problem *p);
/* X'X of correlated inputs. The upper triangle holds NaN, so that reading it shows. */
float *new_hessian(const struct problem *p, int64_t tokens, uint64_t seed);
struct matrix hessian_of(const struct problem *p, const float *data);
float *element(const struct problem *p, float *hessian, int64_t i, int64_t j);
/* An element of A, the matrix that is factored. */
double target_element(const struct problem *p, int64_t i, int64_t j);
/* The paper's factor, with rows and columns by step. */
double *new_reference_factor(const struct problem *p);

bool factor(const struct problem *p);
/* Quantizes a copy of the weights, and measures the errors' energies. */
void quantize(const struct problem *p, bool sweep);

#endif
