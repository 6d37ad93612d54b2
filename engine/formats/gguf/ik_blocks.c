#include "engine/formats/gguf/ik_blocks.h"

#include "engine/formats/gguf/planes.h"
#include "kernels/iqk.h"

enum { MOST_GROUPS = SUPER_BLOCK / 16, KSS_BYTES = 128, Q6_0_BYTES = 26 };

/* A block that has its own unit, or Q6_0's scale, starts with it. */
static const struct format {
    struct field codes, multiples;
    struct plane
        raised; /* each group's flag; without bits, it is bit 0 of an odd multiple's byte */
    int excess; /* a multiple is stored with this added */
} FORMATS[GGUF_TYPE_LIMIT] = {
    [GGUF_Q6_0] = {{{10, 4, 16}, {2, 2, 8}}},
    [GGUF_IQ2_K] = {{{12, 2, 32}}, {{4, 4, 1}}, {2, 1, 1}, 8},
    [GGUF_IQ3_K] = {{{14, 2, 32}, {78, 1, 32}}, {{6, 4, 1}, {4, 1, 1}}, {2, 1, 1}},
    [GGUF_IQ4_K] = {{{16, 4, 16}}, {{8, 4, 1}, {4, 2, 1}}, {2, 1, 1}, 32},
    [GGUF_IQ5_K] = {{{16, 4, 32}, {144, 1, 32}}, {{8, 4, 1}, {4, 2, 1}}, {2, 1, 1}, 32},
    [GGUF_IQ6_K] = {{{20, 4, 32}, {148, 2, 32}}, {{4, 8, 16}}, {2, 1, 1}},
    [GGUF_IQ2_KS] = {{{6, 2, 32}}, {{2, 4, 1}, {1, 1, 1}}, {0, 1, 1}, 16},
    [GGUF_IQ3_KS] = {{{6, 2, 32}, {70, 1, 32}}, {{2, 4, 4}, {0, 1, 1}}, {1, 1, 1}, 16},
    [GGUF_IQ4_KS] = {{{8, 4, 16}}, {{0, 8, 8}}, .excess = 127},
    [GGUF_IQ5_KS] = {{{8, 4, 32}, {136, 1, 32}}, {{0, 8, 8}}, .excess = 127},
    [GGUF_IQ4_KSS] = {{{8, 4, 16}}, {{0, 8, 8}}, .excess = 127}, /* before `squeeze` */
    [GGUF_IQ2_KL] = {{{6, 4, 16}, {70, 1, 16}}, {{2, 4, 4}, {0, 2, 1}}, .excess = 32}, /* pairs */
};

/* ---- What planes cannot say ---- */

/*
 * IQ4_KSS is IQ4_KS without its 8 bytes of multiples. Each 16 bits of codes, whose parity is even,
 * are the Gray code of a word's upper 15 bits, and bit 0 of word k is bit k of those bytes.
 */
static void squeeze(const uint8_t *plain, uint8_t *block)
{
    for (int k = 0; k < KSS_BYTES / 2; k++) {
        uint16_t word;
        memcpy(&word, plain + 8 + 2 * k, sizeof word);
        for (int shift = 1; shift < 16; shift *= 2)
            word ^= word >> shift;
        word = (uint16_t)((word & ~1) | (plain[k / 8] >> k % 8 & 1));
        memcpy(block + 2 * k, &word, sizeof word);
    }
}

static void unsqueeze(const uint8_t *block, uint8_t *plain)
{
    memset(plain, 0, 8);
    for (int k = 0; k < KSS_BYTES / 2; k++) {
        uint16_t word;
        memcpy(&word, block + 2 * k, sizeof word);
        plain[k / 8] |= (uint8_t)((word & 1) << k % 8);
        word = (uint16_t)((word & ~1) ^ word >> 1);
        memcpy(plain + 8 + 2 * k, &word, sizeof word);
    }
}

/* Q6_0's high bits have their second and third runs exchanged. */
static void exchange_runs(uint8_t *block)
{
    for (int i = 2; i < 10; i++)
        block[i] = (uint8_t)((block[i] & 0xc3) | (block[i] & 0x0c) << 2 | (block[i] & 0x30) >> 2);
}

/* IQ2_KL numbers the pairs that exist, in order. */
static void number_pairs(const uint8_t *codes, uint8_t *numbers)
{
    for (int i = 0; i < SUPER_BLOCK / 2; i++, codes += 2)
        numbers[i] =
            (uint8_t)__builtin_popcountll(IQK_PAIRS & ((1ULL << (8 * codes[0] + codes[1])) - 1));
}

/* In place. */
static void spell_pairs(uint8_t *codes)
{
    uint8_t pairs[32];
    uint64_t left = IQK_PAIRS;
    for (int number = 0; number < 32; number++, left &= left - 1)
        pairs[number] = (uint8_t)__builtin_ctzll(left);
    for (int64_t i = SUPER_BLOCK / 2 - 1; i >= 0; i--) {
        uint8_t pair = pairs[codes[i]];
        codes[2 * i] = pair / 8;
        codes[2 * i + 1] = pair % 8;
    }
}

/* IQ3_K holds half a multiple's size, and in bit 4 its sign. */
static uint8_t multiple_field(enum gguf_type type, int multiple)
{
    if (type == GGUF_IQ3_K)
        return (uint8_t)(multiple < 0 ? -multiple / 2 | 16 : multiple / 2);
    return (uint8_t)(multiple + FORMATS[type].excess);
}

static int field_multiple(enum gguf_type type, uint8_t field)
{
    if (type == GGUF_IQ3_K)
        return (2 * (field & 15) + 1) * (field & 16 ? -1 : 1);
    return (int8_t)(field - FORMATS[type].excess);
}

static bool has_flags_in_multiples(enum gguf_type type)
{
    return gguf_grid(type)->odd_multiples && !FORMATS[type].raised.bits;
}

/* ---- Packing ---- */

static void pack_groups(enum gguf_type type, const struct quantized_rows *rows, int64_t first,
                        float unit, uint8_t *block)
{
    uint8_t multiples[MOST_GROUPS] = {0}, flags[MOST_GROUPS] = {0};
    int size = (int)gguf_grid(type)->group, groups = SUPER_BLOCK / size;
    for (int i = 0; i < groups; i++) {
        multiples[i] = multiple_field(type, grid_multiple(rows->scales[first / size + i], unit));
        flags[i] = rows->zeros[first / size + i] != 0;
        if (has_flags_in_multiples(type))
            multiples[i] = (multiples[i] & ~1) | flags[i];
    }
    pack_field(FORMATS[type].multiples, multiples, groups, block);
    pack_plane(FORMATS[type].raised, 0, flags, groups, block);
}

static void pack_block(enum gguf_type type, const struct quantized_rows *rows, int64_t first,
                       float unit, uint8_t *block)
{
    uint8_t numbers[SUPER_BLOCK / 2];
    pack_groups(type, rows, first, unit, block);
    if (type == GGUF_IQ2_KL) {
        number_pairs(rows->codes + first, numbers);
        pack_field(FORMATS[type].codes, numbers, SUPER_BLOCK / 2, block);
    } else {
        pack_field(FORMATS[type].codes, rows->codes + first, SUPER_BLOCK, block);
    }
}

int ik_block_pack(enum gguf_type type, const struct quantized_rows *rows, int64_t columns,
                  int64_t first, uint8_t *bytes)
{
    const struct grid *grid = gguf_grid(type);
    if (type == GGUF_Q6_0) {
        put_half(bytes, rows->scales[first / grid->group]);
        pack_field(FORMATS[type].codes, rows->codes + first, (int)grid->group, bytes);
        exchange_runs(bytes);
        return 0;
    }
    int64_t column = first % columns;
    float unit = rows->units[first / columns * grid_unit_count(grid, columns) +
                             grid_unit_index(grid, column)];
    int before = column ? 0 : gguf_traits(type)->row_scale;
    if (before == sizeof unit)
        memcpy(bytes, &unit, sizeof unit);
    else if (before || !grid_has_row_unit(grid))
        put_half(bytes, unit);
    uint8_t plain[8 + KSS_BYTES] = {0};
    pack_block(type, rows, first, unit, type == GGUF_IQ4_KSS ? plain : bytes + before);
    if (type == GGUF_IQ4_KSS)
        squeeze(plain, bytes + before);
    return before;
}

/* ---- Decoding ---- */

static void decode_q6_0(const uint8_t *bytes, float *values)
{
    uint8_t block[Q6_0_BYTES], codes[2 * LANES];
    exchange_runs(memcpy(block, bytes, sizeof block));
    unpack_field(FORMATS[GGUF_Q6_0].codes, block, codes, 2 * LANES);
    float scale = get_half(block);
    for (int i = 0; i < 2 * LANES; i++)
        values[i] = (float)(codes[i] - 32) * scale;
}

static float unit_of(const struct grid *grid, const uint8_t *row_scale, const uint8_t *block)
{
    float unit;
    if (grid->scale_type == ELEMENT_F16)
        return get_half(grid_has_row_unit(grid) ? row_scale : block);
    memcpy(&unit, row_scale, sizeof unit);
    return unit;
}

void ik_block_decode(enum gguf_type type, const uint8_t *row_scale, const uint8_t *bytes,
                     float *values)
{
    if (type == GGUF_Q6_0) {
        decode_q6_0(bytes, values);
        return;
    }
    const struct format *format = &FORMATS[type];
    const struct grid *grid = gguf_grid(type);
    uint8_t plain[8 + KSS_BYTES], codes[SUPER_BLOCK];
    uint8_t multiples[MOST_GROUPS] = {0}, flags[MOST_GROUPS] = {0};
    if (type == GGUF_IQ4_KSS) {
        unsqueeze(bytes, plain);
        bytes = plain;
    }
    int size = (int)grid->group, groups = SUPER_BLOCK / size,
        in_multiples = has_flags_in_multiples(type);
    unpack_field(format->multiples, bytes, multiples, groups);
    unpack_plane(format->raised, 0, bytes, flags, groups);
    unpack_field(format->codes, bytes, codes, type == GGUF_IQ2_KL ? SUPER_BLOCK / 2 : SUPER_BLOCK);
    if (type == GGUF_IQ2_KL)
        spell_pairs(codes);
    const float *levels = iqk_levels(grid->bits), unit = unit_of(grid, row_scale, bytes);
    for (int group = 0; group < groups; group++) {
        int flag = flags[group] | (multiples[group] & in_multiples);
        float zero = flag ? iqk_raised_zero(grid) : 0;
        float scale =
            unit * (float)field_multiple(type, (uint8_t)(multiples[group] & ~in_multiples));
        for (int i = group * size; i < (group + 1) * size; i++)
            values[i] = (levels[codes[i]] - zero) * scale;
    }
}
