/*
 * The folder OUTPUT.partial, in which a run works:
 *
 *   lock        byte 0 is held by whoever works here, and byte N while run N is live
 *   owner       the run that the folder belongs to
 *   data/       the output, renamed to OUTPUT when it is whole, or its files moved out
 *   state       the latest snapshot of the activations
 *   publishing  exists once data/ is whole and about to be renamed
 */
#ifndef QUENCH_RUN_PARTIAL_H
#define QUENCH_RUN_PARTIAL_H

#include "engine/base/file.h"

/* {0} is a closed one. */
struct partial {
    char *output, *folder, *data;
    struct file lock;
    int64_t owner, owner_created, owner_nonce; /* the run that it belongs to, or 0 */
    bool was_whole;                            /* an earlier job found the data whole */
};

/* Makes the folder if need be, and takes it. Fails if another process or job works in it. */
enum quench_status partial_open(struct partial *partial, const char *output,
                                struct quench_error *error);
void partial_close(struct partial *partial);
/* NULL when memory runs out; the caller frees. */
char *partial_path(const struct partial *partial, const char *name);

/* Ids alone do not tell, since another database has the same ones. */
bool partial_belongs_to(const struct partial *partial, const struct quench_run *run);
/* Of a folder that belongs to the run: whether the run's own output has another such folder. */
bool partial_is_copy(const struct partial *partial, const struct quench_run *run);
/* Makes the folder the run's, unless it is another run's. */
enum quench_status partial_claim(struct partial *partial, const struct quench_run *run,
                                 struct quench_error *error);
/* Shows the run as live until the folder is closed. */
void partial_go_live(const struct partial *partial, int64_t run);

/* Bytes that the folder's files take on the disk. */
int64_t partial_used_bytes(const struct partial *partial);
enum quench_status partial_publish(const struct partial *partial, struct quench_error *error);
/* Moves the files beside OUTPUT, the first by name last. Goes on where an earlier job stopped. */
enum quench_status partial_publish_files(const struct partial *partial, struct quench_error *error);
/* Whether an earlier job got as far as the rename. */
bool partial_is_published(const struct partial *partial);
/* Takes back that the data is whole. */
enum quench_status partial_reopen(struct partial *partial, struct quench_error *error);
/* Empties the folder, but for the lock and, unless it is to `disown`, the owner. */
enum quench_status partial_clear(struct partial *partial, bool disown, struct quench_error *error);
/* Removes from data/ all that `wanted` refuses, given its path. */
enum quench_status partial_prune(const struct partial *partial,
                                 bool (*wanted)(const void *context, const char *path),
                                 const void *context, struct quench_error *error);
enum quench_status partial_remove(struct partial *partial, struct quench_error *error);

#endif
