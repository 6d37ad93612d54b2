/*
 * HQQ's solver; see kernels/half_quadratic.h. Half a warp takes a group, with a lane for each
 * start.
 */
#include "kernels/cuda/warps.cuh"

struct hqq_group {
    const grid &on;
    const float *weights;
    int64_t count;
    float top; /* the highest code */
};

/* A float's bits are nearly linear in its logarithm, which gives factor * x^power to about 4%. */
DEVICE float rough_power(float x, float power, float factor)
{
    float offset = (float)float_bits(factor) - power * (float)float_bits(1);
    return float_from_bits((uint32_t)(int32_t)fmaf((float)(int32_t)float_bits(x), power, offset));
}

DEVICE float lp_power(float x)
{
    return exp2f(LP_POWER * log2f(fabsf(x)));
}

DEVICE float hqq_stored_scale(const hqq_group &group, float scale)
{
    return rounded_to(group.on.scale_type, fmaxf(scale, least_scale(group.on.scale_type)));
}

DEVICE float hqq_stored_zero(const hqq_group &group, float zero)
{
    if (grid_has_free_zero(&group.on))
        return rounded_to(group.on.scale_type, zero);
    return group.on.symmetric ? grid_levels_of(&group.on).zero : round_within(zero, 0, group.top);
}

DEVICE grid_parameters hqq_start(const hqq_group &group, int start)
{
    float below = -INFINITY, above = -INFINITY;
    for (int64_t k = start; k < group.count; k += STARTS) {
        below = fmaxf(below, -group.weights[k]);
        above = fmaxf(above, group.weights[k]);
    }
    float least = -lanes_max<STARTS>(below), most = lanes_max<STARTS>(above);
    minmax_grid range = minmax_between(&group.on, group.top, least, most);
    float scale =
        hqq_stored_scale(group, start_scale(group.on.scale_type, group.top, range, start));
    return {scale, hqq_stored_zero(group, start_zero(group.top, range, scale, start))};
}

/*
 * Returns the point's loss, and moves it on. Each error r is split into e, which the L0.7 norm's
 * proximal operator keeps, and u = r - e = sign(r) min(|r|, |r|^(p - 1) / beta). The new point is
 * the least-squares fit of W - e on q, the codes less the zero.
 */
DEVICE float hqq_descend(const hqq_group &group, grid_parameters &point, float beta)
{
    float inverse = 1 / point.scale, slack = 1 / beta;
    float powers = 0, q_sum = 0, u_sum = 0, qq = 0, uq = 0;
    for (int64_t k = 0; k < group.count; k++) {
        float x = fmaf(group.weights[k], inverse, point.zero), code = round_within(x, 0, group.top);
        float r = x - code, limit = rough_power(fabsf(r), LP_POWER - 1, slack);
        float q = code - point.zero, u = fminf(fmaxf(r, -limit), limit);
        powers += rough_power(fabsf(r), LP_POWER, 1);
        q_sum += q;
        u_sum += u;
        qq = fmaf(q, q, qq);
        uq = fmaf(u, q, uq);
    }
    float loss = powers * lp_power(point.scale);
    float share = grid_has_free_zero(&group.on) ? 1 / (float)group.count : 0;
    float slope = (uq - u_sum * q_sum * share) / fmaxf(qq - q_sum * q_sum * share, 0.25F);
    slope = fminf(fmaxf(slope, -0.5F), 0.5F);
    point = {hqq_stored_scale(group, point.scale * (1 + slope)),
             hqq_stored_zero(group, point.zero - (u_sum - slope * q_sum) * share / (1 + slope))};
    return loss;
}

KERNEL(hqq_fit, op)
{
    int64_t width = op.weights.columns, size = grid_group_size(&op.grid, width);
    int64_t groups = grid_group_count(&op.grid, width), last = op.weights.rows * groups - 1;
    /* The lanes past the last group repeat it, since shuffles need them. */
    int64_t own = (warp_index() * WARP + lane_index()) / STARTS, index = min64(own, last);
    int64_t first = index % groups * size;
    int start = lane_index() % STARTS;
    hqq_group group = {op.grid, floats(op.weights, index / groups) + first,
                       min64(size, width - first), grid_levels_of(&op.grid).high};
    grid_parameters point = hqq_start(group, start), best = point;
    float least = INFINITY, beta = FIRST_BETA;
    int visits = op.fitting == FITTING_SOLVED ? descent_updates(&op.grid) + 1 : 0;
    for (int visit = 0; visit < visits; visit++, beta *= BETA_GROWTH) {
        grid_parameters visited = point;
        float loss = hqq_descend(group, point, beta);
        best = loss < least ? visited : best;
        least = loss < least ? loss : least;
    }
    uint32_t key = start_key(least, (uint32_t)start);
    if (~lanes_max<STARTS>(~key) == key && own == index) {
        pointer<float>(op.scales)[index] = best.scale;
        pointer<float>(op.zeros)[index] = best.zero;
    }
}

/* A warp takes a row. */
KERNEL(hqq_encode, op)
{
    row_piece own = {warp_index(), 0, op.weights.columns};
    if (own.row >= op.weights.rows)
        return;
    uint32_t size = (uint32_t)grid_group_size(&op.grid, own.end);
    int64_t first_group = own.row * grid_group_count(&op.grid, own.end);
    float top = grid_levels_of(&op.grid).high;
    row_norms sums = {};
    FOR_COLUMNS (column, own) {
        int64_t at = first_group + (uint32_t)column / size;
        grid_parameters fitted = {pointer<float>(op.scales)[at], pointer<float>(op.zeros)[at]};
        float weight = floats(op.weights, own.row)[column];
        float code = round_within(weight / fitted.scale + fitted.zero, 0, top);
        float error = weight - grid_decode(fitted, code);
        pointer<uint8_t>(op.codes)[own.row * own.end + column] = (uint8_t)(int32_t)code;
        sums = {sums.squared_error + error * error, sums.squared_weight + weight * weight,
                sums.lp_error + lp_power(error), sums.lp_weight + lp_power(weight)};
    }
    sums = {lanes_sum(sums.squared_error), lanes_sum(sums.squared_weight), lanes_sum(sums.lp_error),
            lanes_sum(sums.lp_weight)};
    if (lane_index() == 0)
        pointer<row_norms>(op.norms)[own.row] = sums;
}
