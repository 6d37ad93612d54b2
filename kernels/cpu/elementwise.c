/* The operations that take each row by itself. */
#include "kernels/cpu/forward.h"
#include "kernels/cpu/rows.h"
#include "kernels/grid_codes.h"
#include "kernels/routing.h"

static float row_scale(struct buffer scales, int64_t row)
{
    return scales.address ? ((const float *)cpu_pointer(scales))[row] : 1;
}

static int64_t row_index(struct buffer rows, int64_t row)
{
    return rows.address ? ((const int32_t *)cpu_pointer(rows))[row] : row;
}

/* NaN and infinity stay, so that a limit hides no overflow. */
static void clamp(float *values, int64_t count, float limit)
{
    for (int64_t i = 0; i < count; i++) {
        float size = fabsf(values[i]);
        values[i] = size > limit && size < INFINITY ? copysignf(limit, values[i]) : values[i];
    }
}

static void convert_between(const struct convert_op *op, int64_t out_row, int64_t in_row)
{
    if (op->scale == 1 && op->limit == 0 && op->out.type == op->in.type) {
        memmove(matrix_at(op->out, out_row, 0), matrix_at(op->in, in_row, 0),
                (size_t)(op->out.columns * element_bytes(op->out.type)));
        return;
    }
    _Alignas(64) float values[RUN];
    for (int64_t first = 0; first < op->out.columns; first += RUN) {
        int64_t count = min64(RUN, op->out.columns - first);
        VARIANT(floats_load)(values, matrix_at(op->in, in_row, first), op->in.type, count);
        if (op->scale != 1)
            for (int64_t i = 0; i < count; i++)
                values[i] *= op->scale;
        if (op->limit != 0)
            clamp(values, count, op->limit);
        VARIANT(floats_store)(matrix_at(op->out, out_row, first), op->out.type, values, count);
    }
}

static void convert_row(const void *op, int64_t row)
{
    convert_between(op, row, row);
}

void VARIANT(cpu_convert)(struct device *device, const struct convert_op *op)
{
    VARIANT(for_each_row)(device, op->out, convert_row, op);
}

static void gather_row(const void *context, int64_t row)
{
    const struct gather_op *op = context;
    struct convert_op copy = {op->out, op->in, .scale = row_scale(op->row_scales, row)};
    convert_between(&copy, row, row_index(op->rows, row));
}

void VARIANT(cpu_gather)(struct device *device, const struct gather_op *op)
{
    VARIANT(for_each_row)(device, op->out, gather_row, op);
}

static void combine_row(const void *context, int64_t row)
{
    const struct combine_op *op = context;
    float *out = matrix_at(op->out, row_index(op->rows, row), 0);
    const float *in = matrix_at(op->in, row, 0);
    float scale = row_scale(op->row_scales, row);
    for (int64_t i = 0; i < op->in.columns; i++)
        out[i] += scale * in[i];
}

void VARIANT(cpu_combine)(struct device *device, const struct combine_op *op)
{
    VARIANT(for_each_row)(device, op->in, combine_row, op);
}

static void route_row(const void *context, int64_t row)
{
    const struct route_op *op = context;
    struct expert_choice *choices = cpu_pointer(op->choices);
    choose_experts(op, (struct token_routing){matrix_at(op->logits, row, 0),
                                              matrix_at(op->spare, row, 0),
                                              cpu_pointer(op->correction), cpu_pointer(op->factors),
                                              choices + row * op->routing.active_count});
    ((float *)cpu_pointer(op->shared_gates))[row] =
        op->shared_logits.rows ? routing_sigmoid(*(float *)matrix_at(op->shared_logits, row, 0))
                               : 1;
}

void VARIANT(cpu_route)(struct device *device, const struct route_op *op)
{
    VARIANT(for_each_row)(device, op->logits, route_row, op);
}

static void decode_row(const void *context, int64_t row)
{
    const struct decode_op *op = context;
    const struct grid *grid = &op->grid;
    int64_t columns = op->out.columns, size = grid_group_size(grid, columns);
    int64_t group = row * grid_group_count(grid, columns), units = grid_unit_count(grid, columns);
    const uint8_t *codes = (const uint8_t *)cpu_pointer(op->codes) + row * columns;
    const float *scales = cpu_pointer(op->scales), *zeros = cpu_pointer(op->zeros);
    float unit = units ? ((const float *)cpu_pointer(op->units))[row * units] : 0;
    _Alignas(64) float values[RUN];
    for (int64_t first = 0; first < columns; first += RUN) {
        int64_t count = min64(RUN, columns - first);
        for (int64_t i = 0; i < count; i++) {
            int64_t at = group + (first + i) / size;
            values[i] = grid_weight(grid, (struct grid_parameters){scales[at], zeros[at]}, unit,
                                    codes[first + i]);
        }
        VARIANT(floats_store)(matrix_at(op->out, row, first), op->out.type, values, count);
    }
}

void VARIANT(cpu_decode)(struct device *device, const struct decode_op *op)
{
    VARIANT(for_each_row)(device, op->out, decode_row, op);
}

static void difference_row(const void *context, int64_t row)
{
    const struct difference_op *op = context;
    _Alignas(64) float a[RUN], b[RUN];
    for (int64_t first = 0; first < op->out.columns; first += RUN) {
        int64_t count = min64(RUN, op->out.columns - first);
        VARIANT(floats_load)(a, matrix_at(op->a, row, first), op->a.type, count);
        VARIANT(floats_load)(b, matrix_at(op->b, row, first), op->b.type, count);
        for (int64_t i = 0; i < count; i++)
            a[i] -= b[i];
        VARIANT(floats_store)(matrix_at(op->out, row, first), op->out.type, a, count);
    }
}

void VARIANT(cpu_difference)(struct device *device, const struct difference_op *op)
{
    VARIANT(for_each_row)(device, op->out, difference_row, op);
}

static void row_dot_row(const void *context, int64_t row)
{
    const struct row_dot_op *op = context;
    _Alignas(64) float a[RUN], b[RUN];
    float sum = 0;
    for (int64_t first = 0; first < op->a.columns; first += RUN) {
        int64_t count = min64(RUN, op->a.columns - first);
        VARIANT(floats_load)(a, matrix_at(op->a, row, first), op->a.type, count);
        VARIANT(floats_load)(b, matrix_at(op->b, row, first), op->b.type, count);
        sum += vector_dot(a, b, count);
    }
    ((float *)cpu_pointer(op->out))[row] = sum;
}

void VARIANT(cpu_row_dot)(struct device *device, const struct row_dot_op *op)
{
    VARIANT(for_each_row)(device, op->a, row_dot_row, op);
}

enum { SQUARED_COLUMNS = 256 }; /* in one task */

static void column_squares_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const struct column_squares_op *op = context;
    int64_t first = task * SQUARED_COLUMNS, count = min64(SQUARED_COLUMNS, op->in.columns - first);
    _Alignas(64) float values[SQUARED_COLUMNS] = {0}, sums[SQUARED_COLUMNS] = {0};
    for (int64_t row = 0; row < op->in.rows; row++) {
        VARIANT(floats_load)(values, matrix_at(op->in, row, first), op->in.type, count);
        for (int i = 0; i < SQUARED_COLUMNS; i++)
            sums[i] += values[i] * values[i];
    }
    VARIANT(floats_store)((float *)cpu_pointer(op->out) + first, ELEMENT_F32, sums, count);
}

void VARIANT(cpu_column_squares)(struct device *device, const struct column_squares_op *op)
{
    pool_run(((struct cpu *)device)->pool, divide_up(op->in.columns, SQUARED_COLUMNS),
             column_squares_task, (void *)op);
}

static void normalise(const struct norm_op *op, int64_t row, int64_t left)
{
    const float *in = matrix_at(op->in, row, left), *gain = cpu_pointer(op->gain);
    float mean = vector_dot(in, in, op->width) / (float)op->width;
    /* Dividing by an infinite mean would turn an overflow into zeros. */
    float scale = isinf(mean) ? NAN : 1 / sqrtf(mean + op->epsilon);
    _Alignas(64) float values[RUN];
    for (int64_t first = 0; first < op->width; first += RUN) {
        int64_t count = min64(RUN, op->width - first);
        void *out = matrix_at(op->out, row, left + first);
        for (int64_t i = 0; i < count; i++)
            values[i] = in[first + i] * scale * gain[first + i];
        if (op->accumulate)
            for (int64_t i = 0; i < count; i++)
                values[i] += ((const float *)out)[i];
        VARIANT(floats_store)(out, op->out.type, values, count);
    }
}

static void norm_row(const void *context, int64_t row)
{
    const struct norm_op *op = context;
    for (int64_t left = 0; left < op->in.columns; left += op->width)
        normalise(op, row, left);
}

void VARIANT(cpu_norm)(struct device *device, const struct norm_op *op)
{
    VARIANT(for_each_row)(device, op->in, norm_row, op);
}

/* Pair i is channels[i * step] and the one `gap` after it. */
static ALWAYS_INLINE void rotate(float *channels, const float *restrict table, int64_t pairs,
                                 int64_t step, int64_t gap)
{
    for (int64_t i = 0; i < pairs; i++) {
        float x = channels[i * step], y = channels[i * step + gap];
        channels[i * step] = x * table[i] - y * table[pairs + i];
        channels[i * step + gap] = y * table[i] + x * table[pairs + i];
    }
}

static void rope_row(const void *context, int64_t row)
{
    const struct rope_op *op = context;
    const float *table = matrix_at(op->table, row_index(op->positions, row), 0);
    int64_t pairs = op->table.columns / 2;
    for (int64_t left = op->first; left < op->heads.columns; left += op->head_size) {
        float *channels = matrix_at(op->heads, row, left);
        if (op->adjacent)
            rotate(channels, table, pairs, 2, 1);
        else
            rotate(channels, table, pairs, 1, pairs);
    }
}

void VARIANT(cpu_rope)(struct device *device, const struct rope_op *op)
{
    VARIANT(for_each_row)(device, op->heads, rope_row, op);
}

/* beta tanh(x / beta), by its series where the quotient would cancel. Infinity gives NaN. */
static ALWAYS_INLINE vector soften(vector x, float beta)
{
    vector u = x / beta, square = u * u;
    vector series = u * (1 + square * (square * (2.0F / 15 - square * (17.0F / 315)) - 1.0F / 3));
    return beta * vector_select(square < 0.04F, series, 2 / (1 + vector_exp(-2 * u)) - 1) + x * 0;
}

/* SiLU and GELU are x * sigmoid(y): (1 + tanh(u)) / 2 is sigmoid(2u). */
static ALWAYS_INLINE vector activate(enum activation activation, vector x)
{
    const float twice_root = 1.59576912F; /* 2 sqrt(2 / pi) */
    vector y = x;
    for (int lane = 0; activation == ACTIVATION_SOFTPLUS && lane < VECTOR_LANES; lane++)
        y[lane] = x[lane] > 20 ? x[lane] : log1pf(expf(x[lane]));
    if (activation == ACTIVATION_SOFTPLUS || activation == ACTIVATION_NONE)
        return y;
    if (activation == ACTIVATION_RELU_SQUARED)
        return vector_select(x < 0, vector_of(0.0F), x * x);
    if (activation == ACTIVATION_GELU_TANH)
        y *= (x * x * 0.044715F + 1) * twice_root;
    if (activation == ACTIVATION_SWIGLU_OAI)
        y *= 1.702F;
    if (activation == ACTIVATION_SITU)
        x = soften(x, SITU_BETA);
    return (activation == ACTIVATION_SIGMOID ? vector_of(1.0F) : x) / (1 + vector_exp(-y));
}

static void convolve_row(const void *context, int64_t row)
{
    const struct convolve_op *op = context;
    int64_t taps = op->kernel.rows, position = ((const int32_t *)cpu_pointer(op->positions))[row];
    _Alignas(64) float values[RUN];
    for (int64_t first = 0; first < op->out.columns; first += RUN) {
        int64_t count = min64(RUN, op->out.columns - first);
        memset(values, 0, sizeof values);
        if (op->bias.address)
            memcpy(values, (const float *)cpu_pointer(op->bias) + first,
                   (size_t)count * sizeof *values);
        for (int64_t back = min64(position / op->dilation, taps - 1); back >= 0; back--) {
            const float *in = matrix_at(op->in, row - back * op->dilation, first),
                        *weights = matrix_at(op->kernel, taps - 1 - back, first);
            for (int64_t i = 0; i < count; i++)
                values[i] += weights[i] * in[i];
        }
        for (int64_t i = 0; op->silu && i < count; i += VECTOR_LANES)
            *(vector *)(values + i) = activate(ACTIVATION_SILU, *(vector *)(values + i));
        memcpy(matrix_at(op->out, row, first), values, (size_t)count * sizeof *values);
    }
}

void VARIANT(cpu_convolve)(struct device *device, const struct convolve_op *op)
{
    VARIANT(for_each_row)(device, op->out, convolve_row, op);
}

/* A run of gates and of ups, taken apart and clamped. */
static void prepare_gated(const struct gated_op *op, int64_t row, int64_t first, int64_t count,
                          float *gates, float *ups)
{
    int64_t step = op->interleaved ? 2 : 1;
    const float *gate = matrix_at(op->gate, row, first * step);
    const float *up = op->interleaved  ? gate + 1
                      : op->up.columns ? matrix_at(op->up, row, first)
                                       : NULL;
    for (int64_t i = 0; i < count; i++) {
        float x = gate[i * step];
        gates[i] = op->limit > 0 && x > op->limit && x < INFINITY ? op->limit : x;
        ups[i] = up ? up[i * step] : 1;
    }
    if (op->limit > 0)
        clamp(ups, count, op->limit);
    for (int64_t i = 0; op->activation == ACTIVATION_SWIGLU_OAI && i < count; i++)
        ups[i] += 1;
}

static void gated_row(const void *context, int64_t row)
{
    const struct gated_op *op = context;
    float scale = row_scale(op->row_scales, row);
    bool plain = op->up.columns && !op->interleaved && op->limit == 0 &&
                 op->activation != ACTIVATION_SWIGLU_OAI;
    _Alignas(64) float values[RUN], ups[RUN];
    for (int64_t first = 0; first < op->out.columns; first += RUN) {
        int64_t count = min64(RUN, op->out.columns - first);
        const float *gate = plain ? matrix_at(op->gate, row, first) : values;
        const float *up = plain ? matrix_at(op->up, row, first) : ups;
        if (!plain)
            prepare_gated(op, row, first, count, values, ups);
        for (int64_t i = 0; i < count; i += VECTOR_LANES) {
            vector factor = vector_load(up + i, count - i);
            if (op->activation == ACTIVATION_SITU)
                factor = soften(factor, SITU_UP_BETA);
            *(vector *)(values + i) =
                activate(op->activation, vector_load(gate + i, count - i)) * factor * scale;
        }
        VARIANT(floats_store)(matrix_at(op->out, row, first), op->out.type, values, count);
    }
}

void VARIANT(cpu_gated)(struct device *device, const struct gated_op *op)
{
    VARIANT(for_each_row)(device, op->out, gated_row, op);
}
