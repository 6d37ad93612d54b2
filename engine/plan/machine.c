#include <stdio.h>

#include "engine/base/system.h"
#include "kernels/selftest/selftest.h"

enum quench_status quench_machine_describe(struct quench_machine *machine,
                                           struct quench_error *error)
{
    struct cpu_description cpu;
    TRY(cpu_describe(&cpu, error));
    struct device_speed speed = cpu_backend.speed();
    *machine = (struct quench_machine){
        .version = PACKAGE_VERSION,
        .kernels = cpu.variant,
        .supported = cpu.supported,
        .kernels_problem = cpu.problem,
        .blas = cpu.blas,
        .cores = system_cores(),
        .available_bytes = system_available_bytes(),
        .product_flops = speed.product_flops,
        .solver_flops = speed.solver_flops,
    };
    return QUENCH_OK;
}

enum quench_status quench_card_count(int *count, struct quench_error *error)
{
    *count = 0;
    const struct backend *backend = backend_find(cuda_backend.name);
    if (!backend->count_cards)
        return FAIL_INPUT(error, "this build has no CUDA backend: install CUDA Toolkit 12 or later "
                                 "and build --with-cuda, or use --device cpu");
    return backend->count_cards(count, error);
}

enum quench_status quench_card_examine(int number, bool thorough, struct quench_card *card,
                                       struct quench_error *error)
{
    struct card_description found;
    *card = (struct quench_card){0};
    TRY(quench_card_count(&(int){0}, error));
    TRY(cuda_backend.describe_card(number, &found, error));
    snprintf(card->name, sizeof card->name, "%s", found.name);
    snprintf(card->capability, sizeof card->capability, "%d.%d", found.major, found.minor);
    card->free_bytes = found.free_bytes;
    card->total_bytes = found.total_bytes;
    snprintf(card->warning, sizeof card->warning, "%s", found.warning);
    enum quench_status status = selftest_repeat(
        &cuda_backend, number, thorough ? SELFTEST_THOROUGH : SELFTEST_WHOLE, card, error);
    cuda_backend.let_go(number);
    return status;
}

enum quench_status quench_benchmark(int card, struct quench_speed timings[QUENCH_SPEED_COUNT],
                                    struct quench_error *error)
{
    if (card < 0)
        return selftest_benchmark(&cpu_backend, 0, system_cores(), timings, error);
    TRY(quench_card_count(&(int){0}, error));
    return selftest_benchmark(&cuda_backend, card, 1, timings, error);
}
