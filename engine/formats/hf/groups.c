#include "engine/formats/hf/groups.h"

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "kernels/grid_arithmetic.h"

enum { LANES = 16 };

enum quench_status grouping_load(struct grouping *grouping, struct position g_idx,
                                 struct quench_error *error)
{
    if (!g_idx.file)
        return QUENCH_OK;
    int32_t *table = grouping->table = NEW(int32_t, grouping->columns);
    if (!table)
        return FAIL_MEMORY(error);
    TRY(position_read(g_idx, table, 4 * grouping->columns, error));
    bool unset = table[0] == -1, runs = true; /* -1 is compressed-tensors' mark for "in order" */
    int64_t groups = divide_up(grouping->columns, grouping->size);
    for (int64_t k = 0; k < grouping->columns && !unset; k++) {
        if (table[k] < 0 || table[k] >= groups)
            return FAIL_INPUT(error, "%s is damaged: a g_idx names a group that has no scale",
                              g_idx.file->path);
        runs &= table[k] == k / grouping->size;
    }
    if (runs) {
        free(table);
        grouping->table = NULL;
    }
    return QUENCH_OK;
}

static void decode_run(float *restrict values, const uint8_t *restrict codes,
                       struct grid_parameters parameters, int64_t count)
{
    int64_t k = 0;
    for (; k + LANES <= count; k += LANES)
        for (int lane = 0; lane < LANES; lane++)
            values[k + lane] = grid_decode(parameters, codes[k + lane]);
    for (; k < count; k++)
        values[k] = grid_decode(parameters, codes[k]);
}

void grouping_decode_row(const struct grouping *grouping, float *values, const uint8_t *codes,
                         const float *scales, const float *zeros)
{
    const int32_t *table = grouping->table;
    for (int64_t k = 0; table && k < grouping->columns; k++)
        values[k] =
            grid_decode((struct grid_parameters){scales[table[k]], zeros[table[k]]}, codes[k]);
    for (int64_t k = 0; !table && k < grouping->columns; k += grouping->size)
        decode_run(values + k, codes + k, (struct grid_parameters){*scales++, *zeros++},
                   min64(grouping->columns - k, grouping->size));
}
