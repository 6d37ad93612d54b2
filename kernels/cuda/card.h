/*
 * One open card. All work goes in order on one stream. The first failure is kept for `finish`, and
 * every later call does nothing, so operations need no error paths of their own.
 */
#ifndef QUENCH_KERNELS_CUDA_CARD_H
#define QUENCH_KERNELS_CUDA_CARD_H

#include "kernels/cuda/library.h"
#include "kernels/cuda/workspace.h"

struct slot {
    CUevent arrived; /* on the copy stream: an upload has reached the card's side of the slot */
    CUevent vacated; /* on the work stream: both sides are free. Waiting for it sleeps. */
    void *host;      /* where its bytes are still to go, if it is part of a fetch */
    size_t bytes;
};

struct card {
    struct device device; /* first, so that an operation's device is its card */
    int index;
    char name[160];
    const char *operation; /* the one being queued */
    struct quench_error failure;

    CUdevice handle;
    CUcontext context;
    CUstream stream, copy_stream;
    cublasHandle_t blas;
    cusolverDnHandle_t solver;
    CUevent marks[DEVICE_MARKS]; /* each made at its first use */
    char *image;                 /* of the module, if it came from a file */
    CUmodule module;
    struct {
#define DECLARE_KERNEL(name, type, threads) CUfunction name;
        CUDA_KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL
    } kernels;

    CUdeviceptr library_workspace, slot_memory;
    void *pinned;
    struct slot slots[SLOTS];
    int next_slot;

    struct buffer workspace;
    int64_t workspace_bytes;
};

enum quench_status cuda_count_cards(int *count, struct quench_error *error);
enum quench_status cuda_check_card(int index, struct quench_error *error);
enum quench_status cuda_describe_card(int index, struct card_description *description,
                                      struct quench_error *error);
void cuda_name_card(int index, char uuid[CARD_UUID_BYTES]);
void cuda_let_go(int index);
enum quench_status cuda_open(int index, int threads, struct device **result,
                             struct quench_error *error);

/* Every call from outside starts here: it makes the card's context the thread's. */
struct card *card_enter(struct device *device, const char *operation);

/* For NVIDIA's libraries, never to be read here. */
static inline void *card_pointer(struct buffer buffer)
{
    return (void *)(uintptr_t)buffer.address; /* NOLINT(performance-no-int-to-ptr) */
}

static inline bool card_works(const struct card *card)
{
    return card->failure.status == QUENCH_OK;
}

static inline enum quench_status card_report(const struct card *card, struct quench_error *error)
{
    if (!card_works(card))
        *error = card->failure;
    return card->failure.status;
}

bool card_check_driver(struct card *card, const char *function, CUresult result);
bool card_check_blas(struct card *card, const char *function, cublasStatus_t result);
bool card_check_solver(struct card *card, const char *function, cusolverStatus_t result);

/* Calls one of NVIDIA's functions, unless the card has failed. True if it succeeds. */
#define CALL(card, function, ...)                                                                  \
    (card_works(card)                                                                              \
         ? _Generic(nvidia.function(__VA_ARGS__), CUresult                                         \
                    : card_check_driver, cublasStatus_t                                            \
                    : card_check_blas, cusolverStatus_t                                            \
                    : card_check_solver)(card, #function, nvidia.function(__VA_ARGS__))            \
         : false)

/* An arena over the workspace. Once it is laid out, card_workspace_fits says whether to go on. */
struct arena card_workspace(const struct card *card);
bool card_workspace_fits(struct card *card, const struct arena *arena);

/* ---- Launches ---- */

/* So many warps, or else blocks. Nothing is launched for none. */
struct extent {
    int64_t warps, blocks;
    int depth; /* the grid's second dimension, if not 0 */
};

void card_launch(struct card *card, CUfunction kernel, int threads, struct extent extent,
                 const void *parameter);

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DEFINE_LAUNCH(name, type, threads)                                                         \
    static inline void launch_##name(struct card *card, struct extent extent,                      \
                                     const type *parameter)                                        \
    {                                                                                              \
        card_launch(card, card->kernels.name, threads, extent, parameter);                         \
    }
/* NOLINTEND(bugprone-macro-parentheses) */
CUDA_KERNELS(DEFINE_LAUNCH)
#undef DEFINE_LAUNCH

/* A warp for each `size` columns of each row, as own_piece deals them. */
static inline struct extent by_groups(struct matrix matrix, int64_t size)
{
    return (struct extent){.warps = size > 0 ? matrix.rows * divide_up(matrix.columns, size) : 0};
}

static inline struct extent by_pieces(struct matrix matrix)
{
    return by_groups(matrix, PIECE_COLUMNS);
}

static inline struct extent by_rows(struct matrix matrix)
{
    return (struct extent){.warps = matrix.rows};
}

/* ---- Transfers ---- */

void card_upload(struct card *card, struct buffer to, const void *host, int64_t bytes);
/* `host` is filled by the next card_settle at the latest. */
void card_fetch(struct card *card, void *host, struct buffer from, int64_t bytes);
void card_settle(struct card *card);
/* Both. It waits for the queue. After a failure it gives zeros. */
void card_download(struct card *card, void *host, struct buffer from, int64_t bytes);
void card_clear(struct card *card, struct buffer buffer, int64_t bytes);

/* ---- Operations ---- */

#define DECLARE_OPERATION(name) void cuda_##name(struct card *card, const struct name##_op *op);
CARD_OPERATIONS(DECLARE_OPERATION)
#undef DECLARE_OPERATION

void cuda_factor_batch(struct card *card, const struct factor_op *ops, int count);
void cuda_quantize_batch(struct card *card, const struct quantize_op *ops, int count);

#endif
