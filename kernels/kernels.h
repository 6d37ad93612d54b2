/*
 * The device interface. The engine holds addresses in a device's memory and never reads them:
 * data moves by upload and download. Operations are queued in order and work on whole matrices.
 * Their results depend on their arguments alone, never on the thread count or on addresses.
 */
#ifndef QUENCH_KERNELS_H
#define QUENCH_KERNELS_H

#include "engine/base/error.h"
#include "kernels/grid.h"
#include "kernels/input_grid.h"

/* {0} is "none" wherever a buffer is optional. */
struct buffer {
    uint64_t address;
};

/* Row-major, `stride` elements from one row to the next. */
struct matrix {
    struct buffer data;
    enum element type;
    int64_t rows, columns, stride;
};

static inline struct buffer buffer_at(struct buffer buffer, int64_t bytes)
{
    return (struct buffer){buffer.address + (uint64_t)bytes};
}

static inline struct matrix matrix_rows(struct matrix matrix, int64_t first, int64_t count)
{
    matrix.data = buffer_at(matrix.data, first * matrix.stride * element_bytes(matrix.type));
    matrix.rows = count;
    return matrix;
}

static inline struct matrix matrix_columns(struct matrix matrix, int64_t first, int64_t count)
{
    matrix.data = buffer_at(matrix.data, first * element_bytes(matrix.type));
    matrix.columns = count;
    return matrix;
}

/*
 * A Hessian of width n is an f32 [n, n] matrix of this stride. Its lower triangle, diagonal
 * included, holds X'X. The rest holds the Cholesky factor, so that factoring leaves X'X whole.
 */
static inline int64_t hessian_stride(int64_t width)
{
    return (width + 15) / 16 * 16 + 16;
}

/* ---- The forward pass. T is tokens. Activations are f32 or bf16 as stated. ---- */

/* out = clamp(scale * in, -limit, limit), between any two types; a limit of 0 means none. */
struct convert_op {
    struct matrix out, in; /* may be the same matrix */
    float scale, limit;
};

/* out (+)= scale * (in weights' + bias), summed in f32. */
struct matmul_op {
    struct matrix out;     /* f32 [T, N] */
    struct matrix in;      /* [T, K], bf16 or f32 */
    struct matrix weights; /* [N, K], of the same type */
    struct buffer bias;    /* f32 [N], optional */
    float scale;
    bool accumulate;
};

/* out = each input's nearest value on the grid. Any of f32 and bf16. */
struct round_inputs_op {
    struct matrix out, in; /* [T, K]; may be the same matrix */
    struct input_grid grid;
    struct buffer row_scales; /* f32 [T], optional: each row is rounded as if divided by its own */
};

/* peaks[t] = max(peaks[t], the largest magnitude in row t / row_scale[t]). NaN gives infinity. */
struct row_peaks_op {
    struct buffer peaks;      /* f32 [T] */
    struct matrix in;         /* f32 or bf16 */
    struct buffer row_scales; /* f32 [T], optional */
};

/* out (+)= gain * in / sqrt(mean(in^2) + epsilon), over each run of `width` columns. */
struct norm_op {
    struct matrix out;  /* f32 or bf16; may be `in` */
    struct matrix in;   /* f32 */
    struct buffer gain; /* f32 [width] */
    int64_t width;
    float epsilon;
    bool accumulate; /* f32 only */
};

/* Rotates table.columns channels of each head, from channel `first`, in place. */
struct rope_op {
    struct matrix heads;     /* f32 [T, head_count * head_size] */
    struct matrix table;     /* f32 [positions, r]: r/2 cosines, then r/2 sines */
    struct buffer positions; /* i32 [T]: each token's row of the table */
    int64_t head_size, first;
    bool adjacent; /* pairs 2i with 2i+1, instead of i with i + r/2 */
};

/* Causal softmax attention inside each sample. Query head h reads head h / (heads / kv_heads). */
struct attention_op {
    struct matrix out;    /* bf16 [T, heads * dv] */
    struct matrix q;      /* f32 [T, heads * d] */
    struct matrix k, v;   /* f32 [T, kv_heads * d] and [T, kv_heads * dv] */
    struct buffer starts; /* i32 [samples + 1]: each sample's first row, then T */
    int64_t samples;
    int64_t longest; /* no sample is longer; it sizes the workspace only */
    int64_t heads, kv_heads;
    int64_t window; /* a query sees itself and window - 1 before it; 0 for all */
    float scale;
    struct buffer sinks; /* f32 [heads], optional: a score that joins the softmax, with no value */
    const int32_t *host_starts; /* optional: the same as `starts`, which saves a card a wait */
};

#include "kernels/mixers.h"

enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_SIGMOID,
    ACTIVATION_SWIGLU_OAI, /* gpt-oss's x * sigmoid(1.702 x), and 1 is added to `up` */
    ACTIVATION_RELU_SQUARED,
    ACTIVATION_SOFTPLUS,
    ACTIVATION_NONE,
    ACTIVATION_SITU, /* Kimi K3's: x is softly held within SITU_BETA, and `up` within the other */
    ACTIVATION_COUNT
};

/* With s(x, beta) = beta tanh(x / beta), it gives s(x) sigmoid(x) s(up). */
enum { SITU_BETA = 4, SITU_UP_BETA = 25 };

/* out = row_scale * activation(gate) * up */
struct gated_op {
    struct matrix out;        /* bf16 or f32 [T, I] */
    struct matrix gate, up;   /* f32 [T, I]; `up` is optional */
    struct buffer row_scales; /* f32 [T], optional */
    enum activation activation;
    float limit;      /* optional: first the gate is held below it, and `up` within it */
    bool interleaved; /* `gate` is [T, 2 I], with `up` in its odd columns */
};

/* out[t] = row_scale[t] * in[rows[t]], for each row t of out. Any of f32 and bf16. */
struct gather_op {
    struct matrix out, in;    /* may be the same matrix when `rows` is none */
    struct buffer rows;       /* i32; none means rows[t] = t */
    struct buffer row_scales; /* f32, optional */
};

/* out[rows[t]] += row_scale[t] * in[t], for each row t of in. Both f32; no row comes twice. */
struct combine_op {
    struct matrix out, in;
    struct buffer rows;       /* i32; none means rows[t] = t */
    struct buffer row_scales; /* f32, optional */
};

enum routing_kind {
    ROUTING_SOFTMAX, /* over all experts, then the best k */
    ROUTING_SIGMOID, /* chosen by corrected scores within the best groups, weighted by plain ones */
    ROUTING_SQRT_SOFTPLUS, /* the same with those scores */
};

struct routing {
    enum routing_kind kind;
    int expert_count, active_count;
    int group_count, kept_groups;
    bool renormalise;
    float scale;
};

struct expert_choice {
    int32_t expert;
    float gate; /* multiplies the expert's output */
};

/*
 * Chooses each token's experts, in f32, since a near tie decides which one runs. A token whose
 * scores are not finite gets -1 for all of them.
 */
struct route_op {
    struct routing routing;
    struct matrix logits;        /* f32 [T, experts]; overwritten */
    struct matrix shared_logits; /* f32 [T, 1], optional */
    struct buffer correction;    /* f32 [experts]: added to the scores for choosing */
    struct buffer factors;       /* f32 [experts]: multiply the gates */
    struct matrix spare;         /* f32 [T, experts + groups] */
    struct buffer choices;       /* out: struct expert_choice [T, active experts] */
    struct buffer shared_gates;  /* out: f32 [T], the logits' sigmoids, or 1 */
    bool given;                  /* `choices` names the experts already */
};

/* out = a - b. Any of f32 and bf16; out may be a or b. */
struct difference_op {
    struct matrix out, a, b;
};

/* out[t] = a[t] . b[t], summed in f32. */
struct row_dot_op {
    struct buffer out;  /* f32 [rows] */
    struct matrix a, b; /* f32 or bf16, both of one type */
};

/* out[k] = the sum over t of in[t, k]^2, in f32. */
struct column_squares_op {
    struct buffer out; /* f32 [K] */
    struct matrix in;  /* [T, K], f32 or bf16 */
};

/*
 * One token's running comparison of two models' logits, r (reference) and q. Start from zeros.
 * logsumexp = largest + log(sum), and KL = logit_gap / sum[0] - logsumexp(r) + logsumexp(q).
 */
struct score {
    double sum[2];    /* of exp(logit - largest) */
    double logit_gap; /* sum of exp(r - largest[0]) * (r - q) */
    float largest[2], target[2];
    int32_t best[2]; /* the first token id with the largest logit */
};

/* Folds a tile of the vocabulary into the scores. Tiles come in order, the first at id 0. */
struct score_op {
    struct buffer scores;    /* struct score [T] */
    struct matrix logits[2]; /* f32 [T, tile] */
    struct buffer targets;   /* i32 [T]: the id whose logit is kept in `target` */
    int64_t first_id;
    float scale, soft_cap; /* a logit is scale * l, then cap * tanh(that / cap) unless cap is 0 */
};

/* ---- The solver. K is a weight matrix's input width. ---- */

/* The lower triangle of hessian += in' in. May also overwrite the upper one. */
struct gram_op {
    struct matrix hessian;
    struct matrix in; /* bf16 [T, K] */
};

/* out += a' b */
struct cross_op {
    struct matrix out;  /* f32 [M, N] */
    struct matrix a, b; /* bf16 [T, M] and [T, N] */
};

struct diagonal_op {
    struct buffer out; /* f32 [K] */
    struct matrix hessian;
};

/*
 * Cholesky: factors A = scale * H + prior_scale * P + diag(added), with rows and columns taken in
 * `order`, as A = R R' with R upper triangular. R goes into the Hessian's upper triangle, in a
 * layout that only the device's own `quantize` and `apply_factor` read.
 */
struct factor_op {
    struct matrix hessian;
    struct matrix prior; /* a second Hessian, optional */
    float scale, prior_scale;
    struct buffer added;  /* f32 [K], by column */
    struct buffer order;  /* i32 [K]: the column visited at each step */
    struct buffer failed; /* i32 [1], out: not 0 if A was not positive definite */
    bool of_expert;       /* see device_factor_batch */
};

enum search_level {
    SEARCH_DEFAULT, /* the grid's default_fit */
    SEARCH_SCALES,  /* tries many scales and zeros for each group */
    SEARCH_POLISH,  /* and after a sweep, coordinate descent on codes and scales */
};

/*
 * Chooses scales, zeros and codes for each row; grid.h says what they mean. Without a factor it
 * rounds to nearest, and a scale search minimises the sum of importance * (W - Q)^2, as llama.cpp
 * does with an imatrix. With the factor of A it is GPTQ's column sweep, in `order`, in which groups
 * stay whole: each column absorbs the rounding errors of those before it, and each group is fitted
 * when the sweep reaches it. That minimises (V - Q) A (V - Q)', where the target V is W or, as in
 * GPTAQ and QEP, W + cross_term inverse(A).
 */
struct quantize_op {
    struct matrix weights; /* f32 [N, K]; left holding W - Q */
    struct grid grid;
    struct matrix factored; /* a Hessian after `factor`, optional */
    struct buffer order;    /* as given to `factor` */
    struct buffer codes;    /* out: u8 [N, K], by column */
    struct buffer scales;   /* out: f32 [N, groups], exactly as they will be stored */
    struct buffer zeros;    /* out: f32 [N, groups] */
    struct buffer units;    /* out: f32 [N, grid_unit_count], if the grid has any */
    enum search_level search_level;
    struct buffer importance; /* f32 [K], optional, >= 0, of any scale; unused with a factor */
    struct matrix cross_term; /* f32 [N, K], optional; unused without a factor */
    float tensor_scale;       /* if the grid has one: that of the modules that share it */
    struct buffer losses; /* out: f32 [N], optional: each row's loss after an unpolished sweep */
    bool gain;            /* after a sweep, undo each row's shrinkage: see row_gain.h */
    bool of_expert;       /* see device_factor_batch */
};

/* out = the weights that the results of a quantize_op stand for. */
struct decode_op {
    struct matrix out; /* f32 or bf16 [N, K] */
    struct grid grid;
    struct buffer codes, scales, zeros, units;
};

/*
 * For the error on the calibration inputs. The sum of `out` is the trace of in H in'; a device may
 * spread it over the rows as it likes. It may also round `in` to bf16, but never H, whose largest
 * terms a sweep's errors make cancel. Of more than ENERGY_ROWS it may give an unbiased estimate.
 */
enum { ENERGY_ROWS = 256 };
struct energy_op {
    struct buffer out; /* f32 [N] */
    struct matrix in;  /* f32 [N, K] */
    struct matrix hessian;
    bool spread; /* over many directions, as a sweep's errors are: fewer terms then estimate it */
};

/* out = in A, or in inverse(A), where A is what `factor` has factored. */
struct apply_factor_op {
    struct matrix out, in;  /* f32 [N, K]; may be the same matrix */
    struct matrix factored; /* a Hessian after `factor` */
    struct buffer order;    /* as given to `factor` */
    bool inverse;
};

/* The norm that HQQ minimises is the sum of |W - Q| to this power. */
#define LP_POWER 0.7F

/* Sums over a row: of (W - Q)^2 and W^2, and of their sizes to LP_POWER. */
struct row_norms {
    float squared_error, squared_weight, lp_error, lp_weight;
};

enum fitting {
    FITTING_GIVEN,  /* scales and zeros are inputs */
    FITTING_RANGE,  /* min-max */
    FITTING_SOLVED, /* the half-quadratic solver improves on that */
};

/* HQQ: quantizes without data. The grid is one that grid_is_affine accepts. */
struct half_quadratic_op {
    struct matrix weights; /* f32 [N, K]; left as it is */
    struct grid grid;
    enum fitting fitting;
    struct buffer codes, scales, zeros; /* out, as of quantize_op */
    struct buffer norms;                /* out: struct row_norms [N] */
};

#define CARD_OPERATIONS(X)                                                                         \
    X(convert)                                                                                     \
    X(matmul)                                                                                      \
    X(round_inputs)                                                                                \
    X(row_peaks)                                                                                   \
    X(norm)                                                                                        \
    X(rope)                                                                                        \
    X(attention)                                                                                   \
    X(convolve)                                                                                    \
    X(delta_rule)                                                                                  \
    X(layer_norm)                                                                                  \
    X(pool)                                                                                        \
    X(select)                                                                                      \
    X(sparse_attention)                                                                            \
    X(mix)                                                                                         \
    X(hyper_weights)                                                                               \
    X(agreement)                                                                                   \
    X(depth_attention)                                                                             \
    X(gated)                                                                                       \
    X(gather)                                                                                      \
    X(combine)                                                                                     \
    X(route)                                                                                       \
    X(difference)                                                                                  \
    X(row_dot)                                                                                     \
    X(column_squares)                                                                              \
    X(score)                                                                                       \
    X(gram)                                                                                        \
    X(cross)                                                                                       \
    X(diagonal)                                                                                    \
    X(factor)                                                                                      \
    X(half_quadratic)                                                                              \
    X(quantize)                                                                                    \
    X(decode)                                                                                      \
    X(apply_factor)                                                                                \
    X(energy)

/* The CPU has them all. One that has no kernel for cards yet is listed here alone. */
#define DEVICE_OPERATIONS(X) CARD_OPERATIONS(X)

#define DECLARE_NUMBER(name) OPERATION_##name,
enum device_operation { DEVICE_OPERATIONS(DECLARE_NUMBER) OPERATION_COUNT };
#undef DECLARE_NUMBER
#define OPERATION_BIT(name) (UINT64_C(1) << OPERATION_##name)

struct device;

/* The largest sizes that a run will ask of the operations. 0 where it does not use them. */
struct workload {
    int64_t tokens;         /* rows of one call */
    int64_t longest_sample; /* attention */
    int64_t head_size, value_size;
    int64_t entries; /* of sparse_attention, in one sample */
    int64_t key_size,
        state_width;        /* the delta rule: d, and heads / key_heads * dv rounded up to 64 */
    int64_t index_size;     /* d of select */
    int64_t product_width;  /* K of matmul */
    int64_t hessian_width;  /* K of gram, factor, energy and the sweep */
    int64_t crossed_width;  /* M + N of cross */
    int64_t rounded_width;  /* K of quantize */
    int64_t longest_group;  /* of quantize's grid, in columns */
    int64_t quantized_rows; /* N of quantize, energy and apply_factor */
    int64_t batch;          /* operations in one quantize_batch */
    bool of_experts;        /* some factor or quantize is `of_expert` */
};

/* Sustained rates of one thread, or of one card, for predicting time. */
struct device_speed {
    double product_flops; /* bf16 matmul, gram and energy */
    double solver_flops;  /* f32 products, as in factor and the sweep */
    bool carries_in_bf16; /* the sweep's long products go at the first rate */
};

enum { CARD_UUID_BYTES = 33 };

struct card_description {
    char name[128];
    char uuid[CARD_UUID_BYTES]; /* the same in every process that sees the card */
    uint64_t software; /* a hash of the driver's, the libraries' and the kernels' versions */
    int major, minor;  /* its compute capability */
    bool unified;      /* its memory is the machine's RAM */
    int64_t free_bytes, total_bytes;
    char warning[192]; /* what may keep it from working well, or empty */
};

/* A kind of device. Its sizes and speed are known without one, and load no library. */
struct backend {
    const char *name;
    bool uses_ram; /* its buffers count as the process's memory */
    /* An OPERATION_BIT for each that it lacks. The CPU then runs it: see engine/forward/ops.c. */
    uint64_t lacks;
    /* Of a card's memory, what an open device takes by itself: context, code, library buffers. */
    int64_t card_overhead_bytes;
    /* Bytes for the caller to pass to set_workspace. */
    int64_t (*workspace_bytes)(const struct workload *workload, int threads);
    /* RAM that it takes by itself: libraries, their buffers, stacks. Never an underestimate. */
    int64_t (*overhead_bytes)(const struct workload *workload, int threads);
    /* The CPU's is measured once in a process, in some tens of milliseconds. */
    struct device_speed (*speed)(void);
    const char *assumed_card; /* the model of card that `speed` stands for */
    /* Whether this machine is set up for such cards, even if none can be used. */
    bool (*has_driver)(void);

    /*
     * These five are NULL for a backend without cards, and `open` too where the build lacks the
     * backend. Counting fails, with the reason, unless it finds a card.
     */
    enum quench_status (*count_cards)(int *count, struct quench_error *error);
    /* Whether the card is new enough and the libraries are there, without opening it. */
    enum quench_status (*check_card)(int card, struct quench_error *error);
    /* Likewise, the UUID of a card that was counted. */
    void (*name_card)(int card, char uuid[CARD_UUID_BYTES]);
    enum quench_status (*describe_card)(int card, struct card_description *description,
                                        struct quench_error *error);
    /* A card that was described or opened keeps its context until this call, and until it closes.
     */
    void (*let_go)(int card);
    /* The CPU ignores `card`, and a card `threads`. One thread at a time may use the device. */
    enum quench_status (*open)(int card, int threads, struct device **result,
                               struct quench_error *error);
};

enum { DEVICE_MARKS = 1024 };

struct device {
    const char *name;        /* with its variant: "cpu (avx2)" */
    struct profile *profile; /* for profile.c */
    void (*close)(struct device *device);

    /* The memory is claimed at once, so that a shortage shows before any work. */
    enum quench_status (*allocate)(struct device *device, int64_t bytes, struct buffer *result,
                                   struct quench_error *error);
    void (*release)(struct device *device, struct buffer buffer, int64_t bytes);
    void (*set_workspace)(struct device *device, struct buffer workspace, int64_t bytes);

    /* `host` is free to use again when these return; a download waits for the queue. */
    void (*upload)(struct device *device, struct buffer to, const void *host, int64_t bytes);
    void (*download)(struct device *device, void *host, struct buffer from, int64_t bytes);
    void (*clear)(struct device *device, struct buffer buffer, int64_t bytes);
    /*
     * Waits for the queue, and reports the first operation that failed. A card that has failed
     * does nothing more and downloads zeros, so call this before committing what was downloaded.
     * Here as in `open` and `allocate`, a card short of memory gives QUENCH_STOPPED.
     */
    enum quench_status (*finish)(struct device *device, struct quench_error *error);
    /*
     * NULL where the work is done when its call returns. A mark, below DEVICE_MARKS, gets the time
     * at which the queue reaches it. Asking for the time between two waits for the second.
     */
    void (*mark)(struct device *device, int mark);
    double (*seconds_between)(struct device *device, int first, int second);
    /*
     * Only for a device with a queue. The first is a download that is complete after the next
     * `finish`, so that many cost one wait. The second reports what has failed so far, at once.
     */
    void (*fetch)(struct device *device, void *host, struct buffer from, int64_t bytes);
    enum quench_status (*poll)(struct device *device, struct quench_error *error);
    /*
     * Optional, for a `peer` of the same backend in this process. The first makes its copies
     * direct, if the machine can. The second is queued here: the peer must have finished writing
     * those bytes, and leave them alone until this device's next `finish`.
     */
    void (*meet_peer)(struct device *device, const struct device *peer);
    void (*copy_from_peer)(struct device *device, struct buffer to, const struct device *peer,
                           struct buffer from, int64_t bytes);

#define DECLARE_OPERATION(name) void (*(name))(struct device * device, const struct name##_op *op);
    DEVICE_OPERATIONS(DECLARE_OPERATION)
#undef DECLARE_OPERATION
    /* Optional: see device_factor_batch and device_quantize_batch. */
    void (*factor_batch)(struct device *device, const struct factor_op *ops, int count);
    void (*quantize_batch)(struct device *device, const struct quantize_op *ops, int count);
};

/*
 * The same results as `factor` on each in turn. Operations that are `of_expert` come many alike, so
 * a card gives its libraries a fixed number of their matrices in each call, and pads a shorter
 * batch. So the flag may change a result's rounding, and the batch that it comes in cannot.
 */
void device_factor_batch(struct device *device, const struct factor_op *ops, int count);
/*
 * The same results as `quantize` on each in turn. No operation may write what another uses. A card
 * sweeps neighbours of one shape, grid and search level together, workload.batch of them at a time.
 */
void device_quantize_batch(struct device *device, const struct quantize_op *ops, int count);

/* Queues an operation: DEVICE_RUN(device, norm, .out = x, .in = y, ...). */
#define DEVICE_RUN(device, name, ...) (device)->name(device, &(struct name##_op){__VA_ARGS__})

extern const struct backend cpu_backend, cuda_backend;

/* The backend of that name, or NULL. */
const struct backend *backend_find(const char *name);
/* Makes one more backend known, before any job starts. Tests add theirs this way. */
void backend_register(const struct backend *backend);

struct cpu_description {
    const char *variant, *supported, *blas;
    const char *problem; /* why a faster variant that the CPU has is not used, or NULL */
};

/* Fails if QUENCH_KERNELS names a variant that is unknown or that this CPU cannot run. */
enum quench_status cpu_describe(struct cpu_description *description, struct quench_error *error);

#endif
