#include "engine/formats/parts.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/file.h"
#include "engine/base/string.h"

#define EXTENSION ".gguf"
#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"

enum { SUFFIX_LENGTH = sizeof "-00001-of-00002" EXTENSION - 1 };

static int stem_length(const char *whole)
{
    return (int)(strlen(whole) - (string_ends_with(whole, EXTENSION) ? strlen(EXTENSION) : 0));
}

static bool is_part_suffix(const char *text)
{
    return fnmatch("-" NUMBER "-of-" NUMBER EXTENSION, text, 0) == 0;
}

char *parts_path(const char *whole, int part, int count)
{
    if (count == 1)
        return string_copy(whole);
    return string_format("%.*s-%05d-of-%05d" EXTENSION, stem_length(whole), whole, part + 1, count);
}

char *parts_mmproj_path(const char *whole)
{
    const char *name = path_name(whole);
    return string_format("%.*smmproj-%s", (int)(name - whole), whole, name);
}

bool parts_is_mmproj_tensor(const char *name)
{
    return string_starts_with(name, "v.") || string_starts_with(name, "a.") ||
           string_starts_with(name, "mm.");
}

char *parts_whole_path(const char *path)
{
    int stem = (int)strlen(path) - SUFFIX_LENGTH;
    return stem >= 0 && is_part_suffix(path + stem) ? string_format("%.*s" EXTENSION, stem, path)
                                                    : string_copy(path);
}

char *parts_find_path(const char *path)
{
    if (path_exists(path))
        return string_copy(path);
    const char *name = path_name(path);
    size_t stem = (size_t)stem_length(name);
    char *folder = path_parent(path), first[SUFFIX_LENGTH + 1] = "";
    if (!folder)
        return NULL;
    DIR *listing = opendir(folder);
    for (struct dirent *entry; listing && (entry = readdir(listing));)
        if (strncmp(entry->d_name, name, stem) == 0 && is_part_suffix(entry->d_name + stem) &&
            (!*first || strcmp(entry->d_name + stem, first) < 0))
            memcpy(first, entry->d_name + stem, sizeof first);
    if (listing)
        closedir(listing);
    free(folder);
    return *first ? string_format("%.*s%s", stem_length(path), path, first) : string_copy(path);
}

bool parts_taken(const char *whole)
{
    char *found = parts_find_path(whole);
    bool taken = path_exists(found ? found : whole);
    free(found);
    return taken;
}
