/* The operations whose elements are independent. A warp takes a piece of a row. */
#include "kernels/cuda/warps.cuh"

DEVICE float row_scale(buffer scales, int64_t row)
{
    return scales.address ? pointer<float>(scales)[row] : 1;
}

DEVICE int64_t row_index(buffer rows, int64_t row)
{
    return rows.address ? pointer<int32_t>(rows)[row] : row;
}

/* NaN and infinity pass a limit, so that it hides no overflow. */
DEVICE void convert_piece(const matrix &out, row_piece own, const matrix &in, int64_t in_row,
                          float scale, float limit)
{
    FOR_QUADS (column, own) {
        quad values = load_quad(in, in_row, column, own.end);
        FOR_QUAD (i) {
            float value = scale == 1 ? values.at[i] : values.at[i] * scale, size = fabsf(value);
            bool over = limit != 0 && size > limit && size < INFINITY;
            values.at[i] = over ? copysignf(limit, value) : value;
        }
        store_quad(out, own.row, column, own.end, values);
    }
}

KERNEL(convert, op)
{
    row_piece own = own_piece(op.out);
    convert_piece(op.out, own, op.in, own.row, op.scale, op.limit);
}

KERNEL(gather, op)
{
    row_piece own = own_piece(op.out);
    convert_piece(op.out, own, op.in, row_index(op.rows, own.row),
                  row_scale(op.row_scales, own.row), 0);
}

KERNEL(combine, op)
{
    row_piece own = own_piece(op.in);
    int64_t row = row_index(op.rows, own.row);
    float scale = row_scale(op.row_scales, own.row);
    FOR_QUADS (column, own) {
        quad in = load_quad(op.in, own.row, column, own.end);
        quad out = load_quad(op.out, row, column, own.end);
        FOR_QUAD (i)
            out.at[i] += scale * in.at[i];
        store_quad(op.out, row, column, own.end, out);
    }
}

/* A thread takes a token. */
KERNEL(route, op)
{
    int64_t row = warp_index() * WARP + lane_index();
    if (row >= op.logits.rows)
        return;
    choose_experts(&op, {floats(op.logits, row), floats(op.spare, row),
                         pointer<float>(op.correction), pointer<float>(op.factors),
                         pointer<expert_choice>(op.choices) + row * op.routing.active_count});
    pointer<float>(op.shared_gates)[row] =
        op.shared_logits.rows ? routing_sigmoid(*floats(op.shared_logits, row)) : 1;
}

KERNEL(decode, op)
{
    row_piece own = own_piece(op.out);
    int64_t columns = op.out.columns, units = grid_unit_count(&op.grid, columns);
    int64_t first_group = own.row * grid_group_count(&op.grid, columns);
    uint32_t size = (uint32_t)grid_group_size(&op.grid, columns);
    const uint8_t *codes = pointer<uint8_t>(op.codes) + own.row * columns;
    float unit = units ? pointer<float>(op.units)[own.row * units] : 0;
    FOR_QUADS (column, own) {
        quad values = {};
        FOR_QUAD (i) {
            int64_t at = column + i * WARP, group = first_group + (uint32_t)at / size;
            if (at < own.end)
                values.at[i] = grid_weight(
                    &op.grid, {pointer<float>(op.scales)[group], pointer<float>(op.zeros)[group]},
                    unit, codes[at]);
        }
        store_quad(op.out, own.row, column, own.end, values);
    }
}

KERNEL(difference, op)
{
    row_piece own = own_piece(op.out);
    FOR_QUADS (column, own) {
        quad a = load_quad(op.a, own.row, column, own.end);
        quad b = load_quad(op.b, own.row, column, own.end);
        FOR_QUAD (i)
            a.at[i] -= b.at[i];
        store_quad(op.out, own.row, column, own.end, a);
    }
}

/* Infinity gives NaN. */
DEVICE float soften(float x, float beta)
{
    return beta * tanhf(x / beta) + x * 0;
}

/* SiLU and GELU are x * sigmoid(y): (1 + tanh(u)) / 2 is sigmoid(2u). */
DEVICE float activate(activation kind, float x)
{
    const float twice_root = 1.59576912F; /* 2 sqrt(2 / pi) */
    if (kind == ACTIVATION_SOFTPLUS)
        return x > 20 ? x : log1pf(expf(x));
    if (kind == ACTIVATION_RELU_SQUARED || kind == ACTIVATION_NONE)
        return kind == ACTIVATION_NONE ? x : x < 0 ? 0 : x * x;
    float y = kind == ACTIVATION_GELU_TANH    ? x * ((x * x * 0.044715F + 1) * twice_root)
              : kind == ACTIVATION_SWIGLU_OAI ? x * 1.702F
                                              : x;
    x = kind == ACTIVATION_SITU ? soften(x, SITU_BETA) : x;
    return (kind == ACTIVATION_SIGMOID ? 1 : x) / (1 + expf(-y));
}

/* NaN and infinity stay, so that a limit hides no overflow. */
DEVICE float held_below(float x, float limit)
{
    return limit > 0 && x > limit && x < INFINITY ? limit : x;
}

/* Every other column, from the first or the second. */
DEVICE quad load_interleaved(matrix in, int64_t row, int64_t column, int64_t end, int odd)
{
    quad values;
    FOR_QUAD (i)
        values.at[i] = column + i * WARP < end ? floats(in, row)[2 * (column + i * WARP) + odd] : 0;
    return values;
}

KERNEL(gated, op)
{
    row_piece own = own_piece(op.out);
    float scale = row_scale(op.row_scales, own.row);
    FOR_QUADS (column, own) {
        quad gate = op.interleaved ? load_interleaved(op.gate, own.row, column, own.end, 0)
                                   : load_quad(op.gate, own.row, column, own.end);
        quad up = op.interleaved  ? load_interleaved(op.gate, own.row, column, own.end, 1)
                  : op.up.columns ? load_quad(op.up, own.row, column, own.end)
                                  : quad{{1, 1, 1, 1}};
        FOR_QUAD (i) {
            float held = copysignf(held_below(fabsf(up.at[i]), op.limit), up.at[i]);
            held = op.activation == ACTIVATION_SITU ? soften(held, SITU_UP_BETA) : held;
            gate.at[i] = activate(op.activation, held_below(gate.at[i], op.limit)) *
                         (op.activation == ACTIVATION_SWIGLU_OAI ? held + 1 : held) * scale;
        }
        store_quad(op.out, own.row, column, own.end, gate);
    }
}

KERNEL(bias, launch)
{
    row_piece own = own_piece(launch.out);
    float *out = floats(launch.out, own.row);
    FOR_COLUMNS (column, own)
        out[column] = (launch.accumulate ? out[column] : 0) +
                      launch.scale * pointer<float>(launch.bias)[column];
}

/* A warp takes one head of one token. */
KERNEL(rope, op)
{
    row_piece own = own_piece(op.heads, op.head_size);
    if (own.first + op.first >= own.end)
        return;
    const float *table = floats(op.table, row_index(op.positions, own.row));
    float *channels = floats(op.heads, own.row) + own.first + op.first;
    int64_t pairs = op.table.columns / 2, step = op.adjacent ? 2 : 1, gap = op.adjacent ? 1 : pairs;
    for (int64_t i = lane_index(); i < pairs; i += WARP) {
        float x = channels[i * step], y = channels[i * step + gap];
        float cosine = table[i], sine = table[pairs + i];
        channels[i * step] = x * cosine - y * sine;
        channels[i * step + gap] = y * cosine + x * sine;
    }
}

KERNEL(diagonal, op)
{
    int64_t column = warp_index() * WARP + lane_index();
    if (column < op.hessian.columns)
        pointer<float>(op.out)[column] = floats(op.hessian, column)[column];
}
