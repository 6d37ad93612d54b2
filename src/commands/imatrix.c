/* A run whose output is an importance matrix. */
#include <string.h>
#include <strings.h>

#include "src/command.h"

static const char *form_by_name(const char *output)
{
    const char *extension = strrchr(output, '.');
    return extension && strcasecmp(extension, ".dat") == 0 ? "dat" : "gguf";
}

static enum quench_status imatrix(struct call *call)
{
    const char *output = call_value(call, "output"), *form = call_value(call, "output-format");
    if (!output || !*output)
        return FAIL_USAGE(call, "name the output: quench imatrix MODEL -o FILE");
    form = form ? form : form_by_name(output);
    call->recipe = quench_recipe_new();
    if (!call->recipe)
        return FAIL_MEMORY(call);
    TRY(quench_recipe_set(call->recipe, "format", "imatrix", &call->error));
    TRY(quench_recipe_set(call->recipe, "scheme", form, &call->error));
    if (call_switch(call, "process-output"))
        TRY(quench_recipe_insert_rule(call->recipe, 0,
                                      (struct quench_rule){"*lm_head", form, false}, &call->error));
    return run_command.run(call);
}

const struct command imatrix_command = {
    .name = "imatrix",
    .operands = "MODEL -o FILE",
    .summary = "write an importance matrix",
    .details = "Writes the mean squared input of every column of every matrix, for `quench run "
               "--imatrix` and llama-quantize. It is a run like any other: Ctrl-C stops it, and "
               "`quench resume` goes on with it.",
    .least_operands = 1,
    .most_operands = 1,
    .groups =
        TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET | TAKES_RANKS | TAKES_PROFILE,
    .options =
        (const struct cli_option[]){
            {"output", "FILE", "where to write; it must not exist", NULL},
            {"output-format", "FORM",
             "dat is the legacy form, and the default for *.dat [gguf, dat]", NULL},
            {"layer-similarity", NULL, "print how far each layer turns its input", NULL},
            {"process-output", NULL, "measure the head's inputs too", NULL},
            {"calib", "FILE", "text, JSON, Parquet or hf:OWNER/NAME:SPLIT; may be repeated", NULL},
            {"text-column", "NAME", "the column of the rows to read", NULL},
            {"chat-format", "NAME", "how chat rows are written out (default: auto)", NULL},
            {"encoding", "NAME", "of text without a byte order mark (default: UTF-8)", NULL},
            {"samples", "N", "calibration samples (default: 128)", NULL},
            {"seq-len", "N", "tokens in each sample (default: 2048)", NULL},
            {"seed", "N", "picks the calibration windows (default: 0)", NULL},
            {"adapter", "DIR", "merge this PEFT LoRA or DoRA adapter while reading", NULL},
            {"detach", NULL, "print the run's number and leave it running", NULL},
            {0},
        },
    .run = imatrix,
};
