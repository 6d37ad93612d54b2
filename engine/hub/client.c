#include "engine/hub/client.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/observer.h"

enum { ATTEMPTS = 3, PAUSE_MICROSECONDS = 300 * 1000 };
/* As huggingface_hub: five more tries of a busy server, after 1, 2, 4, 8 and 8 seconds. */
enum { BUSY_RETRIES = 5, LONGEST_BACKOFF = 8, MOST_PAGES = 10000 };
static const int64_t LARGEST_DESCRIPTION = 64 * MIB;
static const int64_t LARGEST_RANGE = 16 * GIB; /* the hub serves no more than 50 GB at once */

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

enum quench_status hub_client_report(const struct hub_client *client, struct quench_error *error)
{
    if (observer_tell(client->observer, client->doing, client->done, client->total, error))
        return FAIL(error, QUENCH_STOPPED,
                    "the download was stopped; it goes on from here next time");
    return QUENCH_OK;
}

static enum quench_status report(void *context, struct quench_error *error)
{
    return hub_client_report(((struct transfer *)context)->client, error);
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
static const char *local_kind(const struct hub_client *client)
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
                          client->id, local_kind(client));
    char *token = hub_token();
    client->has_token = token != NULL;
    enum quench_status status = http_open(hub_endpoint(), token, &client->http, error);
    free(token);
    return status;
}

/* Without a token the hub answers 401 for private models and for ones that do not exist. */
static enum quench_status explain(const struct hub_client *client, const char *name,
                                  const struct http_response *response, struct quench_error *error)
{
    int status = response->status;
    const char *id = client->id, *hub = hub_endpoint();
    const char *noun = client->is_dataset ? "data set" : "model";
    if (status / 100 == 2)
        return QUENCH_OK;
    if (strcmp(response->error_code, "GatedRepo") == 0)
        return FAIL_INPUT(error,
                          "%s is a gated %s (%d): accept its terms on its page at %s, and %s", id,
                          noun, status, hub,
                          client->has_token ? "use a token of that account which may read it"
                                            : "set HF_TOKEN to a token of that account");
    if (status == 401 && client->has_token)
        return FAIL_INPUT(error,
                          "%s refused the token for %s (401): check the id, and HF_TOKEN or "
                          "the token file",
                          hub, id);
    if (status == 401)
        return FAIL_INPUT(error,
                          "%s is not %s, and at %s it is private or misspelt "
                          "(401): check the id, or set HF_TOKEN",
                          id, local_kind(client), hub);
    if (status == 403)
        return FAIL_INPUT(error,
                          "%s denies access to %s (403): accept the %s's terms on its "
                          "page, and use a token that may read it",
                          hub, id, noun);
    if (status == 404 && name)
        return FAIL_INPUT(error, "%s has no %s in %s (404): the %s is incomplete", hub, name, id,
                          noun);
    if (status == 404 && strcmp(client->cache.revision, "main") != 0)
        return FAIL_INPUT(error, "%s has no %s %s at revision %s (404): check the spelling", hub,
                          noun, id, client->cache.revision);
    if (status == 404)
        return FAIL_INPUT(error, "%s is neither %s nor a %s at %s (404): check the spelling", id,
                          local_kind(client), noun, hub);
    return FAIL(error, QUENCH_FAILED, "%s answered %d for %s: try again later", hub, status, id);
}

/* Of a file; or with `api`, such as "revision", of that about `name`. NULL if memory runs out. */
static char *address_of(const struct hub_client *client, const char *api, const char *name)
{
    struct builder url = {0};
    const char *hub = hub_endpoint(), *kind = client->is_dataset ? "datasets/"
                                              : api              ? "models/"
                                                                 : "";
    builder_format(&url, "%s%s%s%s%s/%s/", hub, string_ends_with(hub, "/") ? "" : "/",
                   api ? "api/" : "", kind, client->id, api ? api : "resolve");
    if (!api)
        builder_format(&url, "%s/", client->cache.commit);
    http_append(&url, name, api ? "" : "/");
    builder_format(&url, "%s", api && strcmp(api, "tree") == 0 ? "?recursive=true" : "");
    return builder_finish(&url);
}

static enum quench_status wait_for_hub(struct hub_client *client, int64_t seconds, int status,
                                       struct quench_error *error)
{
    struct hub_client waiting = *client;
    snprintf(waiting.doing, sizeof waiting.doing, "waiting %lld s, as the hub is busy (%d)",
             (long long)seconds, status);
    for (int64_t tenth = 0; tenth < 10 * seconds; tenth++) {
        TRY(hub_client_report(&waiting, error));
        usleep(100 * 1000);
    }
    return QUENCH_OK;
}

static enum quench_status ask_until_served(struct hub_client *client,
                                           const struct http_request *request,
                                           struct http_response *response, bool *transient,
                                           struct quench_error *error)
{
    TRY(connect_once(client, error));
    for (int tries = 0;; tries++) {
        TRY(http_ask(client->http, request, response, transient, error));
        int status = response->status;
        if ((status != 408 && status != 429 && status < 500) || tries == BUSY_RETRIES ||
            client->hasty)
            return QUENCH_OK;
        TRY(wait_for_hub(client,
                         response->wait >= 0 ? response->wait : min64(1 << tries, LONGEST_BACKOFF),
                         status, error));
    }
}

/* Asks for the file `name`, or else for `url`. *transient: the connection broke, and may hold next
 * time. */
static enum quench_status ask(struct transfer *transfer, const char *name, const char *url,
                              struct http_response *response, bool *transient,
                              struct quench_error *error)
{
    struct hub_client *client = transfer->client;
    *transient = transfer->started = false;
    *response = (struct http_response){0};
    char *address = name ? address_of(client, NULL, name) : NULL;
    struct http_request request = {
        .url = name ? address : url,
        .is_file = name && transfer->sink,
        .first = transfer->position,
        .count = name ? min64(transfer->end - transfer->position, LARGEST_RANGE) : 0,
        .receive = transfer->sink ? receive : NULL,
        .report = report,
        .context = transfer};
    enum quench_status status = request.url
                                    ? ask_until_served(client, &request, response, transient, error)
                                    : FAIL_MEMORY(error);
    free(address);
    if (*transient && name)
        error_prefix(error, "the download of %s broke off; run the command again to go on", name);
    else if (*transient)
        error_prefix(error,
                     "%s is not %s, and %s cannot be reached; check the network, or give a "
                     "local %s",
                     client->id, local_kind(client), hub_endpoint(),
                     client->is_dataset ? "file" : "folder");
    TRY(status);
    return explain(client, name, response, error);
}

enum quench_status hub_sink_to_builder(void *builder, int64_t position, const void *bytes,
                                       int64_t count, struct quench_error *error)
{
    struct builder *text = builder;
    text->length = min64(text->length, position);
    builder_append(text, bytes, count);
    return text->failed ? FAIL_MEMORY(error) : QUENCH_OK;
}

/* One attempt to connect: this is how an absent network is noticed, and that should be quick. */
static enum quench_status look_up(struct hub_client *client, const char *url, struct builder *text,
                                  struct http_response *response, struct quench_error *error)
{
    struct transfer transfer = {client, hub_sink_to_builder, text, .end = LARGEST_DESCRIPTION};
    snprintf(client->doing, sizeof client->doing, "looking up %s", client->id);
    client->done = client->total = text->length = 0;
    return ask(&transfer, NULL, url, response, &(bool){0}, error);
}

enum quench_status hub_client_describe(struct hub_client *client, struct builder *text,
                                       struct quench_error *error)
{
    char *url = address_of(client, "revision", client->cache.revision);
    enum quench_status status = look_up(client, url, text, &(struct http_response){0}, error);
    free(url);
    return status;
}

static enum quench_status visit_page(const struct builder *page, name_visitor *visit, void *context,
                                     struct quench_error *error)
{
    TRY(json_check_size(page->text, page->length, error));
    json_t *entries = json_loadb(page->text, (size_t)page->length, 0, NULL);
    enum quench_status status =
        json_is_array(entries)
            ? QUENCH_OK
            : FAIL(error, QUENCH_FAILED, "%s did not answer as a hub does: check HF_ENDPOINT",
                   hub_endpoint());
    for (size_t i = 0; i < json_array_size(entries) && status == QUENCH_OK; i++) {
        const json_t *entry = json_array_get(entries, i), *path = json_object_get(entry, "path");
        if (json_says(entry, "type", "file") && json_is_string(path))
            status = visit(context, json_string_value(path), error);
    }
    json_decref(entries);
    return status;
}

enum quench_status hub_client_list(struct hub_client *client, name_visitor *visit, void *context,
                                   struct quench_error *error)
{
    struct builder page = {0};
    struct http_response response;
    char *url = address_of(client, "tree", client->cache.commit);
    enum quench_status status = url ? QUENCH_OK : FAIL_MEMORY(error);
    int count = 0;
    while (url && status == QUENCH_OK) {
        status = ++count > MOST_PAGES
                     ? FAIL(error, QUENCH_FAILED, "%s lists files without end: check HF_ENDPOINT",
                            hub_endpoint())
                     : look_up(client, url, &page, &response, error);
        free(url);
        url = NULL;
        if (status == QUENCH_OK)
            status = visit_page(&page, visit, context, error);
        if (status == QUENCH_OK)
            status = http_next_page(client->http, &url, error);
    }
    free(page.text);
    bool has_no_tree = count == 1 && response.status >= 400 && response.status <= 405;
    return has_no_tree ? QUENCH_OK : status;
}

enum quench_status hub_client_examine(struct hub_client *client, const char *name,
                                      struct http_response *facts, struct quench_error *error)
{
    struct transfer transfer = {.client = client};
    bool transient;
    for (int attempt = 1;; attempt++) {
        enum quench_status status = ask(&transfer, name, NULL, facts, &transient, error);
        if (status == QUENCH_OK)
            break;
        if (!transient || attempt == ATTEMPTS)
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
        bool transient;
        enum quench_status status = ask(&transfer, name, NULL, &response, &transient, error);
        /* A server that ignores ranges sends the whole file, and is cut off. */
        if (transfer.overran || (transfer.position == end && (status == QUENCH_OK || transient)))
            break;
        if (status != QUENCH_OK && !transient)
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
