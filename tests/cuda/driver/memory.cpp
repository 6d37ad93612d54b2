/*
 * Device and pinned memory, and copies. A device address is the real one under a tag that makes it
 * non-canonical, so the host crashes on any use of it. As the top of a float the tag is a NaN, and
 * as that of an integer it is huge, so it can be told from the other parameters of a kernel.
 */
#include <algorithm>
#include <cstring>
#include <sys/mman.h>
#include <vector>

#include "tests/cuda/driver/driver.h"

namespace
{

const uint64_t TAG = UINT64_C(0x7fdc) << 48, TAG_MASK = UINT64_C(0xffff) << 48;
const int64_t PAGE = 4096, ALIGNMENT = 256, GRANULE = 2 * MIB;
const int64_t MOAT = 64 * MIB; /* unmapped, on each side */
const unsigned char MARGIN = 0xfe;

/* It ends as near to the moat as its alignment allows. The rest of its pages are margins. */
struct allocation {
    const card *owner; /* NULL for pinned memory */
    char *start;
    int64_t bytes;

    char *end() const
    {
        return start + round_up(bytes, ALIGNMENT);
    }
    char *pages() const
    {
        return end() - round_up(bytes, PAGE);
    }
};

std::map<uint64_t, allocation> allocations; /* by real address */

/* The end counts as inside. */
const allocation *allocation_at(uint64_t real)
{
    auto after = allocations.upper_bound(real);
    if (after == allocations.begin())
        return nullptr;
    const allocation &found = std::prev(after)->second;
    return real - (uint64_t)found.start <= (uint64_t)found.bytes ? &found : nullptr;
}

bool fits(const allocation &allocation, uint64_t real, int64_t bytes)
{
    return bytes >= 0 && bytes <= allocation.start + allocation.bytes - (char *)real;
}

char *allocate(const card *owner, int64_t bytes)
{
    int64_t mapped = round_up(bytes, PAGE);
    char *land = (char *)mmap(nullptr, mapped + 2 * MOAT, PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (land == MAP_FAILED || mprotect(land + MOAT, mapped, PROT_READ | PROT_WRITE) != 0)
        violation("the host has no room for an allocation of %ld bytes", bytes);
    allocation made = {owner, land + MOAT + mapped - round_up(bytes, ALIGNMENT), bytes};
    memset(made.pages(), MARGIN, made.start - made.pages());
    memset(made.start, POISON, is_dry() ? 0 : bytes);
    memset(made.start + bytes, MARGIN, made.end() - made.start - bytes);
    allocations[(uint64_t)made.start] = made;
    return made.start;
}

/* Its addresses are never given out again. Returns its size. */
int64_t release(const card *owner, uint64_t real, const char *call)
{
    auto found = allocations.find(real);
    if (found == allocations.end() || found->second.owner != owner)
        violation("%s: not an allocation of this card, or freed before", call);
    allocation freed = found->second;
    allocations.erase(found);
    mmap(freed.pages(), freed.end() - freed.pages(), PROT_NONE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return freed.bytes;
}

bool is_pinned(const void *host, int64_t bytes, const char *call)
{
    if (is_device_address((uint64_t)host))
        violation("%s: a device address is given as the host's", call);
    const allocation *found = allocation_at((uint64_t)host);
    if (found && !fits(*found, (uint64_t)host, bytes))
        violation("%s: %ld bytes run past the end of pinned memory", call, bytes);
    return found;
}

} // namespace

bool is_device_address(uint64_t address)
{
    return (address & TAG_MASK) == TAG;
}

uint64_t real_address(uint64_t address)
{
    return address - TAG;
}

const char *address_problem(const card &card, uint64_t address)
{
    if (!is_device_address(address))
        return "an address of the host's";
    const allocation *found = allocation_at(real_address(address));
    if (!found || !found->owner)
        return "an address outside any allocation";
    return found->owner == &card ? nullptr : "an address of another card";
}

char *reach(const card &card, uint64_t address, int64_t bytes, const char *call)
{
    if (const char *problem = address_problem(card, address))
        violation("%s on card %d is given %s", call, card.number, problem);
    uint64_t real = real_address(address);
    if (!card_owns(card, (void *)real, bytes))
        violation("%s: %ld bytes run past the end of the allocation", call, bytes);
    return (char *)real;
}

bool card_owns(const card &card, const void *real, size_t bytes)
{
    const allocation *found = allocation_at((uint64_t)real);
    return found && found->owner == &card && fits(*found, (uint64_t)real, (int64_t)bytes);
}

void check_margins(const card &card, const char *culprit)
{
    static const std::vector<unsigned char> margin(PAGE, MARGIN);
    for (const auto &[real, it] : allocations)
        if (it.owner == &card &&
            (memcmp(it.pages(), margin.data(), it.start - it.pages()) != 0 ||
             memcmp(it.start + it.bytes, margin.data(), it.end() - it.start - it.bytes) != 0))
            violation("%s wrote outside an allocation", culprit);
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
    ON_CARD;
    REQUIRE(bytesize > 0);
    card.crowded |= card.faulty && setting("STAND_IN_CROWDED_AT", -1) == 0;
    if (card.lost)
        return card.lost;
    if (!card.claim(round_up((int64_t)bytesize, GRANULE)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *dptr = TAG + (uint64_t)allocate(&card, (int64_t)bytesize);
    return CUDA_SUCCESS;
}

/* The documentation does not promise that freeing waits for the queues, so here it does not. */
CUresult cuMemFree(CUdeviceptr dptr)
{
    ON_CARD;
    card.used -= round_up(release(&card, dptr - TAG, __func__), GRANULE);
    return card.lost;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
    ON_CARD;
    REQUIRE(bytesize > 0 && Flags <= CU_MEMHOSTALLOC_PORTABLE);
    if (!card.lost)
        *pp = allocate(nullptr, (int64_t)bytesize);
    return card.lost;
}

CUresult cuMemFreeHost(void *p)
{
    ON_CARD;
    release(nullptr, (uint64_t)p, __func__);
    return card.lost;
}

/* Pinned memory is read when the copy runs. Other memory is staged at once. */
CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                           CUstream hStream)
{
    ON_CARD;
    char *to = reach(card, dstDevice, (int64_t)ByteCount, __func__);
    card.uploaded += (int64_t)ByteCount;
    card.uploads++;
    if (!reaches_card(ByteCount))
        enqueue(card, hStream, __func__, {});
    else if (is_pinned(srcHost, (int64_t)ByteCount, __func__))
        enqueue(card, hStream, __func__, [=] { memcpy(to, srcHost, ByteCount); });
    else
        enqueue(card, hStream, __func__,
                [to, staged = std::string((const char *)srcHost, ByteCount)] {
                    staged.copy(to, staged.size());
                });
    return card.lost;
}

/* Into memory that is not pinned the driver may wait for the copy, but it need not. */
CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
    ON_CARD;
    const char *from = reach(card, srcDevice, (int64_t)ByteCount, __func__);
    is_pinned(dstHost, (int64_t)ByteCount, __func__);
    card.downloaded += (int64_t)ByteCount;
    enqueue(card, hStream, __func__, [=] { memcpy(dstHost, from, ByteCount); });
    return card.lost;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream)
{
    ON_CARD;
    char *to = reach(card, dstDevice, (int64_t)ByteCount, __func__);
    const char *from = reach(card, srcDevice, (int64_t)ByteCount, __func__);
    REQUIRE(to + ByteCount <= from || from + ByteCount <= to);
    enqueue(card, hStream, __func__, [=] { memcpy(to, from, reaches_card(ByteCount) ? ByteCount : 0); });
    return card.lost;
}

/* It is ordered in its own stream alone. Without peer access the driver takes it through the host. */
CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                           CUcontext srcContext, size_t ByteCount, CUstream hStream)
{
    ON_CARD;
    struct card &target = card_of(dstContext, __func__), &source = card_of(srcContext, __func__);
    char *to = reach(target, dstDevice, (int64_t)ByteCount, __func__);
    const char *from = reach(source, srcDevice, (int64_t)ByteCount, __func__);
    bool direct = &target == &source || target.peers.count(&source);
    bool arrives = !(direct && target.faulty && setting("STAND_IN_LOSES_PEER_COPIES", 0));
    (direct ? target.from_peers : target.uploaded) += (int64_t)ByteCount;
    source.downloaded += direct ? 0 : (int64_t)ByteCount;
    enqueue(card, hStream, __func__,
            [=] { memcpy(to, from, arrives && reaches_card(ByteCount) ? ByteCount : 0); });
    return card.lost;
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream)
{
    ON_CARD;
    char *to = reach(card, dstDevice, (int64_t)N, __func__);
    enqueue(card, hStream, __func__, [=] { memset(to, uc, reaches_card(N) ? N : 0); });
    return card.lost;
}
