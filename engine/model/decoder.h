/*
 * A decoder as data. It is a list of sublayers: the embedding, each layer's attention, MLP and the
 * like, and the head. A sublayer is a short, straight list of operations. The model's tensors, the
 * stages of calibration, the costs and the forward pass are all derived from these lists.
 */
#ifndef QUENCH_MODEL_DECODER_H
#define QUENCH_MODEL_DECODER_H

#include "engine/model/rope.h"
#include "kernels/kernels.h"

enum { NONE = -1 };

/* The roles of small tensors go on from those of matrices. */
enum {
    ROLE_INPUT_NORM = QUENCH_ROLE_COUNT,
    ROLE_OUTPUT_NORM,
    ROLE_Q_NORM,
    ROLE_K_NORM,
    ROLE_Q_A_NORM,
    ROLE_KV_A_NORM,
    ROLE_SINKS, /* of attention, one for each head */
    ROLE_ROUTER_BIAS,
    ROLE_ROUTER_NORM,
    ROLE_EXPERT_SCALES,
    ROLE_HASH_ROUTES, /* the experts of each token id */
    ROLE_CONVOLUTION, /* of linear attention, with the next three */
    ROLE_LOG_RATES,
    ROLE_STEP_BIASES,
    ROLE_STATE_NORM,
    ROLE_DENSE_OUTPUT_NORM, /* where an MLP and experts work side by side */
    ROLE_EXPERTS_INPUT_NORM,
    ROLE_EXPERTS_OUTPUT_NORM,
    ROLE_LAYER_SCALE,
    ROLE_LAYER_PROJECTION_NORM,
    ROLE_EMBEDDING_NORM, /* of a prediction layer's two inputs */
    ROLE_HIDDEN_NORM,
    ROLE_FIRST_FACTOR, /* and the next such tensor of the sublayer: only their product counts */
    ROLE_SECOND_FACTOR,
};

/*
 * A matrix [rows, columns], which is a module of the model; or a tensor that is never quantized:
 * [rows], [rows, taps], or for a convolution [rows, 1, taps].
 */
struct weight {
    const char *name; /* below `parent`, without ".weight"; NULL if there is no such weight */
    int role;
    int64_t rows, columns, taps;
    bool bias;
    bool bare;          /* its name has no ".weight" */
    bool f32;           /* whatever the model's type is */
    bool kept;          /* a module that publishers keep in 16 bits */
    bool integers;      /* a tensor of them */
    bool padded;        /* a vector that may be stored with more elements behind it */
    int parts;          /* a table that is stored in so many modules, numbered behind its name */
    bool common;        /* to all layers, and so named outside them */
    const char *parent; /* below the layer; optional */
    const char *other_name;   /* optional: as transformers saves it again */
    const int64_t *constants; /* optional: the integers that config.json implies */
    enum quench_block block;
    int index; /* of the module or the tensor, once bound to a checkpoint */
};

/* Each gives a matrix with a row for each token. x, y and z are its inputs. */
enum op_kind {
    OP_NOTHING,
    /* The layer loop carries out these three. The weights of OP_EXPERTS: see forward/router.h. */
    OP_LOAD,    /* the state */
    OP_STORE,   /* state = x */
    OP_EXPERTS, /* state += experts(x), routed by the logits y; sigmoid(z) gates a shared expert */

    OP_EMBED,   /* scale * the weight's row for the token's id, from column `first` on */
    OP_LINEAR,  /* scale * (x W' + bias), for the rows of W from `first` on. If x is g times as wide
                   as W, each of its g parts has its own rows. */
    OP_PROJECT, /* x W' in f32, for a tensor that is no module */
    OP_NGRAMS,  /* the table's rows for the hashes of the token and those before it */
    OP_GATED,   /* activation(x Gate') * (x Up'); a single weight holds Gate above Up, or is Gate
                   alone */
    OP_GATE,    /* activation(x), times any y */
    OP_ADD,     /* x, added to `into` */
    OP_NORM,    /* RMS norm of each run of norm.width; the gain is offset + any weight */
    OP_CONVERT, /* scale * any weight [1] * x in the operation's type, within any limit */
    OP_SLICE,   /* columns of x from `first` on, where they lie */
    OP_HEADS,   /* of each head of x, `size` channels from `first` on, and then all of y */
    OP_JOIN,    /* x, y and z side by side */
    OP_ROPE,    /* rotates each head of x, from channel `first` on */
    OP_ATTENTION,  /* causal, of queries x, keys y and values z; then any mask and entries; any
                      weight is its sinks */
    OP_CONVOLVE,   /* causal, by channel; a second weight is the bias */
    OP_DELTA_RULE, /* of x, which is all q, all k and all v; y and z give decays and betas */
    /* These are the device operations of the same names, in kernels/mixers.h. */
    OP_LAYER_NORM,
    OP_POOL,
    OP_SELECT,
    OP_MIX,
    OP_HYPER_WEIGHTS,
    OP_AGREEMENT,
    OP_DEPTH_ATTENTION,
    OP_KIND_COUNT
};

struct attention {
    int64_t heads, kv_heads;
    int64_t head_size, value_size; /* latent attention: head_size counts the rotated part, last */
    int64_t window;                /* 0 for none */
    int64_t cached;                /* values that a server keeps for each token */
    float scale;
    int64_t ratio; /* tokens in each of its entries, if it has any */
};

struct rotation {
    const struct rope *table;
    int64_t head_size;
    bool query;
    bool adjacent; /* pairs channel 2i with 2i + 1, instead of i with i + r/2 */
    bool inverse;
    int64_t lag; /* a row turns as the one so many before it would */
};

/* As in select_op. */
struct key_selection {
    int64_t ratio, budget, local;
    bool by_block, tail;
    int64_t span;
};

enum { NGRAM_MOST_ORDERS = 8, NGRAM_MOST_HEADS = 64, NGRAM_MOST_TABLES = 8 };

/*
 * The heads are divided evenly among the orders from 2 up. One of order n reads the row
 * offset + (the XOR over j < n of token[t - j] * multipliers[j]) mod size. Tokens before the
 * sample, or before an end token, count as end tokens. Where the decoder has merged ids, those are
 * hashed instead, and the end token only stands for tokens before the sample.
 */
struct ngram_hash {
    int orders, heads;
    int64_t end_token, multipliers[NGRAM_MOST_ORDERS];
    int64_t sizes[NGRAM_MOST_HEADS], offsets[NGRAM_MOST_HEADS];
    int *modules; /* of the table's parts, once bound; NULL if it is one module */
};

enum { OP_MAX_INPUTS = 5, OP_MAX_WEIGHTS = 4, SUBLAYER_MAX_OPS = 64 };

/* A *value* is the number of the operation that gives it. Operation 0 does nothing, so 0 is none.
 */
struct op {
    enum op_kind kind;
    int in[OP_MAX_INPUTS];
    int64_t width;
    enum element type;
    bool by_position; /* its rows are `width` masks: see masked_width */
    int into; /* optional: the value that it overwrites, if that is in[0], or else is added to */
    float scale;
    int64_t first;
    struct weight weights[OP_MAX_WEIGHTS];
    union {
        int state;
        struct {
            float limit;
            enum activation activation;
            bool interleaved; /* a single weight has rows of Gate and Up in turn */
        };
        struct {
            int64_t width;
            float epsilon, offset;
        } norm;
        struct {
            int64_t size, count;
            float lower_bound;
        } heads; /* of the delta rule: its keys' */
        struct rotation rope;
        struct key_selection select;
        struct {
            int64_t width;
            bool diagonal;
        } mix;
        struct {
            int64_t streams;
            int iterations;
            float epsilon;
        } hyper;
        struct {
            int64_t dilation;
            bool silu;
        } convolution;
        struct attention attention;
    };
};

/* Of a value or a state, where no sample is over `longest`. */
static inline int64_t masked_width(int64_t width, bool by_position, int64_t longest)
{
    return by_position ? width * ((longest + MASK_BITS - 1) / MASK_BITS) : width;
}

/* A bit for each of a sublayer's operations. */
typedef uint64_t op_set;
#define OP_BIT(value) ((op_set)1 << (value))

struct sublayer {
    int layer; /* NONE for the embedding and the head */
    enum quench_block block;
    int op_count;
    struct op *ops;
    int module_offset; /* of a routed expert: its modules lie so far behind those in `ops` */
    /* With OP_EXPERTS. An expert loads its tokens' x, and what it stores is added to the state. */
    struct sublayer *routed, *shared; /* the first routed expert; optionally the shared one */
    int first_expert_module, modules_in_expert; /* the routed experts' lie one after another */
    struct ngram_hash *hash;                    /* with OP_NGRAMS */
};

/* The matrices that read one value, and so share a Hessian. */
struct stage {
    int input, first_op;
    int64_t width; /* of the matrices. An input that is wider is so many inputs side by side. */
    int module_count;
    int modules[SUBLAYER_MAX_OPS];
    /* The sublayer's last stage, if it is one matrix on the way to a state: o_proj, down_proj. */
    bool is_output;
};

/* What passes from one sublayer to another, for each token: the residual stream, shared keys. */
struct state_shape {
    enum element type;
    int64_t width;
    bool by_position;
};

enum { STATE_RESIDUAL, DECODER_MAX_STATES = 8 };

struct decoder {
    const struct family *family;
    int layer_count, sublayer_count, state_count;
    struct sublayer *sublayers;
    int *layer_starts; /* [layer_count + 1]: each layer's first sublayer, then the head's */
    struct state_shape states[DECODER_MAX_STATES];
    int embedding, head;                        /* modules */
    int tables[NGRAM_MOST_TABLES], table_count; /* the n-gram tables that are one module each */
    /* DeepSeek V4.1 hashes tokens that read alike as one. The ids come with the weights. */
    int64_t merged_count;
    int32_t *merged_ids; /* by token */

    int64_t hidden_size, vocabulary_size, max_positions;
    struct rope ropes[2]; /* the second is that of windowed layers, if they have their own */
    int rope_count;
    int64_t dense_positions; /* in samples no longer than this, an indexer hides nothing */
    struct routing routing;
    enum activation activation; /* of its MLPs */
    float embedding_scale, residual_scale;
    float logit_scale, logit_soft_cap; /* 0 for no cap */
};

void decoder_free(struct decoder *decoder);

/* `expert` is NONE outside the routed experts. */
typedef void weight_visitor(void *context, struct weight *weight, int layer, int expert);

/* In running order. Every routed expert is visited, each with the weights of the first. */
void sublayer_visit_weights(const struct decoder *decoder, const struct sublayer *sublayer,
                            weight_visitor *visit, void *context);

/* The module or tensor in that role, of the first expert if routed, or NONE. `layer` may be NONE.
 */
int decoder_find(const struct decoder *decoder, int layer, enum quench_block block, int role);
/* The layer's first operation of that kind, those of experts aside; or one of OP_NOTHING. */
const struct op *decoder_op(const struct decoder *decoder, int layer, enum op_kind kind);

/* The integers that config.json implies for that tensor, or NULL. */
const int64_t *decoder_constants(const struct decoder *decoder, int tensor);
/* The last sublayer with an operation of that kind, or NULL. */
const struct sublayer *decoder_last_with(const struct decoder *decoder, enum op_kind kind);

static inline const struct attention *decoder_attention(const struct decoder *decoder, int layer)
{
    return &decoder_op(decoder, layer, OP_ATTENTION)->attention;
}

static inline bool decoder_is_sparse(const struct decoder *decoder, int layer)
{
    return decoder_op(decoder, layer, OP_EXPERTS)->kind == OP_EXPERTS;
}

static inline int sublayer_module(const struct sublayer *sublayer, const struct weight *weight)
{
    return weight->name ? weight->index + sublayer->module_offset : NONE;
}

/* From one routed expert's modules to the next's. */
int decoder_expert_stride(const struct decoder *decoder, int layer);
/* `expert` is NONE for the shared one. */
struct sublayer sublayer_expert(const struct sublayer *sublayer, int expert);
op_set sublayer_ops(const struct sublayer *sublayer, enum op_kind kind);
/* The value of its first operation of that kind, or 0. */
int sublayer_find(const struct sublayer *sublayer, enum op_kind kind);
/* That operation, or one of OP_NOTHING. */
static inline const struct op *sublayer_op(const struct sublayer *sublayer, enum op_kind kind)
{
    return &sublayer->ops[sublayer_find(sublayer, kind)];
}

/* Moves `stage`, which starts as {0}, on to the next. False after the last. */
bool sublayer_next_stage(const struct sublayer *sublayer, struct stage *stage);
struct stage decoder_head_stage(const struct decoder *decoder);

#endif
