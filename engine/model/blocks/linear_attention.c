/* Token mixers with a state in place of keys: Gated DeltaNet, KDA, Mamba-2 and LFM2's convolution.
 */
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"

enum { LARGEST_HEAD = 1 << 12, MOST_HEADS = 1 << 12, MOST_TAPS = 16 };

int op_convolve(struct sublayer_builder *b, int x, const char *name, const char *bias,
                const char *taps_key)
{
    int64_t channels = b->ops[x].width, taps = settings_size(b->settings, taps_key, 0);
    settings_require(b->settings, taps <= MOST_TAPS, "%s is over %d", taps_key, MOST_TAPS);
    return op_append(b, (struct op){OP_CONVOLVE,
                                    {x},
                                    .type = ELEMENT_F32,
                                    .weights = {{name, ROLE_CONVOLUTION, channels,
                                                 .taps = min64(taps, MOST_TAPS)},
                                                bare_tensor(bias, channels, 0)},
                                    .convolution = {1, true}});
}

static void check_heads(struct settings *settings, int64_t heads, int64_t key_heads, int64_t size)
{
    settings_require(settings, heads % key_heads == 0,
                     "linear attention's key heads, or groups, must divide its heads");
    settings_require(settings, heads <= MOST_HEADS && size <= LARGEST_HEAD,
                     "linear attention can have at most %d heads, of %d channels", MOST_HEADS,
                     LARGEST_HEAD);
}

/* `in` is all q, k and v; then the decays' inputs, and any betas'. */
static int op_scan(struct sublayer_builder *b, const int in[3], int64_t heads, int64_t key_heads,
                   int64_t size)
{
    struct op op = {OP_DELTA_RULE,
                    {in[0], in[1], in[2]},
                    b->ops[in[0]].width - 2 * key_heads * size,
                    ELEMENT_F32,
                    .weights = {{"A_log", ROLE_LOG_RATES, heads, .bare = true, .f32 = true},
                                {"dt_bias", ROLE_STEP_BIASES, b->ops[in[1]].width, .bare = true},
                                bare_tensor(in[2] ? NULL : "D", heads, 0)},
                    .heads = {.size = size, key_heads}};
    return op_append(b, op);
}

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
    int64_t values = heads * value_size;
    check_heads(settings, heads, key_heads, max64(size, value_size));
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
    x = op_convolve(b, in.qkv, "conv1d", NULL, "linear_conv_kernel_dim");
    x = op_scan(b, (const int[]){x, in.a, in.b}, heads, key_heads, size);
    x = op_norm_heads(b, x, "norm", ROLE_STATE_NORM, value_size);
    b->ops[x].norm.offset = 0; /* unlike the model's other norms */
    x = op_gate(b, in.z, x, sigmoid ? ACTIVATION_SIGMOID : ACTIVATION_SILU);
    return op_linear(b, x, "out_proj", QUENCH_ROLE_O, b->decoder->hidden_size);
}

/* Kimi's delta attention. Publishers keep all of it. */
int kda_block(struct sublayer_builder *b, int x)
{
    static const char *const names[3][2] = {
        {"q_proj", "q_conv1d"}, {"k_proj", "k_conv1d"}, {"v_proj", "v_conv1d"}};
    struct settings *settings = b->settings;
    int64_t heads = settings_size(settings, "linear_num_heads", 0),
            size = settings_size(settings, "linear_head_dim", 0), width = heads * size;
    check_heads(settings, heads, heads, size);
    b->parent = "self_attn";
    struct op join = {OP_JOIN, .width = 3 * width, ELEMENT_F32};
    for (int i = 0; i < 3; i++)
        join.in[i] = op_convolve(b, op_linear(b, x, names[i][0], QUENCH_ROLE_Q + i, width),
                                 names[i][1], NULL, "linear_conv_kernel_dim");
    int betas = op_linear(b, x, "b_proj", QUENCH_ROLE_BETA, heads);
    bool full_rank = settings_flag(settings, "use_full_rank_gate", false);
    int decays = op_kept_linear(b, x, "f_a_proj", size);
    int gate = op_kept_linear(b, x, full_rank ? "g_proj" : "g_a_proj", full_rank ? width : size);
    decays = op_kept_linear(b, op_convert(b, decays, ELEMENT_BF16), "f_b_proj", width);
    if (!full_rank)
        gate = op_kept_linear(b, op_convert(b, gate, ELEMENT_BF16), "g_b_proj", width);
    x = op_scan(b, (const int[]){op_append(b, join), decays, betas}, heads, heads, size);
    const json_t *bound = json_object_get(settings->values, "linear_lower_bound");
    settings_require(settings, json_is_null(bound) || json_number_value(bound) < 0,
                     "the gates' lower bound must be negative");
    b->ops[x].heads.lower_bound = (float)json_number_value(bound);
    b->ops[x].weights[0].padded = true; /* Kimi K3 stores 128 rates for its 96 heads */
    x = op_gate(b, gate, op_norm_heads(b, x, "o_norm", ROLE_STATE_NORM, size), ACTIVATION_SIGMOID);
    return op_linear(b, x, "o_proj", QUENCH_ROLE_O, b->decoder->hidden_size);
}

/* in_proj gives z, then u, B and C, which are convolved, then the steps. */
int mamba_block(struct sublayer_builder *b, int x)
{
    struct settings *settings = b->settings;
    int64_t heads = settings_size(settings, "mamba_num_heads", 0),
            head_size = settings_size(settings, "mamba_head_dim", 0);
    int64_t groups = settings_size(settings, "n_groups", 0),
            size = settings_size(settings, "ssm_state_size", 0);
    int64_t width = heads * head_size, keys = groups * size;
    check_heads(settings, heads, groups, max64(size, head_size));
    b->parent = "mixer";
    b->bias = settings_flag(settings, "use_bias", false);
    int all = op_linear(b, x, "in_proj", QUENCH_ROLE_QKV, 2 * (width + keys) + heads);
    x = op_convolve(b, op_slice(b, all, width, width + 2 * keys), "conv1d",
                    settings_flag(settings, "use_conv_bias", true) ? "conv1d.bias" : NULL,
                    "conv_kernel");
    struct op join = {OP_JOIN, .width = width + 2 * keys, ELEMENT_F32};
    for (int i = 0; i < 3; i++)
        join.in[i] =
            i < 2 ? op_slice(b, x, width + (1 - i) * keys, keys) : op_slice(b, x, 0, width);
    int steps = op_slice(b, all, 2 * (width + keys), heads);
    x = op_scan(b, (const int[]){op_append(b, join), steps, 0}, heads, groups, size);
    x = op_norm(b, op_activate(b, op_slice(b, all, 0, width), x, ACTIVATION_SILU), "norm",
                ROLE_STATE_NORM, ELEMENT_BF16);
    b->ops[x].norm.width = max64(width / groups, 1);
    return op_linear(b, x, "out_proj", QUENCH_ROLE_O, b->decoder->hidden_size);
}

/* in_proj gives B, C and u, and the result is C * convolution(B * u). */
int short_convolution_block(struct sublayer_builder *b, int x)
{
    int64_t width = b->decoder->hidden_size;
    b->parent = "conv";
    b->bias = settings_flag(b->settings, "conv_bias", false);
    int all = op_linear(b, x, "in_proj", QUENCH_ROLE_QKV, 3 * width), parts[3];
    for (int i = 0; i < 3; i++)
        parts[i] = op_slice(b, all, i * width, width);
    x = op_convolve(b, op_activate(b, parts[0], parts[2], ACTIVATION_NONE), "conv",
                    b->bias ? "conv.bias" : NULL, "conv_L_cache");
    b->ops[x].convolution.silu = false;
    return op_linear(b, op_gate(b, parts[1], x, ACTIVATION_NONE), "out_proj", QUENCH_ROLE_O, width);
}
