/* Folds logits into running sums, rescaled whenever a larger logit arrives. */
#include <assert.h>
#include <float.h>

#include "kernels/cpu/forward.h"
#include "kernels/cpu/rows.h"

/* cap * tanh(x / cap), except that infinity stays. */
static ALWAYS_INLINE vector soften(vector x, float cap)
{
    vector capped = cap - 2 * cap / (vector_exp(x * (2 / cap)) + 1);
    return vector_select(x * 0 == 0, capped, x);
}

/* Pads to a whole vector with logits too low to count. */
static void load_logits(const struct score_op *op, const float *from, int64_t count, float *logits)
{
    for (int64_t i = 0; i < count; i += VECTOR_LANES) {
        vector values = vector_load(from + i, count - i) * op->scale;
        if (op->soft_cap != 0)
            values = soften(values, op->soft_cap);
        *(vector *)(logits + i) = values;
    }
    for (int64_t i = count; i % VECTOR_LANES; i++)
        logits[i] = -FLT_MAX; /* finite, so that r - q is 0 there */
}

static float largest_of(const float *logits, int64_t count)
{
    vector lanes = vector_of(-INFINITY);
    for (int64_t i = 0; i < count; i += VECTOR_LANES)
        lanes = vector_max(*(const vector *)(logits + i), lanes);
    float largest = -INFINITY;
    for (int lane = 0; lane < min64(VECTOR_LANES, count); lane++)
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    return largest;
}

static void raise_largest(struct score *score, int model, const float *logits, int64_t count,
                          int64_t first_id)
{
    float largest = largest_of(logits, count);
    if (!(largest > score->largest[model]))
        return;
    double shrink = exp((double)score->largest[model] - largest);
    score->sum[model] *= shrink;
    if (model == 0)
        score->logit_gap *= shrink;
    int64_t best = 0;
    while (best < count - 1 && logits[best] != largest)
        best++;
    score->largest[model] = largest;
    score->best[model] = (int32_t)(first_id + best);
}

static void add_terms(struct score *score, const float *r, const float *q, int64_t count)
{
    vector r_sum = {0}, q_sum = {0}, logit_gap = {0};
    for (int64_t i = 0; i < count; i += VECTOR_LANES) {
        vector r_values = *(const vector *)(r + i), q_values = *(const vector *)(q + i);
        vector weights = vector_exp(r_values - score->largest[0]);
        r_sum += weights;
        q_sum += vector_exp(q_values - score->largest[1]);
        logit_gap += weights * (r_values - q_values);
    }
    for (int lane = 0; lane < VECTOR_LANES; lane++) {
        score->sum[0] += r_sum[lane];
        score->sum[1] += q_sum[lane];
        score->logit_gap += logit_gap[lane];
    }
}

static void score_row(const void *context, int64_t row)
{
    const struct score_op *op = context;
    struct score *score = (struct score *)cpu_pointer(op->scores) + row;
    int64_t target = ((const int32_t *)cpu_pointer(op->targets))[row] - op->first_id;
    if (op->first_id == 0)
        score->largest[0] = score->largest[1] = -INFINITY;
    _Alignas(64) float logits[2][RUN];
    for (int64_t first = 0; first < op->logits[0].columns; first += RUN) {
        int64_t count = min64(RUN, op->logits[0].columns - first);
        for (int model = 0; model < 2; model++) {
            load_logits(op, matrix_at(op->logits[model], row, first), count, logits[model]);
            raise_largest(score, model, logits[model], count, op->first_id + first);
            if (target >= first && target < first + count)
                score->target[model] = logits[model][target - first];
        }
        add_terms(score, logits[0], logits[1], count);
    }
}

void VARIANT(cpu_score)(struct device *device, const struct score_op *op)
{
    assert(op->logits[0].rows == op->logits[1].rows &&
           op->logits[0].columns == op->logits[1].columns);
    VARIANT(for_each_row)(device, op->logits[0], score_row, op);
}
