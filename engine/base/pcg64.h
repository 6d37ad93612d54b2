/* The numbers of NumPy's default_rng, for models whose constants were drawn from it. */
#ifndef QUENCH_BASE_PCG64_H
#define QUENCH_BASE_PCG64_H

#include <stdint.h>

struct pcg64 {
    __uint128_t state, increment;
};

struct pcg64 pcg64_seeded(uint32_t seed);
/* As its integers(0, bound), for a bound from 2^32 up. */
uint64_t pcg64_below(struct pcg64 *generator, uint64_t bound);

#endif
