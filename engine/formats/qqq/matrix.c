#include "engine/formats/qqq/matrix.h"

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "kernels/grid_codes.h"

enum { BITS = 4, LEVELS = 16, MIDDLE = 8 };

/* ---- The order of things: that of the operands of a tensor core ---- */

/* A word holds four columns of two rows, 8 apart; `order` says which of them each nibble is. */
static struct spot in_fragment(int place, const int order[8])
{
    int word = place / 8, thread = word / 4, item = order[place % 8];
    return (struct spot){16 * (word % 4) + thread / 4 + 8 * (item / 4),
                         4 * (thread % 4) + item % 4};
}

static struct spot grouped_spot(int place)
{
    return in_fragment(place, (const int[]){0, 2, 4, 6, 1, 3, 5, 7});
}

static struct spot channel_spot(int place)
{
    return in_fragment(place, (const int[]){4, 0, 5, 1, 6, 2, 7, 3});
}

static int64_t group_slot(int64_t row)
{
    return row / 64 * 64 + row % 8 * 8 + row % 64 / 8;
}

static int64_t channel_slot(int64_t row)
{
    return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
}

/* For codes with this zero. */
static struct interleaved_matrix codes_of(const struct qqq_matrix *matrix, int zero)
{
    static const struct pack_order grouped = {16, grouped_spot}, channel = {16, channel_spot};
    return (struct interleaved_matrix){.start = matrix->codes,
                                       .rows = matrix->rows,
                                       .columns = matrix->columns,
                                       .bits = BITS,
                                       .pack_order = matrix->groups > 1 ? &grouped : &channel,
                                       .shift = (matrix->groups > 1 ? MIDDLE : 0) - zero};
}

/* ---- The scales of a batch of rows, in their slots ---- */

struct scales {
    int64_t batch;
    float *channel; /* [batch]; freeing it frees both */
    float *group;   /* [batch, G] */
    struct plain_matrix stored_channel, stored_group;
};

static struct scales scales_open(const struct qqq_matrix *matrix, int64_t rows)
{
    struct scales scales = {
        .batch = min64(interleaved_batch_rows(matrix->groups), round_up(rows, PACK_ORDER_ROWS)),
        .stored_channel = {matrix->channel_scales, ELEMENT_F32, 1, matrix->rows},
        .stored_group = {matrix->group_scales, ELEMENT_F16, matrix->groups, matrix->rows}};
    scales.channel = NEW(float, scales.batch *(1 + matrix->groups));
    scales.group = scales.channel ? scales.channel + scales.batch : NULL;
    return scales;
}

/* ---- Writing ---- */

static enum quench_status write_scales(const struct qqq_matrix *matrix, const struct scales *scales,
                                       const struct quantized_rows *rows, int64_t top,
                                       struct quench_error *error)
{
    int64_t count = min64(rows->rows - top, scales->batch), groups = matrix->groups;
    for (int64_t i = 0; i < count; i++) {
        const float *steps = rows->scales + (top + i) * groups;
        float unit = groups > 1 ? rows->units[2 * (top + i)] : steps[0] / LEVELS;
        scales->channel[channel_slot(i)] = unit;
        for (int64_t group = 0; groups > 1 && group < groups; group++)
            scales->group[group_slot(i) * groups + group] = grid_byte_ratio(steps[group], unit);
    }
    int64_t first_row = rows->first_row + top;
    if (groups > 1)
        TRY(plain_write_rows(&scales->stored_group, first_row, count, scales->group, error));
    return plain_write_rows(&scales->stored_channel, first_row, count, scales->channel, error);
}

enum quench_status qqq_write_rows(const struct qqq_matrix *matrix,
                                  const struct quantized_rows *rows, struct quench_error *error)
{
    struct interleaved_matrix codes = codes_of(matrix, (int)rows->zeros[0]);
    TRY(interleaved_write(&codes, rows->first_row, rows->rows, rows->codes, error));
    struct scales scales = scales_open(matrix, rows->rows);
    enum quench_status status = scales.channel ? QUENCH_OK : FAIL_MEMORY(error);
    for (int64_t top = 0; status == QUENCH_OK && top < rows->rows; top += scales.batch)
        status = write_scales(matrix, &scales, rows, top, error);
    free(scales.channel);
    return status;
}

/* ---- Reading ---- */

/* `row` counts from the start of the batch. */
static void decode_row(const struct qqq_matrix *matrix, const struct scales *scales, int64_t row,
                       const uint8_t *codes, float *values)
{
    int64_t groups = matrix->groups, size = matrix->columns / groups;
    float unit = scales->channel[channel_slot(row)];
    for (int64_t group = 0; group < groups; group++) {
        float ratio = groups > 1 ? scales->group[group_slot(row) * groups + group] : LEVELS;
        float weights[LEVELS];
        for (int code = 0; code < LEVELS; code++)
            weights[code] = round_within((float)(code - MIDDLE) * ratio, -128, 127) * unit;
        for (int64_t k = group * size; k < (group + 1) * size; k++)
            values[k] = weights[codes[k]];
    }
}

static enum quench_status decode_rows(const struct qqq_matrix *matrix, const struct scales *scales,
                                      int64_t first_row, int64_t end, float *values,
                                      struct quench_error *error)
{
    struct interleaved_matrix stored = codes_of(matrix, MIDDLE);
    uint8_t *codes = interleaved_staging(values, (end - first_row) * matrix->columns);
    TRY(interleaved_read(&stored, first_row, end - first_row, codes, error));
    for (int64_t top = first_row - first_row % PACK_ORDER_ROWS; top < end; top += scales->batch) {
        int64_t count = min64(round_up(end, PACK_ORDER_ROWS) - top, scales->batch);
        enum element type;
        TRY(plain_read_rows(&scales->stored_channel, top, count, scales->channel, &type, error));
        if (matrix->groups > 1)
            TRY(plain_read_rows(&scales->stored_group, top, count, scales->group, &type, error));
        for (int64_t row = max64(top, first_row); row < min64(top + count, end); row++) {
            int64_t at = (row - first_row) * matrix->columns;
            decode_row(matrix, scales, row - top, codes + at, values + at);
        }
    }
    return QUENCH_OK;
}

enum quench_status qqq_read_rows(const struct qqq_matrix *matrix, int64_t first_row, int64_t rows,
                                 float *values, struct quench_error *error)
{
    struct scales scales = scales_open(matrix, rows);
    enum quench_status status =
        scales.channel ? decode_rows(matrix, &scales, first_row, first_row + rows, values, error)
                       : FAIL_MEMORY(error);
    free(scales.channel);
    return status;
}
