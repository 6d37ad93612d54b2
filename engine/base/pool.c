#include "engine/base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "engine/base/memory.h"

/* Rounds come in quick succession, and waking a sleeper costs more than a short wait. */
enum { POLLS_BEFORE_SLEEP = 400 };

/* Less than a huge page, so that only the part that is touched becomes resident. */
enum { STACK_BYTES = 1 << 20 };

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_int round;   /* flips to start the helpers */
    atomic_int working; /* helpers still in this round */
    atomic_int named;   /* thread numbers given out */
    atomic_llong next;
    int64_t count;
    pool_task *task; /* NULL tells the helpers to end */
    void *context;
    int helper_count;
    pthread_t *helpers;
};

static void wait_for(struct pool *pool, atomic_int *value, int wanted)
{
    for (int poll = 0; poll < POLLS_BEFORE_SLEEP; poll++) {
        if (atomic_load(value) == wanted)
            return;
        sched_yield();
    }
    pthread_mutex_lock(&pool->lock);
    while (atomic_load(value) != wanted)
        pthread_cond_wait(&pool->changed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

static void wake_all(struct pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

static void take_tasks(struct pool *pool, int thread)
{
    for (int64_t task; (task = atomic_fetch_add(&pool->next, 1)) < pool->count;)
        pool->task(pool->context, task, thread);
}

static void *work_rounds(void *argument)
{
    struct pool *pool = argument;
    int thread = atomic_fetch_add(&pool->named, 1) + 1;
    for (int round = 1;; round = !round) {
        wait_for(pool, &pool->round, round);
        if (!pool->task)
            return NULL;
        take_tasks(pool, thread);
        if (atomic_fetch_sub(&pool->working, 1) == 1)
            wake_all(pool);
    }
}

static void start_round(struct pool *pool, int64_t count, pool_task *task, void *context)
{
    pool->count = count;
    pool->task = task;
    pool->context = context;
    atomic_store(&pool->next, 0);
    atomic_store(&pool->working, pool->helper_count);
    atomic_fetch_xor(&pool->round, 1);
    wake_all(pool);
}

void pool_run(struct pool *pool, int64_t count, pool_task *task, void *context)
{
    if (count <= 1 || pool_threads(pool) == 1) {
        for (int64_t i = 0; i < count; i++)
            task(context, i, 0);
        return;
    }
    start_round(pool, count, task, context);
    take_tasks(pool, 0);
    wait_for(pool, &pool->working, 0);
}

enum quench_status pool_open(int threads, struct pool **result, struct quench_error *error)
{
    struct pool *pool = NEW(struct pool, 1);
    if (!pool)
        return FAIL_MEMORY(error);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);
    pool->helpers = NEW(pthread_t, threads);
    bool started = pool->helpers != NULL;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (started && pool->helper_count < threads - 1) {
        started =
            pthread_create(&pool->helpers[pool->helper_count], &attributes, work_rounds, pool) == 0;
        pool->helper_count += started;
    }
    pthread_attr_destroy(&attributes);
    if (!started) {
        pool_close(pool);
        return FAIL(error, QUENCH_FAILED, "cannot start %d threads: lower --threads", threads);
    }
    *result = pool;
    return QUENCH_OK;
}

void pool_close(struct pool *pool)
{
    if (!pool)
        return;
    start_round(pool, 0, NULL, NULL);
    for (int i = 0; i < pool->helper_count; i++)
        pthread_join(pool->helpers[i], NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool->helpers);
    free(pool);
}

int pool_threads(const struct pool *pool)
{
    return pool ? pool->helper_count + 1 : 1;
}
