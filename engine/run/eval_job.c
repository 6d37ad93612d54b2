/* The job that evaluates finished outputs against their reference, on one text after another. */
#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/eval/evaluation.h"
#include "engine/run/eval_outputs.h"
#include "engine/run/overlap.h"
#include "engine/text/sources.h"
#include "engine/text/speller.h"

enum {
    DEFAULT_SAMPLES = 128,
    DEFAULT_LENGTH = 2048,
    BUNDLED_TEXT_LENGTH = 512,
    CONTEXT_TOKENS = 32
};

struct eval_text {
    char *source; /* NULL for the bundled one */
    struct sample_request request;
    struct samples samples;
};

struct eval_job {
    const struct quench_eval_request *asked;
    struct single_task single;
    struct eval_outputs outputs;
    struct eval_text *texts;
    int text_count;
    struct candidate *candidates;
    struct quench_evaluation *results; /* [texts, outputs], which the job owns */
    const char *not_finite;            /* the path of such an output */
};

static enum quench_status load_text(struct eval_job *eval, struct eval_text *text,
                                    const struct quench_observer *observer,
                                    struct quench_error *error)
{
    const struct quench_eval_request *asked = eval->asked;
    int64_t positions = eval->single.model->decoder->max_positions;
    int64_t length = text->source ? DEFAULT_LENGTH : BUNDLED_TEXT_LENGTH;
    struct sample_request *request = &text->request;
    *request = (struct sample_request){
        .path = text->source,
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
    TRY(samples_load(eval->single.model, request, observer, &text->samples, &eval->single.notes,
                     error));
    /* A shortfall, the only mere note, is news only to one who asked for a number of samples. */
    single_task_post_notes(&eval->single, asked->samples != 0);
    if (text->samples.longest <= asked->score_from)
        return FAIL_INPUT(error,
                          "no sample is longer than %" PRId64 " tokens, so there is nothing to "
                          "score: lower --score-from, or use a longer text",
                          asked->score_from);
    return QUENCH_OK;
}

/* Fills in what is known before the work, or all of it if that is kept and will do. */
static enum quench_status begin_result(struct eval_job *eval, const struct eval_text *text,
                                       const struct eval_output *output,
                                       struct quench_evaluation *result, struct quench_error *error)
{
    const struct quench_eval_request *asked = eval->asked;
    const struct stored_run *stored = output->provenance.stored;
    result->fingerprint = evaluation_fingerprint(&text->samples, asked->score_from);
    const struct quench_evaluation *kept =
        stored && stored->run.id == output->owner
            ? quench_run_evaluation(&stored->run, result->fingerprint)
            : NULL;
    if (kept && kept->block_count && asked->only_missing) {
        *result = *kept;
        return QUENCH_OK;
    }
    char *names = sources_names(text->source ? text->source : "the bundled text", true);
    char from[40] = "";
    if (!names)
        return FAIL_MEMORY(error);
    if (asked->score_from > 1)
        snprintf(from, sizeof from, ", from %" PRId64, asked->score_from);
    snprintf(result->text, sizeof result->text, "%.72s, %d x %d%.20s", names,
             (int)text->samples.count, (int)text->samples.longest, from);
    free(names);
    int64_t notes = eval->single.notes.count;
    if (stored)
        TRY(overlap_check(eval->outputs.store, &stored->run, &text->samples, &eval->single.notes,
                          error));
    result->overlaps = eval->single.notes.count > notes;
    return QUENCH_OK;
}

static enum quench_status spell_worst(const struct quench_model *model,
                                      const struct samples *samples,
                                      const struct evaluation *evaluation,
                                      struct quench_error *error)
{
    struct speller speller;
    enum quench_status status = speller_open(&speller, model, error);
    for (int i = 0; status == QUENCH_OK && i < evaluation->count * QUENCH_WORST_TOKENS; i++) {
        const struct candidate *candidate = &evaluation->candidates[i / QUENCH_WORST_TOKENS];
        struct quench_divergence *worst = &candidate->result->worst[i % QUENCH_WORST_TOKENS];
        if (!worst->position)
            continue;
        const int32_t *best = candidate->best[i % QUENCH_WORST_TOKENS];
        const int32_t *next = samples->ids + samples->starts[worst->sample] + worst->position;
        int64_t before = min64(worst->position, CONTEXT_TOKENS);
        if (!speller_ending(&speller, next - before, before, worst->context,
                            sizeof worst->context) ||
            !speller_ending(&speller, next, 1, worst->token, sizeof worst->token) ||
            !speller_ending(&speller, best, 1, worst->reference_top, sizeof worst->reference_top) ||
            !speller_ending(&speller, best + 1, 1, worst->top, sizeof worst->top))
            status = FAIL_MEMORY(error);
    }
    speller_close(&speller);
    return status;
}

static enum quench_status score_text(struct eval_job *eval, const struct eval_text *text,
                                     struct quench_evaluation *results,
                                     const struct quench_observer *observer,
                                     struct quench_error *error)
{
    struct eval_outputs *outputs = &eval->outputs;
    struct evaluation evaluation = {eval->candidates, .score_from = eval->asked->score_from};
    int64_t held_bytes = 0;
    for (int i = 0; i < eval->text_count; i++)
        held_bytes += &eval->texts[i] == text ? 0 : samples_held_bytes(&eval->texts[i].request);
    for (int i = 0; i < outputs->count; i++) {
        TRY(begin_result(eval, text, &outputs->items[i], &results[i], error));
        held_bytes += reader_table_bytes(outputs->items[i].reader);
        if (!results[i].tokens)
            eval->candidates[evaluation.count++] =
                (struct candidate){outputs->items[i].reader, .result = &results[i]};
    }
    if (!evaluation.count)
        return QUENCH_OK;
    eval->single.request = text->request;
    TRY(single_task_run(&eval->single, evaluation_task(&evaluation), &text->samples, held_bytes,
                        error));
    TRY(spell_worst(eval->single.model, &text->samples, &evaluation, error));
    for (int i = 0; i < evaluation.count; i++) {
        struct quench_evaluation *result = eval->candidates[i].result;
        struct eval_output *output = &outputs->items[result - results];
        if (result->tokens)
            TRY(eval_outputs_keep(outputs, output, observer, result, error));
        else
            eval->not_finite = output->provenance.path;
    }
    return QUENCH_OK;
}

static enum quench_status evaluate(struct eval_job *eval, const char *database,
                                   struct quench_error *error)
{
    const char *list = eval->asked->text;
    struct quench_observer observer = single_task_observer(&eval->single);
    TRY(eval_outputs_open(&eval->outputs, database, &observer, error));
    eval->single.beside = eval->outputs.items->provenance.path;
    for (int i = 0; i < eval->text_count; i++) {
        if (list && !(eval->texts[i].source = sources_take(&list)))
            return FAIL_MEMORY(error);
        TRY(load_text(eval, &eval->texts[i], &observer, error));
    }
    for (int64_t i = 0; i < eval->text_count; i++)
        TRY(score_text(eval, &eval->texts[i], eval->results + i * eval->outputs.count, &observer,
                       error));
    if (eval->not_finite)
        return FAIL_INPUT(error,
                          "%s gives NaN or infinity: evaluate it alone to see where. The others' "
                          "figures are kept",
                          eval->not_finite);
    return QUENCH_OK;
}

static enum quench_status work(struct quench_job *job, const struct job_args *args,
                               struct quench_error *error)
{
    const struct quench_eval_request *asked = &args->eval;
    int texts = asked->text ? sources_count(asked->text) : 1;
    struct eval_job eval = {asked,
                            {.progress = progress_open(job),
                             .resources = &args->resources,
                             .stopped = "the evaluation was stopped"},
                            {.asked = asked, .single = &eval.single},
                            NEW(struct eval_text, texts),
                            texts,
                            NEW(struct candidate, asked->output_count),
                            .results = job_new_evaluations(job, texts * asked->output_count)};
    enum quench_status status = eval.texts && eval.candidates && eval.results
                                    ? evaluate(&eval, args->database, error)
                                    : FAIL_MEMORY(error);
    for (int i = 0; eval.texts && i < texts; i++) {
        free(eval.texts[i].source);
        samples_free(&eval.texts[i].samples);
    }
    free(eval.texts);
    free(eval.candidates);
    eval_outputs_close(&eval.outputs);
    return status;
}

enum quench_status quench_job_eval(const struct quench_store *store,
                                   const struct quench_eval_request *request,
                                   const struct quench_resources *resources,
                                   struct quench_job **result, struct quench_error *error)
{
    struct job_args args = {.eval = *request};
    args.eval.score_from = max64(request->score_from, 1);
    return job_start(work, store, NULL, resources, args, result, error);
}
