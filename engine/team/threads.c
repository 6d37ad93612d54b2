/* A team of threads. Each copies what it is sent out of the sender's memory. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "engine/team/team.h"

struct shared {
    void (*work)(void *context, struct team *team);
    void *context;
    pthread_mutex_t gate; /* held until it is known whether all threads could be started */
    bool complete;
    pthread_barrier_t barrier;
    atomic_bool alarm;
    const struct parcel *posted[TEAM_MOST_WORKERS];
};

struct member {
    struct team team;
    struct shared *shared;
    pthread_t thread;
};

static struct shared *shared_of(struct team *team)
{
    return ((struct member *)team)->shared;
}

static void swap(struct team *team, const struct parcel *parcels)
{
    struct shared *shared = shared_of(team);
    shared->posted[team->rank] = parcels;
    pthread_barrier_wait(&shared->barrier);
    for (int i = 0; i < team->size; i++)
        if (parcels[i].in_bytes)
            memcpy(parcels[i].in, shared->posted[i][team->rank].out, (size_t)parcels[i].in_bytes);
    pthread_barrier_wait(&shared->barrier);
}

static void raise_alarm(struct team *team)
{
    atomic_store(&shared_of(team)->alarm, true);
}

static bool hears_alarm(struct team *team)
{
    return atomic_load(&shared_of(team)->alarm);
}

static void *run_member(void *context)
{
    struct member *member = context;
    struct shared *shared = member->shared;
    pthread_mutex_lock(&shared->gate);
    pthread_mutex_unlock(&shared->gate);
    if (shared->complete)
        shared->work(shared->context, &member->team);
    return NULL;
}

enum quench_status team_of_threads(int size, void (*work)(void *context, struct team *team),
                                   void *context, struct quench_error *error)
{
    struct shared shared = {work, context, .gate = PTHREAD_MUTEX_INITIALIZER};
    struct member members[TEAM_MOST_WORKERS] = {{.shared = &shared}};
    for (int i = 0; i < size; i++)
        members[i] = (struct member){
            {i, size, .swap = swap, .raise_alarm = raise_alarm, .hears_alarm = hears_alarm},
            .shared = &shared};
    pthread_barrier_init(&shared.barrier, NULL, (unsigned)size);

    pthread_mutex_lock(&shared.gate);
    int started = 1;
    while (started < size &&
           pthread_create(&members[started].thread, NULL, run_member, &members[started]) == 0)
        started++;
    shared.complete = started == size;
    pthread_mutex_unlock(&shared.gate);

    run_member(&members[0]);
    for (int i = 1; i < started; i++)
        pthread_join(members[i].thread, NULL);
    pthread_barrier_destroy(&shared.barrier);
    if (!shared.complete)
        return FAIL(error, QUENCH_FAILED, "cannot start %d workers: name fewer devices", size);
    return QUENCH_OK;
}
