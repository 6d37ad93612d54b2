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
static void move_piece(const struct rank0_server *server, int other, bool sending,
                       const struct file *file, struct piece piece, struct quench_error *outcome)
{
    for (int64_t done = 0; done < piece.bytes; done += RANK0_BUFFER_BYTES) {
        int64_t count = min64(RANK0_BUFFER_BYTES, piece.bytes - done);
        bool sound = outcome->status == QUENCH_OK;
        if (sending) {
            if (sound)
                (void)file_read(file, piece.offset + done, server->buffer, count, outcome);
            wire_send(other, CHANNEL_RANK0, server->buffer, count);
        } else {
            wire_receive(other, CHANNEL_RANK0, server->buffer, count);
            if (sound)
                (void)file_write(file, piece.offset + done, server->buffer, count, outcome);
        }
    }
}

/* Each rank has its own layout, in which only the pieces' sizes need be the same. */
static void move_module(const struct rank0_server *server, const struct request *request, int other,
                        struct quench_error *outcome)
{
    const struct output *output = server->conversion->output;
    const struct output_adapter *adapter = server->conversion->adapter;
    const struct placement *placement = &output->layout.modules[request->module];
    bool handed_in = request->business == BUSINESS_HAND_IN, sending = handed_in == (other == 0);
    for (int i = 0; i < placement->piece_count; i++)
        move_piece(server, other, sending, &output->files[placement->file], placement->pieces[i],
                   outcome);
    if (handed_in)
        move_piece(server, other, sending, &adapter->file,
                   output_adapter_piece(adapter, request->module), outcome);
}

static enum quench_status record(const struct rank0_server *server, const struct request *request,
                                 struct quench_error *error)
{
    const struct recorder *recorder = &server->conversion->recorder;
    struct quench_module_result result = {.error = request->error,
                                          .error_kind = request->error_kind,
                                          .lp_error = request->lp_error,
                                          .tokens = request->tokens,
                                          .fallback =
                                              request->fallback[0] ? request->fallback : NULL};
    return recorder->record(recorder->context, request->module, &result, error);
}

static void serve(struct rank0_server *server, int visitor)
{
    struct request request;
    struct quench_error outcome = {QUENCH_OK};
    enum quench_status theirs;
    wire_receive(visitor, CHANNEL_REQUEST, &request, sizeof request);
    server->peak_bytes = max64(server->peak_bytes, request.peak_bytes);
    if (request.business != BUSINESS_ASK)
        move_module(server, &request, visitor, &outcome);
    wire_receive(visitor, CHANNEL_RANK0, &theirs, sizeof theirs);
    if (request.business == BUSINESS_ASK)
        outcome.status = server->monitor.step(server->monitor.context,
                                              &(struct walk_position){.worker = visitor}, &outcome);
    if (request.business == BUSINESS_HAND_IN && theirs == QUENCH_OK && outcome.status == QUENCH_OK)
        outcome.status = record(server, &request, &outcome);
    wire_send(visitor, CHANNEL_RANK0, &outcome, sizeof outcome);
}

static void *attend(void *context)
{
    struct rank0_server *server = context;
    for (double idle_since = system_seconds(); !atomic_load(&server->closing);) {
        int visitor = wire_peek(CHANNEL_REQUEST);
        if (visitor < 0) {
            wire_doze(idle_since);
            continue;
        }
        serve(server, visitor);
        idle_since = system_seconds();
    }
    return NULL;
}

enum quench_status rank0_open(struct rank0_server *server, struct quench_error *error)
{
    server->buffer = NEW(char, RANK0_BUFFER_BYTES);
    if (server->buffer && pthread_create(&server->thread, NULL, attend, server) == 0)
        return QUENCH_OK;
    free(server->buffer);
    return FAIL_MEMORY(error);
}

void rank0_close(struct rank0_server *server)
{
    atomic_store(&server->closing, true);
    pthread_join(server->thread, NULL);
    free(server->buffer);
}

static enum quench_status visit(const struct rank0_server *server, struct request *request,
                                struct quench_error *error)
{
    struct quench_error own = {QUENCH_OK}, answer;
    request->peak_bytes = system_peak_bytes();
    wire_send(0, CHANNEL_REQUEST, request, sizeof *request);
    if (request->business != BUSINESS_ASK)
        move_module(server, request, 0, &own);
    wire_send(0, CHANNEL_RANK0, &own.status, sizeof own.status);
    wire_receive(0, CHANNEL_RANK0, &answer, sizeof answer);
    *error = own.status != QUENCH_OK ? own : answer;
    return error->status;
}

enum quench_status rank0_ask(struct quench_error *error)
{
    return visit(NULL, &(struct request){.business = BUSINESS_ASK}, error);
}

enum quench_status rank0_fetch(const struct rank0_server *server, int module,
                               struct quench_error *error)
{
    return visit(server, &(struct request){BUSINESS_FETCH, .module = module}, error);
}

enum quench_status rank0_hand_in(const struct rank0_server *server, int module,
                                 const struct quench_module_result *result,
                                 struct quench_error *error)
{
    struct request request = {BUSINESS_HAND_IN, module, .error = result->error,
                              .lp_error = result->lp_error, .tokens = result->tokens};
    snprintf(request.error_kind, sizeof request.error_kind, "%s", result->error_kind);
    snprintf(request.fallback, sizeof request.fallback, "%s",
             result->fallback ? result->fallback : "");
    return visit(server, &request, error);
}
