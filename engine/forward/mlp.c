#include "engine/forward/mlp.h"

struct mlp mlp_open(struct forward *forward, struct arenas *arenas,
                    const struct feed_forward *layout)
{
    bool fused = layout->gate_up != NONE;
    struct mlp mlp = {.gate = linear_open(forward, arenas, fused ? layout->gate_up : layout->gate)};
    mlp.up = fused ? mlp.gate : linear_open(forward, arenas, layout->up);
    mlp.first_up_row = fused ? mlp.gate.rows / 2 : 0;
    int64_t width = mlp.up.rows - mlp.first_up_row, tile = min64(width, WEIGHT_TILE_ROWS);
    mlp.gate_tile = forward_buffer(forward, arenas, ELEMENT_F32, tile);
    mlp.up_tile = forward_buffer(forward, arenas, ELEMENT_F32, tile);
    forward->token_cost.values_per_token += 2 * (double)(width - tile);
    return mlp;
}

void mlp_apply(const struct mlp *mlp, struct matrix in, struct buffer row_scales, struct matrix out)
{
    const struct forward *forward = mlp->gate.forward;
    for (int64_t first = 0; first < out.columns; first += WEIGHT_TILE_ROWS) {
        int64_t width = min64(WEIGHT_TILE_ROWS, out.columns - first);
        struct matrix gate = matrix_columns(matrix_rows(mlp->gate_tile, 0, in.rows), 0, width);
        struct matrix up = matrix_columns(matrix_rows(mlp->up_tile, 0, in.rows), 0, width);
        linear_apply(&mlp->gate, in, first, gate);
        linear_apply(&mlp->up, in, mlp->first_up_row + first, up);
        DEVICE_RUN(forward->worker->device, gated, .out = matrix_columns(out, first, width),
                   .gate = gate, .up = up, .row_scales = row_scales,
                   .activation = forward->decoder->gelu ? ACTIVATION_GELU_TANH : ACTIVATION_SILU);
    }
}
