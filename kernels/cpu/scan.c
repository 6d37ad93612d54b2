/*
 * Linear attention a token at a time, for what the chunks of delta_rule.c cannot do: a decay for
 * each channel (KDA), and Mamba-2. One sweep over a panel of the state adds the last token's write,
 * decays it, and reads it with k and q, so the panel is loaded and stored once for each token.
 */
#include "kernels/cpu/forward.h"
#include "kernels/cpu/panel.h"

/* Smaller decays count as 0, so that no subnormal slows a product. */
static const float LEAST_LOG_DECAY = -40;

/* One head's token. Each array has d floats. */
struct token {
    float *q, *k, *last_k, *decays;
    float overlap; /* q . k */
    float rate;    /* of its write: beta, or Mamba's step */
};

struct scanning {
    const struct delta_rule_op *op;
    int64_t size, value_size;
    float *slots;
};

/* A token's arrays, the last write, and the state in panels. */
static int64_t slot_floats(int64_t key_size, int64_t state_width)
{
    return 4 * round_up(key_size, PANEL) + (key_size + 1) * state_width;
}

int64_t VARIANT(scan_workspace)(int64_t key_size, int64_t state_width, int threads)
{
    return threads * slot_floats(key_size, state_width) * (int64_t)sizeof(float);
}

static void load_scaled(float *to, const float *from, int64_t count, float length)
{
    float scale = length > 0 ? length / sqrtf(vector_dot(from, from, count) + 1e-6F) : 1;
    for (int64_t i = 0; i < count; i++)
        to[i] = from[i] * scale;
}

static void load_token(const struct scanning *scan, struct token *token, int64_t row, int64_t head)
{
    const struct delta_rule_op *op = scan->op;
    int64_t size = scan->size, left = head / (op->heads / op->key_heads) * size;
    bool delta = op->b.columns > 0;
    float *spare = token->last_k;
    token->last_k = token->k;
    token->k = spare;
    load_scaled(token->q, matrix_at(op->q, row, left), size, delta ? 1 / sqrtf((float)size) : 0);
    load_scaled(token->k, matrix_at(op->k, row, left), size, delta ? 1 : 0);
    token->overlap = vector_dot(token->q, token->k, size);

    int64_t count = op->a.columns / op->heads;
    const float *a = matrix_at(op->a, row, head * count);
    const float *biases = (const float *)cpu_pointer(op->biases) + head * count;
    float rate = expf(((const float *)cpu_pointer(op->log_rates))[head]);
    for (int64_t i = 0; i < count; i += VECTOR_LANES) {
        vector x = vector_load(a + i, count - i) + vector_load(biases + i, count - i), logs;
        if (op->lower_bound < 0) {
            logs = op->lower_bound / (1 + vector_exp(-rate * x));
        } else {
            for (int lane = 0; lane < min64(VECTOR_LANES, count - i); lane++)
                token->rate = x[lane] = x[lane] > 20 ? x[lane] : log1pf(expf(x[lane]));
            logs = -rate * x;
        }
        *(vector *)(token->decays + i) =
            vector_select(logs < LEAST_LOG_DECAY, vector_of(0.0F), vector_exp(logs));
    }
    for (int64_t i = count; i < size; i++)
        token->decays[i] = token->decays[0];
    if (delta)
        token->rate = 1 / (1 + expf(-*(const float *)matrix_at(op->b, row, head)));
}

/* Leaves k S in `known` and q S in `seen`. */
static ALWAYS_INLINE void sweep_panel(vector *state, int64_t size, const struct token *token,
                                      const vector *last_write, vector *known, vector *seen,
                                      bool delta)
{
    vector write[PANEL_VECTORS];
    for (int part = 0; part < PANEL_VECTORS; part++) {
        write[part] = last_write[part];
        known[part] = seen[part] = vector_of(0.0F);
    }
    for (int64_t i = 0; i < size; i++, state += PANEL_VECTORS) {
        for (int part = 0; part < PANEL_VECTORS; part++) {
            vector s = token->decays[i] *
                       vector_multiply_add(vector_of(token->last_k[i]), write[part], state[part]);
            state[part] = s;
            seen[part] = vector_multiply_add(vector_of(token->q[i]), s, seen[part]);
            if (delta)
                known[part] = vector_multiply_add(vector_of(token->k[i]), s, known[part]);
        }
    }
}

/* One head over one sample. */
static void scan_task(void *context, int64_t task, int thread)
{
    const struct scanning *scan = context;
    const struct delta_rule_op *op = scan->op;
    const int32_t *start = (const int32_t *)cpu_pointer(op->starts) + task / op->heads;
    int64_t head = task % op->heads, size = scan->size, each = round_up(size, PANEL);
    int64_t width = round_up(scan->value_size, PANEL), floats = slot_floats(size, width);
    float *slot = memset(scan->slots + thread * floats, 0, (size_t)floats * sizeof *slot);
    float *writes = slot + 4 * each, *states = writes + width;
    float skip = op->skips.address ? ((const float *)cpu_pointer(op->skips))[head] : 0;
    struct token token = {slot, slot + each, slot + 2 * each, .decays = slot + 3 * each};
    for (int64_t row = start[0]; row < start[1]; row++) {
        load_token(scan, &token, row, head);
        for (int64_t column = 0; column < scan->value_size; column += PANEL) {
            vector known[PANEL_VECTORS], seen[PANEL_VECTORS];
            vector *state = (vector *)(states + column * size),
                   *write = (vector *)(writes + column);
            if (op->b.columns)
                sweep_panel(state, size, &token, write, known, seen, true);
            else
                sweep_panel(state, size, &token, write, known, seen, false);
            int64_t left = head * scan->value_size + column,
                    count = min64(PANEL, scan->value_size - column);
            const float *values = matrix_at(op->v, row, left);
            vector result[PANEL_VECTORS];
            for (int part = 0; part < PANEL_VECTORS; part++) {
                vector v = vector_load(values + part * VECTOR_LANES, count - part * VECTOR_LANES);
                write[part] = token.rate * (v - known[part]);
                result[part] = seen[part] + token.overlap * write[part] + skip * v;
            }
            memcpy(matrix_at(op->out, row, left), result, (size_t)count * sizeof(float));
        }
    }
}

void VARIANT(scan_by_token)(struct device *device, const struct delta_rule_op *op)
{
    struct cpu *cpu = (struct cpu *)device;
    struct scanning scan = {op, op->k.columns / op->key_heads,
                            .value_size = op->v.columns / op->heads};
    int64_t bytes = VARIANT(scan_workspace)(scan.size, round_up(scan.value_size, PANEL),
                                            pool_threads(cpu->pool));
    scan.slots = cpu_workspace(cpu, bytes, "delta_rule");
    if (scan.slots)
        pool_run(cpu->pool, op->samples * op->heads, scan_task, &scan);
}
