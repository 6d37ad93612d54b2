#include "engine/base/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "engine/base/file.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"

bool is_inner_path(const char *name)
{
    for (const char *at = name; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == '\\')
            return false;
    }
    for (;; name++) {
        size_t length = strcspn(name, "/");
        if (strspn(name, ".") >= length)
            return false;
        name += length;
        if (!*name)
            return true;
    }
}

bool folder_has(const char *folder, const char *name)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && access(path, F_OK) == 0;
}

enum quench_status folder_load_json(const char *folder, const char *name, json_t **object,
                                    struct quench_error *error)
{
    char *path = string_format("%s/%s", folder, name);
    *object = NULL;
    enum quench_status status = path ? json_file_load(path, object, error) : FAIL_MEMORY(error);
    free(path);
    return status;
}

enum quench_status make_parent_folders(const char *path, struct quench_error *error)
{
    char *parent = path_parent(path);
    enum quench_status status = parent ? path_make_folders(parent, error) : FAIL_MEMORY(error);
    free(parent);
    return status;
}

enum quench_status save_in_folder(const char *folder, const char *name, const void *bytes,
                                  int64_t count, struct quench_error *error)
{
    char *path = string_format("%s/%s", folder, name);
    enum quench_status status = path ? make_parent_folders(path, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = file_save(path, bytes, count, error);
    free(path);
    return status;
}

static int is_not_dots(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_bytes(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

enum quench_status folder_visit(const char *folder, const char *inner, name_visitor *visit,
                                void *context, struct quench_error *error)
{
    char path[PATH_MAX];
    struct dirent **entries;
    snprintf(path, sizeof path, "%s/%s", folder, inner ? inner : "");
    int count = scandir(path, &entries, is_not_dots, by_bytes);
    if (count < 0)
        return errno == ENOMEM ? FAIL_MEMORY(error)
                               : FAIL_INPUT(error, "cannot list %s: %s", path, strerror(errno));
    enum quench_status status = QUENCH_OK;
    for (int i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%s%s%s", inner ? inner : "", inner ? "/" : "",
                 entries[i]->d_name);
        status = status == QUENCH_OK ? visit(context, path, error) : status;
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

bool name_matches(const char *name, const char *globs)
{
    for (int length; *globs; globs += length + (globs[length] == ' ')) {
        char glob[64];
        length = (int)strcspn(globs, " ");
        snprintf(glob, sizeof glob, "%.*s", length, globs);
        if (fnmatch(glob, name, FNM_PATHNAME | FNM_PERIOD | FNM_CASEFOLD) == 0)
            return true;
    }
    return false;
}
