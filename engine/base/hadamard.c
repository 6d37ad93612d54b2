#include "engine/base/hadamard.h"

#include <math.h>
#include <stddef.h>

/* The fixed length of the loops that the compiler is to vectorise. */
enum { LANES = 8 };

/* Drawn at random, once. */
static const int8_t SIGNS[HADAMARD_USUAL_BLOCK] = {
    1,  1,  -1, -1, 1,  1,  -1, -1, 1,  -1, -1, -1, -1, 1,  -1, 1,  -1, 1,  1,  1,  1,  1,  -1, 1,
    -1, 1,  -1, -1, 1,  -1, -1, 1,  -1, -1, -1, -1, -1, 1,  -1, -1, 1,  -1, 1,  1,  1,  -1, 1,  -1,
    -1, 1,  1,  -1, -1, -1, 1,  -1, 1,  -1, 1,  -1, 1,  1,  1,  -1, 1,  -1, 1,  1,  1,  -1, -1, -1,
    1,  -1, -1, 1,  -1, -1, -1, 1,  -1, -1, -1, 1,  -1, 1,  -1, 1,  1,  -1, 1,  -1, 1,  1,  -1, -1,
    -1, -1, -1, -1, 1,  1,  1,  1,  -1, -1, -1, 1,  1,  -1, 1,  1,  1,  -1, 1,  1,  1,  1,  -1, 1,
    -1, 1,  -1, -1, 1,  -1, -1, 1,  -1, -1, -1, 1,  -1, -1, 1,  -1, -1, -1, 1,  1,  -1, 1,  -1, 1,
    -1, 1,  1,  -1, -1, -1, 1,  1,  1,  -1, -1, 1,  1,  1,  -1, -1, -1, -1, -1, -1, 1,  1,  1,  1,
    1,  -1, -1, 1,  1,  -1, 1,  1,  1,  -1, 1,  1,  1,  -1, -1, 1,  -1, 1,  -1, -1, 1,  -1, 1,  -1,
    -1, 1,  -1, 1,  -1, -1, -1, 1,  1,  1,  1,  1,  -1, 1,  1,  -1, 1,  1,  1,  -1, 1,  -1, 1,  -1,
    -1, 1,  1,  -1, -1, -1, -1, -1, 1,  1,  -1, -1, -1, -1, 1,  1,  1,  1,  -1, 1,  1,  -1, -1, -1,
    1,  -1, 1,  1,  -1, 1,  -1, -1, 1,  -1, -1, 1,  1,  -1, 1,  1};

struct hadamard hadamard_of_block(int64_t block)
{
    return (struct hadamard){block, SIGNS, block};
}

static inline void butterflies(float *restrict low, float *restrict high, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        float sum = low[i] + high[i];
        high[i] = low[i] - high[i];
        low[i] = sum;
    }
}

/* The fast Walsh-Hadamard transform, without its factor. */
static void transform(float *values, int64_t size)
{
    for (int64_t half = 1; half < size; half *= 2) {
        for (float *low = values; low < values + size; low += 2 * half) {
            if (half < LANES)
                butterflies(low, low + half, half);
            for (int64_t i = 0; i + LANES <= half; i += LANES)
                butterflies(low + i, low + half + i, LANES);
        }
    }
}

/* One block, times its signs and S's factor. */
static void scale(struct hadamard hadamard, int64_t first, float *values)
{
    const int8_t *signs = hadamard.signs ? hadamard.signs + first % hadamard.period : NULL;
    float factor = 1 / sqrtf((float)hadamard.block);
    for (int64_t i = 0; i < hadamard.block; i++)
        values[i] *= signs ? (float)signs[i] * factor : factor;
}

void hadamard_apply(struct hadamard hadamard, int64_t first, float *values, int64_t count)
{
    for (int64_t at = 0; hadamard.block && at < count; at += hadamard.block) {
        scale(hadamard, first + at, values + at);
        transform(values + at, hadamard.block);
    }
}

void hadamard_undo(struct hadamard hadamard, int64_t first, float *values, int64_t count)
{
    for (int64_t at = 0; hadamard.block && at < count; at += hadamard.block) {
        transform(values + at, hadamard.block);
        scale(hadamard, first + at, values + at);
    }
}
