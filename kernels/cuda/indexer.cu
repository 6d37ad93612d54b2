/* The indexers of sparse attention: pooling keys, and choosing which of them each query sees. */
#include "kernels/cuda/warps.cuh"

KERNEL(layer_norm, op)
{
    row_piece own = {warp_index(), 0, op.in.columns};
    if (own.row >= op.in.rows)
        return;
    const float *in = floats(op.in, own.row);
    float sum = 0, squares = 0;
    FOR_COLUMNS (column, own)
        sum += in[column];
    float mean = lanes_sum(sum) / (float)own.end;
    FOR_COLUMNS (column, own)
        squares = fmaf(in[column] - mean, in[column] - mean, squares);
    float scale = 1 / sqrtf(lanes_sum(squares) / (float)own.end + op.epsilon);
    FOR_COLUMNS (column, own)
        floats(op.out, own.row)[column] =
            (in[column] - mean) * scale * pointer<float>(op.gain)[column] +
            pointer<float>(op.bias)[column];
}

/* A thread takes one channel through a running softmax. */
KERNEL(pool, op)
{
    row_piece own = own_piece(op.out, WARP);
    int64_t position = pointer<int32_t>(op.positions)[own.row], channel = own.first + lane_index();
    if (channel >= own.end)
        return;
    int64_t overlap = op.in.columns - op.out.columns;
    int64_t members =
        (position + 1) % op.ratio ? 0 : min64(overlap ? 2 * op.ratio : op.ratio, position + 1);
    float largest = -1e30F, total = 0, sum = 0;
    for (int64_t back = 0; back < members; back++) {
        int64_t column = channel + (back < op.ratio ? overlap : 0);
        int64_t place = (back < op.ratio ? 1 : 2) * op.ratio - 1 - back;
        float gate = (op.gates.columns ? floats(op.gates, own.row - back)[column] : 0) +
                     (op.biases.columns ? floats(op.biases, place)[column] : 0);
        float top = fmaxf(gate, largest), shrink = expf(largest - top), weight = expf(gate - top);
        total = total * shrink + weight;
        sum = sum * shrink + weight * floats(op.in, own.row - back)[column];
        largest = top;
    }
    floats(op.out, own.row)[channel] = members ? sum / total : 0;
}

/* ---- Choosing ---- */

/* The groups that a query may choose. */
DEVICE int group_count(const select_op &op, int position)
{
    return op.by_block ? position / (int)op.ratio + 1 : (position + 1) / (int)op.ratio;
}

/* A warp writes one mask of one query. `is_chosen` is asked about groups. */
template <class Choice>
DEVICE void write_mask(const select_op &op, int64_t row, int64_t index, int position,
                       Choice is_chosen)
{
    int64_t masks = op.by_block ? op.q.columns / op.k.columns : 1;
    int words = (int)(op.mask.columns / masks), count = group_count(op, position);
    for (int word = lane_index(); word < words; word += WARP) {
        int bits = 0;
        for (int bit = 0; bit < MASK_BITS && word * MASK_BITS + bit <= position; bit++) {
            int group = (word * MASK_BITS + bit) / (int)op.ratio;
            bits |= (group < count ? is_chosen(group) : op.tail) << bit;
        }
        floats(op.mask, row)[index * words + word] = (float)bits;
    }
}

/* The masks of the queries that have no more groups than their budget. A warp takes a token. */
KERNEL(show_all, op)
{
    int64_t row = warp_index(), low = 0;
    if (row >= op.mask.rows)
        return;
    const int32_t *starts = pointer<int32_t>(op.starts);
    for (int64_t high = op.samples; high - low > 1;) {
        int64_t middle = (low + high) / 2;
        (starts[middle] <= row ? low : high) = middle;
    }
    int position = (int)(row - starts[low]);
    int64_t masks = op.by_block ? op.q.columns / op.k.columns : 1;
    bool dense = position < op.budget * op.ratio * max64(op.span, 1);
    for (int64_t index = 0; index < masks && dense; index++)
        write_mask(op, row, index, position, [](int) { return true; });
}

/* Adds these heads' weighted products to the scores; or by block, takes the one head's largest. */
KERNEL(group_scores, launch)
{
    const select_op &op = launch.op;
    row_piece own = own_piece(launch.scores, 4 * WARP);
    int position = (int)(launch.first_query + own.row), count = group_count(op, position);
    int64_t queries = launch.scores.rows, heads = launch.products.rows / queries;
    float *scores = floats(launch.scores, own.row);
    own.end = min64(own.end, count);
    FOR_COLUMNS (group, own) {
        if (op.by_block) {
            float best = group >= count - op.local ? INFINITY : -INFINITY;
            for (int64_t key = group * op.ratio; key < min64((group + 1) * op.ratio, position + 1);
                 key++)
                best = fmaxf(best, floats(launch.products, own.row)[key]);
            scores[group] = best;
            continue;
        }
        float sum = launch.first_head ? scores[group] : 0;
        for (int64_t i = 0; i < heads; i++)
            sum += (op.weights.columns ? floats(op.weights, own.row)[launch.first_head + i] : 1) *
                   fmaxf(floats(launch.products, i * queries + own.row)[group], 0);
        int64_t at = group * op.ratio;
        bool hidden = op.candidates.columns &&
                      !((int)floats(op.candidates, own.row)[at / MASK_BITS] >> at % MASK_BITS & 1);
        scores[group] = hidden ? -INFINITY : sum;
    }
}

/* Integers in the order of the scores. NaN counts as lowest, and both zeros as one. */
DEVICE uint32_t rank_of(float score)
{
    uint32_t bits = float_bits(fmaxf(score, -INFINITY) + 0.0F);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

/* What one query chooses among: its groups, or with a span, blocks of them. */
struct choices {
    const float *scores;
    int groups, span, count;
};

DEVICE uint32_t rank_of_choice(const choices &all, int choice)
{
    if (!all.span)
        return rank_of(all.scores[choice]);
    float best = choice == all.count - 1 ? INFINITY : -INFINITY;
    for (int group = choice * all.span; group < min64((choice + 1) * all.span, all.groups); group++)
        best = fmaxf(best, all.scores[group]);
    return rank_of(best);
}

DEVICE int count_from(const choices &all, uint32_t least)
{
    int found = 0;
    for (int choice = lane_index(); choice < all.count; choice += WARP)
        found += rank_of_choice(all, choice) >= least;
    return lanes_sum(found);
}

/* Of the choices of that rank, the one that is `wanted`th, from 1. */
DEVICE int last_tie(const choices &all, uint32_t rank, int wanted)
{
    for (int first = 0; first < all.count; first += WARP) {
        int choice = first + lane_index();
        unsigned ties =
            __ballot_sync(ALL_LANES, choice < all.count && rank_of_choice(all, choice) == rank);
        for (; ties; ties &= ties - 1)
            if (--wanted == 0)
                return first + __ffs((int)ties) - 1;
    }
    return all.count;
}

/* A warp takes one query, and finds the least rank that it chooses bit by bit, with no sorting. */
KERNEL(show_best, launch)
{
    const select_op &op = launch.op;
    int64_t row = warp_index();
    if (row >= launch.scores.rows)
        return;
    int position = (int)(launch.first_query + row), groups = group_count(op, position);
    int step = (int)max64(op.span, 1);
    choices all = {floats(launch.scores, row), groups, (int)op.span, (groups + step - 1) / step};
    int reaching = all.count, passing = 0; /* choices of at least that rank, and of a higher one */
    uint32_t least = 0;
    for (uint32_t bit = 0x80000000U; bit && reaching > op.budget; bit >>= 1) {
        int found = count_from(all, least | bit);
        least |= found >= op.budget ? bit : 0;
        (found >= op.budget ? reaching : passing) = found;
    }
    int last = reaching > op.budget ? last_tie(all, least, (int)op.budget - passing) : all.count;
    write_mask(op, row, op.by_block ? launch.first_head : 0, position, [&](int group) {
        uint32_t rank = rank_of_choice(all, group / step);
        return rank > least || (rank == least && group / step <= last);
    });
}
