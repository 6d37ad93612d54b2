#include "engine/pipeline/passes.h"

#include <stddef.h>

#include "engine/pipeline/aim.h"
#include "engine/pipeline/blame.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/phase.h"
#include "engine/pipeline/solve.h"
#include "engine/pipeline/weighing.h"

static void begin_pass(const struct crossing *crossing, const struct room *room, const char *name)
{
    struct track *track = crossing->track;
    if (crossing->mirror)
        tally_move(&track->forward.tally, &crossing->mirror->track->forward.tally);
    phase_begin(track->pipeline, room, name,
                phase_forward_cost(&track->forward, crossing_tokens(crossing)));
}

/* Sums a stage's statistics, and keeps its input in `kept` if there is such a stream. */
static void collect(const struct crossing *crossing, struct room room, const struct stage *stage,
                    struct hessian *hessian, const struct pull *pull, const struct stream *kept)
{
    struct forward *forward = &crossing->track->forward;
    struct batch batch = batch_open(crossing, &room);
    struct supply supply = supply_open(crossing, &room, stage);
    struct aim aim = crossing->mirror ? aim_open(crossing, &room, stage, pull) : (struct aim){0};
    struct matrix passing = {0};
    if (kept)
        stream_tally(kept, forward, 1);
    else if (stage->input != INPUT_NORMED)
        passing = forward_activations(forward, &room, ELEMENT_BF16, stage->width);
    forward->tally.flops_per_token += (double)(stage->width * stage->width);
    begin_pass(crossing, &room, "statistics");
    while (batch_next(&batch)) {
        struct matrix out = kept ? stream_place(kept, batch.first, batch.count)
                                 : matrix_rows(passing, 0, batch.count);
        struct matrix in = supply_read(&supply, &batch, out);
        if (crossing->mirror)
            aim_add(&aim, &batch, in);
        int64_t bad_row = hessian_add(hessian, in);
        if (bad_row >= 0)
            blame_non_finite(crossing->track->pipeline, stage->modules[0],
                             batch_token(&batch, bad_row));
        if (kept)
            stream_store(kept, batch.first, batch.count);
    }
}

static struct evidence gather_evidence(const struct crossing *crossing, struct room *room,
                                       const struct stage *stage, struct hessian *hessian,
                                       const struct stream *kept)
{
    const struct selection *selection = crossing->selection;
    struct track *track = crossing->track;
    *hessian = hessian_open(room, stage->width, track->forward.capacity);
    conversion_read_ahead(track->conversion, stage);
    struct evidence evidence = {.hessian = hessian};
    if (crossing->mirror)
        evidence.pull = pull_open(room, kept ? track->states.held.columns : 0, stage->width);
    collect(crossing, *room, stage, hessian, &evidence.pull, kept);
    collective_sum_hessian(track->pipeline, hessian);
    collective_sum_matrix(track->pipeline, evidence.pull.sums);
    evidence.effective_tokens = (double)hessian->tokens;
    evidence.openers = selection ? selection->openers : pipeline_live_openers(track->pipeline);
    if (selection) {
        evidence.effective_tokens = selection->effective_tokens;
        evidence.routed = selection->routed;
        evidence.prior = stage->input == INPUT_NORMED ? selection->prior : NULL;
    }
    return evidence;
}

/* The stage of that number in each branch. `kept`, if given, has a stream for each. */
static void quantize(const struct crossing *squad, int count, struct room room, int number,
                     const struct stream *kept)
{
    struct track *track = squad->track;
    struct hessian hessians[MOST_BATCHED];
    struct measured_stage stages[MOST_BATCHED];
    for (int i = 0; i < count; i++) {
        stages[i].stage = &squad[i].branch->stages[number];
        stages[i].evidence = gather_evidence(&squad[i], &room, stages[i].stage, &hessians[i],
                                             kept ? &kept[i] : NULL);
    }
    solve_stages(track->pipeline, room, track->conversion, stages, count);
}

void passes_quantize_stage(const struct crossing *crossing, struct room room,
                           const struct stage *stage)
{
    if (conversion_weighs(crossing->track->conversion))
        weighing_quantize_stage(crossing, room, stage);
    else if (conversion_stage_pending(crossing->track->conversion, stage))
        quantize(crossing, 1, room, (int)(stage - crossing->branch->stages), NULL);
}

static void cross_alone(const struct crossing *crossing, struct room room)
{
    const struct stage *stage = branch_last_stage(crossing->branch);
    struct batch batch = batch_open(crossing, &room);
    struct supply supply = supply_open(crossing, &room, stage);
    struct matrix inner =
        forward_activations(&crossing->track->forward, &room, ELEMENT_BF16, stage->width);
    struct outlet outlet = outlet_open(crossing, &room);
    begin_pass(crossing, &room, "forward");
    while (batch_next(&batch))
        outlet_write(&outlet, &batch,
                     supply_read(&supply, &batch, matrix_rows(inner, 0, batch.count)));
}

/* For a branch whose output projection needs no statistics. An expert's mirror never crosses. */
static void cross_at_once(const struct crossing *crossing, struct room room)
{
    cross_alone(crossing, room);
    if (crossing->mirror && !crossing->selection)
        cross_alone(crossing->mirror, room);
}

static void leave_from_inner(const struct crossing *crossing, struct room room,
                             const struct stream *inner)
{
    struct batch batch = batch_open(crossing, &room);
    struct outlet outlet = outlet_open(crossing, &room);
    stream_tally(inner, &crossing->track->forward, 1);
    begin_pass(crossing, &room, "forward");
    while (batch_next(&batch))
        outlet_write(&outlet, &batch, stream_load(inner, batch.first, batch.count));
}

/* The inner activations wait in a stream while the projection is solved, so nothing runs twice. */
static void cross_and_quantize(const struct crossing *squad, int count, struct room room)
{
    struct pipeline *pipeline = squad->track->pipeline;
    struct stream inner = (pipeline->apart ? stream_open_pooled : stream_open)(
        pipeline, &room, ELEMENT_BF16, branch_last_stage(squad->branch)->width,
        pipeline->setup.strategy.spill_inner);
    struct stream parts[MOST_BATCHED];
    for (int64_t i = 0, first = 0; i < count; first += parts[i++].rows)
        parts[i] = stream_part(&inner, first, crossing_tokens(&squad[i]));
    quantize(squad, count, room, squad->branch->stage_count - 1, parts);
    for (int i = 0; i < count; i++)
        leave_from_inner(&squad[i], room, &parts[i]);
}

void passes_cross_squad(const struct crossing *squad, int count, struct room room)
{
    const struct branch *branch = squad->branch;
    const struct conversion *conversion = squad->track->conversion;
    struct pipeline *pipeline = squad->track->pipeline;
    if (conversion_weighs(conversion)) {
        for (int i = 0; i < count; i++)
            weighing_cross(&squad[i], room);
        return;
    }
    for (int i = 0; i < branch->stage_count - 1; i++)
        if (conversion_stage_pending(conversion, &branch->stages[i]))
            quantize(squad, count, room, i, NULL);
    if (!conversion_stage_pending(conversion, branch_last_stage(branch))) {
        for (int i = 0; i < count; i++)
            cross_at_once(&squad[i], room);
        return;
    }
    cross_and_quantize(squad, count, room);
    if (pipeline_counting(pipeline)) {
        /* A resumed run may find the projection finished, and must fit the same budget. */
        double repeats = pipeline->repeats;
        pipeline->repeats = 0;
        cross_at_once(squad, room);
        pipeline->repeats = repeats;
    }
}

void passes_cross(const struct crossing *crossing, struct room room)
{
    passes_cross_squad(crossing, 1, room);
}
