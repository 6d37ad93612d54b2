/*
 * The CPU device. Its operations are compiled once for each variant (see dispatch.c), with
 * CPU_VARIANT set to that name, and the device takes one variant's when it opens.
 */
#ifndef QUENCH_KERNELS_CPU_H
#define QUENCH_KERNELS_CPU_H

#include <stddef.h>

#include "engine/base/pool.h"
#include "kernels/kernels.h"

struct cpu {
    struct device device; /* first, so that an operation's device is its cpu */
    struct pool *pool;
    char *workspace; /* one operation at a time uses it as it likes */
    int64_t workspace_bytes;
    const char *failed; /* the first operation that found the workspace too small */
};

static inline void *cpu_pointer(struct buffer buffer)
{
    return (void *)(uintptr_t)buffer.address; /* NOLINT(performance-no-int-to-ptr) */
}

/* The workspace if it has `bytes`; else NULL, and the device's next `finish` fails. */
static inline void *cpu_workspace(struct cpu *cpu, int64_t bytes, const char *operation)
{
    if (bytes <= cpu->workspace_bytes)
        return cpu->workspace;
    cpu->failed = cpu->failed ? cpu->failed : operation;
    return NULL;
}

/* VARIANT(cpu_norm) is cpu_norm_avx2, and so on. Every external name of a variant goes through it.
 */
#define VARIANT_JOIN(name, variant) name##_##variant
#define VARIANT_EXPAND(name, variant) VARIANT_JOIN(name, variant)
#define VARIANT(name) VARIANT_EXPAND(name, CPU_VARIANT)

#endif
