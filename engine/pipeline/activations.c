#include "engine/pipeline/activations.h"

#include <assert.h>
#include <stddef.h>

struct activations activations_open(struct pipeline *pipeline, struct arenas *arenas,
                                    enum element type, int64_t columns, bool pooled, bool spill)
{
    struct activations self = {&pipeline->worker,
                               pooled ? pipeline->partition.all_tokens : pipeline->setup.tokens,
                               .first_token = pooled ? 0 : pipeline->partition.first_token};
    int64_t held = spill ? pipeline->capacity : self.rows;
    self.held = arenas_matrix(arenas, QUENCH_USE_ACTIVATIONS, type, held, columns);
    if (held < self.rows) {
        self.file = &pipeline->scratch;
        self.offset = arenas->scratch_bytes;
        arenas->scratch_bytes += round_up(self.rows * activations_row_bytes(&self), 4 * KIB);
    }
    return self;
}

struct activations activations_part(const struct activations *activations, int64_t first,
                                    int64_t count)
{
    struct activations part = *activations;
    part.rows = count;
    part.first_token += first;
    if (activations->file)
        part.offset += first * activations_row_bytes(activations);
    else
        part.held = matrix_rows(activations->held, first, count);
    return part;
}

struct location activations_location(const struct activations *activations)
{
    return (struct location){activations->file, activations->offset,
                             .device = activations->held.data};
}

int64_t activations_row_bytes(const struct activations *activations)
{
    return activations->held.columns * element_bytes(activations->held.type);
}

void activations_count_transfers(const struct activations *activations, int transfers)
{
    if (activations->file)
        activations->worker->cost.disk_bytes_per_token +=
            (double)(transfers * activations_row_bytes(activations));
}

static int64_t offset_of(const struct activations *activations, int64_t row)
{
    return activations->offset + row * activations_row_bytes(activations);
}

struct matrix activations_window(const struct activations *activations, int64_t first,
                                 int64_t count)
{
    assert(first >= 0 && first + count <= activations->rows && count <= activations->held.rows);
    return matrix_rows(activations->held, activations->file ? 0 : first, count);
}

struct matrix activations_load(const struct activations *activations, int64_t first, int64_t count)
{
    struct matrix rows = activations_window(activations, first, count);
    if (activations->file) {
        int64_t bytes = count * activations_row_bytes(activations),
                offset = offset_of(activations, first);
        location_copy(activations->worker, (struct location){activations->file, .offset = offset},
                      (struct location){.device = rows.data}, bytes);
        file_read_ahead(activations->file, offset + bytes, bytes);
    }
    return rows;
}

/* The system writes the pages out in the background, or never, if it has the RAM to spare. */
void activations_store(const struct activations *activations, int64_t first, int64_t count)
{
    if (activations->file)
        location_copy(activations->worker, (struct location){.device = activations->held.data},
                      (struct location){activations->file, .offset = offset_of(activations, first)},
                      count * activations_row_bytes(activations));
}

void activations_clear(const struct activations *activations)
{
    struct worker *worker = activations->worker;
    int64_t held = activations->held.rows;
    if (!worker_ready(worker))
        return;
    worker->device->clear(worker->device, activations->held.data,
                          held * activations_row_bytes(activations));
    for (int64_t first = 0; first < activations->rows; first += held)
        activations_store(activations, first, min64(held, activations->rows - first));
}

/* How many of the tokens, from the first on, are consecutive. */
static int64_t run_length(const int32_t *tokens, int64_t count)
{
    int64_t length = 1;
    while (length < count && tokens[length] == tokens[0] + length)
        length++;
    return length;
}

void activations_prefetch(const struct activations *activations, const int32_t *tokens,
                          int64_t count)
{
    for (int64_t i = 0, length; activations->file && i < count; i += length) {
        length = run_length(tokens + i, count - i);
        file_read_ahead(activations->file, offset_of(activations, tokens[i]),
                        length * activations_row_bytes(activations));
    }
}

/* Moves scattered rows between the file and the host's staging area, where they lie together. */
static void move_staged(const struct activations *activations, const int32_t *tokens, int64_t count,
                        bool to_file)
{
    struct worker *worker = activations->worker;
    int64_t row_bytes = activations_row_bytes(activations);
    for (int64_t i = 0, length; i < count; i += length) {
        length = run_length(tokens + i, count - i);
        char *rows = (char *)worker->host_staging + i * row_bytes;
        int64_t offset = offset_of(activations, tokens[i]), bytes = length * row_bytes;
        WORKER_DO(worker, to_file
                              ? file_write(activations->file, offset, rows, bytes, worker->error)
                              : file_read(activations->file, offset, rows, bytes, worker->error));
    }
}

/* Moves the listed rows between the file and the first rows of the window, and returns those. */
static struct matrix move_listed(const struct activations *activations, struct token_list list,
                                 bool to_file)
{
    struct worker *worker = activations->worker;
    struct device *device = worker->device;
    int64_t row_bytes = activations_row_bytes(activations),
            step = worker->staging_bytes / row_bytes;
    for (int64_t first = 0; first < list.count; first += step) {
        int64_t count = min64(step, list.count - first);
        struct buffer rows = buffer_at(activations->held.data, first * row_bytes);
        if (to_file)
            device->download(device, worker->host_staging, rows, count * row_bytes);
        move_staged(activations, list.tokens + first, count, to_file);
        if (!to_file)
            device->upload(device, rows, worker->host_staging, count * row_bytes);
    }
    return matrix_rows(activations->held, 0, list.count);
}

void activations_gather(const struct activations *activations, struct token_list list,
                        struct buffer scales, struct matrix out)
{
    struct gather_op op = {.out = out, .in = activations->held, .row_scales = scales};
    if (activations->file)
        op.in = move_listed(activations, list, false);
    else
        op.rows = list.on_device;
    activations->worker->device->gather(activations->worker->device, &op);
}

void activations_combine(const struct activations *activations, struct token_list list,
                         struct matrix in)
{
    struct device *device = activations->worker->device;
    if (!activations->file) {
        DEVICE_RUN(device, combine, .out = activations->held, .in = in, .rows = list.on_device);
        return;
    }
    DEVICE_RUN(device, combine, .out = move_listed(activations, list, false), .in = in);
    move_listed(activations, list, true);
}
