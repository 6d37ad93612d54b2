/* Which files of a data set, on the hub or in a folder, make up a split. */
#ifndef QUENCH_TEXT_HUB_SPLITS_H
#define QUENCH_TEXT_HUB_SPLITS_H

#include "engine/text/scanner.h"

struct split_files {
    char **names; /* sorted */
    int64_t count, capacity;
};

/*
 * `description` is at the start of the hub's JSON about the data set `id`. `config` and `split` may
 * be NULL for the usual ones, and `split` may be the name of one file. Start from {0}, and free the
 * files whatever the outcome.
 */
enum quench_status split_files_find(struct split_files *files, struct scanner *description,
                                    const char *id, const char *config, const char *split);
/* The paths of a folder's data files; of the training split alone, if their names tell several. */
enum quench_status split_files_in_folder(struct split_files *files, const char *folder,
                                         struct quench_error *error);
void split_files_free(struct split_files *files);

#endif
