/* What all kernels share: reading matrices, dealing work to warps, and summing across lanes. */
#ifndef QUENCH_KERNELS_CUDA_WARPS_CUH
#define QUENCH_KERNELS_CUDA_WARPS_CUH

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "engine/base/error.h"

#define DEVICE static __device__ __forceinline__

/* The functions of these C headers become the card's. */
#ifdef __CUDACC__
#define inline __device__ inline
#endif
#include "kernels/codebook.h"
#include "kernels/cuda/launches.h"
#include "kernels/routing.h"
#include "kernels/row_gain.h"
#include "kernels/stream_weights.h"
#undef inline

/* A parameter that is read where it lies: else taking its address copies it for every thread. */
#ifdef __CUDACC__
#define IN_PLACE const __grid_constant__
#else
#define IN_PLACE const
#endif

#define DECLARE_KERNEL(name, type, threads)                                                        \
    using name##_parameter = type;                                                                 \
    constexpr int name##_threads = (threads);
CUDA_KERNELS(DECLARE_KERNEL)

#define KERNEL(name, parameter)                                                                    \
    extern "C" __global__ void __launch_bounds__(name##_threads)                                   \
        name##_kernel(IN_PLACE name##_parameter parameter)

/* ---- Memory ---- */

template <class T> DEVICE T *pointer(buffer from)
{
    return reinterpret_cast<T *>(from.address);
}

DEVICE float *floats(const matrix &from, int64_t row)
{
    return pointer<float>(from.data) + row * from.stride;
}

DEVICE uint16_t *halves(const matrix &from, int64_t row)
{
    return pointer<uint16_t>(from.data) + row * from.stride;
}

/* ---- Warps ---- */

constexpr unsigned ALL_LANES = 0xffffffffU;

DEVICE int lane_index()
{
    return (int)(threadIdx.x % WARP);
}

/* Among all of the launch's. */
DEVICE int64_t warp_index()
{
    return (int64_t)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
}

/* Over each run of LANES lanes, all of which get the same bits. */
template <int LANES = WARP, class T> DEVICE T lanes_sum(T value)
{
    for (int gap = LANES / 2; gap > 0; gap /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, gap);
    return value;
}

/* No value may be NaN. */
template <int LANES = WARP, class T> DEVICE T lanes_max(T value)
{
    for (int gap = LANES / 2; gap > 0; gap /= 2) {
        T other = __shfl_xor_sync(ALL_LANES, value, gap);
        value = other > value ? other : value;
    }
    return value;
}

template <int LANES = WARP> DEVICE grid_range lanes_range(grid_range range)
{
    return {lanes_max<LANES>(range.below), lanes_max<LANES>(range.above)};
}

/* The columns of one row that fall to a warp. */
struct row_piece {
    int64_t row, first, end;
};

/* Rows are cut into pieces of `size`. The warps past the last piece get an empty one of row 0. */
DEVICE row_piece own_piece(const matrix &shape, int64_t size = PIECE_COLUMNS)
{
    int64_t count = divide_up(shape.columns, size), row = warp_index() / count;
    int64_t first = (warp_index() - row * count) * size;
    if (row >= shape.rows)
        return {0, 0, 0};
    return {row, first, min64(first + size, shape.columns)};
}

#define FOR_COLUMNS(column, own)                                                                   \
    for (int64_t column = (own).first + lane_index(); column < (own).end; column += WARP)

/* ---- Quads: a lane's four elements, WARP apart, whose loads are in flight together ---- */

constexpr int QUAD = 4;

struct quad {
    float at[QUAD];
};

#define FOR_QUADS(column, own)                                                                     \
    for (int64_t column = (own).first + lane_index(); column < (own).end; column += QUAD * WARP)
#define FOR_QUAD(i) for (int i = 0; i < QUAD; i++)

/* Elements from `end` on read as 0. */
DEVICE quad load_quad(const matrix &from, int64_t row, int64_t column, int64_t end)
{
    quad values;
    if (from.type == ELEMENT_F32) {
        FOR_QUAD (i)
            values.at[i] = column + i * WARP < end ? floats(from, row)[column + i * WARP] : 0;
        return values;
    }
    uint16_t bits[QUAD];
    FOR_QUAD (i)
        bits[i] = column + i * WARP < end ? halves(from, row)[column + i * WARP] : 0;
    FOR_QUAD (i)
        values.at[i] = from.type == ELEMENT_BF16 ? bf16_to_float(bits[i]) : f16_to_float(bits[i]);
    return values;
}

DEVICE void store_quad(const matrix &to, int64_t row, int64_t column, int64_t end, quad values)
{
    FOR_QUAD (i) {
        int64_t at = column + i * WARP;
        if (at >= end)
            break;
        if (to.type == ELEMENT_F32)
            floats(to, row)[at] = values.at[i];
        else if (to.type == ELEMENT_BF16)
            halves(to, row)[at] = float_to_bf16(values.at[i]);
        else
            halves(to, row)[at] = float_to_f16(values.at[i]);
    }
}

/* What a warp's piece spans. */
DEVICE grid_range piece_range(const matrix &from, row_piece own)
{
    grid_range range = {0, 0};
    FOR_QUADS (column, own) {
        quad values = load_quad(from, own.row, column, own.end);
        FOR_QUAD (i)
            range = grid_range_include(range, values.at[i]);
    }
    return lanes_range(range);
}

#endif
