/* Calls on an open card, and what becomes of those that fail. */
#include "kernels/cuda/card.h"

#include <limits.h>
#include <stdio.h>

/* With less free than this, a library's failure is put down to memory, whatever it reports. */
#define SCARCE_BYTES (128 * MIB)

static bool fail(struct card *card, const char *function, const char *cause, bool short_of_memory)
{
    if (short_of_memory)
        error_set(&card->failure, QUENCH_STOPPED,
                  "cuda:%d ran out of memory while %s (%s: %s): another program may have taken it. "
                  "Free it, or go on with a smaller --max-vram or another --device",
                  card->index, card->operation, function, cause);
    else
        error_set(&card->failure, QUENCH_FAILED,
                  "cuda:%d failed while %s (%s: %s): check the card with nvidia-smi, or go on "
                  "with another --device",
                  card->index, card->operation, function, cause);
    return false;
}

bool card_check_driver(struct card *card, const char *function, CUresult result)
{
    return result == CUDA_SUCCESS ||
           fail(card, function, nvidia_result_text(result), result == CUDA_ERROR_OUT_OF_MEMORY);
}

/* What cuBLAS's and cuSOLVER's statuses have in common. */
enum library_status {
    NOT_INITIALIZED,
    EXECUTION_FAILED,
    INTERNAL_ERROR,
    ALLOC_FAILED,
    INVALID_VALUE,
    ARCH_MISMATCH,
    NOT_SUPPORTED,
    OTHER_STATUS
};

#define STATUS_OF(prefix, result)                                                                  \
    ((result) == prefix##NOT_INITIALIZED    ? NOT_INITIALIZED                                      \
     : (result) == prefix##EXECUTION_FAILED ? EXECUTION_FAILED                                     \
     : (result) == prefix##INTERNAL_ERROR   ? INTERNAL_ERROR                                       \
     : (result) == prefix##ALLOC_FAILED     ? ALLOC_FAILED                                         \
     : (result) == prefix##INVALID_VALUE    ? INVALID_VALUE                                        \
     : (result) == prefix##ARCH_MISMATCH    ? ARCH_MISMATCH                                        \
     : (result) == prefix##NOT_SUPPORTED    ? NOT_SUPPORTED                                        \
                                            : OTHER_STATUS)

static bool fail_in_library(struct card *card, const char *function, int status,
                            enum library_status library_status)
{
    static const char *const words[] = {
        [NOT_INITIALIZED] = "the library could not start",
        [EXECUTION_FAILED] = "its kernel could not run",
        [INTERNAL_ERROR] = "an internal error",
        [ALLOC_FAILED] = "it could not allocate",
        [INVALID_VALUE] = "an invalid argument",
        [ARCH_MISMATCH] = "this version does not support the card",
        [NOT_SUPPORTED] = "this version does not support the call",
        [OTHER_STATUS] = "an error",
    };
    size_t free_bytes, total_bytes;
    char cause[80];
    snprintf(cause, sizeof cause, "%s, status %d", words[library_status], status);
    /*
     * The libraries load kernels as they go, and have three more names for running out of memory.
     */
    bool short_of_memory = library_status == ALLOC_FAILED;
    if (library_status < ALLOC_FAILED &&
        nvidia.cuMemGetInfo(&free_bytes, &total_bytes) == CUDA_SUCCESS)
        short_of_memory = free_bytes < SCARCE_BYTES;
    return fail(card, function, cause, short_of_memory);
}

bool card_check_blas(struct card *card, const char *function, cublasStatus_t result)
{
    return result == CUBLAS_STATUS_SUCCESS ||
           fail_in_library(card, function, (int)result, STATUS_OF(CUBLAS_STATUS_, result));
}

bool card_check_solver(struct card *card, const char *function, cusolverStatus_t result)
{
    return result == CUSOLVER_STATUS_SUCCESS ||
           fail_in_library(card, function, (int)result, STATUS_OF(CUSOLVER_STATUS_, result));
}

struct card *card_enter(struct device *device, const char *operation)
{
    struct card *card = (struct card *)device;
    card->operation = operation;
    CALL(card, cuCtxSetCurrent, card->context);
    return card;
}

struct arena card_workspace(const struct card *card)
{
    return (struct arena){.start = card->workspace.address};
}

bool card_workspace_fits(struct card *card, const struct arena *arena)
{
    if (card_works(card) && arena->used > card->workspace_bytes)
        error_set(&card->failure, QUENCH_FAILED,
                  "cuda:%d needs more than the %lld bytes of workspace that were planned while %s: "
                  "this is a bug in quench",
                  card->index, (long long)card->workspace_bytes, card->operation);
    return card_works(card);
}

void card_launch(struct card *card, CUfunction kernel, int threads, struct extent extent,
                 const void *parameter)
{
    int64_t blocks = extent.blocks + divide_up(extent.warps, threads / WARP);
    void *parameters[] = {(void *)parameter};
    /* The driver refuses more than INT_MAX. */
    if (blocks > 0)
        CALL(card, cuLaunchKernel, kernel, (unsigned)min64(blocks, UINT_MAX),
             (unsigned)max64(extent.depth, 1), 1, (unsigned)threads, 1, 1, 0, card->stream,
             parameters, NULL);
}
