#include "engine/collect/server.h"

#include <ctype.h>
#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "engine/base/numbers.h"
#include "engine/base/system.h"
#include "engine/hub/http.h"

enum { TRIES = 4, TRIES_WHEN_BUSY = 10, LONGEST_WAIT = 120, LONGEST_REPLY = 16 << 20 };
/* A shorter key, such as "none", is no secret, and may be a word of the answer. */
enum { SHORTEST_SECRET = 8 };

static size_t on_body(char *bytes, size_t unit, size_t count, void *context)
{
    struct builder *reply = &((struct server *)context)->reply;
    builder_append(reply, bytes, (int64_t)count);
    return reply->failed || reply->length > LONGEST_REPLY ? 0 : unit * count;
}

static int on_progress(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    const struct server *server = context;
    (void)a, (void)b, (void)c, (void)d;
    return !server->go_on(server->context);
}

/* Takes the server's root, its /v1, or the endpoint itself. */
static enum quench_status take_url(struct server *server, const char *url,
                                   struct quench_error *error)
{
    if (strncasecmp(url, "http://", 7) != 0 && strncasecmp(url, "https://", 8) != 0)
        return FAIL_INPUT(error, "--server must start with http:// or https://");
    const char *host = strstr(url, "//") + 2, *path = strchrnul(host, '/');
    if (strpbrk(url, "@?# ") || path == host)
        return FAIL_INPUT(error, "--server takes a host, a port and a path only, as in "
                                 "http://localhost:8080/v1: a key goes in $QUENCH_API_KEY");
    const char *end = strstr(path, "/chat/completions");
    for (end = end ? end : strchr(path, 0); end > path && end[-1] == '/';)
        end--;
    server->base = string_format("%.*s%s", (int)(end - url), url, end == path ? "/v1" : "");
    return server->base ? QUENCH_OK : FAIL_MEMORY(error);
}

static enum quench_status take_key(struct server *server, const char *key,
                                   struct quench_error *error)
{
    key += strspn(key, " \t\r\n");
    size_t length = 0;
    while (isgraph((unsigned char)key[length]))
        length++;
    if (length >= sizeof server->key || key[length + strspn(key + length, " \t\r\n")])
        return FAIL_INPUT(error, "the key must be one word of ASCII, without \"Bearer\"");
    memcpy(server->key, key, length);
    return QUENCH_OK;
}

enum quench_status server_open(struct server *server, struct quench_error *error)
{
    const struct quench_collect_request *request = server->request;
    TRY(take_url(server, request->server, error));
    TRY(take_key(server, request->key ? request->key : "", error));
    CURL *curl = server->curl = http_new_handle();
    server->headers = curl_slist_append(NULL, "Content-Type: application/json");
    if (!curl || !server->headers || !curl_slist_append(server->headers, "Expect:") ||
        (*server->key && curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, server->key)) ||
        /* A proxy would read plain HTTP, key and all. For HTTPS it only carries a tunnel. */
        (server->base[4] == ':' && curl_easy_setopt(curl, CURLOPT_PROXY, "")))
        return FAIL_MEMORY(error);
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, *server->key ? CURLAUTH_BEARER : CURLAUTH_NONE);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, server->headers);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)request->timeout_seconds);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, server);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, server);
    return QUENCH_OK;
}

void server_close(struct server *server)
{
    curl_easy_cleanup(server->curl);
    curl_slist_free_all(server->headers);
    free(server->base);
    free(server->reply.text);
}

/* Some servers repeat the key, and what they say is printed or saved. */
static void blank_key(const struct server *server, char *text, size_t length)
{
    size_t size = strlen(server->key);
    for (char *at; size >= SHORTEST_SECRET && (at = memmem(text, length, server->key, size));)
        memset(at, at[0] == '*' ? 'x' : '*', size);
}

/* Strings are searched once they are parsed, since JSON can escape any character. */
static void blank_key_in(const struct server *server, json_t *value)
{
    const char *name;
    json_t *member;
    if (json_is_string(value))
        blank_key(server, (char *)json_string_value(value), json_string_length(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        blank_key_in(server, json_array_get(value, i));
    json_object_foreach(value, name, member) blank_key_in(server, member);
}

/* In the layouts of OpenAI and llama.cpp, of older vLLM, of FastAPI, and of Ollama. */
const char *server_complaint(const struct server *server, json_t *reply)
{
    json_t *inner = json_object_get(reply, "error");
    json_t *found[] = {json_object_get(inner, "message"), json_object_get(reply, "message"),
                       json_object_get(reply, "detail"), inner};
    for (int i = 0; i < COUNT_OF(found); i++)
        if (json_is_string(found[i]))
            return json_string_value(found[i]);
    return reply || server->reply.text[0] == '<' ? "" : server->reply.text;
}

static enum quench_status explain(struct server *server, const char *url, long code, json_t *reply,
                                  struct quench_error *error)
{
    const char *said = server_complaint(server, reply), *colon = *said ? ": " : "";
    char *target = NULL;
    curl_easy_getinfo(server->curl, CURLINFO_REDIRECT_URL, &target);
    if (target)
        return FAIL_INPUT(error,
                          "%s redirects to %.*s, where nothing was sent: if that is the "
                          "server, give it as --server",
                          url, (int)min64((int64_t)strcspn(target, "?"), 200), target);
    if (code == 401 || code == 403)
        return FAIL_INPUT(error, "%s %s (%ld%s%.200s): put its key in $QUENCH_API_KEY", url,
                          *server->key ? "refuses the key" : "wants a key", code, colon, said);
    if (code == 404 || code == 405 || code / 100 == 2) {
        server->refused = code / 100 == 2;
        return FAIL_INPUT(error, "%s %s (%ld%s%.200s): check --server and --model", url,
                          server->refused ? "does not answer in JSON" : "is not found", code, colon,
                          said);
    }
    server->refused = code == 400 || code == 413 || code == 422 || code == 500;
    return FAIL(error, QUENCH_FAILED, "%s answers %ld%s%.300s", url, code, colon, said);
}

/* One try. *tries is how many such a failure is worth in all. */
static enum quench_status attempt(struct server *server, const char *url, json_t **reply,
                                  int *tries, struct quench_error *error)
{
    struct builder *body = &server->reply;
    body->length = 0;
    CURLcode outcome = curl_easy_perform(server->curl);
    builder_append(body, "", 1);
    if (body->failed || outcome == CURLE_OUT_OF_MEMORY)
        return FAIL_MEMORY(error);
    if (outcome == CURLE_WRITE_ERROR)
        return FAIL(error, QUENCH_FAILED, "%s answers with over 16 MiB: check --server", url);
    long code = 0, sent = 0;
    curl_easy_getinfo(server->curl, CURLINFO_RESPONSE_CODE, &code);
    curl_easy_getinfo(server->curl, CURLINFO_REQUEST_SIZE, &sent);
    if (outcome == CURLE_OPERATION_TIMEDOUT && sent)
        return FAIL(error, QUENCH_FAILED,
                    "%s gave no answer in time: raise --timeout, or lower --parallel", url);
    if (outcome != CURLE_OK) {
        *tries = TRIES;
        return FAIL(error, QUENCH_FAILED, "cannot reach %s: %s", url, curl_easy_strerror(outcome));
    }
    json_t *value = json_loadb(body->text, (size_t)body->length - 1, JSON_ALLOW_NUL, NULL);
    blank_key(server, body->text, (size_t)body->length);
    blank_key_in(server, value);
    if (code / 100 == 2 && value) {
        *reply = value;
        return QUENCH_OK;
    }
    *tries = code == 429 || code == 503 ? TRIES_WHEN_BUSY : code == 408 || code >= 500 ? TRIES : 0;
    enum quench_status status = explain(server, url, code, value, error);
    blank_key(server, error->message, strlen(error->message));
    json_decref(value);
    return status;
}

enum quench_status server_ask(struct server *server, const char *path, const json_t *body,
                              json_t **reply, struct quench_error *error)
{
    char *url = string_format("%s/%s", server->base, path);
    char *text = body ? json_dumps(body, JSON_COMPACT) : NULL;
    bool ready = url && (text || !body) && !curl_easy_setopt(server->curl, CURLOPT_URL, url);
    enum quench_status status = ready ? QUENCH_OK : FAIL_MEMORY(error);
    curl_easy_setopt(server->curl, CURLOPT_POSTFIELDS, text);
    curl_easy_setopt(server->curl, body ? CURLOPT_POST : CURLOPT_HTTPGET, 1L);
    for (int done = 1; ready; done++) {
        int tries = 0;
        curl_off_t asked = 0;
        server->refused = false;
        status = attempt(server, url, reply, &tries, error);
        curl_easy_getinfo(server->curl, CURLINFO_RETRY_AFTER, &asked);
        double wait = asked > 0 ? (double)asked : 0.25 * (1 << done);
        double until = system_seconds() + (wait < LONGEST_WAIT ? wait : LONGEST_WAIT);
        ready = status != QUENCH_OK && done < tries;
        while (ready && system_seconds() < until && server->go_on(server->context))
            usleep(50000);
        if (status != QUENCH_OK && !server->go_on(server->context)) {
            status = FAIL(error, QUENCH_STOPPED, "stopped");
            ready = server->refused = false;
        }
    }
    free(text);
    free(url);
    return status;
}
