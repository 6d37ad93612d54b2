#include "engine/run/partial.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/base/lock.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/store/store.h"

static const char OWNER[] = "owner", PUBLISHING[] = "publishing";

char *partial_path(const struct partial *partial, const char *name)
{
    return string_format("%s/%s", partial->folder, name);
}

static bool holds_only_lock(const char *folder)
{
    DIR *listing = opendir(folder);
    bool empty = listing != NULL;
    for (struct dirent *entry; empty && (entry = readdir(listing));)
        empty = !strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..") ||
                !strcmp(entry->d_name, PARTIAL_LOCK);
    if (listing)
        closedir(listing);
    return empty;
}

/*
 * A holder with no live run is only inspecting the folder, or is about to begin. Without this wait,
 * two commands that start together could each turn the other away.
 */
static bool take_lock(const struct file *lock)
{
    enum { TRIES = 500, MICROSECONDS_BETWEEN = 10000 };
    for (int tries = 1; !lock_take(lock, 0); tries++) {
        if (tries == TRIES || lock_is_held_from(lock->path, 1))
            return false;
        usleep(MICROSECONDS_BETWEEN);
    }
    /* A run that has just ended has removed the file, and a lock on that keeps nobody out. */
    return !file_is_removed(lock);
}

static enum quench_status take_folder(struct partial *partial, const char *lock,
                                      struct quench_error *error)
{
    if (path_exists(partial->folder) && !path_exists(lock) && !holds_only_lock(partial->folder))
        return FAIL_INPUT(error,
                          "%s is in the way, and is not a run's: move it, or choose another "
                          "output",
                          partial->folder);
    TRY(path_make_folders(partial->folder, error));
    TRY(file_open(&partial->lock, lock, FILE_UPDATE, error));
    if (!take_lock(&partial->lock))
        return FAIL_INPUT(error,
                          "another run is writing %s now: wait for it, pause it (quench runs lists "
                          "it), or choose another output",
                          partial->output);
    return QUENCH_OK;
}

/* The owner's file is "ID CREATED NONCE", where 0.1.0 wrote no nonce. Unread, it would make a run's
 * work look like nobody's. */
static enum quench_status read_marks(struct partial *partial, struct quench_error *error)
{
    char *owner = partial_path(partial, OWNER), *publishing = partial_path(partial, PUBLISHING);
    char *text = NULL, *end;
    int64_t length;
    enum quench_status status = owner && publishing ? QUENCH_OK : FAIL_MEMORY(error);
    if (status == QUENCH_OK && path_exists(owner))
        status = file_load(owner, MIB, &text, &length, error);
    if (text) {
        partial->owner = strtoll(text, &end, 10);
        partial->owner_created = strtoll(end, &end, 10);
        partial->owner_nonce = strtoll(end, NULL, 10);
    }
    partial->was_whole = publishing && path_exists(publishing);
    free(text);
    free(owner);
    free(publishing);
    return status;
}

enum quench_status partial_open(struct partial *partial, const char *output,
                                struct quench_error *error)
{
    *partial = (struct partial){.output = string_copy(output),
                                .folder = string_format("%s" PARTIAL_SUFFIX, output),
                                .data = string_format("%s" PARTIAL_SUFFIX "/data", output)};
    char *lock = partial->folder ? partial_path(partial, PARTIAL_LOCK) : NULL;
    enum quench_status status = lock && partial->output && partial->data
                                    ? take_folder(partial, lock, error)
                                    : FAIL_MEMORY(error);
    free(lock);
    if (status == QUENCH_OK)
        status = read_marks(partial, error);
    if (status != QUENCH_OK)
        partial_close(partial);
    return status;
}

void partial_close(struct partial *partial)
{
    file_close(&partial->lock);
    free(partial->output);
    free(partial->folder);
    free(partial->data);
    *partial = (struct partial){0};
}

bool partial_belongs_to(const struct partial *partial, const struct quench_run *run)
{
    return partial->owner == run->id && partial->owner_created == run->created &&
           partial->owner_nonce == run->nonce;
}

bool partial_is_copy(const struct partial *partial, const struct quench_run *run)
{
    char *output = path_absolute(run->output); /* the old path may now be a link to the new */
    struct partial original = {.folder = string_format("%s" PARTIAL_SUFFIX, run->output)};
    bool is_copy = output && original.folder && strcmp(output, partial->output) != 0 &&
                   read_marks(&original, &(struct quench_error){0}) == QUENCH_OK &&
                   partial_belongs_to(&original, run);
    free(output);
    free(original.folder);
    return is_copy;
}

static enum quench_status save(const struct partial *partial, const char *name, const char *text,
                               struct quench_error *error)
{
    char *path = partial_path(partial, name);
    enum quench_status status =
        path ? file_save(path, text, (int64_t)strlen(text), error) : FAIL_MEMORY(error);
    free(path);
    return status;
}

enum quench_status partial_claim(struct partial *partial, const struct quench_run *run,
                                 struct quench_error *error)
{
    if (partial_belongs_to(partial, run))
        return QUENCH_OK;
    if (partial->owner)
        return FAIL_INPUT(error,
                          "%s now holds the work of another run: finish or cancel that one first",
                          partial->folder);
    char text[72];
    snprintf(text, sizeof text, "%" PRId64 " %" PRId64 " %" PRId64 "\n", run->id, run->created,
             run->nonce);
    TRY(save(partial, OWNER, text, error));
    partial->owner = run->id;
    partial->owner_created = run->created;
    partial->owner_nonce = run->nonce;
    return QUENCH_OK;
}

void partial_go_live(const struct partial *partial, int64_t run)
{
    lock_take(&partial->lock, run); /* free, since it is only ever held with byte 0 */
}

static int64_t used_bytes(const char *folder)
{
    int64_t bytes = 0;
    DIR *listing = opendir(folder);
    struct stat about;
    for (struct dirent *entry; listing && (entry = readdir(listing));)
        if (fstatat(dirfd(listing), entry->d_name, &about, 0) == 0 && S_ISREG(about.st_mode))
            bytes += (int64_t)about.st_blocks * 512;
    if (listing)
        closedir(listing);
    return bytes;
}

int64_t partial_used_bytes(const struct partial *partial)
{
    return used_bytes(partial->folder) + used_bytes(partial->data);
}

static enum quench_status fail_appeared(const char *path, struct quench_error *error)
{
    return FAIL(error, QUENCH_STOPPED,
                "%s appeared while the run was going: move it away, then resume", path);
}

enum quench_status partial_publish(const struct partial *partial, struct quench_error *error)
{
    if (path_exists(partial->output))
        return fail_appeared(partial->output, error);
    TRY(save(partial, PUBLISHING, "", error));
    return path_rename(partial->data, partial->output, error);
}

static enum quench_status move_out(const struct partial *partial, const char *name,
                                   struct quench_error *error)
{
    int folder = (int)(path_name(partial->output) - partial->output);
    char *from = string_format("%s/%s", partial->data, name);
    char *to = string_format("%.*s%s", folder, partial->output, name);
    enum quench_status status = from && to ? QUENCH_OK : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = path_exists(to) ? fail_appeared(to, error) : path_rename(from, to, error);
    free(from);
    free(to);
    return status;
}

static int is_not_dots(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

/* A split file is opened by its first part, so nothing looks whole before all of it is there. */
enum quench_status partial_publish_files(const struct partial *partial, struct quench_error *error)
{
    TRY(save(partial, PUBLISHING, "", error));
    struct dirent **entries;
    int count = scandir(partial->data, &entries, is_not_dots, alphasort);
    if (count < 0)
        return FAIL(error, QUENCH_FAILED, "cannot list %s: %s", partial->data, strerror(errno));
    enum quench_status status = QUENCH_OK;
    while (count-- > 0) {
        if (status == QUENCH_OK)
            status = move_out(partial, entries[count]->d_name, error);
        free(entries[count]);
    }
    free((void *)entries);
    return status;
}

bool partial_is_published(const struct partial *partial)
{
    return partial->was_whole && !path_exists(partial->data) && path_exists(partial->output);
}

typedef bool path_filter(const void *context, const char *path);

static enum quench_status remove_all_but(const char *folder, path_filter *wanted,
                                         const void *context, struct quench_error *error)
{
    enum quench_status status = QUENCH_OK;
    DIR *listing = opendir(folder);
    for (struct dirent *entry; listing && status == QUENCH_OK && (entry = readdir(listing));) {
        char *path = string_format("%s/%s", folder, entry->d_name);
        if (!path)
            status = FAIL_MEMORY(error);
        else if (is_not_dots(entry) && !wanted(context, path))
            status = path_remove(path, error);
        free(path);
    }
    if (listing)
        closedir(listing);
    return status;
}

enum quench_status partial_prune(const struct partial *partial, path_filter *wanted,
                                 const void *context, struct quench_error *error)
{
    return remove_all_but(partial->data, wanted, context, error);
}

static enum quench_status remove_entry(const struct partial *partial, const char *name,
                                       struct quench_error *error)
{
    char *path = partial_path(partial, name);
    enum quench_status status = path ? path_remove(path, error) : FAIL_MEMORY(error);
    free(path);
    return status;
}

enum quench_status partial_reopen(struct partial *partial, struct quench_error *error)
{
    partial->was_whole = false;
    return remove_entry(partial, PUBLISHING, error);
}

/* NFS keeps a removed file that is still open under a hidden name. */
static bool is_mark(const void *unused, const char *path)
{
    (void)unused;
    const char *name = path_name(path);
    return name[0] == '.' || strcmp(name, PARTIAL_LOCK) == 0 || strcmp(name, OWNER) == 0;
}

/* First the mark, lest half-removed data pass for whole; the owner last, so that it is found. */
enum quench_status partial_clear(struct partial *partial, bool disown, struct quench_error *error)
{
    TRY(partial_reopen(partial, error));
    TRY(remove_all_but(partial->folder, is_mark, NULL, error));
    if (!disown)
        return QUENCH_OK;
    partial->owner = 0;
    return remove_entry(partial, OWNER, error);
}

/* A folder that has lost its lock file, and is not empty, counts as not a run's. */
enum quench_status partial_remove(struct partial *partial, struct quench_error *error)
{
    TRY(partial_clear(partial, true, error));
    return path_remove(partial->folder, error);
}
