/*
 * How a block reads the residual and adds to it: one stream, mHC's, Qwen4's gated streams, or Kimi
 * K3's attention over depth.
 */
#include "engine/base/numbers.h"
#include "engine/model/blocks/builder.h"

enum { MOST_STREAMS = 16, MOST_SINKHORN_ITERATIONS = 1000 };

int64_t residual_streams(struct architecture *architecture)
{
    struct settings *settings = &architecture->settings;
    int64_t count = settings_size(settings, "hc_mult", settings_size(settings, "hc_count", 1));
    settings_require(settings, count <= MOST_STREAMS, "there can be at most %d residual streams",
                     MOST_STREAMS);
    return count <= MOST_STREAMS ? count : 1;
}

int op_mix(struct sublayer_builder *b, int x, int weights, int64_t streams, float scale)
{
    int64_t hidden = b->decoder->hidden_size;
    return op_append(b, (struct op){OP_MIX,
                                    {x, weights},
                                    streams * hidden,
                                    ELEMENT_F32,
                                    .scale = scale,
                                    .mix = {.width = hidden}});
}

int op_norm_streams(struct sublayer_builder *b, int x, const char *name)
{
    int normed = op_norm(b, x, name, QUENCH_ROLE_OTHER, ELEMENT_F32);
    b->ops[normed].norm.width = b->decoder->hidden_size;
    return normed;
}

/* Of attention, of the MLP, and of the head. */
static int site(const struct sublayer_builder *b)
{
    return b->sublayer.layer == NONE ? 2 : b->sublayer.block != QUENCH_BLOCK_ATTENTION;
}

/*
 * The weights by which the block before would have read the streams; the first block takes stream
 * 0. There are two states, so that no sublayer changes the one that it reads.
 */
static int read_lagged(struct sublayer_builder *b, int streams)
{
    int state = b->architecture->lagged_states[site(b) != 1];
    return state ? op_mix(b, streams, op_load(b, state), 1, 1)
                 : op_slice(b, streams, 0, b->decoder->hidden_size);
}

static int read_hyper_connection(struct sublayer_builder *b, struct residual *residual)
{
    static const char *const names[][3] = {{"hc_attn_fn", "hc_attn_base", "hc_attn_scale"},
                                           {"hc_ffn_fn", "hc_ffn_base", "hc_ffn_scale"},
                                           {"hc_head_fn", "hc_head_base", "hc_head_scale"}};
    const char *const *name = names[site(b)];
    int x = residual->streams;
    int64_t n = residual_streams(b->architecture), all = b->ops[x].width;
    bool last = b->sublayer.layer == NONE;
    if (last && b->family->mean_of_streams)
        return op_mix(b, x, 0, 1, 1 / (float)n);
    if (last && b->family->lagged_streams)
        return read_lagged(b, x);
    int64_t count = last ? n : (2 + n) * n,
            iterations = settings_size(b->settings, "hc_sinkhorn_iters", 0);
    settings_require(b->settings, iterations <= MOST_SINKHORN_ITERATIONS,
                     "hc_sinkhorn_iters is too large");
    int logits = op_project(b, op_norm_plain(b, x, all, 1), name[0], count);
    int weights = op_append(
        b, (struct op){
               OP_HYPER_WEIGHTS,
               {logits},
               .type = ELEMENT_F32,
               .weights = {bare_tensor(name[1], count, 0), bare_tensor(name[2], last ? 1 : 3, 0)},
               .hyper = {n, (int)iterations, settings_scalar(b->settings, "hc_eps", 0)}});
    if (last) {
        b->ops[logits].weights[0].other_name = "hc_head.hc_fn";
        b->ops[weights].weights[0].other_name = "hc_head.hc_base";
        b->ops[weights].weights[1].other_name = "hc_head.hc_scale";
    } else {
        residual->shares = op_slice(b, weights, n, n);
        residual->mixing = op_slice(b, weights, 2 * n, n * n);
    }
    weights = op_slice(b, weights, 0, n);
    if (!b->family->lagged_streams)
        return op_mix(b, x, weights, 1, 1);
    op_store(b, builder_state(b, &b->architecture->lagged_states[site(b)], ELEMENT_F32, n),
             weights);
    return read_lagged(b, x);
}

static int read_gated_streams(struct sublayer_builder *b, struct residual *residual)
{
    static const char *const parents[] = {"attn_hyper_connection", "mlp_hyper_connection",
                                          "hyper_connection_mixer"};
    int64_t n = residual_streams(b->architecture);
    b->parent = parents[site(b)];
    int normed = op_norm_streams(b, residual->streams, "hc_norm"),
        input = op_convert(b, normed, ELEMENT_BF16);
    int down = op_kept_linear(b, input, "input_mix_weight_down",
                              settings_size(b->settings, "hc_lowrank", 0));
    b->ops[down].scale = 1 / (float)n;
    if (b->sublayer.layer != NONE) {
        int logits = op_kept_linear(b, input, "block_inject_weight", n);
        b->ops[logits].scale = 1 / (float)n;
        residual->shares = op_activate(b, logits, 0, ACTIVATION_SIGMOID);
    }
    int up = op_kept_linear(b, op_gate(b, down, 0, ACTIVATION_SILU), "input_mix_weight_up",
                            b->ops[normed].width);
    b->parent = NULL;
    return op_mix(b, op_activate(b, up, normed, ACTIVATION_SIGMOID), 0, 1, 1 / (float)n);
}

/* Puts the residual x behind the `count` vectors in `all`. The first fills every place. */
static void store_depth(struct sublayer_builder *b, int all, int x, int64_t count, int64_t most)
{
    int64_t hidden = b->decoder->hidden_size, rest = (most - count - 1) * hidden;
    int state = builder_state(b, &b->architecture->depth_state, ELEMENT_BF16, most * hidden);
    if (!count) {
        op_store(b, state, op_mix(b, x, 0, most, 1));
        return;
    }
    struct op join = {
        OP_JOIN, {op_slice(b, all, 0, count * hidden), x}, most * hidden, .type = ELEMENT_BF16};
    join.in[2] = rest ? op_slice(b, all, (count + 1) * hidden, rest) : 0;
    op_store(b, state, op_append(b, join));
}

/* The first of every `period` layers stores the residual, and its attention starts a new sum. */
static int read_depth(struct sublayer_builder *b, struct residual *residual)
{
    static const char *const names[][2] = {{"self_attention_res_norm", "self_attention_res_proj"},
                                           {"mlp_res_norm", "mlp_res_proj"},
                                           {"output_attn_res_norm", "output_attn_res_proj"}};
    int64_t period = settings_size(b->settings, "attn_res_block_size", 0);
    int64_t hidden = b->decoder->hidden_size, most = divide_up(b->decoder->layer_count, period);
    int64_t count = site(b) == 2 ? most : divide_up(b->sublayer.layer + site(b), period);
    if (most >= DEPTH_MOST_VECTORS)
        settings_lack(b->settings, "attention over more than %d vectors", DEPTH_MOST_VECTORS);
    int all = count ? op_load(b, b->architecture->depth_state) : 0;
    struct op op = {OP_DEPTH_ATTENTION,
                    {residual->streams, count ? op_slice(b, all, 0, count * hidden) : 0},
                    .type = ELEMENT_F32,
                    .weights = {{names[site(b)][0], ROLE_FIRST_FACTOR, .rows = hidden},
                                {names[site(b)][1], ROLE_SECOND_FACTOR, 1, .taps = hidden}},
                    .norm = {.epsilon = settings_scalar(b->settings, "rms_norm_eps", 0)}};
    int x = op_append(b, op);
    residual->restarts = site(b) == 0 && b->sublayer.layer % period == 0;
    if (residual->restarts)
        store_depth(b, all, residual->streams, count, most);
    return x;
}

int residual_read(struct sublayer_builder *b, struct residual *residual, const char *norm,
                  enum element type)
{
    *residual = (struct residual){.streams = op_load(b, STATE_RESIDUAL)};
    if (b->family->streams == STREAMS_GATED)
        return op_convert(b, read_gated_streams(b, residual), type);
    int x = b->family->streams == STREAMS_MHC                  ? read_hyper_connection(b, residual)
            : settings_has(b->settings, "attn_res_block_size") ? read_depth(b, residual)
                                                               : residual->streams;
    return op_norm(b, x, norm, ROLE_INPUT_NORM, type);
}

int residual_add(struct sublayer_builder *b, const struct residual *residual, int x,
                 const char *norm)
{
    if (b->family->streams == STREAMS_ONE)
        return op_add_residual(b, residual->restarts ? 0 : residual->streams, x, norm);
    int64_t n = residual_streams(b->architecture);
    int kept =
        residual->mixing ? op_mix(b, residual->streams, residual->mixing, n, 1) : residual->streams;
    x = op_mix(b, x, residual->shares, n, b->family->streams == STREAMS_GATED ? 2 : 1);
    b->ops[x].into = kept;
    return x;
}
