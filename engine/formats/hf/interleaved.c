#include "engine/formats/hf/interleaved.h"

#include "engine/base/memory.h"
#include "engine/formats/bits.h"

enum { TILE_ROWS = 2048, TILE_COLUMNS = 64, REPEAT = PACK_ORDER_ROWS * PACK_ORDER_MOST_COLUMNS };
enum { BATCH_SCALES = 32 * 1024 };

_Static_assert(ROW_ALIGNMENT % PACK_ORDER_ROWS == 0, "a repeat must come in one piece");

/* A part of a matrix, in both forms. Each is padded to whole repeats and TILE_COLUMNS. */
struct tile {
    const struct interleaved_matrix *matrix;
    int64_t first_row, rows, first_column, columns;
    uint8_t *codes; /* [rows, TILE_COLUMNS] */
    uint8_t *lines; /* line_stride bytes each */
    int64_t line_stride;
    int16_t sources[REPEAT]; /* for each place in a repeat, its offset in `codes` */
};

static int64_t line_count(const struct interleaved_matrix *matrix, int64_t columns)
{
    return matrix->pack_order ? divide_up(columns, matrix->pack_order->columns)
                              : bits_words(columns, matrix->bits);
}

static int64_t line_bytes(const struct interleaved_matrix *matrix, int64_t rows)
{
    return 4 * (matrix->pack_order ? bits_words(rows * matrix->pack_order->columns, matrix->bits)
                                   : rows);
}

int64_t interleaved_lines(const struct interleaved_matrix *matrix)
{
    return line_count(matrix, matrix->columns);
}

int64_t interleaved_line_words(const struct interleaved_matrix *matrix)
{
    return line_bytes(matrix, matrix->rows) / 4;
}

int64_t interleaved_batch_rows(int64_t groups)
{
    return max64(BATCH_SCALES / groups / PACK_ORDER_ROWS, 1) * PACK_ORDER_ROWS;
}

/* ---- Between a tile's codes and its lines ---- */

static void pack_rows(const struct tile *tile)
{
    int bits = tile->matrix->bits;
    uint8_t stream[TILE_COLUMNS + BITS_SLACK];
    for (int64_t row = 0; row < tile->rows; row++) {
        bits_pack(stream, tile->codes + row * TILE_COLUMNS, TILE_COLUMNS, bits);
        for (int64_t line = 0; line < bits_words(TILE_COLUMNS, bits); line++)
            memcpy(tile->lines + line * tile->line_stride + 4 * row, stream + 4 * line, 4);
    }
}

static void unpack_rows(const struct tile *tile)
{
    int bits = tile->matrix->bits;
    uint8_t stream[TILE_COLUMNS + BITS_SLACK] = {0};
    for (int64_t row = 0; row < tile->rows; row++) {
        for (int64_t line = 0; line < bits_words(TILE_COLUMNS, bits); line++)
            memcpy(stream + 4 * line, tile->lines + line * tile->line_stride + 4 * row, 4);
        bits_unpack(tile->codes + row * TILE_COLUMNS, stream, TILE_COLUMNS, bits);
    }
}

static void pack_repeat(const struct tile *tile, const uint8_t *codes, uint8_t *stream, int count)
{
    uint8_t run[REPEAT];
    for (int place = 0; place < count; place++)
        run[place] = codes[tile->sources[place]];
    bits_pack(stream, run, count, tile->matrix->bits);
}

static void unpack_repeat(const struct tile *tile, uint8_t *codes, const uint8_t *stream, int count)
{
    uint8_t run[REPEAT] = {0};
    bits_unpack(run, stream, count, tile->matrix->bits);
    for (int place = 0; place < count; place++)
        codes[tile->sources[place]] = run[place];
}

static void convert(const struct tile *tile, bool packing)
{
    const struct interleaved_matrix *matrix = tile->matrix;
    if (!matrix->pack_order) {
        (packing ? pack_rows : unpack_rows)(tile);
        return;
    }
    int columns = matrix->pack_order->columns;
    for (int64_t row = 0; row < tile->rows; row += PACK_ORDER_ROWS) {
        for (int64_t line = 0; line < line_count(matrix, tile->columns); line++) {
            uint8_t *codes = tile->codes + row * TILE_COLUMNS + line * columns;
            uint8_t *stream = tile->lines + line * tile->line_stride + line_bytes(matrix, row);
            if (packing)
                pack_repeat(tile, codes, stream, PACK_ORDER_ROWS * columns);
            else
                unpack_repeat(tile, codes, stream, PACK_ORDER_ROWS * columns);
        }
    }
}

/* ---- Between its lines and the file ---- */

static enum quench_status transfer(const struct tile *tile, bool writing,
                                   struct quench_error *error)
{
    const struct interleaved_matrix *matrix = tile->matrix;
    const struct file *file = matrix->start.file;
    int64_t stride = line_bytes(matrix, matrix->rows), bytes = line_bytes(matrix, tile->rows);
    int64_t offset = matrix->start.offset + line_count(matrix, tile->first_column) * stride +
                     line_bytes(matrix, tile->first_row);
    for (int64_t line = 0; line < line_count(matrix, tile->columns); line++, offset += stride) {
        uint8_t *data = tile->lines + line * tile->line_stride;
        TRY(writing ? file_write(file, offset, data, bytes, error)
                    : position_read(position_after(matrix->start, offset - matrix->start.offset),
                                    data, bytes, error));
    }
    return QUENCH_OK;
}

/* ---- Tiles ---- */

/* Leaves it before its first place. False if memory ran out; free(tile->codes) either way. */
static bool tile_open(struct tile *tile, const struct interleaved_matrix *matrix, int64_t first_row,
                      int64_t end)
{
    *tile = (struct tile){.matrix = matrix, .first_row = first_row - first_row % PACK_ORDER_ROWS};
    int64_t rows = min64(round_up(end - tile->first_row, PACK_ORDER_ROWS), TILE_ROWS);
    tile->line_stride = line_bytes(matrix, rows) + BITS_SLACK;
    tile->codes =
        NEW(uint8_t, rows * TILE_COLUMNS + line_count(matrix, TILE_COLUMNS) * tile->line_stride);
    if (!tile->codes)
        return false;
    tile->lines = tile->codes + rows * TILE_COLUMNS;
    for (int place = 0; matrix->pack_order && place < PACK_ORDER_ROWS * matrix->pack_order->columns;
         place++) {
        struct spot spot = matrix->pack_order->locate(place);
        tile->sources[place] = (int16_t)(spot.row * TILE_COLUMNS + spot.column);
    }
    return true;
}

static bool tile_next(struct tile *tile, int64_t end)
{
    const struct interleaved_matrix *matrix = tile->matrix;
    tile->first_column += tile->columns;
    if (tile->first_column == matrix->columns) {
        tile->first_column = 0;
        tile->first_row += tile->rows;
    }
    tile->columns = min64(matrix->columns - tile->first_column, TILE_COLUMNS);
    tile->rows =
        min64(min64(round_up(end, PACK_ORDER_ROWS), matrix->rows) - tile->first_row, TILE_ROWS);
    return tile->first_row < end;
}

static void copy_shifted(uint8_t *to, const uint8_t *from, int64_t count, int shift, int bits)
{
    if (shift == 0)
        memcpy(to, from, (size_t)count);
    for (int64_t i = 0; shift != 0 && i < count; i++)
        to[i] = (uint8_t)((unsigned)(from[i] + shift) & ((1U << bits) - 1));
}

enum quench_status interleaved_write(const struct interleaved_matrix *matrix, int64_t first_row,
                                     int64_t rows, const uint8_t *codes, struct quench_error *error)
{
    struct tile tile;
    enum quench_status status =
        tile_open(&tile, matrix, first_row, first_row + rows) ? QUENCH_OK : FAIL_MEMORY(error);
    while (status == QUENCH_OK && tile_next(&tile, first_row + rows)) {
        memset(tile.codes, 0, (size_t)(round_up(tile.rows, PACK_ORDER_ROWS) * TILE_COLUMNS));
        for (int64_t row = 0; row < tile.rows; row++)
            copy_shifted(tile.codes + row * TILE_COLUMNS,
                         codes + (tile.first_row + row - first_row) * matrix->columns +
                             tile.first_column,
                         tile.columns, matrix->shift, matrix->bits);
        convert(&tile, true);
        status = transfer(&tile, true, error);
    }
    free(tile.codes);
    return status;
}

enum quench_status interleaved_read(const struct interleaved_matrix *matrix, int64_t first_row,
                                    int64_t rows, uint8_t *codes, struct quench_error *error)
{
    struct tile tile;
    int64_t end = first_row + rows;
    enum quench_status status =
        tile_open(&tile, matrix, first_row, end) ? QUENCH_OK : FAIL_MEMORY(error);
    while (status == QUENCH_OK && tile_next(&tile, end)) {
        status = transfer(&tile, false, error);
        convert(&tile, false);
        int64_t last = min64(tile.first_row + tile.rows, end);
        for (int64_t row = max64(tile.first_row, first_row); row < last; row++)
            copy_shifted(codes + (row - first_row) * matrix->columns + tile.first_column,
                         tile.codes + (row - tile.first_row) * TILE_COLUMNS, tile.columns,
                         -matrix->shift, matrix->bits);
    }
    free(tile.codes);
    return status;
}
