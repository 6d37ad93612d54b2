/* The job that evaluates a finished output against its reference. */
#include <inttypes.h>
#include <string.h>

#include "engine/audit/output_docs.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/eval/evaluation.h"
#include "engine/model/adapter.h"
#include "engine/plan/resources.h"
#include "engine/run/overlap.h"
#include "engine/run/provenance.h"
#include "engine/run/single_task.h"
#include "engine/text/sources.h"

enum { DEFAULT_SAMPLES = 128, DEFAULT_LENGTH = 2048, BUNDLED_TEXT_LENGTH = 512 };

struct eval_order {
    char *database, *quantized, *reference, *text;
    char *text_column, *chat_format, *encoding;
    char *adapter, *reference_adapter;
    int64_t run, samples, seq_len, score_from;
    struct quench_resources resources;
};

struct examination {
    const struct eval_order *order;
    struct solo solo;
    struct quench_model *base; /* if the model is a merge */
    struct provenance output;
    struct identity source;
    int64_t keeper; /* the run that the figures belong to, or 0 */
    struct reader *reader;
    struct samples samples;
    bool overlaps;
};

static void free_order(void *context)
{
    struct eval_order *order = context;
    resources_free(&order->resources);
    free(order->database);
    free(order->quantized);
    free(order->reference);
    free(order->text);
    free(order->text_column);
    free(order->chat_format);
    free(order->encoding);
    free(order->adapter);
    free(order->reference_adapter);
    free(order);
}

static enum quench_status load_samples(struct examination *examination,
                                       const struct quench_observer *observer,
                                       struct quench_error *error)
{
    const struct eval_order *order = examination->order;
    int64_t positions = examination->solo.model->decoder->max_positions;
    int64_t length = order->text ? DEFAULT_LENGTH : BUNDLED_TEXT_LENGTH;
    struct sample_request *request = &examination->solo.request;
    *request = (struct sample_request){
        .path = order->text,
        .column = order->text_column,
        .chat_format = order->chat_format,
        .encoding = order->encoding,
        .count = order->samples ? order->samples : DEFAULT_SAMPLES,
        .length = order->seq_len ? order->seq_len : min64(length, positions ? positions : length),
        .evaluation = true,
    };
    if (request->count < 1 || request->length < 2 || request->count > INT32_MAX / request->length)
        return FAIL_INPUT(error, "an evaluation needs --samples of 1 or more and --seq-len of 2 or "
                                 "more, and fewer than 2^31 tokens in all");
    TRY(samples_load(examination->solo.model, request, observer, &examination->samples,
                     &examination->solo.notes, error));
    int64_t notes = examination->solo.notes.count;
    if (examination->output.stored)
        TRY(overlap_check(examination->output.store, &examination->output.stored->run,
                          &examination->samples, &examination->solo.notes, error));
    examination->overlaps = examination->solo.notes.count > notes;
    /* A shortfall, the only mere note, is news only to one who asked for a number of samples. */
    solo_post_notes(&examination->solo, order->samples != 0);
    if (examination->samples.longest <= order->score_from)
        return FAIL_INPUT(error,
                          "no sample is longer than %" PRId64 " tokens, so there is nothing to "
                          "score: lower --score-from, or use a longer text",
                          order->score_from);
    return QUENCH_OK;
}

static enum quench_status find_run(struct examination *examination,
                                   const struct quench_observer *observer,
                                   struct quench_error *error)
{
    const struct eval_order *order = examination->order;
    struct provenance *output = &examination->output;
    if (!path_is_folder(order->quantized) && !quench_is_gguf(order->quantized))
        return order->run ? FAIL_INPUT(error,
                                       "%s, the output of run %" PRId64 ", is gone: if it has "
                                       "moved, give its new path and a --reference",
                                       order->quantized, order->run)
                          : QUENCH_OK; /* the reader says what is wrong */
    output->path = order->quantized;
    TRY(quench_store_open(order->database, &output->store, error));
    return provenance_find(output, order->run, observer, error);
}

/* Merges the adapter, if there is one, and finds out whether the result is the run's source. */
static enum quench_status try_reference(struct examination *examination, const char *adapter,
                                        const struct quench_observer *observer,
                                        enum source_verdict *verdict, struct quench_error *error)
{
    struct solo *solo = &examination->solo;
    if (adapter) {
        examination->base = solo->model;
        TRY(model_merge(examination->base, adapter, &solo->model, error));
    }
    examination->source = (struct identity){examination->output.store, .model = solo->model};
    TRY(identity_open(&examination->source, observer, error));
    return examination->output.stored
               ? provenance_check_source(&examination->output, &examination->source, observer,
                                         verdict, error)
               : QUENCH_OK;
}

/* The run's own adapter goes with its base, wherever that is now, and with no other reference. */
static enum quench_status choose_reference(struct examination *examination,
                                           const struct quench_run *run,
                                           const struct quench_observer *observer,
                                           enum source_verdict *verdict, struct quench_error *error)
{
    const char *given = examination->order->reference_adapter;
    struct quench_recipe *recipe = NULL;
    if (run && !given)
        TRY(quench_recipe_parse(run->recipe, &recipe, error));
    const char *own = recipe ? quench_recipe_get(recipe, "adapter") : NULL;
    bool same_path = own && strcmp(run->model, examination->solo.model->info.source) == 0;
    enum quench_status status =
        try_reference(examination, own ? own : given, observer, verdict, error);
    quench_recipe_free(recipe);
    if (status == QUENCH_BAD_INPUT && same_path)
        error_prefix(
            error,
            "the output holds a merged adapter, so give its present folder as --reference-adapter");
    if (!own || same_path ||
        (status == QUENCH_OK ? *verdict == SOURCE_SAME : status != QUENCH_BAD_INPUT))
        return status;
    quench_model_close(examination->solo.model);
    examination->solo.model = examination->base;
    examination->base = NULL;
    return try_reference(examination, NULL, observer, verdict, error);
}

static enum quench_status open_reference(struct examination *examination,
                                         const struct quench_observer *observer,
                                         struct quench_error *error)
{
    const struct eval_order *order = examination->order;
    struct solo *solo = &examination->solo;
    const struct quench_run *run =
        examination->output.stored ? &examination->output.stored->run : NULL;
    if (!order->reference && !run)
        return FAIL_INPUT(error, "name the model to measure against: --reference MODEL");
    const char *reference = order->reference ? order->reference : run->model;
    enum source_verdict verdict = SOURCE_UNKNOWN;
    TRY(quench_model_open(reference, QUENCH_FETCH_WEIGHTS, observer, &solo->model, error));
    if (!solo->model->decoder)
        return FAIL_INPUT(error, "cannot evaluate %s: %s", reference, solo->model->info.no_forward);
    TRY(choose_reference(examination, run, observer, &verdict, error));
    if (!solo->model->adapter && paper_names_adapter(order->quantized))
        notes_add(&solo->notes, QUENCH_WARNING,
                  "the output holds a merged adapter: unless the reference has it too, give its "
                  "folder as --reference-adapter");
    if (!run)
        return QUENCH_OK;
    if (verdict == SOURCE_SAME)
        examination->keeper = run->id;
    else if (verdict == SOURCE_DIFFERS && !order->reference && !order->reference_adapter)
        return FAIL_INPUT(error,
                          "%s%s has changed since run %" PRId64 " read it: give the model that "
                          "the run was made from as --reference",
                          reference, solo->model->adapter ? " or its adapter" : "", run->id);
    else if (strcmp(run->method, METHOD_EXTERNAL) != 0)
        notes_add(&solo->notes, QUENCH_WARNING,
                  "the reference %s the model that run %" PRId64
                  " was made from, so the figures are not kept with the run",
                  verdict == SOURCE_DIFFERS ? "is not" : "has other file times than", run->id);
    return QUENCH_OK;
}

static enum quench_status keep(struct examination *examination,
                               const struct quench_observer *observer,
                               const struct quench_evaluation *result, struct quench_error *error)
{
    const struct provenance *output = &examination->output;
    bool is_external =
        output->store && !examination->keeper && quench_is_gguf(output->path) &&
        (!output->stored || strcmp(output->stored->run.method, METHOD_EXTERNAL) == 0);
    if (is_external)
        TRY(identity_complete(&examination->source, observer, error));
    if (!identity_is_current(&examination->source))
        return FAIL_INPUT(error, "the reference changed while it was being read: try again");
    if (output->store)
        TRY(provenance_check_current(output, error));
    if (examination->order->adapter)
        return QUENCH_OK;
    if (is_external)
        TRY(provenance_add_external(output, &examination->source, &examination->keeper, error));
    return examination->keeper
               ? store_put_evaluation(output->store, examination->keeper, result, error)
               : QUENCH_OK;
}

static enum quench_status name_text(const struct examination *examination,
                                    struct quench_evaluation *result, struct quench_error *error)
{
    const struct eval_order *order = examination->order;
    char *names = sources_names(order->text ? order->text : "the bundled text", true),
         from[40] = "";
    if (!names)
        return FAIL_MEMORY(error);
    if (order->score_from > 1)
        snprintf(from, sizeof from, ", from %" PRId64, order->score_from);
    snprintf(result->text, sizeof result->text, "%.72s, %d x %d%.20s", names,
             (int)examination->samples.count, (int)examination->samples.longest, from);
    result->overlaps = examination->overlaps;
    free(names);
    return QUENCH_OK;
}

static enum quench_status examine(struct examination *examination, struct quench_error *error)
{
    const struct eval_order *order = examination->order;
    struct quench_observer observer = solo_observer(&examination->solo);
    if (order->database)
        TRY(find_run(examination, &observer, error));
    TRY(open_reference(examination, &observer, error));
    TRY(reader_open(order->quantized, examination->solo.model, &examination->reader, error));
    if (order->adapter)
        TRY(reader_adapt(examination->reader, order->adapter, error));
    TRY(load_samples(examination, &observer, error));
    struct evaluation evaluation = {examination->reader, .score_from = order->score_from};
    TRY(solo_run(&examination->solo, evaluation_task(&evaluation), &examination->samples,
                 reader_table_bytes(examination->reader), error));
    TRY(name_text(examination, &evaluation.result, error));
    job_set_evaluation(examination->solo.progress.job, &evaluation.result);
    return keep(examination, &observer, &evaluation.result, error);
}

static enum quench_status work(struct quench_job *job, void *context, struct quench_error *error)
{
    const struct eval_order *order = context;
    struct examination examination = {.order = order,
                                      .solo = {.progress = progress_open(job),
                                               .resources = &order->resources,
                                               .beside = order->quantized,
                                               .stopped = "the evaluation was stopped"}};
    enum quench_status status = examine(&examination, error);
    samples_free(&examination.samples);
    reader_close(examination.reader);
    solo_close(&examination.solo);
    quench_model_close(examination.base);
    store_run_free(examination.output.stored);
    quench_store_close(examination.output.store);
    return status;
}

enum quench_status quench_job_eval(const struct quench_store *store,
                                   const struct quench_eval_request *request,
                                   const struct quench_resources *resources,
                                   struct quench_job **result, struct quench_error *error)
{
    struct eval_order *order = NEW(struct eval_order, 1);
    if (!order)
        return FAIL_MEMORY(error);
    *order = (struct eval_order){
        .database = store ? string_copy(quench_store_path(store)) : NULL,
        .quantized = path_absolute(request->quantized),
        .reference = request->reference ? string_copy(request->reference) : NULL,
        .text = request->text ? string_copy(request->text) : NULL,
        .text_column = request->text_column ? string_copy(request->text_column) : NULL,
        .chat_format = request->chat_format ? string_copy(request->chat_format) : NULL,
        .encoding = request->encoding ? string_copy(request->encoding) : NULL,
        .adapter = request->adapter ? string_copy(request->adapter) : NULL,
        .reference_adapter =
            request->reference_adapter ? string_copy(request->reference_adapter) : NULL,
        .run = request->run,
        .samples = request->samples,
        .seq_len = request->seq_len,
        .score_from = max64(request->score_from, 1),
    };
    if (!resources_copy(&order->resources, resources) || (store && !order->database) ||
        !order->quantized || (request->reference && !order->reference) ||
        (request->text && !order->text) || (request->text_column && !order->text_column) ||
        (request->chat_format && !order->chat_format) || (request->encoding && !order->encoding) ||
        (request->adapter && !order->adapter) ||
        (request->reference_adapter && !order->reference_adapter)) {
        free_order(order);
        return FAIL_MEMORY(error);
    }
    return job_start((struct job_work){work, free_order, order}, result, error);
}
