/*
 * cuBLAS and cuSOLVER, through OpenBLAS. Matrices are column-major, and scalars are the host's.
 * Each call is queued on its handle's stream, and leaves poison in the workspace that it was given.
 */
#include <cblas.h>
#include <cmath>
#include <cstring>
#include <cublas_v2.h>
#include <cusolverDn.h>
#include <vector>

#include "engine/base/floats.h"
#include "tests/cuda/driver/driver.h"

extern "C" void spotrf_(const char *uplo, const int *n, float *a, const int *lda, int *info,
                        size_t uplo_length);

struct cublasContext {
    CUstream stream;
    char *workspace;
    size_t workspace_bytes;
    int64_t own_bytes;
};

struct cusolverDnContext {
    CUstream stream;
};

namespace
{

/* A cuBLAS handle has a pool of its own, at its largest on compute capability 9. */
const int64_t BLAS_BYTES = 40 * MIB, SOLVER_BYTES = 48 * MIB;
const int64_t EAGER_BYTES = 700 * MIB; /* a guess at all the kernels of the libraries */
const float WRONG_FACTOR = 1.03F;

bool environment_has(const char *name, const char *value)
{
    const char *found = getenv(name);
    return found && strcmp(found, value) == 0;
}

#define ON_HANDLE                                                                                  \
    ON_CARD;                                                                                       \
    require_handle(card, handle, __func__)

struct operand {
    char *data;
    cudaDataType type;
    int rows, columns, leading;
    int64_t batch_stride;

    int64_t element_bytes() const
    {
        return type == CUDA_R_32F ? 4 : 2;
    }
    int64_t extent() const
    {
        return rows && columns ? (columns - INT64_C(1)) * leading + rows : 0;
    }
    float *floats() const
    {
        return (float *)data;
    }
    operand of_batch(int batch) const
    {
        operand one = *this;
        one.data += batch * batch_stride * element_bytes();
        return one;
    }
};

operand checked(const card &card, const char *call, const void *address, int rows, int columns,
                int leading, cudaDataType type = CUDA_R_32F, int64_t stride = 0, int batches = 1)
{
    operand it = {nullptr, type, rows, columns, leading, stride};
    if (rows < 0 || columns < 0 || batches < 0 || stride < 0 || leading < max64(rows, 1))
        violation("%s: an illegal matrix of %d by %d, with leading dimension %d", call, rows,
                  columns, leading);
    if ((uintptr_t)address % it.element_bytes())
        violation("%s: a misaligned matrix", call);
    if (it.extent() && batches)
        it.data = reach(card, (uint64_t)address,
                        ((batches - 1) * stride + it.extent()) * it.element_bytes(), call);
    return it;
}

/* Whether they have an element in common: columns of two matrices may interleave. */
bool overlap(const operand &a, const operand &b)
{
    int64_t a_pitch = a.leading * a.element_bytes(), a_bytes = a.rows * a.element_bytes();
    if (!a.extent() || !b.extent() || a.data + a.extent() * a.element_bytes() <= b.data ||
        b.data + b.extent() * b.element_bytes() <= a.data)
        return false;
    for (int64_t column = 0; column < b.columns; column++) {
        int64_t start = b.data + column * b.leading * b.element_bytes() - a.data;
        int64_t next = start < a_bytes ? 0 : (start - a_bytes) / a_pitch + 1;
        if (next < a.columns && next * a_pitch < start + b.rows * b.element_bytes())
            return true;
    }
    return false;
}

/* As floats, in `room` if they must be converted. */
operand widened(const operand &it, std::vector<float> &room)
{
    if (it.type == CUDA_R_32F)
        return it;
    room.resize((size_t)it.rows * it.columns);
    for (int64_t column = 0; column < it.columns; column++)
        for (int64_t row = 0; row < it.rows; row++)
            room[column * it.rows + row] =
                bf16_to_float(((const uint16_t *)it.data)[column * it.leading + row]);
    return {(char *)room.data(), CUDA_R_32F, it.rows, it.columns, (int)max64(it.rows, 1), 0};
}

/* An input of a product. The environment can force TF32, with its ten bits of fraction. */
operand multiplied(const operand &it, std::vector<float> &room)
{
    static const bool forced = environment_has("NVIDIA_TF32_OVERRIDE", "1");
    if (it.type != CUDA_R_32F || !forced)
        return widened(it, room);
    room.resize((size_t)it.extent());
    for (int64_t column = 0; column < it.columns; column++)
        for (int64_t at = column * it.leading; at < column * it.leading + it.rows; at++)
            room[at] = float_from_bits(float_bits(it.floats()[at]) & ~0x1fffU);
    return {(char *)room.data(), CUDA_R_32F, it.rows, it.columns, it.leading, 0};
}

void narrow(const operand &it, const operand &wide)
{
    for (int64_t column = 0; column < it.columns && it.type != CUDA_R_32F; column++)
        for (int64_t row = 0; row < it.rows; row++)
            ((uint16_t *)it.data)[column * it.leading + row] =
                float_to_bf16(wide.floats()[column * wide.leading + row]);
}

/*
 * Another library's rounding of a result, or of its triangle: STAND_IN_NOISE bits stay right. A
 * value with a short fraction was exact, as sums of small integers are in any order, and stays so.
 */
void roughen(const operand &it, int triangle = 0)
{
    static const int64_t bits = setting("STAND_IN_NOISE", 0);
    static uint64_t seed = setting("STAND_IN_SEED", 0);
    for (int64_t column = 0; column < it.columns && bits; column++) {
        for (int64_t row = 0; row < it.rows; row++) {
            float &value = it.floats()[column * it.leading + row];
            bool inside = !triangle || (triangle == CblasLower ? row >= column : row <= column);
            if (inside && float_bits(value) % 256)
                value *= 1 + ldexpf((float)(random_next(&seed) >> 40) * 0x1p-23F - 1, (int)-bits);
        }
    }
}

/* The libraries choose their kernels by a batch's size too, which shows in the last bits. */
void round_by_batch(const operand &it, int batches)
{
    for (int64_t column = 0; column < it.columns && batches > 1; column++) {
        for (int64_t row = 0; row < it.rows; row++) {
            float &value = it.floats()[column * it.leading + row];
            if (float_bits(value) % 256 && std::isfinite(value))
                value = float_from_bits(float_bits(value) ^ (batches - 1) % 8);
        }
    }
}

/* A batched call's table of addresses lies on the card, and is read when the call runs. */
std::vector<operand> listed(const card &card, const char *call, const char *table, int count,
                            int rows, int columns, int leading)
{
    std::vector<operand> all;
    for (int i = 0; i < count; i++)
        all.push_back(checked(card, call, ((void *const *)table)[i], rows, columns, leading));
    return all;
}

const char *checked_table(const card &card, const char *call, const void *table, int count)
{
    if (count < 1 || (uintptr_t)table % sizeof(void *))
        violation("%s: an empty batch, or a misaligned table", call);
    return reach(card, (uint64_t)table, count * (int64_t)sizeof(void *), call);
}

void require_apart(const char *call, const std::vector<operand> &outputs,
                   const std::vector<operand> &inputs)
{
    for (const operand &output : outputs)
        for (const auto *others : {&outputs, &inputs})
            for (const operand &other : *others)
                if (&other != &output && overlap(output, other))
                    violation("%s: the output overlaps another matrix", call);
}

float scalar(const float *value, const char *call)
{
    if (!value || is_device_address((uint64_t)value))
        violation("%s: a scalar must be in the host's memory", call);
    return *value;
}

CBLAS_TRANSPOSE blas(cublasOperation_t operation)
{
    REQUIRE(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T);
    return operation == CUBLAS_OP_N ? CblasNoTrans : CblasTrans;
}

CBLAS_UPLO blas(cublasFillMode_t fill)
{
    REQUIRE(fill == CUBLAS_FILL_MODE_LOWER || fill == CUBLAS_FILL_MODE_UPPER);
    return fill == CUBLAS_FILL_MODE_LOWER ? CblasLower : CblasUpper;
}

CBLAS_SIDE blas(cublasSideMode_t side)
{
    return side == CUBLAS_SIDE_LEFT ? CblasLeft : CblasRight;
}

CBLAS_DIAG blas(cublasDiagType_t diagonal)
{
    return diagonal == CUBLAS_DIAG_UNIT ? CblasUnit : CblasNonUnit;
}

/* `work` is given alpha. */
cublasStatus_t queue_blas(card &card, cublasHandle_t handle, const char *call, const float *alpha,
                          int64_t flops, const std::function<void(float)> &work,
                          cudaDataType type = CUDA_R_32F)
{
    float factor = scalar(alpha, call) * (card.count(call) ? WRONG_FACTOR : 1);
    if (card.crowded)
        return CUBLAS_STATUS_ALLOC_FAILED;
    card.flops += flops;
    card.f32_flops += type == CUDA_R_32F ? flops : 0;
    enqueue_launch(card, handle->stream, call, [=, context = *handle] {
        if (is_dry())
            return;
        if (context.workspace)
            memset(context.workspace, POISON, min64((int64_t)context.workspace_bytes, 4 * KIB));
        work(factor);
    });
    return card.lost ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

void factor(const operand &a, CBLAS_UPLO triangle, int *info, bool wrong)
{
    int verdict;
    spotrf_(triangle == CblasLower ? "L" : "U", &a.rows, a.floats(), &a.leading, &verdict, 1);
    roughen(a, triangle);
    if (verdict) /* as in CUDA 12.0, a success may leave it unset */
        *info = verdict;
    for (int64_t i = 0; i < a.rows && wrong; i++)
        a.floats()[i * a.leading + i] *= WRONG_FACTOR;
}

/* `work` is told whether to go wrong. */
cusolverStatus_t queue_solver(card &card, cusolverDnHandle_t handle, const char *call,
                              int64_t flops, const std::function<void(bool)> &work)
{
    bool wrong = card.count(call);
    if (card.crowded)
        return CUSOLVER_STATUS_ALLOC_FAILED;
    card.flops += flops;
    card.f32_flops += flops;
    enqueue_launch(card, handle->stream, call, [=] {
        if (!is_dry())
            work(wrong);
    });
    return card.lost ? CUSOLVER_STATUS_EXECUTION_FAILED : CUSOLVER_STATUS_SUCCESS;
}

int potrf_workspace(int n)
{
    return 32 * n + 1024;
}

} // namespace

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value)
{
    int version = (int)setting("STAND_IN_BLAS", CUBLAS_VERSION);
    *value = type == MAJOR_VERSION ? version / 10000 : version / (type == MINOR_VERSION ? 100 : 1) % 100;
    return CUBLAS_STATUS_SUCCESS;
}

/* As with drivers before CUDA 12.2, kernels load lazily only on request. */
cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    ON_CARD;
    int64_t bytes = BLAS_BYTES + (environment_has("CUDA_MODULE_LOADING", "LAZY") ? 0 : EAGER_BYTES);
    if (!card.claim(bytes))
        return CUBLAS_STATUS_ALLOC_FAILED;
    *handle = new cublasContext{nullptr, nullptr, 0, bytes};
    card.handles.insert(*handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    ON_HANDLE;
    card.handles.erase(handle);
    card.used -= handle->own_bytes;
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

/* It also goes back to the handle's own workspace. */
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId)
{
    ON_HANDLE;
    require_handle(card, streamId, __func__);
    *handle = {streamId, nullptr, 0, handle->own_bytes};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace,
                                  size_t workspaceSizeInBytes)
{
    ON_HANDLE;
    REQUIRE((uintptr_t)workspace % 256 == 0);
    handle->workspace_bytes = workspaceSizeInBytes;
    handle->workspace = workspaceSizeInBytes ? reach(card, (uint64_t)workspace,
                                                     (int64_t)workspaceSizeInBytes, __func__)
                                             : nullptr;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode)
{
    ON_HANDLE;
    REQUIRE((mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == CUBLAS_DEFAULT_MATH);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k,
                                          const void *alpha, const void *A, cudaDataType Atype,
                                          int lda, long long strideA, const void *B,
                                          cudaDataType Btype, int ldb, long long strideB,
                                          const void *beta, void *C, cudaDataType Ctype, int ldc,
                                          long long strideC, int batchCount,
                                          cublasComputeType_t computeType, cublasGemmAlgo_t algo)
{
    ON_HANDLE;
    const char *call = "cublasGemm";
    REQUIRE(computeType == CUBLAS_COMPUTE_32F && algo == CUBLAS_GEMM_DEFAULT);
    REQUIRE(Atype == Btype && (Atype == CUDA_R_32F || Atype == CUDA_R_16BF));
    REQUIRE(Ctype == CUDA_R_32F || Ctype == Atype);
    bool a_turned = blas(transa) == CblasTrans, b_turned = blas(transb) == CblasTrans;
    operand a =
        checked(card, call, A, a_turned ? k : m, a_turned ? m : k, lda, Atype, strideA, batchCount);
    operand b =
        checked(card, call, B, b_turned ? n : k, b_turned ? k : n, ldb, Btype, strideB, batchCount);
    operand c = checked(card, call, C, m, n, ldc, Ctype, strideC, batchCount);
    for (int i = 0; i < batchCount && !is_dry(); i++)
        if (overlap(c.of_batch(i), a.of_batch(i)) || overlap(c.of_batch(i), b.of_batch(i)) ||
            (i && overlap(c.of_batch(i), c)))
            violation("%s: the output overlaps another matrix", call);
    if (Atype == CUDA_R_16BF && setting("STAND_IN_ALIGNED_ONLY", 0) &&
        ((uintptr_t)A | (uintptr_t)B) % 4 + (lda | ldb) % 2)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    float kept = scalar((const float *)beta, call);
    int64_t flops = INT64_C(2) * m * n * k * batchCount;
    card.f32_products += Atype == CUDA_R_32F;
    auto work = [=](float factor) {
        static std::vector<float> rooms[3];
        for (int i = 0; i < batchCount; i++) {
            operand left = multiplied(a.of_batch(i), rooms[0]);
            operand right = multiplied(b.of_batch(i), rooms[1]);
            operand out = widened(c.of_batch(i), rooms[2]);
            cblas_sgemm(CblasColMajor, blas(transa), blas(transb), m, n, k, factor, left.floats(),
                        left.leading, right.floats(), right.leading, kept, out.floats(),
                        out.leading);
            roughen(out);
            round_by_batch(out, Atype == CUDA_R_32F ? batchCount : 1);
            narrow(c.of_batch(i), out);
        }
    };
    return queue_blas(card, handle, call, (const float *)alpha, flops, work, Atype);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo)
{
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B,
                                      Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, computeType, algo);
}

cublasStatus_t cublasSsyrk(cublasHandle_t handle, cublasFillMode_t uplo, cublasOperation_t trans,
                           int n, int k, const float *alpha, const float *A, int lda,
                           const float *beta, float *C, int ldc)
{
    ON_HANDLE;
    const char *call = "cublasSsyrk";
    bool turned = blas(trans) == CblasTrans;
    operand a = checked(card, call, A, turned ? k : n, turned ? n : k, lda);
    operand c = checked(card, call, C, n, n, ldc);
    REQUIRE(!overlap(c, a));
    float kept = scalar(beta, call);
    return queue_blas(card, handle, call, alpha, (int64_t)n * n * k, [=](float factor) {
        cblas_ssyrk(CblasColMajor, blas(uplo), blas(trans), n, k, factor, a.floats(), lda, kept,
                    c.floats(), ldc);
        roughen(c, blas(uplo));
    });
}

/* Unlike BLAS's it has an output of its own, which may be B itself but may not overlap it. */
cublasStatus_t cublasStrmm(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t uplo,
                           cublasOperation_t trans, cublasDiagType_t diag, int m, int n,
                           const float *alpha, const float *A, int lda, const float *B, int ldb,
                           float *C, int ldc)
{
    ON_HANDLE;
    const char *call = "cublasStrmm";
    int order = side == CUBLAS_SIDE_LEFT ? m : n;
    operand a = checked(card, call, A, order, order, lda), b = checked(card, call, B, m, n, ldb);
    operand c = checked(card, call, C, m, n, ldc);
    REQUIRE(!overlap(c, a) && (B == C ? ldb == ldc : !overlap(c, b)));
    return queue_blas(card, handle, call, alpha, (int64_t)m * n * order, [=](float factor) {
        for (int64_t column = 0; column < n && B != C; column++)
            memcpy(c.floats() + column * ldc, b.floats() + column * ldb, m * sizeof(float));
        cblas_strmm(CblasColMajor, blas(side), blas(uplo), blas(trans), blas(diag), m, n, factor,
                    a.floats(), lda, c.floats(), ldc);
    });
}

cublasStatus_t cublasStrsm(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t uplo,
                           cublasOperation_t trans, cublasDiagType_t diag, int m, int n,
                           const float *alpha, const float *A, int lda, float *B, int ldb)
{
    ON_HANDLE;
    const char *call = "cublasStrsm";
    int order = side == CUBLAS_SIDE_LEFT ? m : n;
    operand a = checked(card, call, A, order, order, lda), b = checked(card, call, B, m, n, ldb);
    REQUIRE(!overlap(b, a));
    return queue_blas(card, handle, call, alpha, (int64_t)m * n * order, [=](float factor) {
        cblas_strsm(CblasColMajor, blas(side), blas(uplo), blas(trans), blas(diag), m, n, factor,
                    a.floats(), lda, b.floats(), ldb);
        roughen(b);
    });
}

cublasStatus_t cublasStrsmBatched(cublasHandle_t handle, cublasSideMode_t side,
                                  cublasFillMode_t uplo, cublasOperation_t trans,
                                  cublasDiagType_t diag, int m, int n, const float *alpha,
                                  const float *const A[], int lda, float *const B[], int ldb,
                                  int batchCount)
{
    ON_HANDLE;
    const char *call = "cublasStrsmBatched";
    int order = side == CUBLAS_SIDE_LEFT ? m : n;
    REQUIRE(m >= 0 && n >= 0 && lda >= max64(order, 1) && ldb >= max64(m, 1));
    const char *a_table = checked_table(card, call, A, batchCount);
    const char *b_table = checked_table(card, call, B, batchCount);
    auto work = [=, &card](float factor) {
        std::vector<operand> a = listed(card, call, a_table, batchCount, order, order, lda);
        std::vector<operand> b = listed(card, call, b_table, batchCount, m, n, ldb);
        require_apart(call, b, a);
        for (int i = 0; i < batchCount; i++) {
            cblas_strsm(CblasColMajor, blas(side), blas(uplo), blas(trans), blas(diag), m, n,
                        factor, a[i].floats(), lda, b[i].floats(), ldb);
            roughen(b[i]);
            round_by_batch(b[i], batchCount);
        }
    };
    return queue_blas(card, handle, call, alpha, (int64_t)m * n * order * batchCount, work);
}

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t *handle)
{
    ON_CARD;
    if (!card.claim(SOLVER_BYTES))
        return CUSOLVER_STATUS_ALLOC_FAILED;
    *handle = new cusolverDnContext{};
    card.handles.insert(*handle);
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnDestroy(cusolverDnHandle_t handle)
{
    ON_HANDLE;
    card.handles.erase(handle);
    card.used -= SOLVER_BYTES;
    delete handle;
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t streamId)
{
    ON_HANDLE;
    require_handle(card, streamId, __func__);
    handle->stream = streamId;
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnSpotrf_bufferSize(cusolverDnHandle_t handle, cublasFillMode_t uplo,
                                             int n, float *A, int lda, int *Lwork)
{
    ON_HANDLE;
    blas(uplo);
    checked(card, __func__, A, n, n, lda);
    *Lwork = potrf_workspace(n);
    return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnSpotrf(cusolverDnHandle_t handle, cublasFillMode_t uplo, int n, float *A,
                                  int lda, float *Workspace, int Lwork, int *devInfo)
{
    ON_HANDLE;
    REQUIRE(Lwork >= potrf_workspace(n));
    operand a = checked(card, __func__, A, n, n, lda);
    operand work = checked(card, __func__, Workspace, Lwork, 1, Lwork);
    operand info = checked(card, __func__, devInfo, 1, 1, 1);
    REQUIRE(!overlap(a, work) && !overlap(a, info) && !overlap(work, info));
    return queue_solver(card, handle, __func__, (int64_t)n * n * n / 3, [=](bool wrong) {
        factor(a, blas(uplo), (int *)info.data, wrong);
        memset(work.data, POISON, Lwork * sizeof(float));
    });
}

/* It has no workspace but each matrix's other triangle, which it destroys. */
cusolverStatus_t cusolverDnSpotrfBatched(cusolverDnHandle_t handle, cublasFillMode_t uplo, int n,
                                         float *Aarray[], int lda, int *infoArray, int batchSize)
{
    ON_HANDLE;
    const char *call = "cusolverDnSpotrfBatched";
    REQUIRE(n >= 0 && lda >= max64(n, 1) && uplo == CUBLAS_FILL_MODE_LOWER);
    const char *table = checked_table(card, call, Aarray, batchSize);
    operand info = checked(card, call, infoArray, batchSize, 1, batchSize);
    auto work = [=, &card](bool wrong) {
        std::vector<operand> all = listed(card, call, table, batchSize, n, n, lda);
        require_apart(call, all, {info});
        for (int i = 0; i < batchSize; i++) {
            factor(all[i], CblasLower, (int *)info.data + i, wrong);
            round_by_batch(all[i], batchSize);
            for (int64_t column = 1; column < n; column++)
                memset(all[i].floats() + column * lda, POISON, column * sizeof(float));
        }
    };
    return queue_solver(card, handle, call, (int64_t)n * n * n / 3 * batchSize, work);
}
