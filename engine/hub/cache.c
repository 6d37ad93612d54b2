#include "engine/hub/cache.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "engine/base/file.h"
#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/base/system.h"

#define MODEL_PREFIX "models--"

static const char WORD_LETTERS[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";

/* The length of the word that starts the text, or 0 if it is not a sound one. */
static size_t word_length(const char *text)
{
    size_t length = strspn(text, WORD_LETTERS);
    return length < HUB_WORD_SIZE - 1 && text[0] != '.' && text[0] != '-' ? length : 0;
}

bool hub_is_word(const char *text)
{
    return word_length(text) && !text[word_length(text)];
}

bool hub_is_revision(const char *text)
{
    size_t length = word_length(text);
    return length && (text[length] == '/' ? hub_is_revision(text + length + 1) : !text[length]) &&
           strlen(text) < HUB_WORD_SIZE;
}

bool hub_is_id(const char *text)
{
    size_t owner = word_length(text), name = text[owner] == '/' ? word_length(text + owner + 1) : 0;
    size_t length = owner + 1 + name;
    return owner && name && !memmem(text, length, "--", 2) &&
           (text[length] == '@' ? hub_is_revision(text + length + 1) : !text[length]);
}

bool hub_is_plain_id(const char *text)
{
    return hub_is_id(text) && !strchr(text, '@');
}

/* A snapshot is models--OWNER--NAME/snapshots/COMMIT. */
struct model_name hub_name_of(const char *source)
{
    struct model_name found = {"", ""};
    const char *owner = strstr(source, "/models--");
    owner = owner ? owner + strlen("/models--") : NULL;
    const char *name = owner ? strstr(owner, "--") : NULL;
    int length = name ? (int)strcspn(name + 2, "/") : 0;
    if (name && string_starts_with(name + 2 + length, "/snapshots/"))
        snprintf(found.id, sizeof found.id, "%.*s/%.*s", (int)(name - owner), owner, length,
                 name + 2);
    else if (hub_is_id(source))
        snprintf(found.id, sizeof found.id, "%.*s", (int)strcspn(source, "@"), source);
    if (!hub_is_plain_id(found.id))
        *found.id = '\0';
    snprintf(found.name, sizeof found.name, "%s", path_name(*found.id ? found.id : source));
    if (string_has_extension(found.name, ".gguf"))
        *strrchr(found.name, '.') = '\0';
    return found;
}

/* `base` and then `rest`, with a leading ~ expanded as the Python client does. */
static char *expanded(const char *base, const char *rest)
{
    const char *home = system_variable("HOME");
    bool tilde = base[0] == '~' && (!base[1] || base[1] == '/');
    return string_format("%s%s%s", !tilde ? "" : home ? home : ".", base + tilde, rest);
}

static char *in_hub_home(const char *rest)
{
    const char *home = system_variable("HF_HOME"), *caches = system_variable("XDG_CACHE_HOME");
    if (home)
        return expanded(home, rest);
    char path[32];
    snprintf(path, sizeof path, "/huggingface%s", rest);
    return expanded(caches ? caches : "~/.cache", path);
}

/* NULL when memory runs out. */
static char *cache_root(void)
{
    const char *given = system_variable("HF_HUB_CACHE");
    given = given ? given : system_variable("HUGGINGFACE_HUB_CACHE");
    char *path = given ? expanded(given, "") : in_hub_home("/hub");
    char *root = path ? path_absolute(path) : NULL;
    free(path);
    return root;
}

const char *hub_endpoint(void)
{
    const char *endpoint = system_variable("HF_ENDPOINT");
    return endpoint ? endpoint : "https://huggingface.co";
}

bool hub_is_offline(void)
{
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = system_variable("HF_HUB_OFFLINE");
    value = value ? value : system_variable("TRANSFORMERS_OFFLINE");
    for (int i = 0; value && i < COUNT_OF(yes); i++) {
        if (strcasecmp(value, yes[i]) == 0)
            return true;
    }
    return false;
}

/* The text up to its first white space, or NULL if that is empty. */
static char *first_word(const char *text)
{
    text += strspn(text, " \t\r\n");
    return *text ? string_format("%.*s", (int)strcspn(text, " \t\r\n"), text) : NULL;
}

/* Frees `path`, which may be NULL. */
static char *first_word_of_file(char *path)
{
    char *text = NULL, *word = NULL;
    struct quench_error ignored;
    if (path && quench_text_load(path, 16 * KIB, &text, &ignored) == QUENCH_OK)
        word = first_word(text);
    free(text);
    free(path);
    return word;
}

char *hub_token(void)
{
    const char *token = system_variable("HF_TOKEN"), *path = system_variable("HF_TOKEN_PATH");
    token = token ? token : system_variable("HUGGING_FACE_HUB_TOKEN");
    return token ? first_word(token)
                 : first_word_of_file(path ? expanded(path, "") : in_hub_home("/token"));
}

/* A commit's hash stands for itself. */
static void read_commit(const struct hub_cache *cache, char commit[HUB_WORD_SIZE])
{
    const char *revision = cache->revision;
    char *word = strlen(revision) == 40 && strspn(revision, "0123456789abcdef") == 40
                     ? string_copy(revision)
                     : first_word_of_file(string_format("%s/refs/%s", cache->folder, revision));
    snprintf(commit, HUB_WORD_SIZE, "%s", word && hub_is_word(word) ? word : "");
    free(word);
}

enum quench_status hub_cache_open(struct hub_cache *cache, bool is_dataset, const char *id,
                                  const char *revision, struct quench_error *error)
{
    *cache = (struct hub_cache){.revision = revision ? revision : "main"};
    const char *prefix = is_dataset ? "datasets--" : MODEL_PREFIX;
    int owner = (int)strcspn(id, "/");
    char *root = cache_root();
    char *name = string_format("%s%.*s--%s", prefix, owner, id, id + owner + 1);
    if (root && name) {
        cache->folder = string_format("%s/%s", root, name);
        cache->locks = string_format("%s/.locks/%s", root, name);
    }
    free(root);
    free(name);
    if (!cache->folder || !cache->locks)
        return FAIL_MEMORY(error);
    read_commit(cache, cache->commit);
    return QUENCH_OK;
}

void hub_cache_close(struct hub_cache *cache)
{
    free(cache->folder);
    free(cache->locks);
    *cache = (struct hub_cache){0};
}

char *hub_cache_snapshot(const struct hub_cache *cache)
{
    return string_format("%s/snapshots/%s", cache->folder, cache->commit);
}

char *hub_cache_notes(const struct hub_cache *cache)
{
    return string_format("%s/.quench/%s", cache->folder, cache->commit);
}

/* Where the file system has no links, the blob itself moves into the snapshot. */
static enum quench_status make_link(const char *target, const char *blob, const char *path,
                                    struct quench_error *error)
{
    TRY(make_parent_folders(path, error));
    if (access(path, F_OK) != 0)
        unlink(path); /* a link whose blob was removed */
    if (symlink(target, path) == 0 || errno == EEXIST)
        return QUENCH_OK;
    return path_rename(blob, path, error);
}

enum quench_status hub_cache_link(const struct hub_cache *cache, const char *name, const char *tag,
                                  struct quench_error *error)
{
    struct builder relative = {0};
    for (const char *slash = name; (slash = strchr(slash, '/')); slash++)
        builder_format(&relative, "../");
    builder_format(&relative, "../../blobs/%s", tag);
    char *target = builder_finish(&relative);
    char *blob = string_format("%s/blobs/%s", cache->folder, tag);
    char *path = string_format("%s/snapshots/%s/%s", cache->folder, cache->commit, name);
    enum quench_status status =
        target && blob && path ? make_link(target, blob, path, error) : FAIL_MEMORY(error);
    free(target);
    free(blob);
    free(path);
    return status;
}

enum quench_status hub_cache_adopt(const struct hub_cache *cache, struct quench_error *error)
{
    char current[HUB_WORD_SIZE];
    read_commit(cache, current);
    if (strcmp(current, cache->commit) == 0)
        return QUENCH_OK;
    char name[HUB_WORD_SIZE + 8];
    snprintf(name, sizeof name, "refs/%s", cache->revision);
    return save_in_folder(cache->folder, name, cache->commit, (int64_t)strlen(cache->commit),
                          error);
}

static void visit_if_model(const char *name, void (*visit)(void *context, const char *id),
                           void *context)
{
    const char *owner = string_starts_with(name, MODEL_PREFIX) ? name + strlen(MODEL_PREFIX) : "";
    const char *dashes = strstr(owner, "--");
    char *id = dashes ? string_format("%.*s/%s", (int)(dashes - owner), owner, dashes + 2) : NULL;
    struct hub_cache cache = {0};
    struct quench_error ignored;
    if (id && hub_is_id(id) && hub_cache_open(&cache, false, id, NULL, &ignored) == QUENCH_OK) {
        char *snapshot = hub_cache_snapshot(&cache);
        if (snapshot && cache.commit[0] && folder_has(snapshot, "config.json"))
            visit(context, id);
        free(snapshot);
    }
    hub_cache_close(&cache);
    free(id);
}

void quench_hub_cached(void (*visit)(void *context, const char *id), void *context)
{
    char *root = cache_root();
    struct dirent **entries = NULL;
    int count = root ? scandir(root, &entries, NULL, alphasort) : 0;
    for (int i = 0; i < count; i++) {
        visit_if_model(entries[i]->d_name, visit, context);
        free(entries[i]);
    }
    free(entries);
    free(root);
}
