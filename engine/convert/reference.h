/* The original model's side of a statistics pass: it sums a stage's cross_term, batch by batch. */
#ifndef QUENCH_CONVERT_REFERENCE_H
#define QUENCH_CONVERT_REFERENCE_H

#include "engine/pipeline/feed.h"
#include "engine/quant/cross_term.h"

struct aim {
    const struct crossing *crossing;
    const struct cross_term *cross_term;
    struct supply supply;
    struct matrix original, gap; /* bf16: X, and X - Z */

    /* For an output projection: */
    struct outlet outlet;
    struct matrix miss, rounded_miss; /* E, in f32 and bf16 */
    struct buffer shares;
};

/* `crossing` has a mirror. */
struct aim aim_open(const struct crossing *crossing, struct arenas *arenas,
                    const struct stage *stage, const struct cross_term *cross_term);
/* `in` is Z. At a dense branch's output projection, this also takes the mirror across. */
void aim_add(const struct aim *aim, const struct batch *batch, struct matrix in);

#endif
