#include "engine/text/hub/splits.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/tokenizer/steps.h"

#define KINDS "Parquet, JSON, Arrow, CSV or text"

enum { NAME_ROOM = 128, MOST_SPLITS = 64, MOST_HUB_FILES = 1024, MOST_FOLDER_FILES = 1 << 16 };

struct search {
    struct split_files *files;
    struct quench_error *error;
    const char *id, *config_name, *split;
    json_t *config; /* from the card */
    bool settled;   /* it is the one asked for, or the default */
    int config_count;
    char config_names[400];
    json_t *splits; /* its keys are those that have files */
    bool has_file;  /* of the split's name */
    enum quench_status (*visit)(struct search *search, const char *name);
};

static void add_name(char *list, size_t room, const char *name)
{
    size_t length = strlen(list);
    snprintf(list + length, room - length, "%s%s", length ? ", " : "", name);
}

/* ---- The card ---- */

static enum quench_status read_config(struct scanner *scanner, void *context)
{
    struct search *search = context;
    json_t *config;
    TRY(scanner_tree(scanner, &config));
    const char *name = steps_string(config, "config_name", "default");
    add_name(search->config_names, sizeof search->config_names, name);
    bool wanted = search->config_name ? strcmp(name, search->config_name) == 0
                                      : strcmp(name, "default") == 0 ||
                                            json_is_true(json_object_get(config, "default"));
    if (search->config_count++ == 0 || (wanted && !search->settled)) {
        json_decref(search->config);
        search->config = json_incref(config);
        search->settled = wanted;
    }
    json_decref(config);
    return QUENCH_OK;
}

static enum quench_status read_card(struct scanner *scanner, void *search)
{
    if (scanner_key_is(scanner, "configs") && scanner_look(scanner) == '[')
        return scanner_each(scanner, '[', read_config, search);
    return scanner_skip(scanner);
}

static enum quench_status find_card(struct scanner *scanner, void *search)
{
    if (scanner_key_is(scanner, "cardData") && scanner_look(scanner) == '{')
        return scanner_each(scanner, '{', read_card, search);
    return scanner_skip(scanner);
}

/* ---- A file's split ---- */

/* 0 for a file that holds no rows. Of a hub split's files, only the highest rank is read. */
static int data_rank(const char *name)
{
    static const char *const kinds[] = {"*.txt *.txt.gz *.txt.zst",
                                        "*.[ct]sv *.[ct]sv.gz *.[ct]sv.zst", "*.arrow",
                                        "*.parquet *.json *.jsonl *.ndjson *.json*.gz *.json*.zst"};
    int rank = COUNT_OF(kinds);
    while (rank > 0 && !name_matches(path_name(name), kinds[rank - 1]))
        rank--;
    return name_matches(path_name(name),
                        ".* dataset_*.json config.json state.json requirements.txt "
                        "LICENSE* README* metadata.csv cache-*.arrow")
               ? 0
               : rank;
}

/* `patterns` is one or a list. "**" goes through any folders, or none. */
static bool matches(const json_t *patterns, const char *name)
{
    for (size_t i = 0; i < json_array_size(patterns); i++)
        if (matches(json_array_get(patterns, i), name))
            return true;
    const char *pattern = json_string_value(patterns);
    if (!pattern)
        return false;
    pattern += string_starts_with(pattern, "./") ? 2 : 0;
    const char *deep = strstr(pattern, "**/");
    char shallow[PATH_MAX];
    snprintf(shallow, sizeof shallow, "%.*s%s", deep ? (int)(deep - pattern) : 0, pattern,
             deep ? deep + 3 : pattern);
    return fnmatch(shallow, name, FNM_PATHNAME) == 0 ||
           (strstr(pattern, "**") && fnmatch(pattern, name, 0) == 0);
}

/* An entry is {split, path}, or a pattern of the training split. */
static bool entry_gives(const json_t *entry, const char *name, const char **split)
{
    *split = steps_string(entry, "split", "train");
    return matches(json_is_object(entry) ? json_object_get(entry, "path") : entry, name);
}

static bool has_word(const char *name, const char *word)
{
    for (const char *at = name; (at = strcasestr(at, word)); at++)
        if ((at == name || !isalpha((unsigned char)at[-1])) &&
            !isalpha((unsigned char)at[strlen(word)]))
            return true;
    return false;
}

/* As the datasets library reads names. Empty if this one tells nothing. */
static const char *split_by_name(const char *name, char room[static NAME_ROOM])
{
    static const char *const words[][2] = {
        {"train", "train"},      {"training", "train"}, {"validation", "validation"},
        {"valid", "validation"}, {"val", "validation"}, {"dev", "validation"},
        {"test", "test"},        {"testing", "test"},   {"eval", "test"},
        {"evaluation", "test"}};
    if (fnmatch("data/*-[0-9][0-9][0-9][0-9][0-9]-of-*", name, FNM_PATHNAME) == 0) {
        snprintf(room, NAME_ROOM, "%.*s", (int)strcspn(path_name(name), "-"), path_name(name));
        return room;
    }
    for (int i = 0; i < COUNT_OF(words); i++)
        if (has_word(name, words[i][0]))
            return words[i][1];
    return "";
}

/* Calls `found` with each split that has the file. */
static enum quench_status
each_split(struct search *search, const char *path,
           enum quench_status (*found)(struct search *search, const char *path, const char *split))
{
    const char *folder =
        search->config ? steps_string(search->config, "data_dir", NULL) : search->config_name;
    size_t length = folder ? strlen(folder) - string_ends_with(folder, "/") : 0;
    if (!data_rank(path) || (length && (strncmp(path, folder, length) != 0 || path[length] != '/')))
        return QUENCH_OK;
    const char *name = path + (length ? length + 1 : 0), *split;
    const json_t *entries = json_object_get(search->config, "data_files");
    if (!entries) {
        char room[NAME_ROOM];
        return found(search, path, split_by_name(name, room));
    }
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (entry_gives(json_array_get(entries, i), name, &split))
            TRY(found(search, path, split));
    return !json_is_array(entries) && entry_gives(entries, name, &split)
               ? found(search, path, split)
               : QUENCH_OK;
}

/* ---- The list of files ---- */

static enum quench_status read_sibling(struct scanner *scanner, void *context)
{
    struct search *search = context;
    json_t *sibling;
    TRY(scanner_tree(scanner, &sibling));
    const char *name = steps_string(sibling, "rfilename", "");
    enum quench_status status =
        is_inner_path(name) && strlen(name) < 1024 ? search->visit(search, name) : QUENCH_OK;
    json_decref(sibling);
    return status;
}

static enum quench_status find_siblings(struct scanner *scanner, void *search)
{
    return scanner_key_is(scanner, "siblings") ? scanner_each(scanner, '[', read_sibling, search)
                                               : scanner_skip(scanner);
}

static enum quench_status note_split(struct search *search, const char *path, const char *split)
{
    (void)path;
    bool kept = json_object_size(search->splits) < MOST_SPLITS ||
                (search->split && strcmp(split, search->split) == 0);
    return kept && json_object_set_new_nocheck(search->splits, split, json_true())
               ? FAIL_MEMORY(search->error)
               : QUENCH_OK;
}

static enum quench_status survey(struct search *search, const char *path)
{
    search->has_file |= search->split && strcmp(path, search->split) == 0;
    return each_split(search, path, note_split);
}

/* Keeps the first `most` in order. */
static enum quench_status insert(struct split_files *files, const char *path, int64_t most,
                                 struct quench_error *error)
{
    int64_t at = files->count;
    while (at > 0 && strcmp(files->names[at - 1], path) > 0)
        at--;
    if (at > 0 && strcmp(files->names[at - 1], path) == 0)
        return QUENCH_OK;
    char *copy =
        RESERVE(files->names, files->capacity, files->count + 1) ? string_copy(path) : NULL;
    if (!copy)
        return FAIL_MEMORY(error);
    memmove(files->names + at + 1, files->names + at,
            (size_t)(files->count - at) * sizeof *files->names);
    files->names[at] = copy;
    if (++files->count > most)
        free(files->names[--files->count]);
    return QUENCH_OK;
}

static enum quench_status keep_file(struct search *search, const char *path, const char *split)
{
    struct split_files *files = search->files;
    int gain = files->count ? data_rank(path) - data_rank(*files->names) : 0;
    if (strcmp(split, search->split) != 0 || gain < 0)
        return QUENCH_OK;
    if (gain > 0)
        split_files_free(files);
    return insert(files, path, MOST_HUB_FILES, search->error);
}

static enum quench_status gather(struct search *search, const char *path)
{
    return each_split(search, path, keep_file);
}

static enum quench_status choose_split(struct search *search)
{
    json_t *splits = search->splits;
    if (json_object_size(splits) == 0)
        return FAIL_INPUT(search->error,
                          "%s has no " KINDS
                          " files%s: save its rows as one of those, and give that file",
                          search->id, search->config_name ? " in that configuration" : "");
    /* Where no name tells of a split, all files are for training. */
    if (json_object_size(splits) == 1 &&
        (!search->split || (json_object_get(splits, "") && strcmp(search->split, "train") == 0)))
        search->split = json_object_iter_key(json_object_iter(splits));
    if (!search->split)
        search->split = json_object_get(splits, "train_sft") && !json_object_get(splits, "train")
                            ? "train_sft"
                            : "train";
    if (json_object_get(splits, search->split))
        return QUENCH_OK;
    char names[400] = "";
    for (void *at = json_object_iter(splits); at; at = json_object_iter_next(splits, at))
        if (*json_object_iter_key(at) || json_object_size(splits) == 1)
            add_name(names, sizeof names,
                     *json_object_iter_key(at) ? json_object_iter_key(at) : "train");
    return FAIL_INPUT(search->error,
                      "%s has no split '%s': end its name with a colon and one of %s", search->id,
                      search->split, names);
}

static enum quench_status find(struct search *search, struct scanner *scanner)
{
    struct text_position start = scanner->at;
    TRY(scanner_each(scanner, '{', find_card, search));
    scanner->at = start;
    search->visit = survey;
    TRY(scanner_each(scanner, '{', find_siblings, search));
    if (search->has_file)
        return keep_file(search, search->split, search->split);
    if (!search->settled && search->config_count > (search->config_name ? 0 : 1))
        return FAIL_INPUT(
            search->error,
            "%s needs a configuration, as in hf:%s/NAME:train, where NAME is one of %s", search->id,
            search->id, search->config_names);
    TRY(choose_split(search));
    scanner->at = start;
    search->visit = gather;
    return scanner_each(scanner, '{', find_siblings, search);
}

enum quench_status split_files_find(struct split_files *files, struct scanner *description,
                                    const char *id, const char *config, const char *split)
{
    struct search search = {files, description->error, id, config, split, .splits = json_object()};
    enum quench_status status =
        search.splits ? find(&search, description) : FAIL_MEMORY(search.error);
    json_decref(search.config);
    json_decref(search.splits);
    return status;
}

/* ---- A folder ---- */

static int by_name(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

static enum quench_status add_entry(struct split_files *files, FTS *walk, FTSENT *entry,
                                    struct quench_error *error)
{
    int kind = entry->fts_info;
    if (entry->fts_level > 0 && name_matches(entry->fts_name, ".* __MACOSX")) {
        fts_set(walk, entry, FTS_SKIP);
        return QUENCH_OK;
    }
    if (kind == FTS_DNR || kind == FTS_ERR)
        return FAIL_INPUT(error, "cannot read %s: %s", entry->fts_path, strerror(entry->fts_errno));
    /* A dangling link is kept, so that opening it says what is missing. */
    bool is_file =
        kind == FTS_F ? entry->fts_statp->st_size > 0 : kind == FTS_SLNONE || kind == FTS_NS;
    if (!is_file || !data_rank(entry->fts_name))
        return QUENCH_OK;
    return files->count < MOST_FOLDER_FILES
               ? insert(files, entry->fts_path, MOST_FOLDER_FILES, error)
               : FAIL_INPUT(error, "%s is beyond %d data files: give a smaller folder",
                            entry->fts_path, MOST_FOLDER_FILES);
}

static enum quench_status keep_training_split(struct split_files *files, const char *folder,
                                              struct quench_error *error)
{
    const char *unnamed = NULL, *other = NULL, *best = NULL;
    char room[NAME_ROOM], first[NAME_ROOM] = "";
    size_t start = strlen(folder) + !string_ends_with(folder, "/");
    for (int64_t i = 0; i < files->count; i++) {
        const char *split = split_by_name(files->names[i] + start, room);
        if (i == 0)
            snprintf(first, sizeof first, "%s", split);
        unnamed = *split ? unnamed : files->names[i];
        other = strcmp(split, first) != 0 ? files->names[i] : other;
        if (strcmp(split, "train") == 0 || (!best && strcmp(split, "train_sft") == 0))
            best = split[5] ? "train_sft" : "train";
    }
    if (!other || (unnamed && !best)) /* one split, or names that only happen to have such words */
        return QUENCH_OK;
    if (unnamed || !best)
        return FAIL_INPUT(error,
                          "the names in %s do not tell which files to read, such as whether %s is "
                          "one: give those files, or a folder of them alone",
                          folder, unnamed ? unnamed : other);
    int64_t kept = 0;
    for (int64_t i = 0; i < files->count; i++) {
        if (strcmp(split_by_name(files->names[i] + start, room), best) == 0)
            files->names[kept++] = files->names[i];
        else
            free(files->names[i]);
    }
    files->count = kept;
    return QUENCH_OK;
}

enum quench_status split_files_in_folder(struct split_files *files, const char *folder,
                                         struct quench_error *error)
{
    FTS *walk = fts_open((char *[]){(char *)folder, NULL}, FTS_LOGICAL, by_name);
    if (!walk)
        return FAIL_MEMORY(error);
    enum quench_status status = QUENCH_OK;
    for (FTSENT *entry; status == QUENCH_OK && (errno = 0, entry = fts_read(walk));)
        status = add_entry(files, walk, entry, error);
    if (status == QUENCH_OK && errno)
        status = FAIL(error, QUENCH_FAILED, "cannot read %s: %s", folder, strerror(errno));
    fts_close(walk);
    TRY(status);
    if (folder_has(folder, "config.json") && folder_has(folder, "tokenizer_config.json"))
        return FAIL_INPUT(error, "%s is a model: give a file of text, or a data set's folder",
                          folder);
    return files->count ? keep_training_split(files, folder, error)
                        : FAIL_INPUT(error,
                                     "%s has no " KINDS " files under their usual extensions: "
                                     "give the files themselves",
                                     folder);
}

void split_files_free(struct split_files *files)
{
    while (files->count > 0)
        free(files->names[--files->count]);
    free(files->names);
    *files = (struct split_files){0};
}
