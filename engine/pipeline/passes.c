#include "engine/pipeline/passes.h"

#include <stddef.h>

#include "engine/convert/imatrix.h"
#include "engine/convert/reference.h"
#include "engine/convert/solve.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/trace_nan.h"

static void begin_pass(const struct crossing *crossing, const struct arenas *arenas,
                       const char *name)
{
    struct model_state *model_state = crossing->model_state;
    if (crossing->mirror)
        token_cost_move(&model_state->forward.token_cost,
                        &crossing->mirror->model_state->forward.token_cost);
    phase_begin(model_state->pipeline, arenas, name,
                phase_forward_cost(&model_state->forward, crossing_tokens(crossing)));
}

/* Sums a stage's statistics, and keeps its input in `kept` if there is such a stream. */
static void collect(const struct crossing *crossing, struct arenas arenas,
                    const struct stage *stage, struct hessian *hessian,
                    const struct cross_term *cross_term, const struct activations *kept)
{
    struct forward *forward = &crossing->model_state->forward;
    struct batch batch = batch_open(crossing, &arenas);
    struct supply supply = supply_open(crossing, &arenas, stage);
    struct aim aim =
        crossing->mirror ? aim_open(crossing, &arenas, stage, cross_term) : (struct aim){0};
    struct matrix passing = {0};
    if (kept)
        activations_count_transfers(kept, forward, 1);
    else if (stage->input != INPUT_NORMED)
        passing = forward_buffer(forward, &arenas, ELEMENT_BF16, stage->width);
    forward->token_cost.flops_per_token += (double)(stage->width * stage->width);
    begin_pass(crossing, &arenas, "statistics");
    while (batch_next(&batch)) {
        struct matrix out = kept ? activations_window(kept, batch.first, batch.count)
                                 : matrix_rows(passing, 0, batch.count);
        struct matrix in = supply_read(&supply, &batch, out);
        if (crossing->mirror)
            aim_add(&aim, &batch, in);
        int64_t bad_row = hessian_add(hessian, in);
        if (bad_row >= 0)
            trace_nan(crossing->model_state->pipeline, stage->modules[0],
                      batch_token(&batch, bad_row));
        if (kept)
            activations_store(kept, batch.first, batch.count);
    }
}

static struct stage_stats gather_evidence(const struct crossing *crossing, struct arenas *arenas,
                                          const struct stage *stage, struct hessian *hessian,
                                          const struct activations *kept)
{
    const struct selection *selection = crossing->selection;
    struct model_state *model_state = crossing->model_state;
    *hessian = hessian_open(arenas, stage->width, model_state->forward.capacity);
    conversion_read_ahead(model_state->conversion, stage);
    struct stage_stats stage_stats = {.hessian = hessian};
    if (crossing->mirror)
        stage_stats.cross_term =
            cross_term_open(arenas, kept ? model_state->states.held.columns : 0, stage->width);
    collect(crossing, *arenas, stage, hessian, &stage_stats.cross_term, kept);
    collective_sum_hessian(model_state->pipeline, hessian);
    collective_sum_matrix(model_state->pipeline, stage_stats.cross_term.sums);
    stage_stats.effective_tokens = (double)hessian->tokens;
    stage_stats.openers =
        selection ? selection->openers : pipeline_live_openers(model_state->pipeline);
    if (selection) {
        stage_stats.effective_tokens = selection->effective_tokens;
        stage_stats.routed = selection->routed;
        stage_stats.prior = stage->input == INPUT_NORMED ? selection->prior : NULL;
    }
    return stage_stats;
}

/* The stage of that number in each branch. `kept`, if given, has a stream for each. */
static void quantize(const struct crossing *squad, int count, struct arenas arenas, int number,
                     const struct activations *kept)
{
    struct model_state *model_state = squad->model_state;
    struct hessian hessians[MOST_BATCHED];
    struct measured_stage stages[MOST_BATCHED];
    for (int i = 0; i < count; i++) {
        stages[i].stage = &squad[i].branch->stages[number];
        stages[i].stage_stats = gather_evidence(&squad[i], &arenas, stages[i].stage, &hessians[i],
                                                kept ? &kept[i] : NULL);
    }
    solve_stages(model_state->pipeline, arenas, model_state->conversion, stages, count);
}

void passes_quantize_stage(const struct crossing *crossing, struct arenas arenas,
                           const struct stage *stage)
{
    if (conversion_weighs(crossing->model_state->conversion))
        weighing_quantize_stage(crossing, arenas, stage);
    else if (conversion_stage_pending(crossing->model_state->conversion, stage))
        quantize(crossing, 1, arenas, (int)(stage - crossing->branch->stages), NULL);
}

static void cross_alone(const struct crossing *crossing, struct arenas arenas)
{
    const struct stage *stage = branch_last_stage(crossing->branch);
    struct batch batch = batch_open(crossing, &arenas);
    struct supply supply = supply_open(crossing, &arenas, stage);
    struct matrix inner =
        forward_buffer(&crossing->model_state->forward, &arenas, ELEMENT_BF16, stage->width);
    struct outlet outlet = outlet_open(crossing, &arenas);
    begin_pass(crossing, &arenas, "forward");
    while (batch_next(&batch))
        outlet_write(&outlet, &batch,
                     supply_read(&supply, &batch, matrix_rows(inner, 0, batch.count)));
}

/* For a branch whose output projection needs no statistics. An expert's mirror never crosses. */
static void cross_at_once(const struct crossing *crossing, struct arenas arenas)
{
    cross_alone(crossing, arenas);
    if (crossing->mirror && !crossing->selection)
        cross_alone(crossing->mirror, arenas);
}

static void leave_from_inner(const struct crossing *crossing, struct arenas arenas,
                             const struct activations *inner)
{
    struct batch batch = batch_open(crossing, &arenas);
    struct outlet outlet = outlet_open(crossing, &arenas);
    activations_count_transfers(inner, &crossing->model_state->forward, 1);
    begin_pass(crossing, &arenas, "forward");
    while (batch_next(&batch))
        outlet_write(&outlet, &batch, activations_load(inner, batch.first, batch.count));
}

/* The inner activations wait in a stream while the projection is solved, so nothing runs twice. */
static void cross_and_quantize(const struct crossing *squad, int count, struct arenas arenas)
{
    struct pipeline *pipeline = squad->model_state->pipeline;
    struct activations inner = (pipeline->independent ? activations_open_pooled : activations_open)(
        pipeline, &arenas, ELEMENT_BF16, branch_last_stage(squad->branch)->width,
        pipeline->setup.strategy.spill_inner);
    struct activations parts[MOST_BATCHED];
    for (int64_t i = 0, first = 0; i < count; first += parts[i++].rows)
        parts[i] = activations_part(&inner, first, crossing_tokens(&squad[i]));
    quantize(squad, count, arenas, squad->branch->stage_count - 1, parts);
    for (int i = 0; i < count; i++)
        leave_from_inner(&squad[i], arenas, &parts[i]);
}

void passes_cross_squad(const struct crossing *squad, int count, struct arenas arenas)
{
    const struct branch *branch = squad->branch;
    const struct conversion *conversion = squad->model_state->conversion;
    struct pipeline *pipeline = squad->model_state->pipeline;
    if (conversion_weighs(conversion)) {
        for (int i = 0; i < count; i++)
            weighing_cross(&squad[i], arenas);
        return;
    }
    for (int i = 0; i < branch->stage_count - 1; i++)
        if (conversion_stage_pending(conversion, &branch->stages[i]))
            quantize(squad, count, arenas, i, NULL);
    if (!conversion_stage_pending(conversion, branch_last_stage(branch))) {
        for (int i = 0; i < count; i++)
            cross_at_once(&squad[i], arenas);
        return;
    }
    cross_and_quantize(squad, count, arenas);
    if (pipeline_counting(pipeline)) {
        /* A resumed run may find the projection finished, and must fit the same budget. */
        double repeats = pipeline->repeats;
        pipeline->repeats = 0;
        cross_at_once(squad, arenas);
        pipeline->repeats = repeats;
    }
}

void passes_cross(const struct crossing *crossing, struct arenas arenas)
{
    passes_cross_squad(crossing, 1, arenas);
}
