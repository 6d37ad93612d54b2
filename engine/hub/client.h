/* Asking the hub about one model or data set, with retries, progress, and refusals put into words.
 */
#ifndef QUENCH_HUB_CLIENT_H
#define QUENCH_HUB_CLIENT_H

#include "engine/base/folder.h"
#include "engine/hub/cache.h"
#include "engine/hub/http.h"

/* RAM that libcurl and TLS take for good. */
enum { HUB_NETWORK_BYTES = 8 << 20 };

/* Start from the id and the observer. */
struct hub_client {
    const char *id;
    const struct quench_observer *observer;
    bool is_dataset;
    bool hasty; /* the cache will do, so a busy hub is not waited for */
    struct hub_cache cache;
    struct http *http; /* NULL until the network is needed */
    bool has_token;
    char doing[256]; /* for the observer, with `done` and `total` bytes */
    int64_t done, total;
};

/* Takes a file's bytes in order. `position` goes back to 0 if the server starts again. */
typedef enum quench_status hub_sink(void *context, int64_t position, const void *bytes,
                                    int64_t count, struct quench_error *error);

void hub_client_close(struct hub_client *client);
/* Tells the observer, which may stop the download. */
enum quench_status hub_client_report(const struct hub_client *client, struct quench_error *error);

/* The hub's description of client->cache.revision, in JSON. */
enum quench_status hub_client_describe(struct hub_client *client, struct builder *text,
                                       struct quench_error *error);
/*
 * The rest are about the commit client->cache.commit. This visits each of its files, since the
 * description's list is cut short for a large repository. A mirror may have none to add.
 */
enum quench_status hub_client_list(struct hub_client *client, name_visitor *visit, void *context,
                                   struct quench_error *error);
/* A file's size and tag. */
enum quench_status hub_client_examine(struct hub_client *client, const char *name,
                                      struct http_response *facts, struct quench_error *error);
/* Bytes `first` to `end`, going on where a connection breaks. */
enum quench_status hub_client_read(struct hub_client *client, const char *name, int64_t first,
                                   int64_t end, hub_sink *sink, void *context,
                                   struct quench_error *error);
/* A hub_sink that fills a builder. */
enum quench_status hub_sink_to_builder(void *builder, int64_t position, const void *bytes,
                                       int64_t count, struct quench_error *error);

#endif
