/*
 * The device operations of models beyond Llama's kind: linear and sparse attention, and a residual
 * of several streams. T is tokens, and all matrices are f32. kernels.h includes this.
 */
#ifndef QUENCH_KERNELS_MIXERS_H
#define QUENCH_KERNELS_MIXERS_H

/* out[t] = bias + the sum over i of kernel[taps - 1 - i] * in[t - i * dilation], inside each
 * sample. */
struct convolve_op {
    struct matrix out, in;   /* [T, C]; not the same matrix */
    struct matrix kernel;    /* [taps, C] */
    struct buffer positions; /* i32 [T]: each token's place in its sample */
    struct buffer bias;      /* [C], optional */
    int64_t dilation;
    bool silu; /* is applied last */
};

/*
 * The gated delta rule. Each head has a state S [d, dv], which is 0 at a sample's start, and reads
 * key head h / (heads / key_heads). With step = softplus(a + bias), and q and k made of length 1:
 *   S = exp(-exp(log_rate) step) S;   S += sigmoid(b) k' (v - k S);   out = q S / sqrt(d)
 * KDA has an `a` for each row of S. With a lower bound its decay is instead
 *   exp(lower_bound * sigmoid(exp(log_rate) (a + bias))).
 * Without b it is Mamba-2's scan, with q = C and k = B as they are:
 *   S += step k' v;   out = q S + skip v
 */
struct delta_rule_op {
    struct matrix out, v;            /* [T, heads * dv] */
    struct matrix q, k;              /* [T, key_heads * d] */
    struct matrix a, b;              /* [T, heads] or [T, heads * d]; [T, heads], optional */
    struct buffer log_rates, biases; /* [heads]; as wide as a */
    struct buffer starts;            /* as of attention_op */
    int64_t samples, key_heads, heads;
    struct buffer skips; /* [heads], optional */
    float lower_bound;   /* negative, or 0 for none */
};

/* out = gain * (in - mean) / sqrt(variance + epsilon) + bias */
struct layer_norm_op {
    struct matrix out, in; /* may be the same matrix */
    struct buffer gain, bias;
    float epsilon;
};

/*
 * Pools each complete group of `ratio` tokens into the row of its last; other rows are 0. Members
 * are weighted, channel by channel, by the softmax of gate + bias. If `in` is twice as wide as
 * `out`, they are the first halves of the group before and the second halves of this one.
 */
struct pool_op {
    struct matrix out, in;
    struct matrix gates;     /* as `in`; optional */
    struct matrix biases;    /* [ratio, in.columns], by place in the group; optional */
    struct buffer positions; /* as of convolve_op */
    int64_t ratio;
};

/* A mask has a bit for each position of a sample, this many in each float, as a whole number. */
enum { MASK_BITS = 16 };

/*
 * An indexer's choice, as in DeepSeek's sparse attention: each query sees the `budget` groups of
 * `ratio` tokens that score highest. A complete group has its key in its last row, and scores the
 * sum over heads of weight * relu(q . k). With `by_block`, as in MiniMax M3, each head has a mask
 * of its own, and a group scores the largest q . k among its tokens up to the query.
 *
 * DeepSeek V4.1 chooses in two steps. With a `span`, the budget counts blocks of so many groups,
 * each scored by its best, and the last block is always chosen. That mask is `candidates` to later
 * ones.
 */
struct select_op {
    struct matrix mask;    /* out: [T, masks * words], where words * MASK_BITS >= longest */
    struct matrix q, k;    /* [T, heads * d] and [T, d] */
    struct matrix weights; /* [T, heads], optional */
    struct buffer starts;  /* as of attention_op, with the next two */
    int64_t samples, longest;
    int64_t ratio, budget;
    int64_t local; /* by_block: so many of the last groups are always chosen */
    bool by_block;
    bool tail;                  /* the incomplete group is seen too */
    const int32_t *host_starts; /* as of attention_op */
    int64_t span;               /* optional; not with `by_block` or `tail` */
    struct matrix candidates;   /* optional, and not by block: groups that it hides score lowest */
};

/*
 * Attention in which a mask hides keys; the heads are divided evenly among its masks. With
 * `entries`, as in DeepSeek V4, a query also sees each complete group of `ratio` tokens as one key
 * and value, in the group's last row, and the mask hides only those.
 */
struct sparse_attention_op {
    struct attention_op dense;
    struct matrix mask, entries; /* either is optional */
    int64_t masks, ratio;
};

/* Over streams of `width` columns: out[j] (+)= scale * the sum over i of weights[i][j] * in[i]. */
struct mix_op {
    struct matrix out, in; /* not the same matrix */
    struct matrix weights; /* [T, streams in * streams out]; none means 1 */
    int64_t width;
    float scale;
    bool accumulate;
    bool diagonal; /* out[j] takes in[j] only, and `weights` is [T, streams] */
};

/*
 * The weights of manifold-constrained hyper-connections (mHC) over n streams. `in` has n, n and
 * n * n logits, or only the first n. Each part x becomes scale * x + base, and then in turn:
 * sigmoid + epsilon; 2 sigmoid; and a softmax by rows, made doubly stochastic by Sinkhorn's method.
 */
struct hyper_weights_op {
    struct matrix out, in;
    struct buffer bases, scales; /* as wide as `in`; one for each part */
    int64_t streams;
    int iterations;
    float epsilon;
};

/* For each stream, with g = a . b / sqrt(its width): out = sigmoid(sign(g) sqrt(|g|)). */
struct agreement_op {
    struct matrix out; /* [T, streams] */
    struct matrix a, b;
};

enum { DEPTH_MOST_VECTORS = 32 };

/*
 * Kimi K3's attention over depth: out = the sum of a token's stored vectors and its running one,
 * weighted by the softmax of their scores. A vector v scores rms(v) . (gain * query).
 */
struct depth_attention_op {
    struct matrix out, running; /* [T, H] */
    struct matrix stored;       /* bf16 [T, n * H], with n from 0 to DEPTH_MOST_VECTORS - 1 */
    struct buffer gain, query;  /* [H] */
    float epsilon;
};

#endif
