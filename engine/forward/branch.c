#include "engine/forward/branch.h"

/* Adds a stage of those candidates that the model has, if there are any. */
static void add_stage(struct branch *branch, const struct quench_model *model,
                      enum stage_input input, const int *candidates, int count)
{
    struct stage stage = {.input = input};
    for (int i = 0; i < count && stage.module_count < STAGE_MAX_MODULES; i++) {
        if (candidates[i] == NONE)
            continue;
        stage.modules[stage.module_count++] = candidates[i];
        stage.width = model->modules[candidates[i]].about.columns;
    }
    if (stage.module_count)
        branch->stages[branch->stage_count++] = stage;
}

struct branch branch_of_attention(const struct quench_model *model,
                                  const struct decoder_layer *layer)
{
    const struct attention *layout = &layer->attention;
    struct branch branch = {.attention = layout,
                            .input_norm = layer->attention_norm,
                            .output_norm = layer->attention_output_norm};
    const int first[] = {layout->q, layout->k, layout->v, layout->qkv, layout->q_a, layout->kv_a};
    add_stage(&branch, model, INPUT_NORMED, first, COUNT_OF(first));
    add_stage(&branch, model, INPUT_Q_LATENT, &layout->q_b, 1);
    add_stage(&branch, model, INPUT_KV_LATENT, &layout->kv_b, 1);
    add_stage(&branch, model, INPUT_INNER, &layout->o, 1);
    return branch;
}

struct branch branch_of_mlp(const struct quench_model *model, const struct decoder_layer *layer,
                            const struct feed_forward *feed_forward)
{
    struct branch branch = {.feed_forward = feed_forward,
                            .input_norm = layer->mlp_norm,
                            .output_norm = layer->mlp_output_norm};
    const int first[] = {feed_forward->gate, feed_forward->up, feed_forward->gate_up};
    add_stage(&branch, model, INPUT_NORMED, first, COUNT_OF(first));
    add_stage(&branch, model, INPUT_INNER, &feed_forward->down, 1);
    return branch;
}

struct branch branch_of_head(const struct quench_model *model)
{
    struct branch branch = {.input_norm = model->decoder->final_norm, .output_norm = NONE};
    add_stage(&branch, model, INPUT_NORMED, &model->decoder->head, 1);
    return branch;
}

struct approach approach_open(struct forward *forward, struct arenas *arenas,
                              const struct branch *branch, const struct stage *stage)
{
    const struct attention *layout = branch->attention;
    struct approach approach = {.input = stage->input, .is_attention = layout != NULL};
    if (!layout)
        approach.mlp = mlp_open(forward, arenas, branch->feed_forward);
    else if (stage->input == INPUT_Q_LATENT)
        approach.latent = latent_open(forward, arenas, layout->q_a, layout->q_a_norm);
    else if (stage->input == INPUT_KV_LATENT)
        approach.latent = latent_open(forward, arenas, layout->kv_a, layout->kv_a_norm);
    else
        approach.attention = attention_open(forward, arenas, layout);
    return approach;
}

void approach_apply(const struct approach *approach, struct matrix in, struct block block,
                    struct buffer row_scales, struct matrix out)
{
    if (!approach->is_attention)
        mlp_apply(&approach->mlp, in, row_scales, out);
    else if (approach->input == INPUT_INNER)
        attention_apply(&approach->attention, in, block, out);
    else
        latent_apply(&approach->latent, in, out);
}
