#include "engine/pipeline/snapshot.h"

#include <assert.h>

#include "engine/pipeline/collective.h"

void snapshot_add(struct snapshot *snapshot, struct snapshot_part part)
{
    assert(snapshot->part_count < SNAPSHOT_MAX_PARTS);
    snapshot->parts[snapshot->part_count++] = part;
    snapshot->bytes += part.bytes;
}

void snapshot_add_activations(struct snapshot *snapshot, const struct activations *activations)
{
    int64_t row_bytes = activations_row_bytes(activations);
    snapshot_add(snapshot,
                 (struct snapshot_part){snapshot->pipeline->partition.all_tokens * row_bytes,
                                        activations->first_token * row_bytes,
                                        activations->rows * row_bytes, activations->location});
}

void snapshot_add_whole(struct snapshot *snapshot, struct location location, int64_t bytes)
{
    snapshot_add(snapshot, (struct snapshot_part){bytes, 0, bytes, location});
}

/* One worker's range of a part goes through rank 0 into the file. */
static void write_range(struct pipeline *pipeline, const struct snapshot_part *part, int from,
                        struct location to)
{
    struct worker *worker = &pipeline->worker;
    int rank = pipeline->team->rank;
    double range[2] = {0};
    if (rank == from) {
        range[0] = (double)part->start;
        range[1] = (double)part->held_bytes;
    }
    collective_sum_numbers(pipeline, range, COUNT_OF(range));
    int64_t start = (int64_t)range[0], bytes = (int64_t)range[1];
    for (int64_t done = 0; done < bytes && worker_ready(worker); done += worker->staging_bytes) {
        int64_t count = min64(worker->staging_bytes, bytes - done);
        if (rank == from)
            location_read(worker, part->held, done, worker->host_staging, count);
        collective_pass(pipeline, from, 0, worker->host_staging, count);
        if (rank == 0)
            location_write(worker, to, start + done, worker->host_staging, count);
    }
}

void snapshot_write(const struct snapshot *snapshot, const struct file *file, int64_t offset)
{
    struct pipeline *pipeline = snapshot->pipeline;
    for (int i = 0; i < snapshot->part_count; offset += snapshot->parts[i++].bytes)
        for (int from = 0; from < pipeline->team->size; from++)
            write_range(pipeline, &snapshot->parts[i], from,
                        (struct location){file, .offset = offset});
    worker_finish(&pipeline->worker);
}

void snapshot_read(const struct snapshot *snapshot, const struct file *file, int64_t offset)
{
    for (int i = 0; i < snapshot->part_count; offset += snapshot->parts[i++].bytes) {
        const struct snapshot_part *part = &snapshot->parts[i];
        location_copy(&snapshot->pipeline->worker,
                      (struct location){file, .offset = offset + part->start}, part->held,
                      part->held_bytes);
    }
}
