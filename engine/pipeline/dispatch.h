/* The passes by token around a layer's experts, and what they leave for them. */
#ifndef QUENCH_PIPELINE_DISPATCH_H
#define QUENCH_PIPELINE_DISPATCH_H

#include "engine/forward/router.h"
#include "engine/pipeline/model_state.h"
#include "engine/pipeline/snapshot.h"
#include "engine/quant/hessian.h"

/* A run of tokens, with a row of each member for each. */
struct routed {
    struct activations normed; /* bf16: the block's input */
    struct activations sums;   /* f32: what the experts' outputs are added to */
    struct choice *choices;    /* [tokens, active experts] */
    float *shared_gates;
    struct activations reference_normed, drift; /* with a reference track */
};

struct dispatch {
    struct model_state *model_state;
    const struct decoder_layer *layer;
    const struct routing *routing;
    /*
     * An expert is quantized on all of the team's tokens, so these are pooled. Its outputs then go
     * to sums of the worker's own. Without a conversion each worker keeps to its tokens, and the
     * two runs are one.
     */
    bool pooled;
    struct routed all, own;
    bool has_prior;
    struct hessian prior; /* of all.normed */
};

struct dispatch dispatch_open(struct model_state *model_state, struct arenas *arenas, int layer,
                              bool has_prior);
/* Routes the worker's tokens, and pools them. The reference track can then go ahead by itself. */
void dispatch_route(struct dispatch *dispatch, struct arenas arenas);
/* Before and after the routed experts. Without pooling these have nothing to do. */
void dispatch_clear_sums(const struct dispatch *dispatch);
void dispatch_collect_sums(const struct dispatch *dispatch);
/* All that the remaining experts need. The states alone will not do, being part way summed. */
struct snapshot dispatch_snapshot(const struct dispatch *dispatch, int half);

#endif
