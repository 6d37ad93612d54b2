#include "engine/run/seal.h"

#include <string.h>

#include "engine/audit/card.h"
#include "engine/audit/manifest.h"
#include "engine/audit/origin.h"
#include "engine/base/memory.h"
#include "engine/recipe/recipe.h"
#include "engine/run/reuse.h"

struct sealing {
    const struct run_context *ctx;
    struct model_card card;
    struct manifest manifest;
};

/* An importance matrix is none. */
static bool holds_model(const struct container *container)
{
    return container->read_rows != NULL;
}

enum quench_status seal_reserve(struct quench_plan *plan, struct quench_error *error)
{
    struct qconfig *qconfig = &plan->resolution.qconfig;
    if (!plan->resolution.container->bare_files || !holds_model(plan->resolution.container))
        return QUENCH_OK;
    char *recipe = recipe_portable_yaml(plan->recipe);
    if (!recipe)
        return FAIL_MEMORY(error);
    qconfig->doc_bytes[DOC_RECIPE] = (int64_t)strlen(recipe);
    qconfig->doc_bytes[DOC_CARD] = card_room(qconfig);
    qconfig->doc_bytes[DOC_MANIFEST] = manifest_room(qconfig, plan->totals.tensor_count);
    free(recipe);
    qconfig->origin = origin_gguf_keys(qconfig, plan->summary.calibrated, &plan->imatrix);
    return qconfig->origin ? QUENCH_OK : FAIL_MEMORY(error);
}

/* A record from a build that quantized other modules describes nothing in this output. */
static bool is_current(const struct run_context *ctx, const struct module_record *record)
{
    return record->index >= 0 && record->index < ctx->model->info.module_count &&
           qconfig_scheme(ctx->output.qconfig, record->index);
}

static enum quench_status add_to_card(void *context, const struct module_record *record,
                                      const char *output, struct quench_error *error)
{
    (void)output, (void)error;
    struct sealing *sealing = context;
    if (is_current(sealing->ctx, record))
        card_add(&sealing->card, record->index, &record->result);
    return QUENCH_OK;
}

static enum quench_status add_to_manifest(void *context, const struct module_record *record,
                                          const char *output, struct quench_error *error)
{
    (void)output;
    struct sealing *sealing = context;
    uint64_t checksum = record->checksum;
    if (!is_current(sealing->ctx, record))
        return QUENCH_OK;
    TRY(checksum_toggle_adapter(sealing->ctx, record->index, &checksum, error));
    manifest_add_module(&sealing->manifest, record->index, &record->result, checksum);
    return sealing->manifest.status;
}

static enum quench_status save_texts(struct sealing *sealing, const char *path,
                                     const struct doc_inputs *inputs, struct quench_error *error)
{
    const struct run_context *ctx = sealing->ctx;
    if (!card_open(&sealing->card, inputs))
        return FAIL_MEMORY(error);
    enum quench_status status =
        store_visit_modules(ctx->store, ctx->run.id, add_to_card, sealing, error);
    char *card = card_finish(&sealing->card, ctx->output.container->bare_files);
    char *recipe = recipe_portable_yaml(inputs->recipe);
    if (status == QUENCH_OK)
        status = doc_save(path, DOC_CARD, card, error);
    if (status == QUENCH_OK)
        status = doc_save(path, DOC_RECIPE, recipe, error);
    free(card);
    free(recipe);
    return status;
}

enum quench_status seal_output(struct run_context *ctx, const struct quench_observer *observer,
                               struct quench_error *error)
{
    const struct output *output = &ctx->output;
    if (!holds_model(output->container))
        return QUENCH_OK;
    const char *path = output->container->bare_files ? output->files[0].path : output->folder;
    struct doc_inputs inputs = {output->qconfig, ctx->plan->recipe, &ctx->plan->summary};
    struct sealing sealing = {.ctx = ctx};
    TRY(save_texts(&sealing, path, &inputs, error));
    manifest_begin(&sealing.manifest, path, output, &inputs,
                   (struct source_hashes){ctx->identity.weights, ctx->tokenizer}, error);
    if (sealing.manifest.status == QUENCH_OK)
        sealing.manifest.status =
            store_visit_modules(ctx->store, ctx->run.id, add_to_manifest, &sealing, error);
    TRY(manifest_finish(&sealing.manifest, observer));
    ctx->run.output_fingerprint = sealing.manifest.fingerprint;
    return QUENCH_OK;
}
