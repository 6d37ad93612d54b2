/* CUDA cards as a backend: what they cost, which every build knows. */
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

/* Assumed, for a 24 GB card: a plan must not need one. */
static struct device_speed speed(void)
{
    return (struct device_speed){.product_flops = 6e13, .solver_flops = 1e13};
}

#define BUT_FOR(name) &~OPERATION_BIT(name)

const struct backend cuda_backend = {
    .name = "cuda",
    .lacks = (OPERATION_BIT(COUNT) - 1) CARD_OPERATIONS(BUT_FOR),
    .card_overhead_bytes = CONTEXT_BYTES + LIBRARY_BYTES + SLOTS * SLOT_BYTES,
    .workspace_bytes = cuda_workspace_bytes,
    .overhead_bytes = overhead_bytes,
    .speed = speed,
#ifdef HAVE_CUDA
    .count_cards = cuda_count_cards,
    .check_card = cuda_check_card,
    .describe_card = cuda_describe_card,
    .open = cuda_open,
#endif
};
