#include "engine/convert/sinks.h"

#include <math.h>

#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"

/* How much longer than other tokens' a sink's state is at least, by geometric means. */
static const double SINK_LENGTH = 8;

enum { TEXT_LOGS, TEXT_COUNT, OPENER_LOGS, OPENER_COUNT, SUMS };

static void add_batch(struct pipeline *pipeline, const struct activations *states,
                      const struct batch *batch, double sums[SUMS])
{
    struct worker *worker = &pipeline->worker;
    int64_t first = batch->first, count = batch->count;
    const float *squares = worker_row_squares(worker, activations_load(states, first, count));
    bool opens = states->first_token + first >= pipeline_text_tokens(pipeline);
    for (int64_t i = 0; i < count; i++) {
        if (squares[i] > 0) {
            sums[opens ? OPENER_LOGS : TEXT_LOGS] += log((double)squares[i]) / 2;
            sums[opens ? OPENER_COUNT : TEXT_COUNT]++;
        }
    }
}

void sinks_watch(struct pipeline *pipeline, const struct activations *states)
{
    if (!pipeline->setup.openers)
        return;
    phase_begin(pipeline, &(struct arenas){0}, "forward",
                (struct cost){.values = (double)(states->rows * states->held.columns)});
    if (!worker_ready(&pipeline->worker) || pipeline->openers_retired)
        return;
    double sums[SUMS] = {0};
    for (struct batch batch = {0}; pipeline_next_batch(pipeline, &batch);)
        add_batch(pipeline, states, &batch, sums);
    collective_sum_numbers(pipeline, sums, SUMS);
    double excess = sums[OPENER_LOGS] / sums[OPENER_COUNT] - sums[TEXT_LOGS] / sums[TEXT_COUNT];
    pipeline->openers_retired = excess > log(SINK_LENGTH);
}

void sinks_add_to_snapshot(struct snapshot *snapshot)
{
    struct pipeline *pipeline = snapshot->pipeline;
    if (pipeline->setup.openers)
        snapshot_add_whole(snapshot, (struct location){.host = (char *)&pipeline->openers_retired},
                           sizeof pipeline->openers_retired);
}
