#include "engine/pipeline/collective.h"

#include <assert.h>
#include <string.h>

#include "engine/pipeline/peer_sums.h"
#include "engine/pipeline/phase.h"

void collective_open(struct pipeline *pipeline, struct arenas *arenas)
{
    if (pipeline->team->size == 1)
        return;
    pipeline->send_buffer = arenas_host(arenas, COLLECTIVE_BUFFER_BYTES);
    pipeline->receive_buffer = arenas_host(arenas, COLLECTIVE_BUFFER_BYTES);
    if (peer_sums_planned(pipeline))
        peer_sums_open(pipeline, arenas);
    else
        pipeline->packed_buffer =
            arenas_buffer(arenas, QUENCH_USE_WORKSPACE, COLLECTIVE_BUFFER_BYTES);
}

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
    for (int i = 0; i < pipeline->team->size; i++) {
        bool receives = i != from && (to == i || to == ALL_PEERS);
        if (receives && pipeline->team->rank == from)
            parcels[i] = (struct parcel){.out = data, .out_bytes = bytes};
        if (receives && pipeline->team->rank == i)
            parcels[from] = (struct parcel){.in = data, .in_bytes = bytes};
    }
    exchange(pipeline, parcels);
}

bool collective_gather(struct pipeline *pipeline, const void *own, void *all, int64_t bytes)
{
    struct parcel parcels[TEAM_MOST_WORKERS];
    for (int i = 0; i < pipeline->team->size; i++)
        parcels[i] = (struct parcel){own, (char *)all + i * bytes, bytes, bytes};
    return exchange(pipeline, parcels);
}

void collective_sum_numbers(struct pipeline *pipeline, double *numbers, int count)
{
    int peers = pipeline_peers(pipeline).count;
    if (peers == 1 || pipeline_counting(pipeline))
        return;
    double *all = pipeline->receive_buffer;
    int64_t bytes = count * (int64_t)sizeof *numbers;
    assert(peers * bytes <= COLLECTIVE_BUFFER_BYTES);
    if (!collective_gather(pipeline, numbers, all, bytes))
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

/* Each worker gets every peer's copy of its part, and adds them to `own`. */
static void reduce_scatter(const struct division *division, struct location own)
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
        location_read(worker, own, done, sums, bytes);
        for (int i = 0; i < division->parts; i++)
            for (int64_t k = 0; k < bytes / (int64_t)sizeof *sums; k++)
                sums[k] += ((const float *)parcels[i].in)[k];
        location_write(worker, own, done, sums, bytes);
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

/* How many floats sum_sent takes at most. */
static int64_t most_summed(const struct pipeline *pipeline)
{
    int64_t peers = pipeline_peers(pipeline).count;
    return COLLECTIVE_BUFFER_BYTES / (int64_t)sizeof(float) / peers * peers;
}

/* All-reduce of the send buffer's first floats: each peer sums one part, and hands that to all. */
static bool sum_sent(struct pipeline *pipeline, int64_t count)
{
    struct peers peers = pipeline_peers(pipeline);
    float *values = pipeline->send_buffer, *copies = pipeline->receive_buffer;
    int64_t step = divide_up(count, peers.count), word = sizeof *values;
    int64_t first = min64(peers.rank * step, count), own = min64(step, count - first);
    struct parcel scattered[TEAM_MOST_WORKERS], gathered[TEAM_MOST_WORKERS];
    for (int i = 0; i < peers.count; i++) {
        int64_t start = min64(i * step, count), bytes = min64(step, count - start) * word;
        scattered[i] = (struct parcel){values + start, copies + i * step, bytes, own * word};
        gathered[i] = (struct parcel){values + first, values + start, own * word, bytes};
    }
    gathered[peers.rank] = (struct parcel){0};
    if (!exchange(pipeline, scattered))
        return false;
    memset(values + first, 0, (size_t)(own * word));
    for (int i = 0; i < peers.count; i++)
        for (int64_t k = 0; k < own; k++)
            values[first + k] += copies[i * step + k];
    return exchange(pipeline, gathered);
}

/* Sums the floats from `at` on. `done` of `total` is the progress. */
static bool sum_some(struct pipeline *pipeline, struct location location, int64_t at, int64_t count,
                     int64_t done, int64_t total)
{
    int64_t word = sizeof(float);
    if (!phase_step(pipeline, done, total))
        return false;
    location_read(&pipeline->worker, location, at * word, pipeline->send_buffer, count * word);
    if (!sum_sent(pipeline, count))
        return false;
    location_write(&pipeline->worker, location, at * word, pipeline->send_buffer, count * word);
    return true;
}

/* Between cards each float crosses the bus twice. */
static void begin_sum(struct pipeline *pipeline, int64_t count, bool on_device)
{
    int64_t bytes = count * (int64_t)sizeof(float);
    if (on_device && peer_sums_planned(pipeline))
        phase_begin(pipeline, &(struct arenas){0}, "exchanging",
                    (struct phase_cost){.bus_bytes = 2 * (double)bytes});
    else
        begin_exchange(pipeline, bytes);
}

/* A part of a matrix on the device, which is packed there. */
static void sum_band(struct pipeline *pipeline, struct matrix band, int64_t done, int64_t total)
{
    struct device *device = pipeline->worker.device;
    struct matrix packed = {pipeline->packed_buffer, ELEMENT_F32, band.rows, band.columns,
                            band.columns};
    int64_t count = band.rows * band.columns;
    DEVICE_RUN(device, convert, .out = packed, .in = band, .scale = 1);
    if (pipeline->peer_links
            ? peer_sums_add(pipeline, count, done, total)
            : sum_some(pipeline, (struct location){.device = packed.data}, 0, count, done, total))
        DEVICE_RUN(device, convert, .out = band, .in = packed, .scale = 1);
}

void collective_sum_floats(struct pipeline *pipeline, struct location location, int64_t count)
{
    if (pipeline_peers(pipeline).count == 1 || !count)
        return;
    bool on_device = !location.host && !location.file, direct = on_device && pipeline->peer_links;
    struct matrix all = {location.device, ELEMENT_F32, 1, count, count};
    int64_t step = direct ? peer_sums_capacity(pipeline) : most_summed(pipeline);
    begin_sum(pipeline, count, on_device);
    for (int64_t done = 0; done < count && worker_ready(&pipeline->worker); done += step) {
        int64_t size = min64(step, count - done);
        if (direct)
            sum_band(pipeline, matrix_columns(all, done, size), done, count);
        else
            sum_some(pipeline, location, done, size, done, count);
    }
    if (direct)
        worker_finish(&pipeline->worker);
}

/* Bands of rows, from the last up, each as wide as its last row. */
void collective_sum_triangle(struct pipeline *pipeline, struct matrix matrix)
{
    int64_t all = matrix.rows * matrix.rows / 2 + 1;
    if (pipeline_peers(pipeline).count == 1 || !matrix.rows)
        return;
    int64_t most = pipeline->peer_links ? peer_sums_capacity(pipeline) : most_summed(pipeline);
    assert(matrix.rows <= most);
    begin_sum(pipeline, all, true);
    for (int64_t end = matrix.rows, rows; end > 0 && worker_ready(&pipeline->worker); end -= rows) {
        rows = min64(most / end, end);
        sum_band(pipeline, matrix_columns(matrix_rows(matrix, end - rows, rows), 0, end),
                 all - end * end / 2, all);
    }
    if (pipeline->peer_links)
        worker_finish(&pipeline->worker);
}

static struct division divide_by_token(struct pipeline *pipeline, struct location pooled,
                                       int64_t row_bytes)
{
    const struct partition *partition = &pipeline->partition;
    struct peers peers = pipeline_peers(pipeline);
    struct division division = {pipeline, pooled, peers.rank, .parts = peers.count};
    begin_exchange(pipeline, partition->all_tokens * row_bytes);
    for (int i = 1; partition->bounds && i <= division.parts; i++) {
        division.starts[i] = partition->bounds[i] * row_bytes;
        raise_to(&division.longest, division.starts[i] - division.starts[i - 1]);
    }
    division.slice = (int64_t)COLLECTIVE_BUFFER_BYTES / division.parts / 64 * 64;
    return division;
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
    reduce_scatter(&division, own);
}
