#include "engine/text/sink_samples.h"

#include <math.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"

enum { TOKENS_FOR_EACH = 16, FEWEST = 256 };
/* Tokenizers number their tokens roughly by frequency, which is level over this share of them. */
static const double COMMON_SHARE = 0.006;

int64_t sink_samples_for(int64_t tokens)
{
    int64_t count = min64(tokens / TOKENS_FOR_EACH, INT32_MAX - tokens);
    return count < FEWEST ? 0 : count;
}

static bool all_begin_alike(const struct samples *samples)
{
    for (int64_t i = 1; i < samples->count; i++)
        if (samples->ids[samples->starts[i]] != samples->ids[0])
            return false;
    return samples->count > 1;
}

/* By Zipf's law, for the tokens that other text has and the calibration text lacks. */
static int32_t draw_from_vocabulary(int64_t size, uint64_t *seed)
{
    double uniform = (double)(random_next(seed) >> 11) * 0x1p-53;
    double share = COMMON_SHARE * (pow(1 + 1 / COMMON_SHARE, uniform) - 1);
    return (int32_t)min64((int64_t)(share * (double)size), size - 1);
}

enum quench_status sink_samples_add(struct samples *samples, int64_t vocabulary_size,
                                    struct quench_error *error)
{
    int64_t tokens = samples->starts[samples->count], count = sink_samples_for(tokens);
    if (count == 0 || all_begin_alike(samples))
        return QUENCH_OK;
    int32_t *ids = realloc(samples->ids, (size_t)(tokens + count) * sizeof *ids);
    if (!ids)
        return FAIL_MEMORY(error);
    samples->ids = ids;
    int64_t *starts =
        realloc(samples->starts, (size_t)(samples->count + count + 1) * sizeof *starts);
    if (!starts)
        return FAIL_MEMORY(error);
    samples->starts = starts;
    uint64_t seed = 0;
    for (int64_t i = 0; i < count; i++) {
        ids[tokens + i] = i % 2 ? ids[random_next(&seed) % (uint64_t)tokens]
                                : draw_from_vocabulary(vocabulary_size, &seed);
        starts[++samples->count] = tokens + i + 1;
    }
    samples->sink_samples = count;
    return QUENCH_OK;
}
