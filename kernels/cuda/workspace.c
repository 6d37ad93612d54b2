#include "kernels/cuda/workspace.h"

enum {
    MOST_HEADS = 128,      /* at once */
    ATTENDED_ROWS = 65536, /* heads at once times their length, unless one head is longer */
};

/* Matrices larger than this allows fill a card by themselves, and go in smaller batches. */
#define MOST_BATCH_BYTES (512 * MIB)
/* No budget makes a stack lower, so it adds to the least that a run needs. */
#define MOST_STACK_BYTES (384 * MIB)

struct matrix take_matrix(struct arena *arena, enum element type, int64_t rows, int64_t columns)
{
    int64_t stride = round_up(columns, 128 / element_bytes(type));
    uint64_t address = arena_take(arena, QUENCH_USE_WORKSPACE, rows * stride * element_bytes(type));
    return (struct matrix){{address}, type, rows, columns, stride};
}

struct buffer take_words(struct arena *arena, int64_t count)
{
    return take_matrix(arena, ELEMENT_F32, 1, count).data;
}

int64_t heads_at_once(int64_t length)
{
    return min64(max64(ATTENDED_ROWS / length, 1), MOST_HEADS);
}

struct attention_buffers attention_buffers(struct arena *arena, int64_t rows, int64_t length,
                                           int64_t entries, int64_t head_size, int64_t value_size)
{
    struct attention_buffers buffers;
    buffers.q = take_matrix(arena, ELEMENT_BF16, rows, head_size);
    buffers.k = take_matrix(arena, ELEMENT_BF16, rows, head_size);
    buffers.v = take_matrix(arena, ELEMENT_BF16, rows, value_size);
    int64_t queries = rows / length * min64(length, ATTENDED_QUERIES);
    buffers.scores = take_matrix(arena, ELEMENT_F32, queries, length);
    buffers.weights = take_matrix(arena, ELEMENT_BF16, queries, length);
    buffers.entries = take_matrix(arena, ELEMENT_BF16, entries, head_size);
    buffers.entry_scores = take_matrix(arena, ELEMENT_F32, queries, entries);
    buffers.entry_weights = take_matrix(arena, ELEMENT_BF16, queries, entries);
    return buffers;
}

/* A shorter sample can need more than the longest, as more of its heads go at once. */
static int64_t attention_bytes(const struct workload *workload)
{
    int64_t most = 0;
    for (int64_t heads = 1; heads <= MOST_HEADS && workload->longest_sample > 0; heads++) {
        struct arena arena = {0};
        int64_t length = workload->longest_sample;
        length = heads > 1 ? min64(length, ATTENDED_ROWS / heads) : length;
        attention_buffers(&arena, heads * length, length, min64(workload->entries, length),
                          workload->head_size, workload->value_size);
        most = max64(most, arena.used);
    }
    return most;
}

struct index_launch index_buffers(struct arena *arena, int64_t length)
{
    int64_t queries = min64(length, INDEXED_QUERIES);
    struct index_launch buffers = {.scores = take_matrix(arena, ELEMENT_F32, queries, length)};
    buffers.products = take_matrix(arena, ELEMENT_F32, INDEXED_HEADS * queries, length);
    return buffers;
}

struct factor_buffers factor_buffers(struct arena *arena, int64_t width)
{
    struct factor_buffers buffers;
    int64_t lines = min64(width, CORNER_LINES);
    buffers.corner = take_matrix(arena, ELEMENT_F32, lines, lines);
    buffers.diagonal = take_words(arena, width);
    buffers.info = take_words(arena, 1);
    return buffers;
}

struct energy_buffers energy_buffers(struct arena *arena, int64_t rows, int64_t width)
{
    struct energy_buffers buffers;
    buffers.rounded = take_matrix(arena, ELEMENT_BF16, rows, width);
    buffers.products = take_matrix(arena, ELEMENT_F32, min64(width, WEIGHED_ROWS), width);
    buffers.sums = take_words(arena, 2 * width);
    return buffers;
}

struct sweep_state sweep_buffers(struct arena *arena, int64_t rows, int64_t width)
{
    struct sweep_state buffers = {.errors = take_matrix(arena, ELEMENT_F32, rows, width)};
    buffers.residuals = take_matrix(arena, ELEMENT_F32, rows, width).data;
    buffers.levels = take_matrix(arena, ELEMENT_F32, rows, width).data;
    buffers.band = take_words(arena, width * BAND);
    buffers.importance = take_words(arena, width);
    buffers.lines = take_words(arena, width);
    buffers.couplings = take_words(arena, LONGEST_POLISHED * LONGEST_POLISHED);
    buffers.descent = take_words(arena, rows * LONGEST_POLISHED);
    buffers.changes = take_words(arena, rows * LONGEST_POLISHED);
    return buffers;
}

struct matrix polish_buffer(struct arena *arena, int64_t width)
{
    return take_matrix(arena, ELEMENT_F32, width, LONGEST_POLISHED);
}

/* Only its tables are taken yet. Fewer than half a batch gain nothing on the plain calls. */
static struct stack stack_for(struct arena *arena, int64_t step_bytes)
{
    for (int height = MOST_BATCHED; height >= MOST_BATCHED / 2; height /= 2)
        if (height * step_bytes <= MOST_STACK_BYTES)
            return (struct stack){height, step_bytes,
                                  take_words(arena, sizeof(struct buffer[2][MOST_BATCHED]) / 4)};
    return (struct stack){0};
}

static struct buffer take_verdicts(struct arena *arena, int64_t width)
{
    return take_words(arena, divide_up(width, CORNER_LINES) * MOST_BATCHED);
}

static struct factor_stack factor_place(struct arena *arena, int64_t width)
{
    struct factor_stack place = {.factor = take_matrix(arena, ELEMENT_F32, width, width)};
    place.diagonal = take_words(arena, width);
    return place;
}

struct factor_stack factor_stack(struct arena *arena, int64_t width)
{
    struct arena one = {0};
    factor_place(&one, width);
    struct stack stack = stack_for(arena, one.used);
    if (!stack.height)
        return (struct factor_stack){0};
    struct buffer info = take_verdicts(arena, width);
    struct factor_stack first = factor_place(arena, width);
    for (int i = 1; i < stack.height; i++)
        factor_place(arena, width);
    return (struct factor_stack){stack, first.factor, first.diagonal, info};
}

static int64_t sweep_place_bytes(int64_t rows, int64_t width)
{
    struct arena one = {0};
    take_matrix(&one, ELEMENT_F32, width, width);
    sweep_buffers(&one, rows, width);
    return one.used;
}

struct sweep_stack sweep_stack(struct arena *arena, int64_t rows, int64_t width)
{
    struct sweep_stack buffers = {.stack = stack_for(arena, sweep_place_bytes(rows, width))};
    for (int i = 0; i < buffers.stack.height; i++) {
        struct matrix factor = take_matrix(arena, ELEMENT_F32, width, width);
        buffers.factor = i ? buffers.factor : factor;
        buffers.places[i] = sweep_buffers(arena, rows, width);
    }
    return buffers;
}

/* Smaller matrices than the workload's largest may make a higher stack. A sweep's place is the
 * larger. */
static int64_t stack_bytes(const struct workload *workload)
{
    struct arena besides = {0};
    stack_for(&besides, 0);
    take_verdicts(&besides, workload->hessian_width);
    int64_t place = sweep_place_bytes(workload->quantized_rows, workload->hessian_width);
    return besides.used + min64(MOST_BATCHED * place, MOST_STACK_BYTES);
}

/* `apply_factor` takes one matrix, and so less than a sweep. */
int64_t cuda_workspace_bytes(const struct workload *workload, int threads)
{
    (void)threads;
    struct arena rounding = {0}, factoring = {0}, sweeping = {0}, indexing = {0};
    index_buffers(&indexing, workload->index_size ? workload->longest_sample : 0);
    int64_t width = workload->hessian_width;
    take_words(&rounding, max64(workload->rounded_width, workload->longest_group));
    if (width > 0) {
        factor_buffers(&factoring, width);
        struct arena weighing = {0};
        energy_buffers(&weighing, workload->quantized_rows, width);
        factoring.used = max64(factoring.used, weighing.used);
        polish_buffer(&sweeping, width);
        sweep_buffers(&sweeping, workload->quantized_rows, width);
        struct arena batch = sweeping;
        for (int64_t i = 1; i < min64(workload->batch, MOST_BATCHED); i++)
            sweep_buffers(&batch, workload->quantized_rows, width);
        sweeping.used = max64(sweeping.used, min64(batch.used, MOST_BATCH_BYTES));
        sweeping.used = max64(sweeping.used, workload->of_experts ? stack_bytes(workload) : 0);
    }
    return max64(max64(max64(attention_bytes(workload), indexing.used), rounding.used),
                 max64(factoring.used, sweeping.used));
}
