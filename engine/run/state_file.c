#include "engine/run/state_file.h"

#include <math.h>
#include <stdlib.h>

#include "engine/audit/checksum.h"
#include "engine/base/hash.h"
#include "engine/base/string.h"
#include "engine/base/system.h"
#include "engine/run/commit.h"

/* Change this with the header or the parts of any snapshot. Other versions are then passed over. */
static const uint64_t FORMAT = UINT64_C(0x34746174736e6571); /* "qenstat4" */
static const double GUESSED_BYTES_PER_SECOND = 5e8;
static const double LEAST_SECONDS_BETWEEN = 5;

struct header {
    uint64_t format, key;
    struct resume_point resume_point;
    int64_t bytes;
    uint64_t checksum; /* of the resume point and the parts */
};

static enum quench_status open_file(const char *folder, const char *name, enum file_mode mode,
                                    struct file *file, struct quench_error *error)
{
    char *path = string_format("%s/%s", folder, name);
    enum quench_status status = path ? file_open(file, path, mode, error) : FAIL_MEMORY(error);
    free(path);
    return status;
}

static enum quench_status checksum_of(const struct run_context *ctx, const struct file *file,
                                      const struct header *header, uint64_t *checksum,
                                      struct quench_error *error)
{
    *checksum = hash_bytes(0, &header->resume_point, sizeof header->resume_point);
    return checksum_fold(file, (struct piece){sizeof *header, header->bytes}, ctx->transfer, NULL,
                         0, checksum, error);
}

struct resume_point state_file_resume_point(const struct run_context *ctx)
{
    struct quench_error ignored;
    struct file file = {0};
    struct header header;
    uint64_t checksum;
    bool sound = open_file(ctx->partial.folder, "state", FILE_READ, &file, &ignored) == QUENCH_OK &&
                 file_read(&file, 0, &header, sizeof header, &ignored) == QUENCH_OK &&
                 header.format == FORMAT && header.key == ctx->key &&
                 conversion_can_start_at(&ctx->conversion, header.resume_point) &&
                 checksum_of(ctx, &file, &header, &checksum, &ignored) == QUENCH_OK &&
                 checksum == header.checksum;
    file_close(&file);
    return sound ? header.resume_point : (struct resume_point){0};
}

void state_file_restore(const char *folder, const struct snapshot *snapshot)
{
    struct worker *worker = &snapshot->pipeline->worker;
    struct file file = {0};
    WORKER_DO(worker, open_file(folder, "state", FILE_READ, &file, worker->error));
    if (worker_ready(worker))
        snapshot_read(snapshot, &file, sizeof(struct header));
    file_close(&file);
}

/* Under another name first, so that the last snapshot is never overwritten. */
static void save(struct run_context *ctx, const struct snapshot *snapshot)
{
    struct worker *worker = &snapshot->pipeline->worker;
    struct quench_error *error = worker->error, ignored;
    struct header header = {FORMAT, ctx->key, snapshot->resume_point, snapshot->bytes, 0};
    struct file file = {0};
    char *path = partial_path(&ctx->partial, "state");
    WORKER_DO(worker, path ? open_file(ctx->partial.folder, "state.new", FILE_UPDATE, &file, error)
                           : FAIL_MEMORY(error));
    if (worker_ready(worker)) {
        snapshot_write(snapshot, &file, sizeof header);
        WORKER_DO(worker, checksum_of(ctx, &file, &header, &header.checksum, error));
        WORKER_DO(worker, file_write(&file, 0, &header, sizeof header, error));
        WORKER_DO(worker, file_sync(&file, error));
        WORKER_DO(worker, path_rename(file.path, path, error));
        if (!worker_ready(worker))
            path_remove(file.path, &ignored);
    }
    file_close(&file);
    free(path);
}

bool state_file_is_due(void *context, const struct snapshot *snapshot)
{
    const struct run_context *ctx = context;
    const struct periodic *periodic = &ctx->snapshot;
    struct periodic expected = {periodic->done_at,
                                (double)snapshot->bytes / GUESSED_BYTES_PER_SECOND};
    return periodic_is_due(ctx, periodic->cost > 0 ? periodic : &expected, LEAST_SECONDS_BETWEEN,
                           INFINITY);
}

/* The other workers are waiting to send their parts, so none of them is committing. */
void state_file_save(void *context, const struct snapshot *snapshot)
{
    struct run_context *ctx = context;
    struct worker *worker = &snapshot->pipeline->worker;
    struct periodic *periodic = &ctx->snapshot;
    WORKER_DO(worker, commit_now(ctx, worker->error));
    WORKER_DO(worker, commit_tick(ctx, "saving states", worker->error));
    double start = system_seconds();
    if (worker_ready(worker))
        save(ctx, snapshot);
    periodic->done_at = system_seconds();
    periodic->cost = periodic->done_at - start;
}
