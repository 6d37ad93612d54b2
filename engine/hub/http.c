#include "engine/hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <strings.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/base/system.h"

enum { CONNECT_SECONDS = 5, ANSWER_SECONDS = 10, STALL_SECONDS = 30, LONGEST_WAIT = 3600 };
enum { MOST_REDIRECTS = 10 };

struct http {
    CURL *curl;
    char *endpoint; /* ends with a slash */
    struct curl_slist *authorization;
    char fault[CURL_ERROR_SIZE];
};

struct exchange {
    const struct http_request *request;
    struct http_response *response;
    bool limited; /* RateLimit has given the wait, and goes before Retry-After */
    bool linked;  /* the hub described a large file that is stored elsewhere */
    enum quench_status status;
    struct quench_error *error;
};

/* The line's value if it is the header `name`, else NULL. */
static const char *header_value(const char *line, const char *name)
{
    size_t length = strlen(name);
    return strncasecmp(line, name, length) == 0 ? line + length + strspn(line + length, " ") : NULL;
}

static void take_tag(struct http_response *response, const char *value)
{
    value += string_starts_with(value, "W/") ? 2 : 0;
    value += *value == '"';
    snprintf(response->tag, sizeof response->tag, "%.*s", (int)strcspn(value, "\"\r\n"), value);
}

static size_t on_header(char *bytes, size_t unit, size_t count, void *context)
{
    struct exchange *exchange = context;
    struct http_response *response = exchange->response;
    char line[256];
    const char *value;
    snprintf(line, sizeof line, "%.*s", (int)min64((int64_t)count, sizeof line - 1), bytes);
    if (string_starts_with(line, "HTTP/")) {
        *response = (struct http_response){.size = -1, .wait = -1};
        response->status = (int)strtol(strchrnul(line, ' '), NULL, 10);
    } else if ((value = header_value(line, "x-linked-etag:"))) {
        take_tag(response, value);
        exchange->linked = true;
    } else if ((value = header_value(line, "etag:")) && !exchange->linked) {
        take_tag(response, value);
    } else if ((value = header_value(line, "x-linked-size:")) ||
               (response->size < 0 && response->status == 200 &&
                (value = header_value(line, "content-length:")))) {
        response->size = strtoll(value, NULL, 10);
    } else if (response->status == 206 && (value = header_value(line, "content-range: bytes"))) {
        response->first_byte = strtoll(value, NULL, 10);
    } else if ((value = header_value(line, "x-error-code:"))) {
        snprintf(response->error_code, sizeof response->error_code, "%.*s",
                 (int)strcspn(value, "\r\n"), value);
    } else if ((value = header_value(line, "retry-after:")) && isdigit((unsigned char)*value) &&
               !exchange->limited) {
        response->wait = min64(strtoll(value, NULL, 10), LONGEST_WAIT);
    } else if ((value = header_value(line, "ratelimit:")) && strstr(value, "r=0") &&
               (value = strstr(strstr(value, "r=0"), "t="))) { /* "api";r=0;t=55, rounded down */
        response->wait = max64(min64(strtoll(value + 2, NULL, 10), LONGEST_WAIT), 0) + 1;
        exchange->limited = true;
    }
    return unit * count;
}

static size_t on_body(char *bytes, size_t unit, size_t count, void *context)
{
    struct exchange *exchange = context;
    const struct http_request *request = exchange->request;
    if (exchange->response->status / 100 == 2 && request->receive)
        exchange->status = request->receive(request->context, exchange->response, bytes,
                                            (int64_t)count, exchange->error);
    return exchange->status == QUENCH_OK ? unit * count : 0;
}

static int on_progress(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    struct exchange *exchange = context;
    (void)a, (void)b, (void)c, (void)d;
    if (exchange->status == QUENCH_OK)
        exchange->status = exchange->request->report(exchange->request->context, exchange->error);
    return exchange->status != QUENCH_OK;
}

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

void *http_new_handle(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static const char *const bundles[] = {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"};
    pthread_once(&once, start_curl);
    CURL *curl = curl_easy_init();
    for (int i = 0; i < COUNT_OF(bundles); i++)
        if (system_variable(bundles[i]))
            curl_easy_setopt(curl, CURLOPT_CAINFO, system_variable(bundles[i]));
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "quench");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    return curl;
}

static void set_common_options(struct http *http)
{
    curl_easy_setopt(http->curl, CURLOPT_ERRORBUFFER, http->fault);
    curl_easy_setopt(http->curl, CURLOPT_BUFFERSIZE, (long)(256 * KIB));
    curl_easy_setopt(http->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(http->curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(http->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(http->curl, CURLOPT_XFERINFOFUNCTION, on_progress);
}

static bool is_web_address(const char *url)
{
    return string_starts_with(url, "https://") || string_starts_with(url, "http://");
}

enum quench_status http_open(const char *endpoint, const char *token, struct http **result,
                             struct quench_error *error)
{
    if (!is_web_address(endpoint))
        return FAIL_INPUT(error, "HF_ENDPOINT is %s, and must start with https:// or http://",
                          endpoint);
    struct http *http = NEW(struct http, 1);
    if (!http)
        return FAIL_MEMORY(error);
    http->curl = http_new_handle();
    http->endpoint = string_format("%s%s", endpoint, string_ends_with(endpoint, "/") ? "" : "/");
    char *header = token ? string_format("Authorization: Bearer %s", token) : NULL;
    http->authorization = header ? curl_slist_append(NULL, header) : NULL;
    free(header);
    if (!http->curl || !http->endpoint || (token && !http->authorization)) {
        http_close(http);
        return FAIL_MEMORY(error);
    }
    set_common_options(http);
    *result = http;
    return QUENCH_OK;
}

void http_close(struct http *http)
{
    if (!http)
        return;
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->authorization);
    free(http->endpoint);
    free(http);
}

void http_append(struct builder *url, const char *text, const char *kept)
{
    for (; *text; text++) {
        if (isalnum((unsigned char)*text) || strchr("-_.~", *text) || strchr(kept, *text))
            builder_append(url, text, 1);
        else
            builder_format(url, "%%%02X", (unsigned char)*text);
    }
}

/* Link: <URL>; rel="next", perhaps among others */
enum quench_status http_next_page(struct http *http, char **url, struct quench_error *error)
{
    struct curl_header *header;
    *url = NULL;
    for (size_t i = 0; !curl_easy_header(http->curl, "link", i, CURLH_HEADER, -1, &header); i++) {
        for (const char *at = header->value; (at = strchr(at, '<')); at++) {
            size_t length = strcspn(at + 1, ">");
            const char *rest = at + 1 + length;
            if (!is_web_address(at + 1) || !memmem(rest, strcspn(rest, "<"), "next", 4))
                continue;
            *url = string_format("%.*s", (int)length, at + 1);
            return *url ? QUENCH_OK : FAIL_MEMORY(error);
        }
    }
    return QUENCH_OK;
}

static long timeout_seconds(const char *variable, long usual)
{
    const char *text = getenv(variable);
    long seconds = text ? strtol(text, NULL, 10) : 0;
    return seconds > 0 ? (long)min64(seconds, LONGEST_WAIT) : usual;
}

static CURLcode perform(struct http *http, const char *url, struct exchange *exchange)
{
    const struct http_request *request = exchange->request;
    bool at_hub = string_starts_with(url, http->endpoint);
    char range[48];
    int length = snprintf(range, sizeof range, "%" PRId64 "-", request->first);
    if (request->count)
        snprintf(range + length, sizeof range - (size_t)length, "%" PRId64,
                 request->first + request->count - 1);
    CURL *curl = http->curl;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, at_hub ? http->authorization : NULL);
    curl_easy_setopt(curl, request->receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, request->first || request->count ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME,
                     request->is_file ? timeout_seconds("HF_HUB_DOWNLOAD_TIMEOUT", STALL_SECONDS)
                                      : timeout_seconds("HF_HUB_ETAG_TIMEOUT", ANSWER_SECONDS));
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, exchange);
    http->fault[0] = '\0';
    *exchange->response = (struct http_response){.size = -1, .wait = -1};
    CURLcode code = curl_easy_perform(curl);
    exchange->response->tag_is_hubs = at_hub || exchange->linked;
    return code;
}

/* Redirects are followed here, not by libcurl, so that each hop decides about the token. */
enum quench_status http_ask(struct http *http, const struct http_request *request,
                            struct http_response *response, bool *network_failed,
                            struct quench_error *error)
{
    *network_failed = false;
    char *url = string_copy(request->url);
    for (int hop = 0; url; hop++) {
        struct exchange exchange = {.request = request, .response = response, .error = error};
        CURLcode code = perform(http, url, &exchange);
        free(url);
        TRY(exchange.status);
        *network_failed = code != CURLE_OK;
        if (*network_failed)
            return FAIL(error, QUENCH_FAILED, "%s",
                        http->fault[0] ? http->fault : curl_easy_strerror(code));
        const char *next = NULL;
        curl_easy_getinfo(http->curl, CURLINFO_REDIRECT_URL, &next);
        bool described = !request->receive && exchange.linked && response->size >= 0;
        if (next && described)
            response->status = 200;
        if (!next || described)
            return QUENCH_OK;
        if (hop == MOST_REDIRECTS || !is_web_address(next))
            return FAIL(error, QUENCH_FAILED, "%s redirects %s: check HF_ENDPOINT", http->endpoint,
                        hop == MOST_REDIRECTS ? "without end" : "to something other than the web");
        url = string_copy(next);
    }
    return FAIL_MEMORY(error);
}
