/*
 * Messages between the processes that a launcher started, over Open MPI. The library is loaded only
 * by wire_open. Any thread may send and receive, and one that waits sleeps. A process that dies
 * takes the others with it, by the launcher's doing, so no call but the first can fail.
 */
#ifndef QUENCH_TEAM_WIRE_H
#define QUENCH_TEAM_WIRE_H

#include "engine/team/team.h"

/* Messages from one rank on one channel arrive in order. */
enum channel { CHANNEL_SWAP, CHANNEL_ALARM, CHANNEL_JOB_MESSAGE, CHANNEL_REQUEST, CHANNEL_RANK0 };

enum quench_status wire_open(int *rank, int *size, struct quench_error *error);
void wire_close(void);

void wire_send(int to, enum channel channel, const void *data, int64_t bytes);
void wire_receive(int from, enum channel channel, void *data, int64_t bytes);
/* Starts to send one byte, at most once to each rank before the wait for all to be received. */
void wire_ring(int to, enum channel channel);
void wire_await_rings(void);
/* As a team's swap. */
void wire_swap(const struct parcel *parcels, int size);
/* A rank whose message waits on the channel, or -1. */
int wire_probe(enum channel channel);
/* Sleeps between two polls, the longer the longer the wait has lasted. */
void wire_back_off(double waiting_since);

#endif
