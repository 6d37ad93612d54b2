/* Chooses a variant at run time. This file is compiled for the baseline instruction set. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "kernels/cpu/blas.h"
#include "kernels/cpu/variant.h"

/* Each variant needs all that the one before it needs, so a CPU supports the first few. */
static const char *const names[] = {"portable", "avx2", "wide", "avx512"};
static const char *const lists[] = {"portable", "portable, avx2", "portable, avx2, wide",
                                    "portable, avx2, wide, avx512"};

#ifdef __x86_64__
#include <cpuid.h>

static bool has_all(uint32_t features, uint32_t wanted)
{
    return (features & wanted) == wanted;
}

static int supported_count(void)
{
    /* Bits of XCR0: the registers that the operating system saves. */
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    unsigned eax, ebx, ecx, edx, saved;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return 1;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    if (!has_all(saved, SAVES_YMM) || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ||
        !has_all(ebx, bit_AVX2))
        return 1;
    if (!has_all(saved, SAVES_ZMM) ||
        !has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        return 2;
    if (eax < 1)
        return 3;
    __cpuid_count(7, 1, eax, ebx, ecx, edx);
    return has_all(eax, bit_AVX512BF16) ? 4 : 3;
}

static const struct cpu_variant *const variants[] = {&cpu_variant_portable, &cpu_variant_avx2,
                                                     &cpu_variant_wide, &cpu_variant_avx512};
#else
static int supported_count(void)
{
    return 1;
}

static const struct cpu_variant *const variants[] = {&cpu_variant_portable};
#endif

int cpu_supported_variants(const struct cpu_variant *const **result)
{
    *result = variants;
    return supported_count();
}

enum quench_status cpu_choose_variant(const struct cpu_variant **result, struct quench_error *error)
{
    int count = supported_count();
    *result = variants[count - 1];
    const char *wanted = getenv("QUENCH_KERNELS");
    if (!wanted || !*wanted)
        return QUENCH_OK;
    int index = 0;
    while (index < COUNT_OF(names) && strcmp(names[index], wanted) != 0)
        index++;
    if (index >= count)
        return FAIL_INPUT(error, "QUENCH_KERNELS is '%s', which %s: unset it, or choose from %s",
                          wanted,
                          index < COUNT_OF(names) ? "this CPU cannot run" : "is no kernel variant",
                          lists[count - 1]);
    *result = variants[index];
    return QUENCH_OK;
}

enum quench_status cpu_describe(struct cpu_description *description, struct quench_error *error)
{
    const struct cpu_variant *variant;
    enum quench_status status = cpu_choose_variant(&variant, error);
    *description = (struct cpu_description){
        .variant = variant->name,
        .supported = lists[supported_count() - 1],
        .blas = blas_description(),
    };
    return status;
}
