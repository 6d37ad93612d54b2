/*
 * A branch leaves the residual stream and joins it again: attention, an MLP, or one expert. It is
 * a list of stages, one for each input that its matrices share. The last stage is the output
 * projection; its input is the branch's inner activations.
 */
#ifndef QUENCH_FORWARD_BRANCH_H
#define QUENCH_FORWARD_BRANCH_H

#include "engine/forward/attention.h"
#include "engine/forward/mlp.h"

enum stage_input { INPUT_NORMED, INPUT_Q_LATENT, INPUT_KV_LATENT, INPUT_INNER };

enum { STAGE_MAX_MODULES = 3, BRANCH_MAX_STAGES = 4 };

struct stage {
    enum stage_input input;
    int64_t width;
    int module_count;
    int modules[STAGE_MAX_MODULES];
};

struct branch {
    const struct attention *attention; /* one of these two, or neither for the head */
    const struct feed_forward *feed_forward;
    int input_norm, output_norm; /* tensors, or NONE */
    int stage_count;
    struct stage stages[BRANCH_MAX_STAGES];
};

static inline const struct stage *branch_last_stage(const struct branch *branch)
{
    return &branch->stages[branch->stage_count - 1];
}

struct branch branch_of_attention(const struct quench_model *model,
                                  const struct decoder_layer *layer);
/* For the layer's dense MLP, its shared expert, or one of its routed experts. */
struct branch branch_of_mlp(const struct quench_model *model, const struct decoder_layer *layer,
                            const struct feed_forward *feed_forward);
/* The final norm and the head: one stage, which does not join the stream again. */
struct branch branch_of_head(const struct quench_model *model);

/* What computes a stage's input from the branch's normed input. */
struct approach {
    enum stage_input input;
    bool is_attention;
    struct latent latent;
    struct attention_heads attention;
    struct mlp mlp;
};

/* For any stage but the first, whose input is the normed input itself. */
struct approach approach_open(struct forward *forward, struct arenas *arenas,
                              const struct branch *branch, const struct stage *stage);
/* Both bf16. Only attention reads `block`, and only an MLP the optional `row_scales`. */
void approach_apply(const struct approach *approach, struct matrix in, struct block block,
                    struct buffer row_scales, struct matrix out);

#endif
