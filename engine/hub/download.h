/* Bringing files from the hub into the cache: resumed, checked, and never half there. */
#ifndef QUENCH_HUB_DOWNLOAD_H
#define QUENCH_HUB_DOWNLOAD_H

#include <jansson.h>

#include "engine/hub/client.h"

/* Puts the files named by the keys of `names` into the snapshot, unless they are there. */
enum quench_status download_files(struct hub_client *client, const char *snapshot, json_t *names,
                                  struct quench_error *error);

#endif
