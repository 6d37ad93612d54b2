/* Chooses a variant at run time. This file is compiled for the baseline instruction set. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "kernels/cpu/amx.h"
#include "kernels/cpu/blas.h"

/* Each variant before `amx` needs all that the one before it needs, so a CPU has the first few. */
static const char *const names[] = {"portable", "avx2", "wide", "avx512", "amx"};

#ifdef __x86_64__
#include <cpuid.h>

static bool has_all(uint32_t features, uint32_t wanted)
{
    return (features & wanted) == wanted;
}

static int vector_count(void)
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
static int vector_count(void)
{
    return 1;
}

static const struct cpu_variant *const variants[] = {&cpu_variant_portable};
#endif

/* What this CPU runs. It is found once without AMX, and once more with it if that is wanted. */
static struct repertoire {
    const struct cpu_variant *variants[COUNT_OF(names)];
    int count;
    char list[64], problem[160];
} vectors, all;

static void add_variant(struct repertoire *to, const struct cpu_variant *variant)
{
    size_t used = strlen(to->list);
    snprintf(to->list + used, sizeof to->list - used, "%s%s", used ? ", " : "", variant->name);
    to->variants[to->count++] = variant;
}

static void find_vectors(void)
{
    for (int i = 0, count = vector_count(); i < count; i++)
        add_variant(&vectors, variants[i]);
}

static void find_all(void)
{
    all = vectors;
#if BUILDS_AMX
    enum amx_offer offer = vectors.count > 1 ? amx_request() : AMX_ABSENT;
    const char *wrong = NULL;
    const struct cpu_variant *amx =
        offer == AMX_GRANTED ? amx_variant(vectors.variants[vectors.count - 1], &wrong) : NULL;
    if (amx)
        add_variant(&all, amx);
    else if (wrong)
        snprintf(all.problem, sizeof all.problem,
                 "this CPU's AMX is not used: its '%s' differs from the portable kernels'", wrong);
    else if (offer == AMX_WITHHELD)
        snprintf(
            all.problem, sizeof all.problem,
            "this CPU's AMX is not used: the system does not allow it, as Linux does from 5.16 on");
#endif
}

static const struct cpu_variant *variant_named(const struct repertoire *among, const char *name)
{
    for (int i = 0; name && i < among->count; i++)
        if (strcmp(among->variants[i]->name, name) == 0)
            return among->variants[i];
    return NULL;
}

/* Where another variant is forced, no AMX instruction runs, not even in its check. */
static const struct repertoire *repertoire_for(const char *wanted)
{
    static pthread_once_t vectors_found = PTHREAD_ONCE_INIT, all_found = PTHREAD_ONCE_INIT;
    pthread_once(&vectors_found, find_vectors);
    if (variant_named(&vectors, wanted))
        return &vectors;
    pthread_once(&all_found, find_all);
    return &all;
}

int cpu_supported_variants(const struct cpu_variant *const **result)
{
    const struct repertoire *found = repertoire_for(NULL);
    *result = found->variants;
    return found->count;
}

enum quench_status cpu_choose_variant(const struct cpu_variant **result, struct quench_error *error)
{
    const char *wanted = getenv("QUENCH_KERNELS");
    const struct repertoire *found = repertoire_for(wanted);
    const struct cpu_variant *forced = variant_named(found, wanted);
    *result = forced ? forced : found->variants[found->count - 1];
    if (forced || !wanted || !*wanted)
        return QUENCH_OK;
    bool known = false;
    for (int i = 0; i < COUNT_OF(names); i++)
        known |= strcmp(names[i], wanted) == 0;
    return FAIL_INPUT(error, "QUENCH_KERNELS is '%s', which %s: unset it, or choose from %s",
                      wanted, known ? "this CPU cannot run" : "is no kernel variant", found->list);
}

enum quench_status cpu_describe(struct cpu_description *description, struct quench_error *error)
{
    const struct cpu_variant *variant;
    enum quench_status status = cpu_choose_variant(&variant, error);
    const struct repertoire *found = repertoire_for(getenv("QUENCH_KERNELS"));
    *description = (struct cpu_description){
        .variant = variant->name,
        .supported = found->list,
        .blas = blas_description(),
        .problem = found->problem[0] ? found->problem : NULL,
    };
    return status;
}
