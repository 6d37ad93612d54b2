/* Bytes that lie in a file, on the host or on the device, and are moved alike. */
#ifndef QUENCH_WORKER_LOCATION_H
#define QUENCH_WORKER_LOCATION_H

#include "engine/worker/worker.h"

/*
 * The first of `file`, `host` and `device` that is set says where. Bytes may also lie in all three:
 * the first on the device, those from `host_from` on the host, and from `file_from` in the file.
 */
struct location {
    const struct file *file;
    int64_t offset;
    char *host;
    struct buffer device;
    int64_t host_from, file_from;
};

/* What is left without its first bytes. */
struct location location_after(struct location location, int64_t bytes);
/* These do nothing once the worker has failed. `at` counts from the location's start. */
void location_read(struct worker *worker, struct location from, int64_t at, void *host,
                   int64_t bytes);
void location_write(struct worker *worker, struct location to, int64_t at, const void *host,
                    int64_t bytes);
/* Through the host's staging area, unless either lies on the host. */
void location_copy(struct worker *worker, struct location from, struct location to, int64_t bytes);
/* Has the system start on those of the bytes that lie in a file. */
void location_read_ahead(struct location location, int64_t at, int64_t bytes);

#endif
