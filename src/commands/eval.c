#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "src/eval_report.h"
#include "src/progress.h"
#include "src/settings.h"

static enum quench_status find_output(struct call *call, const char *word,
                                      struct quench_eval_output *output)
{
    output->path = word;
    if (!is_integer(word) || (call_value(call, "reference") && access(word, F_OK) == 0))
        return QUENCH_OK;
    const struct quench_run *run;
    TRY(call_find_run(call, word, &run));
    if (run->status != QUENCH_RUN_DONE)
        return FAIL_USAGE(call, "run %" PRId64 " is %s: only a finished run can be evaluated",
                          run->id, quench_run_status_name(run->status));
    *output = (struct quench_eval_output){run->output, run->id};
    return QUENCH_OK;
}

static enum quench_status evaluate(struct call *call, struct quench_eval_output *outputs)
{
    struct quench_eval_request request = {outputs,
                                          call->operand_count,
                                          .reference = call_value(call, "reference"),
                                          .text_column = call_value(call, "text-column"),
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
    for (int i = 0; i < call->operand_count; i++)
        TRY(find_output(call, call->operands[i], &outputs[i]));
    if (call_open_store(call) != QUENCH_OK)
        progress_warn(call->error.message); /* the figures are then only printed */
    return eval_report(call, &request, &resources);
}

static enum quench_status eval(struct call *call)
{
    struct quench_eval_output *outputs = calloc((size_t)call->operand_count, sizeof *outputs);
    enum quench_status status = outputs ? evaluate(call, outputs) : FAIL_MEMORY(call);
    free(outputs);
    return status;
}

const struct command eval_command = {
    .name = "eval",
    .operands = "QUANTIZED|RUN...",
    .summary = "perplexity and KL divergence against the original",
    .details =
        "Measures perplexity and KL divergence of outputs, quench's or other tools', against "
        "one reference model, which goes through each text only once. The figures are kept "
        "with each output's run.",
    .least_operands = 1,
    .most_operands = INT_MAX,
    .groups = TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET | TAKES_PROFILE,
    .options =
        (const struct cli_option[]){
            {"reference", "MODEL", "the original (default: the model of the first run)", NULL},
            {"reference-adapter", "DIR",
             "merge this into the reference (default: what the run merged)", NULL},
            {"adapter", "DIR", "apply this PEFT adapter to the quantized model", NULL},
            {"text", "FILE",
             "as run's --calib; each one given is scored apart (default: the bundled text)", NULL},
            {"text-column", "NAME", "the column of the rows to read", NULL},
            {"chat-format", "NAME", "how chat rows are written out (default: auto)", NULL},
            {"encoding", "NAME", "of text without a byte order mark (default: UTF-8)", NULL},
            {"samples", "N", "how many windows to take, from the start (default: 128)", NULL},
            {"seq-len", "N", "tokens in each window (default: 2048; 512 for the bundled text)",
             NULL},
            {"score-from", "N", "the first position whose prediction counts (default: 1)", NULL},
            {"tokens", NULL, "show the tokens that diverge most, for several outputs or --json too",
             NULL},
            {0},
        },
    .run = eval,
};
