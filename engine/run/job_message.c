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

/* It goes first. A rank answers whether it could allocate the items, which then follow. */
struct header {
    bool shut_down;
    int threads;
    int64_t run, max_ram, max_vram, sample_count, longest, sink_samples;
    uint64_t source_fingerprint, token_fingerprint, source_stamp;
    struct resume_point start;
    int64_t bytes[JOB_MESSAGE_ITEMS];
};

static void send_all(const struct header *header, const void *const *items)
{
    for (int rank = 1; rank < ranks_here()->size; rank++) {
        bool allocated = false;
        wire_send(rank, CHANNEL_JOB_MESSAGE, header, sizeof *header);
        if (items)
            wire_receive(rank, CHANNEL_JOB_MESSAGE, &allocated, sizeof allocated);
        for (int i = 0; allocated && i < JOB_MESSAGE_ITEMS; i++)
            wire_send(rank, CHANNEL_JOB_MESSAGE, items[i], header->bytes[i]);
    }
}

void job_message_send(const struct run_context *ctx)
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
    struct header header = {.threads = resources->threads,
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
        header.bytes[text] = items[text] ? (int64_t)strlen(items[text]) + 1 : 0;
    if (samples->count) {
        header.bytes[IDS] = samples->starts[samples->count] * (int64_t)sizeof *samples->ids;
        header.bytes[STARTS] = (samples->count + 1) * (int64_t)sizeof *samples->starts;
    }
    header.bytes[FINISHED] = ctx->model->info.module_count * (int64_t)sizeof(bool);
    header.bytes[COMPARED] = ctx->model->info.layer_count * (int64_t)sizeof(bool);
    send_all(&header, items);
}

void job_message_shut_down(void)
{
    send_all(&(struct header){.shut_down = true}, NULL);
}

bool job_message_receive(struct job_message *message)
{
    struct header header;
    wire_receive(0, CHANNEL_JOB_MESSAGE, &header, sizeof header);
    if (header.shut_down)
        return false;
    void *items[JOB_MESSAGE_ITEMS];
    bool allocated = true;
    for (int i = 0; i < JOB_MESSAGE_ITEMS; i++) {
        items[i] = header.bytes[i] ? NEW(char, header.bytes[i]) : NULL;
        allocated = allocated && (items[i] || !header.bytes[i]);
    }
    wire_send(0, CHANNEL_JOB_MESSAGE, &allocated, sizeof allocated);
    for (int i = 0; allocated && i < JOB_MESSAGE_ITEMS; i++)
        wire_receive(0, CHANNEL_JOB_MESSAGE, items[i], header.bytes[i]);
    *message = (struct job_message){
        .run = {.id = header.run,
                .model = items[MODEL],
                .output = items[OUTPUT],
                .recipe = items[RECIPE],
                .method = items[METHOD],
                .source_fingerprint = header.source_fingerprint,
                .token_fingerprint = header.token_fingerprint},
        .source_stamp = header.source_stamp,
        .resources = {.device = items[DEVICE],
                      .max_ram = header.max_ram,
                      .max_vram = header.max_vram,
                      .threads = header.threads,
                      .scratch = items[SCRATCH]},
        .partial_folder = items[FOLDER],
        .samples = {.ids = items[IDS],
                    .starts = items[STARTS],
                    .count = header.sample_count,
                    .longest = header.longest,
                    .sink_samples = header.sink_samples},
        .finished = items[FINISHED],
        .compared = items[COMPARED],
        .start = header.start,
        .whole = allocated,
    };
    memcpy((void *)message->items, (void *)items, sizeof items);
    return true;
}

void job_message_free(struct job_message *message)
{
    for (int i = 0; i < JOB_MESSAGE_ITEMS; i++)
        free(message->items[i]);
}
