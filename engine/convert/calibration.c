#include "engine/convert/calibration.h"

#include "engine/convert/imatrix.h"
#include "engine/convert/ranges.h"
#include "engine/convert/reference.h"
#include "engine/convert/repacking.h"
#include "engine/convert/similarity.h"
#include "engine/convert/sinks.h"
#include "engine/convert/solve.h"
#include "engine/convert/statistics.h"
#include "engine/convert/writer.h"
#include "engine/pipeline/collective.h"
#include "engine/pipeline/layers.h"

/* A flop of the solver against one of a bf16 product. A measured ratio would differ by machine. */
static const double SOLVER_COST = 2;
/* A tied head is the embedding too, whose error counts in every direction: so it is damped more. */
static const double TIED_DAMP = 0.1;

struct calibration {
    struct conversion *conversion;
    struct pipeline *pipeline;
    struct model_state model;    /* goes on with the very weights that were stored */
    struct reference *reference; /* optional */
    struct writer *writer;       /* optional */
    struct similarity similarity;
    struct peak cache_peaks[2]; /* of this layer's keys and values; only with fp8_cache */
    int sublayer;

    /* Within an MoE sublayer: */
    struct hessian prior; /* of all tokens' inputs; it has no worker if no expert needs it */
    struct summing prior_summing;
    float expert_peaks[2]; /* if static scales are pending: see ranges_of_experts */
};

/* ---- Snapshots ---- */

/* `moe` is NULL between sublayers. */
static struct snapshot describe_snapshot(const struct calibration *self, const struct moe *moe,
                                         int experts_done)
{
    struct snapshot snapshot = {self->pipeline, .resume_point = {self->sublayer, experts_done}};
    model_state_add_to_snapshot(&self->model, &snapshot);
    if (self->reference)
        model_state_add_to_snapshot(&self->reference->model, &snapshot);
    similarity_add_to_snapshot(&self->similarity, &snapshot);
    sinks_add_to_snapshot(&snapshot);
    for (int i = 0; self->conversion->qconfig->fp8_cache && i < COUNT_OF(self->cache_peaks); i++)
        snapshot_add_whole(&snapshot,
                           (struct location){.host = (char *)self->cache_peaks[i].largest},
                           sizeof(float));
    if (!moe)
        return snapshot;
    const struct matrix *prior = &self->prior.sums;
    moe_add_to_snapshot(moe, &snapshot);
    snapshot_add_whole(&snapshot, (struct location){.device = prior->data},
                       prior->rows ? hessian_bytes(prior->rows) : 0);
    snapshot_add_whole(&snapshot, (struct location){.host = (char *)self->prior.diagonal},
                       prior->columns * (int64_t)sizeof(float));
    if (self->reference) {
        snapshot_add_activations(&snapshot, &self->reference->expert_input);
        snapshot_add_activations(&snapshot, &self->reference->residual_error);
    }
    return snapshot;
}

static void offer_snapshot(const struct calibration *self, const struct moe *moe, int experts_done)
{
    struct pipeline *pipeline = self->pipeline;
    const struct recorder *recorder = &self->conversion->recorder;
    struct snapshot snapshot = describe_snapshot(self, moe, experts_done);
    bool is_rank0 = pipeline->team->rank == 0;
    raise_to(&pipeline->demand.snapshot_bytes, snapshot.bytes);
    double wanted = worker_ready(&pipeline->worker) && is_rank0 &&
                    recorder->wants(recorder->context, &snapshot);
    collective_sum_numbers(pipeline, &wanted, 1);
    if (wanted == 0 || !worker_ready(&pipeline->worker))
        return;
    writer_drain(self->writer);
    peak_collect(&pipeline->worker, &self->similarity.peak);
    if (is_rank0)
        recorder->keep(recorder->context, &snapshot);
    else
        snapshot_write(&snapshot, NULL, 0);
    collective_wait(pipeline);
}

static void restore_snapshot(const struct calibration *self, const struct moe *moe)
{
    const struct recorder *recorder = &self->conversion->recorder;
    struct snapshot snapshot = describe_snapshot(self, moe, self->conversion->start.expert);
    if (worker_ready(&self->pipeline->worker))
        recorder->restore(recorder->context, &snapshot);
}

/* ---- The layer loop's hooks ---- */

/* The scheme that calibration still has to give a module that a stage names, or NULL. */
static const struct scheme *awaited(const struct conversion *conversion, int module)
{
    module = conversion_stored_module(conversion, module);
    return conversion_calibrates(conversion, module) ? conversion_pending(conversion, module)
                                                     : NULL;
}

static bool awaits_input_scale(const struct conversion *conversion, int module)
{
    const struct scheme *scheme = awaited(conversion, module);
    return scheme && scheme->static_inputs;
}

static const void *pending(void *context, int module)
{
    return awaited(((const struct calibration *)context)->conversion, module);
}

/* The stage's matrices share a Hessian, so it sees rounded inputs only if all that are quantized
 * do. */
static struct input_grid stage_inputs(const struct conversion *conversion,
                                      const struct stage *stage)
{
    const struct scheme *first = NULL;
    for (int i = 0; i < stage->module_count; i++) {
        const struct scheme *own = qconfig_scheme(conversion->qconfig, stage->modules[i]);
        first = first ? first : own;
        if (own &&
            (own->inputs.kind != first->inputs.kind || own->inputs.group != first->inputs.group ||
             own->static_inputs != first->static_inputs))
            return (struct input_grid){0};
    }
    struct input_grid inputs =
        first ? scheme_inputs(first, conversion->input_peak) : (struct input_grid){0};
    inputs.group = inputs.group ? inputs.group : (int32_t)stage->width;
    return inputs;
}

static struct stage_stats collect_hessian(const struct calibration *self,
                                          const struct stage_pass *stage, struct hessian *hessian,
                                          struct arenas *arenas)
{
    const struct quench_model *model = self->pipeline->setup.model;
    int64_t width = stage->stage.width,
            output_rows =
                stage->stage.is_output ? model->modules[stage->stage.modules[0]].about.rows : 0;
    *hessian = hessian_open(arenas, width);
    /* Groups of rows with inputs of their own share one Hessian, but could not share this. */
    bool asymmetric =
        self->reference && width == stage->pass->sublayer.ops[stage->stage.input].width;
    struct cross_term cross_term =
        asymmetric ? cross_term_open(arenas, output_rows, width) : (struct cross_term){0};
    for (int i = 0; self->conversion->output && i < stage->stage.module_count; i++)
        model_read_ahead(model, stage->stage.modules[i]);

    struct arenas during = *arenas;
    struct reference_pass original;
    struct input_observer observer = {0};
    if (asymmetric)
        observer = reference_pass_open(&original, self->reference, stage, &cross_term, &during);
    statistics_collect(stage, during, hessian, false, observer);
    statistics_sum(self->pipeline, hessian);
    collective_sum_floats(self->pipeline, (struct location){.device = cross_term.sums.data},
                          cross_term.sums.rows * width);
    struct stage_stats stats =
        statistics_describe(stage, hessian, self->prior.worker ? &self->prior : NULL);
    stats.cross_term = cross_term;
    return stats;
}

/* GPTQ: one pass sums each stage's Hessian, and its matrices are then swept. */
static void gptq_stages(const struct calibration *self, struct conversion conversion,
                        struct stage_pass *stages, int count, struct arenas arenas)
{
    struct hessian hessians[MOST_BATCHED];
    struct stage_stats stats[MOST_BATCHED];
    for (int i = 0; i < count; i++) {
        stages[i].inputs = stage_inputs(&conversion, &stages[i].stage);
        stats[i] = collect_hessian(self, &stages[i], &hessians[i], &arenas);
    }
    conversion.writer = pipeline_peers(self->pipeline).count == 1 ? self->writer : NULL;
    if (conversion.tied && stages->stage.modules[0] == self->model.decoder->head)
        conversion.damp += TIED_DAMP;
    solve_stages(self->pipeline, arenas, &conversion, stages, stats, count);
}

/* The modules that needed calibration only for the scale of their inputs. */
static void round_without_statistics(struct pipeline *pipeline, struct conversion *conversion,
                                     const struct stage *stage, struct arenas arenas)
{
    for (int i = 0; i < stage->module_count; i++) {
        int module = stage->modules[i];
        bool repacks = conversion_repacks(conversion, module);
        /* A writer may be marking a swept module as finished, so that is not asked about. */
        if ((!repacks && conversion->method->statistic != STATISTIC_NONE) ||
            !awaits_input_scale(conversion, module))
            continue;
        if (repacks) {
            if (pipeline_counting(pipeline) || pipeline_peers(pipeline).rank == 0)
                repack_module(pipeline, arenas, conversion, module);
            collective_wait(pipeline);
        } else {
            solve_module(pipeline, arenas, conversion, module, NULL);
        }
    }
}

static void run_stages(void *context, const struct stage_pass *given, int count,
                       struct arenas arenas)
{
    const struct calibration *self = context;
    struct conversion conversion = *self->conversion;
    struct stage_pass stages[MOST_BATCHED];
    bool routed = given->pass->sublayer.block == QUENCH_BLOCK_EXPERTS, scaled = false,
         sweeps = false;
    for (int i = 0; i < count * given->stage.module_count; i++) {
        int module = given[i % count].stage.modules[i / count];
        scaled |= awaits_input_scale(&conversion, module);
        sweeps |= conversion.method->statistic == STATISTIC_HESSIAN &&
                  conversion_unsolved(&conversion, module);
    }
    for (int i = 0; i < count; i++) {
        stages[i] = given[i];
        if ((scaled && !routed) || (given->kept && !sweeps)) {
            conversion.input_peak = ranges_of_stage(&stages[i], arenas);
            stages[i].given = given->kept != NULL;
        }
    }
    if (routed)
        conversion.input_peak = self->expert_peaks[given->stage.is_output];
    if (sweeps)
        gptq_stages(self, conversion, stages, count, arenas);
    for (int i = 0; i < count; i++) {
        if (conversion_is_imatrix(&conversion))
            imatrix_stage(&stages[i], arenas, &conversion,
                          self->prior.worker ? &self->prior : NULL);
        round_without_statistics(self->pipeline, &conversion, &stages[i].stage, arenas);
    }
}

/* Only the matrices that read the experts' input take it. */
static bool experts_need_prior(const struct calibration *self, const struct moe *moe)
{
    const struct sublayer *sublayer = &moe->pass.sublayer;
    struct stage first = {0};
    if (self->conversion->method->statistic == STATISTIC_NONE)
        return false;
    sublayer_next_stage(sublayer->routed, &first);
    for (int expert = 0; expert < moe->routing->expert_count; expert++)
        for (int i = 0; i < first.module_count; i++)
            if (conversion_unsolved(self->conversion,
                                    first.modules[i] + expert * sublayer->modules_in_expert))
                return true;
    return false;
}

static void measure_experts(struct calibration *self, const struct moe *moe, struct arenas arenas)
{
    const struct sublayer *sublayer = &moe->pass.sublayer;
    bool scaled = false;
    for (int i = 0; i < moe->routing->expert_count * sublayer->modules_in_expert; i++)
        scaled |= awaits_input_scale(self->conversion, sublayer->first_expert_module + i);
    if (scaled)
        ranges_of_experts(moe, conversion_source(self->conversion), arenas, self->expert_peaks);
}

static void add_to_prior(void *context, const struct batch *batch, struct matrix in)
{
    struct calibration *self = context;
    summing_add(&self->prior_summing, batch, in);
}

static void route_with_prior(struct calibration *self, const struct moe *moe, struct arenas arenas)
{
    const struct pass *pass = &moe->pass;
    self->prior_summing = summing_open(pass, &arenas, &self->prior);
    moe_route(moe, arenas, (struct input_observer){add_to_prior, self});
    summing_end(&self->prior_summing, pass->sublayer.ops[moe->op->in[1]].weights[0].index);
    statistics_sum(self->pipeline, &self->prior);
}

static int route(void *context, const struct moe *moe, struct arenas *arenas)
{
    struct calibration *self = context;
    struct resume_point start = self->conversion->start;
    int first = start.sublayer == self->sublayer ? start.expert : 0;
    if (first > 0 || experts_need_prior(self, moe))
        self->prior =
            (conversion_is_imatrix(self->conversion) ? hessian_open_diagonal
                                                     : hessian_open)(arenas, moe->op->width);
    if (self->reference)
        reference_open_experts(self->reference, moe, arenas);
    if (first > 0) {
        restore_snapshot(self, moe);
        moe_sort(moe);
        measure_experts(self, moe, *arenas);
        return first;
    }
    arenas->worker->cost.flops_per_token += (double)(self->prior.sums.rows * moe->op->width);
    if (self->prior.worker)
        route_with_prior(self, moe, *arenas);
    else
        moe_route(moe, *arenas, (struct input_observer){0});
    if (self->reference)
        reference_run_experts(self->reference, *arenas);
    measure_experts(self, moe, *arenas);
    return 0;
}

/*
 * A team's workers are never all between the same two experts, so only a lone worker takes these
 * snapshots.
 */
static void between_experts(void *context, const struct moe *moe, int done)
{
    const struct calibration *self = context;
    if (self->prior.worker && !moe->pooled)
        offer_snapshot(self, moe, done);
}

static double stage_cost(void *context, const struct stage *stage, double tokens)
{
    const struct conversion *conversion = ((const struct calibration *)context)->conversion;
    const struct qconfig *qconfig = conversion->qconfig;
    const struct method *method = conversion->method;
    double width = (double)stage->width, weights = 0, solved = 0;
    for (int i = 0; i < stage->module_count; i++) {
        double own = (double)qconfig->model->modules[stage->modules[i]].about.rows * width;
        weights += own;
        solved += qconfig_scheme(qconfig, stage->modules[i]) ? own : 0;
    }
    double forward = 2 * tokens * weights * method->forward_passes;
    if (solved == 0 || method->statistic != STATISTIC_HESSIAN)
        return forward + solved;
    double statistics = tokens * width * width * (2 * method->forward_passes - 1);
    return forward + statistics + SOLVER_COST * width * (3 * solved + width * width / 3);
}

/* ---- The loop over sublayers ---- */

static void run_sublayer(struct calibration *self, struct arenas arenas)
{
    const struct recorder *recorder = &self->conversion->recorder;
    const struct decoder *decoder = self->model.decoder;
    const struct sublayer *sublayer = &decoder->sublayers[self->sublayer];
    bool is_imatrix = conversion_is_imatrix(self->conversion);
    struct layer_hooks hooks = {self,  pending,         run_stages, is_imatrix,
                                route, between_experts, stage_cost};
    self->model.peak = sublayer->layer == NONE ? NULL : &self->similarity.peak;
    self->prior = (struct hessian){0};
    layers_run_sublayer(&self->model, arenas, self->sublayer, &hooks);
    if (self->reference)
        reference_finish(self->reference, arenas, self->sublayer);
    writer_drain(self->writer);
    if (self->sublayer == 0)
        similarity_start(&self->similarity);
    if (sublayer->layer == NONE)
        return;
    const struct model_state *truest = self->reference ? &self->reference->model : &self->model;
    sinks_check(self->pipeline, &truest->states[STATE_RESIDUAL]);
    similarity_after_sublayer(&self->similarity, sublayer->block);
    bool caches = self->conversion->qconfig->fp8_cache;
    for (int i = 0;
         caches && sublayer_find(sublayer, OP_ATTENTION) && i < COUNT_OF(self->cache_peaks); i++)
        peak_share(self->pipeline, &self->cache_peaks[i]);
    if (self->sublayer + 1 < decoder->layer_starts[sublayer->layer + 1])
        return;
    struct quench_similarity found =
        similarity_after_layer(&self->similarity, arenas, sublayer->layer);
    for (int i = 0; caches && worker_ready(arenas.worker) && i < COUNT_OF(found.cache_peaks); i++) {
        found.cache_peaks[i] = *self->cache_peaks[i].largest;
        *self->cache_peaks[i].largest = 0;
    }
    if (worker_ready(arenas.worker) && self->pipeline->team->rank == 0 &&
        conversion_comparison_pending(self->conversion, found.layer))
        arenas.worker->status = recorder->compare(recorder->context, &found, arenas.worker->error);
}

/* The sublayer behind the last that has anything pending; 0 if none has. */
static int find_end(const struct conversion *conversion)
{
    const struct quench_model *model = conversion->qconfig->model;
    int end = 0;
    for (int i = model->info.module_count - 1; i >= 0; i--) {
        int layer = model->modules[i].about.layer;
        if (end && layer != NONE && layer < model->info.layer_count &&
            model->decoder->layer_starts[layer + 1] <= end)
            break;
        int stored = conversion_stored_module(conversion, i);
        if (conversion_pending(conversion, stored) && conversion_calibrates(conversion, stored))
            end = (int)max64(end, conversion_resume_point(model, i).sublayer + 1);
    }
    for (int layer = 0; layer < model->info.layer_count; layer++)
        if (conversion_comparison_pending(conversion, layer))
            end = (int)max64(end, model->decoder->layer_starts[layer + 1]);
    return end;
}

/* Ranks reach the output by messages, and a correction reads each module back at once. */
static bool writes_behind(const struct pipeline *pipeline, const struct conversion *conversion)
{
    return pipeline->setup.strategy.hold_weights && !pipeline->setup.ranked &&
           !conversion_is_imatrix(conversion) && !conversion->qconfig->adapter_rank;
}

void calibration_run(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion)
{
    int end = find_end(conversion);
    if (!end)
        return;
    struct resume_point start = conversion->start;
    struct reference reference = {0};
    struct calibration self = {conversion, pipeline,
                               model_state_open(pipeline, &arenas, conversion_weights(conversion)),
                               .sublayer = start.sublayer};
    if (conversion->method->forward_passes == 2) {
        reference.model = model_state_open(pipeline, &arenas, conversion_source(conversion));
        self.reference = &reference;
    }
    if (conversion->output)
        self.model.forward.column_order = reference.model.forward.column_order =
            conversion->output->container->column_order;
    struct writer writer = {0};
    struct weight_source written = self.model.forward.source;
    if (writes_behind(pipeline, conversion)) {
        writer_open(self.writer = &writer, &arenas, conversion);
        self.model.forward.source = writer_source(&writer, &written);
    }
    struct held_weights stored = {.source = self.model.forward.source};
    struct held_weights originals = {.source = conversion_source(conversion)};
    self.model.rotation_block = conversion->qconfig->rotation_block;
    if (pipeline->setup.strategy.hold_weights && !conversion_is_imatrix(conversion) &&
        !self.model.rotation_block) {
        self.model.forward.held = &stored;
        self.model.originals = reference.model.forward.held = &originals;
        self.model.originals_stay = self.reference;
    }
    self.similarity =
        similarity_open(pipeline, &arenas,
                        &(self.reference ? &reference.model : &self.model)->states[STATE_RESIDUAL]);
    for (int i = 0; conversion->qconfig->fp8_cache && i < COUNT_OF(self.cache_peaks); i++) {
        self.cache_peaks[i] = peak_open(pipeline, &arenas);
        self.model.forward.cache_peaks[i] = self.cache_peaks[i].rows;
    }
    if (start.sublayer > 0 && start.expert == 0)
        restore_snapshot(&self, NULL);
    for (; self.sublayer < end && pipeline->worker.status == QUENCH_OK; self.sublayer++) {
        if (self.sublayer > max64(start.sublayer, 1))
            offer_snapshot(&self, NULL, 0);
        run_sublayer(&self, arenas);
    }
    writer_close(&writer);
}
