/*
 * A thread that packs, writes and records a worker's modules, in order, while its card goes on.
 * Its first failure sticks, and passes to the worker in the next call here.
 */
#ifndef QUENCH_CONVERT_WRITER_H
#define QUENCH_CONVERT_WRITER_H

#include <pthread.h>

#include "engine/convert/conversion.h"

enum { WRITER_PIECE_BYTES = 64 << 20 };

struct writer {
    struct worker *worker;
    const struct conversion *conversion;
    char *ring; /* room for two of the largest pieces */
    struct writer_job *jobs;
    int64_t piece_start, reserved; /* the last piece, in bytes that have gone through the ring */

    bool started;
    pthread_t thread;
    pthread_mutex_t lock; /* for all below */
    pthread_cond_t changed;
    int64_t given, done; /* jobs */
    bool closing;
    struct quench_error failure;
};

/* `writer` must stay where it is, and be closed whatever happens. */
void writer_open(struct writer *writer, struct arenas *arenas, const struct conversion *conversion);
/* It finishes what it was given, so that a run that is stopped keeps that. */
void writer_close(struct writer *writer);

/* Waits for room for the next piece. NULL unless the worker is ready. */
void *writer_reserve(struct writer *writer, int64_t bytes);
/* `rows` lie in the room that was reserved last. */
void writer_write(struct writer *writer, int module, const struct quantized_rows *rows);
void writer_record(struct writer *writer, int module, const struct quench_module_result *result);
/* Waits until all is done. `writer` may be NULL. */
void writer_drain(struct writer *writer);
/* The same weights, but reading a quantized module first waits for the writer. */
struct weight_source writer_source(struct writer *writer, const struct weight_source *inner);

#endif
