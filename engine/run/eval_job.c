/* The job that evaluates a finished output against its reference. */
#include <inttypes.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/eval/evaluation.h"
#include "engine/formats/docs.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/adapter.h"
#include "engine/plan/resources.h"
#include "engine/run/overlap.h"
#include "engine/run/provenance.h"
#include "engine/run/single_task.h"
#include "engine/text/sources.h"

enum { DEFAULT_SAMPLES = 128, DEFAULT_LENGTH = 2048, BUNDLED_TEXT_LENGTH = 512 };

struct eval_job {
    const char *database;
    const struct quench_eval_request *asked;
    struct single_task single;
    struct quench_model *base; /* if the model is a merge */
    struct provenance output;
    struct identity source;
    int64_t owner_run; /* the run that the figures belong to, or 0 */
    struct reader *reader;
    struct samples samples;
    bool overlaps;
};

static enum quench_status load_samples(struct eval_job *eval,
                                       const struct quench_observer *observer,
                                       struct quench_error *error)
{
    const struct quench_eval_request *asked = eval->asked;
    int64_t positions = eval->single.model->decoder->max_positions;
    int64_t length = asked->text ? DEFAULT_LENGTH : BUNDLED_TEXT_LENGTH;
    struct sample_request *request = &eval->single.request;
    *request = (struct sample_request){
        .path = asked->text,
        .column = asked->text_column,
        .chat_format = asked->chat_format,
        .encoding = asked->encoding,
        .count = asked->samples ? asked->samples : DEFAULT_SAMPLES,
        .length = asked->seq_len ? asked->seq_len : min64(length, positions ? positions : length),
        .evaluation = true,
    };
    if (request->count < 1 || request->length < 2 || request->count > INT32_MAX / request->length)
        return FAIL_INPUT(error, "an evaluation needs --samples of 1 or more and --seq-len of 2 or "
                                 "more, and fewer than 2^31 tokens in all");
    TRY(samples_load(eval->single.model, request, observer, &eval->samples, &eval->single.notes,
                     error));
    int64_t notes = eval->single.notes.count;
    if (eval->output.stored)
        TRY(overlap_check(eval->output.store, &eval->output.stored->run, &eval->samples,
                          &eval->single.notes, error));
    eval->overlaps = eval->single.notes.count > notes;
    /* A shortfall, the only mere note, is news only to one who asked for a number of samples. */
    single_task_post_notes(&eval->single, asked->samples != 0);
    if (eval->samples.longest <= asked->score_from)
        return FAIL_INPUT(error,
                          "no sample is longer than %" PRId64 " tokens, so there is nothing to "
                          "score: lower --score-from, or use a longer text",
                          asked->score_from);
    return QUENCH_OK;
}

static enum quench_status find_run(struct eval_job *eval, const struct quench_observer *observer,
                                   struct quench_error *error)
{
    const struct quench_eval_request *asked = eval->asked;
    struct provenance *output = &eval->output;
    if (!path_is_folder(asked->quantized) && !quench_is_gguf(asked->quantized))
        return asked->run ? FAIL_INPUT(error,
                                       "%s, the output of run %" PRId64 ", is gone: if it has "
                                       "moved, give its new path and a --reference",
                                       asked->quantized, asked->run)
                          : QUENCH_OK; /* the reader says what is wrong */
    output->path = asked->quantized;
    TRY(quench_store_open(eval->database, &output->store, error));
    return provenance_find(output, asked->run, observer, error);
}

/* Merges the adapter, if there is one, and finds out whether the result is the run's source. */
static enum quench_status try_reference(struct eval_job *eval, const char *adapter,
                                        const struct quench_observer *observer,
                                        enum source_verdict *verdict, struct quench_error *error)
{
    struct single_task *single = &eval->single;
    if (adapter) {
        eval->base = single->model;
        TRY(model_merge(eval->base, adapter, &single->model, error));
    }
    eval->source = (struct identity){eval->output.store, .model = single->model};
    TRY(identity_open(&eval->source, observer, error));
    return eval->output.stored
               ? provenance_check_source(&eval->output, &eval->source, observer, verdict, error)
               : QUENCH_OK;
}

/* The run's own adapter goes with its base, wherever that is now, and with no other reference. */
static enum quench_status choose_reference(struct eval_job *eval, const struct quench_run *run,
                                           const struct quench_observer *observer,
                                           enum source_verdict *verdict, struct quench_error *error)
{
    const char *given = eval->asked->reference_adapter;
    struct quench_recipe *recipe = NULL;
    if (run && !given)
        TRY(quench_recipe_parse(run->recipe, &recipe, error));
    const char *own = recipe ? quench_recipe_get(recipe, "adapter") : NULL;
    bool same_path = own && strcmp(run->model, eval->single.model->info.source) == 0;
    enum quench_status status = try_reference(eval, own ? own : given, observer, verdict, error);
    quench_recipe_free(recipe);
    if (status == QUENCH_BAD_INPUT && same_path)
        error_prefix(
            error,
            "the output holds a merged adapter, so give its present folder as --reference-adapter");
    if (!own || same_path ||
        (status == QUENCH_OK ? *verdict == SOURCE_SAME : status != QUENCH_BAD_INPUT))
        return status;
    quench_model_close(eval->single.model);
    eval->single.model = eval->base;
    eval->base = NULL;
    return try_reference(eval, NULL, observer, verdict, error);
}

static enum quench_status open_reference(struct eval_job *eval,
                                         const struct quench_observer *observer,
                                         struct quench_error *error)
{
    const struct quench_eval_request *asked = eval->asked;
    struct single_task *single = &eval->single;
    const struct quench_run *run = eval->output.stored ? &eval->output.stored->run : NULL;
    if (!asked->reference && !run)
        return FAIL_INPUT(error, "name the model to measure against: --reference MODEL");
    const char *reference = asked->reference ? asked->reference : run->model;
    enum source_verdict verdict = SOURCE_UNKNOWN;
    TRY(quench_model_open(reference, QUENCH_FETCH_WEIGHTS, observer, &single->model, error));
    if (!single->model->decoder)
        return FAIL_INPUT(error, "cannot evaluate %s: %s", reference,
                          single->model->info.no_forward);
    if (single->model->headless)
        return FAIL_INPUT(error,
                          "cannot evaluate %s: it has no head that predicts tokens, and so no "
                          "perplexity or KL divergence. Score it on its own task",
                          reference);
    TRY(choose_reference(eval, run, observer, &verdict, error));
    if (!single->model->adapter && doc_names_adapter(asked->quantized))
        notes_add(&single->notes, QUENCH_WARNING,
                  "the output holds a merged adapter: unless the reference has it too, give its "
                  "folder as --reference-adapter");
    if (!run)
        return QUENCH_OK;
    if (verdict == SOURCE_SAME)
        eval->owner_run = run->id;
    else if (verdict == SOURCE_DIFFERS && !asked->reference && !asked->reference_adapter)
        return FAIL_INPUT(error,
                          "%s%s has changed since run %" PRId64 " read it: give the model that "
                          "the run was made from as --reference",
                          reference, single->model->adapter ? " or its adapter" : "", run->id);
    else if (strcmp(run->method, METHOD_EXTERNAL) != 0)
        notes_add(&single->notes, QUENCH_WARNING,
                  "the reference %s the model that run %" PRId64
                  " was made from, so the figures are not kept with the run",
                  verdict == SOURCE_DIFFERS ? "is not" : "has other file times than", run->id);
    return QUENCH_OK;
}

static enum quench_status keep(struct eval_job *eval, const struct quench_observer *observer,
                               const struct quench_evaluation *result, struct quench_error *error)
{
    const struct provenance *output = &eval->output;
    bool is_external =
        output->store && !eval->owner_run && quench_is_gguf(output->path) &&
        (!output->stored || strcmp(output->stored->run.method, METHOD_EXTERNAL) == 0);
    if (is_external)
        TRY(identity_complete(&eval->source, observer, error));
    if (!identity_is_current(&eval->source))
        return FAIL_INPUT(error, "the reference changed while it was being read: try again");
    if (output->store)
        TRY(provenance_check_current(output, error));
    if (eval->asked->adapter)
        return QUENCH_OK;
    if (is_external)
        TRY(provenance_add_external(output, &eval->source, &eval->owner_run, error));
    return eval->owner_run ? store_put_evaluation(output->store, eval->owner_run, result, error)
                           : QUENCH_OK;
}

static enum quench_status name_text(const struct eval_job *eval, struct quench_evaluation *result,
                                    struct quench_error *error)
{
    const struct quench_eval_request *asked = eval->asked;
    char *names = sources_names(asked->text ? asked->text : "the bundled text", true),
         from[40] = "";
    if (!names)
        return FAIL_MEMORY(error);
    if (asked->score_from > 1)
        snprintf(from, sizeof from, ", from %" PRId64, asked->score_from);
    snprintf(result->text, sizeof result->text, "%.72s, %d x %d%.20s", names,
             (int)eval->samples.count, (int)eval->samples.longest, from);
    result->overlaps = eval->overlaps;
    free(names);
    return QUENCH_OK;
}

static enum quench_status evaluate(struct eval_job *eval, struct quench_error *error)
{
    const struct quench_eval_request *asked = eval->asked;
    struct quench_observer observer = single_task_observer(&eval->single);
    if (eval->database)
        TRY(find_run(eval, &observer, error));
    TRY(open_reference(eval, &observer, error));
    TRY(reader_open(asked->quantized, eval->single.model, &eval->reader, error));
    if (asked->adapter)
        TRY(reader_adapt(eval->reader, asked->adapter, error));
    TRY(load_samples(eval, &observer, error));
    struct evaluation evaluation = {eval->reader, .score_from = asked->score_from};
    TRY(single_task_run(&eval->single, evaluation_task(&evaluation), &eval->samples,
                        reader_table_bytes(eval->reader), error));
    TRY(name_text(eval, &evaluation.result, error));
    job_set_evaluation(eval->single.progress.job, &evaluation.result);
    return keep(eval, &observer, &evaluation.result, error);
}

static enum quench_status work(struct quench_job *job, const struct job_args *args,
                               struct quench_error *error)
{
    struct eval_job eval = {args->database, &args->eval,
                            .single = {.progress = progress_open(job),
                                       .resources = &args->resources,
                                       .beside = args->eval.quantized,
                                       .stopped = "the evaluation was stopped"}};
    enum quench_status status = evaluate(&eval, error);
    samples_free(&eval.samples);
    reader_close(eval.reader);
    single_task_close(&eval.single);
    quench_model_close(eval.base);
    store_run_free(eval.output.stored);
    quench_store_close(eval.output.store);
    return status;
}

enum quench_status quench_job_eval(const struct quench_store *store,
                                   const struct quench_eval_request *request,
                                   const struct quench_resources *resources,
                                   struct quench_job **result, struct quench_error *error)
{
    char *quantized = name_matches(path_name(request->quantized), "*-of-?????.gguf")
                          ? gguf_absolute_name(request->quantized)
                          : path_absolute(request->quantized);
    struct job_args args = {.eval = *request};
    args.eval.quantized = quantized;
    args.eval.score_from = max64(request->score_from, 1);
    enum quench_status status = quantized
                                    ? job_start(work, store, NULL, resources, args, result, error)
                                    : FAIL_MEMORY(error);
    free(quantized);
    return status;
}
