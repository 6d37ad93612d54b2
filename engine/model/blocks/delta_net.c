/* Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. */
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"

enum { LARGEST_HEAD = 1 << 12, MOST_HEADS = 1 << 12, MOST_TAPS = 16 };

struct projections {
    int qkv, z, a, b;
};

/* Qwen3-Next stores, for each key head, its q and k, its value heads' v and z; and their b and a.
 */
static struct projections project_by_key_head(struct sublayer_builder *b, int x, int64_t key_heads,
                                              int64_t size, int64_t heads, int64_t values)
{
    int64_t own_values = values / key_heads, own_heads = heads / key_heads;
    int all = op_linear(b, x, "in_proj_qkvz", QUENCH_ROLE_QKV, 2 * (key_heads * size + values));
    int gates = op_linear(b, x, "in_proj_ba", QUENCH_ROLE_BETA, 2 * heads);
    struct op join = {OP_JOIN, .width = 2 * key_heads * size + values, ELEMENT_F32};
    for (int i = 0; i < 3; i++)
        join.in[i] = op_heads(b, all, key_heads, i * size, i < 2 ? size : own_values, 0);
    struct projections result = {.qkv = op_append(b, join)};
    result.z = op_heads(b, all, key_heads, 2 * size + own_values, own_values, 0);
    result.b = op_heads(b, gates, key_heads, 0, own_heads, 0);
    result.a = op_heads(b, gates, key_heads, own_heads, own_heads, 0);
    return result;
}

int delta_net_block(struct sublayer_builder *b, int x)
{
    struct settings *settings = b->settings;
    int64_t key_heads = settings_size(settings, "linear_num_key_heads", 0),
            heads = settings_size(settings, "linear_num_value_heads", 0);
    int64_t size = settings_size(settings, "linear_key_head_dim", 0),
            value_size = settings_size(settings, "linear_value_head_dim", 0);
    int64_t taps = settings_size(settings, "linear_conv_kernel_dim", 0),
            values = heads * value_size;
    settings_require(settings, heads % key_heads == 0,
                     "linear_num_key_heads must divide linear_num_value_heads");
    settings_require(settings,
                     heads <= MOST_HEADS && max64(size, value_size) <= LARGEST_HEAD &&
                         taps <= MOST_TAPS,
                     "linear attention can have at most %d heads, of %d channels, and %d taps",
                     MOST_HEADS, LARGEST_HEAD, MOST_TAPS);
    const char *gate = settings_text(settings, settings->values, "output_gate_type", "silu");
    bool sigmoid = strcmp(gate, "sigmoid") == 0;
    if (b->decoder->activation != ACTIVATION_SILU ||
        (!sigmoid && strcmp(gate, "silu") != 0 && strcmp(gate, "swish") != 0))
        settings_lack(settings, "linear attention with this activation");

    struct projections in;
    b->parent = "linear_attn";
    if (b->family->fused_qkvz) {
        in = project_by_key_head(b, x, key_heads, size, heads, values);
    } else {
        in.qkv = op_linear(b, x, "in_proj_qkv", QUENCH_ROLE_QKV, 2 * key_heads * size + values);
        in.z = op_linear(b, x, "in_proj_z", QUENCH_ROLE_ATTENTION_GATE, values);
        in.b = op_linear(b, x, "in_proj_b", QUENCH_ROLE_BETA, heads);
        in.a = op_linear(b, x, "in_proj_a", QUENCH_ROLE_ALPHA, heads);
    }
    x = op_append(b, (struct op){OP_CONVOLVE,
                                 {in.qkv},
                                 .type = ELEMENT_F32,
                                 .weights = {{"conv1d", ROLE_CONVOLUTION, b->ops[in.qkv].width,
                                              .taps = taps}}});
    x = op_append(
        b, (struct op){OP_DELTA_RULE,
                       {x, in.a, in.b},
                       values,
                       ELEMENT_F32,
                       .weights = {{"A_log", ROLE_LOG_RATES, heads, .bare = true, .f32 = true},
                                   {"dt_bias", ROLE_STEP_BIASES, heads, .bare = true}},
                       .heads = {size, key_heads}});
    x = op_norm_heads(b, x, "norm", ROLE_STATE_NORM, value_size);
    b->ops[x].norm.offset = 0; /* unlike the model's other norms */
    x = op_gate(b, in.z, x, sigmoid ? ACTIVATION_SIGMOID : ACTIVATION_SILU);
    return op_linear(b, x, "out_proj", QUENCH_ROLE_O, b->decoder->hidden_size);
}
