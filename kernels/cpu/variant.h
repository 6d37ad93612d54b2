/* A variant is the CPU's operations as compiled for one instruction set. */
#ifndef QUENCH_KERNELS_CPU_VARIANT_H
#define QUENCH_KERNELS_CPU_VARIANT_H

#include "kernels/cpu/cpu.h"

struct cpu_variant {
    const char *name;
    struct device operations; /* its name and operations; the device adds the rest */
    int64_t (*workspace_bytes)(const struct workload *workload, int threads);
    bool carries_in_bf16; /* as in struct device_speed */
};

extern const struct cpu_variant cpu_variant_portable, cpu_variant_avx2, cpu_variant_wide,
    cpu_variant_avx512;

/* The variants that this CPU and its system can run rightly, slowest first; returns how many. */
int cpu_supported_variants(const struct cpu_variant *const **result);
/* The one that QUENCH_KERNELS names, or the fastest. On failure `result` is the fastest too. */
enum quench_status cpu_choose_variant(const struct cpu_variant **result,
                                      struct quench_error *error);
enum quench_status cpu_open_variant(const struct cpu_variant *variant, int threads,
                                    struct device **result, struct quench_error *error);

#endif
