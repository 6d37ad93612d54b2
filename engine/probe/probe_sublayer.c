/* What each module's error does to the output of its own sublayer. */
#include <stddef.h>

#include "engine/pipeline/layers.h"
#include "engine/probe/probing.h"

void probing_copy(const struct probing *probing, const struct activations *to, int64_t first,
                  const struct activations *from, int64_t count)
{
    int64_t step = probing->replicas->tokens;
    for (int64_t done = 0; done < count && worker_ready(to->worker); done += step) {
        int64_t rows = min64(step, count - done);
        DEVICE_RUN(to->worker->device, convert, .in = activations_load(from, done, rows),
                   .out = activations_window(to, first + done, rows), .scale = 1);
        activations_store(to, first + done, rows);
    }
}

double probing_relative_square(const struct probing *probing, struct matrix error)
{
    struct worker *worker = &probing->pipeline->worker;
    if (!worker_ready(worker))
        return 0;
    const float *squares = worker_row_squares(worker, error);
    double sum = 0;
    for (int64_t t = 0; t < error.rows; t++)
        sum += (double)squares[t] * probing->inverse_norms[t];
    return sum / (double)error.rows;
}

double probing_take_error(const struct probing *probing, enum error_path path)
{
    struct worker *worker = &probing->pipeline->worker;
    struct matrix error = probing->perturbed;
    if (!worker_ready(worker))
        return 0;
    DEVICE_RUN(worker->device, difference, .out = error, .a = error, .b = probing->clean);
    DEVICE_RUN(worker->device, combine, .out = probing->errors[path], .in = error);
    return probing_relative_square(probing, error);
}

struct trial probing_trial(struct probing *probing, struct arenas *arenas, struct trial trial)
{
    trial.ratios = &probing->probe->ratios[probing->probe->sites[trial.module]];
    trial_run(probing->pipeline, arenas, &trial);
    return trial;
}

/* If experts add to a state of their own, the rest of the sublayer takes that to the residual. */
void probing_run(struct probing *probing, struct arenas arenas, const struct probe_target *target,
                 struct weight_source source, struct matrix out)
{
    struct worker *worker = arenas.worker;
    struct model_state model = replicas_select(probing->replicas, &probing->before, 0, out.rows);
    struct pass whole = {&model, .sublayer = model.decoder->sublayers[probing->sublayer]};
    struct activations *residual = &model.states[STATE_RESIDUAL];
    int sums = whole.sublayer.ops[sublayer_find(&whole.sublayer, OP_EXPERTS)].state;
    *residual = (struct activations){.worker = worker, .rows = out.rows, .held = out};
    model.forward.source = source;
    if (target->own && sums == STATE_RESIDUAL)
        activations_clear(residual);
    else if (probing->sublayer > 0)
        probing_copy(probing, residual, 0, &probing->before.states[STATE_RESIDUAL], out.rows);
    if (!target->own) {
        layers_run_sublayer(&model, arenas, probing->sublayer, NULL);
        return;
    }
    struct routed_tokens routed = *target->own->all;
    struct expert_tokens own = *target->own;
    routed.sums = model.states[sums];
    own.all = &routed;
    if (sums != STATE_RESIDUAL)
        probing_copy(probing, &routed.sums, 0, &probing->all.states[sums], out.rows);
    pass_forward(&(struct pass){&model, target->sublayer, &own}, arenas, NULL, NULL);
    pass_forward(&whole, arenas, NULL, NULL);
    if (sums != STATE_RESIDUAL && worker_ready(worker))
        DEVICE_RUN(worker->device, difference, .out = out, .a = out,
                   .b = activations_load(&probing->all.states[STATE_RESIDUAL], 0, out.rows));
}

static void measure_module(struct probing *probing, struct arenas arenas,
                           const struct probe_target *target, struct trial trial,
                           enum error_path path)
{
    trial = probing_trial(probing, &arenas, trial);
    for (int noise = 0; noise < NOISE_COUNT; noise++) {
        probing_run(probing, arenas, target,
                    weights_with_injected_error(&trial.injected_errors[noise]), probing->perturbed);
        probing->probe->divergences[trial.module][noise] = (float)probing_take_error(probing, path);
    }
}

static void measure_stage(struct probing *probing, struct arenas arenas,
                          const struct probe_target *target, const struct stage *stage)
{
    struct replicas *replicas = probing->replicas;
    struct model_state others =
        replicas_select(replicas, &probing->before, replicas->tokens, replicas->other_tokens);
    struct pass pass = {&others, target->sublayer, target->others};
    struct input_stats inputs;
    input_stats_collect(&inputs, &(struct stage_pass){&pass, .stage = *stage}, target->prior,
                        &arenas);
    for (int i = 0; i < stage->module_count; i++)
        measure_module(
            probing, arenas, target,
            (struct trial){.module = stage->modules[i],
                           .inputs = &inputs,
                           .factoring = &inputs.factoring,
                           .share = target->share},
            replicas_path(&probing->pipeline->setup.model->modules[stage->modules[i]].about));
}

void probing_measure(struct probing *probing, struct arenas arenas,
                     const struct probe_target *target)
{
    struct stage stage = {0};
    while (arenas.worker->status == QUENCH_OK && sublayer_next_stage(&target->sublayer, &stage))
        measure_stage(probing, arenas, target, &stage);
}
