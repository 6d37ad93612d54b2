/*
 * The layout of one model in the hub cache, and the variables that locate it:
 *
 *   models--OWNER--NAME/blobs/TAG              a file's contents, named by its checksum
 *                       snapshots/COMMIT/FILE  a link to a blob
 *                       refs/REVISION          the commit in use
 *                       .quench/COMMIT/        the list of files, and shard headers
 */
#ifndef QUENCH_HUB_CACHE_H
#define QUENCH_HUB_CACHE_H

#include "engine/base/error.h"

enum { HUB_WORD_SIZE = 128 };

struct hub_cache {
    char *folder, *locks;
    const char *revision;       /* a branch, a tag or a commit */
    char commit[HUB_WORD_SIZE]; /* empty if nothing is cached */
};

/*
 * A data set's folder is datasets--OWNER--NAME. `revision` is NULL for main, and must outlive the
 * cache. Call hub_cache_close whatever the outcome.
 */
enum quench_status hub_cache_open(struct hub_cache *cache, bool is_dataset, const char *id,
                                  const char *revision, struct quench_error *error);
void hub_cache_close(struct hub_cache *cache);

/* Both give NULL when memory runs out; the caller frees. */
char *hub_cache_snapshot(const struct hub_cache *cache);
char *hub_cache_notes(const struct hub_cache *cache);

/* Makes `name` in the snapshot a link to the blob. */
enum quench_status hub_cache_link(const struct hub_cache *cache, const char *name, const char *tag,
                                  struct quench_error *error);
/* Makes cache->commit the one in use. */
enum quench_status hub_cache_adopt(const struct hub_cache *cache, struct quench_error *error);

/* Whether the text has the form owner/name or owner/name@revision. */
bool hub_is_id(const char *text);
/* The same without a revision. */
bool hub_is_plain_id(const char *text);

struct model_name {
    char id[256];   /* owner/name; empty if it is not known */
    char name[256]; /* without the owner, or else the folder's */
};

/* `source` is an id or a folder, which may be a snapshot in the cache. */
struct model_name hub_name_of(const char *source);
/* Words between slashes, such as refs/pr/1. */
bool hub_is_revision(const char *text);
/* Whether a commit or tag from the server is safe as a file name. */
bool hub_is_word(const char *text);
const char *hub_endpoint(void);
bool hub_is_offline(void);
/* NULL if there is none; the caller frees. */
char *hub_token(void);

#endif
