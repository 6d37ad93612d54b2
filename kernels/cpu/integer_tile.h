/*
 * The micro-kernel's loop over integer pairs. It needs nearly all registers, and a compiler spills
 * some and loses a quarter of the speed or more. Row r sums in the registers SUMS_r.
 */
#ifndef QUENCH_KERNELS_CPU_INTEGER_TILE_H
#define QUENCH_KERNELS_CPU_INTEGER_TILE_H

#include "kernels/cpu/panel.h"

/* clang-format off */
#if VECTOR_BYTES == 64
#define SUMS_0 0, 1, 2, 3
#define SUMS_1 4, 5, 6, 7
#define SUMS_2 8, 9, 10, 11
#define SUMS_3 12, 13, 14, 15
#define SUMS_4 16, 17, 18, 19
#define SUMS_5 20, 21, 22, 23
#define CLEAR(sum) "vpxord %%xmm" #sum ", %%xmm" #sum ", %%xmm" #sum "\n"
/* The operands come from the second-level cache, sooner than the hardware fetches them. */
#define LOAD(part, to)                                                                             \
    "vmovdqu32 64 * " #part "(%[right]), %%zmm" #to "\n"                                           \
    "prefetcht0 1024 + 64 * " #part "(%[right])\n"
/* VNNI fuses the two instructions. The sums are exact, and so the same either way. */
#define CAN_FUSE __builtin_cpu_supports("avx512vnni")
#define ADD(right, sum)                                                                            \
    ".if %c[fuses]\n"                                                                              \
    "vpdpwssd %%zmm" #right ", %%zmm28, %%zmm" #sum "\n"                                           \
    ".else\n"                                                                                      \
    "vpmaddwd %%zmm" #right ", %%zmm28, %%zmm29\n"                                                 \
    "vpaddd %%zmm29, %%zmm" #sum ", %%zmm" #sum "\n"                                               \
    ".endif\n"
#define STORE(sum) "vmovdqu32 %%zmm" #sum ", 64 * " #sum "(%[sums])\n"
#define CLEAR_ROW(left, a, b, c, d) CLEAR(a) CLEAR(b) CLEAR(c) CLEAR(d)
#define LOAD_RIGHT                                                                                 \
    LOAD(0, 24) LOAD(1, 25) LOAD(2, 26) LOAD(3, 27) "prefetcht0 20(%[upper],%[depth_bytes],8)\n"
#define ADD_ROW(left, a, b, c, d)                                                                  \
    "vpbroadcastd " left ", %%zmm28\n" ADD(24, a) ADD(25, b) ADD(26, c) ADD(27, d)
#define STORE_ROW(left, a, b, c, d) STORE(a) STORE(b) STORE(c) STORE(d)
#define UPPER_REGISTERS , "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23",  \
    "xmm24", "xmm25", "xmm26", "xmm27", "xmm28", "xmm29"
#else
#define SUMS_0 0, 1
#define SUMS_1 2, 3
#define SUMS_2 4, 5
#define SUMS_3 6, 7
#define SUMS_4 8, 9
#define SUMS_5 10, 11
#define CLEAR(sum) "vpxor %%xmm" #sum ", %%xmm" #sum ", %%xmm" #sum "\n"
#define LOAD(part, to) "vmovdqu 32 * " #part "(%[right]), %%ymm" #to "\n"
#define CAN_FUSE false
#define ADD(right, sum)                                                                            \
    "vpmaddwd %%ymm" #right ", %%ymm14, %%ymm15\n"                                                 \
    "vpaddd %%ymm15, %%ymm" #sum ", %%ymm" #sum "\n"
#define STORE(sum) "vmovdqu %%ymm" #sum ", 32 * " #sum "(%[sums])\n"
#define CLEAR_ROW(left, a, b) CLEAR(a) CLEAR(b)
#define LOAD_RIGHT LOAD(0, 12) LOAD(1, 13)
#define ADD_ROW(left, a, b) "vpbroadcastd " left ", %%ymm14\n" ADD(12, a) ADD(13, b)
#define STORE_ROW(left, a, b) STORE(a) STORE(b)
#define UPPER_REGISTERS
#endif

#define IF_ROW(row, step, ...) ".if %c[rows] > " #row "\n" step(__VA_ARGS__) ".endif\n"
#define FOR_ROWS(step)                                                                             \
    IF_ROW(0, step, "(%[upper])", SUMS_0)                                                          \
    IF_ROW(1, step, "(%[upper],%[row_bytes])", SUMS_1)                                             \
    IF_ROW(2, step, "(%[upper],%[row_bytes],2)", SUMS_2)                                           \
    IF_ROW(3, step, "(%[lower])", SUMS_3)                                                          \
    IF_ROW(4, step, "(%[lower],%[row_bytes])", SUMS_4)                                             \
    IF_ROW(5, step, "(%[lower],%[row_bytes],2)", SUMS_5)

#define SUM_LOOP(count, fused)                                                                     \
    __asm__ volatile(                                                                              \
        FOR_ROWS(CLEAR_ROW)                                                                        \
        ".p2align 5\n1:\n"                                                                         \
        LOAD_RIGHT                                                                                 \
        FOR_ROWS(ADD_ROW)                                                                          \
        "add %[depth_bytes], %[upper]\n"                                                           \
        "add %[depth_bytes], %[lower]\n"                                                           \
        "add %[line_bytes], %[right]\n"                                                            \
        "cmp %[end], %[right]\n"                                                                   \
        "jb 1b\n"                                                                                  \
        FOR_ROWS(STORE_ROW)                                                                        \
        : [upper] "+&r"(upper), [lower] "+&r"(lower), [right] "+&r"(right)                         \
        : [rows] "i"(count), [row_bytes] "r"(row_bytes), [depth_bytes] "r"(depth_bytes),           \
          [line_bytes] "i"(4 * PANEL), [end] "r"(end), [sums] "r"(sums), [fuses] "i"(fused)        \
        : "cc", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",  \
          "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15" UPPER_REGISTERS)
/* clang-format on */

#define SUM_ROWS(count)                                                                            \
    do {                                                                                           \
        if (CAN_FUSE)                                                                              \
            SUM_LOOP(count, 1);                                                                    \
        else                                                                                       \
            SUM_LOOP(count, 0);                                                                    \
    } while (0)

/* sums[r] = row r of `left` times the panel, whose depth is not 0. */
static ALWAYS_INLINE void sum_integer_tile(const struct panel_product *product, const float *left,
                                           int rows, vector_bits sums[][PANEL_VECTORS])
{
    int64_t row_bytes = 4 * product->row_step, depth_bytes = 4 * product->depth_step;
    uintptr_t upper = (uintptr_t)left, lower = upper + 3 * (uintptr_t)row_bytes;
    const float *right = product->panel, *end = right + product->depth * PANEL;
    if (rows == 1)
        SUM_ROWS(1);
    else if (rows == 2)
        SUM_ROWS(2);
    else if (rows == 3)
        SUM_ROWS(3);
    else if (rows == 4)
        SUM_ROWS(4);
    else if (rows == 5)
        SUM_ROWS(5);
    else
        SUM_ROWS(6);
}

#endif
