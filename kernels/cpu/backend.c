/* The CPU as a backend: what it costs in memory, and its speed, timed on small products. */
#include <pthread.h>
#include <time.h>

#include "engine/base/numbers.h"
#include "kernels/cpu/variant.h"

enum { ROWS = 192, WIDTH = 256, LEAST_CALLS = 3 };

static const double SECONDS_FOR_EACH = 0.008;
/* Of a plain f32 product's rate: the solver's products are triangles, cut into short steps. */
static const double SOLVER_SHARE = 0.75;

/* The thread's own clock, since other programs may want the core meanwhile. */
static double thread_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* The shortest time of a call: the first ones find the caches cold. */
static double time_calls(struct device *device, const struct matmul_op *matmul)
{
    double start = thread_seconds(), before = start, shortest = 1;
    for (int calls = 0; calls < LEAST_CALLS || before - start < SECONDS_FOR_EACH; calls++) {
        device->matmul(device, matmul);
        double now = thread_seconds();
        shortest = now > before && now - before < shortest ? now - before : shortest;
        before = now;
    }
    return shortest;
}

/* The operands are zeros, and share their memory. */
static double product_flops(struct device *device, enum element type, struct buffer zeros,
                            struct buffer results)
{
    int64_t depth = WIDTH * (int64_t)sizeof(float) / element_bytes(type);
    struct matrix operand = {zeros, type, ROWS, depth, depth};
    struct matmul_op matmul = {
        {results, ELEMENT_F32, ROWS, ROWS, ROWS}, operand, operand, .scale = 1};
    return 2.0 * ROWS * ROWS * (double)depth / time_calls(device, &matmul);
}

static struct device_speed time_products(const struct cpu_variant *variant)
{
    struct device_speed speed = {1e10, 1e10, false}; /* a slow core's, should memory run out */
    struct workload workload = {.product_width = 2 * WIDTH};
    int64_t workspace_bytes = variant->workspace_bytes(&workload, 1);
    int64_t matrix_bytes = ROWS * WIDTH * (int64_t)sizeof(float);
    int64_t bytes = 2 * matrix_bytes + workspace_bytes;
    struct quench_error ignored;
    struct device *device;
    if (cpu_open_variant(variant, 1, &device, &ignored) != QUENCH_OK)
        return speed;
    struct buffer memory;
    if (device->allocate(device, bytes, &memory, &ignored) == QUENCH_OK) {
        device->set_workspace(device, buffer_at(memory, 2 * matrix_bytes), workspace_bytes);
        struct buffer results = buffer_at(memory, matrix_bytes);
        struct device_speed timed = {product_flops(device, ELEMENT_BF16, memory, results),
                                     SOLVER_SHARE *
                                         product_flops(device, ELEMENT_F32, memory, results),
                                     variant->carries_in_bf16};
        if (device->finish(device, &ignored) == QUENCH_OK)
            speed = timed;
        device->release(device, memory, bytes);
    }
    device->close(device);
    return speed;
}

static enum quench_status open_device(int card, int threads, struct device **result,
                                      struct quench_error *error)
{
    (void)card;
    const struct cpu_variant *variant;
    TRY(cpu_choose_variant(&variant, error));
    return cpu_open_variant(variant, threads, result, error);
}

/* Predictions cannot fail. A bad QUENCH_KERNELS is reported when a device opens. */
static const struct cpu_variant *predicted_variant(void)
{
    const struct cpu_variant *variant;
    struct quench_error ignored;
    (void)cpu_choose_variant(&variant, &ignored);
    return variant;
}

static int64_t workspace_bytes(const struct workload *workload, int threads)
{
    return predicted_variant()->workspace_bytes(workload, threads);
}

/*
 * Operations allocate nothing. Loading OpenBLAS makes about 3 MiB resident, and the operations'
 * code and the buffers of `speed` up to 1 MiB. A thread touches about 70 KiB, most of it the
 * libraries' thread-local data.
 */
static int64_t overhead_bytes(const struct workload *workload, int threads)
{
    (void)workload;
    return 4 * MIB + threads * 192 * KIB;
}

static struct device_speed measured_speed;

static void measure_speed(void)
{
    measured_speed = time_products(predicted_variant());
}

static struct device_speed speed(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, measure_speed);
    return measured_speed;
}

const struct backend cpu_backend = {
    .name = "cpu",
    .uses_ram = true,
    .workspace_bytes = workspace_bytes,
    .overhead_bytes = overhead_bytes,
    .speed = speed,
    .open = open_device,
};
