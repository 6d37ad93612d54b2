/* A pool of threads that runs numbered tasks. Results must not depend on who runs which. */
#ifndef QUENCH_BASE_POOL_H
#define QUENCH_BASE_POOL_H

#include "engine/base/error.h"

struct pool;

/* `thread` is below pool_threads(), and no two tasks with the same one run at once. */
typedef void pool_task(void *context, int64_t task, int thread);

/* The caller of pool_run counts as one of the threads. A NULL pool is that thread alone. */
enum quench_status pool_open(int threads, struct pool **result, struct quench_error *error);
void pool_close(struct pool *pool);
int pool_threads(const struct pool *pool);

/* Runs tasks 0 to count - 1, handed out in order, and returns when all are done. Not reentrant. */
void pool_run(struct pool *pool, int64_t count, pool_task *task, void *context);

#endif
