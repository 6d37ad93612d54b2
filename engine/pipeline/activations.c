#include "engine/pipeline/activations.h"

#include <assert.h>
#include <string.h>

struct activations activations_open(struct pipeline *pipeline, struct arenas *arenas,
                                    enum element type, int64_t columns, bool pooled, int share)
{
    const struct strategy *strategy = &pipeline->setup.strategy;
    int64_t rows = pooled ? pipeline->partition.all_tokens : pipeline->setup.tokens;
    struct activations self = {&pipeline->worker, rows,
                               .first_token = pooled ? 0 : pipeline->partition.first_token};
    int64_t held = rows * share / SHARES, row_bytes = columns * element_bytes(type);
    bool spill = held + pipeline->capacity < rows;
    struct matrix both = arenas_matrix(arenas, QUENCH_USE_ACTIVATIONS, type,
                                       spill ? held + pipeline->capacity : rows, columns);
    self.held = matrix_rows(both, 0, spill ? held : rows);
    self.window = matrix_rows(both, self.held.rows, both.rows - self.held.rows);
    self.location = (struct location){.device = both.data};
    if (!spill)
        return self;
    int64_t in_ram = divide_up((rows - held) * strategy->in_ram, SHARES);
    if (in_ram) {
        self.location.host = arenas_host(arenas, in_ram * row_bytes);
        self.location.host_from = held * row_bytes;
    }
    if (held + in_ram < rows) {
        self.location.file = &pipeline->scratch;
        self.location.file_from = (held + in_ram) * row_bytes;
        self.location.offset = arenas->scratch_bytes;
        arenas->scratch_bytes += round_up((rows - held - in_ram) * row_bytes, 4 * KIB);
    }
    return self;
}

void activations_keep_recent(struct activations *activations, struct arenas *arenas, int64_t rows,
                             int gathers)
{
    if (!activations->window.rows)
        return;
    activations->recent = arenas_matrix(arenas, QUENCH_USE_ACTIVATIONS, activations->held.type,
                                        rows, activations->held.columns);
    activations->recent_tokens = ARENAS_HOST(arenas, int32_t, rows);
    activations->gathers = gathers;
    if (worker_ready(activations->worker))
        memset(activations->recent_tokens, 0xff, (size_t)rows * sizeof(int32_t));
}

struct activations activations_part(const struct activations *activations, int64_t first,
                                    int64_t count)
{
    struct activations part = *activations;
    int64_t skipped = min64(first, part.held.rows);
    part.rows = count;
    part.first_token += first;
    part.recent.rows = first ? 0 : part.recent.rows; /* its tokens have other numbers */
    part.held = matrix_rows(part.held, skipped, min64(count, part.held.rows - skipped));
    part.location = location_after(part.location, first * activations_row_bytes(activations));
    return part;
}

int64_t activations_row_bytes(const struct activations *activations)
{
    return activations->held.columns * element_bytes(activations->held.type);
}

static void count_transfers(const struct activations *activations, double transfers)
{
    struct token_cost *cost = &activations->worker->cost;
    const struct location *location = &activations->location;
    int64_t row_bytes = activations_row_bytes(activations), all = activations->rows * row_bytes;
    int64_t in_file = location->file ? all - min64(max64(location->file_from, 0), all) : 0;
    int64_t in_ram = all - activations->held.rows * row_bytes - in_file;
    double rate = transfers / (double)max64(activations->rows, 1);
    cost->bus_bytes_per_token += rate * (double)in_ram;
    cost->disk_bytes_per_token += rate * (double)in_file;
}

void activations_count_transfers(const struct activations *activations, int transfers)
{
    count_transfers(activations, transfers);
}

void activations_count_gather(const struct activations *activations)
{
    count_transfers(activations, activations->recent.rows ? 1.0 / activations->gathers : 1);
}

/* A batch that is only partly so goes through the window as a whole. */
static bool is_held(const struct activations *activations, int64_t first, int64_t count)
{
    return first + count <= activations->held.rows;
}

static struct location location_of(const struct activations *activations, int64_t row)
{
    return location_after(activations->location, row * activations_row_bytes(activations));
}

struct matrix activations_window(const struct activations *activations, int64_t first,
                                 int64_t count)
{
    assert(first >= 0 && first + count <= activations->rows);
    if (is_held(activations, first, count))
        return matrix_rows(activations->held, first, count);
    assert(count <= activations->window.rows);
    return matrix_rows(activations->window, 0, count);
}

struct matrix activations_load(const struct activations *activations, int64_t first, int64_t count)
{
    struct matrix rows = activations_window(activations, first, count);
    if (!is_held(activations, first, count)) {
        struct location from = location_of(activations, first);
        int64_t bytes = count * activations_row_bytes(activations);
        location_copy(activations->worker, from, (struct location){.device = rows.data}, bytes);
        location_read_ahead(from, bytes, bytes);
    }
    return rows;
}

/* The system writes a file's pages out in the background, or never, if it has the RAM to spare. */
void activations_store(const struct activations *activations, int64_t first, int64_t count)
{
    if (!is_held(activations, first, count))
        location_copy(activations->worker, (struct location){.device = activations->window.data},
                      location_of(activations, first), count * activations_row_bytes(activations));
}

void activations_clear(const struct activations *activations)
{
    struct device *device = activations->worker->device;
    int64_t row_bytes = activations_row_bytes(activations), step = activations->window.rows;
    if (!worker_ready(activations->worker))
        return;
    device->clear(device, activations->held.data, activations->held.rows * row_bytes);
    if (step)
        device->clear(device, activations->window.data, step * row_bytes);
    for (int64_t first = activations->held.rows; first < activations->rows; first += step)
        activations_store(activations, first, min64(step, activations->rows - first));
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
    int64_t row_bytes = activations_row_bytes(activations);
    for (int64_t i = 0, length; activations->location.file && i < count; i += length) {
        length = run_length(tokens + i, count - i);
        location_read_ahead(activations->location, tokens[i] * row_bytes, length * row_bytes);
    }
}

/* Moves scattered rows to or from the host's staging area, where they lie together. */
static void move_staged(const struct activations *activations, const int32_t *tokens, int64_t count,
                        bool stores)
{
    struct worker *worker = activations->worker;
    int64_t row_bytes = activations_row_bytes(activations);
    for (int64_t i = 0, length; i < count; i += length) {
        length = run_length(tokens + i, count - i);
        char *rows = (char *)worker->host_staging + i * row_bytes;
        int64_t at = tokens[i] * row_bytes;
        if (stores)
            location_write(worker, activations->location, at, rows, length * row_bytes);
        else
            location_read(worker, activations->location, at, rows, length * row_bytes);
    }
}

/* Moves the list's rows from `held` on to or from the first of `room`, and returns those. */
static struct matrix move_spilled(const struct activations *activations, struct token_list list,
                                  int64_t held, struct matrix room, bool stores)
{
    struct worker *worker = activations->worker;
    struct device *device = worker->device;
    int64_t row_bytes = activations_row_bytes(activations),
            step = worker->staging_bytes / row_bytes;
    for (int64_t first = held; first < list.count; first += step) {
        int64_t count = min64(step, list.count - first);
        struct buffer rows = buffer_at(room.data, (first - held) * row_bytes);
        if (stores)
            device->download(device, worker->host_staging, rows, count * row_bytes);
        move_staged(activations, list.tokens + first, count, stores);
        if (!stores)
            device->upload(device, rows, worker->host_staging, count * row_bytes);
    }
    return matrix_rows(room, 0, list.count - held);
}

/* The list's rows from `held` on, on the device. */
static struct matrix bring_spilled(const struct activations *activations, struct token_list list,
                                   int64_t held)
{
    if (list.place + list.count > activations->recent.rows)
        return move_spilled(activations, list, held, activations->window, false);
    struct matrix room = matrix_rows(activations->recent, list.place + held, list.count - held);
    int32_t *present = activations->recent_tokens + list.place + held;
    size_t bytes = (size_t)room.rows * sizeof *present;
    if (memcmp(present, list.tokens + held, bytes) == 0)
        return room;
    memcpy(present, list.tokens + held, bytes);
    return move_spilled(activations, list, held, room, false);
}

/* How many of the listed rows, from the first on, lie on the device. */
static int64_t count_held(const struct activations *activations, struct token_list list)
{
    int64_t count = list.count;
    while (count > 0 && list.tokens[count - 1] >= activations->held.rows)
        count--;
    return count;
}

void activations_gather(const struct activations *activations, struct token_list list,
                        struct buffer scales, struct matrix out)
{
    struct device *device = activations->worker->device;
    int64_t held = count_held(activations, list);
    if (held)
        DEVICE_RUN(device, gather, matrix_rows(out, 0, held), activations->held, list.on_device,
                   scales);
    if (held < list.count)
        DEVICE_RUN(device, gather, matrix_rows(out, held, list.count - held),
                   bring_spilled(activations, list, held),
                   .row_scales = buffer_at(scales, scales.address ? 4 * held : 0));
}

void activations_combine(const struct activations *activations, struct token_list list,
                         struct matrix in)
{
    struct device *device = activations->worker->device;
    int64_t held = count_held(activations, list);
    if (held)
        DEVICE_RUN(device, combine, .out = activations->held, .in = matrix_rows(in, 0, held),
                   .rows = list.on_device);
    if (held == list.count)
        return;
    DEVICE_RUN(device, combine,
               .out = move_spilled(activations, list, held, activations->window, false),
               .in = matrix_rows(in, held, list.count - held));
    move_spilled(activations, list, held, activations->window, true);
}
