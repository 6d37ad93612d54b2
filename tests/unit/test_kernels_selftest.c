/* The check of a card must pass devices that merely round differently, and catch small bugs. */
#include <stdlib.h>
#include <string.h>

#include "kernels/selftest/harness.h"
#include "kernels/selftest/selftest.h"
#include "tests/unit/kernel_harness.h"

static struct device sound;
static void (*spoil)(struct device *device);

static int64_t workspace_bytes(const struct workload *workload, int threads)
{
    return variant->workspace_bytes(workload, threads);
}

static enum quench_status describe_card(int card, struct card_description *description,
                                        struct quench_error *error)
{
    (void)card, (void)error;
    *description = (struct card_description){.name = "a variant"};
    return QUENCH_OK;
}

static enum quench_status open_variant(int card, int threads, struct device **result,
                                       struct quench_error *error)
{
    (void)card;
    TRY(cpu_open_variant(variant, threads, result, error));
    sound = **result;
    if (spoil)
        spoil(*result);
    return QUENCH_OK;
}

static const struct backend variant_backend = {
    .workspace_bytes = workspace_bytes, .describe_card = describe_card, .open = open_variant};

static void a_variant_passes_as_a_card(void **state)
{
    (void)state;
    struct quench_error error;
    struct quench_card report = {0};
    if (selftest_repeat(&variant_backend, 0, SELFTEST_QUICK, &report, &error) != QUENCH_OK)
        fail_msg("%s", error.message);
    assert_true(report.cases > 100);
}

/* X(operation, bug, what is done to `op` before the sound operation sees it) */
#define BUGS(X)                                                                                    \
    X(convert, no_limit, op.limit = 0)                                                             \
    X(convert, a_column_too_many, op.out.columns++)                                                \
    X(matmul, no_bias, op.bias.address = 0)                                                        \
    X(matmul, last_input_missing, (op.in.columns--, op.weights.columns--))                         \
    X(round_inputs, one_group, op.grid.group = 0)                                                  \
    X(round_inputs, ungated, op.row_scales.address = 0)                                            \
    X(row_peaks, gated_peaks, op.row_scales.address = 0)                                           \
    X(norm, no_epsilon, op.epsilon = 0)                                                            \
    X(rope, never_adjacent, op.adjacent = false)                                                   \
    X(attention, window_too_long, op.window += op.window > 0)                                      \
    X(attention, scale_off, op.scale *= 1.05F)                                                     \
    X(convolve, no_dilation, op.dilation = 1)                                                      \
    X(delta_rule, no_bound, op.lower_bound = 0)                                                    \
    X(delta_rule, no_skips, op.skips.address = 0)                                                  \
    X(layer_norm, no_variance_floor, op.epsilon = 0)                                               \
    X(pool, no_places, op.biases.columns = 0)                                                      \
    X(select, no_local_blocks, op.local = 0)                                                       \
    X(select, a_group_too_many, op.budget++)                                                       \
    X(sparse_attention, no_mask, op.mask.columns = 0)                                              \
    X(sparse_attention, entries_unmasked, op.mask.columns *= !op.entries.columns)                  \
    X(mix, no_scale, op.scale = 1)                                                                 \
    X(hyper_weights, an_iteration_short, op.iterations--)                                          \
    X(agreement, with_itself, op.b = op.a)                                                         \
    X(depth_attention, no_floor, op.epsilon = 0)                                                   \
    X(gated, always_silu, op.activation = ACTIVATION_SILU)                                         \
    X(gather, no_row_scales, op.row_scales.address = 0)                                            \
    X(combine, no_rows, op.rows.address = 0)                                                       \
    X(route, no_groups, op.routing.kept_groups = op.routing.group_count)                           \
    X(route, never_given, op.given = false)                                                        \
    X(decode, no_offset, op.grid.zero = ZERO_WHOLE)                                                \
    X(row_peaks, last_column_missing, op.in.columns--)                                             \
    X(difference, last_row_missing, op.out.rows--)                                                 \
    X(row_dot, squares_instead, op.b = op.a)                                                       \
    X(column_squares, last_token_missing, op.in.rows--)                                            \
    X(score, no_cap, op.soft_cap = 0)                                                              \
    X(gram, last_token_lost, op.in.rows -= op.in.rows > 1)                                         \
    X(cross, last_token_dropped, (op.a.rows -= op.a.rows > 1, op.b.rows = op.a.rows))              \
    X(diagonal, wrong_stride, op.hessian.stride--)                                                 \
    X(factor, prior_off, op.prior_scale *= 1.01F)                                                  \
    X(half_quadratic, unsolved, op.fitting -= op.fitting == FITTING_SOLVED)                        \
    X(quantize, no_cross_term, op.cross_term.data.address = 0)                                     \
    X(quantize, no_sweep, op.factored.data.address = 0)                                            \
    X(quantize, no_importance, op.importance.address = 0)                                          \
    X(quantize, no_polish, op.search_level -= op.search_level == SEARCH_POLISH)                    \
    X(quantize, wide_scales, op.grid.scale_type = ELEMENT_F32)                                     \
    X(apply_factor, never_inverse, op.inverse = false)                                             \
    X(energy, last_row_skipped, op.in.rows--)

#define DEFINE_BUG(operation, bug, change)                                                         \
    static void run_##bug(struct device *device, const struct operation##_op *given)               \
    {                                                                                              \
        struct operation##_op op = *given;                                                         \
        (change);                                                                                  \
        sound.operation(device, &op);                                                              \
    }                                                                                              \
    static void add_##bug(struct device *device)                                                   \
    {                                                                                              \
        device->operation = run_##bug;                                                             \
    }                                                                                              \
    static void bug(void **state)                                                                  \
    {                                                                                              \
        (void)state;                                                                               \
        assert_caught(add_##bug, check_##operation);                                               \
    }

static void assert_caught(void (*add_bug)(struct device *), void (*check)(struct selftest *))
{
    struct quench_error error;
    struct selftest cpu, card;
    struct record record = {0};
    spoil = add_bug;
    assert_int_equal(selftest_open(&cpu, &cpu_backend, 0, false, &error), QUENCH_OK);
    assert_int_equal(selftest_open(&card, &variant_backend, 0, false, &error), QUENCH_OK);
    assert_int_equal(selftest_run(&cpu, check, &record), QUENCH_OK);
    assert_int_equal(selftest_run(&card, check, &record), QUENCH_OK);
    assert_string_equal(cpu.mismatch, "");
    assert_string_not_equal(card.mismatch, "");
    selftest_close(&cpu);
    selftest_close(&card);
    free(record.values);
}

BUGS(DEFINE_BUG)

int main(void)
{
    /* With nowhere to remember a verdict, nothing is written. */
    unsetenv("HOME");
    unsetenv("XDG_CACHE_HOME");
    const struct CMUnitTest passes[] = {cmocka_unit_test(a_variant_passes_as_a_card)};
    int failed = test_each_variant(passes, COUNT_OF(passes));

    struct quench_error error;
    if (cpu_choose_variant(&variant, &error) != QUENCH_OK)
        return 1;
#define BUG_TEST(operation, bug, change) cmocka_unit_test(bug),
    const struct CMUnitTest bugs[] = {BUGS(BUG_TEST)};
    return cmocka_run_group_tests(bugs, NULL, NULL) || failed;
}
