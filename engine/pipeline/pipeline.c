#include "engine/pipeline/pipeline.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/model/family.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "kernels/profile.h"
#include "kernels/selftest/selftest.h"

/* Enough for products to run at full speed. Sums are taken by batch, so no budget may change it. */
enum { BATCH_TOKENS = 2048 };
/* A card takes more, and so fewer calls, as far as a sublayer's values fit in so many bytes. */
enum { CARD_BATCH_TOKENS = 16384, CARD_BATCH_BYTES = 768 << 20 };

/* The head's logits exist only a tile at a time. */
static int64_t bytes_per_token(const struct pipeline_setup *setup, const struct sublayer *sublayer)
{
    int64_t bytes = 0;
    for (const struct op *op = sublayer->ops + 1; op < sublayer->ops + sublayer->op_count; op++) {
        if (op->kind == OP_LINEAR && op->weights[0].index == setup->model->decoder->head)
            bytes += min64(op->width, WEIGHT_TILE_ROWS) * (int64_t)sizeof(float);
        else if (!op->into && op->kind != OP_SLICE && op->kind != OP_STORE)
            bytes +=
                masked_width(op->width, op->by_position, setup->longest) * element_bytes(op->type);
        if (op->kind == OP_GATED)
            bytes += 2 * min64(op->width, CARD_TILE_ROWS) * (int64_t)sizeof(float);
    }
    return bytes;
}

static int64_t batch_tokens(const struct pipeline_setup *setup)
{
    const struct decoder *decoder = setup->model->decoder;
    int64_t tokens = setup->backend->uses_ram ? BATCH_TOKENS : CARD_BATCH_TOKENS;
    if (setup->backend->uses_ram && decoder && decoder->family->streams)
        tokens /= 2; /* a sublayer holds each stream three times */
    for (int i = 0; decoder && i < decoder->sublayer_count; i++)
        while (tokens > BATCH_TOKENS &&
               tokens * bytes_per_token(setup, &decoder->sublayers[i]) > CARD_BATCH_BYTES)
            tokens /= 2;
    return min64(setup->tokens, max64(tokens, setup->longest));
}

static int64_t staged_floats(const struct op *op)
{
    int64_t most = op->kind == OP_NORM ? op->norm.width : op->kind == OP_NGRAMS ? op->width : 0;
    for (const struct weight *weight = op->weights; weight < op->weights + OP_MAX_WEIGHTS; weight++)
        if (!weight->columns && !weight->integers)
            raise_to(&most, weight->rows * max64(weight->taps, 1) *
                                (weight->role == ROLE_CONVOLUTION ? 2 : 1));
    return most;
}

/* Holds in f32 any row, bias or gain, a convolution's kernel twice, or a word for each token. */
static int64_t staging_bytes(const struct pipeline_setup *setup, int64_t capacity)
{
    const struct quench_model *model = setup->model;
    int64_t widest = capacity + 1;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct module *module = &model->modules[i];
        raise_to(&widest, module->about.columns);
        raise_to(&widest, module->bias == NONE
                              ? 0
                              : tensor_elements(&model->checkpoint.tensors[module->bias]));
    }
    for (int i = 0; model->decoder && i < model->decoder->sublayer_count; i++) {
        const struct sublayer *sublayer = &model->decoder->sublayers[i];
        for (const struct op *op = sublayer->ops; op < sublayer->ops + sublayer->op_count; op++)
            raise_to(&widest, staged_floats(op));
    }
    return max64(setup->backend->uses_ram ? MIB : 4 * MIB, widest * (int64_t)sizeof(float));
}

static struct pipeline pipeline_start(const struct pipeline_setup *setup, struct team *team,
                                      struct quench_error *error)
{
    struct pipeline pipeline = {
        .setup = *setup,
        .team = team,
        .partition.all_tokens = setup->tokens,
        .capacity = batch_tokens(setup),
        .position = {team->rank, .layer = NONE, .expert = NONE, .phase = "starting"},
        .demand.worst_layer = NONE,
        .repeats = 1,
    };
    pipeline.setup.tokens = partition_most_tokens(setup->tokens, setup->longest, team->size);
    pipeline.worker = pipeline.host =
        (struct worker){.workload.tokens = pipeline.capacity, .error = error};
    pipeline.worker.lacks = setup->backend->lacks;
    return pipeline;
}

static void run(struct pipeline *pipeline, struct arenas arenas, struct pipeline_task task)
{
    struct worker *worker = &pipeline->worker;
    worker->staging_bytes = staging_bytes(&pipeline->setup, pipeline->capacity);
    worker->host_staging = arenas_host(&arenas, worker->staging_bytes);
    worker->staging = arenas_buffer(&arenas, QUENCH_USE_WORKSPACE, worker->staging_bytes);
    if (worker->lacks) {
        worker->host = &pipeline->host;
        worker->host->staging_bytes = worker->staging_bytes;
        worker->host->host_staging = worker->host_staging;
        worker->host->staging.address = (uintptr_t)arenas_host(&arenas, worker->staging_bytes);
    }
    collective_open(pipeline, &arenas);
    phase_begin(pipeline, &arenas, "starting", (struct phase_cost){0});
    task.run(pipeline, arenas, task.context);
}

struct demand pipeline_count(const struct pipeline_setup *setup, struct pipeline_task task,
                             struct quench_memory *layers)
{
    struct quench_error unused;
    struct team team = {.size = (int)max64(setup->workers, 1)};
    struct pipeline pipeline = pipeline_start(setup, &team, &unused);
    pipeline.layers = layers;
    if (layers)
        memset(layers, 0, (size_t)setup->model->info.layer_count * sizeof *layers);
    run(&pipeline, (struct arenas){.worker = &pipeline.worker}, task);
    pipeline.demand.workload = pipeline.worker.workload;
    pipeline.demand.host_workload = pipeline.host.workload;
    pipeline.demand.ran_on_host = pipeline.worker.ran_on_host;
    return pipeline.demand;
}

static void run_on_device(struct pipeline *pipeline, const struct demand *demand,
                          struct pipeline_task task)
{
    struct worker *worker = &pipeline->worker;
    struct device *device = worker->device;
    const struct pipeline_setup *setup = &pipeline->setup;
    int64_t workspace_bytes = setup->backend->workspace_bytes(&demand->workload, setup->threads);
    int64_t device_bytes = demand->device_bytes + workspace_bytes;
    struct buffer memory = {0};
    int64_t host_workspace_bytes = demand_host_workspace(demand, setup);
    char *host =
        aligned_alloc(ARENA_ALIGNMENT, (size_t)(demand->host_bytes + host_workspace_bytes));
    if (!host) {
        worker->status = FAIL_MEMORY(worker->error);
        return;
    }
    WORKER_DO(worker, device->allocate(device, device_bytes, &memory, worker->error));
    bool allocated = worker->status == QUENCH_OK;
    if (collective_wait(pipeline)) {
        worker->device_limit = demand->device_bytes;
        worker->host_limit = pipeline->host.device_limit = demand->host_bytes;
        if (pipeline->host.device)
            pipeline->host.device->set_workspace(
                pipeline->host.device, (struct buffer){(uintptr_t)(host + demand->host_bytes)},
                host_workspace_bytes);
        device->set_workspace(device, buffer_at(memory, demand->device_bytes), workspace_bytes);
        run(pipeline,
            (struct arenas){worker, .device.start = memory.address, .host.start = (uintptr_t)host},
            task);
        worker_finish(worker);
    }
    /* Until then, a peer may be copying from this memory. */
    worker->status = team_agree(pipeline->team, worker->status, worker->error);
    if (allocated)
        device->release(device, memory, device_bytes);
    free(host);
}

static void take_partition(struct pipeline *pipeline, const struct samples *samples)
{
    if (!samples || !samples->count)
        return;
    struct partition *partition = &pipeline->partition;
    if (!partition_open(partition, samples, pipeline->team)) {
        pipeline->worker.status = FAIL_MEMORY(pipeline->worker.error);
        return;
    }
    pipeline->samples = samples;
    if (pipeline->team->size > 1) {
        pipeline->samples = &partition->own;
        pipeline->setup.tokens = partition->own.starts[partition->own.count];
    }
}

static enum quench_status run_worker(const struct pipeline_args *args, struct pipeline_task task,
                                     struct team *team, struct quench_error *error)
{
    const struct pipeline_setup *setup = &args->setup;
    struct pipeline pipeline = pipeline_start(setup, team, error);
    struct worker *worker = &pipeline.worker;
    int card = setup->cards[setup->ranked ? 0 : team->rank];
    pipeline.monitor = args->monitor;
    take_partition(&pipeline, args->samples);
    WORKER_DO(worker, selftest_require(setup->backend, card, error));
    WORKER_DO(worker, setup->backend->open(card, setup->threads, &worker->device, error));
    bool opened = worker->status == QUENCH_OK;
    WORKER_DO(worker, profile_attach(worker->device, error));
    if (args->demand.ran_on_host) {
        WORKER_DO(worker, cpu_backend.open(0, setup->threads, &pipeline.host.device, error));
        WORKER_DO(worker, profile_attach(pipeline.host.device, error));
    }
    if (args->demand.scratch_bytes) {
        WORKER_DO(worker, file_open(&pipeline.scratch, args->scratch_folder, FILE_SCRATCH, error));
        /* Snapshots copy the rows of dropped sink samples too, which were never written. */
        WORKER_DO(worker, file_resize(&pipeline.scratch, args->demand.scratch_bytes, error));
    }
    if (worker->status == QUENCH_OK)
        run_on_device(&pipeline, &args->demand, task);
    enum quench_status status = team_agree(team, worker->status, error);
    file_close(&pipeline.scratch);
    partition_close(&pipeline.partition);
    if (opened)
        worker->device->close(worker->device);
    if (pipeline.host.device)
        pipeline.host.device->close(pipeline.host.device);
    return status;
}

struct thread_args {
    const struct pipeline_args *args;
    struct pipeline_task task;
    enum quench_status status; /* rank 0's, which learns of any failure */
    struct quench_error *error;
};

static void run_thread(void *context, struct team *team)
{
    struct thread_args *thread_args = context;
    struct quench_error own;
    enum quench_status status = run_worker(thread_args->args, thread_args->task, team,
                                           team->rank ? &own : thread_args->error);
    if (team->rank == 0)
        thread_args->status = status;
}

enum quench_status pipeline_run(const struct pipeline_args *args, struct pipeline_task task,
                                struct quench_error *error)
{
    if (args->setup.ranked)
        return run_worker(args, task, args->ranks, error);
    struct thread_args thread_args = {args, task, .error = error};
    TRY(team_of_threads(setup_workers_here(&args->setup), run_thread, &thread_args, error));
    return thread_args.status;
}

bool pipeline_next_batch(struct pipeline *pipeline, struct batch *batch)
{
    if (!worker_ready(&pipeline->worker))
        return false;
    const struct samples *samples = pipeline->samples;
    const int64_t *starts = batch->starts ? batch->starts + batch->samples : samples->starts;
    int64_t left = samples->count - (starts - samples->starts), count = 0;
    int64_t end = starts[0] + pipeline->capacity;
    if (pipeline->setup.sink_samples) {
        int64_t text_end = pipeline_text_tokens(pipeline) - pipeline->partition.first_token;
        end = min64(end,
                    text_end + (starts[0] < text_end ? 0 : pipeline_live_sink_samples(pipeline)));
    }
    while (count < left && starts[count + 1] <= end)
        count++;
    *batch = (struct batch){starts[0], starts[count] - starts[0], starts, count,
                            .ids = samples->ids + starts[0]};
    return count > 0 && phase_step(pipeline, starts[0], pipeline->setup.tokens);
}
