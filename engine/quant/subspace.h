/*
 * The best low-rank approximation of a matrix E, [N, K], in the norm trace(E A E'), by subspace
 * iteration. It is U U'E, where U holds the leading eigenvectors of E A E', so A is only ever
 * multiplied by. E comes in tiles of rows, once for each round.
 */
#ifndef QUENCH_QUANT_SUBSPACE_H
#define QUENCH_QUANT_SUBSPACE_H

#include "engine/quant/factoring.h"

/* p is the rank and some spare directions, which speed up convergence. */
struct subspace {
    struct worker *worker;
    const struct factoring *factoring; /* of A; NULL for the identity */
    struct matrix probes;              /* P, [p, K] */
    struct matrix left, right;         /* Y = P E', [p, N], and Z = Y E, [p, K] */
    struct matrix small;               /* [p, p] */
    uint64_t random;

    /* On the host: */
    float *unrotated, *rotated;           /* [p, the larger of N and K] */
    double *basis, *projected, *rotation; /* [p, p]; the last takes Y to U' */
    double *values, *work;
};

struct subspace subspace_open(struct arenas *arenas, int64_t rank, int64_t rows, int64_t columns);
/* Starts the first round. */
void subspace_start(struct subspace *subspace, const struct factoring *factoring);
/* `tile` is E's rows from `first_row` on, and `transposed` its transpose. Both f32. */
void subspace_add(const struct subspace *subspace, struct matrix tile, struct matrix transposed,
                  int64_t first_row);
/* Finds the best directions that the round has seen. */
void subspace_end_round(struct subspace *subspace);
void subspace_next_round(struct subspace *subspace);
/*
 * Given `left`, U', and given `right`, U'E, best direction first. The rows are in `rotated` until
 * the next call. Those past the rank of E are zero.
 */
float *subspace_rotate(const struct subspace *subspace, struct matrix factor);

#endif
