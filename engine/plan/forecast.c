/* The figures of a plan that depend on the budget and on the number of tokens. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/forward/ops.h"
#include "engine/plan/choice.h"
#include "engine/plan/plan.h"
#include "engine/text/sink_samples.h"

static const double COPIED_BYTES_PER_SECOND = 5e8;

double plan_copying_seconds(const struct quench_plan *plan)
{
    return (double)plan->copied_bytes / COPIED_BYTES_PER_SECOND;
}

static void describe_peak(struct quench_plan *plan)
{
    const struct budget *budget = &plan->allotment.budget;
    const struct memory_plan *fit = &plan->fit;
    struct quench_plan_summary *summary = &plan->summary;
    for (int layer = 0; layer < plan->model->info.layer_count; layer++)
        budget_complete(budget, fit, &plan->layers[layer]);
    summary->worst_layer = fit->demand.worst_layer;
    summary->worst = fit->demand.worst;
    budget_complete(budget, fit, &summary->worst);
    if (fit->setup.backend->uses_ram && summary->worst.total < fit->ram_bytes) {
        summary->worst_layer = NONE;
        summary->worst = (struct quench_memory){.phase = "preparing", .total = fit->ram_bytes};
        summary->worst.by_use[QUENCH_USE_OVERHEAD] = fit->ram_bytes;
    }
}

/* Each rank but 0 keeps its last few modules in scratch files. */
static int64_t local_output_bytes(const struct quench_plan *plan)
{
    int64_t largest = 0, in_layers = 0, outside = 0;
    for (int i = 0; i < plan->model->info.module_count; i++) {
        struct quench_module_plan module = quench_plan_module(plan, i);
        int64_t bytes = module.scheme ? module.bytes : 0;
        bool in_layer = plan->model->modules[i].about.layer != NONE;
        *(in_layer ? &in_layers : &outside) += bytes;
        largest = max64(largest, in_layer ? bytes : 0);
    }
    return min64(LOCAL_OUTPUT_SLOTS * largest, in_layers) + outside;
}

/* That holds, or would hold, the path. */
static dev_t disk_of(const char *path)
{
    struct stat facts = {0};
    char *parent = stat(path, &facts) != 0 && strcmp(path, ".") != 0 ? path_parent(path) : NULL;
    dev_t disk = parent ? disk_of(parent) : facts.st_dev;
    free(parent);
    return disk;
}

static void describe_disk(struct quench_plan *plan)
{
    struct quench_plan_summary *summary = &plan->summary;
    const char *output = plan->output ? plan->output : ".", *scratch = plan->resources.scratch;
    summary->scratch_bytes = plan->fit.demand.scratch_bytes * summary->worker_count;
    if (summary->rank_count > 1)
        summary->scratch_bytes += (summary->rank_count - 1) * local_output_bytes(plan);
    /* A snapshot is written beside the one that it replaces. */
    summary->disk_bytes = plan->totals.tensor_bytes + plan->totals.other_bytes +
                          summary->scratch_bytes + 2 * plan->fit.demand.snapshot_bytes;
    bool apart = scratch && disk_of(scratch) != disk_of(output);
    summary->output_disk_bytes = summary->disk_bytes - (apart ? summary->scratch_bytes : 0);
    summary->disk_free_bytes = path_free_bytes(output);
    summary->disk_fits = plan_check_disk(plan, 0, &plan->disk_fault) == QUENCH_OK;
    plan->disk_note = (struct quench_note){QUENCH_WARNING, plan->disk_fault.message};
}

static void describe_devices(struct quench_plan *plan)
{
    const struct allotment *allotment = &plan->allotment;
    const struct devices *devices = &allotment->devices;
    struct quench_plan_summary *summary = &plan->summary;
    summary->device = devices->name;
    summary->card_count = devices->list.backend->uses_ram ? 0 : devices->list.count;
    summary->ram_budget = allotment->budget.ram;
    summary->vram_budget = allotment->budget.vram;
    summary->speed_of = summary->card_count ? devices->speed_of : NULL;
    summary->speed_measured = !summary->card_count || devices->speed_measured;
    struct cpu_description cpu;
    if (!summary->card_count && cpu_describe(&cpu, &(struct quench_error){0}) == QUENCH_OK &&
        cpu.problem)
        notes_add(&plan->device_notes, QUENCH_WARNING, "%s. The slower %s kernels take its place",
                  cpu.problem, cpu.variant);
    for (uint64_t lacking = plan->fit.demand.ran_on_host; lacking;)
        notes_add(&plan->device_notes, QUENCH_NOTE,
                  "%s has no kernel for %s, so that runs on the CPU", plan->fit.setup.backend->name,
                  op_name_needing(&lacking));
}

static struct allotted_work work_of(const struct quench_plan *plan, struct conversion *conversion,
                                    int64_t tokens, int64_t longest, int64_t sink_samples)
{
    *conversion = plan->conversion;
    return (struct allotted_work){
        conversion_task(conversion),
        {.model = plan->model, .tokens = tokens, .longest = longest, .sink_samples = sink_samples},
        .knows_teams = true};
}

int64_t plan_least_vram(const struct quench_plan *plan)
{
    const struct pipeline_setup *setup = &plan->fit.setup;
    struct conversion conversion;
    struct allotted_work work =
        work_of(plan, &conversion, setup->tokens, setup->longest, setup->sink_samples);
    struct allotment allotment = plan->allotment;
    allotment.devices.list = (struct device_list){&cuda_backend, .count = 1};
    return allotment_fit(&allotment, &work, NULL).min_vram_bytes;
}

static void forecast(struct quench_plan *plan, int64_t tokens, int64_t longest,
                     int64_t sink_samples)
{
    struct conversion conversion;
    struct allotted_work work =
        work_of(plan, &conversion, tokens + sink_samples, longest, sink_samples);
    notes_free(&plan->device_notes);
    struct choice choice =
        choose_devices(&plan->allotment, &work, plan->layers, &plan->device_notes);
    plan->fit = choice.fit;
    plan->cards_left_by_size = choice.by_size;
    describe_devices(plan);

    const struct memory_plan *fit = &plan->fit;
    struct quench_plan_summary *summary = &plan->summary;
    summary->fits = fit->fits;
    summary->threads = fit->setup.threads * setup_workers_here(&fit->setup);
    summary->worker_count = fit->setup.workers;
    summary->rank_count = fit->setup.ranked ? fit->setup.workers : 1;
    summary->calibration_tokens = tokens;
    summary->min_ram_bytes = fit->min_ram_bytes;
    summary->ram_peak_bytes = fit->ram_bytes;
    summary->team_ram_bytes = fit->ram_bytes * summary->rank_count;
    summary->vram_peak_bytes = fit->vram_bytes;
    summary->hessian_peak_bytes = fit->demand.hessian_bytes;
    summary->seconds = fit->demand.seconds + plan_copying_seconds(plan);
    summary->strategy = strategy_in_words(&fit->setup);
    describe_peak(plan);
    describe_disk(plan);
}

static int64_t most_sink_samples(const struct quench_plan *plan, int64_t tokens)
{
    return method_adds_sink_samples(plan->resolution.method) ? sink_samples_for(tokens) : 0;
}

/* A run places its data for the tokens that it finds, and fewer may stay nearer. */
static double seconds_for(const struct quench_plan *plan, struct quench_token_count count)
{
    struct pipeline_setup setup = plan->fit.setup;
    struct conversion conversion = plan->conversion;
    struct pipeline_task task = conversion_task(&conversion);
    bool is_tight = setup.strategy.spill_inner || setup.strategy.recompute_inner;
    setup.sink_samples = most_sink_samples(plan, count.tokens);
    setup.tokens = count.tokens + setup.sink_samples;
    setup.longest = count.longest;
    return is_tight && plan->fit.fits && count.tokens < plan->summary.tokens_asked
               ? budget_fit(&plan->allotment.budget, setup, task, NULL).demand.seconds
               : pipeline_count(&setup, task, NULL).seconds;
}

/* An estimate changes only the time, since memory and disk must hold whatever the text gives. */
void plan_forecast(struct quench_plan *plan, struct quench_token_count count)
{
    struct quench_plan_summary *summary = &plan->summary;
    if (!plan->conversion.calibrated)
        count = (struct quench_token_count){.basis = QUENCH_COUNTED};
    plan->count = count;
    bool counted = count.basis == QUENCH_COUNTED;
    int64_t tokens = counted ? count.tokens : summary->tokens_asked;
    summary->token_basis = count.basis;
    forecast(plan, tokens, counted ? count.longest : plan->resolution.calibration.length,
             most_sink_samples(plan, tokens));
    if (count.basis != QUENCH_ESTIMATED)
        return;
    summary->calibration_tokens = count.tokens;
    summary->seconds = seconds_for(plan, count) + plan_copying_seconds(plan);
}

void plan_forecast_for(struct quench_plan *plan, const struct samples *samples)
{
    plan->summary.token_basis = QUENCH_COUNTED;
    forecast(plan, samples->starts[samples->count] - samples->sink_samples, samples->longest,
             samples->sink_samples);
}

struct quench_card_plan quench_plan_card(const struct quench_plan *plan, int index)
{
    const struct devices *devices = &plan->allotment.devices;
    struct quench_card_plan card = {.vram_peak_bytes = plan->fit.vram_bytes,
                                    .vram_budget = devices->budgets[index]};
    snprintf(card.device, sizeof card.device, "%s:%d", devices->list.backend->name,
             devices->list.cards[index]);
    return card;
}

static enum quench_status check_free_space(const struct quench_plan *plan, const char *path,
                                           int64_t needed, const char *way_out,
                                           struct quench_error *error)
{
    int64_t free_bytes = path_free_bytes(path);
    if (free_bytes < 0 || needed <= free_bytes)
        return QUENCH_OK;
    return FAIL(error, QUENCH_NO_FIT,
                "the disk of %s has %s free, and the run needs %s%s there: %s",
                strcmp(path, ".") == 0 ? "this folder" : path, quench_format_size(free_bytes).text,
                plan->summary.token_basis == QUENCH_COUNTED ? "" : "up to ",
                quench_format_size(needed).text, way_out);
}

enum quench_status plan_check_disk(const struct quench_plan *plan, int64_t written,
                                   struct quench_error *error)
{
    const struct quench_plan_summary *summary = &plan->summary;
    if (summary->output_disk_bytes < summary->disk_bytes)
        TRY(check_free_space(plan, plan->resources.scratch, summary->scratch_bytes,
                             "make room, choose another --scratch, or use fewer --samples", error));
    return check_free_space(plan, plan->output ? plan->output : ".",
                            summary->output_disk_bytes - written,
                            "make room, or put the output or --scratch on another disk", error);
}
