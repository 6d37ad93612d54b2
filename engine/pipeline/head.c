#include "engine/pipeline/head.h"

struct head head_open(struct model_state *model_state, struct arenas *arenas)
{
    struct forward *forward = &model_state->forward;
    const struct decoder *decoder = forward->decoder;
    struct head head = {.model_state = model_state,
                        .norm = norm_open(forward, arenas, decoder->final_norm)};
    head.projection = linear_open_as(forward, arenas, decoder->head, ELEMENT_BF16, true);
    head.normed = forward_buffer(forward, arenas, ELEMENT_BF16, decoder->hidden_size);
    head.logits = forward_buffer(forward, arenas, ELEMENT_F32, head.projection.weights.rows);
    forward->token_cost.values_per_token += (double)head.projection.rows;
    activations_count_transfers(&model_state->states, forward, 1);
    return head;
}

void head_load_block(struct head *head, struct block block)
{
    head->normed.rows = head->logits.rows = block_tokens(block);
    norm_apply(&head->norm,
               activations_load(&head->model_state->states, block.starts[0], head->normed.rows),
               head->normed);
}

struct matrix head_logits(const struct head *head, int64_t first_id)
{
    struct matrix logits = head->logits;
    logits.columns = logits.stride = min64(logits.columns, head->projection.rows - first_id);
    linear_apply(&head->projection, head->normed, first_id, logits);
    return logits;
}
