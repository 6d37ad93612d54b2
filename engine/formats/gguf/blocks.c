#include "engine/formats/gguf/blocks.h"

#include "engine/formats/gguf/codebook_blocks.h"
#include "engine/formats/gguf/ik_blocks.h"
#include "engine/formats/gguf/planes.h"
#include "kernels/grid_codes.h"

enum { MOST_MULTIPLES = 32, Q8_ZERO = 127 };

struct format {
    struct grid grid;
    int unit, second_unit; /* offsets of the f16 values d, and m or dmin */
    struct field codes;
    struct field multiples; /* a K-quant's sub-block scales, then its mins */
    int excess;             /* a multiple is stored with this added */
    bool folded;            /* the multiples are laid out as in Q4_K: see fold_multiples */
};

static const struct format FORMATS[GGUF_TYPE_LIMIT] = {
    [GGUF_Q4_0] = {GRID_Q4_0, .codes = {{2, 4, 16}}},
    [GGUF_Q4_1] = {GRID_Q4_1, 0, 2, .codes = {{4, 4, 16}}},
    [GGUF_Q5_0] = {GRID_Q5_0, .codes = {{6, 4, 16}, {2, 1, 1}}},
    [GGUF_Q5_1] = {GRID_Q5_1, 0, 2, .codes = {{8, 4, 16}, {4, 1, 1}}},
    [GGUF_Q8_0] = {GRID_Q8_0, .codes = {{2, 8, 32}}},
    [GGUF_IQ4_NL] = {GRID_IQ4_NL, .codes = {{2, 4, 16}}},
    [GGUF_Q2_K] = {GRID_Q2_K, 80, 82, .codes = {{16, 2, 32}}, .multiples = {{0, 4, 16}}},
    [GGUF_Q3_K] = {GRID_Q3_K, 108, .codes = {{32, 2, 32}, {0, 1, 32}},
                   .multiples = {{96, 4, 8}, {104, 2, 4}}, .excess = 32},
    [GGUF_Q4_K] = {GRID_Q4_K, 0, 2, .codes = {{16, 4, 32}}, .folded = true},
    [GGUF_Q5_K] = {GRID_Q5_K, 0, 2, .codes = {{48, 4, 32}, {16, 1, 32}}, .folded = true},
    [GGUF_Q6_K] = {GRID_Q6_K, 208, .codes = {{0, 4, 64}, {128, 2, 32}},
                   .multiples = {{192, 8, 16}}},
    [GGUF_IQ4_XS] = {GRID_IQ4_XS, .codes = {{8, 4, 16}}, .multiples = {{4, 4, 1}, {2, 2, 1}},
                     .excess = 32},
    [GGUF_MXFP4] = {GRID_MXFP4, .codes = {{1, 4, 16}}},
    [GGUF_NVFP4] = {GRID_NVFP4, .codes = {{4, 4, 8}}},
    [GGUF_Q1_0] = {GRID_Q1_0, .codes = {{2, 1, 1}}},
    [GGUF_Q2_0] = {GRID_Q2_0, .codes = {{2, 2, 1}}},
    [GGUF_TQ1_0] = {GRID_TERNARY, 52}, /* in base 3: see trit_place */
    [GGUF_TQ2_0] = {GRID_TERNARY, 64, .codes = {{0, 2, 32}}},
    [GGUF_IQ1_S] = {GRID_IQ1_S},
    [GGUF_IQ1_M] = {GRID_IQ1_M},
    [GGUF_IQ2_XXS] = {GRID_IQ2_XXS},
    [GGUF_IQ2_XS] = {GRID_IQ2_XS},
    [GGUF_IQ2_S] = {GRID_IQ2_S},
    [GGUF_IQ3_XXS] = {GRID_IQ3_XXS},
    [GGUF_IQ3_S] = {GRID_IQ3_S},
    [GGUF_Q6_0] = {GRID_Q6_0},
    [GGUF_IQ2_K] = {GRID_IQ2_K},
    [GGUF_IQ3_K] = {GRID_IQ3_K},
    [GGUF_IQ4_K] = {GRID_IQ4_K},
    [GGUF_IQ5_K] = {GRID_IQ5_K},
    [GGUF_IQ6_K] = {GRID_IQ6_K},
    [GGUF_IQ4_KS] = {GRID_IQ4_KS},
    [GGUF_IQ2_KS] = {GRID_IQ2_KS},
    [GGUF_IQ4_KSS] = {GRID_IQ4_KSS},
    [GGUF_IQ5_KS] = {GRID_IQ5_KS},
    [GGUF_IQ3_KS] = {GRID_IQ3_KS},
    [GGUF_IQ2_KL] = {GRID_IQ2_KL},
};

const struct grid *gguf_grid(enum gguf_type type)
{
    return &FORMATS[type].grid;
}

/* ---- Bits ---- */

/*
 * Eight scales s and eight minimums m, of 6 bits, in bytes 4 to 15. For j below 4:
 *
 *   byte 4 + j    top 2 of s[j+4] | s[j]
 *   byte 8 + j    top 2 of m[j+4] | m[j]
 *   byte 12 + j   low 4 of m[j+4] | low 4 of s[j+4]
 */
static void fold_multiples(const uint8_t *s, uint8_t *block)
{
    const uint8_t *m = s + 8;
    for (int j = 0; j < 4; j++) {
        block[4 + j] = (uint8_t)(s[j] | s[j + 4] >> 4 << 6);
        block[8 + j] = (uint8_t)(m[j] | m[j + 4] >> 4 << 6);
        block[12 + j] = (uint8_t)((s[j + 4] & 15) | m[j + 4] << 4);
    }
}

static void unfold_multiples(const uint8_t *block, uint8_t *s)
{
    uint8_t *m = s + 8;
    for (int j = 0; j < 4; j++) {
        s[j] = block[4 + j] & 63;
        m[j] = block[8 + j] & 63;
        s[j + 4] = (uint8_t)((block[12 + j] & 15) | block[4 + j] >> 6 << 4);
        m[j + 4] = (uint8_t)(block[12 + j] >> 4 | block[8 + j] >> 6 << 4);
    }
}

/* TQ1_0's byte is a fraction of 256 with up to five digits in base 3. Digit 0 is worth the most. */
struct trit_place {
    int byte, digit;
};

static const uint8_t POWERS_OF_3[] = {1, 3, 9, 27, 81};

static struct trit_place trit_place(int i)
{
    return i < 160   ? (struct trit_place){i % 32, i / 32}
           : i < 240 ? (struct trit_place){32 + i % 16, (i - 160) / 16}
                     : (struct trit_place){48 + i % 4, (i - 240) / 4};
}

static void pack_trits(const uint8_t *codes, uint8_t *block)
{
    for (int i = 0; i < SUPER_BLOCK; i++)
        block[trit_place(i).byte] += codes[i] * POWERS_OF_3[4 - trit_place(i).digit];
    for (int i = 0; i < FORMATS[GGUF_TQ1_0].unit; i++)
        block[i] = (uint8_t)((block[i] * 256 + 242) / 243);
}

static void unpack_trits(const uint8_t *block, uint8_t *codes)
{
    for (int i = 0; i < SUPER_BLOCK; i++)
        codes[i] = (uint8_t)(block[trit_place(i).byte] * POWERS_OF_3[trit_place(i).digit]) * 3 >> 8;
}

/* ---- Packing ---- */

static void pack_parameters(const struct format *format, const struct quantized_rows *rows,
                            int64_t first, uint8_t *block)
{
    const struct grid *grid = &format->grid;
    const float *scales = rows->scales + first / grid->group;
    const float *zeros = rows->zeros + first / grid->group;
    const float *units = grid->multiple_bits ? rows->units + grid_unit_index(grid, first) : NULL;
    if (grid->scaling == SCALING_POWER) {
        block[0] = (uint8_t)(float_bits(scales[0]) >> 23);
        return;
    }
    if (grid->scaling == SCALING_E4M3) {
        for (int i = 0; i < format->codes.low.offset; i++)
            block[i] = e4m3_code(scales[i] * rows->units[0]);
        return;
    }
    put_half(block + format->unit, units ? units[0] : scales[0]);
    if (!grid->symmetric)
        put_half(block + format->second_unit, units ? units[1] : zeros[0]);
    if (!units)
        return;
    uint8_t multiples[MOST_MULTIPLES] = {0};
    int groups = SUPER_BLOCK / (int)grid->group;
    for (int i = 0; i < groups; i++) {
        multiples[i] = (uint8_t)(grid_multiple(scales[i], units[0]) + format->excess);
        if (!grid->symmetric)
            multiples[groups + i] = (uint8_t)grid_multiple(-zeros[i], units[1]);
    }
    if (format->folded)
        fold_multiples(multiples, block);
    else
        pack_field(format->multiples, multiples, grid->symmetric ? groups : 2 * groups, block);
}

void gguf_pack(enum gguf_type type, const struct quantized_rows *rows, int64_t columns,
               int64_t first, int64_t count, uint8_t *bytes)
{
    const struct format *format = &FORMATS[type];
    const struct gguf_traits *traits = gguf_traits(type);
    memset(bytes, 0, (size_t)gguf_run_bytes(type, columns, first, count));
    for (int64_t at = first; at < first + count; at += traits->block, bytes += traits->bytes) {
        if (gguf_is_ik(type)) {
            bytes += ik_block_pack(type, rows, columns, at, bytes);
            continue;
        }
        if (grid_has_codebook(&format->grid)) {
            codebook_block_pack(type, rows, at, bytes);
            continue;
        }
        pack_parameters(format, rows, at, bytes);
        pack_field(format->codes, rows->codes + at, traits->block, bytes);
        for (int i = 0; type == GGUF_Q8_0 && i < 32; i++)
            bytes[2 + i] -= Q8_ZERO;
        for (int i = 1; type == GGUF_Q2_0 && i < traits->bytes; i++)
            bytes[i] ^= i == 1 ? 0x80 : 0xff; /* -scale, and 3 - code */
        if (type == GGUF_TQ1_0)
            pack_trits(rows->codes + at, bytes);
    }
}

/* ---- Decoding ---- */

/* Leaves each group's scale, and the weight that its level 0 stands for. */
static void unpack_parameters(const struct format *format, const uint8_t *block, float *scales,
                              float *offsets)
{
    const struct grid *grid = &format->grid;
    if (grid->scaling == SCALING_POWER) {
        scales[0] = e8m0_value(block[0]);
        return;
    }
    if (grid->scaling == SCALING_E4M3) {
        for (int i = 0; i < format->codes.low.offset; i++)
            scales[i] = block[i] == 0x7f ? 0 : small_float_abs(block[i] & 0x7fU, 3, 0x1p-6F);
        return;
    }
    float unit = scales[0] = get_half(block + format->unit);
    float second = offsets[0] = get_half(block + format->second_unit);
    if (!grid->multiple_bits)
        return;
    uint8_t multiples[MOST_MULTIPLES] = {0};
    int groups = SUPER_BLOCK / (int)grid->group;
    if (format->folded)
        unfold_multiples(block, multiples);
    else
        unpack_field(format->multiples, block, multiples, grid->symmetric ? groups : 2 * groups);
    for (int i = 0; i < groups; i++) {
        scales[i] = unit * (float)(int8_t)(multiples[i] - format->excess);
        offsets[i] = -(second * (float)multiples[groups + i]);
    }
}

/* In place, to signed levels. FP4's are doubled. */
static void level_codes(const struct grid *grid, uint8_t *codes, int count)
{
    static const int8_t doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    if (grid->kind == GRID_E2M1) {
        for (int i = 0; i < count; i++)
            codes[i] = (uint8_t)doubled[codes[i]];
    } else if (grid->kind == GRID_TABLE || grid->kind == GRID_SIGN) {
        for (int i = 0; i < count; i++)
            codes[i] = (uint8_t)(int)grid_level(grid->kind, codes[i]);
    } else if (grid->symmetric && grid->bits < 8) {
        uint8_t zero = (uint8_t)(grid->bits == 2 ? 1 : 1 << (grid->bits - 1));
        for (int i = 0; i < count; i += LANES)
            for (int lane = 0; lane < LANES; lane++)
                codes[i + lane] -= zero;
    }
}

static void decode_lanes(float *restrict values, const int8_t *restrict levels, float scale,
                         float offset)
{
    for (int lane = 0; lane < LANES; lane++)
        values[lane] = (float)levels[lane] * scale + offset;
}

void gguf_decode(enum gguf_type type, const uint8_t *row_scale, const uint8_t *bytes, int64_t count,
                 float *values)
{
    const struct format *format = &FORMATS[type];
    const struct grid *grid = &format->grid;
    const struct gguf_traits *traits = gguf_traits(type);
    int group_shift = __builtin_ctz((unsigned)grid->group);
    uint8_t codes[SUPER_BLOCK];
    float scales[MOST_MULTIPLES] = {0}, offsets[MOST_MULTIPLES] = {0};
    for (int64_t at = 0; at < count; at += traits->block, bytes += traits->bytes) {
        if (gguf_is_ik(type)) {
            ik_block_decode(type, row_scale, bytes, values + at);
            continue;
        }
        if (grid_has_codebook(grid)) {
            codebook_block_decode(type, bytes, values + at);
            continue;
        }
        unpack_parameters(format, bytes, scales, offsets);
        unpack_field(format->codes, bytes, codes, traits->block);
        if (type == GGUF_TQ1_0)
            unpack_trits(bytes, codes);
        level_codes(grid, codes, traits->block);
        for (int i = 0; i < traits->block; i += LANES) {
            int group = i >> group_shift;
            /* Adding -0 changes no value, not even the sign of a zero. */
            decode_lanes(values + at + i, (const int8_t *)codes + i,
                         grid->kind == GRID_E2M1 ? scales[group] / 2 : scales[group],
                         grid->symmetric ? -0.0F : offsets[group]);
        }
    }
}

/* ---- Unpacking, so that codes can move to another file as they are ---- */

bool gguf_unpacks(enum gguf_type type)
{
    return FORMATS[type].codes.low.bits &&
           (type <= GGUF_IQ4_XS || FORMATS[type].grid.scaling == SCALING_POWER);
}

void gguf_unpack(enum gguf_type type, const uint8_t *bytes, int64_t first, int64_t count,
                 struct code_rows to)
{
    const struct format *format = &FORMATS[type];
    const struct grid *grid = &format->grid;
    const struct gguf_traits *traits = gguf_traits(type);
    int zero = grid->kind == GRID_INTEGER    ? 1 << (grid->bits - 1)
               : grid->kind == GRID_BALANCED ? Q8_ZERO
                                             : 0;
    float scales[MOST_MULTIPLES] = {0}, offsets[MOST_MULTIPLES] = {0};
    for (int64_t at = first; at < first + count; at += traits->block, bytes += traits->bytes) {
        unpack_parameters(format, bytes, scales, offsets);
        unpack_field(format->codes, bytes, to.codes + at, traits->block);
        for (int i = 0; type == GGUF_Q8_0 && i < 32; i++)
            to.codes[at + i] += Q8_ZERO;
        for (int i = 0; i < traits->block / grid->group; i++) {
            to.scales[at / grid->group + i] = scales[i];
            to.zeros[at / grid->group + i] = grid->symmetric ? (float)zero : offsets[i];
        }
        if (!grid->multiple_bits)
            continue;
        float *units = to.units + grid_unit_index(grid, at);
        units[0] = get_half(bytes + format->unit);
        units[1] = grid->symmetric ? 0 : get_half(bytes + format->second_unit);
    }
}
