/* A card as a device: opening it, its memory, and closing it. */
#include "engine/base/file.h"
#include "engine/base/memory.h"
#include "engine/base/system.h"
#include "kernels/cuda/finding.h"

extern const unsigned char cuda_image[];

/* ---- The device's calls ---- */

/* A refusal leaves the card as it was. */
static enum quench_status allocate(struct device *device, int64_t bytes, struct buffer *result,
                                   struct quench_error *error)
{
    struct card *card = card_enter(device, "allocating");
    TRY(card_report(card, error));
    CUdeviceptr address = 0;
    size_t free_bytes = 0, total_bytes;
    CUresult outcome = nvidia.cuMemAlloc(&address, (size_t)max64(bytes, 1));
    if (outcome == CUDA_ERROR_OUT_OF_MEMORY && CALL(card, cuMemGetInfo, &free_bytes, &total_bytes))
        return FAIL(error, QUENCH_STOPPED,
                    "cuda:%d is out of memory, with %lld MiB free where %lld MiB are needed: "
                    "another program may have taken it. Free it, or go on with a smaller "
                    "--max-vram or another --device",
                    card->index, (long long)(free_bytes / MIB), (long long)divide_up(bytes, MIB));
    if (card_check_driver(card, "cuMemAlloc", outcome))
        result->address = address;
    return card_report(card, error);
}

/* Even after a failure, so that what is released is no longer in use. */
static void drain(const struct card *card)
{
    nvidia.cuCtxSetCurrent(card->context);
    if (card->copy_stream)
        nvidia.cuStreamSynchronize(card->copy_stream);
    if (card->stream)
        nvidia.cuStreamSynchronize(card->stream);
}

static void release(struct device *device, struct buffer buffer, int64_t bytes)
{
    (void)bytes;
    drain((struct card *)device);
    if (buffer.address)
        nvidia.cuMemFree(buffer.address);
}

static void set_workspace(struct device *device, struct buffer workspace, int64_t bytes)
{
    struct card *card = (struct card *)device;
    card->workspace = workspace;
    card->workspace_bytes = bytes;
}

static void upload(struct device *device, struct buffer to, const void *host, int64_t bytes)
{
    card_upload(card_enter(device, "uploading"), to, host, bytes);
}

static void download(struct device *device, void *host, struct buffer from, int64_t bytes)
{
    card_download(card_enter(device, "waiting for results"), host, from, bytes);
}

static void clear(struct device *device, struct buffer buffer, int64_t bytes)
{
    card_clear(card_enter(device, "clearing memory"), buffer, bytes);
}

static enum quench_status finish(struct device *device, struct quench_error *error)
{
    struct card *card = card_enter(device, "waiting for results");
    if (!CALL(card, cuStreamSynchronize, card->stream))
        drain(card); /* a peer's memory may be in use too */
    card_settle(card);
    return card_report(card, error);
}

static void mark(struct device *device, int number)
{
    struct card *card = card_enter(device, "timing");
    if (!card->marks[number])
        CALL(card, cuEventCreate, &card->marks[number], CU_EVENT_DEFAULT);
    CALL(card, cuEventRecord, card->marks[number], card->stream);
}

static double seconds_between(struct device *device, int first, int second)
{
    struct card *card = card_enter(device, "waiting for results");
    float milliseconds = 0;
    CALL(card, cuEventSynchronize, card->marks[second]);
    CALL(card, cuEventElapsedTime, &milliseconds, card->marks[first], card->marks[second]);
    return 1e-3 * milliseconds;
}

static void fetch(struct device *device, void *host, struct buffer from, int64_t bytes)
{
    card_fetch(card_enter(device, "waiting for results"), host, from, bytes);
}

/* A kernel's failure comes to light in some later call. */
static enum quench_status poll(struct device *device, struct quench_error *error)
{
    return card_report((struct card *)device, error);
}

/*
 * Without access, the driver takes a copy through pinned buffers of its own. So a refusal is no
 * failure: there may be too many peers, or an earlier job may have asked already.
 */
static void meet_peer(struct device *device, const struct device *peer)
{
    struct card *card = card_enter(device, "meeting another card");
    const struct card *other = (const struct card *)peer;
    int reaches = 0;
    if (other->context != card->context &&
        CALL(card, cuDeviceCanAccessPeer, &reaches, card->handle, other->handle) && reaches)
        nvidia.cuCtxEnablePeerAccess(other->context, 0);
}

static void copy_from_peer(struct device *device, struct buffer to, const struct device *peer,
                           struct buffer from, int64_t bytes)
{
    struct card *card = card_enter(device, "copying from another card");
    if (bytes > 0)
        CALL(card, cuMemcpyPeerAsync, to.address, card->context, from.address,
             ((const struct card *)peer)->context, (size_t)bytes, card->stream);
}

#define DEFINE_OPERATION(name)                                                                     \
    static void run_##name(struct device *device, const struct name##_op *op)                      \
    {                                                                                              \
        cuda_##name(card_enter(device, "running '" #name "'"), op);                                \
    }
CARD_OPERATIONS(DEFINE_OPERATION)

static void factor_batch(struct device *device, const struct factor_op *ops, int count)
{
    cuda_factor_batch(card_enter(device, "running 'factor'"), ops, count);
}

static void quantize_batch(struct device *device, const struct quantize_op *ops, int count)
{
    cuda_quantize_batch(card_enter(device, "running 'quantize'"), ops, count);
}

/* ---- Opening and closing ---- */

static void release_parts(struct card *card)
{
    drain(card);
    for (int i = 0; i < DEVICE_MARKS; i++)
        if (card->marks[i])
            nvidia.cuEventDestroy(card->marks[i]);
    if (card->solver)
        nvidia.cusolverDnDestroy(card->solver);
    if (card->blas)
        nvidia.cublasDestroy(card->blas);
    for (struct slot *slot = card->slots; slot < card->slots + SLOTS; slot++) {
        if (slot->arrived)
            nvidia.cuEventDestroy(slot->arrived);
        if (slot->vacated)
            nvidia.cuEventDestroy(slot->vacated);
    }
    if (card->pinned)
        nvidia.cuMemFreeHost(card->pinned);
    if (card->slot_memory)
        nvidia.cuMemFree(card->slot_memory);
    if (card->library_workspace)
        nvidia.cuMemFree(card->library_workspace);
    if (card->module)
        nvidia.cuModuleUnload(card->module);
    if (card->copy_stream)
        nvidia.cuStreamDestroy(card->copy_stream);
    if (card->stream)
        nvidia.cuStreamDestroy(card->stream);
}

static void close_device(struct device *device)
{
    struct card *card = (struct card *)device;
    if (card->context)
        release_parts(card);
    card_drop_context(card);
    free(card->image);
    free(card);
}

static void open_streams(struct card *card)
{
    CALL(card, cuStreamCreate, &card->stream, CU_STREAM_NON_BLOCKING);
    CALL(card, cuStreamCreate, &card->copy_stream, CU_STREAM_NON_BLOCKING);
    for (struct slot *slot = card->slots; slot < card->slots + SLOTS; slot++) {
        CALL(card, cuEventCreate, &slot->arrived, CU_EVENT_DISABLE_TIMING);
        CALL(card, cuEventCreate, &slot->vacated, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
    }
    if (CALL(card, cuMemAlloc, &card->slot_memory, (size_t)SLOTS * SLOT_BYTES) &&
        !CALL(card, cuMemHostAlloc, &card->pinned, (size_t)SLOTS * SLOT_BYTES, 0) &&
        card->failure.status == QUENCH_STOPPED)
        error_set(&card->failure, QUENCH_STOPPED,
                  "cannot pin %d MiB of RAM for cuda:%d: free some, or go on with --device cpu",
                  SLOTS * SLOT_BYTES >> 20, card->index);
}

/* Setting cuBLAS's stream resets its workspace, so the stream comes first. */
static void open_libraries(struct card *card)
{
    CALL(card, cuMemAlloc, &card->library_workspace, LIBRARY_BYTES);
    if (!CALL(card, cublasCreate, &card->blas))
        card->blas = NULL;
    CALL(card, cublasSetStream, card->blas, card->stream);
    CALL(card, cublasSetWorkspace, card->blas,
         card_pointer((struct buffer){card->library_workspace}), LIBRARY_BYTES);
    /* The default mode uses no TF32. The flag keeps partial sums in f32 when a result is bf16. */
    CALL(card, cublasSetMathMode, card->blas,
         CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    if (!CALL(card, cusolverDnCreate, &card->solver))
        card->solver = NULL;
    CALL(card, cusolverDnSetStream, card->solver, card->stream);
}

/* The driver compiles the PTX for a card newer than the build knows, if it is itself new enough. */
static void load_kernels(struct card *card, const struct card_description *description)
{
    const char *path = system_variable(KERNELS_VARIABLE);
    char *image = NULL;
    if (path && card_works(card))
        card->failure.status = file_load(path, GIB, &image, &(int64_t){0}, &card->failure);
    if (!card_works(card))
        return;
    card->image = image;
    CUresult result = nvidia.cuModuleLoadData(&card->module, image ? (void *)image : cuda_image);
    int target = 10 * description->major + description->minor;
    if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION || result == CUDA_ERROR_NO_BINARY_FOR_GPU ||
        result == CUDA_ERROR_JIT_COMPILER_NOT_FOUND)
        error_set(&card->failure, QUENCH_BAD_INPUT,
                  "the driver cannot compile this build's kernels for %s (%s): install one for "
                  "CUDA %d.%d or later, or build with NVCCFLAGS='-gencode "
                  "arch=compute_%d,code=sm_%d'",
                  card->name, nvidia_result_text(result), CUDA_VERSION / 1000,
                  CUDA_VERSION % 1000 / 10, target, target);
    else
        card_check_driver(card, "cuModuleLoadData", result);
#define FIND_KERNEL(name, type, threads)                                                           \
    CALL(card, cuModuleGetFunction, &card->kernels.name, card->module, #name "_kernel");
    CUDA_KERNELS(FIND_KERNEL)
}

static void open_card(struct card *card)
{
    struct card_description description;
    card_identify(card, &description);
    card_take_context(card);
    load_kernels(card, &description);
    open_streams(card);
    open_libraries(card);
}

enum quench_status cuda_open(int index, int threads, struct device **result,
                             struct quench_error *error)
{
    (void)threads;
    TRY(cuda_check_card(index, error));
    struct card *card = NEW(struct card, 1);
    if (!card)
        return FAIL_MEMORY(error);
#define LIST_OPERATION(name) .name = run_##name,
    card->device = (struct device){.name = card->name,
                                   .close = close_device,
                                   .allocate = allocate,
                                   .release = release,
                                   .set_workspace = set_workspace,
                                   .upload = upload,
                                   .download = download,
                                   .clear = clear,
                                   .finish = finish,
                                   .mark = mark,
                                   .seconds_between = seconds_between,
                                   .fetch = fetch,
                                   .poll = poll,
                                   .meet_peer = meet_peer,
                                   .copy_from_peer = copy_from_peer,
                                   .factor_batch = factor_batch,
                                   .quantize_batch = quantize_batch,
                                   CARD_OPERATIONS(LIST_OPERATION)};
    card->index = index;
    card->operation = "opening";
    open_card(card);
    enum quench_status status = card_report(card, error);
    if (status == QUENCH_OK)
        *result = &card->device;
    else
        close_device(&card->device);
    return status;
}
