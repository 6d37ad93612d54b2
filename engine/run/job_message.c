#include "engine/run/job_message.h"

#include <stddef.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/team/ranks.h"
#include "engine/team/wire.h"

/*
 * All ranks run one version, so the struct is sent as it is. A rank answers whether it could
 * allocate what these members point to, and that follows.
 */
#define AT(member) offsetof(struct job_message, member)
static const size_t POINTERS[JOB_MESSAGE_POINTERS] = {
    AT(run.model),        AT(run.output),        AT(run.recipe),     AT(run.method),
    AT(resources.device), AT(resources.scratch), AT(partial_folder), AT(samples.ids),
    AT(samples.starts),   AT(finished),          AT(compared)};

static void *pointer_at(const struct job_message *message, int index)
{
    void *pointer;
    memcpy((void *)&pointer, (const char *)message + POINTERS[index], sizeof pointer);
    return pointer;
}

static int64_t text_bytes(const char *text)
{
    return text ? (int64_t)strlen(text) + 1 : 0;
}

static bool has_work(const struct job_message *message)
{
    return message->run.id || message->takes_seats;
}

static void send_all(const struct job_message *message)
{
    for (int rank = 1; rank < ranks_here()->size; rank++) {
        bool allocated = false;
        wire_send(rank, CHANNEL_JOB_MESSAGE, message, sizeof *message);
        if (has_work(message))
            wire_receive(rank, CHANNEL_JOB_MESSAGE, &allocated, sizeof allocated);
        for (int i = 0; allocated && i < JOB_MESSAGE_POINTERS; i++)
            wire_send(rank, CHANNEL_JOB_MESSAGE, pointer_at(message, i), message->bytes[i]);
    }
}

void job_message_send(const struct run_context *ctx)
{
    const struct quench_run *run = &ctx->run;
    const struct quench_resources *resources = &ctx->plan->resources;
    const struct samples *samples = &ctx->samples;
    int64_t starts = samples->count ? samples->count + 1 : 0;
    int64_t ids = samples->count ? samples->starts[samples->count] : 0;
    send_all(&(struct job_message){
        .run = {.id = run->id,
                .model = run->model,
                .output = run->output,
                .recipe = run->recipe,
                .method = run->method,
                .source_fingerprint = run->source_fingerprint,
                .token_fingerprint = run->token_fingerprint},
        .source_stamp = ctx->identity.stamp.files,
        .resources = *resources,
        .partial_folder = ctx->partial.folder,
        .samples = *samples,
        .finished = ctx->conversion.finished,
        .compared = ctx->conversion.compared,
        .start = ctx->conversion.start,
        .bytes = {text_bytes(run->model), text_bytes(run->output), text_bytes(run->recipe),
                  text_bytes(run->method), text_bytes(resources->device),
                  text_bytes(resources->scratch), text_bytes(ctx->partial.folder),
                  ids * (int64_t)sizeof *samples->ids, starts * (int64_t)sizeof *samples->starts,
                  ctx->model->info.module_count * (int64_t)sizeof(bool),
                  ctx->model->info.layer_count * (int64_t)sizeof(bool)}});
}

void job_message_call_to_seats(const char *device, int64_t needed_vram)
{
    struct job_message message = {
        .resources.device = device, .takes_seats = true, .needed_vram = needed_vram};
    for (int i = 0; i < JOB_MESSAGE_POINTERS; i++)
        message.bytes[i] = text_bytes(pointer_at(&message, i));
    send_all(&message);
}

void job_message_shut_down(void)
{
    send_all(&(struct job_message){0});
}

bool job_message_receive(struct job_message *message)
{
    wire_receive(0, CHANNEL_JOB_MESSAGE, message, sizeof *message);
    if (!has_work(message))
        return false;
    message->whole = true;
    for (int i = 0; i < JOB_MESSAGE_POINTERS; i++) {
        char *own = message->bytes[i] ? NEW(char, message->bytes[i]) : NULL;
        memcpy((char *)message + POINTERS[i], (void *)&own, sizeof own);
        message->whole &= own || !message->bytes[i];
    }
    wire_send(0, CHANNEL_JOB_MESSAGE, &message->whole, sizeof message->whole);
    for (int i = 0; message->whole && i < JOB_MESSAGE_POINTERS; i++)
        wire_receive(0, CHANNEL_JOB_MESSAGE, pointer_at(message, i), message->bytes[i]);
    return true;
}

void job_message_free(struct job_message *message)
{
    for (int i = 0; i < JOB_MESSAGE_POINTERS; i++)
        free(pointer_at(message, i));
}
