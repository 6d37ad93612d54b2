/* Puts the variant together, and checks it before its first use. */
#include "kernels/cpu/amx.h"

#if BUILDS_AMX
#include <string.h>
#include <sys/mman.h>

#include "engine/base/floats.h"
#include "engine/base/numbers.h"

#define CPU_VARIANT amx
#include "kernels/cpu/forward.h"

static const struct cpu_variant *others;

static void matmul(struct device *device, const struct matmul_op *op)
{
    (op->in.type == ELEMENT_BF16 ? cpu_matmul_amx : others->operations.matmul)(device, op);
}

static int64_t workspace_bytes(const struct workload *workload, int threads)
{
    return max64(others->workspace_bytes(workload, threads),
                 products_workspace_amx(workload, threads));
}

/* ---- The check ---- */

/* Whole tiles, a short one and a short pair; and two blocks of the sum, with a ragged end. */
enum { HEIGHT = 53, WIDTH = 41, DEPTH = 587, WORKSPACE_BYTES = 768 << 10 };

/* Static, since a failed allocation must not change the variant, and so the output's bytes. */
static struct {
    _Alignas(4096) char workspace[WORKSPACE_BYTES];
    uint16_t operands[(HEIGHT + WIDTH) * DEPTH];
    float results[2][HEIGHT * HEIGHT];
} room;

enum product { MATMUL, GRAM, CROSS, PRODUCT_COUNT };

static struct matrix operand(int64_t first, int64_t count, bool transposed)
{
    struct buffer data = {(uintptr_t)(room.operands + first * DEPTH)};
    return transposed ? (struct matrix){data, ELEMENT_BF16, DEPTH, count, count}
                      : (struct matrix){data, ELEMENT_BF16, count, DEPTH, DEPTH};
}

static bool multiply(const struct cpu_variant *variant, enum product product, float *result)
{
    struct cpu cpu = {variant->operations, .workspace = room.workspace, WORKSPACE_BYTES};
    struct matrix a = operand(0, HEIGHT, product != MATMUL),
                  b = operand(HEIGHT, WIDTH, product != MATMUL);
    struct matrix out = {
        {(uintptr_t)result}, ELEMENT_F32, HEIGHT, product == GRAM ? HEIGHT : WIDTH, HEIGHT};
    for (int i = 0; i < HEIGHT * HEIGHT; i++)
        result[i] = (float)(i % 7);
    if (product == MATMUL)
        DEVICE_RUN(&cpu.device, matmul, out, a, b, .scale = -0.5F);
    else if (product == GRAM)
        DEVICE_RUN(&cpu.device, gram, out, a);
    else
        DEVICE_RUN(&cpu.device, cross, out, a, b);
    return !cpu.failed;
}

static bool agrees(const struct cpu_variant *variant, enum product product)
{
    if (!multiply(variant, product, room.results[0]) ||
        !multiply(&cpu_variant_portable, product, room.results[1]))
        return false;
    for (int i = 0; i < HEIGHT * HEIGHT; i++)
        if (room.results[0][i] != room.results[1][i] &&
            (product != GRAM || i % HEIGHT <= i / HEIGHT))
            return false;
    return true;
}

/* The operands are whole numbers within 160, so that every sum is exact in any order. */
static const char *first_wrong_product(const struct cpu_variant *variant)
{
    static const char *const names[PRODUCT_COUNT] = {"matmul", "gram", "cross"};
    uint64_t seed = 1;
    for (int i = 0; i < COUNT_OF(room.operands); i++)
        room.operands[i] = float_to_bf16((float)(random_next(&seed) % 321) - 160);
    int product = 0;
    while (product < PRODUCT_COUNT && agrees(variant, product))
        product++;
    madvise(room.workspace, WORKSPACE_BYTES, MADV_DONTNEED);
    return product < PRODUCT_COUNT ? names[product] : NULL;
}

const struct cpu_variant *amx_variant(const struct cpu_variant *rest, const char **wrong)
{
    static struct cpu_variant amx;
    others = rest;
    amx = (struct cpu_variant){"amx", rest->operations, workspace_bytes, false};
    amx.operations.name = "cpu (amx)";
    amx.operations.matmul = matmul;
    amx.operations.gram = cpu_gram_amx;
    amx.operations.cross = cpu_cross_amx;
    amx.operations.energy = cpu_energy_amx;
    *wrong = first_wrong_product(&amx);
    return *wrong ? NULL : &amx;
}
#endif
