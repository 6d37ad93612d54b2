/* The knapsack behind `quench fit`, against trying every answer. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "engine/base/numbers.h"
#include "engine/plan/knapsack.h"

enum { ITEMS = 7, WIDTHS = 4, TRIALS = 60 };

static double uniform(uint64_t *random)
{
    return (double)(random_next(random) >> 11) * 0x1p-53;
}

static void draw_items(struct knapsack_item *items, uint64_t *random)
{
    static const int bits[WIDTHS] = {8, 2, 4, 3};
    for (int i = 0; i < ITEMS; i++) {
        int64_t weights = (int64_t)(1e6 * pow(30, uniform(random)));
        double sensitivity = pow(1000, uniform(random));
        items[i] = (struct knapsack_item){.kind = i % 2, .count = WIDTHS};
        for (int label = 0; label < WIDTHS; label++)
            items[i].options[label] = (struct option){weights * bits[label] / 8,
                                                      sensitivity * exp2(-2 * bits[label]), label};
        item_prune(&items[i]);
    }
}

static double loss_of(const struct knapsack_item *items)
{
    double loss = 0;
    for (int i = 0; i < ITEMS; i++)
        loss += items[i].options[items[i].chosen].loss;
    return loss;
}

/* INFINITY if no answer lies in that range. */
static double least_loss(struct knapsack_item *items, int64_t least, int64_t most)
{
    double best = INFINITY;
    for (int answer = 0; answer < 1 << 2 * ITEMS; answer++) {
        for (int i = 0; i < ITEMS; i++)
            items[i].chosen = answer >> 2 * i & 3;
        int64_t bytes = knapsack_bytes(items, ITEMS);
        best = bytes >= least && bytes <= most ? fmin(best, loss_of(items)) : best;
    }
    return best;
}

static void answers_fit_land_and_are_nearly_the_best(void **state)
{
    (void)state;
    struct knapsack_item items[ITEMS];
    uint64_t random = 1;
    for (int trial = 0; trial < TRIALS; trial++) {
        draw_items(items, &random);
        int64_t budget = (int64_t)((double)knapsack_bytes(items, ITEMS) * pow(4, uniform(&random)));
        int64_t enough = trial % 2 ? budget - budget / 100 : 0;
        double best = least_loss(items, enough, budget);
        assert_true(knapsack_solve(items, ITEMS, budget, enough));
        assert_in_range(knapsack_bytes(items, ITEMS), isfinite(best) ? enough : 0, budget);
        assert_true(loss_of(items) <= 1.02 * best);
    }
}

static void budgets_out_of_range_give_the_extremes(void **state)
{
    (void)state;
    struct knapsack_item items[ITEMS];
    draw_items(items, &(uint64_t){2});
    int64_t least = knapsack_bytes(items, ITEMS);
    assert_true(knapsack_solve(items, ITEMS, INT64_MAX / 2, INT64_MAX / 4));
    for (int i = 0; i < ITEMS; i++)
        assert_int_equal(items[i].chosen, WIDTHS - 1);
    assert_true(knapsack_solve(items, ITEMS, -5, -10));
    assert_int_equal(knapsack_bytes(items, ITEMS), least);
}

static void pruning_leaves_only_options_that_buy_something(void **state)
{
    (void)state;
    struct knapsack_item item = {
        .count = 5, .options = {{30, 1, 0}, {10, 4, 1}, {20, 4, 2}, {10, 5, 3}, {40, 2, 4}}};
    item_prune(&item);
    assert_int_equal(item.count, 2);
    assert_int_equal(item.options[0].label, 1);
    assert_int_equal(item.options[1].label, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(answers_fit_land_and_are_nearly_the_best),
        cmocka_unit_test(budgets_out_of_range_give_the_extremes),
        cmocka_unit_test(pruning_leaves_only_options_that_buy_something),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
