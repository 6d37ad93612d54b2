#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "src/table.h"

static void add_run(struct text_table *table, const struct quench_run *run)
{
    char started[24] = "";
    time_t created = run->created;
    struct tm local;
    if (localtime_r(&created, &local))
        strftime(started, sizeof started, "%m-%d %H:%M", &local);
    table_add(table, "%" PRId64 "\t%s\t%s", run->id, started, words_run_status(run));
    if (run->status == QUENCH_RUN_RUNNING || run->status == QUENCH_RUN_INTERRUPTED)
        table_add(table, " %s", FIXED(100 * run->fraction, 0, "%"));
    const char *slash = strrchr(run->model, '/');
    table_add(table, "\t%s\t", SAFE(slash ? slash + 1 : run->model));
    table_add(table, "%s\t", SAFE(words_recipe(run->method, run->scheme_label, run->format).text));
    table_add(table, "%s\t%s\t%s\t%s\t%s\n", SIZE(run->output_bytes),
              run->ram_peak_bytes ? DURATION(run->seconds) : "-",
              run->evaluation.tokens > 0 ? FIGURE(run->evaluation.kl_mean) : "-",
              SAFE(run->evaluation.text), SAFE(run->name));
}

static enum quench_status runs(struct call *call)
{
    TRY(call_list_runs(call));
    if (call->json) {
        call->reported = true;
        return quench_run_list_json(call->runs, stdout, &call->error);
    }
    if (!call->runs->count) {
        puts("No runs yet: `quench run MODEL -o OUT` starts one.");
        return QUENCH_OK;
    }
    struct text_table table = {.alignment = "rllllrrrl"};
    table_add(&table, "run\tcreated\tstatus\tmodel\trecipe\tsize\ttime\tKL\ton\tname\n");
    for (int i = 0; i < call->runs->count; i++)
        add_run(&table, &call->runs->runs[i]);
    return table_print(call, &table);
}

const struct command runs_command = {
    .name = "runs",
    .operands = "",
    .summary = "list the runs, newest first",
    .details = "Lists the runs in the database, newest first.",
    .groups = TAKES_DATABASE | TAKES_JSON,
    .run = runs,
};
