/*
 * An imatrix entry, the sums of each column's squared inputs, as weights for the scale search. Sums
 * from few tokens are mostly noise, so they are shrunk toward a prior.
 */
#ifndef QUENCH_QUANT_IMPORTANCE_H
#define QUENCH_QUANT_IMPORTANCE_H

#include "engine/quant/factoring.h"

/* From this many tokens on, sums are taken as they are. */
enum { IMPORTANCE_ENOUGH_TOKENS = 64 };

/* On the host, and of any scale. */
struct squares {
    const float *sums;
    const float *prior; /* the whole layer's; without one, all columns count alike */
    int64_t tokens;     /* negative if unknown, which counts as enough */
};

struct importance {
    struct worker *worker;
    int64_t width;
    struct buffer columns; /* f32 [width], with a mean of 1 */
    int64_t tokens;
    char fallback[FALLBACK_LENGTH]; /* empty if the sums were taken as they are */
};

struct importance importance_open(struct arenas *arenas, int64_t width);
void importance_set(struct importance *importance, struct squares squares);

#endif
