/*
 * The dry mode, which counts at real shapes in little time and memory. No kernel or product runs,
 * and only small data reaches a card. The few results that steer the host are made up here.
 */
#include <algorithm>
#include <cstring>
#include <random>

#include "kernels/kernels.h"
#include "tests/cuda/driver/driver.h"

namespace
{

const int64_t LARGEST_KEPT = 256 * KIB;

void fill_with_ones(buffer out, int64_t count)
{
    std::fill_n((float *)out.address, count, 1.0F);
}

} // namespace

bool is_dry()
{
    static const bool dry = setting("STAND_IN_DRY", 0);
    return dry;
}

bool reaches_card(size_t bytes)
{
    return !is_dry() || (int64_t)bytes <= LARGEST_KEPT;
}

void make_up_results(const launch &launch)
{
    std::string name = launch.kernel->name;
    if (name == "diagonal_kernel") {
        const auto *op = (const diagonal_op *)launch.parameters;
        fill_with_ones(op->out, op->hessian.columns);
    } else if (name == "row_dot_kernel") {
        const auto *op = (const row_dot_op *)launch.parameters;
        fill_with_ones(op->out, op->a.rows);
    }
}
