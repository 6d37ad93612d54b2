/*
 * Takes a model through a sublayer's stages. GPTQ and the importance matrix attach by hooks: the
 * layer loop itself knows no method.
 */
#ifndef QUENCH_PIPELINE_STAGES_H
#define QUENCH_PIPELINE_STAGES_H

#include "engine/pipeline/routing.h"

struct stage_pass {
    const struct pass *pass;
    struct stage stage;
    /* Of an output projection, at most one of these. The hook computes its input anyway, so: */
    const struct activations *kept; /* it leaves that here, and nothing runs twice */
    bool finishes;                  /* it goes on to the sublayer's end */
    /* For a hook's own passes: */
    bool given;               /* an earlier one has filled `kept` */
    struct input_grid inputs; /* the grid on which its statistics see the input */
};

struct layer_hooks {
    void *context;
    /* The module's pending work, or NULL. Experts are batched only where this is equal. */
    const void *(*pending)(void *context, int module);
    /* Runs before a stage with pending modules, for up to MOST_BATCHED like experts at once. */
    void (*stage)(void *context, const struct stage_pass *stages, int count, struct arenas arenas);
    /* It changes no weights, and so finishes every sublayer itself, pending or not. */
    bool finishes;

    /*
     * In place of moe_route. What it takes lasts for the sublayer. Returns the first expert to run.
     */
    int (*route)(void *context, const struct moe *moe, struct arenas *arenas);
    void (*between_experts)(void *context, const struct moe *moe, int done);
    /* In flops, to balance a team. It must not depend on what is finished. */
    double (*cost)(void *context, const struct stage *stage, double tokens);
};

/*
 * The stages of operations `first` to before `end` of like passes and, if `end` is the sublayer's,
 * all that it stores. Experts have together no more tokens than their sublayer. `hooks` is
 * optional.
 */
void stages_run(const struct pass *passes, int count, struct arenas arenas,
                const struct layer_hooks *hooks, int first, int end);

#endif
