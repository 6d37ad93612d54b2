/* The indexers of sparse attention: pooling keys, and choosing which of them each query sees. */
#include "kernels/cpu/forward.h"
#include "kernels/cpu/panel.h"

static void layer_norm_row(const void *context, int64_t row)
{
    const struct layer_norm_op *op = context;
    const float *in = matrix_at(op->in, row, 0), *gain = cpu_pointer(op->gain),
                *bias = cpu_pointer(op->bias);
    float *out = matrix_at(op->out, row, 0), mean = 0;
    int64_t width = op->in.columns;
    for (int64_t i = 0; i < width; i++)
        mean += in[i] / (float)width;
    for (int64_t i = 0; i < width; i++)
        out[i] = in[i] - mean;
    float scale = 1 / sqrtf(vector_dot(out, out, width) / (float)width + op->epsilon);
    for (int64_t i = 0; i < width; i++)
        out[i] = out[i] * scale * gain[i] + bias[i];
}

void VARIANT(cpu_layer_norm)(struct device *device, const struct layer_norm_op *op)
{
    VARIANT(for_each_row)(device, op->in, layer_norm_row, op);
}

static void pool_row(const void *context, int64_t row)
{
    const struct pool_op *op = context;
    int64_t position = ((const int32_t *)cpu_pointer(op->positions))[row], width = op->out.columns;
    float *out = memset(matrix_at(op->out, row, 0), 0, (size_t)width * sizeof *out);
    if ((position + 1) % op->ratio)
        return;
    int64_t overlap = op->in.columns - width;
    int64_t members = min64(overlap ? 2 * op->ratio : op->ratio, position + 1);
    for (int64_t c = 0; c < width; c += VECTOR_LANES) {
        vector largest = vector_of(-1e30F), total = {0}, sum = {0};
        for (int64_t back = 0; back < members; back++) { /* a running softmax */
            int64_t column = c + (back < op->ratio ? overlap : 0);
            vector score = {0};
            if (op->gates.columns)
                score = vector_load(matrix_at(op->gates, row - back, column), width - c);
            if (op->biases.columns)
                score += vector_load(matrix_at(op->biases, (position - back) % op->ratio, column),
                                     width - c);
            vector top = vector_max(score, largest), shrink = vector_exp(largest - top),
                   weight = vector_exp(score - top);
            total = total * shrink + weight;
            sum = sum * shrink +
                  weight * vector_load(matrix_at(op->in, row - back, column), width - c);
            largest = top;
        }
        sum /= total;
        memcpy(out + c, &sum, (size_t)min64(VECTOR_LANES, width - c) * sizeof *out);
    }
}

void VARIANT(cpu_pool)(struct device *device, const struct pool_op *op)
{
    VARIANT(for_each_row)(device, op->out, pool_row, op);
}

/* ---- Choosing. A task takes a panel of queries, one in each lane. ---- */

enum { KEYS = 64 }; /* scored at a time */

struct choosing {
    const struct select_op *op;
    int64_t size, heads, panels; /* the last in the longest sample */
    float *slots;
};

/* Queries [d, PANEL], products [KEYS, PANEL], scores [longest, PANEL], and one lane of them twice.
 */
static int64_t slot_floats(int64_t size, int64_t longest)
{
    return (size + KEYS + longest) * PANEL + 2 * round_up(longest, PANEL);
}

int64_t VARIANT(select_workspace)(int64_t size, int64_t longest, int threads)
{
    return threads * slot_floats(size, longest) * (int64_t)sizeof(float);
}

/* Hoare's quickselect: the value at `rank` in descending order. It reorders `values`. */
static float ranked_value(float *values, int64_t count, int64_t rank)
{
    for (int64_t low = 0, high = count - 1; low < high;) {
        float pivot = values[rank];
        int64_t i = low, j = high;
        while (i <= j) {
            while (values[i] > pivot)
                i++;
            while (values[j] < pivot)
                j--;
            if (i <= j) {
                float swapped = values[i];
                values[i++] = values[j];
                values[j--] = swapped;
            }
        }
        low = j < rank ? i : low;
        high = rank < i ? j : high;
    }
    return values[rank];
}

static void show(float *mask, int64_t first, int64_t end)
{
    for (int64_t at = first; at < end; at++)
        mask[at / MASK_BITS] += (float)(1 << at % MASK_BITS);
}

/* Leaves each block's score at the start of `scores`, and returns their number. */
static int64_t block_scores(float *scores, int64_t groups, int64_t span)
{
    for (int64_t i = 0; i < groups; i++)
        scores[i / span] = i % span ? fmaxf(scores[i / span], scores[i]) : scores[i];
    if (groups)
        scores[(groups - 1) / span] = INFINITY;
    return divide_up(groups, span);
}

/* `scores` has one for each of the groups, and room for as many more. Ties go to the earlier. */
static void show_best(const struct select_op *op, float *mask, float *scores, int64_t groups,
                      int64_t position)
{
    int64_t count = op->span ? block_scores(scores, groups, op->span) : groups;
    int64_t step = max64(op->span, 1) * op->ratio, end = min64(groups * op->ratio, position + 1);
    float least = -INFINITY;
    int64_t ties = op->budget;
    if (count > op->budget) {
        least = ranked_value(memcpy(scores + count, scores, (size_t)count * sizeof *scores), count,
                             op->budget - 1);
        for (int64_t i = 0; i < count; i++)
            ties -= scores[i] > least;
    }
    for (int64_t i = 0; i < count; i++)
        if (scores[i] > least || (scores[i] == least && ties-- > 0))
            show(mask, i * step, min64((i + 1) * step, end));
    if (op->tail)
        show(mask, end, position + 1);
}

/* scores [keys, PANEL] = one head's products; or += their positive parts, weighted. */
static void score_head(const struct choosing *work, float *slot, struct matrix keys, int64_t top,
                       int64_t lanes, int64_t head)
{
    const struct select_op *op = work->op;
    float *products = slot + work->size * PANEL, *scores = products + KEYS * PANEL;
    _Alignas(64) float weights[PANEL] = {0};
    for (int64_t lane = 0; lane < lanes; lane++)
        weights[lane] =
            op->weights.columns ? *(const float *)matrix_at(op->weights, top + lane, head) : 1;
    VARIANT(pack_transposed)
    (slot, matrix_block(op->q, top, lanes, head * work->size, work->size), false);
    for (int64_t first = 0; first < keys.rows; first += KEYS, scores += KEYS * PANEL) {
        int64_t count = min64(KEYS, keys.rows - first);
        struct panel_product product = {op->by_block ? scores : products,
                                        PANEL,
                                        matrix_at(keys, first, 0),
                                        keys.stride,
                                        1,
                                        slot,
                                        count,
                                        PANEL,
                                        work->size,
                                        .scale = 1};
        VARIANT(panel_multiply)(&product);
        for (int64_t i = 0; !op->by_block && i < count * PANEL_VECTORS; i++)
            ((vector *)scores)[i] += ((const vector *)weights)[i % PANEL_VECTORS] *
                                     vector_max(((const vector *)products)[i], vector_of(0.0F));
    }
}

/* One query's score for each group that it may see; returns their number. NaN counts as lowest. */
static int64_t group_scores(const struct select_op *op, float *groups, const float *lane,
                            int64_t position)
{
    int64_t count = op->by_block ? position / op->ratio + 1 : (position + 1) / op->ratio;
    for (int64_t i = 0; i < count; i++) {
        groups[i] = op->by_block && i >= count - op->local ? INFINITY : -INFINITY;
        int64_t first = op->by_block ? i * op->ratio : i,
                end = op->by_block ? min64(first + op->ratio, position + 1) : i + 1;
        for (int64_t key = first; key < end; key++)
            groups[i] = lane[key * PANEL] > groups[i] ? lane[key * PANEL] : groups[i];
    }
    return count;
}

static void keep_candidates(const struct select_op *op, int64_t row, float *groups, int64_t count)
{
    const float *mask = matrix_at(op->candidates, row, 0);
    for (int64_t i = 0, at = 0; i < count; i++, at += op->ratio)
        groups[i] = (int)mask[at / MASK_BITS] >> at % MASK_BITS & 1 ? groups[i] : -INFINITY;
}

static void select_task(void *context, int64_t task, int thread)
{
    const struct choosing *work = context;
    const struct select_op *op = work->op;
    const int32_t *start = (const int32_t *)cpu_pointer(op->starts) + task / work->panels;
    int64_t first = (work->panels - 1 - task % work->panels) * PANEL, top = start[0] + first;
    int64_t lanes = min64(PANEL, start[1] - top), step = op->by_block ? 1 : op->ratio;
    if (lanes <= 0)
        return;
    float *slot = work->slots + thread * slot_floats(work->size, op->longest);
    float *scores = slot + (work->size + KEYS) * PANEL, *groups = scores + op->longest * PANEL;
    struct matrix keys = matrix_rows(op->k, start[0] + step - 1, (first + lanes) / step);
    keys.stride *= step;
    int64_t masks = op->by_block ? work->heads : 1, words = op->mask.columns / masks;
    bool hides = first + lanes > op->budget * op->ratio * max64(op->span, 1);
    for (int64_t index = 0; index < masks; index++) {
        memset(scores, 0, (size_t)keys.rows * PANEL * sizeof *scores);
        for (int64_t head = index; head < work->heads && hides; head += masks)
            score_head(work, slot, keys, top, lanes, head);
        for (int64_t lane = 0; lane < lanes; lane++) {
            float *mask = memset(matrix_at(op->mask, top + lane, index * words), 0,
                                 (size_t)words * sizeof *mask);
            int64_t count = group_scores(op, groups, scores + lane, first + lane);
            if (op->candidates.columns)
                keep_candidates(op, top + lane, groups, count);
            show_best(op, mask, groups, count, first + lane);
        }
    }
}

void VARIANT(cpu_select)(struct device *device, const struct select_op *op)
{
    struct cpu *cpu = (struct cpu *)device;
    struct choosing work = {op, op->k.columns, op->q.columns / op->k.columns,
                            .panels = divide_up(op->longest, PANEL)};
    int64_t bytes = VARIANT(select_workspace)(work.size, op->longest, pool_threads(cpu->pool));
    work.slots = cpu_workspace(cpu, bytes, "select");
    if (work.slots)
        pool_run(cpu->pool, op->samples * work.panels, select_task, &work);
}
