#include "kernels/cpu/variant.h"

#include "engine/base/numbers.h"
#include "kernels/cpu/forward.h"
#include "kernels/cpu/solver.h"
#include "kernels/cpu/vector.h"

#define QUOTE(word) #word
#define NAME_OF(variant) QUOTE(variant)
#define OPERATION(name) .name = VARIANT(cpu_##name),

static int64_t workspace_bytes(const struct workload *workload, int threads)
{
    const int64_t needs[] = {
        VARIANT(cpu_solver_workspace)(workload, threads),
        VARIANT(products_workspace)(workload, threads),
        workload->head_size
            ? VARIANT(attention_workspace)(workload->head_size, workload->value_size, threads)
            : 0,
        VARIANT(scan_workspace)(workload->key_size, workload->state_width, threads),
        workload->index_size
            ? VARIANT(select_workspace)(workload->index_size, workload->longest_sample, threads)
            : 0,
        workload->key_size
            ? VARIANT(delta_rule_workspace)(workload->key_size, workload->state_width, threads)
            : 0,
    };
    int64_t most = 0;
    for (int i = 0; i < COUNT_OF(needs); i++)
        most = max64(most, needs[i]);
    return most;
}

const struct cpu_variant VARIANT(cpu_variant) = {
    .name = NAME_OF(CPU_VARIANT),
    .operations = {.name = "cpu (" NAME_OF(CPU_VARIANT) ")", DEVICE_OPERATIONS(OPERATION)},
    .workspace_bytes = workspace_bytes,
    .carries_in_bf16 = HAS_PAIRS,
};
