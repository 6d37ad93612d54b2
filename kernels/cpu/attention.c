/*
 * Attention in tiles, with a running softmax. Everything is transposed, so that a lane is a query:
 * scores' = K Q', and out' += V' softmax(scores'). The softmax then never crosses lanes, and its
 * result is already a panel. A variant with pairs rounds Q, K, V and the softmax to bf16.
 */
#include <assert.h>
#include <float.h>

#include "kernels/cpu/forward.h"
#include "kernels/cpu/panel.h"

enum {
    QUERIES = 256, /* of one head, in a task */
    KEYS = 96,     /* packed at a time */
    VALUE_PANEL_STEP = KEYS * PANEL,
};

/* One thread's buffers, in words. d is the depth of a head, and dv the size of a value. */
struct slot {
    float *queries;         /* panels [d, PANEL] */
    float *sums;            /* panels [dv, PANEL] of weighted values */
    float *largest, *total; /* [QUERIES]: the largest score, and the sum of exp(score - largest) */
    float *keys;            /* [KEYS, d] */
    float *values;          /* panels [KEYS, PANEL] */
    float *scores;          /* [KEYS, PANEL] */
};

struct attending {
    const struct attention_op *op;
    const struct sparse_attention_op *sparse;
    int64_t head_size, value_size;
    int64_t blocks; /* of queries, in the longest sample */
    float *slots;
};

/* One head over one sample. Positions count from the sample's start. */
struct head {
    struct matrix out, q, k, v;
    int64_t depth, window;
    float scale;
    const float *sink;           /* optional */
    struct matrix mask, entries; /* optional; with entries, the mask is for them */
    int64_t ratio;
    struct slot slot;
};

enum { SLOT_PARTS = 7 };

/* Where each of a slot's buffers starts, and then where the slot ends. */
static int64_t slot_offset(int64_t head_size, int64_t value_size, int part)
{
    int64_t depth = depth_in_words(head_size, HAS_PAIRS), offset = 0;
    const int64_t sizes[SLOT_PARTS] = {QUERIES * depth, QUERIES * value_size,
                                       QUERIES,         QUERIES,
                                       KEYS * depth,    KEYS * round_up(value_size, PANEL),
                                       KEYS * PANEL};
    for (int i = 0; i < part; i++)
        offset += sizes[i];
    return offset;
}

int64_t VARIANT(attention_workspace)(int64_t head_size, int64_t value_size, int threads)
{
    return threads * slot_offset(head_size, value_size, SLOT_PARTS) * (int64_t)sizeof(float);
}

static struct slot slot_of(const struct attending *work, int thread)
{
    float *start =
        work->slots + thread * slot_offset(work->head_size, work->value_size, SLOT_PARTS);
    float *parts[SLOT_PARTS];
    for (int i = 0; i < SLOT_PARTS; i++)
        parts[i] = start + slot_offset(work->head_size, work->value_size, i);
    return (struct slot){parts[0], parts[1], parts[2], parts[3], parts[4], parts[5], parts[6]};
}

static void start_queries(const struct head *head, int64_t first, int64_t end)
{
    const struct slot *slot = &head->slot;
    for (int64_t query = first; query < end; query += PANEL) {
        struct matrix rows = matrix_rows(head->q, query, min64(PANEL, end - query));
        if (HAS_PAIRS) {
            VARIANT(pack_rows)(slot->keys, head->depth, rows, true);
            rows = matrix_of(slot->keys, ELEMENT_BF16, rows.rows, rows.columns, 2 * head->depth);
        }
        VARIANT(pack_transposed)(slot->queries + (query - first) * head->depth, rows, HAS_PAIRS);
    }
    int64_t lanes = round_up(end - first, PANEL);
    memset(slot->sums, 0, (size_t)(lanes * head->v.columns) * sizeof(float));
    for (int64_t lane = 0; lane < lanes; lane++) {
        /* Finite, for a query that sees nothing of a block. */
        slot->largest[lane] = head->sink ? *head->sink : -FLT_MAX;
        slot->total[lane] = head->sink ? 1 : 0;
    }
}

/* Hides keys from queries before them and beyond the window. Lane 0 is `distance` after row 0. */
static void mask_scores(float *scores, int64_t keys, int64_t distance, int64_t window)
{
    for (int64_t key = max64(distance + 1, 0); key < keys; key++)
        for (int lane = 0; lane < PANEL; lane++)
            scores[key * PANEL + lane] =
                lane < (int)(key - distance) ? -INFINITY : scores[key * PANEL + lane];
    for (int64_t key = 0; key < min64(keys, distance + PANEL - window); key++)
        for (int64_t lane = max64(key - distance + window, 0); lane < PANEL; lane++)
            scores[key * PANEL + lane] = -INFINITY;
}

/* The packed keys, one every `step` positions from `position` on, and the first query. */
struct tile {
    int64_t query, position, step, keys;
};

/* The same for keys of any step, and by a mask if there is one. */
static void mask_sparse(const struct head *head, struct tile tile)
{
    for (int64_t lane = 0; lane < min64(PANEL, head->q.rows - tile.query); lane++) {
        const float *mask = head->mask.columns ? matrix_at(head->mask, tile.query + lane, 0) : NULL;
        for (int64_t key = 0, at = tile.position; key < tile.keys; key++, at += tile.step)
            if (at > tile.query + lane ||
                (mask && !((int)mask[at / MASK_BITS] >> at % MASK_BITS & 1)))
                head->slot.scores[key * PANEL + lane] = -INFINITY;
    }
}

/* Turns scores into weights, and rescales the panel's earlier sums to the new largest score. */
static void softmax_step(const struct head *head, int64_t lane, int64_t keys)
{
    const struct slot *slot = &head->slot;
    vector *scores = (vector *)slot->scores,
           *sums = (vector *)(slot->sums + lane * head->v.columns);
    vector *before = (vector *)(slot->largest + lane), *totals = (vector *)(slot->total + lane);
    vector largest[PANEL_VECTORS];
    for (int part = 0; part < PANEL_VECTORS; part++)
        largest[part] = before[part];
    for (int64_t key = 0; key < keys; key++)
        for (int part = 0; part < PANEL_VECTORS; part++)
            largest[part] = vector_max(scores[key * PANEL_VECTORS + part], largest[part]);
    for (int part = 0; part < PANEL_VECTORS; part++) {
        vector top = largest[part], shrink = vector_exp(before[part] - top), total = {0};
        for (int64_t key = 0; key < keys; key++) {
            vector *score = &scores[key * PANEL_VECTORS + part];
            *score = vector_exp(*score - top);
            total += *score;
        }
        before[part] = top;
        totals[part] = totals[part] * shrink + total;
        for (int64_t channel = 0, end = head->v.columns; channel < end; channel++)
            sums[channel * PANEL_VECTORS + part] *= shrink;
    }
}

/* The panel of queries at `lane`. */
static void attend_panel(const struct head *head, int64_t lane, struct tile tile, bool of_entries)
{
    int64_t keys = tile.keys;
    const struct slot *slot = &head->slot;
    struct panel_product product = {
        .out = slot->scores,
        .out_stride = PANEL,
        .left = slot->keys,
        .row_step = head->depth,
        .depth_step = 1,
        .panel = slot->queries + lane * head->depth,
        .rows = keys,
        .columns = PANEL,
        .depth = head->depth,
        .scale = head->scale,
        .paired = HAS_PAIRS,
    };
    VARIANT(panel_multiply)(&product);
    if (!of_entries)
        mask_scores(slot->scores, keys, tile.query - tile.position, head->window);
    if (of_entries || (head->mask.columns && !head->entries.columns))
        mask_sparse(head, tile);
    softmax_step(head, lane, keys);
    if (HAS_PAIRS) { /* in place: a line of pairs lands on lines that have been read */
        struct matrix weights = matrix_of(slot->scores, ELEMENT_F32, keys, PANEL, PANEL);
        VARIANT(pack_straight)(slot->scores, 0, weights);
    }

    product.row_step = 1;
    product.depth_step = PANEL;
    product.panel = slot->scores;
    product.depth = depth_in_words(keys, HAS_PAIRS);
    product.scale = 1;
    product.accumulate = true;
    for (int64_t channel = 0; channel < head->v.columns; channel += PANEL) {
        product.out = slot->sums + lane * head->v.columns + channel * PANEL;
        product.left = slot->values + channel / PANEL * VALUE_PANEL_STEP;
        product.rows = min64(PANEL, head->v.columns - channel);
        VARIANT(panel_multiply)(&product);
    }
}

static void finish_queries(const struct head *head, int64_t first, int64_t end)
{
    const struct slot *slot = &head->slot;
    int64_t size = head->v.columns;
    for (int64_t lane = 0; lane < end - first; lane += PANEL) {
        float *sums = slot->sums + lane * size, *rows = slot->values;
        for (int part = 0; part < PANEL_VECTORS; part++) {
            vector inverse = 1 / ((const vector *)(slot->total + lane))[part];
            for (int64_t channel = 0; channel < size; channel++)
                ((vector *)sums)[channel * PANEL_VECTORS + part] *= inverse;
        }
        VARIANT(transpose_floats)(rows, size, matrix_of(sums, ELEMENT_F32, size, PANEL, PANEL));
        for (int64_t row = 0; row < min64(PANEL, end - first - lane); row++) {
            void *out = matrix_at(head->out, first + lane + row, 0);
            VARIANT(floats_store)(out, head->out.type, rows + row * size, size);
        }
    }
}

static void attend(const struct head *head, int64_t first, int64_t end)
{
    start_queries(head, first, end);
    for (int64_t key = max64(first + 1 - head->window, 0); key < end; key += KEYS) {
        int64_t keys = min64(KEYS, end - key);
        struct matrix k = matrix_rows(head->k, key, keys), v = matrix_rows(head->v, key, keys);
        VARIANT(pack_rows)(head->slot.keys, head->depth, k, HAS_PAIRS);
        VARIANT(pack_straight)(head->slot.values, VALUE_PANEL_STEP, v);
        for (int64_t query = first; query < end; query += PANEL) {
            int64_t distance = query - key;
            if (distance + PANEL > 0 && distance - (keys - 1) < head->window)
                attend_panel(head, query - first,
                             (struct tile){query, key, 1, min64(keys, distance + PANEL)}, false);
        }
    }
    for (int64_t entry = 0; head->entries.columns && entry < end / head->ratio; entry += KEYS) {
        struct tile tile = {first, (entry + 1) * head->ratio - 1, head->ratio,
                            min64(KEYS, end / head->ratio - entry)};
        struct matrix rows = matrix_rows(head->entries, tile.position, tile.keys);
        rows.stride *= head->ratio;
        VARIANT(pack_rows)(head->slot.keys, head->depth, rows, HAS_PAIRS);
        VARIANT(pack_straight)(head->slot.values, VALUE_PANEL_STEP, rows);
        for (; tile.query < end; tile.query += PANEL)
            if (tile.query + PANEL > tile.position)
                attend_panel(head, tile.query - first, tile, true);
    }
    finish_queries(head, first, end);
}

/* A sample's last queries see the most keys, so they are handed out first. */
static void attention_task(void *context, int64_t task, int thread)
{
    const struct attending *work = context;
    const struct attention_op *op = work->op;
    const int32_t *start =
        (const int32_t *)cpu_pointer(op->starts) + task / op->heads / work->blocks;
    int64_t length = start[1] - start[0], index = task % op->heads;
    int64_t first = (work->blocks - 1 - task / op->heads % work->blocks) * QUERIES;
    if (first >= length)
        return;
    int64_t shared = index / (op->heads / op->kv_heads), d = work->head_size, dv = work->value_size;
    const struct sparse_attention_op *sparse = work->sparse;
    if (length == 1 && !op->sinks.address &&
        !sparse->entries.columns) { /* a lone token sees itself only */
        VARIANT(floats_store)
        (matrix_at(op->out, *start, index * dv), op->out.type,
         matrix_at(op->v, *start, shared * dv), dv);
        return;
    }
    int64_t words = sparse->mask.columns / sparse->masks;
    struct head head = {
        .out = matrix_block(op->out, *start, length, index * dv, dv),
        .q = matrix_block(op->q, *start, length, index * d, d),
        .k = matrix_block(op->k, *start, length, shared * d, d),
        .v = matrix_block(op->v, *start, length, shared * dv, dv),
        .depth = depth_in_words(d, HAS_PAIRS),
        .window = op->window ? op->window : INT32_MAX,
        .scale = op->scale,
        .sink = op->sinks.address ? (const float *)cpu_pointer(op->sinks) + index : NULL,
        .mask = matrix_block(sparse->mask, *start, length,
                             index / (op->heads / sparse->masks) * words, words),
        .entries = matrix_rows(sparse->entries, *start, length),
        .ratio = sparse->ratio,
        .slot = slot_of(work, thread),
    };
    attend(&head, first, min64(first + QUERIES, length));
}

void VARIANT(cpu_sparse_attention)(struct device *device, const struct sparse_attention_op *sparse)
{
    const struct attention_op *op = &sparse->dense;
    assert(op->heads % op->kv_heads == 0 &&
           op->q.columns / op->heads == op->k.columns / op->kv_heads);
    struct cpu *cpu = (struct cpu *)device;
    struct attending work = {.op = op,
                             .sparse = sparse,
                             .head_size = op->q.columns / op->heads,
                             .value_size = op->v.columns / op->kv_heads};
    const int32_t *starts = cpu_pointer(op->starts);
    for (int64_t i = 0; i < op->samples; i++)
        work.blocks = max64(work.blocks, divide_up(starts[i + 1] - starts[i], QUERIES));
    int64_t bytes =
        VARIANT(attention_workspace)(work.head_size, work.value_size, pool_threads(cpu->pool));
    work.slots = cpu_workspace(cpu, bytes, "attention");
    if (work.slots)
        pool_run(cpu->pool, op->samples * work.blocks * op->heads, attention_task, &work);
}

void VARIANT(cpu_attention)(struct device *device, const struct attention_op *op)
{
    VARIANT(cpu_sparse_attention)(device, &(struct sparse_attention_op){*op, .masks = 1});
}
