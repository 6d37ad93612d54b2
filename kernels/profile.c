/*
 * The host's clock times each call. A device with a queue also gets a mark before and after it.
 * Marks are read only when they are needed again, so timing does not make the queue run dry.
 */
#include "kernels/profile.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/system.h"

/* The kinds of call are the operations, and these. */
enum { UPLOAD = OPERATION_COUNT, DOWNLOAD, PEER_COPY, CLEAR, FINISH, KIND_COUNT };
enum { PAIRS = DEVICE_MARKS / 2 };

#define NAME_OF(name) #name,
static const char *const NAMES[KIND_COUNT] = {DEVICE_OPERATIONS(NAME_OF) "upload", "download",
                                              "peer_copy", "clear", "wait"};

struct tally {
    int64_t calls;
    double seconds, host_seconds;
};

struct profile {
    struct device plain;
    struct tally tallies[KIND_COUNT];
    double opened_at, called_at;
    int depth; /* a call that makes others is timed as a whole */
    /* Of the pairs of marks, which are used in a ring: */
    int64_t placed, read;
    int kinds[PAIRS];
};

static atomic_bool started;
static struct {
    pthread_mutex_t lock;
    struct quench_profile_row *rows;
    int64_t count, capacity;
} totals = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void read_oldest_pair(struct device *device)
{
    struct profile *profile = device->profile;
    int pair = (int)(profile->read++ % PAIRS);
    profile->tallies[profile->kinds[pair]].seconds +=
        device->seconds_between(device, 2 * pair, 2 * pair + 1);
}

static bool is_marked(const struct device *device, int kind)
{
    return device->mark && kind != FINISH;
}

static void begin(struct device *device, int kind)
{
    struct profile *profile = device->profile;
    if (profile->depth++)
        return;
    profile->called_at = system_seconds();
    if (!is_marked(device, kind))
        return;
    if (profile->placed - profile->read == PAIRS)
        read_oldest_pair(device);
    device->mark(device, 2 * (int)(profile->placed % PAIRS));
}

static void end(struct device *device, int kind, int calls)
{
    struct profile *profile = device->profile;
    struct tally *tally = &profile->tallies[kind];
    if (--profile->depth)
        return;
    if (is_marked(device, kind)) {
        int pair = (int)(profile->placed++ % PAIRS);
        profile->kinds[pair] = kind;
        device->mark(device, 2 * pair + 1);
    }
    double seconds = system_seconds() - profile->called_at;
    tally->calls += calls;
    tally->host_seconds += seconds;
    tally->seconds += device->mark ? 0 : seconds;
}

#define TIMED(device, kind, calls, call) (begin(device, kind), (call), end(device, kind, calls))

#define DEFINE_TIMED(name)                                                                         \
    static void timed_##name(struct device *device, const struct name##_op *op)                    \
    {                                                                                              \
        TIMED(device, OPERATION_##name, 1, device->profile->plain.name(device, op));               \
    }
DEVICE_OPERATIONS(DEFINE_TIMED)

static void timed_factor_batch(struct device *device, const struct factor_op *ops, int count)
{
    TIMED(device, OPERATION_factor, count, device->profile->plain.factor_batch(device, ops, count));
}

static void timed_quantize_batch(struct device *device, const struct quantize_op *ops, int count)
{
    TIMED(device, OPERATION_quantize, count,
          device->profile->plain.quantize_batch(device, ops, count));
}

static void timed_upload(struct device *device, struct buffer to, const void *host, int64_t bytes)
{
    TIMED(device, UPLOAD, 1, device->profile->plain.upload(device, to, host, bytes));
}

static void timed_download(struct device *device, void *host, struct buffer from, int64_t bytes)
{
    TIMED(device, DOWNLOAD, 1, device->profile->plain.download(device, host, from, bytes));
}

static void timed_fetch(struct device *device, void *host, struct buffer from, int64_t bytes)
{
    TIMED(device, DOWNLOAD, 1, device->profile->plain.fetch(device, host, from, bytes));
}

static void timed_copy_from_peer(struct device *device, struct buffer to, const struct device *peer,
                                 struct buffer from, int64_t bytes)
{
    TIMED(device, PEER_COPY, 1,
          device->profile->plain.copy_from_peer(device, to, peer, from, bytes));
}

static void timed_clear(struct device *device, struct buffer buffer, int64_t bytes)
{
    TIMED(device, CLEAR, 1, device->profile->plain.clear(device, buffer, bytes));
}

static enum quench_status timed_finish(struct device *device, struct quench_error *error)
{
    begin(device, FINISH);
    enum quench_status status = device->profile->plain.finish(device, error);
    end(device, FINISH, 1);
    return status;
}

/* NULL if memory runs out. */
static struct quench_profile_row *row_for(const char *device, const char *operation)
{
    struct quench_profile_row row = {.operation = operation};
    snprintf(row.device, sizeof row.device, "%s", device);
    for (int64_t i = 0; i < totals.count; i++) {
        if (strcmp(totals.rows[i].device, row.device) != 0)
            continue;
        if (totals.rows[i].operation == operation)
            return &totals.rows[i];
        row.open_seconds = totals.rows[i].open_seconds;
    }
    if (!RESERVE(totals.rows, totals.capacity, totals.count + 1))
        return NULL;
    totals.rows[totals.count] = row;
    return &totals.rows[totals.count++];
}

static int compare_rows(const void *first, const void *second)
{
    const struct quench_profile_row *a = first, *b = second;
    int by_device = strverscmp(a->device, b->device);
    return by_device ? by_device : (a->seconds < b->seconds) - (a->seconds > b->seconds);
}

static void add_to_totals(const char *device, const struct profile *profile)
{
    double open_seconds = system_seconds() - profile->opened_at;
    pthread_mutex_lock(&totals.lock);
    for (int kind = 0; kind < KIND_COUNT; kind++) {
        const struct tally *tally = &profile->tallies[kind];
        struct quench_profile_row *row = tally->calls ? row_for(device, NAMES[kind]) : NULL;
        if (!row)
            continue;
        row->calls += tally->calls;
        row->seconds += tally->seconds;
        row->host_seconds += tally->host_seconds;
    }
    for (int64_t i = 0; i < totals.count; i++)
        if (strcmp(totals.rows[i].device, device) == 0)
            totals.rows[i].open_seconds += open_seconds;
    if (totals.count)
        qsort(totals.rows, (size_t)totals.count, sizeof *totals.rows, compare_rows);
    pthread_mutex_unlock(&totals.lock);
}

static void close_timed(struct device *device)
{
    struct profile *profile = device->profile;
    while (profile->read < profile->placed)
        read_oldest_pair(device);
    add_to_totals(device->name, profile);
    *device = profile->plain;
    free(profile);
    device->close(device);
}

enum quench_status profile_attach(struct device *device, struct quench_error *error)
{
    if (!started)
        return QUENCH_OK;
    struct profile *profile = NEW(struct profile, 1);
    if (!profile)
        return FAIL_MEMORY(error);
    profile->plain = *device;
    profile->opened_at = system_seconds();
    device->profile = profile;
    device->close = close_timed;
#define REPLACE(name) device->name = device->name ? timed_##name : NULL;
    DEVICE_OPERATIONS(REPLACE)
    REPLACE(factor_batch)
    REPLACE(quantize_batch)
    REPLACE(upload)
    REPLACE(download)
    REPLACE(fetch)
    REPLACE(copy_from_peer)
    REPLACE(clear)
    REPLACE(finish)
    return QUENCH_OK;
}

void quench_profile_start(void)
{
    started = true;
}

bool quench_profile_row(int index, struct quench_profile_row *row)
{
    pthread_mutex_lock(&totals.lock);
    bool found = index < totals.count;
    if (found)
        *row = totals.rows[index];
    pthread_mutex_unlock(&totals.lock);
    return found;
}
