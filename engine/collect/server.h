/* Requests to an OpenAI-compatible server. Each thread has a connection of its own. */
#ifndef QUENCH_COLLECT_SERVER_H
#define QUENCH_COLLECT_SERVER_H

#include <jansson.h>

#include "engine/base/string.h"

/* Start from the first three members. */
struct server {
    const struct quench_collect_request *request;
    bool (*go_on)(void *context); /* asked at least once a second */
    void *context;

    void *curl, *headers;
    char *base; /* the API's URL, up to /chat/completions */
    char key[4096];
    struct builder reply;
    bool refused; /* the last failure was that request's alone, and others may succeed */
};

/* Close it whatever the outcome. */
enum quench_status server_open(struct server *server, struct quench_error *error);
void server_close(struct server *server);

/* Posts `body` to the path, or gets it if `body` is NULL. Passing faults are tried again. */
enum quench_status server_ask(struct server *server, const char *path, const json_t *body,
                              json_t **reply, struct quench_error *error);
/* What the last reply, which may be NULL, says of a fault; or "". */
const char *server_complaint(const struct server *server, json_t *reply);

#endif
