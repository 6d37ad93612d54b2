#include "engine/run/job_message.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/team/ranks.h"
#include "engine/team/wire.h"

enum item {
    MODEL,
    OUTPUT,
    RECIPE,
    METHOD,
    DEVICE,
    SCRATCH,
    FOLDER,
    IDS,
    STARTS,
    FINISHED,
    COMPARED
};

/* It goes first. A rank answers whether it has room for the items, which then follow. */
struct heading {
    bool dismissed;
    int threads;
    int64_t run, max_ram, max_vram, sample_count, longest, sink_samples;
    uint64_t source_fingerprint, token_fingerprint, source_stamp;
    struct resume_point start;
    int64_t bytes[JOB_MESSAGE_ITEMS];
};

static void send_all(const struct heading *heading, const void *const *items)
{
    for (int rank = 1; rank < ranks_here()->size; rank++) {
        bool has_room = false;
        wire_send(rank, CHANNEL_JOB_MESSAGE, heading, sizeof *heading);
        if (items)
            wire_receive(rank, CHANNEL_JOB_MESSAGE, &has_room, sizeof has_room);
        for (int i = 0; has_room && i < JOB_MESSAGE_ITEMS; i++)
            wire_send(rank, CHANNEL_JOB_MESSAGE, items[i], heading->bytes[i]);
    }
}

void job_message_give(const struct run_context *ctx)
{
    const struct quench_run *run = &ctx->run;
    const struct quench_resources *resources = &ctx->plan->resources;
    const struct samples *samples = &ctx->samples;
    const struct conversion *conversion = &ctx->conversion;
    const void *const items[JOB_MESSAGE_ITEMS] = {
        [MODEL] = run->model,
        [OUTPUT] = run->output,
        [RECIPE] = run->recipe,
        [METHOD] = run->method,
        [DEVICE] = resources->device,
        [SCRATCH] = resources->scratch,
        [FOLDER] = ctx->partial.folder,
        [IDS] = samples->ids,
        [STARTS] = samples->starts,
        [FINISHED] = conversion->finished,
        [COMPARED] = conversion->compared,
    };
    struct heading heading = {.threads = resources->threads,
                              .run = run->id,
                              .max_ram = resources->max_ram,
                              .max_vram = resources->max_vram,
                              .sample_count = samples->count,
                              .longest = samples->longest,
                              .sink_samples = samples->sink_samples,
                              .source_fingerprint = run->source_fingerprint,
                              .token_fingerprint = run->token_fingerprint,
                              .source_stamp = ctx->identity.stamp.files,
                              .start = conversion->start};
    for (enum item text = MODEL; text <= FOLDER; text++)
        heading.bytes[text] = items[text] ? (int64_t)strlen(items[text]) + 1 : 0;
    if (samples->count) {
        heading.bytes[IDS] = samples->starts[samples->count] * (int64_t)sizeof *samples->ids;
        heading.bytes[STARTS] = (samples->count + 1) * (int64_t)sizeof *samples->starts;
    }
    heading.bytes[FINISHED] = ctx->model->info.module_count * (int64_t)sizeof(bool);
    heading.bytes[COMPARED] = ctx->model->info.layer_count * (int64_t)sizeof(bool);
    send_all(&heading, items);
}

void job_message_dismiss(void)
{
    send_all(&(struct heading){.dismissed = true}, NULL);
}

bool job_message_take(struct job_message *message)
{
    struct heading heading;
    wire_receive(0, CHANNEL_JOB_MESSAGE, &heading, sizeof heading);
    if (heading.dismissed)
        return false;
    void *items[JOB_MESSAGE_ITEMS];
    bool has_room = true;
    for (int i = 0; i < JOB_MESSAGE_ITEMS; i++) {
        items[i] = heading.bytes[i] ? NEW(char, heading.bytes[i]) : NULL;
        has_room = has_room && (items[i] || !heading.bytes[i]);
    }
    wire_send(0, CHANNEL_JOB_MESSAGE, &has_room, sizeof has_room);
    for (int i = 0; has_room && i < JOB_MESSAGE_ITEMS; i++)
        wire_receive(0, CHANNEL_JOB_MESSAGE, items[i], heading.bytes[i]);
    *message = (struct job_message){
        .run = {.id = heading.run,
                .model = items[MODEL],
                .output = items[OUTPUT],
                .recipe = items[RECIPE],
                .method = items[METHOD],
                .source_fingerprint = heading.source_fingerprint,
                .token_fingerprint = heading.token_fingerprint},
        .source_stamp = heading.source_stamp,
        .resources = {.device = items[DEVICE],
                      .max_ram = heading.max_ram,
                      .max_vram = heading.max_vram,
                      .threads = heading.threads,
                      .scratch = items[SCRATCH]},
        .partial_folder = items[FOLDER],
        .samples = {.ids = items[IDS],
                    .starts = items[STARTS],
                    .count = heading.sample_count,
                    .longest = heading.longest,
                    .sink_samples = heading.sink_samples},
        .finished = items[FINISHED],
        .compared = items[COMPARED],
        .start = heading.start,
        .whole = has_room,
    };
    memcpy((void *)message->items, (void *)items, sizeof items);
    return true;
}

void job_message_free(struct job_message *message)
{
    for (int i = 0; i < JOB_MESSAGE_ITEMS; i++)
        free(message->items[i]);
}
