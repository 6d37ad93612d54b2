/* CUDA cards as a backend: what they cost, which every build knows. */
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/base/string.h"
#include "kernels/cuda/workspace.h"

#ifdef HAVE_CUDA
#include "kernels/cuda/card.h"
#endif

/*
 * Allowances, since they depend on the card and the driver. On the card: the context, the kernels
 * of all libraries as they load, and their own pools. In RAM: the libraries' code and tables.
 */
#define CONTEXT_BYTES (960 * MIB)
#define RESIDENT_BYTES (992 * MIB)

static int64_t overhead_bytes(const struct workload *workload, int threads)
{
    (void)workload, (void)threads;
    return RESIDENT_BYTES + SLOTS * SLOT_BYTES;
}

/* A plan must not need a card. These are nine tenths and a half of NVIDIA's stated peak rates. */
static struct device_speed speed(void)
{
    return (struct device_speed){.product_flops = 1.5e14, .solver_flops = 4e13};
}

/* A library that is there but does not load counts too. Hiding all cards is a choice of the CPU. */
static bool has_driver(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (!visible[0] || visible[0] == '-'))
        return false;
    if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL))
        return true;
    const char *cause = dlerror();
    bool absent = string_starts_with(cause, "libcuda.so.1") && strstr(cause, strerror(ENOENT));
    return !absent || access("/dev/nvidiactl", F_OK) == 0;
}

#define BUT_FOR(name) &~OPERATION_BIT(name)

const struct backend cuda_backend = {
    .name = "cuda",
    .lacks = (OPERATION_BIT(COUNT) - 1) CARD_OPERATIONS(BUT_FOR),
    .card_overhead_bytes = CONTEXT_BYTES + LIBRARY_BYTES + SLOTS * SLOT_BYTES,
    .workspace_bytes = cuda_workspace_bytes,
    .overhead_bytes = overhead_bytes,
    .speed = speed,
    .assumed_card = "GeForce RTX 4090",
    .has_driver = has_driver,
#ifdef HAVE_CUDA
    .count_cards = cuda_count_cards,
    .check_card = cuda_check_card,
    .name_card = cuda_name_card,
    .describe_card = cuda_describe_card,
    .let_go = cuda_let_go,
    .open = cuda_open,
#endif
};
