#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "src/publishing.h"

static enum quench_status write_card(struct call *call, int64_t *runs)
{
    struct quench_model_card_request request = {runs, .folder = call_value(call, "output"),
                                                .base_model = call_value(call, "base-model"),
                                                .license = call_value(call, "license")};
    for (int i = 0; i < call->operand_count; i++) {
        const char *word = call->operands[i];
        const struct quench_run *run;
        struct stat facts;
        if (!is_integer(word) && !request.folder && stat(word, &facts) == 0 &&
            S_ISDIR(facts.st_mode)) {
            request.folder = word;
            request.whole_folder = true;
        } else {
            TRY(call_find_run(call, word, &run));
            runs[request.run_count++] = run->id;
        }
    }
    TRY(call_open_store(call));
    json_t *report = NULL;
    TRY(publish_card(call, &request, &report));
    if (call->json)
        return json_report(call, report);
    json_decref(report);
    return QUENCH_OK;
}

static enum quench_status card(struct call *call)
{
    int64_t *runs = calloc((size_t)call->operand_count, sizeof *runs);
    enum quench_status status = runs ? write_card(call, runs) : FAIL_MEMORY(call);
    free(runs);
    return status;
}

const struct command card_command = {
    .name = "card",
    .operands = "[DIR] [RUN...]",
    .summary = "write the README.md of a repository to upload",
    .details =
        "Writes a model card for the finished runs in DIR and those named: the hub's front "
        "matter, sizes, measured KL divergence, how each file was made and how to serve it. "
        "Runs that lie elsewhere are listed for comparison. Written again, it keeps your edits.",
    .least_operands = 1,
    .most_operands = INT_MAX,
    .groups = TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"output", "DIR",
             "the repository, for the named runs only (default: where the first lies)", NULL},
            CARD_OPTIONS,
            {0},
        },
    .run = card,
};
