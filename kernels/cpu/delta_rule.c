/*
 * The gated delta rule in chunks (Yang et al., 2024), so that it is nearly all matrix products, in
 * f32. Within a chunk let G be the running sum of the log decays, D[i][j] = exp(G[i] - G[j]) for
 * j <= i, and S the state at its start. The values that the tokens write are
 *   U[i] = beta[i] (V[i] - exp(G[i]) K[i] S - sum over j < i of D[i][j] (K K')[i][j] U[j]),
 * the output is exp(G) Q S + (D * Q K') U, and the next state exp(G[last]) S + (D[last] K)' U.
 * The columns of V never mix, so each panel of them goes through all this by itself.
 */
#include "kernels/cpu/forward.h"
#include "kernels/cpu/panel.h"

enum { CHUNK = 64, SQUARE = CHUNK * CHUNK };
/* Smaller decays count as 0, so that no subnormal slows a product. */
static const float LEAST_LOG_DECAY = -40;

/* One thread's buffers, for one key head. */
struct slot {
    float kk[SQUARE], qk[SQUARE];        /* K K' and Q K' */
    float earlier[SQUARE], seen[SQUARE]; /* the same times D, for one value head */
    float written[CHUNK * PANEL], result[CHUNK * PANEL];
    float sums[CHUNK], decays[CHUNK], betas[CHUNK]; /* G, exp(G) and beta */
    float rest[]; /* Q, K, K in panels and D[last] K, each [CHUNK, d]; then the states in panels */
};

struct chunk {
    struct slot *slot;
    int64_t first, count, size; /* its rows, and d */
    bool opens, closes;         /* its sample */
    float *q, *k, *k_panels, *decayed_k;
};

struct scan {
    const struct delta_rule_op *op;
    int64_t key_size, value_size, group; /* value heads for each key head */
    char *slots;
    int64_t slot_bytes;
};

static int64_t slot_bytes(int64_t key_size, int64_t state_width)
{
    return (int64_t)sizeof(struct slot) +
           (4 * CHUNK + state_width) * key_size * (int64_t)sizeof(float);
}

int64_t VARIANT(delta_rule_workspace)(int64_t key_size, int64_t state_width, int threads)
{
    return threads * slot_bytes(key_size, state_width);
}

/* out [rows, PANEL] (+)= left [rows, depth] panel */
static struct panel_product product_of(float *out, const float *left, int64_t row_step,
                                       int64_t rows, int64_t depth, const float *panel)
{
    return (struct panel_product){out,   PANEL, left,  row_step, 1,
                                  panel, rows,  PANEL, depth,    .scale = 1};
}

static void load_unit_rows(float *to, struct matrix from, float length)
{
    for (int64_t row = 0; row < from.rows; row++, to += from.columns) {
        const float *values = matrix_at(from, row, 0);
        vector squares = {0};
        for (int64_t i = 0; i < from.columns; i += VECTOR_LANES) {
            vector part = vector_load(values + i, from.columns - i);
            squares = vector_multiply_add(part, part, squares);
        }
        float scale = length / sqrtf(vector_sum(squares) + 1e-6F);
        for (int64_t i = 0; i < from.columns; i++)
            to[i] = values[i] * scale;
    }
}

static void load_keys(const struct scan *scan, const struct chunk *chunk, int64_t key_head)
{
    int64_t size = chunk->size, count = chunk->count;
    load_unit_rows(chunk->q, matrix_block(scan->op->q, chunk->first, count, key_head * size, size),
                   1 / sqrtf((float)size));
    load_unit_rows(chunk->k, matrix_block(scan->op->k, chunk->first, count, key_head * size, size),
                   1);
    for (int64_t first = 0; first < count; first += PANEL) {
        struct matrix keys = matrix_of(chunk->k + first * size, ELEMENT_F32,
                                       min64(PANEL, count - first), size, size);
        VARIANT(pack_transposed)(chunk->k_panels, keys, false);
        for (int side = 0; side < 2; side++) {
            struct panel_product product =
                product_of((side ? chunk->slot->qk : chunk->slot->kk) + first * (CHUNK + 1),
                           (side ? chunk->q : chunk->k) + first * size, size, count - first, size,
                           chunk->k_panels);
            product.out_stride = CHUNK;
            VARIANT(panel_multiply)(&product);
        }
    }
}

static ALWAYS_INLINE vector decay_of(vector logarithm)
{
    return vector_select(logarithm < LEAST_LOG_DECAY, vector_of(0.0F), vector_exp(logarithm));
}

static void load_gates(const struct scan *scan, const struct chunk *chunk, int64_t head)
{
    const struct delta_rule_op *op = scan->op;
    struct slot *slot = chunk->slot;
    float rate = expf(((const float *)cpu_pointer(op->log_rates))[head]), sum = 0;
    float bias = ((const float *)cpu_pointer(op->biases))[head];
    int64_t count = chunk->count;
    for (int64_t i = 0; i < count; i++) {
        float a = *(const float *)matrix_at(op->a, chunk->first + i, head) + bias;
        float b = *(const float *)matrix_at(op->b, chunk->first + i, head);
        /* Capped, since one huge step would cost the differences of later sums their digits. */
        float step = rate * (a > 20 ? a : log1pf(expf(a)));
        slot->sums[i] = sum -= step > -2 * LEAST_LOG_DECAY ? -2 * LEAST_LOG_DECAY : step;
        slot->decays[i] = sum < LEAST_LOG_DECAY ? 0 : expf(sum);
        slot->betas[i] = 1 / (1 + expf(-b));
    }
    for (int64_t i = 0; i < count; i++) {
        float *earlier = slot->earlier + i * CHUNK, *seen = slot->seen + i * CHUNK;
        for (int64_t j = 0; j <= i; j += VECTOR_LANES) {
            vector decay = decay_of(slot->sums[i] - vector_load(slot->sums + j, i + 1 - j));
            *(vector *)(earlier + j) = decay * *(const vector *)(slot->kk + i * CHUNK + j);
            *(vector *)(seen + j) = decay * *(const vector *)(slot->qk + i * CHUNK + j);
        }
        memset(seen + i + 1, 0, (size_t)(count - i - 1) * sizeof *seen);
        float decay = decay_of(vector_of(slot->sums[count - 1] - slot->sums[i]))[0];
        for (int64_t c = 0; !chunk->closes && c < chunk->size; c++)
            chunk->decayed_k[i * chunk->size + c] = decay * chunk->k[i * chunk->size + c];
    }
}

/* Forward substitution. `written` holds K S, unless the chunk opens its sample. */
static void solve_values(const struct chunk *chunk, struct matrix v)
{
    struct slot *slot = chunk->slot;
    vector *written = (vector *)slot->written;
    for (int64_t i = 0; i < chunk->count; i++) {
        const float *values = matrix_at(v, i, 0);
        vector sums[PANEL_VECTORS];
        for (int part = 0; part < PANEL_VECTORS; part++) {
            sums[part] =
                -vector_load(values + part * VECTOR_LANES, v.columns - part * VECTOR_LANES);
            if (!chunk->opens)
                sums[part] += slot->decays[i] * written[i * PANEL_VECTORS + part];
        }
        for (int64_t j = 0; j < i; j++)
            for (int part = 0; part < PANEL_VECTORS; part++)
                sums[part] = vector_multiply_add(vector_of(slot->earlier[i * CHUNK + j]),
                                                 written[j * PANEL_VECTORS + part], sums[part]);
        for (int part = 0; part < PANEL_VECTORS; part++)
            written[i * PANEL_VECTORS + part] = -slot->betas[i] * sums[part];
    }
}

static void scale_rows(float *panel, int64_t rows, const float *scales, int64_t step)
{
    for (int64_t row = 0; row < rows; row++)
        for (int part = 0; part < PANEL_VECTORS; part++)
            ((vector *)panel)[row * PANEL_VECTORS + part] *= scales[row * step];
}

/* `v` and `out` are the chunk's rows of one panel, and `state` that panel of S. */
static void run_panel(const struct chunk *chunk, struct matrix v, struct matrix out, float *state)
{
    struct slot *slot = chunk->slot;
    int64_t count = chunk->count, size = chunk->size;
    for (int side = 0; !chunk->opens && side < 2; side++) {
        struct panel_product product =
            product_of(side ? slot->result : slot->written, side ? chunk->q : chunk->k, size, count,
                       size, state);
        VARIANT(panel_multiply)(&product);
    }
    solve_values(chunk, v);
    scale_rows(slot->result, chunk->opens ? 0 : count, slot->decays, 1);
    struct panel_product product =
        product_of(slot->result, slot->seen, CHUNK, count, count, slot->written);
    product.accumulate = !chunk->opens;
    VARIANT(panel_multiply)(&product);
    for (int64_t i = 0; i < count; i++)
        memcpy(matrix_at(out, i, 0), slot->result + i * PANEL, (size_t)out.columns * sizeof(float));
    if (chunk->closes)
        return;
    scale_rows(state, chunk->opens ? 0 : size, &slot->decays[count - 1], 0);
    product = product_of(state, chunk->decayed_k, 1, size, count, slot->written);
    product.depth_step = size;
    product.accumulate = !chunk->opens;
    VARIANT(panel_multiply)(&product);
}

/* One key head, with its value heads, over one sample. */
static void scan_task(void *context, int64_t task, int thread)
{
    const struct scan *scan = context;
    const struct delta_rule_op *op = scan->op;
    const int32_t *start = (const int32_t *)cpu_pointer(op->starts) + task / op->key_heads;
    int64_t key_head = task % op->key_heads, size = scan->key_size, each = CHUNK * size;
    struct slot *slot = (struct slot *)(scan->slots + thread * scan->slot_bytes);
    struct chunk chunk = {slot,
                          .size = size,
                          .q = slot->rest,
                          slot->rest + each,
                          slot->rest + 2 * each,
                          slot->rest + 3 * each};
    for (chunk.first = start[0]; chunk.first < start[1]; chunk.first += CHUNK) {
        chunk.count = min64(CHUNK, start[1] - chunk.first);
        chunk.opens = chunk.first == start[0];
        chunk.closes = chunk.first + chunk.count == start[1];
        load_keys(scan, &chunk, key_head);
        float *state = slot->rest + 4 * each;
        for (int64_t head = key_head * scan->group; head < (key_head + 1) * scan->group; head++) {
            load_gates(scan, &chunk, head);
            for (int64_t column = 0; column < scan->value_size;
                 column += PANEL, state += size * PANEL) {
                int64_t left = head * scan->value_size + column,
                        width = min64(PANEL, scan->value_size - column);
                run_panel(&chunk, matrix_block(op->v, chunk.first, chunk.count, left, width),
                          matrix_block(op->out, chunk.first, chunk.count, left, width), state);
            }
        }
    }
}

void VARIANT(cpu_delta_rule)(struct device *device, const struct delta_rule_op *op)
{
    if (!op->b.columns || op->a.columns != op->heads || op->lower_bound < 0) {
        VARIANT(scan_by_token)(device, op);
        return;
    }
    struct cpu *cpu = (struct cpu *)device;
    struct scan scan = {op, op->k.columns / op->key_heads, op->v.columns / op->a.columns,
                        .group = op->a.columns / op->key_heads};
    scan.slot_bytes = slot_bytes(scan.key_size, scan.group * round_up(scan.value_size, PANEL));
    scan.slots = cpu_workspace(cpu, pool_threads(cpu->pool) * scan.slot_bytes, "delta_rule");
    if (scan.slots)
        pool_run(cpu->pool, op->samples * op->key_heads, scan_task, &scan);
}
