#include "src/eval_report.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "src/profile_report.h"
#include "src/progress.h"
#include "src/signals.h"
#include "src/table.h"

void evaluation_print(const struct quench_evaluation *evaluation)
{
    text_field("evaluated on", "%s%s", evaluation->text,
               evaluation->overlaps ? ", which overlaps the calibration text" : "");
    text_field("KL divergence", "%s +/- %s nats", FIGURE(evaluation->kl_mean),
               FIGURE(evaluation->kl_error));
    text_field("KL quantiles", "median %s, 99%% %s, 99.9%% %s, maximum %s",
               FIGURE(evaluation->kl_median), FIGURE(evaluation->kl_p99),
               FIGURE(evaluation->kl_p999), FIGURE(evaluation->kl_max));
    text_field("perplexity", "%s%s, against the reference's %s",
               FIXED(evaluation->perplexity, 4, ""),
               isnan(evaluation->perplexity_error)
                   ? ""
                   : words_of(" +/- %.4f", evaluation->perplexity_error).text,
               FIXED(evaluation->reference_perplexity, 4, ""));
    text_field("top token", "the same at %s of %s positions",
               FIXED(100 * evaluation->top1_agreement, 2, "%"), COUNT(evaluation->tokens));
    for (enum quench_text_kind kind = 0; kind < QUENCH_TEXT_KINDS; kind++) {
        const struct quench_kind_scores *own = &evaluation->kinds[kind];
        if (own->tokens)
            text_field(quench_text_kind_name(kind),
                       "KL %s, perplexity %s against %s, at %s positions", FIGURE(own->kl_mean),
                       FIXED(own->perplexity, 2, ""), FIXED(own->reference_perplexity, 2, ""),
                       COUNT(own->tokens));
    }
}

void evaluation_print_worst(const struct quench_evaluation *evaluation)
{
    if (evaluation->worst->position)
        text_heading("Where it diverges most, on %s", evaluation->text);
    for (int i = 0; i < QUENCH_WORST_TOKENS && evaluation->worst[i].position; i++) {
        const struct quench_divergence *worst = &evaluation->worst[i];
        printf("  %s%s[%s]%s\n", SAFE(words_escaped(worst->context).text), text_style.bold,
               SAFE(words_escaped(worst->token).text), text_style.plain);
        printf("      KL %s; the reference expects \"%s\", this \"%s\"\n", FIGURE(worst->kl),
               SAFE(words_escaped(worst->reference_top).text),
               SAFE(words_escaped(worst->top).text));
    }
}

static const char *name_of(const char *path)
{
    const char *name = path + strlen(path);
    while (name > path && name[-1] == '/')
        name--;
    while (name > path && name[-1] != '/')
        name--;
    return name;
}

enum quench_status evaluations_print(struct call *call, const struct quench_eval_request *request,
                                     const struct quench_evaluation *results)
{
    struct text_table table = {.alignment = "rlrrrrrrl"};
    table_add(
        &table,
        "run\toutput\tKL mean\t+/-\t99.9%%\tmaximum\tperplexity\tsame top\tKL against the first");
    double reference = NAN;
    for (int i = 0; i < request->output_count; i++) {
        const struct quench_evaluation *own = &results[i];
        if (!own->tokens)
            continue;
        reference = own->reference_perplexity;
        table_add(&table, "\n%s\t%s\t%s%s\t%s\t%s\t%s\t%s\t%s\t%s",
                  own->run ? words_of("%" PRId64, own->run).text : "-",
                  SAFE(name_of(request->outputs[i].path)),
                  own->overlaps ? "(calibrated on it) " : "", FIGURE(own->kl_mean),
                  FIGURE(own->kl_error), FIGURE(own->kl_p999), FIGURE(own->kl_max),
                  FIXED(own->perplexity, 4, ""), FIXED(100 * own->top1_agreement, 2, "%"),
                  i ? words_pairing(results, own).text : "");
    }
    text_title("On %s, where the reference's perplexity is %s", results->text,
               FIXED(reference, 4, ""));
    return table_print(call, &table);
}

enum quench_status eval_carry_out(struct call *call, const struct quench_eval_request *request,
                                  const struct quench_resources *resources,
                                  struct quench_evaluations *results)
{
    struct quench_job *job;
    *results = (struct quench_evaluations){0};
    signals_catch();
    TRY(quench_job_eval(call->store, request, resources, &job, &call->error));
    return progress_watch(call, job, results);
}

static enum quench_status print_results(struct call *call,
                                        const struct quench_eval_request *request,
                                        struct quench_evaluations results)
{
    int outputs = request->output_count;
    if (outputs == 1) {
        text_title("%s", request->outputs->path);
        if (request->reference)
            text_field("reference", "%s", request->reference);
        if (request->adapter)
            text_field("adapter", "%s", request->adapter);
        if (results.items->run)
            text_field("kept with", "run %" PRId64, results.items->run);
    }
    for (int i = 0; i < results.count; i += outputs) {
        fputs(i && outputs > 1 ? "\n" : "", stdout);
        if (outputs > 1)
            TRY(evaluations_print(call, request, results.items + i));
        else
            evaluation_print(results.items + i);
    }
    for (int i = 0; i < results.count && (outputs == 1 || call_switch(call, "tokens")); i++) {
        if (outputs > 1)
            text_heading("%s", name_of(request->outputs[i % outputs].path));
        evaluation_print_worst(results.items + i);
    }
    return QUENCH_OK;
}

struct answer {
    const struct quench_eval_request *request;
    struct quench_evaluations results;
};

static enum quench_status write_answer(struct call *call, const void *context, FILE *stream)
{
    const struct answer *answer = context;
    return quench_evaluations_json(answer->request, answer->results, call_switch(call, "tokens"),
                                   stream, &call->error);
}

enum quench_status eval_report(struct call *call, const struct quench_eval_request *request,
                               const struct quench_resources *resources)
{
    struct quench_evaluations results;
    enum quench_status status = eval_carry_out(call, request, resources, &results);
    call->reported = status == QUENCH_OK;
    if (status == QUENCH_OK)
        status = call->json
                     ? profile_report_json(call, write_answer, &(struct answer){request, results})
                     : print_results(call, request, results);
    free(results.items);
    return status;
}
