#include "engine/hub/client.h"

#include <stdio.h>
#include <unistd.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"

enum { ATTEMPTS = 3, PAUSE_MICROSECONDS = 300 * 1000 };
static const int64_t LARGEST_DESCRIPTION = 64 * MIB;

struct transfer {
    struct hub_client *client;
    hub_sink *sink;
    void *context;
    int64_t position, end;
    bool started; /* the present response has given bytes */
    bool overran; /* and more than were asked for */
};

void hub_client_close(struct hub_client *client)
{
    http_close(client->http);
    hub_cache_close(&client->cache);
}

bool hub_client_report(const struct hub_client *client)
{
    const struct quench_observer *observer = client->observer;
    return !observer || !observer->progress ||
           observer->progress(observer->context, client->doing, client->done, client->total);
}

static bool go_on(void *context)
{
    return hub_client_report(((struct transfer *)context)->client);
}

static enum quench_status receive(void *context, const struct http_response *response,
                                  const void *bytes, int64_t count, struct quench_error *error)
{
    struct transfer *transfer = context;
    if (!transfer->started && response->first_byte != transfer->position) {
        if (response->first_byte != 0)
            return FAIL(error, QUENCH_FAILED, "%s sent the wrong part of a file: try again later",
                        hub_endpoint());
        transfer->position = 0;
    }
    transfer->started = true;
    int64_t wanted = min64(count, transfer->end - transfer->position);
    TRY(transfer->sink(transfer->context, transfer->position, bytes, wanted, error));
    transfer->position += wanted;
    transfer->overran = wanted < count;
    if (transfer->overran)
        return FAIL(error, QUENCH_FAILED, "%s sent too much: check HF_ENDPOINT", hub_endpoint());
    return QUENCH_OK;
}

/* A model's id could have been meant as a folder. */
static const char *also_not(const struct hub_client *client)
{
    return client->is_dataset ? "a file" : "a folder";
}

static enum quench_status connect_once(struct hub_client *client, struct quench_error *error)
{
    if (client->http)
        return QUENCH_OK;
    if (hub_is_offline())
        return FAIL_INPUT(error,
                          "%s is not %s, and the hub cache lacks files that it needs: unset "
                          "HF_HUB_OFFLINE to download them",
                          client->id, also_not(client));
    char *token = hub_token();
    client->has_token = token != NULL;
    enum quench_status status = http_open(hub_endpoint(), token, &client->http, error);
    free(token);
    return status;
}

/* Without a token the hub answers 401 for private models and for ones that do not exist. */
static enum quench_status explain(const struct hub_client *client, const char *name, int status,
                                  struct quench_error *error)
{
    const char *id = client->id, *hub = hub_endpoint();
    const char *noun = client->is_dataset ? "data set" : "model";
    if (status / 100 == 2)
        return QUENCH_OK;
    if (status == 401 && client->has_token)
        return FAIL_INPUT(error,
                          "%s refused the token for %s (401): check the id, and HF_TOKEN or "
                          "the token file",
                          hub, id);
    if (status == 401)
        return FAIL_INPUT(error,
                          "%s is not %s, and at %s it is gated, private or misspelt "
                          "(401): check the id, or set HF_TOKEN",
                          id, also_not(client), hub);
    if (status == 403)
        return FAIL_INPUT(error,
                          "%s denies access to %s (403): accept the %s's terms on its "
                          "page, and use a token that may read it",
                          hub, id, noun);
    if (status == 404 && name)
        return FAIL_INPUT(error, "%s has no %s in %s (404): the %s is incomplete", hub, name, id,
                          noun);
    if (status == 404 && client->revision)
        return FAIL_INPUT(error, "%s has no %s %s at revision %s (404): check the spelling", hub,
                          noun, id, client->revision);
    if (status == 404)
        return FAIL_INPUT(error, "%s is neither %s nor a %s at %s (404): check the spelling", id,
                          also_not(client), noun, hub);
    return FAIL(error, QUENCH_FAILED, "%s answered %d for %s: try again later", hub, status, id);
}

/* `name` is NULL for the description. *passing: another try may succeed. */
static enum quench_status ask(struct transfer *transfer, const char *name, bool ranged,
                              struct http_response *response, bool *passing,
                              struct quench_error *error)
{
    struct hub_client *client = transfer->client;
    *passing = transfer->started = false;
    TRY(connect_once(client, error));
    char *path =
        name ? string_format("%s%s/resolve/%s/%s", client->is_dataset ? "datasets/" : "",
                             client->id, client->cache.commit, name)
             : string_format("api/%s/%s/revision/%s", client->is_dataset ? "datasets" : "models",
                             client->id, client->revision ? client->revision : "main");
    if (!path)
        return FAIL_MEMORY(error);
    struct http_request request = {.path = path,
                                   .first = transfer->position,
                                   .count = ranged ? transfer->end - transfer->position : 0,
                                   .receive = transfer->sink ? receive : NULL,
                                   .go_on = go_on,
                                   .context = transfer};
    enum quench_status status = http_ask(client->http, &request, response, passing, error);
    free(path);
    if (*passing && name)
        error_prefix(error, "the download of %s broke off; run the command again to go on", name);
    else if (*passing)
        error_prefix(error,
                     "%s is not %s, and %s cannot be reached; check the network, or give a "
                     "local %s",
                     client->id, also_not(client), hub_endpoint(),
                     client->is_dataset ? "file" : "folder");
    TRY(status);
    *passing = response->status == 429 || response->status >= 500;
    return explain(client, name, response->status, error);
}

enum quench_status hub_sink_to_builder(void *builder, int64_t position, const void *bytes,
                                       int64_t count, struct quench_error *error)
{
    struct builder *text = builder;
    text->length = min64(text->length, position);
    builder_append(text, bytes, count);
    return text->failed ? FAIL_MEMORY(error) : QUENCH_OK;
}

/* One attempt only: this is how an absent network is noticed, and that should be quick. */
enum quench_status hub_client_describe(struct hub_client *client, struct builder *text,
                                       struct quench_error *error)
{
    struct transfer transfer = {client, hub_sink_to_builder, text, .end = LARGEST_DESCRIPTION};
    struct http_response response;
    bool passing;
    snprintf(client->doing, sizeof client->doing, "looking up %s", client->id);
    client->done = client->total = 0;
    return ask(&transfer, NULL, false, &response, &passing, error);
}

enum quench_status hub_client_examine(struct hub_client *client, const char *name,
                                      struct http_response *facts, struct quench_error *error)
{
    struct transfer transfer = {.client = client};
    bool passing;
    for (int attempt = 1;; attempt++) {
        enum quench_status status = ask(&transfer, name, false, facts, &passing, error);
        if (status == QUENCH_OK)
            break;
        if (!passing || attempt == ATTEMPTS)
            return status;
        usleep(PAUSE_MICROSECONDS * attempt);
    }
    if (facts->size < 0 || facts->size > 1024 * GIB || !hub_is_word(facts->tag))
        return FAIL(error, QUENCH_FAILED,
                    "%s gave no sound size and ETag for %s: check HF_ENDPOINT", hub_endpoint(),
                    name);
    return QUENCH_OK;
}

/* An attempt counts only if it gets no further than those before it. */
enum quench_status hub_client_read(struct hub_client *client, const char *name, int64_t first,
                                   int64_t end, hub_sink *sink, void *context,
                                   struct quench_error *error)
{
    struct transfer transfer = {client, sink, context, .position = first, .end = end};
    for (int64_t attempt = 1, furthest = first; transfer.position < end; attempt++) {
        struct http_response response;
        bool passing;
        enum quench_status status = ask(&transfer, name, true, &response, &passing, error);
        /* A server that ignores ranges sends the whole file, and is cut off. */
        if (transfer.overran || (transfer.position == end && (status == QUENCH_OK || passing)))
            break;
        if (status != QUENCH_OK && !passing)
            return status;
        if (transfer.position > furthest) {
            furthest = transfer.position;
            attempt = 0;
        }
        if (attempt == ATTEMPTS)
            return status != QUENCH_OK ? status
                                       : FAIL(error, QUENCH_FAILED,
                                              "%s sent less of %s than its size: try again later",
                                              hub_endpoint(), name);
        usleep(PAUSE_MICROSECONDS * attempt);
    }
    return QUENCH_OK;
}
