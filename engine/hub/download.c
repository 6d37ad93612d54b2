#include "engine/hub/download.h"

#include <errno.h>
#include <inttypes.h>
#include <sha1.h>
#include <sha2.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/base/file.h"
#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"

enum { LOCK_POLL_MICROSECONDS = 200 * 1000, GIT_TAG_LENGTH = 40, LARGE_TAG_LENGTH = 64 };

struct blob {
    const char *name;
    struct http_response facts;
    char *path, *partial_path, *lock_path;
};

struct download {
    struct hub_client *client;
    const struct blob *blob;
    struct file file;
    int64_t done_before;
    bool by_sha256;
    SHA2_CTX sha256;
    SHA1_CTX sha1;
};

/* -1 if there is no such file. */
static int64_t path_size(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 ? facts.st_size : -1;
}

/* A large file's tag is its SHA-256. A small one's is git's name for it, a SHA-1. */
static void hash_part(struct download *download, int64_t position, const void *bytes, int64_t count)
{
    if (position == 0) {
        char lead[32];
        int length = snprintf(lead, sizeof lead, "blob %" PRId64, download->blob->facts.size);
        SHA256Init(&download->sha256);
        SHA1Init(&download->sha1);
        SHA1Update(&download->sha1, (const uint8_t *)lead, (size_t)length + 1);
    }
    if (download->by_sha256)
        SHA256Update(&download->sha256, bytes, (size_t)count);
    else
        SHA1Update(&download->sha1, bytes, (size_t)count);
    download->client->done = download->done_before + position + count;
}

/* Some mirrors' tags are not checksums, and then only the size is checked. */
static bool hash_agrees(struct download *download)
{
    const struct http_response *facts = &download->blob->facts;
    size_t length = strlen(facts->tag);
    if (!facts->tag_is_hubs || strspn(facts->tag, "0123456789abcdef") != length ||
        (length != GIT_TAG_LENGTH && length != LARGE_TAG_LENGTH))
        return true;
    char digest[SHA256_DIGEST_STRING_LENGTH];
    return strcmp(facts->tag, download->by_sha256 ? SHA256End(&download->sha256, digest)
                                                  : SHA1End(&download->sha1, digest)) == 0;
}

static enum quench_status write_part(void *context, int64_t position, const void *bytes,
                                     int64_t count, struct quench_error *error)
{
    struct download *download = context;
    hash_part(download, position, bytes, count);
    return file_write(&download->file, position, bytes, count, error);
}

static enum quench_status fill_partial(struct download *download, struct quench_error *error)
{
    const struct blob *blob = download->blob;
    int64_t have = file_size(&download->file);
    if (have > blob->facts.size) {
        have = 0;
        TRY(file_resize(&download->file, 0, error));
    }
    char chunk[64 * KIB];
    hash_part(download, 0, "", 0);
    for (int64_t position = 0; position < have; position += (int64_t)sizeof chunk) {
        int64_t count = min64(have - position, sizeof chunk);
        TRY(file_read(&download->file, position, chunk, count, error));
        hash_part(download, position, chunk, count);
        TRY(hub_client_report(download->client, error));
    }
    TRY(hub_client_read(download->client, blob->name, have, blob->facts.size, write_part, download,
                        error));
    return file_sync(&download->file, error);
}

/* What an earlier attempt left may be damaged, so a resumed file gets a second, whole try. */
static enum quench_status download_blob(struct hub_client *client, const struct blob *blob,
                                        struct quench_error *error)
{
    struct download download = {.client = client,
                                .blob = blob,
                                .done_before = client->done,
                                .by_sha256 = strlen(blob->facts.tag) == LARGE_TAG_LENGTH};
    TRY(make_parent_folders(blob->path, error));
    for (int tries = path_size(blob->partial_path) > 0 ? 2 : 1; tries > 0; tries--) {
        TRY(file_open(&download.file, blob->partial_path, FILE_UPDATE, error));
        enum quench_status status = fill_partial(&download, error);
        file_close(&download.file);
        TRY(status);
        if (hash_agrees(&download))
            return path_rename(blob->partial_path, blob->path, error);
        TRY(path_remove(blob->partial_path, error));
    }
    return FAIL(error, QUENCH_FAILED,
                "%s arrived with the wrong checksum and was discarded: try again", blob->name);
}

/* The lock is the one that the Python client takes. */
static enum quench_status fetch_blob(struct hub_client *client, const struct blob *blob,
                                     struct quench_error *error)
{
    struct file lock;
    int64_t done_after = client->done + blob->facts.size;
    TRY(make_parent_folders(blob->lock_path, error));
    TRY(file_open(&lock, blob->lock_path, FILE_UPDATE, error));
    enum quench_status status = QUENCH_OK;
    while (status == QUENCH_OK && flock(lock.descriptor, LOCK_EX | LOCK_NB) &&
           errno == EWOULDBLOCK) {
        snprintf(client->doing, sizeof client->doing, "waiting for another download of %s",
                 blob->name);
        status = hub_client_report(client, error);
        usleep(LOCK_POLL_MICROSECONDS);
    }
    snprintf(client->doing, sizeof client->doing, "downloading %s", client->id);
    if (status == QUENCH_OK && path_size(blob->path) != blob->facts.size)
        status = download_blob(client, blob, error);
    if (status == QUENCH_OK)
        status = hub_cache_link(&client->cache, blob->name, blob->facts.tag, error);
    file_close(&lock);
    client->done = done_after;
    return status == QUENCH_OK ? hub_client_report(client, error) : status;
}

static enum quench_status examine_blob(struct hub_client *client, struct blob *blob,
                                       struct quench_error *error)
{
    TRY(hub_client_examine(client, blob->name, &blob->facts, error));
    const struct hub_cache *cache = &client->cache;
    blob->path = string_format("%s/blobs/%s", cache->folder, blob->facts.tag);
    blob->partial_path = string_format("%s/blobs/%s.incomplete", cache->folder, blob->facts.tag);
    blob->lock_path = string_format("%s/%s.lock", cache->locks, blob->facts.tag);
    return blob->path && blob->partial_path && blob->lock_path ? QUENCH_OK : FAIL_MEMORY(error);
}

static enum quench_status fetch_blobs(struct hub_client *client, struct blob *blobs, int count,
                                      struct quench_error *error)
{
    int64_t total = 0, lacking = 0;
    client->done = client->total = 0;
    for (int i = 0; i < count; i++) {
        TRY(examine_blob(client, &blobs[i], error));
        int64_t here = max64(max64(path_size(blobs[i].path), path_size(blobs[i].partial_path)), 0);
        total += blobs[i].facts.size;
        lacking += max64(blobs[i].facts.size - here, 0);
    }
    int64_t free_bytes = path_free_bytes(client->cache.folder);
    if (free_bytes >= 0 && lacking > free_bytes)
        return FAIL(
            error, QUENCH_NO_FIT,
            "%s needs %s more in %s, whose disk has %s free: make room, or set HF_HUB_CACHE",
            client->id, quench_format_size(lacking).text, client->cache.folder,
            quench_format_size(free_bytes).text);
    client->total = total;
    for (int i = 0; i < count; i++)
        TRY(fetch_blob(client, &blobs[i], error));
    return QUENCH_OK;
}

enum quench_status download_files(struct hub_client *client, const char *snapshot, json_t *names,
                                  struct quench_error *error)
{
    struct blob *blobs = NEW(struct blob, (int64_t)json_object_size(names));
    if (!blobs)
        return FAIL_MEMORY(error);
    int count = 0;
    const char *name;
    json_t *unused;
    json_object_foreach(names, name, unused)
    {
        if (!folder_has(snapshot, name))
            blobs[count++].name = name;
    }
    enum quench_status status = fetch_blobs(client, blobs, count, error);
    for (int i = 0; i < count; i++) {
        free(blobs[i].path);
        free(blobs[i].partial_path);
        free(blobs[i].lock_path);
    }
    free(blobs);
    return status;
}
