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

/* Each token gets a run of experts that starts anywhere. */
void route_evenly(const route_op &op)
{
    static std::minstd_rand random;
    auto *choice = (expert_choice *)op.choices.address;
    for (int64_t token = 0; token < op.logits.rows; token++)
        for (int i = 0, first = (int)(random() % op.routing.expert_count);
             i < op.routing.active_count; i++)
            *choice++ = {(first + i) % op.routing.expert_count, 1};
    fill_with_ones(op.shared_gates, op.logits.rows);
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
    } else if (name == "column_squares_kernel") {
        const auto *op = (const column_squares_op *)launch.parameters;
        fill_with_ones(op->out, op->in.columns);
    } else if (name == "route_kernel") {
        route_evenly(*(const route_op *)launch.parameters);
    }
}
