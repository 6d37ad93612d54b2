#include "engine/model/blocks/builder.h"

#include <assert.h>
#include <string.h>

#include "engine/base/memory.h"

void builder_begin(struct sublayer_builder *b, struct architecture *architecture, int layer,
                   enum quench_block block)
{
    *b = (struct sublayer_builder){
        architecture,          architecture->family,          &architecture->settings,
        architecture->decoder, {layer, block, .op_count = 1}, .block = block};
}

/* Whether or not it succeeds, `to` owns what the sublayer does. */
static void move_out(struct sublayer_builder *b, struct sublayer *to)
{
    *to = b->sublayer;
    to->ops = NEW(struct op, to->op_count);
    if (to->ops)
        memcpy(to->ops, b->ops, (size_t)to->op_count * sizeof *to->ops);
    settings_require_memory(b->settings, to->ops);
    b->architecture->decoder_bytes += (to->op_count + 1) * (int64_t)sizeof *to->ops;
}

void builder_end(struct sublayer_builder *b)
{
    assert(b->decoder->sublayer_count < b->architecture->sublayer_capacity);
    move_out(b, &b->decoder->sublayers[b->decoder->sublayer_count++]);
}

struct sublayer *builder_end_expert(struct sublayer_builder *b)
{
    struct sublayer *expert = NEW(struct sublayer, 1);
    if (expert)
        move_out(b, expert);
    settings_require_memory(b->settings, expert);
    return expert;
}

int op_append(struct sublayer_builder *b, struct op op)
{
    int value = b->sublayer.op_count++;
    assert(value < SUBLAYER_MAX_OPS);
    for (int i = 1; i < value; i++) /* nothing reads a value that has been overwritten */
        for (int k = 0; k < OP_MAX_INPUTS; k++)
            assert(!op.in[k] || b->ops[i].into != op.in[k]);
    op.width = op.width ? op.width : b->ops[op.in[0]].width;
    op.type = op.into ? b->ops[op.into].type : op.type;
    op.scale = op.scale != 0 ? op.scale : 1;
    for (struct weight *weight = op.weights; weight < op.weights + OP_MAX_WEIGHTS && weight->name;
         weight++) {
        weight->parent = weight->parent ? weight->parent : b->parent;
        weight->block = weight->common ? QUENCH_BLOCK_NONE : b->block;
        weight->bias = b->bias && weight->columns;
        weight->index = NONE;
    }
    b->ops[value] = op;
    return value;
}

int builder_state(struct sublayer_builder *b, int *number, enum element type, int64_t width)
{
    if (!*number) {
        assert(b->decoder->state_count < DECODER_MAX_STATES);
        b->decoder->states[ *number = b->decoder->state_count++] =
            (struct state_shape){type, .width = width};
    }
    return *number;
}

int op_load(struct sublayer_builder *b, int state)
{
    struct state_shape shape = b->decoder->states[state];
    return op_append(b, (struct op){OP_LOAD, .width = shape.width, shape.type, shape.by_position,
                                    .state = state});
}

void op_store(struct sublayer_builder *b, int state, int x)
{
    op_append(b, (struct op){OP_STORE, {x}, .state = state});
}

int op_linear(struct sublayer_builder *b, int x, const char *name, enum quench_role role,
              int64_t rows)
{
    return op_append(
        b,
        (struct op){
            OP_LINEAR, {x}, rows, ELEMENT_F32, .weights = {{name, role, rows, b->ops[x].width}}});
}

int op_kept_linear(struct sublayer_builder *b, int x, const char *name, int64_t rows)
{
    x = op_linear(b, x, name, QUENCH_ROLE_OTHER, rows);
    b->ops[x].weights[0].kept = true;
    return x;
}

int op_project(struct sublayer_builder *b, int x, const char *name, int64_t rows)
{
    return op_append(b, (struct op){OP_PROJECT,
                                    {x},
                                    rows,
                                    ELEMENT_F32,
                                    .weights = {bare_tensor(name, rows, b->ops[x].width)}});
}

static int add_norm(struct sublayer_builder *b, struct op op)
{
    op.norm.epsilon = settings_scalar(b->settings, "rms_norm_eps", 1e-6);
    op.norm.offset = b->family->gain_offset ? 1 : 0;
    op.norm.width = op.weights[0].rows;
    return op_append(b, op);
}

int op_norm(struct sublayer_builder *b, int x, const char *name, int role, enum element type)
{
    return add_norm(
        b, (struct op){OP_NORM, {x}, .type = type, .weights = {{name, role, b->ops[x].width}}});
}

int op_norm_heads(struct sublayer_builder *b, int x, const char *name, int role, int64_t width)
{
    x = add_norm(b, (struct op){OP_NORM, {x}, .into = x, .weights = {{name, role, width}}});
    b->ops[x].norm.offset = name ? b->ops[x].norm.offset : 1;
    return x;
}

int op_norm_plain(struct sublayer_builder *b, int x, int64_t width, float gain)
{
    int normed = add_norm(b, (struct op){OP_NORM, {x}, .type = ELEMENT_F32});
    b->ops[normed].norm.width = width;
    b->ops[normed].norm.offset = gain;
    return normed;
}

int op_gate(struct sublayer_builder *b, int gate, int x, enum activation activation)
{
    x = !x || b->ops[x].type == ELEMENT_F32 ? x : op_convert(b, x, ELEMENT_F32);
    return op_append(
        b, (struct op){OP_GATE, {gate, x}, .type = ELEMENT_BF16, .activation = activation});
}

int op_activate(struct sublayer_builder *b, int gate, int x, enum activation activation)
{
    x = op_gate(b, gate, x, activation);
    b->ops[x].type = ELEMENT_F32;
    return x;
}

int op_rope(struct sublayer_builder *b, int x, int64_t first, struct rotation rotation)
{
    return op_append(b, (struct op){OP_ROPE, {x}, .into = x, .first = first, .rope = rotation});
}

int op_convert(struct sublayer_builder *b, int x, enum element type)
{
    return op_append(b, (struct op){OP_CONVERT, {x}, .type = type});
}

int op_slice(struct sublayer_builder *b, int x, int64_t first, int64_t width)
{
    return op_append(b, (struct op){OP_SLICE, {x}, width, b->ops[x].type, .first = first});
}

int op_heads(struct sublayer_builder *b, int x, int64_t heads, int64_t first, int64_t size,
             int shared)
{
    return op_append(b, (struct op){OP_HEADS,
                                    {x, shared},
                                    heads * (size + b->ops[shared].width),
                                    ELEMENT_F32,
                                    .first = first,
                                    .heads = {size, heads}});
}

int op_add_residual(struct sublayer_builder *b, int residual, int x, const char *norm)
{
    b->parent = NULL;
    if (norm) {
        x = op_norm(b, x, norm, ROLE_OUTPUT_NORM, ELEMENT_F32);
        b->ops[x].norm.epsilon =
            settings_scalar(b->settings, "post_norm_eps", b->ops[x].norm.epsilon);
    } else {
        b->ops[x].scale = b->decoder->residual_scale;
    }
    b->ops[x].into = residual;
    return x;
}
