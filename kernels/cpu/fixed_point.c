/*
 * Turns pairs of bf16 into pairs of 16-bit integers. A run's unit is the least power of two that
 * brings its Euclidean norm under 2^15. So no element overflows, and by Cauchy-Schwarz no sum of
 * products passes 2^30. Elements of 128 units or more, which is most of them, lose no bit.
 */
#include "kernels/cpu/panel.h"

#if HAS_FIXED_POINT
typedef uint32_t pairs __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));

struct measure {
    vector unit, inverse;
};

static ALWAYS_INLINE vector first_of(pairs words)
{
    return (vector)(words << 16);
}

static ALWAYS_INLINE vector second_of(pairs words)
{
    return (vector)(words & 0xffff0000U);
}

static ALWAYS_INLINE vector add_squares(vector sum, pairs words)
{
    vector first = first_of(words), second = second_of(words);
    return sum + vector_multiply_add(first, first, second * second);
}

/* The unit is NaN where the sum is not finite, which carries that into every product. */
static ALWAYS_INLINE struct measure measure_of(vector squares)
{
    /* With b the biased exponent of the sum, the norm is under 2^((b + 1) / 2 - 63). */
    pairs exponent = ((((pairs)squares >> 23) + 1) >> 1) + (127 - 63 - 15);
    return (struct measure){(vector)(exponent << 23) + squares * 0,
                            (vector)((254 - exponent) << 23)};
}

/* Adding 1.5 * 2^23 rounds to an integer, and leaves its two's complement in the low bits. */
static ALWAYS_INLINE pairs to_integers(pairs words, vector inverse)
{
    vector shift = vector_of(0x1.8p23F);
    pairs first = (pairs)vector_multiply_add(first_of(words), inverse, shift);
    pairs second = (pairs)vector_multiply_add(second_of(words), inverse, shift);
#if VECTOR_BYTES == 64
    return (first & 0xffffU) | second << 16;
#else
    return (pairs)_mm256_blend_epi16((__m256i)first, (__m256i)(second << 16), 0xaa);
#endif
}

void VARIANT(fix_panel)(float *panel, int64_t depth, float *units)
{
    pairs *lines = (pairs *)panel;
    vector squares[PANEL_VECTORS] = {{0}};
    for (int64_t word = 0; word < depth; word++)
        for (int part = 0; part < PANEL_VECTORS; part++)
            squares[part] = add_squares(squares[part], lines[word * PANEL_VECTORS + part]);
    struct measure measures[PANEL_VECTORS];
    for (int part = 0; part < PANEL_VECTORS; part++) {
        measures[part] = measure_of(squares[part]);
        ((vector *)units)[part] = measures[part].unit;
    }
    for (int64_t word = 0; word < depth; word++, lines += PANEL_VECTORS)
        for (int part = 0; part < PANEL_VECTORS; part++)
            lines[part] = to_integers(lines[part], measures[part].inverse);
}

/* Every lane of the result is the sum of all lanes. */
static ALWAYS_INLINE vector spread_sum(vector values)
{
#if VECTOR_BYTES == 64
    return vector_of(_mm512_reduce_add_ps(values));
#else
    values += (vector)_mm256_permute2f128_ps(values, values, 1);
    values += (vector)_mm256_permute_ps(values, 0x4e);
    return values + (vector)_mm256_permute_ps(values, 0xb1);
#endif
}

static ALWAYS_INLINE float fix_row(pairs *to, const uint16_t *from, int64_t count)
{
    const pairs *words = (const pairs *)from;
    int64_t whole = count / (2 * VECTOR_LANES), left = count % (2 * VECTOR_LANES), at = 0;
    pairs rest = {0};
    if (left)
        memcpy(&rest, words + whole, (size_t)left * sizeof *from);
    vector even = add_squares((vector){0}, rest), odd = {0};
    for (; at + 1 < whole; at += 2) {
        even = add_squares(even, words[at]);
        odd = add_squares(odd, words[at + 1]);
    }
    if (at < whole)
        even = add_squares(even, words[at]);
    struct measure measure = measure_of(spread_sum(even + odd));
    for (at = 0; at < whole; at++)
        to[at] = to_integers(words[at], measure.inverse);
    if (left)
        to[whole] = to_integers(rest, measure.inverse);
    return measure.unit[0];
}

void VARIANT(fix_rows)(float *to, int64_t step, struct matrix from, float *units)
{
    for (int64_t row = 0; row < from.rows; row++)
        units[row] = fix_row((pairs *)(to + row * step), matrix_at(from, row, 0), from.columns);
}
#endif
