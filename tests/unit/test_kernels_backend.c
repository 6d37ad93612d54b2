/* What the CPU backend promises before any work: its memory, its speed and its variant. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "engine/base/numbers.h"
#include "engine/base/system.h"
#include "tests/unit/kernel_harness.h"

enum { SIDE = 1024, HEADS = 16, MATRIX_BYTES = SIDE * (SIDE + 16) * 4, MATRICES = 4 };

static const struct workload workload = {
    .tokens = SIDE,
    .longest_sample = SIDE,
    .head_size = SIDE / HEADS,
    .value_size = SIDE / HEADS,
    .product_width = SIDE,
    .hessian_width = SIDE,
    .rounded_width = SIDE,
    .quantized_rows = SIDE,
};

/* A device with one allocation of zeros: the matrices, then the workspace. */
struct bench {
    struct device *device;
    struct buffer memory;
    int64_t bytes;
};

static struct bench bench_open(int threads)
{
    struct quench_error error;
    int64_t workspace = cpu_backend.workspace_bytes(&workload, threads);
    struct bench bench = {.bytes = MATRICES * MATRIX_BYTES + workspace};
    assert_int_equal(cpu_backend.open(0, threads, &bench.device, &error), QUENCH_OK);
    assert_int_equal(bench.device->allocate(bench.device, bench.bytes, &bench.memory, &error),
                     QUENCH_OK);
    bench.device->set_workspace(bench.device, buffer_at(bench.memory, MATRICES * MATRIX_BYTES),
                                workspace);
    return bench;
}

static void bench_close(struct bench bench)
{
    struct quench_error error;
    assert_int_equal(bench.device->finish(bench.device, &error), QUENCH_OK);
    bench.device->release(bench.device, bench.memory, bench.bytes);
    bench.device->close(bench.device);
}

static struct matrix square(struct bench bench, int index, enum element type)
{
    return (struct matrix){buffer_at(bench.memory, index * MATRIX_BYTES), type, SIDE, SIDE,
                           hessian_stride(SIDE)};
}

static void multiply(struct bench bench)
{
    struct matrix halves = square(bench, 1, ELEMENT_BF16);
    DEVICE_RUN(bench.device, matmul, square(bench, 0, ELEMENT_F32), halves, halves, .scale = 1);
}

static void run_large_operations(struct bench bench)
{
    struct device *device = bench.device;
    struct matrix floats = square(bench, 0, ELEMENT_F32), halves = square(bench, 1, ELEMENT_BF16);
    struct matrix hessian = square(bench, 2, ELEMENT_F32);
    int32_t starts[] = {0, SIDE}, order[SIDE], failed = 1;
    float added[SIDE], scales[SIDE], zeros[SIDE];
    for (int i = 0; i < SIDE; i++) {
        order[i] = i;
        added[i] = 1;
    }
    multiply(bench);
    DEVICE_RUN(device, attention, halves, floats, floats, floats, buffer_of(starts), 1, SIDE, HEADS,
               HEADS, .scale = 1);
    DEVICE_RUN(device, gated, halves, floats, floats, .activation = ACTIVATION_SILU);
    DEVICE_RUN(device, gram, hessian, halves);
    DEVICE_RUN(device, factor, hessian, .scale = 1, .added = buffer_of(added),
               .order = buffer_of(order), .failed = buffer_of(&failed));
    assert_false(failed);
    DEVICE_RUN(device, quantize, floats, {.bits = 4, .symmetric = true}, hessian, buffer_of(order),
               square(bench, 3, ELEMENT_F32).data, buffer_of(scales), .zeros = buffer_of(zeros));
    DEVICE_RUN(device, energy, buffer_of(scales), floats, hessian, false);
}

/* This runs first, so that code and stacks are touched here for the first time. */
static void the_overhead_covers_what_is_touched(void **state)
{
    (void)state;
    int64_t before = system_resident_bytes();
    assert_true(cpu_backend.speed().product_flops > 0);
    static const int thread_counts[] = {1, 64};
    for (int i = 0; i < COUNT_OF(thread_counts); i++) {
        struct bench bench = bench_open(thread_counts[i]);
        run_large_operations(bench);
        int64_t touched = system_peak_bytes() - before - bench.bytes;
        int64_t predicted = cpu_backend.overhead_bytes(&workload, thread_counts[i]);
        bench_close(bench);
#ifndef __SANITIZE_ADDRESS__ /* whose own memory would count */
        assert_in_range(predicted - touched, 0, 12 * MIB);
#endif
    }
}

static void the_speed_is_that_of_a_large_product(void **state)
{
    (void)state;
#ifdef __SANITIZE_ADDRESS__ /* which slows our kernels, but not OpenBLAS's */
    skip();
#endif
    struct bench bench = bench_open(1);
    clock_t start = clock();
    multiply(bench);
    double flops = 2.0 * SIDE * SIDE * SIDE * CLOCKS_PER_SEC / (double)(clock() - start);
    bench_close(bench);
    struct device_speed speed = cpu_backend.speed();
    /* A core that is shared with another program can lose half its speed meanwhile. */
    assert_true(speed.product_flops > flops / 4 && speed.product_flops < flops * 4);
    assert_true(speed.solver_flops > flops / 16 && speed.solver_flops < flops * 4);
}

static void the_environment_chooses_the_variant(void **state)
{
    (void)state;
    struct quench_error error;
    struct device *device;
    setenv("QUENCH_KERNELS", "portable", 1);
    assert_int_equal(cpu_backend.open(0, 1, &device, &error), QUENCH_OK);
    assert_string_equal(device->name, "cpu (portable)");
    device->close(device);
    setenv("QUENCH_KERNELS", "avx3", 1);
    assert_int_equal(cpu_backend.open(0, 1, &device, &error), QUENCH_BAD_INPUT);
    assert_non_null(strstr(error.message, "choose from portable"));
    unsetenv("QUENCH_KERNELS");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_overhead_covers_what_is_touched),
        cmocka_unit_test(the_speed_is_that_of_a_large_product),
        cmocka_unit_test(the_environment_chooses_the_variant),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
