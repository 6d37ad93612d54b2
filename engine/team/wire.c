#include "engine/team/wire.h"

#include <dlfcn.h>
#include <math.h>
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <time.h>

#include "engine/base/numbers.h"
#include "engine/base/system.h"

/* Open MPI 3 to 5. Its handles are addresses of the library's objects. */
static const char LIBRARY[] = "libmpi.so.40";

#define MPI_FUNCTIONS(X)                                                                           \
    X(Init_thread)                                                                                 \
    X(Finalize) X(Comm_rank) X(Comm_size) X(Isend) X(Issend) X(Irecv) X(Iprobe) X(Testall)

static struct library {
#define DECLARE(name) __typeof__(MPI_##name) *(name);
    MPI_FUNCTIONS(DECLARE)
    MPI_Comm world;
    MPI_Datatype byte;
} mpi;

static const struct {
    const char *name;
    void *place;
} symbols[] = {
#define SYMBOL(name) {"MPI_" #name, (void *)&mpi.name},
    {"ompi_mpi_comm_world", (void *)&mpi.world},
    {"ompi_mpi_byte", (void *)&mpi.byte},
    MPI_FUNCTIONS(SYMBOL)};

/* No call blocks, so threads can take turns, which every transport supports. */
static pthread_mutex_t mpi_lock = PTHREAD_MUTEX_INITIALIZER;
#define LOCKED(call) (pthread_mutex_lock(&mpi_lock), (call), pthread_mutex_unlock(&mpi_lock))

/* MPI counts bytes in an int. */
static const int64_t LONGEST_MESSAGE = GIB;
static const double SECONDS_AWAKE = 2e-4, LONGEST_SLEEP = 2e-3;

enum quench_status wire_open(int *rank, int *size, struct quench_error *error)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL); /* its plug-ins need its symbols */
    bool whole = library != NULL;
    for (int i = 0; whole && i < COUNT_OF(symbols); i++)
        whole = (*(void **)symbols[i].place = dlsym(library, symbols[i].name)) != NULL;
    if (!whole)
        return FAIL_INPUT(error,
                          "several ranks need Open MPI, which cannot be loaded (%s): install it, "
                          "or start one process",
                          dlerror());
    int provided = 0;
    mpi.Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    mpi.Comm_rank(mpi.world, rank);
    mpi.Comm_size(mpi.world, size);
    if (provided >= MPI_THREAD_SERIALIZED)
        return QUENCH_OK;
    wire_close();
    return FAIL_INPUT(error, "this Open MPI does not support threads: use another build of it");
}

void wire_close(void)
{
    mpi.Finalize();
}

/* MPI's own waits spin, and would take a core from the ranks that still compute. */
void wire_back_off(double waiting_since)
{
    double waited = system_seconds() - waiting_since;
    if (waited < SECONDS_AWAKE)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * fmin(waited / 8, LONGEST_SLEEP))},
                  NULL);
}

static void await(MPI_Request *requests, int count)
{
    double since = system_seconds();
    for (int done = 0;; wire_back_off(since)) {
        LOCKED(mpi.Testall(count, requests, &done, MPI_STATUSES_IGNORE));
        if (done)
            return;
    }
}

void wire_send(int to, enum channel channel, const void *data, int64_t bytes)
{
    for (int64_t done = 0; done < bytes; done += LONGEST_MESSAGE) {
        MPI_Request request;
        LOCKED(mpi.Isend((const char *)data + done, (int)min64(bytes - done, LONGEST_MESSAGE),
                         mpi.byte, to, channel, mpi.world, &request));
        await(&request, 1);
    }
}

void wire_receive(int from, enum channel channel, void *data, int64_t bytes)
{
    for (int64_t done = 0; done < bytes; done += LONGEST_MESSAGE) {
        MPI_Request request;
        LOCKED(mpi.Irecv((char *)data + done, (int)min64(bytes - done, LONGEST_MESSAGE), mpi.byte,
                         from, channel, mpi.world, &request));
        await(&request, 1);
    }
}

static MPI_Request rings[TEAM_MOST_WORKERS];
static int ring_count;

/* Synchronous, so that it behaves alike whether or not a transport buffers short messages. */
void wire_ring(int to, enum channel channel)
{
    LOCKED(mpi.Issend("!", 1, mpi.byte, to, channel, mpi.world, &rings[ring_count++]));
}

void wire_await_rings(void)
{
    await(rings, ring_count);
    ring_count = 0;
}

void wire_swap(const struct parcel *parcels, int size)
{
    MPI_Request requests[2 * TEAM_MOST_WORKERS];
    int count = 0;
    for (int i = 0; i < size; i++)
        if (parcels[i].in_bytes)
            LOCKED(mpi.Irecv(parcels[i].in, (int)parcels[i].in_bytes, mpi.byte, i, CHANNEL_SWAP,
                             mpi.world, &requests[count++]));
    for (int i = 0; i < size; i++)
        if (parcels[i].out_bytes)
            LOCKED(mpi.Isend(parcels[i].out, (int)parcels[i].out_bytes, mpi.byte, i, CHANNEL_SWAP,
                             mpi.world, &requests[count++]));
    await(requests, count);
}

/* A probe that finds nothing lets MPI take in what has arrived, so a second one may find it. */
int wire_probe(enum channel channel)
{
    MPI_Status status;
    int found = 0;
    for (int look = 0; look < 2 && !found; look++)
        LOCKED(mpi.Iprobe(MPI_ANY_SOURCE, channel, mpi.world, &found, &status));
    return found ? status.MPI_SOURCE : -1;
}
