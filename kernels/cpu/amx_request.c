#include "kernels/cpu/amx.h"

#if BUILDS_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Palette 1 must have 8 tiles of 16 rows of 64 bytes, and the multiplier must take them whole. */
static bool has_tiles(void)
{
    enum { BF16_AND_TILE = 1 << 22 | 1 << 24 };
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & BF16_AND_TILE) != BF16_AND_TILE)
        return false;
    if (!__get_cpuid_count(0x1d, 1, &eax, &ebx, &ecx, &edx) || (ebx & 0xffff) < 64 ||
        ebx >> 16 < 8 || (ecx & 0xffff) < 16)
        return false;
    return __get_cpuid_count(0x1e, 0, &eax, &ebx, &ecx, &edx) && (ebx & 0xff) >= 16 &&
           (ebx >> 8 & 0xffff) >= 64;
}

/* Linux agrees only if it saves the tiles, which is from 5.16 on. Older headers lack the names. */
enum amx_offer amx_request(void)
{
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (!has_tiles())
        return AMX_ABSENT;
    return syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0 ? AMX_GRANTED
                                                                                   : AMX_WITHHELD;
}
#else
enum amx_offer amx_request(void)
{
    return AMX_ABSENT;
}
#endif
