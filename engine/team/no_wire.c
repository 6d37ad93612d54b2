/* Takes the place of wire.c in a build without MPI. Since it never opens, no other call comes. */
#include <stdlib.h>

#include "engine/team/wire.h"

enum quench_status wire_open(int *rank, int *size, struct quench_error *error)
{
    *rank = *size = 0;
    return FAIL_INPUT(error, "this build of quench has no MPI, and was started as several ranks: "
                             "start one process, or install libopenmpi-dev and build again");
}

void wire_close(void)
{
    abort();
}

void wire_send(int to, enum channel channel, const void *data, int64_t bytes)
{
    (void)to, (void)channel, (void)data, (void)bytes;
    abort();
}

void wire_receive(int from, enum channel channel, void *data, int64_t bytes)
{
    (void)from, (void)channel, (void)data, (void)bytes;
    abort();
}

void wire_ring(int to, enum channel channel)
{
    (void)to, (void)channel;
    abort();
}

void wire_await_rings(void)
{
    abort();
}

void wire_swap(const struct parcel *parcels, int size)
{
    (void)parcels, (void)size;
    abort();
}

int wire_probe(enum channel channel)
{
    (void)channel;
    abort();
}

void wire_back_off(double waiting_since)
{
    (void)waiting_since;
    abort();
}
