/* Times operations on square matrices, which double in size while a call stays short. */
#include <math.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/system.h"
#include "kernels/selftest/selftest.h"

enum { SMALLEST = 128, LARGEST = 4096, HEAD_SIZE = 128, GROUP = 128, PARTS = 6 };

/* A call that takes this long ends the doubling, as the next might take eight times more. */
static const double LONG_CALL_SECONDS = 0.02;

/* Each matrix is n by n. `out` is overwritten freely. */
struct bench {
    struct device *device;
    int64_t n;
    float *host;
    struct matrix floats, halves, out, hessian;
    struct buffer codes, scales, zeros, norms, added, order, starts, failed;
};

static void upload(const struct bench *b)
{
    b->device->upload(b->device, b->out.data, b->host, 4 * b->n * b->n);
}

static void download(const struct bench *b)
{
    b->device->download(b->device, b->host, b->floats.data, 4 * b->n * b->n);
}

static void norm(const struct bench *b)
{
    DEVICE_RUN(b->device, norm, b->out, b->floats, b->added, b->n, .epsilon = 1e-6F);
}

static void matmul(const struct bench *b)
{
    DEVICE_RUN(b->device, matmul, b->out, b->halves, b->halves, .scale = 1);
}

static void attention(const struct bench *b)
{
    struct matrix out = b->halves;
    out.data = b->out.data;
    DEVICE_RUN(b->device, attention, out, b->floats, b->floats, b->floats, b->starts, .samples = 1,
               .longest = b->n, .heads = b->n / HEAD_SIZE, .kv_heads = b->n / HEAD_SIZE,
               .scale = 0.1F);
}

static void gram(const struct bench *b)
{
    DEVICE_RUN(b->device, gram, b->hessian, b->halves);
}

static void factor(const struct bench *b)
{
    DEVICE_RUN(b->device, factor, b->hessian, .scale = 1, .added = b->added, .order = b->order,
               .failed = b->failed);
}

static void quantize(const struct bench *b, struct matrix factored, enum search_level search_level)
{
    struct grid grid = SYMMETRIC_GRID(GRID_INTEGER, 4, GROUP, .scale_type = ELEMENT_BF16);
    DEVICE_RUN(b->device, convert, b->out, b->floats, .scale = 1);
    DEVICE_RUN(b->device, quantize, b->out, grid, factored, b->order, b->codes, b->scales, b->zeros,
               .search_level = search_level);
}

static void nearest(const struct bench *b)
{
    quantize(b, (struct matrix){0}, SEARCH_DEFAULT);
}

static void sweep(const struct bench *b)
{
    quantize(b, b->hessian, SEARCH_DEFAULT);
}

static void polish(const struct bench *b)
{
    quantize(b, b->hessian, SEARCH_POLISH);
}

static void half_quadratic(const struct bench *b)
{
    DEVICE_RUN(b->device, half_quadratic, b->floats, GRID_HQQ(4, GROUP, ELEMENT_F16),
               FITTING_SOLVED, b->codes, b->scales, b->zeros, b->norms);
}

/* A call does `work` n^power of its unit's work. Triangles count as half. */
static const struct timed {
    const char *name, *unit;
    void (*run)(const struct bench *bench);
    double work;
    int power;
    bool needs_factor;
} timed[QUENCH_SPEED_COUNT] = {
    {"upload", "GB/s", upload, 4e-9, 2, false},
    {"download", "GB/s", download, 4e-9, 2, false},
    {"norm", "GB/s", norm, 8e-9, 2, false},
    {"matmul", "GFLOP/s", matmul, 2e-9, 3, false},
    {"attention", "GFLOP/s", attention, 2e-9, 3, false},
    {"gram", "GFLOP/s", gram, 1e-9, 3, false},
    {"factor", "GFLOP/s", factor, 1e-9 / 3, 3, true},
    {"round", "M weights/s", nearest, 1e-6, 2, false},
    {"half_quadratic", "M weights/s", half_quadratic, 1e-6, 2, false},
    {"sweep", "M weights/s", sweep, 1e-6, 2, true},
    {"polished sweep", "M weights/s", polish, 1e-6, 2, true},
};

static int64_t part_bytes(int64_t n)
{
    return 4 * n * hessian_stride(n);
}

static void lay_out(struct bench *b, struct buffer memory)
{
    int64_t n = b->n, part = part_bytes(n);
    b->floats = (struct matrix){memory, ELEMENT_F32, n, n, n};
    b->halves = (struct matrix){buffer_at(memory, part), ELEMENT_BF16, n, n, n};
    b->out = (struct matrix){buffer_at(memory, 2 * part), ELEMENT_F32, n, n, n};
    b->hessian = (struct matrix){buffer_at(memory, 3 * part), ELEMENT_F32, n, n, hessian_stride(n)};
    b->codes = buffer_at(memory, 4 * part);
    struct buffer *small[] = {&b->scales, &b->zeros,  &b->norms, &b->added,
                              &b->order,  &b->starts, &b->failed};
    for (int i = 0; i < COUNT_OF(small); i++)
        *small[i] = buffer_at(memory, 5 * part + i * (n * n / 4));
}

static void fill(const struct bench *b)
{
    struct device *device = b->device;
    int32_t words[LARGEST] = {0, (int32_t)b->n};
    device->upload(device, b->starts, words, 8);
    for (int32_t i = 0; i < b->n; i++)
        words[i] = i;
    device->upload(device, b->order, words, 4 * b->n);
    for (int32_t i = 0; i < b->n; i++)
        words[i] = (int32_t)float_bits((float)b->n / 100);
    device->upload(device, b->added, words, 4 * b->n);
    uint64_t seed = 1;
    for (int64_t i = 0; i < b->n * b->n; i++)
        b->host[i] = (float)(random_next(&seed) >> 40) * 0x1p-23F - 1;
    device->upload(device, b->floats.data, b->host, 4 * b->n * b->n);
    DEVICE_RUN(device, convert, b->halves, b->floats, .scale = 1);
    device->clear(device, b->hessian.data, part_bytes(b->n));
}

/* The shortest of a few calls: the first may have to load code. */
static enum quench_status time_calls(const struct bench *b, const struct timed *operation,
                                     struct quench_speed *timing, struct quench_error *error)
{
    if (operation->needs_factor) {
        gram(b);
        factor(b);
    }
    TRY(b->device->finish(b->device, error));
    double shortest = INFINITY;
    for (int call = 0; call < 2 || (call < 5 && shortest < LONG_CALL_SECONDS); call++) {
        double start = system_seconds();
        operation->run(b);
        TRY(b->device->finish(b->device, error));
        shortest = fmin(shortest, system_seconds() - start);
    }
    double work = operation->work * pow((double)b->n, operation->power);
    *timing =
        (struct quench_speed){operation->name, operation->unit, b->n, shortest, work / shortest};
    return QUENCH_OK;
}

static enum quench_status time_size(const struct backend *backend, struct bench *b, int threads,
                                    struct quench_speed *timings, struct quench_error *error)
{
    int64_t n = b->n;
    struct workload workload = {.tokens = n,
                                .longest_sample = n,
                                .head_size = HEAD_SIZE,
                                .value_size = HEAD_SIZE,
                                .product_width = n,
                                .hessian_width = n,
                                .rounded_width = n,
                                .longest_group = GROUP,
                                .quantized_rows = n};
    int64_t own = PARTS * part_bytes(n), workspace = backend->workspace_bytes(&workload, threads);
    struct buffer memory;
    TRY(b->device->allocate(b->device, own + workspace, &memory, error));
    b->device->set_workspace(b->device, buffer_at(memory, own), workspace);
    lay_out(b, memory);
    fill(b);
    enum quench_status status = QUENCH_OK;
    for (int i = 0; i < QUENCH_SPEED_COUNT && status == QUENCH_OK; i++)
        if (timings[i].seconds < LONG_CALL_SECONDS)
            status = time_calls(b, &timed[i], &timings[i], error);
    b->device->release(b->device, memory, own + workspace);
    return status;
}

static bool any_is_short(const struct quench_speed *timings)
{
    for (int i = 0; i < QUENCH_SPEED_COUNT; i++)
        if (timings[i].seconds < LONG_CALL_SECONDS)
            return true;
    return false;
}

enum quench_status selftest_benchmark(const struct backend *backend, int card, int threads,
                                      struct quench_speed timings[QUENCH_SPEED_COUNT],
                                      struct quench_error *error)
{
    struct bench bench = {.n = SMALLEST};
    memset(timings, 0, QUENCH_SPEED_COUNT * sizeof *timings);
    TRY(backend->open(card, threads, &bench.device, error));
    bench.host = NEW(float, (int64_t)LARGEST *LARGEST);
    enum quench_status status = bench.host ? QUENCH_OK : FAIL_MEMORY(error);
    for (; bench.n <= LARGEST && any_is_short(timings) && status == QUENCH_OK; bench.n *= 2)
        status = time_size(backend, &bench, threads, timings, error);
    bench.device->close(bench.device);
    free(bench.host);
    return status;
}
