/*
 * A grid is a quantization scheme's arithmetic: each weight becomes a code, decoded with its
 * group's scale and zero point. Some grids quantize the scales too, against second-level scales
 * called units: a K-quant's d and dmin, or NVFP4's global scale. Every method leaves these arrays,
 * which grid_weight decodes:
 *
 *   codes   u8  [rows, columns]
 *   scales  f32 [rows, grid_group_count]    the whole step, with any unit multiplied in
 *   zeros   f32 [rows, grid_group_count]    see enum grid_zero
 *   units   f32 [rows, grid_unit_count]     see enum grid_scaling; most grids have none
 *
 *   weight = (level(code) - zero) * scale,  or level(code) * scale + zero with ZERO_OFFSET
 */
#ifndef QUENCH_KERNELS_GRID_H
#define QUENCH_KERNELS_GRID_H

#include <stdbool.h>
#include <stdint.h>

enum element { ELEMENT_F32, ELEMENT_BF16, ELEMENT_F16 };

static inline int64_t element_bytes(enum element type)
{
    return type == ELEMENT_F32 ? 4 : 2;
}

/* The level that a code stands for. All kinds but the first are symmetric. */
enum grid_kind {
    GRID_INTEGER,  /* the code itself, 0 to 2^bits - 1; a symmetric grid's zero is 2^(bits-1) */
    GRID_BALANCED, /* the code itself, 0 to 2M, with M = 2^(bits-1) - 1; the zero is M */
    GRID_TABLE,    /* entry `code` of IQ4's sixteen levels, -127 to 113; the zero is 0 */
    GRID_E4M3,     /* the code is the FP8 byte, never a NaN; the zero is 0 */
    GRID_E2M1,     /* the code is the FP4 nibble, with the sign in bit 3; the zero is 0 */
    GRID_SIGN,     /* -1 for code 0, and 1 for code 1; the zero is 0 */
    /*
     * ik_llama.cpp's: entry `code` of iqk_levels(bits). The zero is 0, or else iqk_raised_zero, as
     * each group chooses. The last two tie the codes of grid_tied_span columns: see iqk.h.
     */
    GRID_IQK,
    GRID_IQK_EVEN,  /* four codes have an even number of set bits between them */
    GRID_IQK_PAIRS, /* only half of all pairs of codes exist */
    /*
     * The rest are codebooks, which allow only some vectors of codes: see codebook.h. A code is a
     * digit, and in bit 3 the sign of its level, or of IQ1's shift. The zero is 0.
     */
    GRID_BOOK_IQ1,
    GRID_BOOK_IQ2_XXS,
    GRID_BOOK_IQ2_XS,
    GRID_BOOK_IQ2_S,
    GRID_BOOK_IQ3_XXS,
    GRID_BOOK_IQ3_S,
};

/* What `zeros` holds when the grid is not symmetric. */
enum grid_zero {
    ZERO_WHOLE,  /* a code */
    ZERO_FREE,   /* any value of scale_type, counted in steps */
    ZERO_OFFSET, /* the weight that code 0 stands for: a value of scale_type, or a multiple */
};

/* The values that a scale can take. Units come in pairs, and an unused second one is 0. */
enum grid_scaling {
    /* Any value of scale_type. Only a grid with DEFAULT_FIT_SEARCH has scales of 0. */
    SCALING_FLOAT,
    /*
     * llama.cpp's K-quants. Each SUPER_BLOCK columns have the units (d, dmin), values of scale_type
     * and of either sign. scale = s * d and zero = -m * dmin, exactly, where s and m are integers
     * of multiple_bits: s is signed if the grid is symmetric, and else both are unsigned. Any of
     * them can be 0. grid_multiple(scale, d) is s, and grid_multiple(-zero, dmin) is m.
     * A codebook's s is 2k + 1, where k is unsigned and of multiple_bits, and its d is positive.
     */
    SCALING_MULTIPLE,
    /*
     * QQQ's groups: weights are 8-bit integers first. A row's one unit u is a positive f32, and
     * scale = r * u, where r = grid_byte_ratio(scale, u) is a multiple of 1/16, at most 127/8 in
     * size, and so an exact f16. weight = round((code - zero) * r) * u, with ties to even.
     */
    SCALING_BYTES,
    /*
     * NVFP4: scale = e / g in f32, where e is a positive E4M3 value whose byte is e4m3_code(scale *
     * g). Every row's one unit is g, the quantize_op's tensor_scale.
     */
    SCALING_E4M3,
    /*
     * As SCALING_FLOAT, but each SCALE_ROWS rows share their scales, which `scales` repeats for
     * each row. A quantize_op must start at a multiple of SCALE_ROWS and hold whole blocks, but for
     * the module's last.
     */
    SCALING_BLOCK,
    /* The MX formats: a power of two, stored as E8M0. */
    SCALING_POWER,
    /* As SCALING_MULTIPLE on a symmetric grid, but a whole row has one unit. */
    SCALING_ROW_MULTIPLE,
    /* Every row's one scale is the quantize_op's tensor_scale, a value of scale_type. */
    SCALING_TENSOR,
};

enum { VECTOR = 8, SUPER_BLOCK = 256, SCALE_ROWS = 128 };

/* How a group's scale and zero are chosen when the method asks for no search. */
enum default_fit {
    DEFAULT_FIT_RANGE,  /* min-max, in f32 */
    DEFAULT_FIT_NARROW, /* min-max, computed in scale_type throughout, as MLC does */
    DEFAULT_FIT_SEARCH, /* a scale search, as llama-quantize does */
};

struct grid {
    enum grid_kind kind;
    int bits;
    int64_t group; /* columns that share a scale and a zero, 0 for the whole row; the last group
                      of a row may be short */
    bool symmetric;
    enum element scale_type; /* a scale is rounded to this before codes are chosen */
    enum grid_zero zero;
    enum grid_scaling scaling;
    int multiple_bits;
    enum default_fit default_fit;
    bool signed_scales; /* the consumer takes negative scales, so a search may choose them */
    bool odd_multiples; /* s is odd, and less than 2^multiple_bits in size */
};

static inline int64_t grid_group_size(const struct grid *grid, int64_t columns)
{
    return grid->group ? grid->group : columns;
}

static inline int64_t grid_group_count(const struct grid *grid, int64_t columns)
{
    int64_t size = grid_group_size(grid, columns);
    return (columns + size - 1) / size;
}

static inline bool grid_has_codebook(const struct grid *grid)
{
    return grid->kind >= GRID_BOOK_IQ1;
}

static inline bool grid_is_iqk(const struct grid *grid)
{
    return grid->kind >= GRID_IQK && grid->kind <= GRID_IQK_PAIRS;
}

/* How many codes an IQK grid ties together. 1 on any other. */
static inline int grid_tied_span(const struct grid *grid)
{
    return grid->kind == GRID_IQK_EVEN ? 4 : grid->kind == GRID_IQK_PAIRS ? 2 : 1;
}

/*
 * A span of 4 is the columns 2k, 2k + 1, 2k + 16 and 2k + 17 of a group of 32. These map columns to
 * an order in which each span's are neighbours, and back.
 */
static inline int64_t tied_line(int span, int64_t column)
{
    return span == 4 ? (column & ~30) | (column & 14) << 1 | (column & 16) >> 3 : column;
}

static inline int64_t tied_column(int span, int64_t line)
{
    return span == 4 ? (line & ~30) | (line & 28) >> 1 | (line & 2) << 3 : line;
}

/*
 * How a sweep's order must hold a grid's columns together: in groups of the size returned, or
 * nested. Then each super-block, and each 32, 16 and VECTOR columns within it, stay whole, and a
 * vector's columns go from its last to its first. Minus a tied span asks the same of each 32
 * columns and of the spans within them.
 */
enum { ORDER_NESTED = -1 };

static inline int64_t grid_order_group(const struct grid *grid, int64_t columns)
{
    if (grid_tied_span(grid) > 1)
        return -grid_tied_span(grid);
    return grid_has_codebook(grid) ? (int64_t)ORDER_NESTED : grid_group_size(grid, columns);
}

/* Whether rows share their scales, which are then set before any weight is rounded. */
static inline bool grid_has_shared_scales(const struct grid *grid)
{
    return grid->scaling == SCALING_BLOCK || grid->scaling == SCALING_TENSOR;
}

/* Whether the zero is any number, as HQQ's is. */
static inline bool grid_has_free_zero(const struct grid *grid)
{
    return !grid->symmetric && grid->zero == ZERO_FREE;
}

/* Whether a weight is (code - zero) * scale, with a scale that is the group's alone. */
static inline bool grid_is_affine(const struct grid *grid)
{
    return (grid->kind == GRID_INTEGER || grid->kind == GRID_BALANCED) &&
           grid->scaling == SCALING_FLOAT && (grid->symmetric || grid->zero != ZERO_OFFSET);
}

static inline bool grid_has_multiples(const struct grid *grid)
{
    return grid->scaling == SCALING_MULTIPLE || grid->scaling == SCALING_ROW_MULTIPLE;
}

static inline bool grid_has_row_unit(const struct grid *grid)
{
    return grid->scaling == SCALING_BYTES || grid->scaling == SCALING_E4M3 ||
           grid->scaling == SCALING_ROW_MULTIPLE;
}

/* Floats of `units` in a row. With multiples, SUPER_BLOCK divides the columns. */
static inline int64_t grid_unit_count(const struct grid *grid, int64_t columns)
{
    if (grid->scaling == SCALING_MULTIPLE)
        return 2 * (columns / SUPER_BLOCK);
    return grid_has_row_unit(grid) ? 2 : 0;
}

/* Where a column's pair of units lies in its row of `units`. */
static inline int64_t grid_unit_index(const struct grid *grid, int64_t column)
{
    return grid->scaling == SCALING_MULTIPLE ? 2 * (column / SUPER_BLOCK) : 0;
}

/* ---- Initialisers for the grids that file formats define. ---- */

/*
 * GGUF. A code is the unsigned field as stored, with Q5's and Q6_K's high bits on top, and Q3_K's
 * hmask bit as bit 2. Only Q8_0 differs: its i8 is code - 127. In the 32-wide types d is the scale
 * and m the zero. Q3_K and IQ4_XS store s + 32.
 */
#define GGUF_GRID(kind_, bits_, group_, symmetric_, multiple_bits_)                                \
    {                                                                                              \
        .kind = (kind_), .bits = (bits_), .group = (group_), .symmetric = (symmetric_),            \
        .scale_type = ELEMENT_F16, .zero = (symmetric_) ? ZERO_WHOLE : ZERO_OFFSET,                \
        .scaling = (multiple_bits_) ? SCALING_MULTIPLE : SCALING_FLOAT,                            \
        .multiple_bits = (multiple_bits_), .default_fit = DEFAULT_FIT_SEARCH,                      \
        .signed_scales = (symmetric_)                                                              \
    }
#define GRID_Q8_0 GGUF_GRID(GRID_BALANCED, 8, 32, true, 0)
#define GRID_Q4_0 GGUF_GRID(GRID_INTEGER, 4, 32, true, 0)
#define GRID_Q4_1 GGUF_GRID(GRID_INTEGER, 4, 32, false, 0)
#define GRID_Q5_0 GGUF_GRID(GRID_INTEGER, 5, 32, true, 0)
#define GRID_Q5_1 GGUF_GRID(GRID_INTEGER, 5, 32, false, 0)
#define GRID_Q2_K GGUF_GRID(GRID_INTEGER, 2, 16, false, 4)
#define GRID_Q3_K GGUF_GRID(GRID_INTEGER, 3, 16, true, 6)
#define GRID_Q4_K GGUF_GRID(GRID_INTEGER, 4, 32, false, 6)
#define GRID_Q5_K GGUF_GRID(GRID_INTEGER, 5, 32, false, 6)
#define GRID_Q6_K GGUF_GRID(GRID_INTEGER, 6, 16, true, 8)
#define GRID_IQ4_NL GGUF_GRID(GRID_TABLE, 4, 32, true, 0)
#define GRID_IQ4_XS GGUF_GRID(GRID_TABLE, 4, 32, true, 6)
#define GRID_Q1_0 GGUF_GRID(GRID_SIGN, 1, 128, true, 0)
/* Its levels are -1 to 2, so it stores 3 - code and -scale. */
#define GRID_Q2_0 GGUF_GRID(GRID_INTEGER, 2, 64, true, 0)
#define GRID_TERNARY GGUF_GRID(GRID_BALANCED, 2, SUPER_BLOCK, true, 0)
#define GRID_IQ1_S GGUF_GRID(GRID_BOOK_IQ1, 1, 32, true, 3)
#define GRID_IQ1_M GGUF_GRID(GRID_BOOK_IQ1, 1, 16, true, 3)
#define GRID_IQ2_XXS GGUF_GRID(GRID_BOOK_IQ2_XXS, 2, 32, true, 4)
#define GRID_IQ2_XS GGUF_GRID(GRID_BOOK_IQ2_XS, 2, 16, true, 4)
#define GRID_IQ2_S GGUF_GRID(GRID_BOOK_IQ2_S, 2, 16, true, 4)
#define GRID_IQ3_XXS GGUF_GRID(GRID_BOOK_IQ3_XXS, 3, 32, true, 4)
#define GRID_IQ3_S GGUF_GRID(GRID_BOOK_IQ3_S, 3, 32, true, 4)

#define SYMMETRIC_GRID(kind_, bits_, group_, ...)                                                  \
    {                                                                                              \
        .kind = (kind_), .bits = (bits_), .group = (group_), .symmetric = true, __VA_ARGS__        \
    }
/* ik_llama.cpp. Those in groups of 32 have a unit for each row. */
#define IQK_GRID(kind_, bits_, group_, type, multiple_bits_, odd)                                  \
    SYMMETRIC_GRID(kind_, bits_, group_, .scale_type = (type),                                     \
                   .scaling = (group_) == 32 ? SCALING_ROW_MULTIPLE : SCALING_MULTIPLE,            \
                   .multiple_bits = (multiple_bits_), .default_fit = DEFAULT_FIT_SEARCH,           \
                   .signed_scales = true, .odd_multiples = (odd))
#define GRID_IQ2_K IQK_GRID(GRID_IQK, 2, 16, ELEMENT_F16, 4, false)
#define GRID_IQ3_K IQK_GRID(GRID_IQK, 3, 16, ELEMENT_F16, 5, true)
#define GRID_IQ4_K IQK_GRID(GRID_IQK, 4, 16, ELEMENT_F16, 6, false)
#define GRID_IQ5_K IQK_GRID(GRID_IQK, 5, 16, ELEMENT_F16, 6, false)
#define GRID_IQ6_K IQK_GRID(GRID_IQK, 6, 16, ELEMENT_F16, 8, false)
#define GRID_IQ2_KS IQK_GRID(GRID_IQK, 2, 32, ELEMENT_F16, 5, false)
#define GRID_IQ3_KS IQK_GRID(GRID_IQK, 3, 32, ELEMENT_F16, 5, false)
#define GRID_IQ4_KS IQK_GRID(GRID_IQK, 4, 32, ELEMENT_F32, 7, true)
#define GRID_IQ5_KS IQK_GRID(GRID_IQK, 5, 32, ELEMENT_F32, 7, true)
#define GRID_IQ4_KSS IQK_GRID(GRID_IQK_EVEN, 4, 32, ELEMENT_F32, 7, true)
#define GRID_IQ2_KL IQK_GRID(GRID_IQK_PAIRS, 3, 32, ELEMENT_F16, 6, false)
#define GRID_Q6_0 GGUF_GRID(GRID_INTEGER, 6, 32, true, 0)
/* q4f16_1 is (4, 32, ELEMENT_F16), q4f32_1 (4, 32, ELEMENT_F32), q3f16_1 (3, 40, ELEMENT_F16). */
#define GRID_MLC(bits_, group_, type)                                                              \
    SYMMETRIC_GRID(GRID_BALANCED, bits_, group_, .scale_type = (type),                             \
                   .default_fit = DEFAULT_FIT_NARROW)
/* MLX's affine mode: the bias is the zero. Min-max could leave no level near 0, so it searches. */
#define GRID_MLX(bits_, group_, type)                                                              \
    {                                                                                              \
        .kind = GRID_INTEGER, .bits = (bits_), .group = (group_), .scale_type = (type),            \
        .zero = ZERO_OFFSET, .default_fit = DEFAULT_FIT_SEARCH                                     \
    }
/* The nibble is code - 7 in two's complement, and s_channel is scale / 16. */
#define GRID_QQQ_CHANNEL SYMMETRIC_GRID(GRID_BALANCED, 4, 0, .scale_type = ELEMENT_F32)
/* s_channel is the unit, and s_group the ratio. */
#define GRID_QQQ_GROUP(group_) SYMMETRIC_GRID(GRID_INTEGER, 4, group_, .scaling = SCALING_BYTES)
#define GRID_FP8_CHANNEL(type) SYMMETRIC_GRID(GRID_E4M3, 8, 0, .scale_type = (type))
#define GRID_FP8_BLOCK(type)                                                                       \
    SYMMETRIC_GRID(GRID_E4M3, 8, 128, .scale_type = (type), .scaling = SCALING_BLOCK)
#define GRID_FP8_TENSOR(type)                                                                      \
    SYMMETRIC_GRID(GRID_E4M3, 8, 0, .scale_type = (type), .scaling = SCALING_TENSOR)
#define GRID_MXFP8                                                                                 \
    SYMMETRIC_GRID(GRID_E4M3, 8, 32, .scaling = SCALING_POWER, .default_fit = DEFAULT_FIT_SEARCH)
#define GRID_MXFP4                                                                                 \
    SYMMETRIC_GRID(GRID_E2M1, 4, 32, .scaling = SCALING_POWER, .default_fit = DEFAULT_FIT_SEARCH)
#define GRID_NVFP4 SYMMETRIC_GRID(GRID_E2M1, 4, 16, .scaling = SCALING_E4M3)
/* From 1 to 8 bits. */
#define GRID_HQQ(bits_, group_, type)                                                              \
    {                                                                                              \
        .kind = GRID_INTEGER, .bits = (bits_), .group = (group_), .scale_type = (type),            \
        .zero = ZERO_FREE                                                                          \
    }

#endif
