/* Hessians for the solver's checks. Their inputs are so alike that a sweep has much to gain. */
#ifndef QUENCH_KERNELS_SELFTEST_PROBLEM_H
#define QUENCH_KERNELS_SELFTEST_PROBLEM_H

#include "kernels/selftest/harness.h"

enum { MOST_CHECKED = 9 }; /* operations in a batch: one more than a card takes at once */

/* Each `variation` is another one. NaN fills the upper triangle. */
struct matrix problem_hessian(struct selftest *test, int64_t width, int variation);
void problem_accept_factor(struct selftest *test, struct matrix hessian);

/* The operands of `factor`, in an order that scrambles the groups and the columns in each. */
struct factor_op problem_make(struct selftest *test, int64_t width, int64_t group, bool with_prior);
/* Runs `factor`, and compares its verdict. */
void problem_factor(struct selftest *test, const struct factor_op *op);
/* out = in A, on the host. */
void problem_multiply(const struct selftest *test, const struct factor_op *op, double *out,
                      const double *in);

#endif
