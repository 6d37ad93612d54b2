/* The CPU as a device: its threads and its memory. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "kernels/cpu/variant.h"

/* Large transfers are shared among the threads in pieces of one huge page. */
enum { PIECE_BYTES = 2 << 20 };

struct transfer {
    char *to;
    const char *from; /* NULL for zeros */
    int64_t bytes;
};

static void transfer_piece(void *context, int64_t piece, int thread)
{
    (void)thread;
    const struct transfer *transfer = context;
    int64_t start = piece * PIECE_BYTES;
    size_t bytes = (size_t)min64(PIECE_BYTES, transfer->bytes - start);
    if (transfer->from)
        memcpy(transfer->to + start, transfer->from + start, bytes);
    else
        memset(transfer->to + start, 0, bytes);
}

static void run_transfer(struct device *device, pool_task *task, struct transfer transfer)
{
    pool_run(((struct cpu *)device)->pool, divide_up(transfer.bytes, PIECE_BYTES), task, &transfer);
}

static void upload(struct device *device, struct buffer to, const void *host, int64_t bytes)
{
    run_transfer(device, transfer_piece, (struct transfer){cpu_pointer(to), host, bytes});
}

static void download(struct device *device, void *host, struct buffer from, int64_t bytes)
{
    run_transfer(device, transfer_piece, (struct transfer){host, cpu_pointer(from), bytes});
}

static void clear(struct device *device, struct buffer buffer, int64_t bytes)
{
    run_transfer(device, transfer_piece, (struct transfer){cpu_pointer(buffer), NULL, bytes});
}

static void touch_piece(void *context, int64_t piece, int thread)
{
    (void)thread;
    const struct transfer *transfer = context;
    int64_t end = min64((piece + 1) * PIECE_BYTES, transfer->bytes);
    for (int64_t at = piece * PIECE_BYTES; at < end; at += 4 * KIB)
        ((volatile char *)transfer->to)[at] = 0;
}

static int64_t mapped_bytes(int64_t bytes)
{
    return round_up(max64(bytes, 1), sysconf(_SC_PAGESIZE));
}

/*
 * The mapping starts on a huge page and ends where the request does. The kernel uses a huge page
 * only where a whole one fits, so no more becomes resident than was asked for.
 */
static enum quench_status allocate(struct device *device, int64_t bytes, struct buffer *result,
                                   struct quench_error *error)
{
    if (bytes < 0 || bytes > INT64_MAX / 2)
        return FAIL_MEMORY(error);
    int64_t size = mapped_bytes(bytes);
    char *mapping = mmap(NULL, (size_t)(size + PIECE_BYTES), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return FAIL(error, QUENCH_FAILED,
                    "cannot allocate %lld MiB of RAM (%s): free some, or lower --max-ram",
                    (long long)divide_up(bytes, MIB), strerror(errno));
    size_t before = -(uintptr_t)mapping % PIECE_BYTES;
    char *start = mapping + before;
    if (before)
        munmap(mapping, before);
    munmap(start + size, PIECE_BYTES - before);
    madvise(start, (size_t)size, MADV_HUGEPAGE);
    run_transfer(device, touch_piece, (struct transfer){start, NULL, size});
    result->address = (uintptr_t)start;
    return QUENCH_OK;
}

static void release(struct device *device, struct buffer buffer, int64_t bytes)
{
    (void)device;
    if (buffer.address)
        munmap(cpu_pointer(buffer), (size_t)mapped_bytes(bytes));
}

static void set_workspace(struct device *device, struct buffer workspace, int64_t bytes)
{
    struct cpu *cpu = (struct cpu *)device;
    cpu->workspace = cpu_pointer(workspace);
    cpu->workspace_bytes = bytes;
}

static enum quench_status finish(struct device *device, struct quench_error *error)
{
    struct cpu *cpu = (struct cpu *)device;
    const char *failed = cpu->failed;
    cpu->failed = NULL;
    if (failed)
        return FAIL(error, QUENCH_FAILED,
                    "the operation '%s' needs more than the %lld bytes of workspace that were "
                    "planned: this is a bug in quench",
                    failed, (long long)cpu->workspace_bytes);
    return QUENCH_OK;
}

static void close_device(struct device *device)
{
    struct cpu *cpu = (struct cpu *)device;
    pool_close(cpu->pool);
    free(cpu);
}

enum quench_status cpu_open_variant(const struct cpu_variant *variant, int threads,
                                    struct device **result, struct quench_error *error)
{
    struct cpu *cpu = NEW(struct cpu, 1);
    if (!cpu)
        return FAIL_MEMORY(error);
    enum quench_status status = pool_open(threads, &cpu->pool, error);
    if (status != QUENCH_OK) {
        free(cpu);
        return status;
    }
    struct device *device = &cpu->device;
    *device = variant->operations;
    device->close = close_device;
    device->allocate = allocate;
    device->release = release;
    device->set_workspace = set_workspace;
    device->upload = upload;
    device->download = download;
    device->clear = clear;
    device->finish = finish;
    *result = device;
    return QUENCH_OK;
}
