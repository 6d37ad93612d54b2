#include "engine/pipeline/layers.h"

#include <stddef.h>

#include "engine/pipeline/experts.h"

void layers_run_sublayer(struct model_state *model, struct arenas arenas, int index,
                         const struct layer_hooks *hooks)
{
    struct pass pass = {model, .sublayer = model->decoder->sublayers[index]};
    int experts = sublayer_find(&pass.sublayer, OP_EXPERTS);
    model->pipeline->position.layer = pass.sublayer.layer;
    if (experts) {
        stages_run(&pass, 1, arenas, hooks, 0, experts);
        experts_run(&pass, arenas, hooks, NULL);
    }
    stages_run(&pass, 1, arenas, hooks, experts, pass.sublayer.op_count);
}

void layers_run(struct model_state *model, struct arenas arenas)
{
    for (int i = 0; i < model->decoder->sublayer_count && arenas.worker->status == QUENCH_OK; i++)
        layers_run_sublayer(model, arenas, i, NULL);
}

void head_open(struct head *head, struct model_state *model, struct arenas *arenas)
{
    const struct decoder *decoder = model->decoder;
    head->pass = (struct pass){model, .sublayer = decoder->sublayers[decoder->sublayer_count - 1]};
    head->stage = decoder_head_stage(decoder);
    int input = head->stage.input;
    runner_open(&head->runner, &head->pass, arenas,
                (struct runner_goal){OP_BIT(input), .external = input});
    head->projection = linear_open(&model->forward, arenas, decoder->head, ELEMENT_BF16);
    head->logits =
        forward_buffer(&model->forward, arenas, ELEMENT_F32, head->projection.weights.rows);
    arenas->worker->cost.values_per_token += (double)head->projection.rows;
}

void head_load_input(struct head *head, const struct batch *batch, struct matrix input)
{
    runner_begin(&head->runner, batch, input);
    runner_value(&head->runner, head->stage.input);
}

struct matrix head_logits(const struct head *head, struct matrix input, int64_t first_id)
{
    struct matrix logits = matrix_rows(head->logits, 0, input.rows);
    logits.columns = logits.stride = min64(logits.columns, head->projection.rows - first_id);
    linear_apply(&head->projection, first_id, (struct matmul_op){logits, input, .scale = 1});
    return logits;
}
