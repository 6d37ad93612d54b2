/*
 * The experts of an MoE sublayer. After routing, each in turn gathers its tokens, goes through its
 * stages, and adds its output to a state. So one expert's weights and Hessian are alive at a time,
 * however many there are, or a few on a card that can sweep them at once. A team divides its
 * experts.
 */
#ifndef QUENCH_PIPELINE_EXPERTS_H
#define QUENCH_PIPELINE_EXPERTS_H

#include "engine/pipeline/stages.h"

/* `pass` is that of a sublayer with OP_EXPERTS. `hooks` is optional, and `room` as in struct
 * moe_use. */
void experts_run(const struct pass *pass, struct arenas arenas, const struct layer_hooks *hooks,
                 const struct activations *room);

#endif
