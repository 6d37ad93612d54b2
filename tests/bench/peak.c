/*
 * One core's peaks, as JSON: the micro-kernel's instructions on registers alone, for bf16 and for
 * f32 operands, and the bytes that it copies in memory.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { STEPS = 200000, SUMS = 12, TRIES = 40, COPIED_BYTES = 256 << 20 };

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static double best_rate(void (*work)(void), double amount, int tries)
{
    double best = 0;
    for (int i = 0; i < tries; i++) {
        double start = seconds();
        work();
        double rate = amount / (seconds() - start);
        best = rate > best ? rate : best;
    }
    return best;
}

static char *memory;

static void copy(void)
{
    memcpy(memory + COPIED_BYTES, memory, COPIED_BYTES);
}

#ifdef __x86_64__
#define DEFINE_LOOP(name, step)                                                                    \
    static void name(void)                                                                         \
    {                                                                                              \
        int64_t left = STEPS;                                                                      \
        __asm__ volatile("vzeroall\n1:\n.irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" step                 \
                         "\n.endr\ndec %0\njnz 1b\nvzeroupper"                                     \
                         : "+r"(left)                                                              \
                         :                                                                         \
                         : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",   \
                           "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");  \
    }

DEFINE_LOOP(floats_256, "vfmadd231ps %%ymm13, %%ymm14, %%ymm\\sum")
DEFINE_LOOP(pairs_256, "vpmaddwd %%ymm13, %%ymm14, %%ymm15\nvpaddd %%ymm15, %%ymm\\sum, %%ymm\\sum")
DEFINE_LOOP(floats_512, "vfmadd231ps %%zmm13, %%zmm14, %%zmm\\sum")
DEFINE_LOOP(integers_512,
            "vpmaddwd %%zmm13, %%zmm14, %%zmm15\nvpaddd %%zmm15, %%zmm\\sum, %%zmm\\sum")
DEFINE_LOOP(fused_integers_512, "vpdpwssd %%zmm13, %%zmm14, %%zmm\\sum")
DEFINE_LOOP(pairs_512, "vdpbf16ps %%zmm13, %%zmm14, %%zmm\\sum")

static int measure_arithmetic(double *product_flops, double *float_flops)
{
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return 0;
    int wide = __builtin_cpu_supports("avx512bw");
    void (*wide_pairs)(void) = __builtin_cpu_supports("avx512bf16")   ? pairs_512
                               : __builtin_cpu_supports("avx512vnni") ? fused_integers_512
                                                                      : integers_512;
    double flops = 2.0 * (wide ? 16 : 8) * SUMS * STEPS;
    *product_flops = best_rate(wide ? wide_pairs : pairs_256, 2 * flops, TRIES);
    *float_flops = best_rate(wide ? floats_512 : floats_256, flops, TRIES);
    return 1;
}
#else
#define measure_arithmetic(product_flops, float_flops) 0
#endif

int main(void)
{
    double product_flops = 0, float_flops = 0;
    if (!measure_arithmetic(&product_flops, &float_flops)) {
        fputs("peaks are measured on x86-64 with AVX2 only\n", stderr);
        return 1;
    }
    memory = malloc(2 * (size_t)COPIED_BYTES);
    if (!memory)
        return 1;
    memset(memory, 1, 2 * (size_t)COPIED_BYTES);
    printf("{\"product_flops\": %.4g, \"float_flops\": %.4g, \"bytes\": %.4g}\n", product_flops,
           float_flops, best_rate(copy, 2.0 * COPIED_BYTES, 3));
    return 0;
}
