#include "engine/convert/similarity.h"

#include <math.h>

#include "engine/base/hash.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"

/* The mean's standard error is then 1/32 of the tokens' spread. They must fit in one batch. */
enum { MOST_SAMPLED = 1024 };

enum point { BEFORE, BETWEEN, KEPT_POINTS };

/* One from each equal range, by hash: an even stride would favour the samples' first tokens. */
static void sample_tokens(struct similarity *similarity, int32_t *sampled)
{
    const struct activations *states = similarity->states;
    int64_t tokens = pipeline_text_tokens(similarity->pipeline), count = similarity->all_sampled;
    for (int64_t i = 0; i < count; i++) {
        int64_t first = i * tokens / count, end = (i + 1) * tokens / count;
        int64_t row = first + (int64_t)(hash_number(0, (uint64_t)i) % (uint64_t)(end - first)) -
                      states->first_token;
        if (row < 0)
            similarity->first_sampled++;
        else if (row < states->rows)
            sampled[similarity->sampled.count++] = (int32_t)row;
    }
}

static int64_t row_bytes(const struct similarity *similarity)
{
    return similarity->kept.stride * element_bytes(similarity->kept.type);
}

struct similarity similarity_open(struct pipeline *pipeline, struct arenas *arenas,
                                  const struct activations *states)
{
    int64_t count = min64(MOST_SAMPLED, pipeline_text_tokens(pipeline));
    int32_t *sampled = ARENAS_HOST(arenas, int32_t, count);
    struct similarity similarity = {pipeline, states, count,
                                    .sampled = {sampled, .on_device = arenas_words(arenas, count)}};
    similarity.kept = arenas_matrix(arenas, QUENCH_USE_ACTIVATIONS, ELEMENT_BF16,
                                    KEPT_POINTS * count, states->held.columns);
    similarity.peak = peak_open(pipeline, arenas);
    if (worker_ready(&pipeline->worker)) {
        struct device *device = pipeline->worker.device;
        sample_tokens(&similarity, sampled);
        location_write(&pipeline->worker, (struct location){.device = similarity.sampled.on_device},
                       0, sampled, similarity.sampled.count * (int64_t)sizeof *sampled);
        device->clear(device, similarity.kept.data, similarity.kept.rows * row_bytes(&similarity));
    }
    return similarity;
}

static struct matrix kept_at(const struct similarity *similarity, enum point point)
{
    return matrix_rows(similarity->kept, point * similarity->all_sampled,
                       similarity->sampled.count);
}

void similarity_add_to_snapshot(const struct similarity *similarity, struct snapshot *snapshot)
{
    int64_t bytes = row_bytes(similarity);
    for (enum point point = BEFORE; point < KEPT_POINTS; point++)
        snapshot_add(snapshot, (struct snapshot_part){similarity->all_sampled * bytes,
                                                      similarity->first_sampled * bytes,
                                                      similarity->sampled.count * bytes,
                                                      {.device = kept_at(similarity, point).data}});
    snapshot_add_whole(snapshot, (struct location){.host = (char *)similarity->peak.largest},
                       sizeof(float));
}

static void copy_sampled(const struct similarity *similarity, struct matrix to)
{
    if (worker_ready(&similarity->pipeline->worker) && to.rows)
        activations_gather(similarity->states, similarity->sampled, (struct buffer){0}, to);
}

void similarity_start(const struct similarity *similarity)
{
    for (enum point point = BEFORE; point < KEPT_POINTS; point++) /* it may have no attention */
        copy_sampled(similarity, kept_at(similarity, point));
}

void similarity_after_sublayer(const struct similarity *similarity, enum quench_block block)
{
    if (block == QUENCH_BLOCK_ATTENTION)
        copy_sampled(similarity, kept_at(similarity, BETWEEN));
    peak_share(similarity->pipeline, &similarity->peak); /* a snapshot holds one for all */
}

/* Adds up the tokens that have a cosine, and counts them: a padding token's state may be zeros. */
static void sum_cosines(struct worker *worker, struct matrix a, struct matrix b, double sums[2])
{
    struct device *device = worker->device;
    int64_t count = a.rows, bytes = count * (int64_t)sizeof(float);
    DEVICE_RUN(device, row_dot, .out = worker->staging, .a = a, .b = b);
    DEVICE_RUN(device, row_dot, .out = buffer_at(worker->staging, bytes), .a = a, .b = a);
    DEVICE_RUN(device, row_dot, .out = buffer_at(worker->staging, 2 * bytes), .a = b, .b = b);
    const float *dots = worker->host_staging;
    device->download(device, worker->host_staging, worker->staging, 3 * bytes);
    for (int64_t i = 0; i < count; i++) {
        double lengths = sqrt((double)dots[count + i] * dots[2 * count + i]);
        if (lengths != 0) {
            sums[0] += dots[i] / lengths;
            sums[1]++;
        }
    }
}

static double mean_cosine(struct pipeline *pipeline, struct matrix a, struct matrix b)
{
    double sums[2] = {0};
    if (a.rows)
        sum_cosines(&pipeline->worker, a, b, sums);
    collective_sum_numbers(pipeline, sums, 2);
    return sums[1] > 0 ? sums[0] / sums[1] : NAN;
}

struct quench_similarity similarity_after_layer(const struct similarity *similarity,
                                                struct arenas arenas, int layer)
{
    struct worker *worker = arenas.worker;
    struct matrix before = kept_at(similarity, BEFORE), between = kept_at(similarity, BETWEEN);
    struct matrix after = arenas_matrix(&arenas, QUENCH_USE_ACTIVATIONS, ELEMENT_BF16,
                                        similarity->all_sampled, before.columns);
    phase_begin(similarity->pipeline, &arenas, "similarity",
                (struct phase_cost){.values = 3 * (double)(after.rows * after.columns)});
    struct quench_similarity result = {.layer = layer};
    after.rows = before.rows;
    copy_sampled(similarity, after);
    if (!worker_ready(worker))
        return result;
    result.peak = *similarity->peak.largest;
    *similarity->peak.largest = 0;
    result.whole = mean_cosine(similarity->pipeline, before, after);
    result.attention = mean_cosine(similarity->pipeline, before, between);
    result.feed_forward = mean_cosine(similarity->pipeline, between, after);
    similarity_start(similarity);
    worker_finish(worker);
    return result;
}
