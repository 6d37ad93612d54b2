#include "engine/pipeline/collective.h"

#include <assert.h>
#include <string.h>

#include "engine/pipeline/phase.h"

bool collective_wait(struct pipeline *pipeline)
{
    struct worker *worker = &pipeline->worker;
    if (!pipeline_counting(pipeline)) {
        worker_poll(worker);
        if (pipeline_peers(pipeline).count > 1)
            worker->status = team_agree(pipeline->team, worker->status, worker->error);
    }
    return worker_ready(worker);
}

/* Waiting comes last before the swap, so that nothing is sent by a worker that has failed. */
static bool exchange(struct pipeline *pipeline, const struct parcel *parcels)
{
    bool sound = collective_wait(pipeline);
    if (sound)
        pipeline->team->swap(pipeline->team, parcels);
    return sound;
}

void collective_pass(struct pipeline *pipeline, int from, int to, void *data, int64_t bytes)
{
    if (from == to)
        return;
    struct parcel parcels[TEAM_MOST_WORKERS] = {0};
    if (pipeline->team->rank == from)
        parcels[to] = (struct parcel){.out = data, .out_bytes = bytes};
    if (pipeline->team->rank == to)
        parcels[from] = (struct parcel){.in = data, .in_bytes = bytes};
    exchange(pipeline, parcels);
}

void collective_sum_numbers(struct pipeline *pipeline, double *numbers, int count)
{
    int peers = pipeline_peers(pipeline).count;
    if (peers == 1 || pipeline_counting(pipeline))
        return;
    double *all = pipeline->receive_buffer;
    int64_t bytes = count * (int64_t)sizeof *numbers;
    assert(peers * bytes <= COLLECTIVE_BUFFER_BYTES);
    struct parcel parcels[TEAM_MOST_WORKERS];
    for (int64_t i = 0; i < peers; i++)
        parcels[i] = (struct parcel){numbers, all + i * count, bytes, bytes};
    if (!exchange(pipeline, parcels))
        return;
    memset(numbers, 0, (size_t)bytes);
    for (int i = 0; i < peers * count; i++)
        numbers[i % count] += all[i];
}

/* A location cut into a part for each peer. Each round moves one slice of every part. */
struct division {
    struct pipeline *pipeline;
    struct location location;
    int rank, parts;
    int64_t starts[TEAM_MOST_WORKERS + 1], longest, slice;
};

/* `bounds` counts in units; NULL divides the units evenly. */
static struct division divide(struct pipeline *pipeline, struct location location,
                              const int64_t *bounds, int64_t units, int64_t unit_bytes)
{
    struct peers peers = pipeline_peers(pipeline);
    struct division division = {pipeline, location, peers.rank, .parts = peers.count};
    for (int i = 1; i <= division.parts; i++) {
        division.starts[i] = (bounds ? bounds[i] : units * i / division.parts) * unit_bytes;
        raise_to(&division.longest, division.starts[i] - division.starts[i - 1]);
    }
    division.slice = (int64_t)COLLECTIVE_BUFFER_BYTES / division.parts / 64 * 64;
    return division;
}

static int64_t slice_bytes(const struct division *division, int part, int64_t done)
{
    int64_t left = division->starts[part + 1] - division->starts[part] - done;
    return max64(min64(left, division->slice), 0);
}

/* It takes no buffers, and is predicted at the speed of a disk. */
static void begin_exchange(struct pipeline *pipeline, int64_t bytes)
{
    phase_begin(pipeline, &(struct arenas){0}, "exchanging",
                (struct phase_cost){.disk_bytes = (double)bytes});
}

/* Each worker gets every peer's copy of its part. The sum replaces, or is added to, `own`. */
static void reduce_scatter(const struct division *division, struct location own, int64_t own_start,
                           bool adds)
{
    struct pipeline *pipeline = division->pipeline;
    struct worker *worker = &pipeline->worker;
    struct parcel parcels[TEAM_MOST_WORKERS];
    for (int64_t done = 0; done < division->longest; done += division->slice) {
        int64_t bytes = slice_bytes(division, division->rank, done);
        for (int i = 0; i < division->parts; i++) {
            char *out = (char *)pipeline->send_buffer + i * division->slice;
            parcels[i] =
                (struct parcel){out, (char *)pipeline->receive_buffer + i * division->slice,
                                slice_bytes(division, i, done), bytes};
            location_read(worker, division->location, division->starts[i] + done, out,
                          parcels[i].out_bytes);
        }
        if (!phase_step(pipeline, done, division->longest) || !exchange(pipeline, parcels))
            return;
        float *sums = pipeline->send_buffer;
        if (adds)
            location_read(worker, own, own_start + done, sums, bytes);
        else
            memset(sums, 0, (size_t)bytes);
        for (int i = 0; i < division->parts; i++)
            for (int64_t k = 0; k < bytes / (int64_t)sizeof *sums; k++)
                sums[k] += ((const float *)parcels[i].in)[k];
        location_write(worker, own, own_start + done, sums, bytes);
    }
}

/* Every peer's own part goes to all the others. */
static void all_gather(const struct division *division)
{
    struct pipeline *pipeline = division->pipeline;
    struct worker *worker = &pipeline->worker;
    struct parcel parcels[TEAM_MOST_WORKERS];
    for (int64_t done = 0; done < division->longest; done += division->slice) {
        int64_t bytes = slice_bytes(division, division->rank, done);
        location_read(worker, division->location, division->starts[division->rank] + done,
                      pipeline->send_buffer, bytes);
        for (int i = 0; i < division->parts; i++)
            parcels[i] = (struct parcel){pipeline->send_buffer,
                                         (char *)pipeline->receive_buffer + i * division->slice,
                                         bytes, slice_bytes(division, i, done)};
        parcels[division->rank] = (struct parcel){0};
        if (!phase_step(pipeline, done, division->longest) || !exchange(pipeline, parcels))
            return;
        for (int i = 0; i < division->parts; i++)
            location_write(worker, division->location, division->starts[i] + done, parcels[i].in,
                           parcels[i].in_bytes);
    }
}

void collective_sum_floats(struct pipeline *pipeline, struct location location, int64_t count)
{
    if (pipeline_peers(pipeline).count == 1 || !count)
        return;
    struct division division = divide(pipeline, location, NULL, count, sizeof(float));
    begin_exchange(pipeline, division.starts[division.parts]);
    reduce_scatter(&division, location, division.starts[division.rank], false);
    begin_exchange(pipeline, division.starts[division.parts]);
    all_gather(&division);
}

static struct division divide_by_token(struct pipeline *pipeline, struct location pooled,
                                       int64_t row_bytes)
{
    const struct partition *partition = &pipeline->partition;
    begin_exchange(pipeline, partition->all_tokens * row_bytes);
    return divide(pipeline, pooled, partition->bounds, partition->all_tokens, row_bytes);
}

void collective_pool_rows(struct pipeline *pipeline, struct location pooled, int64_t row_bytes)
{
    struct division division = divide_by_token(pipeline, pooled, row_bytes);
    all_gather(&division);
}

void collective_add_rows(struct pipeline *pipeline, struct location pooled, struct location own,
                         int64_t row_bytes)
{
    struct division division = divide_by_token(pipeline, pooled, row_bytes);
    reduce_scatter(&division, own, 0, true);
}
