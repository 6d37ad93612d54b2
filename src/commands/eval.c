#include <inttypes.h>
#include <unistd.h>

#include "src/progress.h"
#include "src/run_report.h"
#include "src/settings.h"
#include "src/signals.h"
#include "src/text.h"

static enum quench_status choose_models(struct call *call, struct quench_eval_request *request,
                                        const char **reference)
{
    request->quantized = call->operands[0];
    request->reference = *reference = call_value(call, "reference");
    if (is_integer(request->quantized) && (!*reference || access(request->quantized, F_OK) != 0)) {
        const struct quench_run *run;
        TRY(call_find_run(call, request->quantized, &run));
        if (run->status != QUENCH_RUN_DONE)
            return FAIL_USAGE(call, "run %" PRId64 " is %s: only a finished run can be evaluated",
                              run->id, quench_run_status_name(run->status));
        request->quantized = run->output;
        request->run = run->id;
        *reference = *reference ? *reference : run->model;
    }
    if (!*reference)
        return FAIL_USAGE(call, "name the model to measure against: --reference MODEL");
    return QUENCH_OK;
}

static enum quench_status eval(struct call *call)
{
    struct quench_eval_request request = {.text_column = call_value(call, "text-column"),
                                          .chat_format = call_value(call, "chat-format"),
                                          .encoding = call_value(call, "encoding"),
                                          .adapter = call_value(call, "adapter"),
                                          .reference_adapter =
                                              call_value(call, "reference-adapter")};
    struct quench_resources resources;
    TRY(call_list(call, "text", &request.text));
    TRY(call_number(call, "samples", 1, INT32_MAX, &request.samples));
    TRY(call_number(call, "seq-len", 2, INT32_MAX, &request.seq_len));
    TRY(call_number(call, "score-from", 0, INT32_MAX, &request.score_from));
    TRY(settings_resources(call, &resources));
    const char *reference;
    TRY(choose_models(call, &request, &reference));
    if (call_open_store(call) != QUENCH_OK)
        progress_warn(call->error.message); /* the figures are then only printed */

    struct quench_job *job;
    struct quench_evaluation evaluation;
    signals_catch();
    TRY(quench_job_eval(call->store, &request, &resources, &job, &call->error));
    TRY(progress_watch(call, job, &evaluation));
    if (call->json) {
        call->reported = true;
        return quench_evaluation_json(&evaluation, stdout, &call->error);
    }
    text_title("%s", request.quantized);
    text_field("reference", "%s", reference);
    if (request.adapter)
        text_field("adapter", "%s", request.adapter);
    evaluation_print(&evaluation);
    return QUENCH_OK;
}

const struct command eval_command = {
    .name = "eval",
    .operands = "QUANTIZED|RUN",
    .summary = "perplexity and KL divergence against the original",
    .details =
        "Measures perplexity and KL divergence against a reference model, streaming both "
        "layer by layer. The figures are kept with the run that made the output from that model.",
    .least_operands = 1,
    .most_operands = 1,
    .groups = TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"reference", "MODEL", "the original (default for a RUN: its model)", NULL},
            {"reference-adapter", "DIR",
             "merge this into the reference (default: what the run merged)", NULL},
            {"adapter", "DIR", "apply this PEFT adapter to the quantized model", NULL},
            {"text", "FILE", "as run's --calib (default: the bundled evaluation text)", NULL},
            {"text-column", "NAME", "the column of the rows to read", NULL},
            {"chat-format", "NAME", "how chat rows are written out (default: auto)", NULL},
            {"encoding", "NAME", "of text without a byte order mark (default: UTF-8)", NULL},
            {"samples", "N", "how many windows to take, from the start (default: 128)", NULL},
            {"seq-len", "N", "tokens in each window (default: 2048; 512 for the bundled text)",
             NULL},
            {"score-from", "N", "the first position whose prediction counts (default: 1)", NULL},
            {0},
        },
    .run = eval,
};
