#include "engine/quant/subspace.h"

#include <lapacke.h>
#include <math.h>
#include <string.h>

enum {
    LEAST_SPARE = 16,
    WORK_PER_DIRECTION = 64,
    LAPACK_BYTES = 1 << 20, /* its code and its own buffers */
};

/* A direction with less of the basis than this is lost in the rounding of f32 products. */
static const double LEAST_SHARE = 1e-5;

struct subspace subspace_open(struct arenas *arenas, int64_t rank, int64_t rows, int64_t columns)
{
    int64_t count = rank + max64(LEAST_SPARE, rank / 2),
            longer = max64(max64(rows, columns), count);
    struct subspace subspace = {.worker = arenas->worker};
    subspace.probes = arenas_matrix(arenas, QUENCH_USE_WORKSPACE, ELEMENT_F32, count, columns);
    subspace.left = arenas_matrix(arenas, QUENCH_USE_WORKSPACE, ELEMENT_F32, count, rows);
    subspace.right = arenas_matrix(arenas, QUENCH_USE_WORKSPACE, ELEMENT_F32, count, columns);
    subspace.small = arenas_matrix(arenas, QUENCH_USE_WORKSPACE, ELEMENT_F32, count, count);
    subspace.unrotated = ARENAS_HOST(arenas, float, count *longer);
    subspace.rotated = ARENAS_HOST(arenas, float, count *longer);
    subspace.basis = ARENAS_HOST(arenas, double, count *count);
    subspace.projected = ARENAS_HOST(arenas, double, count *count);
    subspace.rotation = ARENAS_HOST(arenas, double, count *count);
    subspace.values = ARENAS_HOST(arenas, double, count);
    subspace.work = ARENAS_HOST(arenas, double, count *WORK_PER_DIRECTION);
    arenas_host(arenas, LAPACK_BYTES);
    raise_to(&arenas->worker->workload.product_width, longer);
    raise_to(&arenas->worker->workload.quantized_rows, count);
    return subspace;
}

static int64_t bytes_of(struct matrix matrix)
{
    return matrix.rows * matrix.columns * (int64_t)sizeof(float);
}

/* The probes are the rows of `rotated` at unit length, and random ones in place of zeros. */
static void begin_round(struct subspace *subspace)
{
    struct device *device = subspace->worker->device;
    int64_t columns = subspace->probes.columns;
    for (int64_t row = 0; row < subspace->probes.rows; row++) {
        float *probe = subspace->rotated + row * columns;
        double square = 0;
        for (int64_t i = 0; i < columns; i++)
            square += (double)probe[i] * probe[i];
        double inverse = square > 0 ? 1 / sqrt(square) : 0;
        for (int64_t i = 0; i < columns; i++)
            probe[i] = square > 0 ? (float)(probe[i] * inverse)
                                  : (float)(random_next(&subspace->random) >> 40) * 0x1p-23F - 1;
    }
    device->upload(device, subspace->probes.data, subspace->rotated, bytes_of(subspace->probes));
    device->clear(device, subspace->right.data, bytes_of(subspace->right));
}

void subspace_start(struct subspace *subspace, const struct factoring *factoring)
{
    subspace->factoring = factoring;
    memset(subspace->rotated, 0, (size_t)bytes_of(subspace->probes));
    begin_round(subspace);
}

void subspace_add(const struct subspace *subspace, struct matrix tile, struct matrix transposed,
                  int64_t first_row)
{
    struct device *device = subspace->worker->device;
    struct matrix left = matrix_columns(subspace->left, first_row, tile.rows);
    DEVICE_RUN(device, matmul, .out = left, .in = subspace->probes, .weights = tile, .scale = 1);
    DEVICE_RUN(device, matmul, .out = subspace->right, .in = left, .weights = transposed,
               .scale = 1, .accumulate = true);
}

/* out = a b', on the host */
static void inner_products(const struct subspace *subspace, struct matrix a, struct matrix b,
                           double *out)
{
    struct device *device = subspace->worker->device;
    DEVICE_RUN(device, matmul, .out = subspace->small, .in = a, .weights = b, .scale = 1);
    device->download(device, subspace->unrotated, subspace->small.data, bytes_of(subspace->small));
    for (int64_t i = 0; i < a.rows * b.rows; i++)
        out[i] = subspace->unrotated[i];
}

/* Leaves the eigenvectors as the rows of `matrix`, by rising value. */
static void diagonalise(const struct subspace *subspace, double *matrix)
{
    int count = (int)subspace->small.rows;
    if (LAPACKE_dsyev_work(LAPACK_COL_MAJOR, 'V', 'L', count, matrix, count, subspace->values,
                           subspace->work, count * WORK_PER_DIRECTION) != 0 ||
        !isfinite(subspace->values[count - 1]))
        WORKER_FAIL(subspace->worker, QUENCH_BAD_INPUT,
                    "a rounding error is too large to factor: leave out --emit-adapter, or "
                    "--ignore the damaged module");
}

/* Turns `basis` from Y Y' into the W for which the rows of W Y are orthonormal, or zero. */
static void whiten(const struct subspace *subspace)
{
    int64_t count = subspace->small.rows;
    double *basis = subspace->basis, *scales = subspace->rotation;
    for (int64_t i = 0; i < count; i++)
        scales[i] = basis[i * count + i] > 0 ? 1 / sqrt(basis[i * count + i]) : 0;
    for (int64_t i = 0; i < count * count; i++)
        basis[i] *= scales[i / count] * scales[i % count];
    diagonalise(subspace, basis);
    for (int64_t i = 0; i < count * count; i++) {
        double value = subspace->values[i / count];
        basis[i] *= value > LEAST_SHARE ? scales[i % count] / sqrt(value) : 0;
    }
}

/* out = a b', all [count, count] */
static void multiply_small(double *out, const double *a, const double *b, int64_t count)
{
    for (int64_t i = 0; i < count * count; i++) {
        double sum = 0;
        for (int64_t k = 0; k < count; k++)
            sum += a[i / count * count + k] * b[i % count * count + k];
        out[i] = sum;
    }
}

/* Leaves Z A in the probes. */
void subspace_end_round(struct subspace *subspace)
{
    struct device *device = subspace->worker->device;
    const struct factoring *factoring = subspace->factoring;
    int64_t count = subspace->small.rows;
    if (factoring)
        DEVICE_RUN(device, apply_factor, .out = subspace->probes, .in = subspace->right,
                   .factored = factoring->stats.hessian->sums, .order = factoring->order);
    else
        DEVICE_RUN(device, convert, .out = subspace->probes, .in = subspace->right, .scale = 1);
    inner_products(subspace, subspace->left, subspace->left, subspace->basis);
    inner_products(subspace, subspace->probes, subspace->right, subspace->projected);
    whiten(subspace);
    multiply_small(subspace->rotation, subspace->basis, subspace->projected, count);
    multiply_small(subspace->projected, subspace->rotation, subspace->basis, count);
    diagonalise(subspace, subspace->projected);
    memset(subspace->rotation, 0, (size_t)(count * count) * sizeof *subspace->rotation);
    for (int64_t row = 0; row < count; row++)
        for (int64_t k = 0; k < count; k++)
            for (int64_t i = 0; i < count; i++)
                subspace->rotation[row * count + i] +=
                    subspace->projected[(count - 1 - row) * count + k] *
                    subspace->basis[k * count + i];
}

float *subspace_rotate(const struct subspace *subspace, struct matrix factor)
{
    struct device *device = subspace->worker->device;
    device->download(device, subspace->unrotated, factor.data, bytes_of(factor));
    memset(subspace->rotated, 0, (size_t)bytes_of(factor));
    for (int64_t at = 0; at < factor.rows * factor.rows; at++) {
        float *restrict out = subspace->rotated + at / factor.rows * factor.columns;
        const float *restrict in = subspace->unrotated + at % factor.rows * factor.columns;
        float share = (float)subspace->rotation[at];
        for (int64_t i = 0; i < factor.columns; i++)
            out[i] += share * in[i];
    }
    return subspace->rotated;
}

void subspace_next_round(struct subspace *subspace)
{
    subspace_rotate(subspace, subspace->probes);
    begin_round(subspace);
}
