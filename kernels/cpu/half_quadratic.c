/*
 * HQQ's solver; see kernels/half_quadratic.h. Each vector lane descends from a start of its own, so
 * lanes never mix, and nothing is transposed.
 */
#include <assert.h>

#include "kernels/half_quadratic.h"

#include "kernels/cpu/rows.h"
#include "kernels/cpu/solver.h"

enum { PIECE = 256 };

struct group {
    const struct grid *grid;
    const float *weights;
    int64_t count;
    float top; /* the highest code */
};

struct candidates {
    float scales[STARTS], zeros[STARTS];
};

/* Sums over a group, with q a code less the zero, and u its error after shrinkage is taken off. */
struct moments {
    vector powers, q, qq, u, uq;
};

static ALWAYS_INLINE vector vector_abs(vector x)
{
    return (vector)((vector_bits)x & INT32_MAX);
}

/* A float's bits are nearly linear in its logarithm, which gives factor * x^power to about 4%. */
static ALWAYS_INLINE vector rough_power(vector x, float power, float factor)
{
    float offset = (float)float_bits(factor) - power * (float)float_bits(1);
    vector bits = __builtin_convertvector((vector_bits)x, vector);
    bits = vector_multiply_add(bits, vector_of(power), vector_of(offset));
    return (vector) __builtin_convertvector(bits, vector_bits);
}

/* |x|^LP_POWER, to about 1e-6. */
static ALWAYS_INLINE vector lp_power(vector x)
{
    /* |x| = m 2^n with m from 1/sqrt(2) to sqrt(2), and log m = 2 artanh((m - 1) / (m + 1)). */
    vector_bits bits = (vector_bits)vector_abs(x), n = (bits - 0x3f3504f3) >> 23;
    vector m = (vector)(bits - n * (1 << 23)), t = (m - 1) / (m + 1), square = t * t;
    vector logarithm = t * (2 + square * (2.0F / 3 + square * (2.0F / 5))) +
                       __builtin_convertvector(n, vector) * 0.69314718F;
    return (vector)((vector_bits)vector_exp(logarithm * LP_POWER) & (bits != 0));
}

/* ---- Starts ---- */

static struct minmax_grid minmax_of(const struct group *group)
{
    vector low = vector_of(group->weights[0]), high = low;
    int64_t k = 0;
    for (; k + VECTOR_LANES <= group->count; k += VECTOR_LANES) {
        low = vector_min(low, *(const vector *)(group->weights + k));
        high = vector_max(high, *(const vector *)(group->weights + k));
    }
    float least = low[0], most = high[0];
    for (int lane = 1; lane < VECTOR_LANES; lane++) {
        least = low[lane] < least ? low[lane] : least;
        most = high[lane] > most ? high[lane] : most;
    }
    for (; k < group->count; k++) {
        least = fminf(least, group->weights[k]);
        most = fmaxf(most, group->weights[k]);
    }
    return minmax_between(group->grid, group->top, least, most);
}

static ALWAYS_INLINE void store_as(enum element type, float *values)
{
    if (type == ELEMENT_BF16)
        for (int i = 0; i < STARTS; i++)
            values[i] = bf16_to_float(float_to_bf16(values[i]));
    else if (type == ELEMENT_F16)
        for (int i = 0; i < STARTS; i++)
            values[i] = f16_to_float(float_to_f16(values[i]));
}

static void store_scales(enum element type, float *scales)
{
    float least = least_scale(type);
    for (int i = 0; i < STARTS; i++)
        scales[i] = scales[i] > least ? scales[i] : least;
    store_as(type, scales);
}

static ALWAYS_INLINE void store_zeros(const struct group *group, float *zeros)
{
    const struct grid *grid = group->grid;
    if (grid_has_free_zero(grid)) {
        store_as(grid->scale_type, zeros);
        return;
    }
    float middle = grid->kind == GRID_BALANCED ? group->top / 2 : grid_middle(*grid);
    for (int i = 0; i < STARTS; i++)
        zeros[i] = grid->symmetric ? middle : round_within(zeros[i], 0, group->top);
}

static struct candidates starts_of(const struct group *group)
{
    enum element type = group->grid->scale_type;
    struct minmax_grid range = minmax_of(group);
    struct candidates starts;
    for (int i = 0; i < STARTS; i++)
        starts.scales[i] = start_scale(type, group->top, range, i);
    store_scales(type, starts.scales);
    for (int i = 0; i < STARTS; i++)
        starts.zeros[i] = start_zero(group->top, range, starts.scales[i], i);
    store_zeros(group, starts.zeros);
    return starts;
}

/* ---- Descent ---- */

/*
 * Rounds the group, and splits each error r into e, which the L0.7 norm's proximal operator keeps,
 * and u = r - e = sign(r) min(|r|, |r|^(p - 1) / beta). With beta 0, only `powers` is summed.
 */
static ALWAYS_INLINE struct moments sum_moments(const struct group *group, vector scale,
                                                vector zero, float beta)
{
    const vector inverse = 1 / scale, top = vector_of(group->top), shift = vector_of(0x1.8p23F);
    const float slack = beta > 0 ? 1 / beta : 0;
    struct moments sums = {0};
    for (int64_t k = 0; k < group->count; k++) {
        vector x = vector_multiply_add(vector_of(group->weights[k]), inverse, zero);
        vector code = (vector_min(vector_max(x, vector_of(0)), top) + shift) - shift;
        vector r = x - code, size = vector_abs(r);
        sums.powers += rough_power(size, LP_POWER, 1);
        if (!(beta > 0))
            continue;
        vector limit = rough_power(size, LP_POWER - 1, slack), q = code - zero;
        vector u = vector_min(vector_max(r, -limit), limit);
        sums.q += q;
        sums.u += u;
        sums.qq = vector_multiply_add(q, q, sums.qq);
        sums.uq = vector_multiply_add(u, q, sums.uq);
    }
    return sums;
}

/* Least squares of W - e on the codes: u = offset + slope * q, with no offset if the zero is fixed.
 */
static ALWAYS_INLINE void refit(const struct group *group, const struct moments *sums,
                                vector *scale, vector *zero)
{
    float share = grid_has_free_zero(group->grid) ? 1 / (float)group->count : 0;
    vector spread = vector_max(sums->qq - sums->q * sums->q * share, vector_of(0.25F));
    vector slope = (sums->uq - sums->u * sums->q * share) / spread;
    slope = vector_min(vector_max(slope, vector_of(-0.5F)), vector_of(0.5F));
    *scale *= 1 + slope;
    *zero -= (sums->u - slope * sums->q) * share / (1 + slope);
}

/* The best point that each lane has visited. */
struct best {
    struct candidates points;
    float losses[STARTS];
};

/* Judges every candidate as it is stored, and unless beta is 0 moves it on. */
static ALWAYS_INLINE void descend(const struct group *group, struct candidates *points, float beta,
                                  struct best *best)
{
    for (int first = 0; first < STARTS; first += VECTOR_LANES) {
        vector *scale = (vector *)(points->scales + first);
        vector *zero = (vector *)(points->zeros + first);
        struct moments sums = sum_moments(group, *scale, *zero, beta);
        vector loss = sums.powers * lp_power(*scale), *least = (vector *)(best->losses + first);
        vector *best_scale = (vector *)(best->points.scales + first);
        vector *best_zero = (vector *)(best->points.zeros + first);
        *best_scale = vector_select(loss < *least, *scale, *best_scale);
        *best_zero = vector_select(loss < *least, *zero, *best_zero);
        *least = vector_min(loss, *least);
        if (beta > 0)
            refit(group, &sums, scale, zero);
    }
}

static struct grid_parameters fit_parameters(const struct group *group, enum fitting fitting)
{
    struct candidates points = starts_of(group);
    if (fitting == FITTING_RANGE)
        return (struct grid_parameters){points.scales[0], points.zeros[0]};
    struct best best = {.points = points};
    for (int i = 0; i < STARTS; i++)
        best.losses[i] = INFINITY;
    float beta = FIRST_BETA;
    for (int updates = descent_updates(group->grid); updates > 0; updates--) {
        descend(group, &points, beta, &best);
        store_scales(group->grid->scale_type, points.scales);
        store_zeros(group, points.zeros);
        beta *= BETA_GROWTH;
    }
    descend(group, &points, 0, &best);
    uint32_t least = UINT32_MAX;
    for (uint32_t i = 0; i < STARTS; i++) {
        uint32_t key = start_key(best.losses[i], i);
        least = key < least ? key : least;
    }
    return (struct grid_parameters){best.points.scales[least % STARTS],
                                    best.points.zeros[least % STARTS]};
}

/* ---- Codes and errors ---- */

struct vector_norms {
    vector squared_error, squared_weight, lp_error, lp_weight;
};

static void encode(const struct group *group, struct grid_parameters parameters,
                   uint8_t *restrict codes, struct vector_norms *sums)
{
    const float top = group->top;
    for (int64_t first = 0; first < group->count; first += PIECE) {
        const float *weights = group->weights + first;
        int64_t count = min64(PIECE, group->count - first);
        float errors[PIECE];
        for (int64_t k = 0; k < count; k++) {
            float code = round_within(weights[k] / parameters.scale + parameters.zero, 0, top);
            codes[first + k] = (uint8_t)(int32_t)code;
            errors[k] = weights[k] - grid_decode(parameters, code);
        }
        for (int64_t k = 0; k < count; k += VECTOR_LANES) {
            vector weight = vector_load(weights + k, count - k);
            vector error = vector_load(errors + k, count - k);
            sums->squared_error += error * error;
            sums->squared_weight += weight * weight;
            sums->lp_error += lp_power(error);
            sums->lp_weight += lp_power(weight);
        }
    }
}

static void solve_row(const void *context, int64_t row)
{
    const struct half_quadratic_op *op = context;
    const struct grid *grid = &op->grid;
    int64_t columns = op->weights.columns, size = grid_group_size(grid, columns);
    int64_t at = row * grid_group_count(grid, columns);
    float *scales = cpu_pointer(op->scales), *zeros = cpu_pointer(op->zeros);
    uint8_t *codes = cpu_pointer(buffer_at(op->codes, row * columns));
    struct vector_norms sums = {0};
    for (int64_t first = 0; first < columns; first += size, at++) {
        struct group group = {grid, matrix_at(op->weights, row, first),
                              min64(size, columns - first),
                              (float)((1 << grid->bits) - (grid->kind == GRID_BALANCED ? 2 : 1))};
        if (op->fitting != FITTING_GIVEN) {
            struct grid_parameters found = fit_parameters(&group, op->fitting);
            scales[at] = found.scale;
            zeros[at] = found.zero;
        }
        encode(&group, (struct grid_parameters){scales[at], zeros[at]}, codes + first, &sums);
    }
    ((struct row_norms *)cpu_pointer(op->norms))[row] =
        (struct row_norms){vector_sum(sums.squared_error), vector_sum(sums.squared_weight),
                           vector_sum(sums.lp_error), vector_sum(sums.lp_weight)};
}

void VARIANT(cpu_half_quadratic)(struct device *device, const struct half_quadratic_op *op)
{
    assert(op->weights.type == ELEMENT_F32 && grid_is_affine(&op->grid));
    VARIANT(for_each_row)(device, op->weights, solve_row, op);
}
