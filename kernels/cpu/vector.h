/* A variant's widest vector of floats, and arithmetic on it. NaN passes through all of it. */
#ifndef QUENCH_KERNELS_CPU_VECTOR_H
#define QUENCH_KERNELS_CPU_VECTOR_H

#include <math.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "kernels/cpu/cpu.h"

#define VECTOR_BYTES_portable 16
#define VECTOR_BYTES_avx2 32
#define VECTOR_BYTES_wide 64
#define VECTOR_BYTES_avx512 64
#define VECTOR_BYTES_amx 32 /* it only packs, and AVX2 lets more CPUs emulate it */
#define VECTOR_BYTES VARIANT(VECTOR_BYTES)

#if VECTOR_BYTES > 16 && !defined(EMULATED_INTRINSICS)
#include <immintrin.h>
#endif

/* Whether the CPU multiplies pairs of bf16. */
#if (defined(__AVX512BF16__) && VECTOR_BYTES == 64) || defined(EMULATED_INTRINSICS)
#define HAS_PAIRS 1
#else
#define HAS_PAIRS 0
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

enum { VECTOR_LANES = VECTOR_BYTES / 4 };

/*
 * Both may lie at any address that a float may. A vector aliases its elements already: with
 * may_alias as well, GCC keeps some of a tile's sums on the stack and loses a third of the speed.
 */
typedef float vector __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef int32_t vector_bits __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

/*
 * The build forbids contraction, so fused operations are asked for by name. vector_max and
 * vector_min give `b` if either is NaN.
 */
#if VECTOR_BYTES == 64
#define vector_of(value) ((vector)_mm512_set1_ps(value))
#define vector_multiply_add(a, b, c) ((vector)_mm512_fmadd_ps(a, b, c))
#define vector_max(a, b) ((vector)_mm512_max_ps(a, b))
#define vector_min(a, b) ((vector)_mm512_min_ps(a, b))
#elif VECTOR_BYTES == 32
#define vector_of(value) ((vector)_mm256_set1_ps(value))
#define vector_multiply_add(a, b, c) ((vector)_mm256_fmadd_ps(a, b, c))
#define vector_max(a, b) ((vector)_mm256_max_ps(a, b))
#define vector_min(a, b) ((vector)_mm256_min_ps(a, b))
#else
#define vector_of(value) ((vector){value, value, value, value})
#define vector_multiply_add(a, b, c) ((a) * (b) + (c))
#define vector_max(a, b) vector_select((a) > (b), a, b)
#define vector_min(a, b) vector_select((a) < (b), a, b)
#endif

static ALWAYS_INLINE vector vector_select(vector_bits mask, vector yes, vector no)
{
    return (vector)((mask & (vector_bits)yes) | (~mask & (vector_bits)no));
}

/* Reads no more than `available` floats; the other lanes are 0. */
static ALWAYS_INLINE vector vector_load(const float *from, int64_t available)
{
    if (available >= VECTOR_LANES)
        return *(const vector *)from;
    float lanes[VECTOR_LANES] = {0};
    for (int lane = 0; lane < available; lane++)
        lanes[lane] = from[lane];
    return *(const vector *)lanes;
}

static ALWAYS_INLINE float vector_sum(vector values)
{
    float sum = 0;
    for (int lane = 0; lane < VECTOR_LANES; lane++)
        sum += values[lane];
    return sum;
}

/* To about 3e-7. It is 0 below -86.5, so that no subnormal slows what follows. */
static ALWAYS_INLINE vector vector_exp(vector x)
{
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds to n and leaves n + 126 in the low bits. */
    const float shift = 0x1.8p23F + 126;
    vector shifted = vector_multiply_add(x, vector_of(1.44269504F), vector_of(shift));
    vector n = shifted - shift;
    vector r = vector_multiply_add(n, vector_of(-0.693359375F), x);
    r = vector_multiply_add(n, vector_of(2.12194440e-4F), r);
    /* Taylor's series of 2 exp(r), times 2^(n - 1), since 2^128 is no float. */
    vector series = vector_multiply_add(r, vector_of(2.0F / 720), vector_of(2.0F / 120));
    series = vector_multiply_add(series, r, vector_of(2.0F / 24));
    series = vector_multiply_add(series, r, vector_of(2.0F / 6));
    series = vector_multiply_add(series, r, vector_of(1.0F));
    series = vector_multiply_add(series, r, vector_of(2.0F));
    series = vector_multiply_add(series, r, vector_of(2.0F));
    typedef uint32_t unsigned_bits __attribute__((vector_size(VECTOR_BYTES)));
    vector result = series * (vector)((unsigned_bits)shifted << 23);
    result = (vector)((vector_bits)result & ~(x < -86.5F));
    return vector_select(x > 88.75F, vector_of(INFINITY), result);
}

#endif
