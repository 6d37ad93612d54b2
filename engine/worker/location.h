/* Bytes that lie in a file, on the host or on the device, and are moved alike. */
#ifndef QUENCH_WORKER_LOCATION_H
#define QUENCH_WORKER_LOCATION_H

#include "engine/worker/worker.h"

/* The first of `file`, `host` and `device` that is set says where. */
struct location {
    const struct file *file;
    int64_t offset;
    char *host;
    struct buffer device;
};

/* These do nothing once the worker has failed. `at` counts from the location's start. */
void location_read(struct worker *worker, struct location from, int64_t at, void *host,
                   int64_t bytes);
void location_write(struct worker *worker, struct location to, int64_t at, const void *host,
                    int64_t bytes);
/* Through the host's staging area. */
void location_copy(struct worker *worker, struct location from, struct location to, int64_t bytes);

#endif
