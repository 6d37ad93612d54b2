#include "engine/run/eval_outputs.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/formats/docs.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/adapter.h"

static const struct quench_run *run_of(const struct eval_output *output)
{
    return output->provenance.stored ? &output->provenance.stored->run : NULL;
}

static bool is_ours(const struct eval_output *output)
{
    return run_of(output) && strcmp(run_of(output)->method, METHOD_EXTERNAL) != 0;
}

static enum quench_status find_run(struct eval_outputs *outputs, struct eval_output *output,
                                   const struct quench_eval_output *asked,
                                   const struct quench_observer *observer,
                                   struct quench_error *error)
{
    output->path = name_matches(path_name(asked->path), "*-of-?????.gguf")
                       ? gguf_absolute_name(asked->path)
                       : path_absolute(asked->path);
    if (!output->path)
        return FAIL_MEMORY(error);
    output->provenance = (struct provenance){.store = outputs->store, .path = output->path};
    for (const struct eval_output *earlier = outputs->items; earlier < output; earlier++)
        if (strcmp(earlier->path, output->path) == 0)
            return FAIL_INPUT(error, "%s is named twice: name each output once", output->path);
    if (!path_is_folder(output->path) && !quench_is_gguf(output->path))
        return asked->run ? FAIL_INPUT(error,
                                       "%s, the output of run %" PRId64 ", is gone: if it has "
                                       "moved, give its new path and a --reference",
                                       output->path, asked->run)
                          : QUENCH_OK; /* the reader says what is wrong */
    return outputs->store ? provenance_find(&output->provenance, asked->run, observer, error)
                          : QUENCH_OK;
}

/* Merges the adapter, if there is one, and finds out whether the result is the lead's source. */
static enum quench_status try_reference(struct eval_outputs *outputs,
                                        const struct eval_output *lead, const char *adapter,
                                        const struct quench_observer *observer,
                                        enum source_verdict *verdict, struct quench_error *error)
{
    struct single_task *single = outputs->single;
    if (adapter) {
        outputs->base = single->model;
        TRY(model_merge(outputs->base, adapter, &single->model, error));
    }
    outputs->source = (struct identity){outputs->store, .model = single->model};
    TRY(identity_open(&outputs->source, observer, error));
    return run_of(lead) ? provenance_check_source(&lead->provenance, &outputs->source, observer,
                                                  verdict, error)
                        : QUENCH_OK;
}

/* The run's own adapter goes with its base, wherever that is now, and with no other reference. */
static enum quench_status choose_adapter(struct eval_outputs *outputs,
                                         const struct eval_output *lead,
                                         const struct quench_observer *observer,
                                         struct quench_error *error)
{
    const struct quench_run *run = run_of(lead);
    const char *given = outputs->asked->reference_adapter;
    struct quench_recipe *recipe = NULL;
    enum source_verdict verdict = SOURCE_UNKNOWN;
    if (run && !given)
        TRY(quench_recipe_parse(run->recipe, &recipe, error));
    const char *own = recipe ? quench_recipe_get(recipe, "adapter") : NULL;
    bool same_path = own && strcmp(run->model, outputs->single->model->info.source) == 0;
    enum quench_status status =
        try_reference(outputs, lead, own ? own : given, observer, &verdict, error);
    quench_recipe_free(recipe);
    if (status == QUENCH_BAD_INPUT && same_path)
        error_prefix(
            error,
            "the output holds a merged adapter, so give its present folder as --reference-adapter");
    if (!own || same_path ||
        (status == QUENCH_OK ? verdict == SOURCE_SAME : status != QUENCH_BAD_INPUT))
        return status;
    quench_model_close(outputs->single->model);
    outputs->single->model = outputs->base;
    outputs->base = NULL;
    return try_reference(outputs, lead, NULL, observer, &verdict, error);
}

static enum quench_status find_owner(struct eval_outputs *outputs, struct eval_output *output,
                                     const struct eval_output *lead,
                                     const struct quench_observer *observer,
                                     struct quench_error *error)
{
    const struct quench_eval_request *asked = outputs->asked;
    struct single_task *single = outputs->single;
    const struct quench_run *run = run_of(output);
    enum source_verdict verdict;
    if (!single->model->adapter && doc_names_adapter(output->path))
        notes_add(&single->notes, QUENCH_WARNING,
                  "the output holds a merged adapter: unless the reference has it too, give its "
                  "folder as --reference-adapter");
    if (!run)
        return QUENCH_OK;
    TRY(provenance_check_source(&output->provenance, &outputs->source, observer, &verdict, error));
    bool must_match = verdict == SOURCE_DIFFERS && !asked->reference && !asked->reference_adapter;
    if (verdict == SOURCE_SAME)
        output->owner = run->id;
    else if (must_match && output == lead)
        return FAIL_INPUT(error,
                          "%s%s has changed since run %" PRId64 " read it: give the model that "
                          "the run was made from as --reference",
                          run->model, single->model->adapter ? " or its adapter" : "", run->id);
    else if (must_match && is_ours(output))
        return FAIL_INPUT(error,
                          "runs %" PRId64 " and %" PRId64 " were made from different weights: "
                          "evaluate them separately, or give one --reference",
                          run_of(lead)->id, run->id);
    else if (is_ours(output))
        notes_add(&single->notes, QUENCH_WARNING,
                  "the reference %s the model that run %" PRId64
                  " was made from, so the figures are not kept with the run",
                  verdict == SOURCE_DIFFERS ? "is not" : "has other file times than", run->id);
    return QUENCH_OK;
}

enum quench_status eval_outputs_open(struct eval_outputs *outputs, const char *database,
                                     const struct quench_observer *observer,
                                     struct quench_error *error)
{
    const struct quench_eval_request *asked = outputs->asked;
    struct single_task *single = outputs->single;
    if (!(outputs->items = NEW(struct eval_output, asked->output_count)))
        return FAIL_MEMORY(error);
    outputs->count = asked->output_count;
    if (database)
        TRY(quench_store_open(database, &outputs->store, error));
    /* The first run of ours, or else of any tool's, tells which model the reference is. */
    const struct eval_output *lead = outputs->items;
    for (int i = 0; i < outputs->count; i++) {
        struct eval_output *output = &outputs->items[i];
        TRY(find_run(outputs, output, &asked->outputs[i], observer, error));
        if (is_ours(output) ? !is_ours(lead) : run_of(output) && !run_of(lead))
            lead = output;
    }
    if (!asked->reference && !run_of(lead))
        return FAIL_INPUT(error, "name the model to measure against: --reference MODEL");
    const char *reference = asked->reference ? asked->reference : run_of(lead)->model;
    TRY(quench_model_open(reference, QUENCH_FETCH_WEIGHTS, observer, &single->model, error));
    if (!single->model->decoder)
        return FAIL_INPUT(error, "cannot evaluate %s: %s", reference,
                          single->model->info.no_forward);
    if (single->model->headless)
        return FAIL_INPUT(error,
                          "cannot evaluate %s: it has no head that predicts tokens, and so no "
                          "perplexity or KL divergence. Score it on its own task",
                          reference);
    TRY(choose_adapter(outputs, lead, observer, error));
    for (int i = 0; i < outputs->count; i++) {
        struct eval_output *output = &outputs->items[i];
        TRY(find_owner(outputs, output, lead, observer, error));
        TRY(reader_open(output->path, single->model, &output->reader, error));
        if (asked->adapter)
            TRY(reader_adapt(output->reader, asked->adapter, error));
    }
    return QUENCH_OK;
}

enum quench_status eval_outputs_keep(struct eval_outputs *outputs, struct eval_output *output,
                                     const struct quench_observer *observer,
                                     struct quench_evaluation *result, struct quench_error *error)
{
    bool is_external =
        outputs->store && !output->owner && !is_ours(output) &&
        strcmp(output->path, outputs->single->model->folder) != 0; /* nor the reference itself */
    if (is_external)
        TRY(identity_complete(&outputs->source, observer, error));
    if (!identity_is_current(&outputs->source))
        return FAIL_INPUT(error, "the reference changed while it was being read: try again");
    if (outputs->store)
        TRY(provenance_check_current(&output->provenance, error));
    if (outputs->asked->adapter)
        return QUENCH_OK;
    if (is_external)
        TRY(provenance_add_external(&output->provenance, &outputs->source, &output->owner, error));
    result->run = output->owner;
    return result->run ? store_put_evaluation(outputs->store, result->run, result, error)
                       : QUENCH_OK;
}

void eval_outputs_close(struct eval_outputs *outputs)
{
    for (int i = 0; i < outputs->count; i++) {
        reader_close(outputs->items[i].reader);
        store_run_free(outputs->items[i].provenance.stored);
        free(outputs->items[i].path);
    }
    free(outputs->items);
    single_task_close(outputs->single);
    quench_model_close(outputs->base);
    quench_store_close(outputs->store);
}
