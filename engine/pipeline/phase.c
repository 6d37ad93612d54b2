#include "engine/pipeline/phase.h"

#include <string.h>

/* Rough rates of the work that a backend does not measure. */
static const double FLOPS_PER_VALUE = 40;
static const double WEIGHTS_PER_SECOND = 6e8;
static const double BUS_BYTES_PER_SECOND = 8e9; /* as fast as one thread copies them */
static const double DISK_BYTES_PER_SECOND = 1e9;

struct phase_cost phase_forward_cost(struct pipeline *pipeline, int64_t tokens)
{
    struct token_cost each = pipeline->worker.cost;
    pipeline->worker.cost = (struct token_cost){0};
    double batches = (double)divide_up(tokens, pipeline->capacity);
    return (struct phase_cost){
        .product_flops = each.flops_per_token * (double)tokens,
        .host_flops = each.host_flops_per_token * (double)tokens,
        .values = each.values_per_token * (double)tokens,
        .weights = each.weights_once + each.weights_per_batch * batches,
        .bus_bytes = each.bus_bytes_per_token * (double)tokens,
        .disk_bytes = each.disk_bytes_per_token * (double)tokens,
    };
}

static double seconds_of(const struct pipeline_setup *setup, struct phase_cost cost)
{
    struct device_speed speed =
        setup->speed.product_flops > 0 ? setup->speed : setup->backend->speed();
    *(speed.carries_in_bf16 ? &cost.product_flops : &cost.solver_flops) += cost.carry_flops;
    double computing = cost.product_flops / speed.product_flops +
                       (cost.solver_flops + FLOPS_PER_VALUE * cost.values) / speed.solver_flops;
    if (cost.host_flops > 0)
        computing += cost.host_flops / cpu_backend.speed().product_flops;
    return computing / setup->threads + cost.weights / WEIGHTS_PER_SECOND +
           cost.bus_bytes / BUS_BYTES_PER_SECOND + cost.disk_bytes / DISK_BYTES_PER_SECOND;
}

static bool keep_if_larger(struct quench_memory *memory, const struct arena *arena,
                           const char *phase)
{
    if (arena->used <= memory->total)
        return false;
    memory->phase = phase;
    memory->total = arena->used;
    memcpy(memory->by_use, arena->used_by, sizeof memory->by_use);
    return true;
}

static void count_phase(struct pipeline *pipeline, const struct arenas *arenas, const char *name)
{
    struct demand *demand = &pipeline->demand;
    int layer = pipeline->position.layer;
    raise_to(&demand->device_bytes, arenas->device.used);
    raise_to(&demand->host_bytes, arenas->host.used);
    raise_to(&demand->scratch_bytes, arenas->scratch_bytes);
    raise_to(&demand->hessian_bytes, arenas->device.used_by[QUENCH_USE_HESSIANS]);
    demand->seconds += pipeline->repeats * pipeline->phase_seconds;
    if (keep_if_larger(&demand->worst, &arenas->device, name))
        demand->worst_layer = layer;
    if (pipeline->layers && layer != NONE)
        keep_if_larger(&pipeline->layers[layer], &arenas->device, name);
}

void phase_begin(struct pipeline *pipeline, const struct arenas *arenas, const char *name,
                 struct phase_cost cost)
{
    pipeline->phase_start += pipeline->phase_seconds;
    pipeline->phase_seconds = seconds_of(&pipeline->setup, cost);
    pipeline->position.phase = name;
    if (pipeline_counting(pipeline))
        count_phase(pipeline, arenas, name);
}

bool phase_step(struct pipeline *pipeline, int64_t done, int64_t total)
{
    struct worker *worker = &pipeline->worker;
    if (!worker_ready(worker))
        return false;
    const struct monitor *monitor = &pipeline->monitor;
    pipeline->position.seconds_done =
        pipeline->phase_start + pipeline->phase_seconds * (double)done / (double)total;
    worker_poll(worker);
    if (monitor->step)
        WORKER_DO(worker, monitor->step(monitor->context, &pipeline->position, worker->error));
    if (worker_ready(worker) && team_is_alarmed(pipeline->team))
        worker->status = team_agree(pipeline->team, QUENCH_OK, worker->error);
    return worker->status == QUENCH_OK;
}
