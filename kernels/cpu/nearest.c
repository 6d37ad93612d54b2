/*
 * Every entry is scored. A score is a sum over the digits, so it is the sum of its halves' scores,
 * which are tabulated. A half's digits ride in the low bits of its score, so the best low half to
 * go with a high one is a plain minimum.
 */
#include "kernels/cpu/nearest.h"

typedef float aligned_vector __attribute__((vector_size(VECTOR_BYTES)));

/* With the targets' own signs, and with the one sign flipped that costs least. */
struct scores {
    aligned_vector plain, flipped;
};

struct choice {
    vector score;
    vector_bits entry;
};

struct choices {
    struct choice plain, flipped;
};

/* The entries are in ascending order. */
void VARIANT(scanner_open)(struct scanner *scanner, enum grid_kind kind)
{
    struct codebook book = scanner->book = codebook_of(kind);
    uint8_t numbers[256] = {0};
    int shift = 16 / book.length, end = 0;
    scanner->kind = kind;
    scanner->half_count = book.length == VECTOR ? MOST_HALVES : book.radix * book.radix;
    for (int digit = 0; digit < book.radix; digit++)
        scanner->sizes[digit] = codebook_size(kind, digit);
    for (int number = 0; number < scanner->half_count; number++) {
        scanner->bits[number] =
            number ? scanner->bits[number / book.radix] << shift | number % book.radix : 0;
        numbers[scanner->bits[number]] = (uint8_t)number;
    }
    for (int number = 0, i = 0; number < scanner->half_count; number++) {
        for (; i < book.count && book.entries[i] >> 8 == scanner->bits[number]; i++)
            scanner->lows[end++] = numbers[book.entries[i] & 255];
        if (end % 2)
            scanner->lows[end++] = numbers[book.entries[i - 1] & 255];
        scanner->run_ends[number] = end;
    }
}

static ALWAYS_INLINE vector with_bits(vector score, int32_t bits)
{
    return (vector)(((vector_bits)score & ~255) | bits);
}

/* `bits` is NULL to leave them out. */
static ALWAYS_INLINE void score_halves(bool even, const struct scanner *scanner,
                                       const vector *targets, const float *importance,
                                       const int32_t *bits, struct scores *table)
{
    int radix = scanner->book.radix;
    /* Not 0, which would become subnormal. */
    table[0] = (struct scores){vector_of(0x1p-100F), vector_of(INFINITY)};
    for (int j = 0, count = 1; count < scanner->half_count; j++, count *= radix) {
        for (int digit = radix - 1; digit >= 0; digit--) {
            vector near = targets[j] - scanner->sizes[digit];
            vector far = targets[j] + scanner->sizes[digit];
            near *= near * importance[j];
            far *= far * importance[j];
            for (int i = 0, number = digit * count; i < count; i++, number++) {
                vector plain = table[i].plain + near;
                if (even) {
                    vector flipped = vector_min(table[i].flipped + near, table[i].plain + far);
                    table[number].flipped = bits ? with_bits(flipped, bits[number]) : flipped;
                }
                table[number].plain = bits ? with_bits(plain, bits[number]) : plain;
            }
        }
    }
}

static ALWAYS_INLINE struct choice choose(vector_bits mask, struct choice yes, struct choice no)
{
    return (struct choice){vector_select(mask, yes.score, no.score),
                           (vector_bits)vector_select(mask, (vector)yes.entry, (vector)no.entry)};
}

static ALWAYS_INLINE struct choice better(struct choice best, vector low, vector high, int32_t bits)
{
    struct choice own = {low + high, ((vector_bits)low & 255) | bits << 8};
    return choose(own.score < best.score, own, best);
}

static ALWAYS_INLINE struct choices scan_entries(bool even, const struct scanner *scanner,
                                                 const vector *targets, const float *importance)
{
    struct scores lows[MOST_HALVES], highs[MOST_HALVES];
    int half = scanner->book.length / 2;
    score_halves(even, scanner, targets, importance, scanner->bits, lows);
    score_halves(even, scanner, targets + half, importance + half, NULL, highs);
    struct choice plain = {vector_of(INFINITY), (vector_bits){0} + scanner->book.entries[0]};
    struct choice flipped_low = plain, flipped_high = plain;
    for (int number = 0, i = 0; number < scanner->half_count; number++) {
        struct scores low = {vector_of(INFINITY), vector_of(INFINITY)};
        for (; i < scanner->run_ends[number]; i += 2) {
            const struct scores *a = &lows[scanner->lows[i]], *b = &lows[scanner->lows[i + 1]];
            low.plain = vector_min(vector_min(a->plain, b->plain), low.plain);
            if (even)
                low.flipped = vector_min(vector_min(a->flipped, b->flipped), low.flipped);
        }
        int32_t bits = scanner->bits[number];
        plain = better(plain, low.plain, highs[number].plain, bits);
        if (even) {
            flipped_low = better(flipped_low, low.flipped, highs[number].plain, bits);
            flipped_high = better(flipped_high, low.plain, highs[number].flipped, bits);
        }
    }
    return (struct choices){
        plain, choose(flipped_low.score < flipped_high.score, flipped_low, flipped_high)};
}

static __attribute__((noinline)) struct choices
best_entries(const struct scanner *scanner, const vector *targets, const float *importance)
{
    return scanner->book.even ? scan_entries(true, scanner, targets, importance)
                              : scan_entries(false, scanner, targets, importance);
}

static __attribute__((noinline)) void entry_sizes(const struct scanner *scanner, vector_bits digits,
                                                  vector *sizes)
{
    int bits = 16 / scanner->book.length;
    for (int j = 0; j < scanner->book.length; j++, digits >>= bits) {
        vector size = vector_of(scanner->sizes[0]);
        for (int digit = 1; digit < scanner->book.radix; digit++)
            size = vector_select((digits & ((1 << bits) - 1)) == digit,
                                 vector_of(scanner->sizes[digit]), size);
        sizes[j] = size;
    }
}

static void nearest_shifted(const struct scanner *scanner, const float *steps,
                            const float *importance, const float *shifts, float *levels)
{
    vector targets[VECTOR], shift = {0};
    struct choice best = {0};
    for (int turn = 0; turn < (shifts ? 1 : 2); turn++) {
        vector tried = shifts ? LANES_AT(shifts, 0) : vector_of(turn ? -IQ1_SHIFT : IQ1_SHIFT);
        for (int j = 0; j < VECTOR; j++)
            targets[j] = LANES_AT(steps, j * STRIP) - tried;
        struct choice own = best_entries(scanner, targets, importance).plain;
        vector_bits takes = (own.score < best.score) | -(turn == 0);
        shift = vector_select(takes, tried, shift);
        best = choose(takes, own, best);
    }
    entry_sizes(scanner, best.entry, targets);
    for (int j = 0; j < VECTOR; j++)
        LANES_AT(levels, j * STRIP) = targets[j] + shift;
}

static void nearest_signed(const struct scanner *scanner, const float *steps,
                           const float *importance, float *levels)
{
    int length = scanner->book.length, span = codebook_span(&scanner->book);
    vector targets[VECTOR] = {0}, sizes[VECTOR] = {0}, least = vector_of(INFINITY);
    vector_bits odd = {0}, flipped = {0};
    for (int j = 0; j < span; j++) {
        targets[j] = (vector)((vector_bits)LANES_AT(steps, j * STRIP) & INT32_MAX);
        odd ^= (vector_bits)LANES_AT(steps, j * STRIP);
    }
    odd = (odd >> 31) & -(int32_t)scanner->book.even;
    struct choices first = best_entries(scanner, targets, importance);
    vector_bits in_first = odd;
    if (span > length) {
        struct choices second = best_entries(scanner, targets + length, importance + length);
        in_first &=
            first.flipped.score + second.plain.score < first.plain.score + second.flipped.score;
        entry_sizes(scanner, choose(odd & ~in_first, second.flipped, second.plain).entry,
                    sizes + length);
    }
    entry_sizes(scanner, choose(in_first, first.flipped, first.plain).entry, sizes);
    for (int j = 0; j < span; j++) {
        vector cost = importance[j] * targets[j] * sizes[j];
        flipped = (vector_bits)vector_select(cost < least, (vector)((vector_bits){0} + j),
                                             (vector)flipped);
        least = vector_min(cost, least);
    }
    for (int j = 0; j < span; j++) {
        vector_bits sign = (vector_bits)LANES_AT(steps, j * STRIP) ^ (odd & (flipped == j));
        LANES_AT(levels, j * STRIP) = (vector)((vector_bits)sizes[j] | (sign & INT32_MIN));
    }
}

void VARIANT(nearest_levels)(const struct scanner *scanner, const float *steps,
                             const float *importance, const float *shifts, float *levels)
{
    for (int lane = 0; lane < STRIP; lane += VECTOR_LANES)
        if (scanner->kind == GRID_BOOK_IQ1)
            nearest_shifted(scanner, steps + lane, importance, shifts ? shifts + lane : NULL,
                            levels + lane);
        else
            nearest_signed(scanner, steps + lane, importance, levels + lane);
}
