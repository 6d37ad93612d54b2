/* Cards and their contexts, the faults injected into them, and the report of their work. */
#include <cstring>
#include <fnmatch.h>
#include <utility>
#include <vector>

#include "tests/cuda/driver/driver.h"

std::recursive_mutex driver_mutex;

namespace
{

std::vector<card> &cards = *new std::vector<card>; /* it outlives the report */
thread_local card *current;

/* A number, perhaps with K, M or G. */
int64_t parse_size(const char *text, char **end)
{
    int64_t number = strtoll(text, end, 10);
    if (*end == text)
        violation("'%s' is not a number", text);
    const char *units = "KMG", *unit = **end ? strchr(units, **end) : nullptr;
    *end += unit != nullptr;
    return unit ? number << 10 * (unit - units + 1) : number;
}

int64_t context_bytes()
{
    return setting("STAND_IN_CONTEXT", 300 * MIB);
}

int64_t free_bytes(const card &card)
{
    int64_t taken = card.faulty ? setting("STAND_IN_TAKEN", 0) : 0;
    return card.crowded ? 0 : max64(card.capacity - card.used - taken, 0);
}

card &card_at(CUdevice number, const char *call)
{
    if (number < 0 || number >= (int)cards.size())
        violation("%s: there is no card %d, or cuInit has not succeeded", call, number);
    return cards[number];
}

/* A line of JSON for each card. Processes append, so that MPI ranks can share the file. */
__attribute__((destructor)) void write_report()
{
    const char *path = getenv("STAND_IN_REPORT");
    FILE *file = path ? fopen(path, "a") : nullptr;
    if (!file)
        return;
    for (const card &card : cards) {
        fprintf(file,
                R"({"card": %d, "peak_bytes": %ld, "leaked_bytes": %ld, "launches": %ld, )"
                R"("threads": %ld, "flops": %ld, "uploaded": %ld, "downloaded": %ld, )"
                R"("from_peers": %ld, "f32_flops": %ld, "f32_products": %ld, "uploads": %ld, )"
                R"("waits": %ld, "calls": {)",
                card.number, card.peak, card.used, card.launches, card.threads, card.flops,
                card.uploaded, card.downloaded, card.from_peers, card.f32_flops, card.f32_products,
                card.uploads, card.waits);
        const char *comma = "";
        for (const auto &[name, count] : card.calls)
            fprintf(file, R"(%s"%s": %ld)", std::exchange(comma, ", "), name.c_str(), count);
        fprintf(file, "}, \"contexts\": %d}\n", card.contexts);
        fflush(file);
    }
    fclose(file);
}

} // namespace

int64_t setting(const char *name, int64_t otherwise)
{
    const char *text = getenv(name);
    char *end;
    return text ? parse_size(text, &end) : otherwise;
}

bool card::claim(int64_t bytes)
{
    if (bytes > free_bytes(*this))
        return false;
    used += bytes;
    peak = max64(peak, used);
    return true;
}

double card::seconds() const
{
    double slowdown = faulty ? (double)setting("STAND_IN_SLOWDOWN", 1) : 1;
    return 1e-12 * slowdown *
           ((double)flops / (double)setting("STAND_IN_TERAFLOPS", 100) + (double)threads);
}

bool card::count(const char *name)
{
    static const int64_t crowded_at = setting("STAND_IN_CROWDED_AT", -1);
    static const int64_t lost_at = setting("STAND_IN_LOST_AT", -1);
    static const char *const wrong = getenv("STAND_IN_WRONG");
    calls[name]++;
    launches++;
    crowded |= faulty && launches == crowded_at;
    if (faulty && launches == lost_at)
        lost = CUDA_ERROR_ECC_UNCORRECTABLE;
    return faulty && wrong && fnmatch(wrong, name, 0) == 0;
}

card &current_card(const char *call)
{
    if (!current || !current->retained)
        violation("%s: this thread has no current context", call);
    return *current;
}

card &card_of(CUcontext context, const char *call)
{
    for (card &card : cards)
        if (context == (CUcontext)&card && card.retained)
            return card;
    violation("%s: a context that is null, destroyed or was never made", call);
}

void require_handle(const card &card, const void *handle, const char *call)
{
    if (card.handles.count(handle))
        return;
    for (const struct card &other : cards)
        if (other.handles.count(handle))
            violation("%s: a handle of card %d is used on card %d", call, other.number,
                      card.number);
    violation("%s: a handle that is null, destroyed or was never made", call);
}

CUresult cuInit(unsigned flags)
{
    LOCK;
    REQUIRE(flags == 0);
    if (!cards.empty())
        return CUDA_SUCCESS;
    const char *sizes = getenv("STAND_IN_CARDS");
    for (char *at = (char *)(sizes ? sizes : "8G"); *at; at += *at == ',') {
        card card = {};
        card.number = (int)cards.size();
        card.capacity = parse_size(at, &at);
        card.faulty = card.number == setting("STAND_IN_FAULTY_CARD", 0);
        cards.push_back(card);
    }
    if (cards.empty())
        return CUDA_ERROR_NO_DEVICE;
    watch_for_crashes();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion)
{
    *driverVersion = (int)setting("STAND_IN_DRIVER", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
    static const std::map<CUresult, const char *> texts = {
        {CUDA_SUCCESS, "no error"},
        {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
        {CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"},
        {CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"},
        {CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the PTX was compiled with an unsupported toolchain"},
        {CUDA_ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"},
    };
    auto found = texts.find(error);
    *pStr = found == texts.end() ? nullptr : found->second;
    return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count)
{
    LOCK;
    card_at(0, __func__);
    *count = (int)cards.size();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    LOCK;
    *device = card_at(ordinal, __func__).number;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    LOCK;
    snprintf(name, len, "Stand-in %ld MiB", card_at(dev, __func__).capacity / MIB);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev)
{
    LOCK;
    snprintf(uuid->bytes, sizeof uuid->bytes, "stand-in %06u",
             (unsigned)(card_at(dev, __func__).number + setting("STAND_IN_FIRST_UUID", 0)) % 1000000);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    LOCK;
    card_at(dev, __func__);
    int capability =
        dev == setting("STAND_IN_OLD_CARD", -1) ? 75 : (int)setting("STAND_IN_CAPABILITY", 86);
    if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *pi = capability / 10;
    else if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        *pi = capability % 10;
    else if (attrib == CU_DEVICE_ATTRIBUTE_INTEGRATED)
        *pi = (int)setting("STAND_IN_UNIFIED", 0);
    else
        violation("attribute %d is not emulated", attrib);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev)
{
    LOCK;
    *bytes = card_at(dev, __func__).capacity;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    LOCK;
    card &card = card_at(dev, __func__);
    if (card.faulty && setting("STAND_IN_EXCLUSIVE", 0))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (!card.retained && !card.claim(context_bytes()))
        return CUDA_ERROR_OUT_OF_MEMORY;
    card.contexts += card.retained++ == 0;
    *pctx = (CUcontext)&card;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
    LOCK;
    card &card = card_at(dev, __func__);
    REQUIRE(card.retained > 0);
    if (--card.retained)
        return CUDA_SUCCESS;
    if (!card.handles.empty())
        violation("card %d's context ends with %zu handles alive", dev, card.handles.size());
    card.used -= context_bytes();
    card.peers.clear();
    for (struct card &other : cards)
        other.peers.erase(&card);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    current = (card *)ctx;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *canAccessPeer, CUdevice dev, CUdevice peerDev)
{
    LOCK;
    *canAccessPeer = &card_at(dev, __func__) != &card_at(peerDev, __func__) &&
                     !setting("STAND_IN_NO_PEER_ACCESS", 0);
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned Flags)
{
    ON_CARD;
    const struct card &peer = card_of(peerContext, __func__);
    REQUIRE(Flags == 0 && &peer != &card);
    if (setting("STAND_IN_NO_PEER_ACCESS", 0))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    return card.peers.insert(&peer).second ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    ON_CARD;
    *free = free_bytes(card);
    *total = card.capacity;
    return card.lost;
}
