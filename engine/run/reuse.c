#include "engine/run/reuse.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/audit/checksum.h"
#include "engine/base/hash.h"
#include "engine/base/string.h"
#include "engine/recipe/recipe.h"
#include "engine/run/commit.h"

/* Raise this when recipes give other results, beyond rounding, so that old ones are not reused. */
enum { NUMERICS_VERSION = 1 };

static uint64_t hash_scheme(uint64_t hash, const struct blueprint *blueprint, int module)
{
    const struct scheme *scheme = blueprint_scheme(blueprint, module);
    return hash_string(hash, scheme ? scheme->name : "");
}

/*
 * A calibrated module's key covers the schemes of all layers up to its own, unless it is weighed by
 * the original model's activations. Any other's covers its own scheme only. The weights' hash may
 * not be known yet, so it is no part of a key, and is compared beside it.
 */
void salvage_make_keys(struct sitting *sitting)
{
    const struct conversion *conversion = &sitting->conversion;
    const struct quench_model *model = sitting->model;
    uint64_t base = hash_number(sitting->identity.outline, NUMERICS_VERSION);
    base =
        hash_string(hash_string(base, conversion->method->name), sitting->output.container->name);
    if (conversion->method->edition)
        base = hash_number(base, (uint64_t)conversion->method->edition);
    if (sitting->output.container->edition)
        base = hash_number(base, sitting->output.container->edition(conversion->blueprint));
    if (conversion->blueprint->adapter_rank) /* its checksums cover the adapter too */
        base = hash_string(base, EMITTED_FOLDER);
    if (recipe_switch(sitting->plan->recipe, KEY_POSITIVE_SCALES)) /* no scheme's name says it */
        base = hash_string(base, "positive scales");
    bool weighs = conversion_weighs(conversion);
    uint64_t chain = hash_number(base, sitting->run.token_fingerprint);
    if (weighs)
        base = chain;
    chain = hash_bytes(chain, &conversion->damp, sizeof conversion->damp);
    for (int first = 0, end = 0; first < model->info.module_count; first = end) {
        int layer = model->modules[first].about.layer;
        while (end < model->info.module_count && model->modules[end].about.layer == layer)
            chain = hash_scheme(chain, conversion->blueprint, end++);
        if (layer != NONE && layer < model->info.layer_count)
            sitting->layer_keys[layer] = weighs ? base : chain;
        for (int i = first; i < end; i++) {
            bool chained = !weighs && conversion_calibrates(conversion, i);
            uint64_t own = hash_scheme(base, conversion->blueprint, i);
            sitting->keys[i] = hash_string(chained ? chain : own, model->modules[i].about.name);
        }
    }
    sitting->key = chain;
}

enum quench_status checksum_stretch(const struct sitting *sitting, const struct file *file,
                                    struct piece piece, uint64_t *checksum,
                                    struct quench_error *error)
{
    return checksum_fold(file, piece, sitting->transfer, NULL, 0, checksum, error);
}

enum quench_status checksum_module(const struct sitting *sitting, int module, uint64_t *checksum,
                                   struct quench_error *error)
{
    const struct placement *placement = &sitting->output.layout.modules[module];
    *checksum = 0;
    for (int i = 0; i < placement->piece_count; i++)
        TRY(checksum_stretch(sitting, &sitting->output.files[placement->file], placement->pieces[i],
                             checksum, error));
    return checksum_toggle_adapter(sitting, module, checksum, error);
}

enum quench_status checksum_toggle_adapter(const struct sitting *sitting, int module,
                                           uint64_t *checksum, struct quench_error *error)
{
    const struct emitted *emitted = &sitting->emitted;
    uint64_t own = 0;
    TRY(checksum_stretch(sitting, &emitted->file, emitted_piece(emitted, module), &own, error));
    *checksum ^= own;
    return QUENCH_OK;
}

struct search {
    struct sitting *sitting;
    int module;
    int sound, damaged, outdated;
    struct quench_module_result result; /* of the module, once it is copied */
    char fallback[256];
    uint64_t checksum;
};

static enum quench_status check_own(void *context, const struct module_record *record,
                                    const char *output, struct quench_error *error)
{
    (void)output;
    struct search *search = context;
    struct sitting *sitting = search->sitting;
    int module = record->index;
    if (module < 0 || module >= sitting->model->info.module_count ||
        !conversion_pending(&sitting->conversion, module))
        return QUENCH_OK;
    if (job_is_stopping(sitting->progress.job))
        return FAIL(error, QUENCH_STOPPED, "the run was paused");
    progress_tell(&sitting->progress, "checking finished layers", 0, 0);
    if (record->key != sitting->keys[module]) {
        search->outdated++;
        return QUENCH_OK;
    }
    uint64_t checksum;
    TRY(checksum_module(sitting, module, &checksum, error));
    sitting->conversion.finished[module] = checksum == record->checksum;
    search->damaged += checksum != record->checksum;
    return QUENCH_OK;
}

static enum quench_status warn_of_remaking(struct sitting *sitting, int modules, const char *cause,
                                           struct quench_error *error)
{
    char text[128];
    snprintf(text, sizeof text, "%d finished modules %s, and are made again", modules, cause);
    return modules ? ledger_warn(sitting, text, error) : QUENCH_OK;
}

enum quench_status salvage_own(struct sitting *sitting, struct quench_error *error)
{
    struct search search = {.sitting = sitting};
    TRY(store_visit_modules(sitting->store, sitting->run.id, check_own, &search, error));
    TRY(warn_of_remaking(sitting, search.outdated, "came from another version of quench", error));
    return warn_of_remaking(sitting, search.damaged,
                            "were damaged or missing in the partial output", error);
}

/* An earlier output may have been moved or changed since, so failing to use it is no error. */
static bool copy_module(const struct search *search, const struct module_record *record,
                        const struct file *file)
{
    const struct output *output = &search->sitting->output;
    const struct placement *own = &output->layout.modules[search->module];
    struct quench_error ignored;
    uint64_t checksum = 0;
    if (own->piece_count != record->placement.piece_count)
        return false;
    for (int i = 0; i < own->piece_count; i++)
        if (own->pieces[i].bytes != record->placement.pieces[i].bytes ||
            checksum_fold(file, record->placement.pieces[i], search->sitting->transfer,
                          &output->files[own->file], own->pieces[i].offset, &checksum,
                          &ignored) != QUENCH_OK)
            return false;
    return checksum == record->checksum;
}

static enum quench_status try_earlier(void *context, const struct module_record *record,
                                      const char *output, struct quench_error *error)
{
    struct search *search = context;
    if (search->sound)
        return QUENCH_OK;
    TRY(sitting_hash_source(search->sitting, error));
    if (record->source != identity_fingerprint(&search->sitting->identity))
        return QUENCH_OK;
    char *path =
        search->sitting->output.container->bare_files
            ? string_format("%.*s%s", (int)(path_name(output) - output), output, record->file)
            : string_format("%s/%s", output, record->file);
    if (!path)
        return FAIL_MEMORY(error);
    struct file file = {0};
    struct quench_error ignored;
    if (file_open(&file, path, FILE_READ, &ignored) == QUENCH_OK &&
        copy_module(search, record, &file)) {
        const struct quench_module_result *result = &record->result;
        snprintf(search->fallback, sizeof search->fallback, "%s",
                 result->fallback ? result->fallback : "");
        search->sound = 1;
        search->checksum = record->checksum;
        search->result = (struct quench_module_result){
            .error = result->error,
            .error_kind = strcmp(result->error_kind, "output") == 0 ? "output" : "weight",
            .lp_error = result->lp_error,
            .tokens = result->tokens,
            .fallback = search->fallback};
    }
    file_close(&file);
    free(path);
    return QUENCH_OK;
}

enum quench_status salvage_earlier(struct sitting *sitting, struct quench_error *error)
{
    const struct quench_model *model = sitting->model;
    int count = model->info.module_count, copied = 0, missing = 0;
    for (int i = 0; i < count; i++) {
        int layer = model->modules[i].about.layer;
        if (conversion_pending(&sitting->conversion, i)) {
            struct search search = {.sitting = sitting, .module = i};
            TRY(store_visit_key(sitting->store, sitting->keys[i], try_earlier, &search, error));
            ++*(search.sound ? &copied : &missing);
            if (search.sound) {
                TRY(ledger_add(sitting, i, &search.result, search.checksum, error));
                progress_tell(&sitting->progress, "reusing layers", i, count);
                TRY(ledger_tick(sitting, "reusing", error));
            }
        }
        if (i + 1 == count || model->modules[i + 1].about.layer != layer) {
            bool in_decoder = layer != NONE && layer < model->info.layer_count;
            sitting->run.layers_reused += in_decoder && copied && !missing;
            copied = missing = 0;
        }
    }
    return QUENCH_OK;
}

enum quench_status salvage_similarities(struct sitting *sitting, bool reuse,
                                        struct quench_error *error)
{
    uint64_t source = reuse ? identity_fingerprint(&sitting->identity) : 0;
    TRY(store_begin(sitting->store, error));
    enum quench_status status = QUENCH_OK;
    for (int layer = 0; layer < sitting->model->info.layer_count && status == QUENCH_OK; layer++)
        status = store_claim_similarity(sitting->store, sitting->run.id, layer,
                                        sitting->layer_keys[layer], source,
                                        &sitting->conversion.compared[layer], error);
    return store_end(sitting->store, status, error);
}
