#include "engine/convert/conversion.h"

#include "engine/convert/half_quadratic.h"
#include "engine/convert/imatrix.h"
#include "engine/convert/similarity.h"
#include "engine/convert/sinks.h"
#include "engine/convert/solve.h"
#include "engine/pipeline/balancer.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/passes.h"

struct waypoint conversion_waypoint(const struct quench_model *model, int module)
{
    const struct quench_module *about = &model->modules[module].about;
    if (about->layer == NONE)
        return (struct waypoint){.half = 2 * model->info.layer_count};
    struct waypoint waypoint = {2 * about->layer + (about->block != QUENCH_BLOCK_ATTENTION), 0};
    if (about->block == QUENCH_BLOCK_EXPERTS)
        waypoint.expert = about->expert;
    else if (about->block == QUENCH_BLOCK_SHARED_EXPERT)
        waypoint.expert = model->decoder->routing.expert_count;
    return waypoint;
}

bool conversion_stage_pending(const struct conversion *conversion, const struct stage *stage)
{
    for (int i = 0; i < stage->module_count; i++)
        if (conversion_pending(conversion, stage->modules[i]))
            return true;
    return false;
}

void conversion_read_ahead(const struct conversion *conversion, const struct stage *stage)
{
    for (int i = 0; conversion->output && i < stage->module_count; i++)
        model_read_ahead(conversion->blueprint->model, stage->modules[i]);
}

void conversion_reach(const struct conversion *conversion, struct worker *worker, int module)
{
    const struct journal *journal = &conversion->journal;
    if (journal->reach)
        WORKER_DO(worker, journal->reach(journal->context, module, true, worker->error));
}

void conversion_offer(const struct conversion *conversion, const struct snapshot *snapshot)
{
    struct pipeline *pipeline = snapshot->pipeline;
    const struct journal *journal = &conversion->journal;
    bool leads = pipeline->team->rank == 0;
    raise_to(&pipeline->demand.snapshot_bytes, snapshot->bytes);
    double wanted =
        worker_ready(&pipeline->worker) && leads && journal->wants(journal->context, snapshot);
    collective_sum_numbers(pipeline, &wanted, 1);
    if (wanted == 0 || !worker_ready(&pipeline->worker))
        return;
    if (leads)
        journal->keep(journal->context, snapshot);
    else
        snapshot_write(snapshot, NULL, 0);
    collective_wait(pipeline);
}

void conversion_restore(const struct conversion *conversion, const struct snapshot *snapshot)
{
    if (worker_ready(&snapshot->pipeline->worker))
        conversion->journal.restore(conversion->journal.context, snapshot);
}

/* The states go on with the very weights that were stored, decoded from the output. */
static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct conversion *conversion = source->context;
    const struct output *output = conversion->output;
    if (conversion_weighs(conversion) || !blueprint_scheme(conversion->blueprint, module))
        return weights_read_rows(source->inner, module, first_row, rows, values, type, error);
    if (conversion->journal.reach)
        TRY(conversion->journal.reach(conversion->journal.context, module, false, error));
    *type = ELEMENT_F32;
    return output->container->read_rows(output, module, first_row, rows, values, error);
}

static void quantize_head(struct model_state *model_state, struct arenas arenas)
{
    struct branch head = branch_of_head(model_state->forward.model);
    struct crossing mirror = {.model_state = model_state->reference, .branch = &head};
    model_state->pipeline->position.layer = NONE;
    passes_quantize_stage(
        &(struct crossing){model_state, &head, .mirror = mirror.model_state ? &mirror : NULL},
        arenas, &head.stages[0]);
}

static void cross_half(struct model_state *model_state, struct arenas arenas, int half)
{
    const struct journal *journal = &model_state->conversion->journal;
    struct worker *worker = arenas.worker;
    model_state_advance(model_state, arenas, half);
    if (model_state->reference)
        sinks_watch(model_state->pipeline, &model_state->reference->states);
    if (half % 2 == 0) {
        similarity_after_attention(model_state->similarity);
        return;
    }
    struct quench_similarity found =
        similarity_after_layer(model_state->similarity, arenas, half / 2);
    if (worker_ready(worker) && model_state->pipeline->team->rank == 0 &&
        conversion_comparison_pending(model_state->conversion, found.layer))
        worker->status = journal->compare(journal->context, &found, worker->error);
}

static void calibrate(struct pipeline *pipeline, struct arenas arenas,
                      struct conversion *conversion, int last_half)
{
    const struct quench_model *model = pipeline->setup.model;
    struct model_state model_state = model_state_open(
        pipeline, &arenas,
        (struct weight_source){model, &model->weights, conversion, .read_rows = read_rows});
    model_state.conversion = conversion;
    struct snapshot snapshot = {.pipeline = pipeline};
    snapshot_add_activations(&snapshot, &model_state.states);
    struct model_state reference;
    if (conversion->method->streams == 2) {
        reference = model_state_open(pipeline, &arenas, model->weights);
        model_state.reference = &reference;
        snapshot_add_activations(&snapshot, &reference.states);
    }
    struct similarity similarity = similarity_open(
        pipeline, &arenas, model_state.reference ? &reference.states : &model_state.states);
    model_state.similarity = &similarity;
    similarity_add_to_snapshot(&similarity, &snapshot);
    sinks_add_to_snapshot(&snapshot);
    struct waypoint start = conversion->start;
    for (struct model_state *each = &model_state; each && start.half == 0; each = each->reference)
        model_state_embed(each, arenas);
    if (start.half == 0)
        similarity_start(&similarity);
    else if (start.expert == 0)
        conversion_restore(conversion, &snapshot);

    int halves = 2 * model->decoder->layer_count;
    for (int half = start.half; half <= last_half && pipeline->worker.status == QUENCH_OK; half++) {
        snapshot.waypoint.half = half;
        if (half > start.half)
            conversion_offer(conversion, &snapshot);
        if (half < halves)
            cross_half(&model_state, arenas, half);
        else
            quantize_head(&model_state, arenas);
    }
}

/* Each of these modules goes wholly to one worker. */
static void convert_without_samples(struct pipeline *pipeline, struct arenas arenas,
                                    struct conversion *conversion)
{
    const struct quench_model *model = pipeline->setup.model;
    struct balancer balancer = {.workers = pipeline->team->size};
    pipeline->independent = true;
    pipeline->repeats = 1.0 / balancer.workers;
    for (int i = 0; i < model->info.module_count && pipeline->worker.status == QUENCH_OK; i++) {
        const struct quench_module *about = &model->modules[i].about;
        if (!conversion_pending(conversion, i) || conversion_calibrates(conversion, i))
            continue;
        if (!pipeline_counting(pipeline) &&
            balancer_give(&balancer, (double)(about->rows * about->columns)) !=
                pipeline->team->rank)
            continue;
        pipeline->position.layer = about->layer < model->info.layer_count ? about->layer : NONE;
        if (conversion->imatrix)
            weighing_from_file(pipeline, arenas, conversion, i);
        else if (half_quadratic_takes(conversion, i))
            half_quadratic_solve(pipeline, arenas, conversion, i);
        else
            solve_without_data(pipeline, arenas, conversion, i);
    }
    pipeline->repeats = 1;
    pipeline->independent = false;
    collective_wait(pipeline);
}

static void walk(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    struct conversion *conversion = context;
    const struct quench_model *model = pipeline->setup.model;
    convert_without_samples(pipeline, arenas, conversion);
    int last_calibrated = model->info.module_count - 1;
    while (last_calibrated != NONE && !(conversion_pending(conversion, last_calibrated) &&
                                        conversion_calibrates(conversion, last_calibrated)))
        last_calibrated--;
    int last_half =
        last_calibrated == NONE ? NONE : conversion_waypoint(model, last_calibrated).half;
    for (int layer = 0; layer < model->info.layer_count; layer++)
        if (conversion_comparison_pending(conversion, layer) && last_half < 2 * layer + 1)
            last_half = 2 * layer + 1;
    if (last_half != NONE)
        calibrate(pipeline, arenas, conversion, last_half);
}

struct task conversion_task(struct conversion *conversion)
{
    return (struct task){walk, conversion};
}
