#include "engine/base/replace.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/base/file.h"

static bool is_stream(const struct stat *facts)
{
    return S_ISFIFO(facts->st_mode) || S_ISCHR(facts->st_mode);
}

static enum quench_status refuse(const char *path, const char *cause, struct quench_error *error)
{
    return FAIL_INPUT(error, "cannot write %s (%s): choose another name", path, cause);
}

static enum quench_status check(const char *path, const char *target, const char *folder,
                                struct file_kind kind, struct quench_error *error)
{
    struct stat facts;
    if (stat(path, &facts) != 0) {
        if (errno != ENOENT || !*path || path[strlen(path) - 1] == '/')
            return refuse(path, strerror(errno), error);
        if (path_exists(path))
            return refuse(path, "it is a link to nothing", error);
    } else if (S_ISDIR(facts.st_mode)) {
        return refuse(path, "it is a folder", error);
    } else if (is_stream(&facts)) {
        return QUENCH_OK;
    } else if (!S_ISREG(facts.st_mode) ||
               (facts.st_size > 0 && !kind.recognises(target, kind.context))) {
        return FAIL_INPUT(error, "%s exists, and is not %s: choose another name, or remove it",
                          path, kind.noun);
    } else if (!(facts.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) || access(path, W_OK) != 0) {
        return refuse(path, "it is read-only", error);
    }
    return access(folder, W_OK | X_OK) == 0 ? QUENCH_OK : refuse(path, strerror(errno), error);
}

enum quench_status replace_check(const char *path, struct file_kind kind,
                                 struct quench_error *error)
{
    char *target = path_absolute(path), *folder = target ? path_parent(target) : NULL;
    enum quench_status status =
        folder ? check(path, target, folder, kind, error) : FAIL_MEMORY(error);
    free(target);
    free(folder);
    return status;
}

static enum quench_status write_stream(const char *path, const char *text,
                                       struct quench_error *error)
{
    FILE *stream = fopen(path, "we");
    bool written = stream && fputs(text, stream) != EOF;
    if (stream && fclose(stream) == 0 && written)
        return QUENCH_OK;
    return FAIL(error, QUENCH_FAILED, "cannot write %s: %s", path, strerror(errno));
}

enum quench_status replace_save(const char *path, struct file_kind kind, const char *text,
                                struct quench_error *error)
{
    TRY(replace_check(path, kind, error));
    struct stat facts;
    bool existed = stat(path, &facts) == 0;
    if (existed && is_stream(&facts))
        return write_stream(path, text, error);
    char *target = path_absolute(path);
    enum quench_status status =
        target ? file_save(target, text, (int64_t)strlen(text), error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK && existed)
        chmod(target, facts.st_mode & ACCESSPERMS);
    free(target);
    /* A full disk stops a run, which can resume. A save has simply failed. */
    return status == QUENCH_STOPPED ? error->status = QUENCH_FAILED : status;
}
