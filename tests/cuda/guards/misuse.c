/*
 * misuse SCENARIO [KERNEL BLOCKS THREADS OFFSET]
 * Uses the stand-in on two cards, mostly wrongly, and prints the first numbers that come back.
 */
#include <cublas_v2.h>
#include <cuda.h>
#include <cusolverDn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "tests/cuda/guards/kernels.h"

enum { COUNT = 500, BYTES = 4 * COUNT };

static struct {
    CUcontext context;
    CUstream stream, copies;
    CUevent event;
    CUmodule module;
    CUdeviceptr in, out;
    cublasHandle_t blas;
} card, other;
static int *pinned;
static char **words;
static const float one = 1, zero = 0;

#define FLOATS(address) ((float *)(address)) // NOLINT(performance-no-int-to-ptr)

static void open_card(int number)
{
    static const uint64_t image = 0xba55ed50;
    other = card;
    cuDevicePrimaryCtxRetain(&card.context, number);
    cuCtxSetCurrent(card.context);
    cuStreamCreate(&card.stream, CU_STREAM_NON_BLOCKING);
    cuStreamCreate(&card.copies, CU_STREAM_NON_BLOCKING);
    cuEventCreate(&card.event, CU_EVENT_DISABLE_TIMING);
    cuModuleLoadData(&card.module, &image);
    cuMemAlloc(&card.in, BYTES);
    cuMemAlloc(&card.out, BYTES);
    cublasCreate(&card.blas);
    cublasSetStream(card.blas, card.stream);
}

static void launch(const char *name, int blocks, int threads, struct probe probe)
{
    CUfunction function;
    cuModuleGetFunction(&function, card.module, name);
    cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, card.stream, (void *[]){&probe}, NULL);
}

static void copy(CUdeviceptr to, CUdeviceptr from)
{
    launch("copy_kernel", 1, 128, (struct probe){to, from, 0});
}

static void upload(CUstream stream)
{
    cuMemcpyHtoDAsync(card.in, pinned, BYTES, stream);
}

static int number(int index)
{
    return (int)strtol(words[index], NULL, 10);
}

static void product(CUdeviceptr out, CUdeviceptr in, int size, int leading)
{
    cublasGemmEx(card.blas, CUBLAS_OP_N, CUBLAS_OP_T, size, size, size, &one, FLOATS(in),
                 CUDA_R_32F, leading, FLOATS(in), CUDA_R_32F, leading, &zero, FLOATS(out),
                 CUDA_R_32F, size, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

/* Two solves of 2 by 2, whose second has its right side at `second`. */
static void solve_batch(CUdeviceptr table, CUdeviceptr second)
{
    CUdeviceptr addresses[] = {card.in + 64, card.in + 64, card.out, second};
    cuMemcpyHtoDAsync(card.in, addresses, sizeof addresses, card.stream);
    cublasStrsmBatched(card.blas, CUBLAS_SIDE_LEFT, CUBLAS_FILL_MODE_LOWER, CUBLAS_OP_N,
                       CUBLAS_DIAG_NON_UNIT, 2, 2, &one, (void *)FLOATS(table), 2,
                       (void *)FLOATS(table + 16), 2, 2);
}

static bool is(const char *scenario)
{
    return strcmp(words[1], scenario) == 0;
}

static void misuse_memory(void)
{
    CUdeviceptr large;
    if (is("host-read"))
        printf("%g\n", *FLOATS(card.in));
    if (is("host-memcpy"))
        memcpy(FLOATS(card.in), pinned, (size_t)pinned[COUNT - 1]);
    if (is("copy-to-other-card"))
        cuMemcpyHtoDAsync(other.in, pinned, BYTES, card.stream);
    if (is("peer-copy-reversed"))
        cuMemcpyPeerAsync(card.in, other.context, other.in, card.context, BYTES, card.stream);
    if (is("copy-past-end"))
        cuMemcpyHtoDAsync(card.in + 1, pinned, BYTES, card.stream);
    if (is("kernel-on-other-card"))
        copy(card.out, other.in);
    if (is("kernel-on-host-memory"))
        copy(card.out, (uintptr_t)pinned);
    if (is("kernel-after-free")) {
        copy(card.out, card.in);
        cuMemFree(card.in);
    }
    if (is("copy-after-free")) {
        upload(card.stream);
        cuMemFree(card.in);
    }
    if (is("too-much")) {
        printf("%d ", cuMemAlloc(&large, 700 * MIB));
        printf("%d ", cuMemAlloc(&large, 4 * MIB));
    }
}

static void misuse_streams(void)
{
    if (is("stream-of-other-card"))
        upload(other.stream);
    if (is("no-context"))
        cuCtxSetCurrent(NULL);
    if (is("waited")) {
        upload(card.copies);
        cuEventRecord(card.event, card.copies);
        cuStreamWaitEvent(card.stream, card.event, 0);
        copy(card.out, card.in);
    }
    if (is("no-wait")) {
        upload(card.copies);
        copy(card.out, card.in);
    }
    if (is("pinned-reused")) {
        upload(card.stream);
        pinned[0] = 99;
        copy(card.out, card.in);
    }
    if (is("overwritten-in-use")) {
        cuMemsetD8Async(card.in, 0, BYTES, card.stream);
        cuStreamSynchronize(card.stream);
        copy(card.out, card.in);
        upload(card.copies);
        cuEventRecord(card.event, card.copies);
        cuStreamWaitEvent(card.stream, card.event, 0);
    }
}

static void misuse_libraries(void)
{
    if (is("product")) {
        cuMemcpyHtoDAsync(card.in, (float[]){1, 2, 0, 3, 4}, 20, card.stream);
        product(card.out, card.in, 2, 3);
    }
    if (is("fine-product")) {
        cuMemcpyHtoDAsync(card.in, (float[]){2049}, 4, card.stream);
        product(card.out, card.in, 1, 1);
    }
    if (is("short-leading-dimension"))
        product(card.out, card.in, 4, 3);
    if (is("product-past-end"))
        product(card.out, card.in, 20, 26);
    if (is("product-in-place"))
        product(card.in + 8, card.in, 4, 4);
    if (is("product-on-other-card"))
        product(card.out, other.in, 4, 4);
    if (is("table-on-host"))
        solve_batch((CUdeviceptr)pinned, 0);
    if (is("batch-in-place"))
        solve_batch(card.in, card.out + 4);
    if (is("batch-on-other-card"))
        solve_batch(card.in, other.out);
    if (is("small-solver-workspace")) {
        cusolverDnHandle_t solver;
        cusolverDnCreate(&solver);
        cusolverDnSpotrf(solver, CUBLAS_FILL_MODE_LOWER, 4, FLOATS(card.in), 4, FLOATS(card.out), 4,
                         (int *)FLOATS(card.out + 64));
    }
}

int main(int count, char **arguments)
{
    words = arguments;
    if (count < 2 || cuInit(0) != CUDA_SUCCESS)
        return 2;
    open_card(1);
    open_card(0);
    cuMemHostAlloc((void **)&pinned, BYTES, 0);
    for (int i = 0; i < COUNT; i++)
        pinned[i] = i + 1;

    if (is("kernel")) {
        upload(card.stream);
        launch(words[2], number(3), number(4), (struct probe){card.out, card.in, number(5)});
    }
    misuse_memory();
    misuse_streams();
    misuse_libraries();

    int back[COUNT];
    cuMemcpyDtoHAsync(back, card.out, BYTES, card.stream);
    if (cuStreamSynchronize(card.stream) != CUDA_SUCCESS)
        return 1;
    for (int i = 0; i < 256; i++)
        printf("%d ", back[i]);
    return 0;
}
