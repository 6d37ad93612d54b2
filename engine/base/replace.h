/* Saving text at a path that the user names, where it may replace only a file of its own kind. */
#ifndef QUENCH_BASE_REPLACE_H
#define QUENCH_BASE_REPLACE_H

#include "engine/base/error.h"

struct file_kind {
    const char *noun; /* "a recipe" */
    /* `path` is absolute, with its links resolved, and names a regular file that is not empty. */
    bool (*recognises)(const char *path, const void *context);
    const void *context;
};

/* Refuses whatever replace_save would, so that a caller can ask before long work. */
enum quench_status replace_check(const char *path, struct file_kind kind,
                                 struct quench_error *error);
/* Whole or not at all. A link stays a link, and a file keeps its mode. Pipes and ttys take it. */
enum quench_status replace_save(const char *path, struct file_kind kind, const char *text,
                                struct quench_error *error);

#endif
