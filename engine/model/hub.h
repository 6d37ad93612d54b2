/* Models by hub id, kept in the cache that the Hugging Face tools share. */
#ifndef QUENCH_MODEL_HUB_H
#define QUENCH_MODEL_HUB_H

#include "engine/hub/cache.h"

struct hub;

/* Does not touch the network. `id` and `observer` must outlive the hub. */
enum quench_status hub_open(const char *id, const struct quench_observer *observer,
                            struct hub **result, struct quench_error *error);
void hub_close(struct hub *hub);

/* Downloads what the cache lacks, and gives the snapshot's folder, which the caller frees. */
enum quench_status hub_fetch(struct hub *hub, enum quench_fetch fetch, char **folder,
                             struct quench_error *error);
/* The same for a folder of the shards cut off after their headers. */
enum quench_status hub_fetch_headers(struct hub *hub, char **folder, struct quench_error *error);
/* RAM that libcurl and TLS have taken for good; 0 if the network was not used. */
int64_t hub_resident_bytes(const struct hub *hub);

#endif
