#include "engine/formats/hf/side_list.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/container.h"
#include "engine/formats/output_adapter.h"
#include "engine/model/adapter.h"
#include "engine/text/sources.h"
#include "engine/text/tokenizer/settings.h"
#include "engine/text/tokenizer/steps.h"

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
enum { LARGEST_TEXT = 16 * MIB, SHORTEST_HASH = 30, MOST_FILES = 4096 };

struct listing {
    const struct quench_model *model;
    struct side_list *list;
    bool has_code;
    struct quench_error *error;
};

bool side_name_is_reserved(const char *name)
{
    for (int i = 0; i < DOC_COUNT; i++)
        if (strcmp(name, DOC_FILES[i]) == 0)
            return true;
    return name_matches(name, "config.json *.safetensors *.safetensors.index.json "
                              "quantize_config.json params_shard_*.bin *-cache.json "
                              "mlc-chat-config.json README.md " OUTPUT_ADAPTER_FOLDER
                              " " OUTPUT_ADAPTER_FOLDER "/*");
}

static enum quench_status put(const struct listing *listing, const char *name, const char *path,
                              int64_t bytes)
{
    listing->list->bytes += bytes;
    return json_object_set_new_nocheck(listing->list->paths, name, json_string_nocheck(path))
               ? FAIL_MEMORY(listing->error)
               : QUENCH_OK;
}

/* ---- One file ---- */

/* As the blobs of the hub cache, git-annex and DVC are named. */
static bool has_hash(const char *name)
{
    for (; *name; name++)
        if (strspn(name, "0123456789abcdef") >= SHORTEST_HASH)
            return true;
    return false;
}

/* A cloned model can have a link to any of the user's files, under a name that is allowed. */
static bool is_safe_target(const char *target, const char *name)
{
    const char *own = path_name(target), *parent = own - 1;
    while (parent > target && parent[-1] != '/')
        parent--;
    return has_hash(own) || string_starts_with(parent, "blobs/") ||
           model_file_kind(own) != MODEL_FILE_NONE ||
           (strcmp(own, path_name(name)) == 0 && *parent != '.');
}

/* Trainer's cards name the model and the data set as it was given them. */
static enum quench_status names_local_path(const char *path, bool *found,
                                           struct quench_error *error)
{
    char *text;
    TRY(file_load(path, LARGEST_TEXT, &text, &(int64_t){0}, error));
    *found = strstr(text, "base_model: /") || strstr(text, "base_model: .") ||
             strstr(text, "huggingface.co//");
    free(text);
    return QUENCH_OK;
}

/* Takes the file if the model has it. A licence that cannot be taken just stays behind. */
static enum quench_status take(const struct listing *listing, const char *name)
{
    const char *folder = model_file_folder(listing->model, name);
    char path[PATH_MAX], target[PATH_MAX];
    struct stat facts;
    bool optional = model_file_kind(name) == MODEL_FILE_LICENCE, leaks = false;
    snprintf(path, sizeof path, "%s/%s", folder ? folder : listing->model->folder, name);
    bool is_card = name_matches(name, "README.md");
    const char *copy = is_card ? SOURCE_CARD : name;
    if (!is_inner_path(name) || json_object_get(listing->list->paths, copy) || !path_exists(path))
        return QUENCH_OK;
    if (!realpath(path, target) || stat(target, &facts) != 0)
        return errno == ENOMEM ? FAIL_MEMORY(listing->error)
               : optional
                   ? QUENCH_OK
                   : FAIL_INPUT(listing->error, "cannot read %s: %s; restore it or remove it", path,
                                strerror(errno));
    if (!folder || !S_ISREG(facts.st_mode))
        return QUENCH_OK;
    if (!string_ends_with(target, path) && !is_safe_target(target, name))
        return optional ? QUENCH_OK
                        : FAIL_INPUT(listing->error,
                                     "%s is a link to %s, which may be no file of the model's: if "
                                     "it is one, replace the link by a copy",
                                     path, target);

    if (is_card && facts.st_size < LARGEST_TEXT)
        TRY(names_local_path(path, &leaks, listing->error));
    return leaks ? QUENCH_OK : put(listing, copy, path, facts.st_size);
}

/* ---- Remote code ---- */

static enum quench_status take_code(const struct listing *listing, const char *name);

/* `module` is as in Python: dotted, and with a dot before it for each folder to go up, plus one. */
static enum quench_status take_module(const struct listing *listing, const char *importer,
                                      const char *module)
{
    char name[PATH_MAX];
    const char *end = importer + strlen(importer);
    for (; *module == '.'; module++)
        for (end -= end > importer; end > importer && end[-1] != '/';)
            end--;
    int folder = (int)(end - importer);
    for (size_t length = 0; module[length];) {
        length += 1 + strcspn(module + length + 1, ".");
        for (int package = 0; package < 2; package++) {
            snprintf(name, sizeof name, "%.*s%.*s%s", folder, importer, (int)length, module,
                     package ? "/__init__.py" : ".py");
            for (size_t i = folder; i < folder + length && i < sizeof name; i++)
                name[i] = (char)(name[i] == '.' ? '/' : name[i]);
            TRY(take_code(listing, name));
        }
    }
    return QUENCH_OK;
}

/* Only relative imports reach a model's folder. The names after "import" may be modules too. */
static enum quench_status take_imports(const struct listing *listing, const char *importer,
                                       const char *line)
{
    char module[256], inner[512];
    line += strspn(line, " \t");
    bool from = string_starts_with(line, "from ");
    if (!from && !string_starts_with(line, "import "))
        return QUENCH_OK;
    line += strcspn(line, " ");
    line += strspn(line, " ");
    size_t length = strspn(line, WORD ".");
    snprintf(module, sizeof module, "%.*s", (int)length, line);
    if (*module != '.')
        return QUENCH_OK;
    TRY(take_module(listing, importer, module));
    line += length;
    const char *end = line + strcspn(line, line[strcspn(line, "(#\n")] == '(' ? ")" : "#\n");
    for (; from && line < end; line += length + !length) {
        length = strspn(line, WORD);
        snprintf(inner, sizeof inner, "%s%s%.*s", module, string_ends_with(module, ".") ? "" : ".",
                 (int)length, line);
        if (length)
            TRY(take_module(listing, importer, inner));
    }
    return QUENCH_OK;
}

/* A tokenizer's code names its vocabulary as {"vocab_file": "name"}. */
static enum quench_status take_vocabularies(const struct listing *listing, const char *text)
{
    char name[256];
    for (const char *at = text; (at = strstr(at, "vocab_file")); at++) {
        const char *value = at + strlen("vocab_file");
        size_t gap = strspn(value, "\"': ");
        snprintf(name, sizeof name, "%.*s", (int)strspn(value + gap, WORD "."), value + gap);
        if (gap > 2 && *name != '.' && !side_name_is_reserved(name))
            TRY(take(listing, name));
    }
    return QUENCH_OK;
}

static enum quench_status take_code(const struct listing *listing, const char *name)
{
    size_t count = json_object_size(listing->list->paths);
    TRY(take(listing, name));
    if (json_object_size(listing->list->paths) == count)
        return QUENCH_OK;
    if (count >= MOST_FILES)
        return FAIL_INPUT(listing->error, "the model's code has over %d files", MOST_FILES);
    char *text;
    TRY(file_load(json_string_value(json_object_get(listing->list->paths, name)), LARGEST_TEXT,
                  &text, &(int64_t){0}, listing->error));
    enum quench_status status = take_vocabularies(listing, text);
    for (const char *line = text; status == QUENCH_OK && line; line = strchr(line, '\n'))
        status = take_imports(listing, name, line += *line == '\n');
    free(text);
    return status;
}

/* "module.Class", which "owner/name--" before it would put in another repository. */
static enum quench_status take_class(const struct listing *listing, const char *class)
{
    const char *elsewhere = strstr(class, "--"), *dot = strrchr(class, '.');
    class = elsewhere && *class == '/' ? elsewhere + 2 : class;
    char module[256];
    snprintf(module, sizeof module, ".%.*s", dot && dot > class ? (int)(dot - class) : 0, class);
    return strstr(module, "--") ? QUENCH_OK : take_module(listing, "", module);
}

/* Every class that an auto_map names, at any depth of a config. */
static enum quench_status take_classes(const struct listing *listing, json_t *value, bool mapped)
{
    if (mapped && json_is_string(value))
        return take_class(listing, json_string_value(value));
    for (size_t i = 0; mapped && i < json_array_size(value); i++)
        TRY(take_classes(listing, json_array_get(value, i), true));
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member)
    {
        TRY(take_classes(listing, member, mapped || strcmp(key, "auto_map") == 0));
    }
    return QUENCH_OK;
}

static enum quench_status take_remote_code(const struct listing *listing)
{
    static const char *const processors[] = {"processor_config.json", "preprocessor_config.json",
                                             "video_preprocessor_config.json"};
    TRY(take_code(listing, "custom_generate/generate.py"));
    if (!listing->has_code)
        return QUENCH_OK;
    TRY(take_classes(listing, listing->model->config, false));
    enum quench_status status = QUENCH_OK;
    for (int i = 0; i <= COUNT_OF(processors) && status == QUENCH_OK; i++) {
        json_t *config = i ? NULL : json_object();
        status = i ? model_file_tree(listing->model, processors[i - 1], &config, listing->error)
                   : tokenizer_settings_read(listing->model, config, listing->error);
        if (status == QUENCH_OK)
            status = take_classes(listing, config, false);
        json_decref(config);
    }
    return status;
}

/* ---- The list ---- */

/* Each of sentence-transformers' modules has a folder, and perhaps code of its own. */
static enum quench_status take_embedding_modules(const struct listing *listing)
{
    static const char *const files[] = {"config.json", "model.safetensors", "pytorch_model.bin"};
    json_t *modules;
    enum quench_status status =
        model_file_tree(listing->model, "modules.json", &modules, listing->error);
    for (size_t i = 0; status == QUENCH_OK && i < json_array_size(modules); i++) {
        const json_t *module = json_array_get(modules, i);
        status = take_class(listing, steps_string(module, "type", ""));
        for (int j = 0; status == QUENCH_OK && j < COUNT_OF(files); j++) {
            char name[PATH_MAX];
            snprintf(name, sizeof name, "%s/%s", steps_string(module, "path", ""), files[j]);
            if (*name != '.' && !side_name_is_reserved(name))
                status = take(listing, name);
        }
    }
    json_decref(modules);
    return status;
}

static enum quench_status take_if_allowed(void *context, const char *name,
                                          struct quench_error *error)
{
    struct listing *listing = context;
    listing->has_code |= string_ends_with(name, ".py");
    if (string_ends_with(name, ".safetensors") || model_file_kind(name) == MODEL_FILE_NONE)
        return QUENCH_OK;
    const char *folder = model_file_folder(listing->model, name);
    return folder && strcmp(name, TEMPLATES_FOLDER) == 0
               ? folder_visit(folder, name, take_if_allowed, listing, error)
               : take(listing, name);
}

/* A file inside the model's folder keeps its place there. */
static enum quench_status take_added(const struct listing *listing, const char *path)
{
    const char *folder = listing->model->folder;
    char *parent = path_parent(path), *whole = parent ? path_absolute(parent) : NULL;
    char name[PATH_MAX];
    bool inside = whole && string_starts_with(whole, folder) && whole[strlen(folder)] == '/';
    snprintf(name, sizeof name, "%s%s%s", inside ? whole + strlen(folder) + 1 : "",
             inside ? "/" : "", path_name(path));
    bool failed = !whole;
    free(parent);
    free(whole);
    struct stat facts;
    if (failed)
        return FAIL_MEMORY(listing->error);
    if (stat(path, &facts) != 0 || !S_ISREG(facts.st_mode))
        return FAIL_INPUT(listing->error,
                          "there is no file %s: give --add-file the path of each file", path);
    if (side_name_is_reserved(name) || json_object_get(listing->list->added, name) ||
        strcmp(name, ADAPTER_CONFIG) == 0)
        return FAIL_INPUT(listing->error,
                          "--add-file %s would replace a file of the output, or change how it "
                          "loads: rename the file",
                          path);
    return json_object_set_new_nocheck(listing->list->added, name, json_null())
               ? FAIL_MEMORY(listing->error)
               : put(listing, name, path, facts.st_size);
}

enum quench_status side_list_make(const struct qconfig *qconfig, struct side_list *list,
                                  struct quench_error *error)
{
    const struct quench_model *model = qconfig->model;
    struct listing listing = {model, list, .error = error};
    *list = (struct side_list){json_object(), json_object(), 0};
    enum quench_status status = list->paths && list->added ? QUENCH_OK : FAIL_MEMORY(error);
    for (const char *rest = qconfig->added_files; rest && status == QUENCH_OK;) {
        char *path = sources_take(&rest);
        status = path ? take_added(&listing, path) : FAIL_MEMORY(error);
        free(path);
    }
    TRY(status);
    TRY(folder_visit(model->folder, NULL, take_if_allowed, &listing, error));
    if (model->adapter)
        TRY(folder_visit(model->adapter->folder, NULL, take_if_allowed, &listing, error));
    TRY(take_embedding_modules(&listing));
    return take_remote_code(&listing);
}

void side_list_free(struct side_list *list)
{
    json_decref(list->paths);
    json_decref(list->added);
}
