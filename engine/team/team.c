#include "engine/team/team.h"

/* Hands the error of worker `first`, who has failed, to the others. */
static void broadcast_error(struct team *team, int first, const struct quench_error *own,
                            struct quench_error *received)
{
    struct parcel parcels[TEAM_MOST_WORKERS] = {0};
    for (int i = 0; team->rank == first && i < team->size; i++)
        parcels[i] = (struct parcel){.out = own, .out_bytes = sizeof *own};
    parcels[first].in = received;
    parcels[first].in_bytes = sizeof *received;
    team->swap(team, parcels);
}

enum quench_status team_agree(struct team *team, enum quench_status own, struct quench_error *error)
{
    if (team->size == 1 || team->broken)
        return own;
    if (own != QUENCH_OK) {
        team->raise_alarm(team);
        if (team->label)
            error_prefix(error, "%s", team->label);
    }
    enum quench_status statuses[TEAM_MOST_WORKERS] = {QUENCH_OK};
    struct parcel parcels[TEAM_MOST_WORKERS];
    for (int i = 0; i < team->size; i++)
        parcels[i] = (struct parcel){&own, &statuses[i], sizeof own, sizeof own};
    team->swap(team, parcels);

    int first = -1;
    for (int i = team->size - 1; i >= 0; i--)
        first = statuses[i] == QUENCH_OK ? first : i;
    if (first < 0)
        return QUENCH_OK;
    if (team->clear_alarms)
        team->clear_alarms(team, statuses);
    team->broken = true;
    struct quench_error received;
    broadcast_error(team, first, error, &received);
    if (own != QUENCH_OK)
        return own;
    *error = received;
    return statuses[first];
}

bool team_is_alarmed(struct team *team)
{
    return team->size > 1 && team->hears_alarm(team);
}
