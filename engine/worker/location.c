#include "engine/worker/location.h"

#include <string.h>

#include "engine/base/numbers.h"

struct location location_after(struct location location, int64_t bytes)
{
    location.device = buffer_at(location.device, bytes);
    location.host_from -= bytes;
    location.file_from -= bytes;
    return location;
}

/* The bytes from `at` on, as far as they lie in one place. Cuts *bytes down to that. */
static struct location stretch_at(struct location whole, int64_t at, int64_t *bytes)
{
    if (whole.file && at >= whole.file_from)
        return (struct location){whole.file, .offset = whole.offset + at - whole.file_from};
    if (whole.file)
        *bytes = min64(*bytes, whole.file_from - at);
    if (whole.host && at >= whole.host_from)
        return (struct location){.host = whole.host + (at - whole.host_from)};
    if (whole.host)
        *bytes = min64(*bytes, whole.host_from - at);
    return (struct location){.device = buffer_at(whole.device, at)};
}

void location_read(struct worker *worker, struct location from, int64_t at, void *host,
                   int64_t bytes)
{
    for (int64_t done = 0, count; done < bytes && worker_ready(worker); done += count) {
        count = bytes - done;
        struct location part = stretch_at(from, at + done, &count);
        char *to = (char *)host + done;
        if (part.file)
            worker->status = file_read(part.file, part.offset, to, count, worker->error);
        else if (part.host)
            memcpy(to, part.host, (size_t)count);
        else
            worker->device->download(worker->device, to, part.device, count);
    }
}

void location_write(struct worker *worker, struct location to, int64_t at, const void *host,
                    int64_t bytes)
{
    for (int64_t done = 0, count; done < bytes && worker_ready(worker); done += count) {
        count = bytes - done;
        struct location part = stretch_at(to, at + done, &count);
        const char *from = (const char *)host + done;
        if (part.file)
            worker->status = file_write(part.file, part.offset, from, count, worker->error);
        else if (part.host)
            memcpy(part.host, from, (size_t)count);
        else
            worker->device->upload(worker->device, part.device, from, count);
    }
}

void location_copy(struct worker *worker, struct location from, struct location to, int64_t bytes)
{
    for (int64_t done = 0, count; done < bytes && worker_ready(worker); done += count) {
        count = bytes - done;
        struct location source = stretch_at(from, done, &count);
        struct location target = stretch_at(to, done, &count);
        if (source.host) {
            location_write(worker, target, 0, source.host, count);
        } else if (target.host) {
            location_read(worker, source, 0, target.host, count);
        } else {
            count = min64(count, worker->staging_bytes);
            location_read(worker, source, 0, worker->host_staging, count);
            location_write(worker, target, 0, worker->host_staging, count);
        }
    }
}

void location_read_ahead(struct location location, int64_t at, int64_t bytes)
{
    int64_t first = max64(at, location.file_from);
    if (location.file && first < at + bytes)
        file_read_ahead(location.file, location.offset + first - location.file_from,
                        at + bytes - first);
}
