#include "engine/probe/replicas.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"

enum { WINDOW = 256, SHORTEST_WINDOW = 8, OTHERS_PER_REPLICA_WINDOW = 4 };
/* Each token of a replica costs about as much as this many do in a run of `gptq`. */
enum { TOKENS_PER_REPLICA_TOKEN = 24, LEAST_REPLICA_TOKENS = 512, MOST_REPLICA_TOKENS = 2048 };

int64_t replicas_useful_tokens(void)
{
    return (int64_t)MOST_REPLICA_TOKENS * TOKENS_PER_REPLICA_TOKEN;
}

int64_t replicas_bytes(void)
{
    int64_t tokens = (int64_t)MOST_REPLICA_TOKENS * (1 + OTHERS_PER_REPLICA_WINDOW + MOST_REPLICAS);
    return tokens * (int64_t)sizeof(int32_t) + tokens / SHORTEST_WINDOW * (int64_t)sizeof(int64_t);
}

/* The first and the last layer are unlike the rest, and get a band each. */
static void cut_bands(struct replicas *replicas, int layers)
{
    const int edges[MOST_BANDS] = {1,          layers / 5, layers * 7 / 15, layers * 11 / 15,
                                   layers - 1, layers};
    for (int i = 0; i < MOST_BANDS; i++)
        if (edges[i] > replicas->edges[replicas->band_count])
            replicas->edges[++replicas->band_count] = edges[i];
}

int replicas_count(const struct replicas *replicas)
{
    return 1 + replicas->band_count * REPLICAS_PER_BAND;
}

int replicas_band(const struct replicas *replicas, int layer)
{
    int band = 0;
    while (replicas->edges[band + 1] <= layer)
        band++;
    return band;
}

int replicas_index(int band, enum quench_block block, enum error_path path)
{
    return 1 + band * REPLICAS_PER_BAND + (block != QUENCH_BLOCK_ATTENTION) * PATH_COUNT +
           (int)path;
}

int64_t replicas_first_token(const struct replicas *replicas, int replica)
{
    return (1 + replica) * replicas->tokens + replicas->other_tokens;
}

static bool has_start_token(const struct samples *samples)
{
    for (int64_t i = 1; i < samples->count; i++)
        if (samples->ids[samples->starts[i]] != samples->ids[0])
            return false;
    return samples->count > 1;
}

/* Windows at even steps through the text, of which the replicas take some, at even steps again. */
static void cut_windows(struct replicas *replicas, const struct samples *calibration)
{
    struct samples *samples = &replicas->samples;
    int64_t length = samples->longest, own = replicas->tokens / length;
    int64_t wanted = own + replicas->other_tokens / length;
    int64_t available = calibration->starts[calibration->count] / length;
    bool has_bos = has_start_token(calibration);
    for (int64_t i = 0, taken = 0; i < wanted; i++) {
        bool for_replica = taken < own && i >= (2 * taken + 1) * wanted / (2 * own);
        int32_t *window = samples->ids + (for_replica ? taken++ : own + i - taken) * length;
        memcpy(window, calibration->ids + i * available / wanted * length,
               (size_t)length * sizeof *window);
        window[0] = has_bos ? calibration->ids[0] : window[0];
    }
    for (int replica = 0; replica < replicas_count(replicas); replica++)
        memcpy(samples->ids + replicas_first_token(replicas, replica), samples->ids,
               (size_t)replicas->tokens * sizeof *samples->ids);
    for (int64_t i = 0; i <= samples->count; i++)
        samples->starts[i] = i * length;
}

enum quench_status replicas_make(struct replicas *replicas, const struct samples *calibration,
                                 int layer_count, struct quench_error *error)
{
    *replicas = (struct replicas){0};
    cut_bands(replicas, layer_count);
    int64_t total = calibration->starts[calibration->count];
    int64_t length = min64(min64(WINDOW, calibration->longest), total / 2);
    if (length < SHORTEST_WINDOW)
        return FAIL_INPUT(error,
                          "a probe needs %d tokens and a sample of %d, and the calibration set has "
                          "%" PRId64 " in samples of up to %" PRId64
                          ": raise --samples and --seq-len, or use a longer text",
                          2 * SHORTEST_WINDOW, SHORTEST_WINDOW, total, calibration->longest);
    int64_t tokens =
        min64(max64(total / TOKENS_PER_REPLICA_TOKEN, LEAST_REPLICA_TOKENS), MOST_REPLICA_TOKENS);
    int64_t own = max64(1, min64(tokens, total / (1 + OTHERS_PER_REPLICA_WINDOW)) / length);
    replicas->tokens = own * length;
    replicas->other_tokens = min64(own * OTHERS_PER_REPLICA_WINDOW, total / length - own) * length;

    int64_t all = replicas_first_token(replicas, replicas_count(replicas));
    replicas->samples = (struct samples){.ids = NEW(int32_t, all),
                                         .starts = NEW(int64_t, all / length + 1),
                                         .count = all / length,
                                         .longest = length};
    if (!replicas->samples.ids || !replicas->samples.starts)
        return FAIL_MEMORY(error);
    cut_windows(replicas, calibration);
    return QUENCH_OK;
}

struct model_state replicas_select(struct replicas *replicas, const struct model_state *model,
                                   int64_t first, int64_t count)
{
    replicas->samples.count = count / replicas->samples.longest;
    model->pipeline->setup.tokens = count;
    return model_state_part(model, first, count);
}
