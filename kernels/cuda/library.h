/*
 * NVIDIA's libraries, loaded when a card is first asked for. The headers turn some of these names
 * into versioned ones (cuMemAlloc is cuMemAlloc_v2), and those are the symbols looked up.
 */
#ifndef QUENCH_KERNELS_CUDA_LIBRARY_H
#define QUENCH_KERNELS_CUDA_LIBRARY_H

#include <cublas_v2.h>
#include <cuda.h>
#include <cusolverDn.h>

#include "engine/base/error.h"

/* libcuda.so.1 */
#define CUDA_DRIVER_FUNCTIONS(X)                                                                   \
    X(cuInit)                                                                                      \
    X(cuDriverGetVersion)                                                                          \
    X(cuGetErrorString)                                                                            \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetName)                                                                             \
    X(cuDeviceGetUuid_v2)                                                                          \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuDeviceTotalMem)                                                                            \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDevicePrimaryCtxRelease)                                                                   \
    X(cuDeviceCanAccessPeer)                                                                       \
    X(cuCtxEnablePeerAccess)                                                                       \
    X(cuCtxSetCurrent)                                                                             \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleUnload)                                                                              \
    X(cuModuleGetFunction)                                                                         \
    X(cuLaunchKernel)                                                                              \
    X(cuMemGetInfo)                                                                                \
    X(cuMemAlloc)                                                                                  \
    X(cuMemFree)                                                                                   \
    X(cuMemHostAlloc)                                                                              \
    X(cuMemFreeHost)                                                                               \
    X(cuMemcpyHtoDAsync)                                                                           \
    X(cuMemcpyDtoHAsync)                                                                           \
    X(cuMemcpyDtoDAsync)                                                                           \
    X(cuMemcpyPeerAsync)                                                                           \
    X(cuMemsetD8Async)                                                                             \
    X(cuStreamCreate)                                                                              \
    X(cuStreamDestroy)                                                                             \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamWaitEvent)                                                                           \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy)                                                                              \
    X(cuEventElapsedTime)                                                                          \
    X(cuEventRecord)                                                                               \
    X(cuEventSynchronize)

/* libcublas.so.CUBLAS_VER_MAJOR */
#define CUDA_BLAS_FUNCTIONS(X)                                                                     \
    X(cublasGetProperty)                                                                           \
    X(cublasCreate)                                                                                \
    X(cublasDestroy)                                                                               \
    X(cublasSetStream)                                                                             \
    X(cublasSetWorkspace)                                                                          \
    X(cublasSetMathMode)                                                                           \
    X(cublasGemmEx)                                                                                \
    X(cublasGemmStridedBatchedEx)                                                                  \
    X(cublasSsyrk)                                                                                 \
    X(cublasStrmm)                                                                                 \
    X(cublasStrsm)                                                                                 \
    X(cublasStrsmBatched)

/* libcusolver.so.CUSOLVER_VER_MAJOR */
#define CUDA_SOLVER_FUNCTIONS(X)                                                                   \
    X(cusolverDnCreate)                                                                            \
    X(cusolverDnDestroy)                                                                           \
    X(cusolverDnSetStream)                                                                         \
    X(cusolverDnSpotrf_bufferSize)                                                                 \
    X(cusolverDnSpotrf)                                                                            \
    X(cusolverDnSpotrfBatched)

struct nvidia {
#define DECLARE_FUNCTION(name) __typeof__(name) *(name);
    CUDA_DRIVER_FUNCTIONS(DECLARE_FUNCTION)
    CUDA_BLAS_FUNCTIONS(DECLARE_FUNCTION)
    CUDA_SOLVER_FUNCTIONS(DECLARE_FUNCTION)
#undef DECLARE_FUNCTION
};

extern struct nvidia nvidia;

/* Each loads once in a process, from any thread, and gives the same answer ever after. */
enum quench_status nvidia_load_driver(struct quench_error *error);
/* The driver, cuBLAS and cuSOLVER. */
enum quench_status nvidia_load_all(struct quench_error *error);

const char *nvidia_result_text(CUresult result);

#endif
