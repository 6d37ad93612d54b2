/*
 * The router's pass, which begins an MoE sublayer. It keeps the experts' input and each token's
 * choices, from which every expert then takes its own tokens.
 */
#ifndef QUENCH_PIPELINE_ROUTING_H
#define QUENCH_PIPELINE_ROUTING_H

#include "engine/pipeline/pass.h"

struct moe {
    struct pass pass;
    const struct op *op; /* OP_EXPERTS */
    const struct routing *routing;
    /*
     * Whether `all` has the whole team's tokens, so that one worker can calibrate an expert on
     * them. Its outputs then go to sums of the worker's own. If not, `all` and `own` are the same.
     */
    bool pooled;
    struct routed_tokens all, own;
    /* After moe_sort: places in all.choices, by expert, and where each expert's begin. */
    uint32_t *sorted;
    int64_t *starts; /* [experts + 1] */
};

struct moe_use {
    bool pooled;
    int gathers;                    /* how often each expert will gather its input; 0 counts as 1 */
    const struct activations *room; /* optional: for that input, which is then not taken anew */
};

struct moe moe_open(const struct pass *pass, struct arenas *arenas, struct moe_use use);
/* More bf16 activations with the rows of moe->all, which each expert gathers so often. */
struct activations moe_open_inputs(const struct moe *moe, struct arenas *arenas,
                                   enum expert_input which, int gathers);
/* Routes the worker's tokens, pools and sorts them. The observer, if any, sees the experts' input.
 */
void moe_route(const struct moe *moe, struct arenas arenas, struct input_observer observer);
/* Sorts the live tokens by expert. Choices that come from a snapshot need it. */
void moe_sort(const struct moe *moe);
/* What the remaining experts need. The states alone will not do, being part way summed. */
void moe_add_to_snapshot(const struct moe *moe, struct snapshot *snapshot);

/* How many of these tokens, from the first on, still go through the layers. */
int64_t moe_live_rows(const struct moe *moe, const struct routed_tokens *tokens);
/*
 * Fills in `chosen`, whose lists are long enough, with an expert's tokens among the rows from
 * `first` to before `end` of chosen->all. `expert` is NONE for the shared one, which alone
 * may have tokens other than moe->all.
 */
void moe_select(const struct moe *moe, int expert, int64_t first, int64_t end,
                struct expert_tokens *chosen);

#endif
