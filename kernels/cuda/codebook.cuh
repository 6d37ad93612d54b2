/* The nearest point of a codebook grid. Each lane holds a line, and scores a share of the entries.
 */
#ifndef QUENCH_KERNELS_CUDA_CODEBOOK_CUH
#define QUENCH_KERNELS_CUDA_CODEBOOK_CUH

#include "kernels/cuda/fits.cuh"

/* Scores with their entries' indices in the low bits: as they are, and with one sign flipped. */
struct entry_keys {
    uint32_t plain, flipped;
};

DEVICE uint32_t key_of(float score, int index)
{
    return (float_bits(score) & ~(uint32_t)(MOST_ENTRIES - 1)) | (uint32_t)index;
}

DEVICE uint32_t lanes_min(uint32_t key)
{
    return ~lanes_max(~key);
}

/* For the entry's worth of lanes from `first` on. */
DEVICE entry_keys best_entries(grid_kind kind, const codebook &book, int first, float target,
                               float importance)
{
    float targets[VECTOR] = {}, weights[VECTOR] = {};
    for (int j = 0; j < VECTOR && j < book.length; j++) {
        targets[j] = __shfl_sync(ALL_LANES, target, first + j);
        weights[j] = __shfl_sync(ALL_LANES, importance, first + j);
    }
    entry_keys best = {UINT32_MAX, UINT32_MAX};
    for (int i = lane_index(); i < book.count; i += WARP) {
        float score = 0, flip = INFINITY;
        for (int j = 0; j < VECTOR && j < book.length; j++) {
            float size = codebook_size(kind, codebook_digit(&book, book.entries[i], j));
            float cost = weights[j] * targets[j] * size;
            score += weights[j] * (targets[j] - size) * (targets[j] - size);
            flip = cost < flip ? cost : flip;
        }
        uint32_t plain = key_of(score, i), flipped = key_of(score + 4 * flip, i);
        best = {plain < best.plain ? plain : best.plain,
                flipped < best.flipped ? flipped : best.flipped};
    }
    return {lanes_min(best.plain), book.even ? lanes_min(best.flipped) : 0};
}

DEVICE float own_size(grid_kind kind, const codebook &book, uint32_t key)
{
    int entry = book.entries[key & (uint32_t)(book.count - 1)];
    return codebook_size(kind, codebook_digit(&book, entry, lane_index() % book.length));
}

/* For the codebook_span lanes from `first` on. IQ1's `shift` is 0 if the vector may choose. */
DEVICE float nearest_in_span(grid_kind kind, const codebook &book, int first, float steps,
                             float importance, float shift)
{
    if (kind == GRID_BOOK_IQ1) {
        float tried = shift != 0 ? shift : IQ1_SHIFT;
        uint32_t key = best_entries(kind, book, first, steps - tried, importance).plain;
        uint32_t other =
            shift != 0 ? key : best_entries(kind, book, first, steps + tried, importance).plain;
        return other < key ? own_size(kind, book, other) - tried
                           : own_size(kind, book, key) + tried;
    }
    int place = lane_index() - first;
    bool inside = place >= 0 && place < codebook_span(&book), negative = steps < 0;
    bool odd = book.even && lanes_sum((int)(inside && negative)) % 2;
    entry_keys low = best_entries(kind, book, first, fabsf(steps), importance);
    uint32_t key = odd ? low.flipped : low.plain;
    if (codebook_span(&book) > book.length) {
        entry_keys high = best_entries(kind, book, first + book.length, fabsf(steps), importance);
        bool in_low = float_from_bits(low.flipped) + float_from_bits(high.plain) <
                      float_from_bits(low.plain) + float_from_bits(high.flipped);
        entry_keys own = place < book.length ? low : high;
        key = odd && in_low == (place < book.length) ? own.flipped : own.plain;
    }
    float size = own_size(kind, book, key);
    if (odd) {
        key = inside ? key_of(importance * fabsf(steps) * size, place) : UINT32_MAX;
        negative ^= lanes_min(key) == key;
    }
    return negative ? -size : size;
}

#endif
