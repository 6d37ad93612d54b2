/*
 * Only rank 0 touches the output and the database. During a run one of its threads serves the other
 * ranks, which submit the modules that they have quantized, fetch those that they need, and poll
 * for a stop. Modules travel packed, as the output holds them.
 */
#ifndef QUENCH_RUN_RANK0_SERVER_H
#define QUENCH_RUN_RANK0_SERVER_H

#include <pthread.h>
#include <stdatomic.h>

#include "engine/convert/conversion.h"

/* The server on rank 0, and a client on any other. */
struct rank0_server {
    const struct conversion *conversion; /* its output and adapter are the rank's own */
    char *buffer;                        /* RANK0_BUFFER_BYTES */

    /* On rank 0: */
    struct monitor monitor;
    int64_t peak_bytes; /* the most RAM that a client has reported */
    pthread_t thread;
    atomic_bool closing;
};

enum { RANK0_BUFFER_BYTES = 1 << 20 };

/* For rank 0, given the conversion and the monitor. Close it after the team's last agreement. */
enum quench_status rank0_open(struct rank0_server *server, struct quench_error *error);
void rank0_close(struct rank0_server *server);

/* For the other ranks, given the conversion and a buffer. */
enum quench_status rank0_poll(struct quench_error *error);
enum quench_status rank0_fetch(const struct rank0_server *server, int module,
                               struct quench_error *error);
enum quench_status rank0_submit(const struct rank0_server *server, int module,
                                const struct quench_module_result *result,
                                struct quench_error *error);

#endif
