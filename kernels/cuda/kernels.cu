/*
 * All kernels, as one module. They use no float atomics, and every sum has a fixed order. The build
 * forbids contraction, so fused operations are asked for by name.
 */
#include "kernels/cuda/warps.cuh"

#include "kernels/cuda/elementwise.cu"
#include "kernels/cuda/reductions.cu"

#include "kernels/cuda/attention.cu"
#include "kernels/cuda/factor.cu"
#include "kernels/cuda/half_quadratic.cu"
#include "kernels/cuda/round.cu"
#include "kernels/cuda/row_gain.cu"

#include "kernels/cuda/indexer.cu"
#include "kernels/cuda/scan.cu"
#include "kernels/cuda/streams.cu"

#include "kernels/cuda/fit.cu"
#include "kernels/cuda/polish.cu"
#include "kernels/cuda/sweep.cu"

#include "kernels/cuda/codebook.cu"
