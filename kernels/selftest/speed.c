/* A card's speed, for predicting time: its rates in square products that are large enough for it.
 */
#include <math.h>

#include "engine/base/floats.h"
#include "engine/base/numbers.h"
#include "engine/base/system.h"
#include "kernels/selftest/selftest.h"

enum { SMALLEST = 128, LARGEST = 4096, MOST_CALLS = 128, PATTERN_WORDS = 16 << 10 };

/* A product that takes this long is large enough. */
static const double LONG_CALL_SECONDS = 1e-3;
/* Several of the slices in which a card serves each process, so that a busy one shows. */
static const double TIMED_SECONDS = 0.02;
/* As on the CPU, the solver's narrow and triangular products reach part of a square one's rate. */
static const double SOLVER_SHARE = 0.7;

struct timing {
    double waited, worked; /* seconds, by the host's clock and by the device's */
};

struct product_timer {
    const struct backend *backend;
    struct device *device;
    enum element type;
    struct timing all; /* of so many calls: */
    int calls;
};

/* Zeros would draw less power than real values, and so run at a higher clock. */
static void fill(struct device *device, struct buffer to, int64_t bytes)
{
    uint16_t pattern[PATTERN_WORDS];
    uint64_t seed = 1;
    for (int i = 0; i < PATTERN_WORDS; i++)
        pattern[i] = float_to_bf16((float)(random_next(&seed) >> 40) * 0x1p-23F - 1);
    for (int64_t at = 0; at < bytes; at += (int64_t)sizeof pattern)
        device->upload(device, buffer_at(to, at), pattern, min64(sizeof pattern, bytes - at));
}

static enum quench_status time_calls(struct device *device, const struct matmul_op *op, int calls,
                                     struct timing *timing, struct quench_error *error)
{
    double start = system_seconds();
    if (device->mark)
        device->mark(device, 0);
    for (int i = 0; i < calls; i++)
        device->matmul(device, op);
    if (device->mark)
        device->mark(device, 1);
    double worked = device->mark ? device->seconds_between(device, 0, 1) : 0;
    double waited = system_seconds() - start;
    *timing = (struct timing){waited, device->mark ? worked : waited};
    return device->finish(device, error);
}

/* The first call may have to load code. Leaves timer->calls 0 if the size is too small to tell. */
static enum quench_status time_product(struct product_timer *timer, const struct matmul_op *op,
                                       struct quench_error *error)
{
    struct timing one;
    TRY(time_calls(timer->device, op, 1, &one, error));
    TRY(time_calls(timer->device, op, 1, &one, error));
    if (one.waited < LONG_CALL_SECONDS && op->out.rows < LARGEST)
        return QUENCH_OK;
    /* A wait for another process makes a small product look long. */
    if (op->out.rows < LARGEST) {
        TRY(time_calls(timer->device, op, 4, &one, error));
        one.waited /= 4;
        if (one.waited < LONG_CALL_SECONDS)
            return QUENCH_OK;
    }
    timer->calls = (int)fmin(ceil(TIMED_SECONDS / one.waited), MOST_CALLS);
    return time_calls(timer->device, op, timer->calls, &timer->all, error);
}

static enum quench_status time_size(struct product_timer *timer, int64_t n,
                                    struct quench_error *error)
{
    struct device *device = timer->device;
    int64_t matrix_bytes = 4 * n * n;
    int64_t workspace =
        timer->backend->workspace_bytes(&(struct workload){.tokens = n, .product_width = n}, 1);
    struct buffer memory;
    TRY(device->allocate(device, 2 * matrix_bytes + workspace, &memory, error));
    device->set_workspace(device, buffer_at(memory, 2 * matrix_bytes), workspace);
    struct matrix in = {memory, timer->type, n, n, n};
    struct matrix out = {buffer_at(memory, matrix_bytes), ELEMENT_F32, n, n, n};
    fill(device, in.data, n * n * element_bytes(in.type));
    enum quench_status status = device->finish(device, error);
    if (status == QUENCH_OK)
        status = time_product(timer, &(struct matmul_op){out, in, in, .scale = 1}, error);
    device->release(device, memory, 2 * matrix_bytes + workspace);
    return status;
}

static enum quench_status product_rate(struct product_timer timer, double *flops,
                                       struct quench_error *error)
{
    int64_t n = SMALLEST / 2;
    while (!timer.calls)
        TRY(time_size(&timer, n *= 2, error));
    *flops = 2 * pow((double)n, 3) * timer.calls / fmax(timer.all.worked, 1e-9);
    return QUENCH_OK;
}

enum quench_status selftest_time(const struct backend *backend, struct device *device,
                                 struct device_speed *speed, struct quench_error *error)
{
    struct product_timer timer = {backend, device, .type = ELEMENT_BF16};
    TRY(product_rate(timer, &speed->product_flops, error));
    timer.type = ELEMENT_F32;
    TRY(product_rate(timer, &speed->solver_flops, error));
    speed->solver_flops *= SOLVER_SHARE;
    return QUENCH_OK;
}
