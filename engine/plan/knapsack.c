/*
 * A multiple-choice knapsack. A Lagrange multiplier, the price of a byte, found by bisection, makes
 * each item's choice its own: the least of loss + price x bytes. That alone can leave a large gap
 * under the budget. So a dynamic programme keeps one partial answer for each narrow range of bytes,
 * the best at that price.
 */
#include "engine/plan/knapsack.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"

enum { RANGES = 2048, BISECTIONS = 48 };
/* The share of the loss that fewer labels may cost. */
static const double LOSS_FOR_FEWER_LABELS = 0.01;

static int compare_options(const void *left, const void *right)
{
    const struct option *a = left, *b = right;
    if (a->bytes != b->bytes)
        return a->bytes < b->bytes ? -1 : 1;
    return a->loss != b->loss ? (a->loss < b->loss ? -1 : 1) : a->label - b->label;
}

void item_prune(struct knapsack_item *item)
{
    assert(item->count <= MOST_OPTIONS && item->kind < MOST_KINDS);
    qsort(item->options, (size_t)item->count, sizeof *item->options, compare_options);
    int kept = item->count > 0;
    for (int i = 1; i < item->count; i++)
        if (item->options[i].loss < item->options[kept - 1].loss)
            item->options[kept++] = item->options[i];
    item->count = kept;
}

int64_t knapsack_bytes(const struct knapsack_item *items, int count)
{
    int64_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += items[i].options[items[i].chosen].bytes;
    return bytes;
}

struct sum {
    int64_t bytes;
    double loss; /* INFINITY where there is no answer */
};

struct step {
    uint16_t range; /* that it came from */
    uint8_t option;
};

struct packing {
    struct knapsack_item *items;
    int count;
    int64_t budget, enough;
    double price;
    bool banned[MOST_KINDS][MOST_OPTIONS];
    struct sum sums[2][RANGES];
    struct step *steps; /* [count, RANGES] */
};

static double priced(const struct packing *packing, int64_t bytes, double loss)
{
    return loss + packing->price * (double)bytes;
}

/* Among the options that are not banned; NULL if there is none. */
static const struct option *cheapest(const struct packing *packing,
                                     const struct knapsack_item *item)
{
    const struct option *best = NULL;
    for (const struct option *option = item->options; option < item->options + item->count;
         option++)
        if (!packing->banned[item->kind][option->label] &&
            (!best || priced(packing, option->bytes, option->loss) <
                          priced(packing, best->bytes, best->loss)))
            best = option;
    return best;
}

/* The lowest at which the items' own choices fit. */
static void find_price(struct packing *packing)
{
    double low = -200, high = 40; /* powers of two */
    for (int round = 0; round < BISECTIONS; round++) {
        double middle = (low + high) / 2;
        int64_t bytes = 0;
        packing->price = exp2(middle);
        for (int i = 0; i < packing->count; i++)
            bytes += cheapest(packing, &packing->items[i])->bytes;
        *(bytes > packing->budget ? &low : &high) = middle;
    }
    packing->price = exp2(high);
}

/* Sums count the bytes above each item's least, of which `spare` can be afforded. */
static void extend(struct packing *packing, int index, int64_t spare)
{
    const struct knapsack_item *item = &packing->items[index];
    const struct sum *before = packing->sums[index % 2];
    struct sum *after = packing->sums[(index + 1) % 2];
    double ranges_per_byte = (RANGES - 1) / (double)(spare + 1);
    for (int range = 0; range < RANGES; range++)
        after[range] = (struct sum){0, INFINITY};
    for (int i = 0; i < item->count; i++) {
        const struct option *option = &item->options[i];
        for (int from = 0; from < RANGES && !packing->banned[item->kind][option->label]; from++) {
            struct sum sum = {before[from].bytes + option->bytes - item->options[0].bytes,
                              before[from].loss + option->loss};
            if (sum.bytes > spare)
                break;
            int to = (int)((double)sum.bytes * ranges_per_byte);
            if (priced(packing, sum.bytes, sum.loss) <
                priced(packing, after[to].bytes, after[to].loss)) {
                after[to] = sum;
                packing->steps[(int64_t)index * RANGES + to] =
                    (struct step){(uint16_t)from, (uint8_t)i};
            }
        }
    }
}

static bool is_better(const struct packing *packing, struct sum a, struct sum b)
{
    bool a_fills = a.bytes >= packing->enough, b_fills = b.bytes >= packing->enough;
    return isfinite(a.loss) && isfinite(b.loss) && a_fills != b_fills ? a_fills : a.loss < b.loss;
}

/* Takes the best answer if it is better than `incumbent`, and returns whichever is. */
static struct sum improve_on(struct packing *packing, struct sum incumbent)
{
    int64_t least = 0;
    for (int i = 0; i < packing->count; i++)
        least += packing->items[i].options[0].bytes;
    if (least > packing->budget)
        return incumbent;
    for (int range = 0; range < RANGES; range++)
        packing->sums[0][range] = (struct sum){0, range ? INFINITY : 0};
    for (int i = 0; i < packing->count; i++)
        extend(packing, i, packing->budget - least);
    int best = -1;
    for (int range = 0; range < RANGES; range++) {
        struct sum sum = packing->sums[packing->count % 2][range];
        sum.bytes += least;
        if (is_better(packing, sum, incumbent)) {
            incumbent = sum;
            best = range;
        }
    }
    for (int i = packing->count - 1; i >= 0 && best >= 0; i--) {
        struct step step = packing->steps[(int64_t)i * RANGES + best];
        packing->items[i].chosen = step.option;
        best = step.range;
    }
    return incumbent;
}

/* What the kind's items cost at the price; INFINITY if one has no option left. */
static double kind_cost(const struct packing *packing, int kind)
{
    double cost = 0;
    for (int i = 0; i < packing->count; i++) {
        if (packing->items[i].kind != kind)
            continue;
        const struct option *option = cheapest(packing, &packing->items[i]);
        cost += option ? priced(packing, option->bytes, option->loss) : INFINITY;
    }
    return cost;
}

/* Returns what the ban costs, or INFINITY if it would cost more than `most` and is not made. */
static double ban_least_useful(struct packing *packing, double most)
{
    bool *least = NULL;
    for (int kind = 0; kind < MOST_KINDS; kind++) {
        for (int label = 0; label < MOST_OPTIONS; label++) {
            bool *banned = &packing->banned[kind][label];
            if (*banned)
                continue;
            double with = kind_cost(packing, kind);
            *banned = true;
            double cost = kind_cost(packing, kind) - with;
            *banned = false;
            least = cost < most ? banned : least;
            most = fmin(most, cost);
        }
    }
    if (!least)
        return INFINITY;
    *least = true;
    return most;
}

/* Tries to do nearly as well with fewer labels, banning fewer if that fails. */
static void reduce_labels(struct packing *packing, struct sum best)
{
    double allowance = LOSS_FOR_FEWER_LABELS * best.loss;
    struct sum incumbent = {best.bytes, best.loss + allowance};
    for (int attempt = 0; attempt < 2; attempt++) {
        memset(packing->banned, true, sizeof packing->banned);
        for (const struct knapsack_item *item = packing->items;
             item < packing->items + packing->count; item++)
            packing->banned[item->kind][item->options[item->chosen].label] = false;
        for (double left = allowance / (attempt ? 8 : 1.5); left > 0;)
            left -= ban_least_useful(packing, left);
        if (improve_on(packing, incumbent).loss != incumbent.loss)
            return;
    }
}

bool knapsack_solve(struct knapsack_item *items, int count, int64_t budget, int64_t enough)
{
    struct packing *packing = NEW(struct packing, 1);
    struct step *steps = NEW(struct step, (int64_t)count * RANGES);
    bool ready = packing && steps;
    for (int i = 0; i < count; i++)
        items[i].chosen = 0;
    if (ready) {
        int64_t most = 0;
        for (int i = 0; i < count; i++)
            most += items[i].options[items[i].count - 1].bytes;
        packing->items = items;
        packing->count = count;
        packing->budget = min64(budget, most);
        packing->enough = min64(enough, most);
        packing->steps = steps;
        find_price(packing);
        struct sum best = improve_on(packing, (struct sum){0, INFINITY});
        if (isfinite(best.loss))
            reduce_labels(packing, best);
    }
    free(steps);
    free(packing);
    return ready;
}
