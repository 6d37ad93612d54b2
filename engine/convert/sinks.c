#include "engine/convert/sinks.h"

#include <math.h>

#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"

/* The least ratio of a sink's norm to that of other tokens, by geometric means. */
static const double SINK_NORM_RATIO = 8;

enum { TEXT_LOGS, TEXT_COUNT, SINK_SAMPLE_LOGS, SINK_SAMPLE_COUNT, SUMS };

static void add_batch(struct pipeline *pipeline, const struct activations *states,
                      const struct batch *batch, double sums[SUMS])
{
    struct worker *worker = &pipeline->worker;
    int64_t first = batch->first, count = batch->count;
    const float *squares = worker_row_squares(worker, activations_load(states, first, count));
    bool is_sink = states->first_token + first >= pipeline_text_tokens(pipeline);
    for (int64_t i = 0; i < count; i++) {
        if (squares[i] > 0) {
            sums[is_sink ? SINK_SAMPLE_LOGS : TEXT_LOGS] += log((double)squares[i]) / 2;
            sums[is_sink ? SINK_SAMPLE_COUNT : TEXT_COUNT]++;
        }
    }
}

void sinks_check(struct pipeline *pipeline, const struct activations *states)
{
    if (!pipeline->setup.sink_samples)
        return;
    phase_begin(pipeline, &(struct arenas){0}, "forward",
                (struct phase_cost){.values = (double)(states->rows * states->held.columns)});
    if (!worker_ready(&pipeline->worker) || pipeline->sink_samples_dropped)
        return;
    double sums[SUMS] = {0};
    for (struct batch batch = {0}; pipeline_next_batch(pipeline, &batch);)
        add_batch(pipeline, states, &batch, sums);
    collective_sum_numbers(pipeline, sums, SUMS);
    double excess =
        sums[SINK_SAMPLE_LOGS] / sums[SINK_SAMPLE_COUNT] - sums[TEXT_LOGS] / sums[TEXT_COUNT];
    pipeline->sink_samples_dropped = excess > log(SINK_NORM_RATIO);
}

void sinks_add_to_snapshot(struct snapshot *snapshot)
{
    struct pipeline *pipeline = snapshot->pipeline;
    if (pipeline->setup.sink_samples)
        snapshot_add_whole(snapshot,
                           (struct location){.host = (char *)&pipeline->sink_samples_dropped},
                           sizeof pipeline->sink_samples_dropped);
}
