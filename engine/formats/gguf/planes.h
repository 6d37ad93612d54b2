/* The fields of GGUF's blocks, most of which are cut into planes of bits. */
#ifndef QUENCH_FORMATS_GGUF_PLANES_H
#define QUENCH_FORMATS_GGUF_PLANES_H

#include <string.h>

#include "engine/base/floats.h"

enum { LANES = 16 };

/*
 * Some bits of each number in a list. `run` numbers lie in consecutive bytes, and the next `run`
 * in the bits above them, until those bytes are full. With 4 bits and a run of 16:
 *
 *   byte      0       1      ...   15       16
 *   number  16|0    17|1     ...  31|15    48|32
 */
struct plane {
    int offset, bits, run;
};

/* The low bits of each number, then the high ones if there are any. */
struct field {
    struct plane low, high;
};

/* to |= (from >> down & mask) << up */
static inline void move_bits(uint8_t *restrict to, const uint8_t *restrict from, int count,
                             int down, uint8_t mask, int up)
{
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            to[i + lane] |= (uint8_t)((from[i + lane] >> down & mask) << up);
    for (; i < count; i++)
        to[i] |= (uint8_t)((from[i] >> down & mask) << up);
}

/* These two add to what is there. The plane holds the numbers' bits from `low_bit` up. */
static inline void pack_plane(struct plane plane, int low_bit, const uint8_t *numbers, int count,
                              uint8_t *block)
{
    uint8_t mask = (uint8_t)((1 << plane.bits) - 1), *bytes = block + plane.offset;
    for (int i = 0; plane.bits && i < count; bytes += plane.run)
        for (int shift = 0; shift < 8; shift += plane.bits, i += plane.run)
            move_bits(bytes, numbers + i, plane.run, low_bit, mask, shift);
}

static inline void unpack_plane(struct plane plane, int low_bit, const uint8_t *block,
                                uint8_t *numbers, int count)
{
    const uint8_t mask = (uint8_t)((1 << plane.bits) - 1), *bytes = block + plane.offset;
    for (int i = 0; plane.bits && i < count; bytes += plane.run)
        for (int shift = 0; shift < 8; shift += plane.bits, i += plane.run)
            move_bits(numbers + i, bytes, plane.run, shift, mask, low_bit);
}

static inline void pack_field(struct field field, const uint8_t *numbers, int count, uint8_t *block)
{
    pack_plane(field.low, 0, numbers, count, block);
    pack_plane(field.high, field.low.bits, numbers, count, block);
}

static inline void unpack_field(struct field field, const uint8_t *block, uint8_t *numbers,
                                int count)
{
    memset(numbers, 0, (size_t)count);
    unpack_plane(field.low, 0, block, numbers, count);
    unpack_plane(field.high, field.low.bits, block, numbers, count);
}

static inline void put_half(uint8_t *to, float value)
{
    uint16_t half = float_to_f16(value);
    memcpy(to, &half, sizeof half);
}

static inline float get_half(const uint8_t *from)
{
    uint16_t half;
    memcpy(&half, from, sizeof half);
    return f16_to_float(half);
}

#endif
