/*
 * A split of a hub data set, named hf:OWNER/NAME[/CONFIG][@REVISION][:SPLIT]. Its files are read by
 * position, and only the blocks that are touched are downloaded. They are kept in the hub cache:
 *
 *   datasets--OWNER--NAME/.quench/COMMIT/description.json
 *                                        HASH.size, HASH.N    a file's size, and its block N
 */
#ifndef QUENCH_TEXT_HUB_DATASET_H
#define QUENCH_TEXT_HUB_DATASET_H

#include "engine/hub/client.h"
#include "engine/text/hub/splits.h"

/* {0} is closed. */
struct dataset {
    char *id; /* the others point into its memory, or are NULL */
    const char *config, *revision, *split;
    struct hub_client client;
    char *notes;
    struct split_files files;
    const char *file; /* the one that is open */
};

/* Asks the hub only if the cache has no description. Close the data set whatever the outcome. */
enum quench_status dataset_open(struct dataset *dataset, const char *source,
                                const struct quench_observer *observer, struct quench_error *error);
void dataset_close(struct dataset *dataset);
/* One file at a time. Close the input whatever the outcome. */
enum quench_status dataset_open_file(struct dataset *dataset, int index, struct input *input,
                                     struct quench_error *error);

/* Replaces the list with one in which each data set names its commit, and so cannot change. */
enum quench_status dataset_pin_all(char **sources, struct quench_error *error);

#endif
