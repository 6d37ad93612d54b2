#include "engine/run/rank0_server.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/system.h"
#include "engine/quant/factoring.h"
#include "engine/team/wire.h"

enum business { BUSINESS_ASK, BUSINESS_FETCH, BUSINESS_HAND_IN };

/* Any bytes of the module follow it, and then the visitor's outcome and the desk's. */
struct request {
    enum business business;
    int module;
    int64_t peak_bytes;

    /* A module's result, as it is handed in: */
    double error, lp_error;
    int64_t tokens;
    char error_kind[8], fallback[FALLBACK_LENGTH];
};

/* A failure does not end the transfer, since the other rank goes on with it. */
static void move_piece(const struct desk *desk, int other, bool sending, const struct file *file,
                       struct piece piece, struct quench_error *outcome)
{
    for (int64_t done = 0; done < piece.bytes; done += DESK_BUFFER_BYTES) {
        int64_t count = min64(DESK_BUFFER_BYTES, piece.bytes - done);
        bool sound = outcome->status == QUENCH_OK;
        if (sending) {
            if (sound)
                (void)file_read(file, piece.offset + done, desk->buffer, count, outcome);
            wire_send(other, CHANNEL_DESK, desk->buffer, count);
        } else {
            wire_receive(other, CHANNEL_DESK, desk->buffer, count);
            if (sound)
                (void)file_write(file, piece.offset + done, desk->buffer, count, outcome);
        }
    }
}

/* Each rank has its own layout, in which only the pieces' sizes need be the same. */
static void move_module(const struct desk *desk, const struct request *request, int other,
                        struct quench_error *outcome)
{
    const struct output *output = desk->conversion->output;
    const struct emitted *emitted = desk->conversion->emitted;
    const struct placement *placement = &output->layout.modules[request->module];
    bool handed_in = request->business == BUSINESS_HAND_IN, sending = handed_in == (other == 0);
    for (int i = 0; i < placement->piece_count; i++)
        move_piece(desk, other, sending, &output->files[placement->file], placement->pieces[i],
                   outcome);
    if (handed_in)
        move_piece(desk, other, sending, &emitted->file, emitted_piece(emitted, request->module),
                   outcome);
}

static enum quench_status record(const struct desk *desk, const struct request *request,
                                 struct quench_error *error)
{
    const struct journal *journal = &desk->conversion->journal;
    struct quench_module_result result = {.error = request->error,
                                          .error_kind = request->error_kind,
                                          .lp_error = request->lp_error,
                                          .tokens = request->tokens,
                                          .fallback =
                                              request->fallback[0] ? request->fallback : NULL};
    return journal->record(journal->context, request->module, &result, error);
}

static void serve(struct desk *desk, int visitor)
{
    struct request request;
    struct quench_error outcome = {QUENCH_OK};
    enum quench_status theirs;
    wire_receive(visitor, CHANNEL_REQUEST, &request, sizeof request);
    desk->peak_bytes = max64(desk->peak_bytes, request.peak_bytes);
    if (request.business != BUSINESS_ASK)
        move_module(desk, &request, visitor, &outcome);
    wire_receive(visitor, CHANNEL_DESK, &theirs, sizeof theirs);
    if (request.business == BUSINESS_ASK)
        outcome.status = desk->monitor.step(desk->monitor.context,
                                            &(struct position){.worker = visitor}, &outcome);
    if (request.business == BUSINESS_HAND_IN && theirs == QUENCH_OK && outcome.status == QUENCH_OK)
        outcome.status = record(desk, &request, &outcome);
    wire_send(visitor, CHANNEL_DESK, &outcome, sizeof outcome);
}

static void *attend(void *context)
{
    struct desk *desk = context;
    for (double idle_since = system_seconds(); !atomic_load(&desk->closing);) {
        int visitor = wire_peek(CHANNEL_REQUEST);
        if (visitor < 0) {
            wire_doze(idle_since);
            continue;
        }
        serve(desk, visitor);
        idle_since = system_seconds();
    }
    return NULL;
}

enum quench_status desk_open(struct desk *desk, struct quench_error *error)
{
    desk->buffer = NEW(char, DESK_BUFFER_BYTES);
    if (desk->buffer && pthread_create(&desk->thread, NULL, attend, desk) == 0)
        return QUENCH_OK;
    free(desk->buffer);
    return FAIL_MEMORY(error);
}

void desk_close(struct desk *desk)
{
    atomic_store(&desk->closing, true);
    pthread_join(desk->thread, NULL);
    free(desk->buffer);
}

static enum quench_status visit(const struct desk *desk, struct request *request,
                                struct quench_error *error)
{
    struct quench_error own = {QUENCH_OK}, answer;
    request->peak_bytes = system_peak_bytes();
    wire_send(0, CHANNEL_REQUEST, request, sizeof *request);
    if (request->business != BUSINESS_ASK)
        move_module(desk, request, 0, &own);
    wire_send(0, CHANNEL_DESK, &own.status, sizeof own.status);
    wire_receive(0, CHANNEL_DESK, &answer, sizeof answer);
    *error = own.status != QUENCH_OK ? own : answer;
    return error->status;
}

enum quench_status desk_ask(struct quench_error *error)
{
    return visit(NULL, &(struct request){.business = BUSINESS_ASK}, error);
}

enum quench_status desk_fetch(const struct desk *desk, int module, struct quench_error *error)
{
    return visit(desk, &(struct request){BUSINESS_FETCH, .module = module}, error);
}

enum quench_status desk_hand_in(const struct desk *desk, int module,
                                const struct quench_module_result *result,
                                struct quench_error *error)
{
    struct request request = {BUSINESS_HAND_IN, module, .error = result->error,
                              .lp_error = result->lp_error, .tokens = result->tokens};
    snprintf(request.error_kind, sizeof request.error_kind, "%s", result->error_kind);
    snprintf(request.fallback, sizeof request.fallback, "%s",
             result->fallback ? result->fallback : "");
    return visit(desk, &request, error);
}
