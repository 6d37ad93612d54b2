#include "engine/base/permutation.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"

int64_t permutation_apply(const struct permutation *permutation, int64_t index)
{
    if (!permutation->groups || index < permutation->first)
        return index;
    const int64_t *sizes = permutation->sizes;
    int64_t group_size = sizes[0] ? sizes[0] + sizes[1] + sizes[2] + sizes[3] : permutation->parts;
    int64_t at =
        (index - permutation->first) / permutation->unit % (permutation->groups * group_size);
    int64_t group = at / group_size, within = at % group_size, start = sizes[0] ? 0 : within;
    while (*sizes && within >= start + *sizes)
        start += *sizes++;
    int64_t to = start * permutation->groups + group * max64(*sizes, 1) + within - start;
    return index + (to - at) * permutation->unit;
}

int64_t permutation_run(const struct permutation *permutation, int64_t index, int64_t most)
{
    int64_t past = index - permutation->first;
    if (!permutation->groups)
        return most;
    return min64(most, past < 0 ? -past : permutation->unit - past % permutation->unit);
}

struct permutation permutation_inverse(struct permutation permutation)
{
    return (struct permutation){permutation.parts, permutation.groups, permutation.unit,
                                .first = permutation.first};
}

enum quench_status permute_columns(struct permutation permutation, void *values, int64_t rows,
                                   int64_t columns, int64_t item_bytes, struct quench_error *error)
{
    if (!permutation.groups)
        return QUENCH_OK;
    int64_t bytes = columns * item_bytes;
    char *copy = NEW(char, bytes);
    if (!copy)
        return FAIL_MEMORY(error);
    for (char *row = values; row < (char *)values + rows * bytes; row += bytes) {
        memcpy(copy, row, (size_t)bytes);
        for (int64_t i = 0, run; i < columns; i += run) {
            run = permutation_run(&permutation, i, columns - i);
            memcpy(row + permutation_apply(&permutation, i) * item_bytes, copy + i * item_bytes,
                   (size_t)(run * item_bytes));
        }
    }
    free(copy);
    return QUENCH_OK;
}
