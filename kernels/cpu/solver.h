/* The solver's operations in one CPU variant. See kernels.h for what each does. */
#ifndef QUENCH_KERNELS_CPU_SOLVER_H
#define QUENCH_KERNELS_CPU_SOLVER_H

#include "kernels/cpu/cpu.h"

void VARIANT(cpu_diagonal)(struct device *device, const struct diagonal_op *op);
void VARIANT(cpu_factor)(struct device *device, const struct factor_op *op);
void VARIANT(cpu_quantize)(struct device *device, const struct quantize_op *op);
void VARIANT(cpu_half_quadratic)(struct device *device, const struct half_quadratic_op *op);
void VARIANT(cpu_apply_factor)(struct device *device, const struct apply_factor_op *op);

/* Enough workspace for any one of them. */
int64_t VARIANT(cpu_solver_workspace)(const struct workload *workload, int threads);

#endif
