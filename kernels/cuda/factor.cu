/* Moving elements into and out of the factor, which cuSOLVER and cuBLAS compute. */
#include "kernels/cuda/warps.cuh"

DEVICE float lower_element(const matrix &hessian, int64_t a, int64_t b)
{
    return floats(hessian, max64(a, b))[min64(a, b)];
}

KERNEL(arrange, launch)
{
    const factor_op &op = launch.op;
    row_piece own = own_piece(op.hessian);
    const int32_t *last = pointer<int32_t>(op.order) + op.hessian.columns - 1;
    int64_t own_column = last[-own.row];
    FOR_COLUMNS (line, own) {
        if (line < own.row)
            continue;
        float element = op.scale * lower_element(op.hessian, own_column, last[-line]);
        if (op.prior.data.address)
            element += op.prior_scale * lower_element(op.prior, own_column, last[-line]);
        if (line == own.row) {
            element += pointer<float>(op.added)[own_column];
            pointer<float>(launch.diagonal)[line] = element;
        }
        floats(launch.out, own.row)[line] = element;
    }
}

KERNEL(excerpt, launch)
{
    row_piece own = own_piece(launch.out);
    int64_t row = launch.first_row + own.row;
    const float *from = floats(launch.factor, row) + launch.first_column;
    FOR_COLUMNS (column, own)
        floats(launch.out, own.row)[column] = launch.first_column + column < row ? 0 : from[column];
}

KERNEL(corner, launch)
{
    row_piece own = own_piece(launch.corner);
    FOR_COLUMNS (column, own) {
        if (column < own.row)
            continue;
        float element = floats(launch.corner, own.row)[column], square = element * element;
        floats(launch.out, own.row)[column] = element;
        if (column > own.row)
            continue;
        float least = LEAST_PIVOT * pointer<float>(launch.diagonal)[column];
        bool sound = square > least && element > 0 && square < INFINITY;
        if (!sound || pointer<int32_t>(launch.info)[column / CORNER_LINES * MOST_BATCHED] != 0)
            atomicOr(pointer<int32_t>(launch.failed), 1);
    }
}

KERNEL(reorder, launch)
{
    row_piece own = own_piece(launch.by_line);
    const int32_t *last = pointer<int32_t>(launch.order) + launch.by_line.columns - 1;
    float *by_line = floats(launch.by_line, own.row);
    float *by_column = floats(launch.by_column, own.row);
    FOR_COLUMNS (line, own) {
        if (launch.to_lines)
            by_line[line] = by_column[last[-line]];
        else
            by_column[last[-line]] = by_line[line];
    }
}
