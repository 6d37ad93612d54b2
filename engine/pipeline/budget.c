#include "engine/pipeline/budget.h"

#include <inttypes.h>
#include <stddef.h>

/* Each takes no more memory than the one before, and is no faster. */
static const struct strategy cpu_strategies[] = {
    {0},
    {.spill_inner = true},
    {.spill_inner = true, .spill_pooled = true},
    {.spill_inner = true, .spill_pooled = true, .spill_states = true},
    {.spill_inner = true, .spill_pooled = true, .spill_states = true, .stream_weights = true},
};

/* A card computes inner activations again in less time than they would take to leave it. */
#define SPILLED .recompute_inner = true, .spill_pooled = true, .spill_states = true
static const struct strategy card_strategies[] = {
    {.hold_weights = true},
    {.hold_weights = true, .recompute_inner = true, .keep_narrow = true},
    {.hold_weights = true, .recompute_inner = true},
    {.hold_weights = true, SPILLED},
    {SPILLED},
    {SPILLED, .stream_weights = true},
};

/* Each extra worker in the process has a stack, and calls the container at the same time. */
static const int64_t EXTRA_WORKER_BYTES = 3 * MIB;

/* A card that spills gives one of so many parts of its budget to batches. */
enum { BATCH_PARTS = 16 };

/* The RAM that goes with the pipeline's arenas. */
static int64_t overhead_bytes(const struct budget *budget, const struct memory_plan *fit)
{
    const struct demand *demand = &fit->demand;
    int workers = setup_workers_here(&fit->setup), threads = fit->setup.threads;
    int64_t each = fit->setup.backend->overhead_bytes(&demand->workload, threads);
    if (demand->ran_on_host)
        each += cpu_backend.overhead_bytes(&demand->host_workload, threads) +
                demand_host_workspace(demand, &fit->setup);
    return budget->held_bytes + budget->working_bytes + (workers - 1) * EXTRA_WORKER_BYTES +
           workers * each;
}

static struct memory_plan measure_memory(const struct budget *budget, struct pipeline_setup setup,
                                         struct demand demand)
{
    const struct backend *backend = setup.backend;
    int workers = setup_workers_here(&setup);
    struct memory_plan fit = {.setup = setup, .demand = demand};
    fit.workspace_bytes = backend->workspace_bytes(&demand.workload, setup.threads);
    fit.ram_bytes = overhead_bytes(budget, &fit) + workers * demand.host_bytes;
    if (backend->uses_ram)
        fit.ram_bytes += workers * (demand.device_bytes + fit.workspace_bytes);
    else
        fit.vram_bytes = demand.device_bytes + fit.workspace_bytes + backend->card_overhead_bytes;
    raise_to(&fit.ram_bytes, budget->held_bytes + budget->preparing_bytes);
    fit.fits =
        fit.ram_bytes <= budget->ram && (backend->uses_ram || fit.vram_bytes <= budget->vram);
    return fit;
}

/* Raises the share, a member of setup->strategy, as far as the budget allows. */
static struct memory_plan raise_share(const struct budget *budget, struct pipeline_setup *setup,
                                      int *share, int most, struct pipeline_task task,
                                      struct quench_memory *layers)
{
    struct memory_plan fit = {0};
    int fitting = 0, too_large = most + 1;
    for (*share = most; too_large - fitting > 1; *share = (fitting + too_large) / 2) {
        fit = measure_memory(budget, *setup, pipeline_count(setup, task, layers));
        *(fit.fits ? &fitting : &too_large) = *share;
    }
    return fit.fits ? fit : measure_memory(budget, *setup, pipeline_count(setup, task, layers));
}

/* The most matrices at once that leave the card's memory within `vram`. The CPU gains nothing by
 * that. */
static struct memory_plan widen_batches(const struct budget *budget, struct memory_plan fit,
                                        int64_t vram, struct pipeline_task task,
                                        struct quench_memory *layers)
{
    if (!fit.fits || fit.setup.backend->uses_ram || !fit.demand.hessian_bytes)
        return fit;
    struct pipeline_setup setup = fit.setup;
    setup.strategy.batch = 2 * MOST_BATCHED;
    do {
        setup.strategy.batch /= 2;
        fit = measure_memory(budget, setup, pipeline_count(&setup, task, layers));
    } while (!(fit.fits && fit.vram_bytes <= vram) && setup.strategy.batch > 1);
    return fit;
}

/*
 * As many rows as fit stay on a card, and then in RAM, so that no token more makes time jump. The
 * states come first, since each of a token's experts reads and writes them. Before that, small
 * experts get their batches, without which they would still pay for full ones.
 */
static struct memory_plan use_the_rest(const struct budget *budget, struct memory_plan fit,
                                       struct pipeline_task task, struct quench_memory *layers)
{
    if (!fit.fits || fit.setup.backend->uses_ram || !fit.demand.scratch_bytes)
        return widen_batches(budget, fit, budget->vram, task, layers);
    fit = widen_batches(budget, fit, fit.vram_bytes + budget->vram / BATCH_PARTS, task, layers);
    struct pipeline_setup setup = fit.setup;
    raise_share(budget, &setup, &setup.strategy.on_device, SHARES, task, layers);
    raise_share(budget, &setup, &setup.strategy.inputs_on_device, EXPERT_INPUTS * SHARES, task,
                layers);
    return raise_share(budget, &setup, &setup.strategy.in_ram, SHARES, task, layers);
}

struct memory_plan budget_fit(const struct budget *budget, struct pipeline_setup setup,
                              struct pipeline_task task, struct quench_memory *layers)
{
    bool in_ram = setup.backend->uses_ram;
    const struct strategy *strategies = in_ram ? cpu_strategies : card_strategies;
    int count = in_ram ? COUNT_OF(cpu_strategies) : COUNT_OF(card_strategies);
    int last = setup.tokens ? count - 1 : 0, wanted_threads = setup.threads;
    setup.strategy = strategies[last];
    struct demand smallest = pipeline_count(&setup, task, layers);
    struct memory_plan fit = measure_memory(budget, setup, smallest);
    while (!fit.fits && !budget->threads_fixed && setup.threads > 1) {
        setup.threads /= 2;
        fit = measure_memory(budget, setup, smallest);
    }
    if (!fit.fits) {
        setup.threads = wanted_threads;
        fit = measure_memory(budget, setup, smallest);
    } else if (last > 0 || setup.threads < wanted_threads) {
        int index = 0;
        do {
            setup.strategy = strategies[index];
            if (setup.workers <= 1 && setup.strategy.spill_pooled && !setup.strategy.spill_states)
                continue; /* a lone worker pools nothing */
            fit = measure_memory(budget, setup, pipeline_count(&setup, task, layers));
        } while (!fit.fits && ++index <= last);
    }
    fit = use_the_rest(budget, fit, task, layers);
    setup.threads = budget->threads_fixed ? wanted_threads : 1;
    struct memory_plan least = measure_memory(budget, setup, smallest);
    fit.min_ram_bytes = least.ram_bytes;
    fit.min_vram_bytes = least.vram_bytes;
    return fit;
}

enum quench_status budget_check(const struct budget *budget, const struct memory_plan *fit,
                                struct quench_error *error)
{
    if (fit->fits)
        return QUENCH_OK;
    bool ram = fit->min_ram_bytes > budget->ram;
    int64_t least = ram ? fit->min_ram_bytes : fit->min_vram_bytes;
    return FAIL(error, QUENCH_NO_FIT,
                "this does not fit in %s of %s: the least budget that would do is %s %" PRId64
                "M%s",
                quench_format_size(ram ? budget->ram : budget->vram).text, ram ? "RAM" : "VRAM",
                ram ? "--max-ram" : "--max-vram", divide_up(least, MIB),
                fit->demand.hessian_bytes
                    ? ". A shorter --seq-len, ignoring the widest modules or --method rtn need less"
                    : "");
}

void budget_complete(const struct budget *budget, const struct memory_plan *fit,
                     struct quench_memory *memory)
{
    bool in_ram = fit->setup.backend->uses_ram;
    int64_t workspace = fit->workspace_bytes + (in_ram ? fit->demand.host_bytes : 0);
    int64_t overhead =
        in_ram ? overhead_bytes(budget, fit) : fit->setup.backend->card_overhead_bytes;
    int workers = in_ram ? setup_workers_here(&fit->setup) : 1;
    memory->by_use[QUENCH_USE_WORKSPACE] += workspace;
    for (int use = 0; use < QUENCH_USE_COUNT; use++)
        memory->by_use[use] *= workers;
    memory->by_use[QUENCH_USE_OVERHEAD] += overhead;
    memory->total = workers * (memory->total + workspace) + overhead;
    memory->phase = memory->phase ? memory->phase : "copying";
}

static const char *spilling_in_words(const struct strategy *strategy)
{
#define BOTH(words)                                                                                \
    {                                                                                              \
        "activations " words, "activations " words ", weights streamed in tiles"                   \
    }
    static const char *const words[2][3][2] = {
        {BOTH("on disk"), BOTH("in RAM and on disk"), BOTH("in RAM")},
        {BOTH("on the card and on disk"), BOTH("on the card, in RAM and on disk"),
         BOTH("on the card and in RAM")}};
    return words[strategy->on_device > 0][(strategy->in_ram > 0) + (strategy->in_ram == SHARES)]
                [strategy->stream_weights];
}

const char *strategy_in_words(const struct pipeline_setup *setup)
{
    const struct strategy *strategy = &setup->strategy;
    if (!setup->tokens)
        return "weights streamed in tiles";
    if (strategy->spill_states)
        return spilling_in_words(strategy);
    if (strategy->spill_pooled)
        return "hidden states in memory, inner activations and the experts' tokens on disk";
    if (strategy->recompute_inner)
        return "hidden states in memory, inner activations computed twice";
    return strategy->spill_inner ? "hidden states in memory, inner activations on disk"
                                 : "activations in memory";
}
