/*
 * Where a phase lays its buffers out: on the device, on the host and in the scratch file. They are
 * passed by value, so what a function takes from its copy is free again when it returns. Without a
 * device the same calls only count.
 */
#ifndef QUENCH_WORKER_ARENAS_H
#define QUENCH_WORKER_ARENAS_H

#include <assert.h>

#include "engine/base/arena.h"
#include "engine/worker/worker.h"

struct arenas {
    struct worker *worker;
    struct arena device, host;
    int64_t scratch_bytes;
};

static inline void arenas_check(const struct arenas *arenas)
{
    struct worker *worker = arenas->worker;
    if (worker->device &&
        (arenas->device.used > worker->device_limit || arenas->host.used > worker->host_limit))
        WORKER_FAIL(worker, QUENCH_FAILED,
                    "a buffer lies outside the plan; this is a bug in quench");
}

static inline struct buffer arenas_buffer(struct arenas *arenas, enum quench_use use, int64_t bytes)
{
    assert(bytes >= 0);
    struct buffer buffer = {arena_take(&arenas->device, use, bytes)};
    arenas_check(arenas);
    return buffer;
}

/* For `count` f32 or i32 values. */
static inline struct buffer arenas_words(struct arenas *arenas, int64_t count)
{
    return arenas_buffer(arenas, QUENCH_USE_WORKSPACE, count * 4);
}

static inline struct matrix arenas_matrix(struct arenas *arenas, enum quench_use use,
                                          enum element type, int64_t rows, int64_t columns)
{
    struct buffer data = arenas_buffer(arenas, use, rows * columns * element_bytes(type));
    return (struct matrix){data, type, rows, columns, columns};
}

/* The pointer to a buffer that lies in a host arena. */
static inline void *buffer_on_host(struct buffer buffer)
{
    return (void *)(uintptr_t)buffer.address; /* NOLINT(performance-no-int-to-ptr) */
}

static inline void *arenas_host(struct arenas *arenas, int64_t bytes)
{
    struct buffer buffer = {arena_take(&arenas->host, QUENCH_USE_WORKSPACE, bytes)};
    arenas_check(arenas);
    return buffer_on_host(buffer);
}

#define ARENAS_HOST(arenas, type, count)                                                           \
    ((type *)arenas_host(arenas, (count) * (int64_t)sizeof(type)))

static inline void raise_to(int64_t *value, int64_t least)
{
    *value = max64(*value, least);
}

#endif
