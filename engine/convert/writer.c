#include "engine/convert/writer.h"

#include <assert.h>
#include <stdio.h>

#include "engine/quant/factoring.h"

enum { RING_BYTES = 2 * WRITER_PIECE_BYTES, MOST_JOBS = 256 };

/* Some rows of the module or, if there are none, its record. */
struct writer_job {
    int module;
    struct quantized_rows rows;
    struct quench_module_result result;
    char fallback[FALLBACK_LENGTH];
    int64_t first_byte; /* that it or a later job needs, counted as writer.reserved is */
};

static enum quench_status carry_out(const struct conversion *conversion, struct writer_job *job,
                                    struct quench_error *error)
{
    const struct output *output = conversion->output;
    const struct recorder *recorder = &conversion->recorder;
    if (job->rows.rows)
        return output->container->write_rows(output, job->module, &job->rows, error);
    job->result.fallback = job->fallback[0] ? job->fallback : NULL;
    return recorder->record(recorder->context, job->module, &job->result, error);
}

/* After a failure the jobs are only taken off the list. */
static void *work(void *context)
{
    struct writer *writer = context;
    pthread_mutex_lock(&writer->lock);
    while (writer->done < writer->given || !writer->closing) {
        if (writer->done == writer->given) {
            pthread_cond_wait(&writer->changed, &writer->lock);
            continue;
        }
        struct quench_error error = writer->failure;
        struct writer_job *job = &writer->jobs[writer->done % MOST_JOBS];
        pthread_mutex_unlock(&writer->lock);
        enum quench_status status =
            error.status == QUENCH_OK ? carry_out(writer->conversion, job, &error) : error.status;
        pthread_mutex_lock(&writer->lock);
        writer->failure = error;
        writer->failure.status = status;
        writer->done++;
        pthread_cond_broadcast(&writer->changed);
    }
    pthread_mutex_unlock(&writer->lock);
    return NULL;
}

void writer_open(struct writer *writer, struct arenas *arenas, const struct conversion *conversion)
{
    struct worker *worker = arenas->worker;
    *writer = (struct writer){worker, conversion, .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER};
    writer->ring = arenas_host(arenas, RING_BYTES);
    writer->jobs = ARENAS_HOST(arenas, struct writer_job, MOST_JOBS);
    if (!worker_ready(worker))
        return;
    writer->started = pthread_create(&writer->thread, NULL, work, writer) == 0;
    if (!writer->started)
        WORKER_FAIL(worker, QUENCH_FAILED,
                    "cannot start a thread to write the output: raise the limit on processes");
}

/* Waits until at most `jobs` are left, none of which needs the ring before `byte`. */
static enum quench_status await(struct writer *writer, int64_t jobs, int64_t byte,
                                struct quench_error *error)
{
    pthread_mutex_lock(&writer->lock);
    while (
        writer->given - writer->done > jobs ||
        (writer->done < writer->given && writer->jobs[writer->done % MOST_JOBS].first_byte < byte))
        pthread_cond_wait(&writer->changed, &writer->lock);
    enum quench_status status = writer->failure.status;
    if (status != QUENCH_OK)
        *error = writer->failure;
    pthread_mutex_unlock(&writer->lock);
    return status;
}

void writer_drain(struct writer *writer)
{
    if (writer && writer->started)
        WORKER_DO(writer->worker, await(writer, 0, 0, writer->worker->error));
}

void writer_close(struct writer *writer)
{
    if (!writer->started)
        return;
    writer_drain(writer);
    pthread_mutex_lock(&writer->lock);
    writer->closing = true;
    pthread_cond_broadcast(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
    pthread_join(writer->thread, NULL);
    pthread_cond_destroy(&writer->changed);
    pthread_mutex_destroy(&writer->lock);
}

/* A piece never wraps around. */
void *writer_reserve(struct writer *writer, int64_t bytes)
{
    assert(bytes <= WRITER_PIECE_BYTES);
    struct worker *worker = writer->worker;
    int64_t first = round_up(writer->reserved, ARENA_ALIGNMENT);
    if (first % RING_BYTES + bytes > RING_BYTES)
        first = round_up(first, RING_BYTES);
    writer->piece_start = first;
    writer->reserved = first + bytes;
    WORKER_DO(worker, await(writer, MOST_JOBS, writer->reserved - RING_BYTES, worker->error));
    return worker_ready(worker) ? writer->ring + first % RING_BYTES : NULL;
}

static void give(struct writer *writer, const struct writer_job *job)
{
    struct worker *worker = writer->worker;
    WORKER_DO(worker, await(writer, MOST_JOBS - 1, 0, worker->error));
    if (!worker_ready(worker))
        return;
    pthread_mutex_lock(&writer->lock);
    writer->jobs[writer->given++ % MOST_JOBS] = *job;
    pthread_cond_broadcast(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
}

void writer_write(struct writer *writer, int module, const struct quantized_rows *rows)
{
    give(writer, &(struct writer_job){module, *rows, .first_byte = writer->piece_start});
}

void writer_record(struct writer *writer, int module, const struct quench_module_result *result)
{
    struct writer_job job = {module, .result = *result, .first_byte = writer->reserved};
    snprintf(job.fallback, sizeof job.fallback, "%s", result->fallback ? result->fallback : "");
    give(writer, &job);
}

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    struct writer *writer = (struct writer *)source->context;
    if (qconfig_scheme(writer->conversion->qconfig, module))
        TRY(await(writer, 0, 0, error));
    return weights_read_rows(source->inner, module, first_row, rows, values, type, error);
}

struct weight_source writer_source(struct writer *writer, const struct weight_source *inner)
{
    return (struct weight_source){inner->model, inner, writer, .read_rows = read_rows};
}
