/*
 * Preloaded into quench, this strikes at a chosen call, so that a test can interrupt a run at the
 * same place every time. A call is described as "KIND PATH", KIND being read, write, resize, sync
 * or rename, or as "allocate BYTES". Allocations count only where quench itself asks, not a
 * library.
 *
 *   FAULT_CALLS    a glob, with @(a|b) for choices; only the calls that match it are counted
 *   FAULT_LOG      a file that gets one line for each of them
 *   FAULT_AT       the number of the call to strike, from 1
 *   FAULT_SIGNAL   the signal to send before it, or else
 *   FAULT_ERRNO    the error that it fails with
 *   FAULT_LASTS    if 1, all later calls fail too
 *
 * It can also pose as another file system.
 *
 *   FAULT_FILE_SYSTEM  the type that statfs reports
 *   FAULT_NO_LOCKS     if 1, fcntl cannot lock
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

static atomic_long calls_seen;
static uintptr_t program_start, program_end;

static long number_from(const char *variable)
{
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

static void log_call(const char *call)
{
    const char *path = getenv("FAULT_LOG");
    int log = path ? open(path, O_WRONLY | O_CREAT | O_APPEND, 0600) : -1;
    if (log < 0)
        return;
    dprintf(log, "%s\n", call);
    close(log);
}

static bool fails(const char *kind, const char *subject)
{
    char call[PATH_MAX + 16];
    snprintf(call, sizeof call, "%s %s", kind, subject);
    const char *wanted = getenv("FAULT_CALLS");
    if (!wanted || fnmatch(wanted, call, FNM_EXTMATCH) != 0)
        return false;
    log_call(call);

    long number = ++calls_seen, at = number_from("FAULT_AT"), signal = number_from("FAULT_SIGNAL");
    if (signal && number == at) {
        kill(getpid(), (int)signal);
        /* Another thread may be the one to handle it. */
        nanosleep(&(struct timespec){.tv_nsec = 200000000}, NULL);
    }
    if (signal || !at || number < at || (number > at && !number_from("FAULT_LASTS")))
        return false;
    errno = (int)number_from("FAULT_ERRNO");
    return true;
}

static bool file_fails(const char *kind, int descriptor)
{
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && fails(kind, path);
}

/* The first object is the program. */
static int note_program(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size, (void)context;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X)) {
            program_start = object->dlpi_addr + segment->p_vaddr;
            program_end = program_start + segment->p_memsz;
        }
    }
    return 1;
}

__attribute__((constructor)) static void find_program(void)
{
    dl_iterate_phdr(note_program, NULL);
}

static bool allocation_fails(const void *caller, size_t bytes)
{
    if ((uintptr_t)caller < program_start || (uintptr_t)caller >= program_end)
        return false;
    char text[24];
    snprintf(text, sizeof text, "%zu", bytes);
    return fails("allocate", text);
}

#define ALLOCATION_FAILS(bytes) allocation_fails(__builtin_return_address(0), bytes)

/* The function that this file's hides: the C library's, or a sanitizer's. */
#define REAL(name)                                                                                 \
    ({                                                                                             \
        static void *_Atomic next;                                                                 \
        if (!next)                                                                                 \
            next = dlsym(RTLD_NEXT, #name);                                                        \
        (__typeof__(&(name)))next;                                                                 \
    })

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names */

void *malloc(size_t bytes)
{
    return ALLOCATION_FAILS(bytes) ? NULL : REAL(malloc)(bytes);
}

void *calloc(size_t count, size_t size)
{
    return ALLOCATION_FAILS(count * size) ? NULL : REAL(calloc)(count, size);
}

void *reallocarray(void *items, size_t count, size_t size)
{
    return ALLOCATION_FAILS(count * size) ? NULL : REAL(reallocarray)(items, count, size);
}

void *aligned_alloc(size_t alignment, size_t bytes)
{
    return ALLOCATION_FAILS(bytes) ? NULL : REAL(aligned_alloc)(alignment, bytes);
}

void *mmap64(void *start, size_t bytes, int access, int flags, int descriptor, off64_t offset)
{
    return ALLOCATION_FAILS(bytes) ? MAP_FAILED
                                   : REAL(mmap64)(start, bytes, access, flags, descriptor, offset);
}

ssize_t pread64(int descriptor, void *bytes, size_t count, off64_t offset)
{
    return file_fails("read", descriptor) ? -1 : REAL(pread64)(descriptor, bytes, count, offset);
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset)
{
    return file_fails("write", descriptor) ? -1 : REAL(pwrite64)(descriptor, bytes, count, offset);
}

int ftruncate64(int descriptor, off64_t size)
{
    return file_fails("resize", descriptor) ? -1 : REAL(ftruncate64)(descriptor, size);
}

/* What a killed process wrote stays in the page cache, so waiting for the disk would only slow. */
int fdatasync(int descriptor)
{
    return file_fails("sync", descriptor) ? -1 : 0;
}

int fsync(int descriptor)
{
    return fdatasync(descriptor);
}

int rename(const char *from, const char *to)
{
    return fails("rename", from) ? -1 : REAL(rename)(from, to);
}

int statfs64(const char *path, struct statfs64 *facts)
{
    int result = REAL(statfs64)(path, facts);
    if (number_from("FAULT_FILE_SYSTEM"))
        facts->f_type = number_from("FAULT_FILE_SYSTEM");
    return result;
}

int fcntl64(int descriptor, int command, ...)
{
    va_list values;
    va_start(values, command);
    void *argument = va_arg(values, void *);
    va_end(values);
    if ((command != F_SETLK && command != F_GETLK) || !number_from("FAULT_NO_LOCKS"))
        return REAL(fcntl64)(descriptor, command, argument);
    errno = ENOSYS;
    return -1;
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
