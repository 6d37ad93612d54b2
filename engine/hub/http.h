/* Requests to a model hub, through libcurl. */
#ifndef QUENCH_HUB_HTTP_H
#define QUENCH_HUB_HTTP_H

#include "engine/base/string.h"

struct http;

struct http_response {
    int status;
    int64_t size;        /* of the whole file, or -1; for HEAD */
    int64_t first_byte;  /* where the body starts in the file */
    char tag[128];       /* the ETag without quotes, or empty; for HEAD */
    bool tag_is_hubs;    /* and so a checksum, unlike a storage server's */
    char error_code[32]; /* the hub's name for a refusal, or empty */
    int64_t wait;        /* seconds until another try, or -1 if the server does not say */
};

struct http_request {
    const char *url;
    bool is_file;         /* and so may be silent for longer */
    int64_t first, count; /* a range of bytes; a count of 0 runs to the end */
    /* Takes the body of a success; NULL asks for HEAD. A failure ends the request. */
    enum quench_status (*receive)(void *context, const struct http_response *response,
                                  const void *bytes, int64_t count, struct quench_error *error);
    enum quench_status (*report)(void *context, struct quench_error *error); /* every second */
    void *context;
};

/* A CURL handle with the options that every client here wants; NULL when memory runs out. */
void *http_new_handle(void);

/* `token` may be NULL. It is sent to the endpoint alone, never to where that redirects. */
enum quench_status http_open(const char *endpoint, const char *token, struct http **result,
                             struct quench_error *error);
void http_close(struct http *http);

/* Appends text to a URL, with all but letters, digits and `kept` escaped. */
void http_append(struct builder *url, const char *text, const char *kept);
/* The page that follows the last response, or NULL. The caller frees. */
enum quench_status http_next_page(struct http *http, char **url, struct quench_error *error);

/*
 * Any answer from the server is QUENCH_OK, whatever its status. *network_failed tells a failure of
 * the connection, which may be worth another try, from the others.
 */
enum quench_status http_ask(struct http *http, const struct http_request *request,
                            struct http_response *response, bool *network_failed,
                            struct quench_error *error);

#endif
