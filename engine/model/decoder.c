#include "engine/model/decoder.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/base/numbers.h"

static void sublayer_free(struct sublayer *sublayer)
{
    if (sublayer)
        free(sublayer->ops);
    free(sublayer);
}

void decoder_free(struct decoder *decoder)
{
    if (!decoder)
        return;
    for (int i = 0; i < decoder->sublayer_count; i++) {
        sublayer_free(decoder->sublayers[i].routed);
        sublayer_free(decoder->sublayers[i].shared);
        free(decoder->sublayers[i].ops);
        if (decoder->sublayers[i].hash)
            free(decoder->sublayers[i].hash->modules);
        free(decoder->sublayers[i].hash);
    }
    for (int i = 0; i < COUNT_OF(decoder->ropes); i++) {
        free(decoder->ropes[i].frequencies);
        free(decoder->ropes[i].long_frequencies);
    }
    free(decoder->sublayers);
    free(decoder->layer_starts);
    free(decoder->merged_ids);
    free(decoder);
}

/* As torch.chunk cuts it. */
static struct weight weight_part(const struct weight *table, int part, char name[64])
{
    struct weight own = *table;
    int64_t each = divide_up(table->rows, table->parts);
    snprintf(name, 64, "%s%d", table->name, part);
    own.name = name;
    own.rows = min64(each, table->rows - part * each);
    return own;
}

static void visit_weight(const struct sublayer *sublayer, struct weight *weight, int expert,
                         weight_visitor *visit, void *context)
{
    if (!weight->parts)
        visit(context, weight, sublayer->layer, expert);
    for (int part = 0; part < weight->parts; part++) {
        char name[64];
        struct weight own = weight_part(weight, part, name);
        own.index = sublayer->hash->modules[part];
        if (own.rows > 0)
            visit(context, &own, sublayer->layer, expert);
        if (own.index != sublayer->hash->modules[part])
            sublayer->hash->modules[part] = own.index;
    }
}

static void visit_ops(const struct sublayer *sublayer, int expert, weight_visitor *visit,
                      void *context)
{
    for (int i = 1; sublayer && i < sublayer->op_count; i++)
        for (int k = 0; k < OP_MAX_WEIGHTS && sublayer->ops[i].weights[k].name; k++)
            visit_weight(sublayer, &sublayer->ops[i].weights[k], expert, visit, context);
}

void sublayer_visit_weights(const struct decoder *decoder, const struct sublayer *sublayer,
                            weight_visitor *visit, void *context)
{
    visit_ops(sublayer, NONE, visit, context);
    for (int expert = 0; sublayer->routed && expert < decoder->routing.expert_count; expert++)
        visit_ops(sublayer->routed, expert, visit, context);
    visit_ops(sublayer->shared, NONE, visit, context);
}

/* The sublayers of a layer. Those outside the layers count as the head's. */
static const struct sublayer *layer_range(const struct decoder *decoder, int layer,
                                          const struct sublayer **end)
{
    bool outside = layer == NONE || layer >= decoder->layer_count;
    const int *start = &decoder->layer_starts[outside ? decoder->layer_count : layer];
    *end = decoder->sublayers + (outside ? decoder->sublayer_count : start[1]);
    return decoder->sublayers + *start;
}

static void match_role(void *context, struct weight *weight, int layer, int expert)
{
    struct weight *wanted = context;
    (void)layer, (void)expert;
    if (weight->block == wanted->block && weight->role == wanted->role)
        wanted->index = weight->index;
}

const int64_t *decoder_constants(const struct decoder *decoder, int tensor)
{
    for (int i = 0; i < decoder->sublayer_count; i++) {
        const struct weight *weights = sublayer_op(&decoder->sublayers[i], OP_NGRAMS)->weights;
        for (int k = 0; k < OP_MAX_WEIGHTS; k++)
            if (weights[k].constants && weights[k].index == tensor)
                return weights[k].constants;
    }
    return NULL;
}

int decoder_find(const struct decoder *decoder, int layer, enum quench_block block, int role)
{
    if (role == QUENCH_ROLE_EMBEDDING)
        return decoder->embedding;
    struct weight wanted = {.role = role, .block = block, .index = NONE};
    for (const struct sublayer *end, *at = layer_range(decoder, layer, &end); at < end; at++) {
        visit_ops(block == QUENCH_BLOCK_EXPERTS ? at->routed : at, NONE, match_role, &wanted);
        visit_ops(at->shared, NONE, match_role, &wanted);
    }
    return wanted.index;
}

const struct op *decoder_op(const struct decoder *decoder, int layer, enum op_kind kind)
{
    for (const struct sublayer *end, *at = layer_range(decoder, layer, &end); at < end; at++)
        if (sublayer_find(at, kind))
            return &at->ops[sublayer_find(at, kind)];
    return decoder->sublayers->ops;
}

const struct sublayer *decoder_last_with(const struct decoder *decoder, enum op_kind kind)
{
    for (int i = decoder->sublayer_count - 1; i >= 0; i--)
        if (sublayer_find(&decoder->sublayers[i], kind))
            return &decoder->sublayers[i];
    return NULL;
}

struct sublayer sublayer_expert(const struct sublayer *sublayer, int expert)
{
    struct sublayer result = *(expert == NONE ? sublayer->shared : sublayer->routed);
    result.module_offset = expert == NONE ? 0 : expert * sublayer->modules_in_expert;
    return result;
}

int decoder_expert_stride(const struct decoder *decoder, int layer)
{
    const struct sublayer *end, *at = layer_range(decoder, layer, &end);
    while (at < end && !at->routed)
        at++;
    return at < end ? at->modules_in_expert : 0;
}

op_set sublayer_ops(const struct sublayer *sublayer, enum op_kind kind)
{
    op_set set = 0;
    for (int i = 1; i < sublayer->op_count; i++)
        set |= sublayer->ops[i].kind == kind ? OP_BIT(i) : 0;
    return set;
}

int sublayer_find(const struct sublayer *sublayer, enum op_kind kind)
{
    op_set set = sublayer_ops(sublayer, kind);
    return set ? __builtin_ctzll(set) : 0;
}

/* The input of an operation whose matrices can be quantized, or 0. Routers work in f32, and cannot.
 */
static int quantizable_input(const struct sublayer *sublayer, int value)
{
    const struct op *op = &sublayer->ops[value];
    return op->weights[0].columns && sublayer->ops[op->in[0]].type == ELEMENT_BF16 ? op->in[0] : 0;
}

/* The first operation behind `after` that is also the first to read its input; or 0. */
static int next_stage_op(const struct sublayer *sublayer, int after)
{
    op_set read = OP_BIT(0);
    for (int i = 1; i < sublayer->op_count; i++) {
        op_set input = OP_BIT(quantizable_input(sublayer, i));
        if (i > after && !(read & input))
            return i;
        read |= input;
    }
    return 0;
}

bool sublayer_next_stage(const struct sublayer *sublayer, struct stage *stage)
{
    int first = stage->first_op = next_stage_op(sublayer, stage->first_op);
    if (!first)
        return false;
    stage->input = sublayer->ops[first].in[0];
    stage->width = sublayer->ops[first].weights[0].columns;
    stage->module_count = 0;
    for (int i = first; i < sublayer->op_count; i++) {
        const struct weight *weights = sublayer->ops[i].weights;
        for (int k = 0; k < OP_MAX_WEIGHTS && quantizable_input(sublayer, i) == stage->input &&
                        weights[k].name;
             k++) {
            assert(stage->module_count < COUNT_OF(stage->modules));
            stage->modules[stage->module_count++] = sublayer_module(sublayer, &weights[k]);
        }
    }
    stage->is_output = stage->module_count == 1 && sublayer->ops[first].kind == OP_LINEAR &&
                       !next_stage_op(sublayer, first) && sublayer_find(sublayer, OP_STORE) &&
                       first > sublayer_find(sublayer, OP_EXPERTS);
    return true;
}

struct stage decoder_head_stage(const struct decoder *decoder)
{
    struct stage stage = {0};
    while (sublayer_next_stage(&decoder->sublayers[decoder->sublayer_count - 1], &stage) &&
           stage.modules[0] != decoder->head)
        continue;
    return stage;
}
