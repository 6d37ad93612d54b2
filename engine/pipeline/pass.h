/*
 * A pass takes tokens through a sublayer, or as far as one of its values, a batch at a time. Most
 * take all tokens, in batches of whole samples; an expert's gathers those that were routed to it.
 */
#ifndef QUENCH_PIPELINE_PASS_H
#define QUENCH_PIPELINE_PASS_H

#include "engine/forward/ops.h"
#include "engine/forward/router.h"
#include "engine/pipeline/model_state.h"

/* The tokens of an MoE sublayer. Each member has a row for each token. */
struct routed_tokens {
    struct activations input;      /* bf16 */
    struct activations sums;       /* f32: what the experts' outputs are added to */
    struct expert_choice *choices; /* [tokens, active experts] */
    float *shared_gates;
};

/* One expert's among them. While counting there are no lists, and `count` is the average. */
struct expert_tokens {
    const struct routed_tokens *all;
    int32_t *rows;
    float *gates;
    int64_t count;
    double effective_count; /* (sum g^2)^2 / sum g^4 over the gates */
    int64_t sinks;          /* of sink samples */
    int64_t place;          /* as in struct token_list */
};

struct pass {
    struct model_state *model;
    struct sublayer sublayer;
    const struct expert_tokens *expert; /* NULL for all tokens */
};

/* A callback for each batch of some value. */
struct input_observer {
    void (*add)(void *context, const struct batch *batch, struct matrix in);
    void *context;
};

int64_t pass_tokens(const struct pass *pass);
struct batch batch_open(const struct pass *pass, struct arenas *arenas);
bool batch_next(const struct pass *pass, struct batch *batch);
/* One of the pass's tokens, counted from the worker's first. */
int64_t pass_token(const struct pass *pass, int64_t index);

/* What a runner is for. */
struct runner_goal {
    op_set values;
    bool finishes; /* also all that the sublayer stores */
    int external;  /* optional: a value that lies in the caller's memory */
    bool given;    /* and that the caller has filled in, too */
};

/* The operations that a goal depends on, with their weights and buffers. */
struct op_runner {
    const struct pass *pass;
    struct runner_goal goal;
    op_set opened, done;
    const struct batch *batch;
    struct matrix values[SUBLAYER_MAX_OPS];
    struct op_instance ops[SUBLAYER_MAX_OPS];
};

void runner_open(struct op_runner *runner, const struct pass *pass, struct arenas *arenas,
                 struct runner_goal goal);
/* Starts on a batch. `external` is ignored unless the goal has one. */
void runner_begin(struct op_runner *runner, const struct batch *batch, struct matrix external);
/*
 * Computes the value, unless that is done. An expert's comes multiplied by the batch's gates, as
 * its error will be; that also makes its output projection give the gated output.
 */
struct matrix runner_value(struct op_runner *runner, int value);
void runner_finish(struct op_runner *runner);

/* All that the sublayer stores. `input`, if given, holds that of the output projection `stage`. */
void pass_forward(const struct pass *pass, struct arenas arenas, const struct stage *stage,
                  const struct activations *input);

#endif
