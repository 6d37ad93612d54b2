#include "engine/pipeline/peer_sums.h"

#include "engine/base/hash.h"
#include "engine/base/system.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"

enum { PACKED_BYTES = 16 << 20, TRIAL_BYTES = 256 << 10 };

/* After a part for each peer, a worker's buffer has these two of the same size. */
enum spare_part { SUMMED, RECEIVED, SPARE_PARTS };

struct peer_link {
    const struct device *device;
    struct buffer packed;
};

bool peer_sums_planned(const struct pipeline *pipeline)
{
    const struct pipeline_setup *setup = &pipeline->setup;
    return pipeline->team->size > 1 && !setup->ranked && !setup->backend->uses_ram &&
           !system_variable("QUENCH_NO_PEER_COPIES");
}

static int64_t part_bytes(const struct pipeline *pipeline)
{
    return (int64_t)PACKED_BYTES / pipeline->team->size / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
}

int64_t peer_sums_capacity(const struct pipeline *pipeline)
{
    return pipeline->team->size * part_bytes(pipeline) / (int64_t)sizeof(float);
}

static struct buffer spare(const struct pipeline *pipeline, struct buffer packed,
                           enum spare_part part)
{
    return buffer_at(packed, (pipeline->team->size + (int)part) * part_bytes(pipeline));
}

static uint64_t trial_word(int rank, int64_t index)
{
    return hash_number((uint64_t)rank, (uint64_t)index);
}

/* Behind some IOMMUs and PCIe switches a direct copy reports success, and delivers nothing. */
static bool copies_arrive(struct pipeline *pipeline, const struct peer_link *links)
{
    struct worker *worker = &pipeline->worker;
    struct device *device = worker->device;
    struct buffer received = spare(pipeline, pipeline->packed_buffer, RECEIVED);
    uint64_t *words = pipeline->send_buffer;
    int64_t bytes = min64(TRIAL_BYTES, part_bytes(pipeline)),
            count = bytes / (int64_t)sizeof *words;
    for (int64_t k = 0; k < count; k++)
        words[k] = trial_word(pipeline->team->rank, k);
    device->upload(device, pipeline->packed_buffer, words, bytes);
    worker_finish(worker);
    if (!collective_wait(pipeline))
        return false;
    double wrong = 0;
    for (int i = 0; i < pipeline->team->size; i++) {
        if (i == pipeline->team->rank)
            continue;
        device->copy_from_peer(device, received, links[i].device, links[i].packed, bytes);
        worker_fetch(worker, words, received, bytes);
        worker_finish(worker);
        for (int64_t k = 0; k < count; k++)
            wrong += words[k] != trial_word(i, k);
    }
    collective_sum_numbers(pipeline, &wrong, 1);
    return wrong == 0;
}

void peer_sums_open(struct pipeline *pipeline, struct arenas *arenas)
{
    struct device *device = pipeline->worker.device;
    int size = pipeline->team->size;
    struct peer_link *links = ARENAS_HOST(arenas, struct peer_link, size);
    pipeline->packed_buffer =
        arenas_buffer(arenas, QUENCH_USE_WORKSPACE, (size + SPARE_PARTS) * part_bytes(pipeline));
    struct peer_link own = {device, pipeline->packed_buffer};
    if (!device || !device->copy_from_peer || !collective_gather(pipeline, &own, links, sizeof own))
        return;
    for (int i = 0; i < size; i++)
        if (i != pipeline->team->rank)
            device->meet_peer(device, links[i].device);
    if (copies_arrive(pipeline, links))
        pipeline->peer_links = links;
}

/* One peer's part of so many floats, as it lies in a packed buffer. */
static struct matrix part_of(const struct pipeline *pipeline, struct buffer packed, int64_t count,
                             int rank)
{
    int64_t step = round_up(divide_up(count, pipeline->team->size), ARENA_ALIGNMENT / 4);
    int64_t first = min64(rank * step, count);
    return matrix_columns((struct matrix){packed, ELEMENT_F32, 1, count, count}, first,
                          min64(step, count - first));
}

/* Fills `to`, one row, from that peer's card or from this one. */
static void bring(const struct pipeline *pipeline, struct matrix to, int rank, struct buffer from)
{
    struct device *device = pipeline->worker.device;
    struct matrix in = to;
    in.data = from;
    if (rank == pipeline->team->rank)
        DEVICE_RUN(device, convert, .out = to, .in = in, .scale = 1);
    else
        device->copy_from_peer(device, to.data, pipeline->peer_links[rank].device, from,
                               to.columns * (int64_t)sizeof(float));
}

/* Each card sums one part in rank order, and then fetches the others' sums. */
bool peer_sums_add(struct pipeline *pipeline, int64_t count, int64_t done, int64_t total)
{
    struct worker *worker = &pipeline->worker;
    const struct peer_link *links = pipeline->peer_links;
    struct buffer packed = pipeline->packed_buffer;
    int rank = pipeline->team->rank;
    struct matrix own = part_of(pipeline, packed, count, rank), summed = own, received = own;
    summed.data = spare(pipeline, packed, SUMMED);
    received.data = spare(pipeline, packed, RECEIVED);
    worker_finish(worker);
    if (!phase_step(pipeline, done, total) || !collective_wait(pipeline))
        return false;
    worker->device->clear(worker->device, summed.data, own.columns * (int64_t)sizeof(float));
    for (int i = 0; i < pipeline->team->size; i++) {
        if (i != rank)
            bring(pipeline, received, i, part_of(pipeline, links[i].packed, count, rank).data);
        DEVICE_RUN(worker->device, combine, .out = summed, .in = i == rank ? own : received);
    }
    worker_finish(worker);
    if (!collective_wait(pipeline))
        return false;
    for (int i = 0; i < pipeline->team->size; i++)
        bring(pipeline, part_of(pipeline, packed, count, i), i,
              spare(pipeline, links[i].packed, SUMMED));
    return true;
}
