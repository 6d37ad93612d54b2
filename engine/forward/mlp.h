/* From a feed-forward block's input to the input of its down projection. */
#ifndef QUENCH_FORWARD_MLP_H
#define QUENCH_FORWARD_MLP_H

#include "engine/forward/forward.h"

struct mlp {
    struct linear gate, up; /* the same matrix when they are stored fused */
    int64_t first_up_row;
    struct matrix gate_tile, up_tile; /* f32 */
};

struct mlp mlp_open(struct forward *forward, struct arenas *arenas,
                    const struct feed_forward *layout);
/* out = row_scales * activation(gate(in)) * up(in); both bf16; row_scales is optional */
void mlp_apply(const struct mlp *mlp, struct matrix in, struct buffer row_scales,
               struct matrix out);

#endif
