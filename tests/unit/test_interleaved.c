/* The transposed layouts: any pieces in, any rows out, and nothing written outside the tensor. */
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/qqq/matrix.h"
#include "kernels/grid_codes.h"
#include "tests/unit/formats_fixture.h"

enum { MARGIN = 16, FILLER = 0x5a };

static uint8_t *random_codes(int64_t count, int levels)
{
    uint64_t state = (uint64_t)count;
    uint8_t *codes = NEW(uint8_t, count);
    for (int64_t i = 0; i < count; i++)
        codes[i] = (uint8_t)(random_next(&state) % (uint64_t)levels);
    return codes;
}

static struct spot reversed(int place)
{
    return (struct spot){place ^ 7, 0};
}

/* Bit by bit, from the definition. */
static int stored_code(const struct interleaved_matrix *matrix, const uint8_t *tensor, int64_t row,
                       int64_t column)
{
    int code = 0;
    for (int i = 0; i < matrix->bits; i++) {
        int64_t bit = (matrix->pack_order ? row ^ 7 : column) * matrix->bits + i;
        int64_t word = matrix->pack_order ? column * interleaved_line_words(matrix) + bit / 32
                                          : bit / 32 * matrix->rows + row;
        code |= (tensor[4 * word + bit % 32 / 8] >> bit % 8 & 1) << i;
    }
    return code;
}

static void check_interleaved(const struct fixture *fixture, struct interleaved_matrix matrix,
                              int64_t piece)
{
    int64_t rows = matrix.rows, columns = matrix.columns;
    int64_t bytes =
        4 * interleaved_lines(&matrix) * interleaved_line_words(&matrix) + MARGIN + MARGIN;
    uint8_t *codes = random_codes(rows * columns, 1 << matrix.bits), *stored = NEW(uint8_t, bytes);
    struct file file;
    ASSERT_OK(file_open(&file, fixture->root, FILE_SCRATCH, &error));
    memset(stored, FILLER, (size_t)bytes);
    ASSERT_OK(file_write(&file, 0, stored, bytes, &error));
    matrix.start = (struct position){&file, MARGIN};
    for (int64_t row = (rows - 1) / piece * piece; row >= 0; row -= piece)
        ASSERT_OK(interleaved_write(&matrix, row, min64(piece, rows - row), codes + row * columns,
                                    &error));

    ASSERT_OK(file_read(&file, 0, stored, bytes, &error));
    for (int i = 0; i < MARGIN; i++)
        assert_true(stored[i] == FILLER && stored[bytes - 1 - i] == FILLER);
    for (int64_t i = 0; i < rows * columns; i++)
        assert_int_equal(stored_code(&matrix, stored + MARGIN, i / columns, i % columns), codes[i]);
    for (int64_t first = 0; first < rows; first += rows / 3 + 1) {
        int64_t count = first ? (rows - first) / 2 + 1 : rows;
        uint8_t *found = NEW(uint8_t, count * columns);
        ASSERT_OK(interleaved_read(&matrix, first, count, found, &error));
        assert_memory_equal(found, codes + first * columns, count * columns);
        free(found);
    }
    file_close(&file);
    free(stored);
    free(codes);
}

static void codes_lie_where_the_pack_order_says(void **state)
{
    static const struct pack_order pack_order = {1, reversed};
    static const int widths[] = {2, 3, 4, 8};
    /* Rows, columns, and rows in a piece. The last spans several tiles. */
    static const int64_t shapes[][3] = {{8, 3, 64}, {200, 150, 64}, {2152, 70, 4096}};
    for (int i = 0; i < COUNT_OF(shapes); i++)
        for (int j = 0; j < 2 * COUNT_OF(widths); j++)
            check_interleaved(*state,
                              (struct interleaved_matrix){.rows = shapes[i][0],
                                                          .columns = shapes[i][1],
                                                          .bits = widths[j / 2],
                                                          .pack_order = j % 2 ? &pack_order : NULL},
                              shapes[i][2]);
}

/* There are enough rows for the scales to go in several batches. */
static void check_qqq(const struct fixture *fixture, struct grid grid)
{
    enum { ROWS = 1152, COLUMNS = 4096, FIRST = 37, COUNT = 1100 };
    int64_t groups = grid_group_count(&grid, COLUMNS), weights = (int64_t)ROWS * COLUMNS;
    uint8_t *codes = random_codes(weights, grid.group ? 16 : 15);
    float *scales = NEW(float, ROWS *groups), *zeros = NEW(float, ROWS *groups);
    float *values = NEW(float, weights), units[ROWS][2], expected[COLUMNS];
    for (int64_t i = 0; i < ROWS * groups; i++) {
        int64_t row = i / groups;
        units[row][0] = (float)(row + 1) / 4096;
        scales[i] = units[row][0] * (float)(i % 253 + 1) / 16;
        zeros[i] = grid.group ? 8 : 7;
    }
    struct file file;
    ASSERT_OK(file_open(&file, fixture->root, FILE_SCRATCH, &error));
    struct qqq_matrix matrix = {ROWS,       COLUMNS,          groups,
                                {&file, 0}, {&file, weights}, {&file, 2 * weights}};
    struct quantized_rows rows = {0, ROWS, codes, scales, zeros, units[0]};
    ASSERT_OK(qqq_write_rows(&matrix, &rows, &error));
    ASSERT_OK(qqq_read_rows(&matrix, FIRST, COUNT, values, &error));
    for (int64_t row = FIRST; row < FIRST + COUNT; row++) {
        for (int64_t i = 0; i < COLUMNS; i++) {
            int64_t at = row * groups + i / grid_group_size(&grid, COLUMNS);
            expected[i] = grid_weight(&grid, (struct grid_parameters){scales[at], zeros[at]},
                                      units[row][0], codes[row * COLUMNS + i]);
        }
        assert_memory_equal(values + (row - FIRST) * COLUMNS, expected, sizeof expected);
    }
    file_close(&file);
    free(values);
    free(zeros);
    free(scales);
    free(codes);
}

static void qqq_reads_back_what_the_grid_means(void **state)
{
    check_qqq(*state, (struct grid)GRID_QQQ_CHANNEL);
    check_qqq(*state, (struct grid)GRID_QQQ_GROUP(128));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(codes_lie_where_the_pack_order_says),
        cmocka_unit_test(qqq_reads_back_what_the_grid_means),
    };
    return cmocka_run_group_tests(tests, fixture_setup, fixture_teardown);
}
