#include "engine/run/probe_key.h"

#include <stdlib.h>
#include <string.h>

#include "engine/audit/file_set.h"
#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/adapter.h"
#include "engine/probe/sensitivity.h"
#include "engine/recipe/recipe.h"
#include "engine/text/hub/dataset.h"
#include "engine/text/sources.h"

static enum quench_status add_adapter(struct file_set *files, const char *folder,
                                      struct quench_error *error)
{
    static const char *const names[] = {ADAPTER_CONFIG, ADAPTER_WEIGHTS};
    for (int i = 0; i < COUNT_OF(names); i++) {
        char *path = string_format("%s/%s", folder, names[i]);
        enum quench_status status =
            path ? file_set_add(files, path, names[i], error) : FAIL_MEMORY(error);
        free(path);
        TRY(status);
    }
    return file_set_add_tokenizer(files, folder, error);
}

/* A file's extension says how it is read. A hub data set is known by its name and commit. */
static enum quench_status add_text(struct file_set *files, char **source,
                                   struct quench_error *error)
{
    const char *extension = strrchr(path_name(*source), '.');
    bool at_hub = source_is_hub(*source);
    if (at_hub && files->reads)
        TRY(dataset_pin_all(source, error));
    files->hash = hash_string(files->hash, at_hub ? *source : extension ? extension : "");
    return at_hub ? QUENCH_OK : file_set_add(files, *source, "", error);
}

static enum quench_status add_files(struct file_set *files, const struct quench_model *model,
                                    const struct quench_recipe *recipe, struct quench_error *error)
{
    const char *adapter = recipe_text(recipe, KEY_ADAPTER);
    const char *column = recipe_text(recipe, KEY_TEXT_COLUMN);
    TRY(file_set_add_tokenizer(files, model->folder, error));
    files->hash = hash_number(hash_string(files->hash, column ? column : ""), PROBE_VERSION);
    files->hash = hash_string(files->hash, recipe_text(recipe, KEY_CHAT_FORMAT));
    if (recipe_text(recipe, KEY_ENCODING))
        files->hash = hash_string(files->hash, recipe_text(recipe, KEY_ENCODING));
    if (adapter && path_is_folder(adapter))
        TRY(add_adapter(files, adapter, error));
    for (const char *list = recipe_text(recipe, KEY_CALIB); list;) {
        char *source = sources_take(&list);
        enum quench_status status = source ? add_text(files, &source, error) : FAIL_MEMORY(error);
        free(source);
        TRY(status);
    }
    return QUENCH_OK;
}

enum quench_status probe_key_stamp(const struct quench_model *model,
                                   const struct quench_recipe *recipe, struct stamp *stamp,
                                   uint64_t *hash, struct quench_error *error)
{
    struct file_set files = {0};
    checkpoint_stamp(checkpoint_stored(&model->checkpoint), &files.stamp);
    TRY(add_files(&files, model, recipe, error));
    TRY(checkpoint_quick_hash(checkpoint_stored(&model->checkpoint), hash, error));
    *stamp = files.stamp;
    *hash = hash_number(hash_number(*hash, stamp_hash(files.stamp)), files.hash);
    return config_hash(model->config, false, hash, error);
}

enum quench_status probe_key_open(struct probe_key *key, struct quench_store *store,
                                  const struct quench_model *model,
                                  const struct quench_recipe *recipe,
                                  const struct quench_observer *observer,
                                  struct quench_error *error)
{
    struct stamp stamp;
    struct file_set files = {.reads = true, .reading = {observer, "hashing the text"}};
    *key = (struct probe_key){{store, .model = model}, .recipe = recipe};
    TRY(probe_key_stamp(model, recipe, &stamp, &key->stamp, error));
    stamp_settle(stamp);
    TRY(add_files(&files, model, recipe, error));
    key->files = files.hash;
    return identity_open(&key->identity, observer, error);
}

enum quench_status probe_key_finish(struct probe_key *key, const struct quench_observer *observer,
                                    uint64_t *value, struct quench_error *error)
{
    struct stamp stamp;
    uint64_t now;
    TRY(identity_complete(&key->identity, observer, error));
    TRY(probe_key_stamp(key->identity.model, key->recipe, &stamp, &now, error));
    if (now != key->stamp)
        return FAIL_INPUT(error, "the model or the calibration text changed while it was being "
                                 "read: try again");
    *value = hash_number(identity_fingerprint(&key->identity), key->files);
    return store_remember_hash(key->identity.store, key->stamp, *value, error);
}

enum quench_status quench_probe_find(struct quench_store *store, const struct quench_model *model,
                                     const struct quench_recipe *recipe,
                                     const struct quench_observer *reading,
                                     struct quench_probe **probe, struct quench_error *error)
{
    bool possible = false;
    *probe = NULL;
    if (model->decoder && model->info.has_weights)
        TRY(store_has_probe_like(store, model, &possible, error));
    if (!possible)
        return QUENCH_OK;
    struct stamp stamp;
    uint64_t value;
    TRY(probe_key_stamp(model, recipe, &stamp, &value, error));
    TRY(store_recall_hash(store, value, &value, error));
    const char *text = recipe_text(recipe, KEY_CALIB);
    if (reading && (!value || (text && strstr(text, HUB_SOURCE_PREFIX)))) {
        struct probe_key key;
        TRY(probe_key_open(&key, store, model, recipe, reading, error));
        TRY(probe_key_finish(&key, reading, &value, error));
    }
    return value ? store_get_probe(store, model, value, probe, error) : QUENCH_OK;
}
