#include "kernels/cuda/workspace.h"

enum {
    MOST_HEADS = 128,      /* at once */
    ATTENDED_ROWS = 65536, /* heads at once times their length, unless one head is longer */
};

/* Matrices larger than this allows fill a card by themselves, and go in smaller batches. */
#define MOST_BATCH_BYTES (512 * MIB)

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
    }
    return max64(max64(max64(attention_bytes(workload), indexing.used), rounding.used),
                 max64(factoring.used, sweeping.used));
}
