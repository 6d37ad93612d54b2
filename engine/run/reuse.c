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
enum { NUMERICS_VERSION = 3 };

/* A tied embedding counts at the head's place, where it is quantized, and takes the head's key. */
static uint64_t hash_scheme(uint64_t hash, const struct conversion *conversion, int module)
{
    const struct scheme *scheme =
        qconfig_scheme(conversion->qconfig, conversion_stored_module(conversion, module));
    if (conversion_repacks(conversion, conversion_stored_module(conversion, module)))
        hash = hash_string(hash_string(hash, "repacked"), scheme->name);
    return hash_string(
        hash, scheme && !conversion_is_tied_embedding(conversion, module) ? scheme->name : "");
}

/* The KV cache's scales change no module, but a layer's record and a snapshot hold their peaks. */
static uint64_t hash_cache(uint64_t hash, const struct conversion *conversion)
{
    return conversion->qconfig->fp8_cache ? hash_string(hash, "FP8 cache") : hash;
}

/*
 * A calibrated module's key covers the schemes of all layers up to its own, unless an imatrix of
 * the original model weights it. Any other's covers its own scheme only. The weights' hash may not
 * be known yet, so it is no part of a key, and is compared beside it.
 */
void reuse_make_keys(struct run_context *ctx)
{
    const struct conversion *conversion = &ctx->conversion;
    const struct quench_model *model = ctx->model;
    uint64_t base = hash_number(ctx->identity.outline, NUMERICS_VERSION);
    base = hash_string(hash_string(base, conversion->method->name), ctx->output.container->name);
    if (ctx->output.container->edition)
        base = hash_number(base, ctx->output.container->edition(conversion->qconfig));
    if (conversion->qconfig->adapter_rank) /* its checksums cover the adapter too */
        base = hash_string(base, OUTPUT_ADAPTER_FOLDER);
    if (recipe_switch(ctx->plan->recipe, KEY_POSITIVE_SCALES)) /* no scheme's name says it */
        base = hash_string(base, "positive scales");
    if (conversion->qconfig->rotation_block)
        base = hash_string(base, "rotated");
    bool is_imatrix = conversion_is_imatrix(conversion);
    uint64_t chain = hash_number(base, ctx->run.token_fingerprint);
    if (is_imatrix)
        base = chain;
    chain = hash_bytes(chain, &conversion->damp, sizeof conversion->damp);
    for (int first = 0, end = 0; first < model->info.module_count; first = end) {
        int layer = model->modules[first].about.layer;
        for (; end < model->info.module_count && model->modules[end].about.layer == layer; end++)
            chain = hash_scheme(chain, conversion, end);
        if (layer != NONE && layer < model->info.layer_count)
            ctx->layer_keys[layer] = hash_cache(is_imatrix ? base : chain, conversion);
        for (int i = first; i < end; i++) {
            bool chained = !is_imatrix && conversion_calibrates(conversion, i);
            uint64_t own = hash_scheme(base, conversion, i);
            ctx->keys[conversion_stored_module(conversion, i)] =
                hash_string(chained ? chain : own, model->modules[i].about.name);
        }
    }
    ctx->key = hash_cache(chain, conversion);
}

enum quench_status checksum_module(const struct run_context *ctx, int module, uint64_t *checksum,
                                   struct quench_error *error)
{
    const struct placement *placement = &ctx->output.layout.modules[module];
    *checksum = 0;
    for (int i = 0; i < placement->piece_count; i++)
        TRY(checksum_fold(&ctx->output.files[placement->file], placement->pieces[i], ctx->transfer,
                          NULL, 0, checksum, error));
    return checksum_toggle_adapter(ctx, module, checksum, error);
}

enum quench_status checksum_toggle_adapter(const struct run_context *ctx, int module,
                                           uint64_t *checksum, struct quench_error *error)
{
    const struct output_adapter *adapter = &ctx->adapter;
    uint64_t own = 0;
    TRY(checksum_fold(&adapter->file, output_adapter_piece(adapter, module), ctx->transfer, NULL, 0,
                      &own, error));
    *checksum ^= own;
    return QUENCH_OK;
}

struct search {
    struct run_context *ctx;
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
    struct run_context *ctx = search->ctx;
    int module = record->index;
    if (module < 0 || module >= ctx->model->info.module_count ||
        !conversion_pending(&ctx->conversion, module))
        return QUENCH_OK;
    if (job_is_stopping(ctx->progress.job))
        return FAIL(error, QUENCH_STOPPED, "the run was paused");
    progress_tell(&ctx->progress, "checking finished layers", 0, 0);
    if (record->key != ctx->keys[module]) {
        search->outdated++;
        return QUENCH_OK;
    }
    uint64_t checksum;
    TRY(checksum_module(ctx, module, &checksum, error));
    ctx->conversion.finished[module] = checksum == record->checksum;
    search->damaged += checksum != record->checksum;
    return QUENCH_OK;
}

static enum quench_status warn_of_remaking(struct run_context *ctx, int modules, const char *cause,
                                           struct quench_error *error)
{
    char text[128];
    snprintf(text, sizeof text, "%d finished modules %s, and are made again", modules, cause);
    return modules ? commit_warning(ctx, text, error) : QUENCH_OK;
}

enum quench_status reuse_own(struct run_context *ctx, struct quench_error *error)
{
    struct search search = {.ctx = ctx};
    TRY(store_visit_modules(ctx->store, ctx->run.id, check_own, &search, error));
    TRY(warn_of_remaking(ctx, search.outdated, "came from another version of quench", error));
    return warn_of_remaking(ctx, search.damaged, "were damaged or missing in the partial output",
                            error);
}

/* An earlier output may have been moved or changed since, so failing to use it is no error. */
static bool copy_module(const struct search *search, const struct module_record *record,
                        const struct file *file)
{
    const struct output *output = &search->ctx->output;
    const struct placement *own = &output->layout.modules[search->module];
    struct quench_error ignored;
    uint64_t checksum = 0;
    if (own->piece_count != record->placement.piece_count)
        return false;
    for (int i = 0; i < own->piece_count; i++)
        if (own->pieces[i].bytes != record->placement.pieces[i].bytes ||
            checksum_fold(file, record->placement.pieces[i], search->ctx->transfer,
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
    TRY(identity_complete(&search->ctx->identity, commit_observer(search->ctx, "hashing"), error));
    if (record->source != identity_fingerprint(&search->ctx->identity))
        return QUENCH_OK;
    char *path =
        search->ctx->output.container->bare_files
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

enum quench_status reuse_earlier(struct run_context *ctx, struct quench_error *error)
{
    const struct quench_model *model = ctx->model;
    int count = model->info.module_count, copied = 0, missing = 0;
    for (int i = 0; i < count; i++) {
        int layer = model->modules[i].about.layer;
        if (conversion_pending(&ctx->conversion, i)) {
            struct search search = {.ctx = ctx, .module = i};
            TRY(store_visit_key(ctx->store, ctx->keys[i], try_earlier, &search, error));
            ++*(search.sound ? &copied : &missing);
            if (search.sound) {
                TRY(commit_add(ctx, i, &search.result, search.checksum, error));
                progress_tell(&ctx->progress, "reusing layers", i, count);
                TRY(commit_tick(ctx, "reusing", error));
            }
        }
        if (i + 1 == count || model->modules[i + 1].about.layer != layer) {
            bool in_decoder = layer != NONE && layer < model->info.layer_count;
            ctx->run.layers_reused += in_decoder && copied && !missing;
            copied = missing = 0;
        }
    }
    return QUENCH_OK;
}

enum quench_status reuse_similarities(struct run_context *ctx, bool reuse,
                                      struct quench_error *error)
{
    uint64_t source = reuse ? identity_fingerprint(&ctx->identity) : 0;
    TRY(store_begin(ctx->store, error));
    enum quench_status status = QUENCH_OK;
    for (int layer = 0; layer < ctx->model->info.layer_count && status == QUENCH_OK; layer++)
        status = store_claim_similarity(ctx->store, ctx->run.id, layer, ctx->layer_keys[layer],
                                        source, &ctx->conversion.compared[layer], error);
    return store_end(ctx->store, status, error);
}
