#include "kernels/cpu/strip.h"

void VARIANT(cpu_diagonal)(struct device *device, const struct diagonal_op *op)
{
    (void)device;
    float *out = cpu_pointer(op->out);
    for (int64_t i = 0; i < op->hessian.columns; i++)
        out[i] = matrix_floats(op->hessian, i)[i];
}

int64_t VARIANT(cpu_solver_workspace)(const struct workload *workload, int threads)
{
    int64_t rows = workload->quantized_rows, width = workload->hessian_width;
    int64_t most = VARIANT(search_workspace)(rows, workload->longest_group, threads);
    if (width == 0)
        return most;
    most = max64(most, VARIANT(apply_factor_workspace)(rows, width, threads));
    most = max64(most, VARIANT(factor_workspace)(width));
    return max64(most, VARIANT(sweep_workspace)(rows, width, threads));
}
