/*
 * A mixture-of-experts block. One pass by token routes, and keeps the block's normed input. Then
 * each expert in turn gathers its tokens from that, is quantized, and adds its output to the
 * states. So one expert's weights and Hessian are alive at a time, however many there are, or
 * a few on a card that has room to sweep them at once. A team deals its experts out.
 */
#ifndef QUENCH_PIPELINE_EXPERTS_H
#define QUENCH_PIPELINE_EXPERTS_H

#include "engine/pipeline/model_state.h"

void experts_cross(struct model_state *model_state, struct arenas arenas, int half);

#endif
