/*
 * quench with one more device, "sealed": the CPU, but its memory can be touched only while one of
 * its own calls runs. An engine that read a buffer itself would crash here, as it would on a card.
 * The first $SEALED_FAILED_FACTORS factorisations are reported as failed. With $SEALED_LACKS, it
 * has no norm, RoPE or attention. A second device, "apart", is the CPU planned for as a card is.
 * It takes the place of a card that is there, such as the stand-in's; $SEALED_CARDS makes up two.
 */
#include <stdlib.h>
#include <sys/mman.h>

#include "engine/worker/arenas.h"
#include "kernels/cpu/cpu.h"
#include "src/cli.h"

/* A run opens one device at a time, and allocates once. */
static struct device plain;
static struct buffer memory;
static int64_t memory_bytes;

static void protect(int access)
{
    if (memory.address && mprotect(cpu_pointer(memory), (size_t)memory_bytes, access) != 0)
        abort();
}

#define UNSEALED(call) (protect(PROT_READ | PROT_WRITE), (call), protect(PROT_NONE))

static enum quench_status allocate(struct device *device, int64_t bytes, struct buffer *result,
                                   struct quench_error *error)
{
    if (memory.address)
        abort();
    TRY(plain.allocate(device, bytes, result, error));
    memory = *result;
    memory_bytes = bytes;
    protect(PROT_NONE);
    return QUENCH_OK;
}

static void release(struct device *device, struct buffer buffer, int64_t bytes)
{
    memory = (struct buffer){0};
    plain.release(device, buffer, bytes);
}

/* A transfer has one end on the device and the other off it. */
static void check_ends(struct buffer buffer, const void *host, int64_t bytes)
{
    if (buffer.address - memory.address > (uint64_t)(memory_bytes - bytes) ||
        (uintptr_t)host - memory.address < (uint64_t)memory_bytes)
        abort();
}

static void upload(struct device *device, struct buffer to, const void *host, int64_t bytes)
{
    check_ends(to, host, bytes);
    UNSEALED(plain.upload(device, to, host, bytes));
}

static void download(struct device *device, void *host, struct buffer from, int64_t bytes)
{
    check_ends(from, host, bytes);
    UNSEALED(plain.download(device, host, from, bytes));
}

static void clear(struct device *device, struct buffer buffer, int64_t bytes)
{
    check_ends(buffer, NULL, bytes);
    UNSEALED(plain.clear(device, buffer, bytes));
}

#define DEFINE_OPERATION(name)                                                                     \
    static void sealed_##name(struct device *device, const struct name##_op *op)                   \
    {                                                                                              \
        UNSEALED(plain.name(device, op));                                                          \
    }
DEVICE_OPERATIONS(DEFINE_OPERATION)

/* No input makes a damped factorisation fail in every kernel variant, so the verdict is forged. */
static void failing_factor(struct device *device, const struct factor_op *op)
{
    static long calls;
    const char *failures = getenv("SEALED_FAILED_FACTORS");
    const int32_t failed = 1;
    sealed_factor(device, op);
    if (failures && calls++ < strtol(failures, NULL, 10))
        upload(device, op->failed, &failed, sizeof failed);
}

static enum quench_status open_sealed(int card, int threads, struct device **result,
                                      struct quench_error *error)
{
    TRY(cpu_backend.open(card, threads, result, error));
    struct device *device = *result;
    plain = *device;
    device->allocate = allocate;
    device->release = release;
    device->upload = upload;
    device->download = download;
    device->clear = clear;
#define SEAL_OPERATION(name) device->name = sealed_##name;
    DEVICE_OPERATIONS(SEAL_OPERATION)
    device->factor = failing_factor;
    if (getenv("SEALED_LACKS")) {
        device->norm = NULL;
        device->rope = NULL;
        device->attention = NULL;
    }
    return QUENCH_OK;
}

static void meet_peer(struct device *device, const struct device *peer)
{
    (void)device, (void)peer;
}

static void copy_from_peer(struct device *device, struct buffer to, const struct device *peer,
                           struct buffer from, int64_t bytes)
{
    (void)peer;
    device->upload(device, to, buffer_on_host(from), bytes);
}

static enum quench_status open_apart(int card, int threads, struct device **result,
                                     struct quench_error *error)
{
    TRY(cpu_backend.open(card, threads, result, error));
    (*result)->meet_peer = meet_peer;
    (*result)->copy_from_peer = copy_from_peer;
    return QUENCH_OK;
}

static enum quench_status count_cards(int *count, struct quench_error *error)
{
    (void)error;
    *count = 2;
    return QUENCH_OK;
}

static enum quench_status check_card(int card, struct quench_error *error)
{
    (void)card, (void)error;
    return QUENCH_OK;
}

static enum quench_status describe_card(int card, struct card_description *description,
                                        struct quench_error *error)
{
    (void)card, (void)error;
    *description =
        (struct card_description){"apart", .free_bytes = 2 * GIB, .total_bytes = 2 * GIB};
    return QUENCH_OK;
}

int main(int argc, char **argv)
{
    static struct backend sealed, apart, cards;
    sealed = cpu_backend;
    sealed.name = "sealed";
    sealed.open = open_sealed;
    if (getenv("SEALED_LACKS"))
        sealed.lacks = OPERATION_BIT(norm) | OPERATION_BIT(rope) | OPERATION_BIT(attention);
    backend_register(&sealed);
    apart = cpu_backend;
    apart.name = "apart";
    apart.uses_ram = false;
    apart.open = open_apart;
    backend_register(&apart);
    cards = cuda_backend;
    cards.count_cards = count_cards;
    cards.check_card = check_card;
    cards.describe_card = describe_card;
    if (getenv("SEALED_CARDS"))
        backend_register(&cards);
    return cli_main(argc, argv);
}
