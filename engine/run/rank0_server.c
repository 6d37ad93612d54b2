#include "engine/run/rank0_server.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/system.h"
#include "engine/quant/factoring.h"
#include "engine/team/wire.h"

enum request_kind { RANK0_POLL, RANK0_FETCH, RANK0_SUBMIT };

/* Any bytes of the module follow it, and then the client's status and the server's. */
struct request {
    enum request_kind kind;
    int module;
    int64_t peak_bytes;

    /* A module's result, when it is submitted: */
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
    bool submitted = request->kind == RANK0_SUBMIT, sending = submitted == (other == 0);
    for (int i = 0; i < placement->piece_count; i++)
        move_piece(server, other, sending, &output->files[placement->file], placement->pieces[i],
                   outcome);
    if (submitted)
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

static void serve(struct rank0_server *server, int client)
{
    struct request request;
    struct quench_error outcome = {QUENCH_OK};
    enum quench_status theirs;
    wire_receive(client, CHANNEL_REQUEST, &request, sizeof request);
    server->peak_bytes = max64(server->peak_bytes, request.peak_bytes);
    if (request.kind != RANK0_POLL)
        move_module(server, &request, client, &outcome);
    wire_receive(client, CHANNEL_RANK0, &theirs, sizeof theirs);
    if (request.kind == RANK0_POLL)
        outcome.status = server->monitor.step(server->monitor.context,
                                              &(struct task_position){.worker = client}, &outcome);
    if (request.kind == RANK0_SUBMIT && theirs == QUENCH_OK && outcome.status == QUENCH_OK)
        outcome.status = record(server, &request, &outcome);
    wire_send(client, CHANNEL_RANK0, &outcome, sizeof outcome);
}

static void *serve_requests(void *context)
{
    struct rank0_server *server = context;
    for (double idle_since = system_seconds(); !atomic_load(&server->closing);) {
        int client = wire_probe(CHANNEL_REQUEST);
        if (client < 0) {
            wire_back_off(idle_since);
            continue;
        }
        serve(server, client);
        idle_since = system_seconds();
    }
    return NULL;
}

enum quench_status rank0_open(struct rank0_server *server, struct quench_error *error)
{
    server->buffer = NEW(char, RANK0_BUFFER_BYTES);
    if (server->buffer && pthread_create(&server->thread, NULL, serve_requests, server) == 0)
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

static enum quench_status send_request(const struct rank0_server *server, struct request *request,
                                       struct quench_error *error)
{
    struct quench_error own = {QUENCH_OK}, answer;
    request->peak_bytes = system_peak_bytes();
    wire_send(0, CHANNEL_REQUEST, request, sizeof *request);
    if (request->kind != RANK0_POLL)
        move_module(server, request, 0, &own);
    wire_send(0, CHANNEL_RANK0, &own.status, sizeof own.status);
    wire_receive(0, CHANNEL_RANK0, &answer, sizeof answer);
    *error = own.status != QUENCH_OK ? own : answer;
    return error->status;
}

enum quench_status rank0_poll(struct quench_error *error)
{
    return send_request(NULL, &(struct request){.kind = RANK0_POLL}, error);
}

enum quench_status rank0_fetch(const struct rank0_server *server, int module,
                               struct quench_error *error)
{
    return send_request(server, &(struct request){RANK0_FETCH, .module = module}, error);
}

enum quench_status rank0_submit(const struct rank0_server *server, int module,
                                const struct quench_module_result *result,
                                struct quench_error *error)
{
    struct request request = {RANK0_SUBMIT, module, .error = result->error,
                              .lp_error = result->lp_error, .tokens = result->tokens};
    snprintf(request.error_kind, sizeof request.error_kind, "%s", result->error_kind);
    snprintf(request.fallback, sizeof request.fallback, "%s",
             result->fallback ? result->fallback : "");
    return send_request(server, &request, error);
}
