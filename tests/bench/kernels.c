/*
 * GFLOP/s of matmul, gram and attention on one thread, by its CPU time, beside OpenBLAS on the same
 * shapes. OpenBLAS is timed twice: given f32, and with the widening from bf16 that it needs.
 * Triangles count as half. An argument gives a number of threads instead, timed by the wall clock.
 */
#include <cblas.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "engine/base/floats.h"
#include "engine/base/numbers.h"
#include "kernels/cpu/cpu.h"

enum { ROUNDS = 7, SAMPLE = 512, MOST_WIDTH = 5120 };

static struct device *device;
static int threads = 1;

static void require(enum quench_status status, const struct quench_error *error)
{
    if (status == QUENCH_OK)
        return;
    fprintf(stderr, "%s\n", error->message);
    exit(1);
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static struct buffer new_buffer(int64_t bytes)
{
    struct quench_error error;
    struct buffer buffer;
    require(device->allocate(device, bytes, &buffer, &error), &error);
    return buffer;
}

static struct matrix new_matrix(enum element type, int64_t rows, int64_t columns)
{
    struct buffer data = new_buffer(rows * columns * element_bytes(type));
    uint64_t seed = 1;
    for (int64_t i = 0; i < rows * columns; i++) {
        float value = (float)(random_next(&seed) >> 40) * 0x1p-23F - 1;
        if (type == ELEMENT_F32)
            ((float *)cpu_pointer(data))[i] = value;
        else
            ((uint16_t *)cpu_pointer(data))[i] = float_to_bf16(value);
    }
    return (struct matrix){data, type, rows, columns, columns};
}

static void free_matrices(const struct matrix *matrices, int count)
{
    for (const struct matrix *m = matrices; m < matrices + count; m++)
        device->release(device, m->data, m->rows * m->stride * element_bytes(m->type));
}

/* Keeps the shortest time of each contender. They take turns, so that noise meets all alike. */
struct race {
    double ours, blas, widening, mark;
};

static void lap(struct race *race, double *shortest)
{
    double now = seconds();
    if (*shortest == 0 || now - race->mark < *shortest)
        *shortest = now - race->mark;
    race->mark = now;
}

static void report(const char *name, int64_t a, int64_t b, int64_t c, double flops,
                   struct race race)
{
    struct quench_error error;
    require(device->finish(device, &error), &error);
    printf("%-28s %5lld %5lld %5lld %8.1f", name, (long long)a, (long long)b, (long long)c,
           flops / race.ours / 1e9);
    if (race.blas > 0)
        printf(" %9.1f %9.1f", flops / race.blas / 1e9, flops / (race.blas + race.widening) / 1e9);
    putchar('\n');
}

static void race_matmul(int tokens, int columns, int depth)
{
    struct matrix out = new_matrix(ELEMENT_F32, tokens, columns);
    struct matrix in = new_matrix(ELEMENT_BF16, tokens, depth);
    struct matrix weights = new_matrix(ELEMENT_BF16, columns, depth);
    struct matrix wide_in = new_matrix(ELEMENT_F32, tokens, depth);
    struct matrix wide_weights = new_matrix(ELEMENT_F32, columns, depth);
    struct race race = {.mark = seconds()};
    for (int round = 0; round < ROUNDS; round++) {
        DEVICE_RUN(device, matmul, out, in, weights, .scale = 1);
        lap(&race, &race.ours);
        DEVICE_RUN(device, convert, wide_in, in, .scale = 1);
        DEVICE_RUN(device, convert, wide_weights, weights, .scale = 1);
        lap(&race, &race.widening);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, tokens, columns, depth, 1,
                    cpu_pointer(wide_in.data), depth, cpu_pointer(wide_weights.data), depth, 0,
                    cpu_pointer(out.data), columns);
        lap(&race, &race.blas);
    }
    report("matmul (T, N, K)", tokens, columns, depth, 2.0 * tokens * columns * depth, race);
    free_matrices((struct matrix[]){out, in, weights, wide_in, wide_weights}, 5);
}

static void race_gram(int tokens, int width)
{
    struct matrix hessian = new_matrix(ELEMENT_F32, width, hessian_stride(width));
    struct matrix in = new_matrix(ELEMENT_BF16, tokens, width);
    struct matrix wide = new_matrix(ELEMENT_F32, tokens, width);
    struct race race = {.mark = seconds()};
    for (int round = 0; round < ROUNDS; round++) {
        DEVICE_RUN(device, gram, matrix_columns(hessian, 0, width), in);
        lap(&race, &race.ours);
        DEVICE_RUN(device, convert, wide, in, .scale = 1);
        lap(&race, &race.widening);
        cblas_ssyrk(CblasRowMajor, CblasLower, CblasTrans, width, tokens, 1, cpu_pointer(wide.data),
                    width, 1, cpu_pointer(hessian.data), (int)hessian.stride);
        lap(&race, &race.blas);
    }
    report("gram (T, K, K)", tokens, width, width, 1.0 * tokens * width * width, race);
    free_matrices((struct matrix[]){hessian, in, wide}, 3);
}

static void race_attention(int length, int heads, int kv_heads, int size)
{
    enum { TOKENS = 2048 };
    int32_t starts[TOKENS / SAMPLE + 1];
    for (int i = 0; i <= TOKENS / length; i++)
        starts[i] = i * length;
    struct attention_op op = {
        .out = new_matrix(ELEMENT_BF16, TOKENS, heads * size),
        .q = new_matrix(ELEMENT_F32, TOKENS, heads * size),
        .k = new_matrix(ELEMENT_F32, TOKENS, kv_heads * size),
        .v = new_matrix(ELEMENT_F32, TOKENS, kv_heads * size),
        .starts = {(uintptr_t)starts},
        .samples = TOKENS / length,
        .longest = length,
        .heads = heads,
        .kv_heads = kv_heads,
        .scale = 0.125F,
    };
    struct race race = {.mark = seconds()};
    for (int round = 0; round < ROUNDS; round++) {
        device->attention(device, &op);
        lap(&race, &race.ours);
    }
    report("attention (length, heads, d)", length, heads, size,
           2.0 * TOKENS * length * heads * size, race);
    free_matrices((struct matrix[]){op.out, op.q, op.k, op.v}, 4);
}

int main(int count, char **arguments)
{
    threads = count > 1 ? (int)max64(strtol(arguments[1], NULL, 10), 1) : 1;
    openblas_set_num_threads(threads);
    struct quench_error error;
    require(cpu_backend.open(0, threads, &device, &error), &error);
    struct workload workload = {.product_width = MOST_WIDTH,
                                .hessian_width = MOST_WIDTH,
                                .head_size = 128,
                                .value_size = 128};
    int64_t bytes = cpu_backend.workspace_bytes(&workload, threads);
    device->set_workspace(device, new_buffer(bytes), bytes);
    struct device_speed speed = cpu_backend.speed();
    printf("%s, %d threads; %s\nthe plan expects %.1f of a thread's products, %.1f of its solver\n",
           device->name, threads, openblas_get_config(), speed.product_flops / 1e9,
           speed.solver_flops / 1e9);
    printf("%-46s %8s %9s %9s\n", "GFLOP/s", "quench", "OpenBLAS", "widening");
    static const int products[][3] = {{2048, 576, 576},  {2048, 192, 576},   {2048, 1536, 576},
                                      {2048, 576, 1536}, {2048, 1024, 4096}, {64, 1536, 5120},
                                      {3, 1536, 5120}};
    for (int i = 0; i < COUNT_OF(products); i++)
        race_matmul(products[i][0], products[i][1], products[i][2]);
    race_gram(2048, 576);
    race_gram(2048, 1536);
    race_gram(2048, 4096);
    race_gram(256, MOST_WIDTH);
    race_attention(SAMPLE, 9, 3, 64);
    race_attention(2048, 8, 2, 128);
    device->close(device);
    return 0;
}
