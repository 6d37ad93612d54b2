/*
 * One device, and transfers to and from it. The first failure sticks, and later transfers do
 * nothing, so that code built on a worker reads straight through and is checked at its end.
 */
#ifndef QUENCH_WORKER_WORKER_H
#define QUENCH_WORKER_WORKER_H

#include "engine/base/file.h"
#include "engine/model/weights.h"
#include "kernels/kernels.h"

/* The work that the buffers laid out since the last phase stand for, for predicting time. */
struct token_cost {
    double flops_per_token, host_flops_per_token;
    double values_per_token; /* that pass through norms, activations and the like */
    double bus_bytes_per_token, disk_bytes_per_token;
    double weights_once, weights_per_batch;
};

struct worker {
    struct device *device;    /* NULL while buffers are only being counted */
    struct workload workload; /* raised by whoever lays out buffers for an operation */
    struct token_cost cost;
    int64_t device_limit, host_limit;

    uint64_t lacks,
        ran_on_host;     /* OPERATION_BITs: its backend's, and those of them that were used */
    struct worker *host; /* the CPU, for those; its buffers lie in this worker's host arena */

    /* Transfers go through these two, of staging_bytes each. */
    void *host_staging;
    struct buffer staging;
    int64_t staging_bytes;

    enum quench_status status;
    struct quench_error *error;
};

/* Whether there is a device and nothing has failed. */
static inline bool worker_ready(const struct worker *worker)
{
    return worker->device && worker->status == QUENCH_OK;
}

/* Makes a call that returns a status and takes worker->error, unless something has failed. */
#define WORKER_DO(worker, call)                                                                    \
    ((void)((worker)->status == QUENCH_OK && ((worker)->status = (call))))
#define WORKER_FAIL(worker, status, ...)                                                           \
    WORKER_DO(worker, FAIL((worker)->error, status, __VA_ARGS__))

/* Waits for the device. One that has failed downloads zeros, so call this before trusting any. */
void worker_finish(struct worker *worker);
/* Takes on a failure that the device knows of, without waiting. After a download that is any. */
void worker_poll(struct worker *worker);
/* A download that is complete after worker_finish, which must come while `host` still lives. */
void worker_fetch(struct worker *worker, void *host, struct buffer from, int64_t bytes);
/*
 * Fills `to` with a module's rows from `first_row` on, converted to its type. Returns whether they
 * had that type already.
 */
bool worker_load_rows(struct worker *worker, const struct weight_source *source, int module,
                      int64_t first_row, struct matrix to);
/* to = scale * the rows, of `type`, that wait in the host's staging area. */
void worker_upload_staged(struct worker *worker, enum element type, float scale, struct matrix to);
/*
 * Each row's squared norm, in the host's staging area, which holds a float for each row of a batch.
 */
float *worker_row_squares(struct worker *worker, struct matrix rows);

#endif
