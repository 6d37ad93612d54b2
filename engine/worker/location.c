#include "engine/worker/location.h"

#include <string.h>

#include "engine/base/numbers.h"

void location_read(struct worker *worker, struct location from, int64_t at, void *host,
                   int64_t bytes)
{
    if (!worker_ready(worker) || !bytes)
        return;
    if (from.file)
        worker->status = file_read(from.file, from.offset + at, host, bytes, worker->error);
    else if (from.host)
        memcpy(host, from.host + at, (size_t)bytes);
    else
        worker->device->download(worker->device, host, buffer_at(from.device, at), bytes);
}

void location_write(struct worker *worker, struct location to, int64_t at, const void *host,
                    int64_t bytes)
{
    if (!worker_ready(worker) || !bytes)
        return;
    if (to.file)
        worker->status = file_write(to.file, to.offset + at, host, bytes, worker->error);
    else if (to.host)
        memcpy(to.host + at, host, (size_t)bytes);
    else
        worker->device->upload(worker->device, buffer_at(to.device, at), host, bytes);
}

void location_copy(struct worker *worker, struct location from, struct location to, int64_t bytes)
{
    for (int64_t done = 0; done < bytes; done += worker->staging_bytes) {
        int64_t count = min64(worker->staging_bytes, bytes - done);
        location_read(worker, from, done, worker->host_staging, count);
        location_write(worker, to, done, worker->host_staging, count);
    }
}
