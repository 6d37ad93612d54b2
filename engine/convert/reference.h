/*
 * Asymmetric calibration, as in GPTAQ and QEP: the original model runs beside the quantized one,
 * and each stage's cross term (engine/quant/cross_term.h) is summed from the two.
 */
#ifndef QUENCH_CONVERT_REFERENCE_H
#define QUENCH_CONVERT_REFERENCE_H

#include "engine/convert/rotator.h"
#include "engine/pipeline/stages.h"
#include "engine/quant/cross_term.h"

struct reference {
    struct model_state model;
    bool finished; /* the present sublayer, in the pass that summed its last cross term */

    /* Within an MoE sublayer, in bf16 and with the rows of moe->all: */
    const struct moe *moe;
    struct activations expert_input, residual_error;
};

/* The original's side of one statistics pass. X is its input to the stage, and Z the other's. */
struct reference_pass {
    const struct reference *reference;
    const struct stage_pass *stage;
    const struct cross_term *cross_term;
    struct routed_tokens routed;
    struct expert_tokens expert;
    struct pass pass;
    struct op_runner runner;
    struct matrix input_error; /* bf16: X - Z */
    struct rotator rotator;

    /* For an output projection: */
    struct linear projection;
    struct matrix error, rounded_error; /* E, in f32 and bf16 */
    struct buffer shares;
};

/* Gives the observer that sums the cross term. `self` must stay where it is. */
struct input_observer reference_pass_open(struct reference_pass *self, struct reference *reference,
                                          const struct stage_pass *stage,
                                          const struct cross_term *cross_term,
                                          struct arenas *arenas);

void reference_open_experts(struct reference *reference, const struct moe *moe,
                            struct arenas *arenas);
/* Fills in what the quantized model's experts need, and then runs the original's. */
void reference_run_experts(struct reference *reference, struct arenas arenas);
/* Runs the original to the end of that sublayer, unless a statistics pass has done so. */
void reference_finish(struct reference *reference, struct arenas arenas, int sublayer);

#endif
