#include "engine/plan/plan.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/formats/hf/side_files.h"
#include "engine/model/adapter.h"
#include "engine/model/files.h"
#include "engine/plan/serving_plan.h"
#include "engine/quant/hessian.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/serving.h"
#include "engine/text/sink_samples.h"

/* For what a run keeps of each module, and for the results that wait to be committed. */
enum { COMMIT_BYTES_PER_MODULE = 32, COMMIT_BYTES = 3 << 19 };

static int64_t module_bytes(const struct quench_plan *plan, int module)
{
    const struct qconfig *qconfig = &plan->resolution.qconfig;
    const struct expert_size *known = expert_size_find(&plan->expert_sizes, qconfig, module);
    return known ? known->bytes
                 : plan->resolution.container->module_bytes(plan->model, module,
                                                            qconfig_scheme(qconfig, module));
}

enum { MANIFEST_BYTES_PER_TENSOR = 128 }; /* roughly */

/* An embedding model pools its hidden states, and never runs the head that its config may tie. */
static bool predicts_tokens(const struct quench_model *model)
{
    return !model->headless && !model_file_folder(model, "modules.json");
}

/* Describes the conversion, and sums what the summary needs of the quantized modules. */
static void survey_modules(struct quench_plan *plan)
{
    const struct quench_model *model = plan->model;
    const struct resolution *resolution = &plan->resolution;
    struct conversion *conversion = &plan->conversion;
    *conversion = (struct conversion){
        .qconfig = &resolution->qconfig,
        .container = resolution->container,
        .method = resolution->method,
        .damp = resolution->damp,
        .imatrix = resolution->imatrix_path ? &plan->imatrix : NULL,
        .calibrated = resolution->qconfig.fp8_cache,
        .writes_squares = resolution->container->write_squares != NULL,
        .tied = resolution->shared_head != NONE && resolution->method->forward_passes > 0 &&
                predicts_tokens(model)};
    int64_t layer_hessians = 0;
    int layer = NONE;
    plan->copied_bytes = plan->totals.tensor_bytes;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *about = &model->modules[i].about;
        const struct scheme *scheme = qconfig_scheme(&resolution->qconfig, i);
        if (!scheme)
            continue;
        int64_t bytes = module_bytes(plan, i);
        expert_size_keep(&plan->expert_sizes, &resolution->qconfig, i, bytes, 0);
        plan->copied_bytes -= bytes;
        if (!conversion_calibrates(conversion, i))
            continue;
        conversion->calibrated = true;
        if (conversion->method->statistic != STATISTIC_HESSIAN)
            continue;
        layer_hessians = about->layer == layer ? layer_hessians : 0;
        layer = about->layer;
        layer_hessians += about->columns * about->columns * (int64_t)sizeof(float);
        raise_to(&plan->summary.hessian_per_module_bytes, layer_hessians);
    }
}

static void open_imatrix(struct quench_plan *plan)
{
    const struct resolution *resolution = &plan->resolution;
    struct imatrix *imatrix = &plan->imatrix;
    struct quench_error reason;
    if (imatrix_open(imatrix, resolution->imatrix_path, &reason) == QUENCH_OK)
        imatrix_review(imatrix, &resolution->qconfig, &plan->notes);
    else
        notes_add(&plan->notes, QUENCH_REFUSAL, "%s", reason.message);
    plan->allotment.budget.held_bytes += imatrix->capacity * (int64_t)sizeof *imatrix->entries;
}

/* A name such as Q4_K_M covers the types that its own mix chooses, but not those of rules. */
static const char *scheme_label(const struct resolution *resolution)
{
    const struct scheme *first = NULL;
    bool changed = false, several = false;
    for (int i = 0; i < resolution->qconfig.model->info.module_count; i++) {
        const struct scheme *scheme = qconfig_storage(&resolution->qconfig, i);
        if (!scheme)
            continue;
        first = first ? first : scheme;
        several = several || (scheme != first && strcmp(scheme->name, first->name) != 0);
        changed = changed || (resolution->winners[i] >= 0 && !resolution->overruled[i] &&
                              strcmp(scheme->name, resolution->base.name) != 0);
    }
    return !changed ? resolution->base.name : several ? "mixed" : first->name;
}

static void summarise(struct quench_plan *plan)
{
    const struct resolution *resolution = &plan->resolution;
    const struct layout_totals *totals = &plan->totals;
    struct quench_plan_summary *summary = &plan->summary;
    summary->method = resolution->method->name;
    summary->format = resolution->container->name;
    summary->scheme = resolution->base.name;
    summary->scheme_label = scheme_label(resolution);
    summary->calibrated = plan->conversion.calibrated;
    summary->output_bytes = totals->tensor_bytes;
    summary->tensor_count = totals->tensor_count;
    summary->bits_per_weight =
        8 * (double)totals->tensor_bytes / (double)max64(totals->parameters, 1);
    summary->serve_weight_bytes = totals->tensor_bytes + summary->adapter_bytes;
    summary->serve_cache_bytes = resolution->serve_cache_bytes;
    summary->serve_context = resolution->serve_context;
}

/* What is written beside the weights. */
static void add_companions(struct quench_plan *plan)
{
    struct layout_totals adapter = output_adapter_measure(&plan->resolution.qconfig, &plan->notes);
    if (adapter.tensor_bytes && !plan->resolution.container->read_rows)
        notes_add(&plan->notes, QUENCH_REFUSAL,
                  "an importance matrix has no rounding to correct: leave out --emit-adapter");
    plan->summary.side_file_bytes = side_files_measure(
        plan->resolution.container, &plan->resolution.qconfig, &plan->totals, &plan->notes);
    plan->summary.adapter_bytes = adapter.tensor_bytes;
    plan->totals.other_bytes += adapter.tensor_bytes + adapter.other_bytes;
    plan->totals.table_bytes += adapter.table_bytes;
    plan->totals.other_bytes +=
        MANIFEST_BYTES_PER_TENSOR * (plan->model->info.tensor_count + plan->totals.tensor_count);
}

static void merge_adapter(struct quench_plan *plan)
{
    const char *folder = quench_recipe_get(plan->recipe, "adapter");
    struct quench_error fault;
    if (folder && model_merge(plan->model, folder, &plan->merged, &fault) != QUENCH_OK)
        notes_add(&plan->notes, QUENCH_REFUSAL, "%s", fault.message);
    plan->model = plan->merged ? plan->merged : plan->model;
}

static enum quench_status draw(struct quench_plan *plan, struct quench_token_count count,
                               struct quench_error *error)
{
    merge_adapter(plan);
    const struct quench_model *model = plan->model;
    const struct resolution *resolution = &plan->resolution;
    const struct sample_request *samples = &resolution->calibration;
    struct budget *budget = &plan->allotment.budget;
    TRY(allotment_of(&plan->resources, model, &plan->allotment, error));
    TRY(recipe_resolve(plan->recipe, model, &plan->resolution, &plan->notes, error));
    if (model->info.no_forward && recipe_switch(plan->recipe, KEY_UNVERIFIED) &&
        !recipe_text(plan->recipe, KEY_SERVE))
        serving_waive(resolution, &plan->notes);
    plan->resolution.qconfig.file_name = plan->output ? path_name(plan->output) : NULL;
    plan->resolution.qconfig.calibration = (struct calibration_label){
        samples->path ? path_name(samples->path) : "bundled text", samples->count, samples->length};
    plan->totals = resolution->container->measure(&resolution->qconfig);
    survey_modules(plan);
    repack_review(resolution->container, &resolution->qconfig, true, &plan->notes);
    add_companions(plan);
    if (resolution->imatrix_path)
        open_imatrix(plan);
    budget->held_bytes +=
        COMMIT_BYTES + COMMIT_BYTES_PER_MODULE * (int64_t)model->info.module_count;
    budget->working_bytes = plan->totals.table_bytes + CONTAINER_WORKING_BYTES;
    if (plan->totals.frame_bytes)
        raise_to(&budget->preparing_bytes, plan->totals.table_bytes + plan->totals.frame_bytes);
    summarise(plan);
    served_review(plan);
    if (plan->conversion.calibrated) {
        if (samples->count > INT32_MAX / samples->length)
            return FAIL_INPUT(error,
                              "%" PRId64 " samples of %" PRId64 " tokens are over 2^31 tokens: "
                              "lower --samples or --seq-len",
                              samples->count, samples->length);
        allotment_add_samples(&plan->allotment, model, samples);
        plan->summary.tokens_asked = samples->count * samples->length;
        if (method_adds_sink_samples(resolution->method))
            budget->held_bytes += sink_samples_for(plan->summary.tokens_asked) * SINK_SAMPLE_BYTES;
    }
    plan_forecast(plan, count);
    if (plan->output && string_ends_with(plan->output, ".gguf") &&
        !resolution->container->bare_files)
        notes_add(&plan->notes, QUENCH_WARNING,
                  "the output is named like a GGUF file, but will be a folder in the %s format: "
                  "add --format gguf if you meant that",
                  resolution->container->name);
    return plan->notes.failed || plan->device_notes.failed ? FAIL_MEMORY(error) : QUENCH_OK;
}

enum quench_status
quench_plan_make_for(const struct quench_model *model, const struct quench_recipe *recipe,
                     struct quench_token_count count, const struct quench_resources *resources,
                     const char *output, struct quench_plan **result, struct quench_error *error)
{
    struct quench_plan *plan = NEW(struct quench_plan, 1);
    if (!plan)
        return FAIL_MEMORY(error);
    plan->model = model;
    plan->recipe = quench_recipe_copy(recipe);
    plan->output = output ? path_absolute(output) : NULL;
    plan->layers = NEW(struct quench_memory, model->info.layer_count);
    bool complete = resources_copy(&plan->resources, resources) && plan->recipe && plan->layers &&
                    (plan->output || !output);
    enum quench_status status = complete ? draw(plan, count, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        *result = plan;
    else
        quench_plan_free(plan);
    return status;
}

void plan_count_if_tight(struct quench_plan *plan)
{
    const struct quench_plan_summary *summary = &plan->summary;
    struct quench_token_count count;
    struct quench_error unread; /* the run meets the same fault, and reports it */
    if (plan->count.basis == QUENCH_AT_MOST &&
        (!summary->fits || !summary->disk_fits || plan->cards_left_by_size))
        (void)quench_plan_count_tokens(plan, NULL, &count, &unread);
}

enum quench_status quench_plan_make(const struct quench_model *model,
                                    const struct quench_recipe *recipe,
                                    const struct quench_resources *resources, const char *output,
                                    struct quench_plan **result, struct quench_error *error)
{
    struct quench_token_count count = {.basis = QUENCH_AT_MOST};
    TRY(quench_plan_make_for(model, recipe, count, resources, output, result, error));
    plan_count_if_tight(*result);
    return QUENCH_OK;
}

void quench_plan_free(struct quench_plan *plan)
{
    if (!plan)
        return;
    json_decref(plan->resolution.qconfig.origin);
    imatrix_close(&plan->imatrix);
    resolution_free(&plan->resolution);
    quench_model_close(plan->merged);
    quench_recipe_free(plan->recipe);
    resources_free(&plan->resources);
    notes_free(&plan->notes);
    notes_free(&plan->device_notes);
    free(plan->output);
    free(plan->layers);
    free(plan);
}

enum quench_status quench_plan_check(const struct quench_plan *plan, struct quench_error *error)
{
    for (int64_t i = 0; i < plan->notes.count; i++)
        if (plan->notes.items[i].severity == QUENCH_REFUSAL)
            return FAIL_INPUT(error, "%s", plan->notes.items[i].text);
    return allotment_check_fit(&plan->allotment, &plan->fit, error);
}

const struct quench_plan_summary *quench_plan_summary(const struct quench_plan *plan)
{
    return &plan->summary;
}

struct quench_module_plan quench_plan_module(const struct quench_plan *plan, int module)
{
    const struct resolution *resolution = &plan->resolution;
    const struct quench_module *about = &plan->model->modules[module].about;
    const struct scheme *scheme = qconfig_storage(&resolution->qconfig, module);
    const struct conversion *conversion = &plan->conversion;
    struct quench_module_plan result = {
        .action = resolution->qconfig.modules[module].action,
        .rule = resolution->overruled[module] ? NONE : resolution->winners[module],
        .first_rule = resolution->winners[module]};
    if (result.action == QUENCH_DROP)
        return result;
    result.bytes = module_bytes(plan, module);
    const struct scheme *tied =
        module == resolution->shared_head
            ? qconfig_storage(&resolution->qconfig, plan->model->decoder->embedding)
            : NULL;
    if (tied) {
        result.tied_scheme = tied->name;
        result.bits = tied->grid.bits;
        return result;
    }
    if (!scheme) {
        result.bits = (int)(8 * (result.bytes ? result.bytes / (about->rows * about->columns)
                                              : element_bytes(plan->model->float_type)));
        return result;
    }
    result.scheme = scheme->name;
    result.bits = scheme->grid.bits;
    if (!scheme->floats && conversion_calibrates(conversion, module) &&
        conversion->method->statistic == STATISTIC_HESSIAN)
        result.hessian_bytes = hessian_bytes(about->columns);
    return result;
}

struct quench_rule_plan quench_plan_rule(const struct quench_plan *plan, int rule)
{
    return plan->resolution.rules[rule];
}

const struct quench_memory *quench_plan_layer(const struct quench_plan *plan, int layer)
{
    return &plan->layers[layer];
}

const struct quench_note *quench_plan_note(const struct quench_plan *plan, int index)
{
    struct quench_error refusal;
    if (index < plan->notes.count)
        return &plan->notes.items[index];
    int64_t later = index - plan->notes.count;
    if (later < plan->device_notes.count)
        return &plan->device_notes.items[later];
    bool warns = later == plan->device_notes.count && !plan->summary.disk_fits &&
                 quench_plan_check(plan, &refusal) != QUENCH_BAD_INPUT;
    return warns ? &plan->disk_note : NULL;
}

const char *quench_plan_server(const struct quench_plan *plan, int index)
{
    const struct resolution *resolution = &plan->resolution;
    for (int64_t i = 0; i < resolution->first_serving_note; i++)
        if (plan->notes.items[i].severity == QUENCH_REFUSAL)
            return NULL;
    for (int i = 0; server_name_at(i); i++)
        if ((resolution->right_servers >> i & 1) && index-- == 0)
            return server_name_at(i);
    return NULL;
}

void quench_plan_tensors(const struct quench_plan *plan, quench_tensor_visitor *visit,
                         void *context)
{
    plan->resolution.container->list_tensors(&plan->resolution.qconfig, visit, context);
}

enum quench_status quench_plan_allows(const struct quench_plan *plan, int module,
                                      const char *scheme, struct quench_error *error)
{
    return resolution_allows(&plan->resolution, module, scheme, error);
}
