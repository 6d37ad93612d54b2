/*
 * How a branch meets the residual stream, a batch of tokens at a time. A dense branch takes all
 * tokens in blocks of whole samples; an expert takes those routed to it, gathered in chunks.
 */
#ifndef QUENCH_PIPELINE_FEED_H
#define QUENCH_PIPELINE_FEED_H

#include "engine/forward/branch.h"
#include "engine/pipeline/model_state.h"
#include "engine/quant/factoring.h"

/* An expert's tokens. While counting there are no lists, and `count` is the average. */
struct selection {
    const struct activations *normed; /* bf16: the block's input, whose rows `tokens` lists */
    const struct activations
        *sums; /* optional, with the same rows: takes the output, for the states */
    int32_t *tokens;
    float *gates;
    int64_t count;
    double effective_tokens; /* these two as in struct stage_stats */
    int64_t openers;
    bool routed;
    const struct hessian *prior; /* of `normed`; optional */

    /* With a reference track: */
    const struct activations *drift; /* bf16: its states less this track's, before the block */
    float *shares;                   /* the part of each token's drift that this expert takes on */
};

/* A track crossing one branch. */
struct crossing {
    struct model_state *model_state;
    const struct branch *branch;
    const struct selection *selection; /* NULL for all tokens */
    const struct crossing *mirror;     /* the reference track's, with the same tokens; optional */
};

int64_t crossing_tokens(const struct crossing *crossing);

/* The cursor of one pass. */
struct batch {
    const struct crossing *crossing;
    int64_t first, count; /* among the crossing's tokens */
    struct block block;   /* without a selection */
    struct token_list list;
    struct buffer gates; /* with one */
};

struct batch batch_open(const struct crossing *crossing, struct arenas *arenas);
bool batch_next(struct batch *batch);
/* The token in one of the batch's rows, counted from the worker's first. */
int64_t batch_token(const struct batch *batch, int64_t row);

/* The way out of the stream, as far as one stage's input. */
struct supply {
    const struct crossing *crossing;
    const struct stage *stage;
    struct norm norm;
    struct matrix normed;
    struct approach approach;
};

struct supply supply_open(const struct crossing *crossing, struct arenas *arenas,
                          const struct stage *stage);
/*
 * The input in bf16: in `out`, unless it is the normed input itself. An expert's comes multiplied
 * by its gate, as its error will be; that also makes the output projection give the gated output.
 */
struct matrix supply_read(const struct supply *supply, const struct batch *batch,
                          struct matrix out);

/* The way back: the output projection, and the sum into the states. */
struct outlet {
    const struct crossing *crossing;
    struct linear projection;
    struct norm norm;
    struct matrix projected; /* f32; absent if the product is summed in place */
};

struct outlet outlet_open(const struct crossing *crossing, struct arenas *arenas);
void outlet_write(const struct outlet *outlet, const struct batch *batch, struct matrix inner);

#endif
