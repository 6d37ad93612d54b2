/* Recipe files and presets. In a file, a relative path starts from the file's folder. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/base/bundled.h"
#include "engine/base/file.h"
#include "engine/base/numbers.h"
#include "engine/base/replace.h"
#include "engine/base/string.h"
#include "engine/formats/container.h"
#include "engine/recipe/choices.h"
#include "engine/recipe/import/import.h"
#include "engine/recipe/recipe.h"
#include "engine/text/sources.h"

/* Each is share/presets/NAME.yaml. */
static const char *const presets[] = {"experts-only", "balanced", "compact", "quick"};

const char *quench_preset_at(int index)
{
    return index >= 0 && index < COUNT_OF(presets) ? presets[index] : NULL;
}

static enum quench_status load_preset(const char *name, struct quench_recipe **result,
                                      struct quench_error *error)
{
    char path[64];
    snprintf(path, sizeof path, "presets/%s.yaml", name);
    assert(bundled_find(path));
    return quench_recipe_parse(bundled_find(path)->text, result, error);
}

/* The absolute path of the folder that holds `path`, ended by a slash. NULL without memory. */
static char *folder_of(const char *path)
{
    char *parent = path_parent(path);
    char *folder = parent ? path_absolute(parent) : NULL;
    char *ended = folder ? string_format("%s/", folder[1] ? folder : "") : NULL;
    free(parent);
    free(folder);
    return ended;
}

/* Unlike path_absolute, it keeps the name of a link: the extension tells text from JSONL. */
static char *absolute_file(const char *path)
{
    if (*path == '/')
        return string_copy(path);
    char *folder = folder_of(path);
    char *whole = folder ? string_format("%s%s", folder, path_name(path)) : NULL;
    free(folder);
    return whole;
}

static char *path_from_folder(const char *path, const char *folder)
{
    return string_format("%s%s", *path == '/' ? "" : folder, path);
}

/* Passes each path in the recipe through `change`. False when memory runs out. */
static bool map_paths(struct quench_recipe *recipe, char *(*change)(const char *, const char *),
                      const char *folder)
{
    for (int key = 0; key < OPTION_COUNT; key++) {
        char **value = &recipe->entries[key].value, *old = *value;
        if (!old || !key_is_path((enum key)key))
            continue;
        *value = folder ? sources_map(old, change, folder) : NULL;
        free(old);
        if (!*value)
            return false;
    }
    return true;
}

static enum quench_status parse_file(const char *path, const char *text,
                                     struct quench_recipe **result, struct quench_error *error)
{
    if (!*text)
        return FAIL_INPUT(error, "the file is empty: leave out --recipe for the defaults");
    enum quench_status status = quench_recipe_parse(text, result, error);
    if (status == QUENCH_BAD_INPUT && import_recognises(text))
        return import_path(path, text, result, error);
    char *folder = status == QUENCH_OK ? folder_of(path) : NULL;
    if (status == QUENCH_OK && !map_paths(*result, path_from_folder, folder))
        status = FAIL_MEMORY(error);
    free(folder);
    return status;
}

/* A pipe can be read only once, so it is not looked into. */
static bool is_checkpoint(const char *path)
{
    struct stat facts;
    bool is_stream = stat(path, &facts) == 0 && !S_ISREG(facts.st_mode);
    return path_is_folder(path) || (!is_stream && quench_is_gguf(path));
}

static enum quench_status load_path(const char *path, struct quench_recipe **result,
                                    struct quench_error *error)
{
    char *text = NULL;
    if (!is_checkpoint(path))
        TRY(quench_text_load(path, LARGEST_RECIPE, &text, error));
    enum quench_status status =
        text ? parse_file(path, text, result, error) : import_path(path, NULL, result, error);
    free(text);
    if (status != QUENCH_OK) {
        if (!string_starts_with(error->message, path))
            error_prefix(error, "%s", path);
        quench_recipe_free(*result);
        *result = NULL;
    }
    return status;
}

static bool sets_anything(const struct quench_recipe *recipe)
{
    for (int key = 0; key < OPTION_COUNT; key++)
        if (recipe->entries[key].value)
            return true;
    return recipe->rule_count > 0;
}

/* JSON and a page of Markdown headings parse as YAML too, so parsing alone proves little. */
static bool holds_recipe(const char *path, const void *unused)
{
    (void)unused;
    struct quench_error ignored;
    struct quench_recipe *recipe = NULL;
    char *text = NULL;
    bool own = quench_text_load(path, LARGEST_RECIPE, &text, &ignored) == QUENCH_OK &&
               quench_recipe_parse(text, &recipe, &ignored) == QUENCH_OK &&
               (string_has_extension(path, ".yaml") || string_has_extension(path, ".yml") ||
                strcmp(text, ALL_DEFAULTS) == 0 ||
                (sets_anything(recipe) && text[strspn(text, " \t\r\n")] != '{'));
    quench_recipe_free(recipe);
    free(text);
    return own;
}

static const struct file_kind RECIPE_FILE = {"a quench recipe", holds_recipe, NULL};

enum quench_status quench_recipe_check_path(const char *path, struct quench_error *error)
{
    char *target = path_absolute(path), *folder = target ? folder_of(target) : NULL;
    char *manifest = folder ? path_from_folder(DOC_FILES[DOC_MANIFEST], folder) : NULL;
    enum quench_status status = manifest ? QUENCH_OK : FAIL_MEMORY(error);
    if (manifest && path_exists(manifest) && strcmp(path_name(target), DOC_FILES[DOC_RECIPE]) == 0)
        status = FAIL_INPUT(error, "%s is part of a finished output: choose another name", path);
    free(target);
    free(folder);
    free(manifest);
    return status == QUENCH_OK ? replace_check(path, RECIPE_FILE, error) : status;
}

bool quench_is_recipe_file(const char *path)
{
    struct quench_error ignored;
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode) &&
           quench_recipe_check_path(path, &ignored) == QUENCH_OK;
}

enum quench_status quench_recipe_load(const char *source, struct quench_recipe **result,
                                      struct quench_error *error)
{
    *result = NULL;
    const char *preset = choice_find(quench_preset_at, source);
    if (preset)
        return load_preset(preset, result, error);
    if (path_exists(source) || strpbrk(source, "/."))
        return load_path(source, result, error);
    choice_refuse(quench_preset_at, "preset", source, error);
    error_prefix(error, "there is no recipe file of that name");
    return QUENCH_BAD_INPUT;
}

/* Relative to `folder` if it lies inside, else absolute. "" holds nothing. */
static char *path_for_folder(const char *path, const char *folder)
{
    char *whole = absolute_file(path);
    const char *inside = whole && string_starts_with(whole, folder) ? whole + strlen(folder) : "";
    if (*inside && !strchr("/~", *inside))
        memmove(whole, inside, strlen(inside) + 1);
    return whole;
}

static char *yaml_for_folder(const struct quench_recipe *recipe, const char *folder)
{
    struct quench_recipe *moved = quench_recipe_copy(recipe);
    char *yaml =
        moved && map_paths(moved, path_for_folder, folder) ? recipe_write_yaml(moved) : NULL;
    quench_recipe_free(moved);
    return yaml;
}

char *quench_recipe_yaml(const struct quench_recipe *recipe)
{
    return yaml_for_folder(recipe, "");
}

enum quench_status quench_recipe_save(const struct quench_recipe *recipe, const char *path,
                                      struct quench_error *error)
{
    TRY(quench_recipe_check_path(path, error));
    char *folder = folder_of(path);
    char *yaml = folder ? yaml_for_folder(recipe, folder) : NULL;
    enum quench_status status =
        yaml ? replace_save(path, RECIPE_FILE, *yaml ? yaml : ALL_DEFAULTS, error)
             : FAIL_MEMORY(error);
    free(folder);
    free(yaml);
    return status;
}
