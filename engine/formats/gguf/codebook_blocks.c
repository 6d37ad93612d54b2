#include "engine/formats/gguf/codebook_blocks.h"

#include <pthread.h>

#include "kernels/codebook.h"

/* Fields are read two bytes at a time, so a block is handled in a copy with room after it. */
enum { BLOCK_ROOM = 112, BOOKS = GRID_BOOK_IQ3_S - GRID_BOOK_IQ1 + 1 };

/* Number i has `bits` bits, from bit 8 * byte + bit + i * step + i / 4 * gap of the block on. */
struct field {
    int byte, bit, bits, step, gap;
};

static const struct format {
    struct field index, high_index; /* for each entry */
    struct field signs; /* for each vector: all 8, the first 7 of an even number, or its shift's */
    struct field multiples;
    struct field unit; /* the four nibbles of d */
} FORMATS[GGUF_TYPE_LIMIT] = {
    [GGUF_IQ1_S] =
        {{2, 0, 8, 8}, {34, 0, 3, 3, 4}, {35, 7, 1, 0, 16}, {35, 4, 3, 16}, {0, 0, 4, 4}},
    [GGUF_IQ1_M] = {{0, 0, 8, 8}, {32, 0, 3, 4}, {32, 3, 1, 4}, {48, 0, 3, 3, 4}, {49, 4, 4, 16}},
    [GGUF_IQ2_XXS] = {{2, 0, 8, 8, 32}, {0}, {6, 0, 7, 7, 36}, {9, 4, 4, 64}, {0, 0, 4, 4}},
    [GGUF_IQ2_XS] = {{2, 0, 9, 16}, {0}, {3, 1, 7, 16}, {66, 0, 4, 4}, {0, 0, 4, 4}},
    [GGUF_IQ2_S] = {{2, 0, 8, 8}, {66, 0, 2, 2}, {34, 0, 8, 8}, {74, 0, 4, 4}, {0, 0, 4, 4}},
    [GGUF_IQ3_XXS] = {{2, 0, 8, 8}, {0}, {66, 0, 7, 7, 4}, {69, 4, 4, 32}, {0, 0, 4, 4}},
    [GGUF_IQ3_S] = {{2, 0, 8, 8}, {66, 0, 1, 1}, {74, 0, 8, 8}, {106, 0, 4, 4}, {0, 0, 4, 4}},
};

static int bit_of(const struct field *field, int i)
{
    return 8 * field->byte + field->bit + i * field->step + i / 4 * field->gap;
}

static int get(const uint8_t *block, const struct field *field, int i)
{
    int bit = bit_of(field, i);
    return (block[bit / 8] | block[bit / 8 + 1] << 8) >> bit % 8 & ((1 << field->bits) - 1);
}

static void put(uint8_t *block, const struct field *field, int i, int number)
{
    int bit = bit_of(field, i), bits = (number & ((1 << field->bits) - 1)) << bit % 8;
    block[bit / 8] |= (uint8_t)bits;
    block[bit / 8 + 1] |= (uint8_t)(bits >> 8);
}

static uint16_t index_of_entry[BOOKS][1 << 16];

static void invert_codebooks(void)
{
    for (int i = 0; i < BOOKS; i++) {
        struct codebook book = codebook_of((enum grid_kind)(GRID_BOOK_IQ1 + i));
        for (int index = 0; index < book.count; index++)
            index_of_entry[i][book.entries[index]] = (uint16_t)index;
    }
}

void codebook_block_pack(enum gguf_type type, const struct quantized_rows *rows, int64_t first,
                         uint8_t *bytes)
{
    static pthread_once_t inverted = PTHREAD_ONCE_INIT;
    pthread_once(&inverted, invert_codebooks);
    const struct format *format = &FORMATS[type];
    const struct grid *grid = gguf_grid(type);
    const uint8_t *codes = rows->codes + first;
    int length = codebook_of(grid->kind).length, bits = 16 / length;
    float unit = rows->units[grid_unit_index(grid, first)];
    uint8_t block[BLOCK_ROOM] = {0};
    for (int i = 0; i < 4; i++)
        put(block, &format->unit, i, float_to_f16(unit) >> 4 * i);
    for (int i = 0; i < SUPER_BLOCK / grid->group; i++)
        put(block, &format->multiples, i,
            grid_multiple(rows->scales[first / grid->group + i], unit) / 2);
    for (int i = 0; i < SUPER_BLOCK / length; i++) {
        uint16_t entry = 0;
        for (int j = 0; j < length; j++)
            entry |= (uint16_t)((codes[i * length + j] & 7) << bits * j);
        int index = index_of_entry[grid->kind - GRID_BOOK_IQ1][entry];
        put(block, &format->index, i, index);
        put(block, &format->high_index, i, index >> 8);
    }
    for (int i = 0; i < SUPER_BLOCK / VECTOR; i++) {
        int signs = 0;
        for (int j = 0; j < VECTOR; j++)
            signs |= codes[i * VECTOR + j] >> 3 << j;
        put(block, &format->signs, i, signs);
    }
    memcpy(bytes, block, (size_t)gguf_traits(type)->bytes);
}

void codebook_block_decode(enum gguf_type type, const uint8_t *bytes, float *values)
{
    const struct format *format = &FORMATS[type];
    const struct grid *grid = gguf_grid(type);
    struct codebook book = codebook_of(grid->kind);
    uint8_t block[BLOCK_ROOM] = {0};
    memcpy(block, bytes, (size_t)gguf_traits(type)->bytes);
    uint16_t half = 0;
    for (int i = 0; i < 4; i++)
        half |= (uint16_t)(get(block, &format->unit, i) << 4 * i);
    float levels[16], unit = f16_to_float(half);
    for (int code = 0; code < 16; code++)
        levels[code] = codebook_level(grid->kind, code);
    for (int at = 0, i = 0; at < SUPER_BLOCK; at += book.length, i++) {
        float scale = unit * (float)(2 * get(block, &format->multiples, at / (int)grid->group) + 1);
        int entry =
            book.entries[get(block, &format->index, i) | get(block, &format->high_index, i) << 8];
        int signs = get(block, &format->signs, at / VECTOR);
        signs |= book.even ? __builtin_parity((unsigned)signs) << 7 : 0;
        signs = grid->kind == GRID_BOOK_IQ1 ? signs * 255 : signs >> at % VECTOR;
        for (int j = 0; j < book.length; j++)
            values[at + j] =
                scale * levels[codebook_digit(&book, entry, j) | (signs >> j & 1) << 3];
    }
}
