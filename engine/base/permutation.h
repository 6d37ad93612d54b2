/* A reordering of rows, columns or elements that swaps two axes. */
#ifndef QUENCH_BASE_PERMUTATION_H
#define QUENCH_BASE_PERMUTATION_H

#include "engine/base/error.h"

/* From `first` on, [..., groups, parts, unit] becomes [..., parts, groups, unit]. {0} does nothing.
 */
struct permutation {
    int64_t groups, parts, unit, first;
    int64_t sizes[4]; /* optional: each part's length in units, where that is not 1 */
};

/* Where the item at `index` goes. */
int64_t permutation_apply(const struct permutation *permutation, int64_t index);
/* How many of the `most` items from `index` on stay together. */
int64_t permutation_run(const struct permutation *permutation, int64_t index, int64_t most);
/* Only without `sizes`. */
struct permutation permutation_inverse(struct permutation permutation);
/* In place, in each row of [rows, columns] items of `item_bytes`. */
enum quench_status permute_columns(struct permutation permutation, void *values, int64_t rows,
                                   int64_t columns, int64_t item_bytes, struct quench_error *error);

#endif
