#include "kernels/cuda/finding.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/base/hash.h"
#include "engine/base/system.h"

enum {
    LEAST_MAJOR = 8,      /* the first compute capability with bf16 products */
    BLACKWELL_MAJOR = 10, /* cuBLAS has kernels for it from this version on: */
    BLACKWELL_BLAS = 120800,
    MOST_HELD = 128,
};

enum quench_status cuda_count_cards(int *count, struct quench_error *error)
{
    *count = 0;
    TRY(nvidia_load_driver(error));
    if (nvidia.cuDeviceGetCount(count) != CUDA_SUCCESS || *count == 0)
        return FAIL_INPUT(error, "the NVIDIA driver offers no card: check nvidia-smi and "
                                 "CUDA_VISIBLE_DEVICES, or use --device cpu");
    return QUENCH_OK;
}

static enum quench_status check_index(int index, struct quench_error *error)
{
    int count;
    TRY(cuda_count_cards(&count, error));
    if (index < 0 || index >= count)
        return FAIL_INPUT(error, "there is no cuda:%d: the last card here is cuda:%d", index,
                          count - 1);
    return QUENCH_OK;
}

/* As in 120804; 0 if it cannot be loaded. */
static int blas_version(void)
{
    int version = 0;
    if (nvidia_load_all(&(struct quench_error){0}) != QUENCH_OK)
        return 0;
    for (libraryPropertyType part = MAJOR_VERSION; part <= PATCH_LEVEL; part++) {
        int number = 0;
        nvidia.cublasGetProperty(part, &number);
        version = 100 * version + number;
    }
    return version;
}

/* The driver's own calls tell only which CUDA it supports, and not which build it is. */
static uint64_t hash_software(int driver, int blas)
{
    char line[256] = "";
    FILE *file = fopen("/proc/driver/nvidia/version", "re");
    if (file && !fgets(line, sizeof line, file))
        line[0] = '\0';
    if (file)
        fclose(file);
    uint64_t hash = hash_number(hash_number(hash_string(0, line), driver), blas);
    const char *path = system_variable(KERNELS_VARIABLE);
    struct stat kernels = {0};
    if (!path)
        return hash;
    stat(path, &kernels);
    return hash_bytes(hash_number(hash, kernels.st_ino), &kernels.st_mtim, sizeof kernels.st_mtim);
}

static int attribute(struct card *card, CUdevice_attribute which)
{
    int value = 0;
    CALL(card, cuDeviceGetAttribute, &value, which, card->handle);
    return value;
}

static void read_description(struct card *card, struct card_description *description)
{
    CUuuid uuid = {0};
    size_t total_bytes = 0;
    *description = (struct card_description){0};
    CALL(card, cuDeviceGet, &card->handle, card->index);
    CALL(card, cuDeviceGetName, description->name, (int)sizeof description->name - 1, card->handle);
    description->major = attribute(card, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    description->minor = attribute(card, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    description->unified = attribute(card, CU_DEVICE_ATTRIBUTE_INTEGRATED);
    CALL(card, cuDeviceTotalMem, &total_bytes, card->handle);
    description->total_bytes = (int64_t)total_bytes;
    /* The second version tells the slices of one card (MIG) apart. */
    CALL(card, cuDeviceGetUuid_v2, &uuid, card->handle);
    for (size_t i = 0; i < sizeof uuid.bytes; i++)
        snprintf(description->uuid + 2 * i, 3, "%02x", (unsigned char)uuid.bytes[i]);
    snprintf(card->name, sizeof card->name, "cuda:%d (%s)", card->index, description->name);
}

void card_identify(struct card *card, struct card_description *description)
{
    read_description(card, description);
    if (card_works(card) && description->major < LEAST_MAJOR)
        error_set(&card->failure, QUENCH_BAD_INPUT,
                  "%s has compute capability %d.%d, and bf16 products need %d.0: use a newer card "
                  "or --device cpu",
                  card->name, description->major, description->minor, LEAST_MAJOR);
}

/* ---- Contexts ---- */

/* Making a context takes up to a second, so each is retained once more, until cuda_let_go. */
static struct {
    bool held;
    CUdevice handle;
} holds[MOST_HELD];
static pthread_mutex_t holds_lock = PTHREAD_MUTEX_INITIALIZER;

static void hold_context(const struct card *card)
{
    CUcontext context;
    pthread_mutex_lock(&holds_lock);
    if (card->index < MOST_HELD && !holds[card->index].held) {
        holds[card->index].handle = card->handle;
        holds[card->index].held =
            nvidia.cuDevicePrimaryCtxRetain(&context, card->handle) == CUDA_SUCCESS;
    }
    pthread_mutex_unlock(&holds_lock);
}

void cuda_let_go(int index)
{
    pthread_mutex_lock(&holds_lock);
    if (index < MOST_HELD && holds[index].held) {
        nvidia.cuDevicePrimaryCtxRelease(holds[index].handle);
        holds[index].held = false;
    }
    pthread_mutex_unlock(&holds_lock);
}

/* The primary context, which is the one that cuBLAS and cuSOLVER expect. */
void card_take_context(struct card *card)
{
    if (!card_works(card))
        return;
    CUcontext context = NULL;
    CUresult result = nvidia.cuDevicePrimaryCtxRetain(&context, card->handle);
    if (result == CUDA_ERROR_DEVICE_UNAVAILABLE)
        error_set(&card->failure, QUENCH_BAD_INPUT,
                  "%s admits no further process: another has it in exclusive mode, or its compute "
                  "mode prohibits all. Wait for it, or use another --device",
                  card->name);
    else if (card_check_driver(card, "cuDevicePrimaryCtxRetain", result))
        card->context = context;
    if (CALL(card, cuCtxSetCurrent, card->context))
        hold_context(card);
}

void card_drop_context(struct card *card)
{
    if (!card->context)
        return;
    nvidia.cuCtxSetCurrent(NULL);
    nvidia.cuDevicePrimaryCtxRelease(card->handle);
}

/* ---- The backend's calls ---- */

enum quench_status cuda_check_card(int index, struct quench_error *error)
{
    TRY(check_index(index, error));
    struct card card = {.index = index, .operation = "being described"};
    card_identify(&card, &(struct card_description){0});
    TRY(card_report(&card, error));
    return nvidia_load_all(error);
}

void cuda_name_card(int index, char uuid[CARD_UUID_BYTES])
{
    struct card card = {.index = index, .operation = "being described"};
    struct card_description description;
    read_description(&card, &description);
    memcpy(uuid, description.uuid, CARD_UUID_BYTES);
}

static void describe_software(struct card *card, struct card_description *description)
{
    int driver = 0, blas = blas_version();
    CALL(card, cuDriverGetVersion, &driver);
    description->software = hash_software(driver, blas);
    if (blas && blas < BLACKWELL_BLAS && description->major >= BLACKWELL_MAJOR)
        snprintf(description->warning, sizeof description->warning,
                 "cuBLAS %d.%d has no kernels for cuda:%d, of compute capability %d.%d, and may be "
                 "slow or fail there: install 12.8 or later",
                 blas / 10000, blas / 100 % 100, card->index, description->major,
                 description->minor);
}

enum quench_status cuda_describe_card(int index, struct card_description *description,
                                      struct quench_error *error)
{
    TRY(check_index(index, error));
    struct card card = {.index = index, .operation = "being described"};
    size_t free_bytes = 0, total_bytes;
    read_description(&card, description);
    describe_software(&card, description);
    card_take_context(&card);
    CALL(&card, cuMemGetInfo, &free_bytes, &total_bytes);
    description->free_bytes = (int64_t)free_bytes;
    /* The driver counts the page cache as used, though it gives way. */
    if (description->unified && card_works(&card))
        description->free_bytes = min64(system_available_bytes(), description->total_bytes);
    card_drop_context(&card);
    /* A card too full for a context has nothing free. */
    return card.failure.status == QUENCH_STOPPED ? QUENCH_OK : card_report(&card, error);
}
