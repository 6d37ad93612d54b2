/* The variant `amx`: the products of bf16 on Intel's tile registers, and another variant's rest. */
#ifndef QUENCH_KERNELS_CPU_AMX_H
#define QUENCH_KERNELS_CPU_AMX_H

#include "kernels/cpu/variant.h"

/* Older compilers lack the instructions. */
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define BUILDS_AMX 1
#else
#define BUILDS_AMX 0
#endif

enum amx_offer { AMX_ABSENT, AMX_WITHHELD, AMX_GRANTED };

/* If the CPU has tiles, asks Linux to let all of this process's threads use them. */
enum amx_offer amx_request(void);

/*
 * Makes the variant and checks its products against the portable ones. Gives NULL if one differs,
 * and names it in `wrong`. It needs AMX_GRANTED and AVX2, and one call ends the last one's variant.
 */
const struct cpu_variant *amx_variant(const struct cpu_variant *rest, const char **wrong);

#endif
