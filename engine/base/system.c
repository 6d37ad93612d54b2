#include "engine/base/system.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"

/* The number at word `skip` after `key` on the first line that starts with it, or `absent`. */
static int64_t read_number(const char *folder, const char *name, const char *key, int skip,
                           int64_t absent)
{
    char path[PATH_MAX], line[256];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return absent;
    FILE *file = fopen(path, "re");
    if (!file)
        return absent;
    int64_t value = absent;
    while (fgets(line, sizeof line, file)) {
        if (!string_starts_with(line, key))
            continue;
        char *start = line + strlen(key), *end;
        for (; skip > 0; skip--)
            start += strcspn(start, " ");
        int64_t number = strtoll(start, &end, 10);
        value = end == start ? absent : number;
        break;
    }
    fclose(file);
    return value;
}

/* The least that `measure` gives over this process's cgroups and their ancestors. */
static int64_t least_over_cgroups(int64_t (*measure)(const char *folder))
{
    int64_t least = INT64_MAX;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file)
        return least;
    char line[PATH_MAX / 2], folder[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        /* "0::/path" in version 2, "4:memory:/path" in version 1 */
        char *controller = strchr(line, ':');
        char *group = controller ? strchr(++controller, ':') : NULL;
        if (!group)
            continue;
        *group++ = '\0';
        for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "/sys/fs/cgroup/%.64s%.2000s", controller, group);
            least = min64(least, measure(folder));
        }
    }
    fclose(file);
    return least;
}

/* Cached files are dropped on demand, so only anonymous memory counts against the limit. */
static int64_t cgroup_free_bytes(const char *folder)
{
    int64_t limit = read_number(folder, "memory.max", "", 0, -1);
    if (limit >= 0)
        return limit - read_number(folder, "memory.stat", "anon ", 0, 0);
    return read_number(folder, "memory.limit_in_bytes", "", 0, INT64_MAX) -
           read_number(folder, "memory.stat", "total_rss ", 0, 0);
}

static int64_t cgroup_cores(const char *folder)
{
    int64_t quota = read_number(folder, "cpu.max", "", 0, -1);
    int64_t period = read_number(folder, "cpu.max", "", 1, -1);
    if (period < 0) {
        quota = read_number(folder, "cpu.cfs_quota_us", "", 0, -1);
        period = read_number(folder, "cpu.cfs_period_us", "", 0, -1);
    }
    return quota > 0 && period > 0 ? divide_up(quota, period) : INT64_MAX;
}

int system_cores(void)
{
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    return (int)min64(cores, least_over_cgroups(cgroup_cores));
}

int64_t system_available_bytes(void)
{
    int64_t available = read_number("/proc", "meminfo", "MemAvailable:", 0, GIB / KIB) * KIB;
    int64_t held = read_number("/proc/self", "status", "RssAnon:", 0, 0) * KIB;
    return held + max64(min64(available, least_over_cgroups(cgroup_free_bytes)), 0);
}

int64_t system_resident_bytes(void)
{
    return read_number("/proc/self", "status", "VmRSS:", 0, 0) * KIB;
}

int64_t system_peak_bytes(void)
{
    return read_number("/proc/self", "status", "VmHWM:", 0, 0) * KIB;
}

void system_reset_peak(void)
{
    FILE *file = fopen("/proc/self/clear_refs", "we");
    if (file) {
        fputs("5", file);
        fclose(file);
    }
}

double system_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

const char *system_variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}
