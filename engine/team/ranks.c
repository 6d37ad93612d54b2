#include "engine/team/ranks.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/base/numbers.h"
#include "engine/team/wire.h"

static struct ranks ranks = {.size = 1, .on_machine = 1, .on_cores = 1};

/* What each rank tells the others of itself. */
struct rank_info {
    char version[16], host[64];
    cpu_set_t cores;
};

static long first_set(const char *const *names, int count, long otherwise)
{
    for (int i = 0; i < count; i++) {
        const char *value = getenv(names[i]);
        if (value)
            return strtol(value, NULL, 10);
    }
    return otherwise;
}

/*
 * Slurm sets its variable only under srun, so a batch script's own commands run alone. So do those
 * typed in the shell of `srun --pty`, whose other tasks never start quench.
 */
static long launched_processes(void)
{
    const char *const names[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    bool in_shell = getenv("SLURM_PTY_PORT") != NULL;
    const char *alone = getenv("QUENCH_ALONE");
    return alone && alone[0] ? 1 : first_set(names, COUNT_OF(names) - in_shell, 1);
}

/* Known even where MPI cannot start, so that only one process tells of that. */
static int launched_rank(void)
{
    const char *const names[] = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"};
    return (int)first_set(names, COUNT_OF(names), 0);
}

static struct rank_info own_info(void)
{
    struct rank_info own = {.version = PACKAGE_VERSION};
    gethostname(own.host, sizeof own.host - 1);
    sched_getaffinity(0, sizeof own.cores, &own.cores);
    return own;
}

static enum quench_status exchange_info(struct quench_error *error)
{
    struct rank_info own = own_info(), all[TEAM_MOST_WORKERS] = {0};
    ranks_gather(&own, all, sizeof own);
    memcpy(ranks.host, own.host, sizeof ranks.host);
    snprintf(ranks.label, sizeof ranks.label, "rank %d on %s", ranks.rank, own.host);
    for (int i = 0; i < ranks.size; i++) {
        if (strcmp(all[i].version, own.version) != 0)
            return FAIL_INPUT(error, "%s has quench %s, and %s has %s: install one version on both",
                              own.host, own.version, all[i].host, all[i].version);
        if (i == ranks.rank || strcmp(all[i].host, own.host) != 0)
            continue;
        cpu_set_t common;
        CPU_AND(&common, &own.cores, &all[i].cores);
        ranks.on_machine++;
        ranks.on_cores += CPU_COUNT(&common) > 0;
    }
    return QUENCH_OK;
}

static enum quench_status check_size(long launched, struct quench_error *error)
{
    if (ranks.size != launched)
        return FAIL_INPUT(error,
                          "%ld processes were started, but Open MPI sees %d: use its own mpirun or "
                          "srun --mpi=pmix, or set QUENCH_ALONE=1 if each is to work by itself",
                          launched, ranks.size);
    if (ranks.size > TEAM_MOST_WORKERS)
        return FAIL_INPUT(error, "a team has at most %d ranks: start fewer, with more cores each",
                          TEAM_MOST_WORKERS);
    return QUENCH_OK;
}

enum quench_status ranks_join(struct quench_error *error)
{
    long launched = launched_processes();
    int rank, size;
    if (launched <= 1)
        return QUENCH_OK;
    ranks.rank = launched_rank();
    TRY(wire_open(&rank, &size, error));
    ranks.rank = size == launched ? rank : ranks.rank;
    ranks.size = size;
    enum quench_status status = check_size(launched, error);
    if (status == QUENCH_OK)
        status = exchange_info(error);
    if (status != QUENCH_OK) {
        wire_close();
        ranks.size = 1;
    }
    return status;
}

void ranks_leave(void)
{
    if (ranks.size > 1)
        wire_close();
}

void ranks_abandon(void)
{
    ranks.size = 1;
}

void ranks_gather(const void *own, void *all, int64_t bytes)
{
    struct parcel parcels[TEAM_MOST_WORKERS];
    for (int i = 0; i < ranks.size; i++)
        parcels[i] = (struct parcel){own, (char *)all + i * bytes, bytes, bytes};
    wire_swap(parcels, ranks.size);
}

void ranks_barrier(void)
{
    char received[TEAM_MOST_WORKERS];
    ranks_gather(".", received, 1);
}

const struct ranks *ranks_here(void)
{
    return &ranks;
}

static void swap(struct team *team, const struct parcel *parcels)
{
    wire_swap(parcels, team->size);
}

static void raise_alarm(struct team *team)
{
    for (int i = 0; i < team->size; i++)
        if (i != team->rank)
            wire_ring(i, CHANNEL_ALARM);
}

static bool hears_alarm(struct team *team)
{
    (void)team;
    return wire_probe(CHANNEL_ALARM) >= 0;
}

/* Each rank hears the others before it waits to have been heard. */
static void clear_alarms(struct team *team, const enum quench_status *statuses)
{
    for (int i = 0; i < team->size; i++)
        if (i != team->rank && statuses[i] != QUENCH_OK)
            wire_receive(i, CHANNEL_ALARM, &(char){0}, 1);
    wire_await_rings();
}

struct team ranks_team(void)
{
    return (struct team){.rank = ranks.rank,
                         .size = ranks.size,
                         .label = ranks.rank ? ranks.label : NULL,
                         .swap = swap,
                         .raise_alarm = raise_alarm,
                         .hears_alarm = hears_alarm,
                         .clear_alarms = clear_alarms};
}
