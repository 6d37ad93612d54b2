/* O'Neill's PCG XSL RR 128/64, with the constants of her seed_seq as NumPy's SeedSequence has them.
 */
#include "engine/base/pcg64.h"

enum { POOL = 4 };

static __uint128_t join(uint64_t high, uint64_t low)
{
    return (__uint128_t)high << 64 | low;
}

static uint64_t next(struct pcg64 *generator)
{
    generator->state =
        generator->state * join(0x2360ED051FC65DA4, 0x4385DF649FCCF645) + generator->increment;
    uint64_t folded = (uint64_t)(generator->state >> 64) ^ (uint64_t)generator->state;
    int turn = (int)(generator->state >> 122);
    return folded >> turn | folded << (-turn & 63);
}

/* Moves the key on. */
static uint32_t scramble(uint32_t value, uint32_t *key, uint32_t step)
{
    value ^= *key;
    value *= *key *= step;
    return value ^ value >> 16;
}

struct pcg64 pcg64_seeded(uint32_t seed)
{
    const uint32_t in_step = 0x931E8875, out_step = 0x58F38DED;
    uint32_t pool[POOL], key = 0x43B0D7E5;
    for (int i = 0; i < POOL; i++)
        pool[i] = scramble(i ? 0 : seed, &key, in_step);
    for (int from = 0; from < POOL; from++) {
        for (int to = 0; to < POOL; to++) {
            if (to == from)
                continue;
            pool[to] = 0xCA01F9DD * pool[to] - 0x4973F715U * scramble(pool[from], &key, in_step);
            pool[to] ^= pool[to] >> 16;
        }
    }
    uint64_t words[4] = {0};
    key = 0x8B51F9DD;
    for (int i = 0; i < 8; i++)
        words[i / 2] |= (uint64_t)scramble(pool[i % POOL], &key, out_step) << 32 * (i % 2);
    struct pcg64 generator = {.increment = join(words[2], words[3]) << 1 | 1};
    generator.state = generator.increment + join(words[0], words[1]);
    next(&generator);
    return generator;
}

/* Lemire's method. */
uint64_t pcg64_below(struct pcg64 *generator, uint64_t bound)
{
    __uint128_t product = (__uint128_t)next(generator) * bound;
    while ((uint64_t)product < -bound % bound)
        product = (__uint128_t)next(generator) * bound;
    return (uint64_t)(product >> 64);
}
