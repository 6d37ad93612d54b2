#include "engine/base/stamp.h"

#include <poll.h>
#include <sys/stat.h>
#include <time.h>

#include "engine/base/hash.h"
#include "engine/base/numbers.h"

/* Two jiffies at 100 Hz; FAT's two seconds, for any file system that keeps whole ones. */
enum { FINE_TICK_MS = 20, COARSE_TICK_MS = 2020 };
enum { LATELY_SECONDS = 3600 }; /* long, since a file server's clock may lag */

static void add(struct stamp *stamp, const struct stat *facts)
{
    const int64_t numbers[] = {(int64_t)facts->st_ino, facts->st_size,
                               facts->st_mtim.tv_sec,  facts->st_mtim.tv_nsec,
                               facts->st_ctim.tv_sec,  facts->st_ctim.tv_nsec};
    stamp->files = hash_bytes(stamp->files, numbers, sizeof numbers);
    stamp->devices = hash_number(stamp->devices, facts->st_dev);
    if (facts->st_ctim.tv_sec > time(NULL) - LATELY_SECONDS)
        stamp->tick_ms =
            (int)max64(stamp->tick_ms, facts->st_ctim.tv_nsec ? FINE_TICK_MS : COARSE_TICK_MS);
}

void stamp_add_file(struct stamp *stamp, const struct file *file)
{
    struct stat facts;
    add(stamp, fstat(file->descriptor, &facts) == 0 ? &facts : &(struct stat){0});
}

bool stamp_add_path(struct stamp *stamp, const char *path)
{
    struct stat facts;
    bool found = stat(path, &facts) == 0;
    add(stamp, found ? &facts : &(struct stat){0});
    return found && S_ISREG(facts.st_mode);
}

uint64_t stamp_hash(struct stamp stamp)
{
    return hash_number(stamp.files, stamp.devices);
}

void stamp_settle(struct stamp stamp)
{
    for (int waited = 0; waited < stamp.tick_ms;)
        waited += poll(NULL, 0, FINE_TICK_MS) == 0 ? FINE_TICK_MS : 0;
}
