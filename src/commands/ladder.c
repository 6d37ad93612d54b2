#include <inttypes.h>
#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "src/launch.h"
#include "src/progress.h"
#include "src/publishing.h"
#include "src/sensitivity.h"
#include "src/settings.h"
#include "src/signals.h"
#include "src/text.h"

enum { MOST_RUNGS = 64 };

struct ladder {
    struct quench_ladder_request request;
    struct quench_rung rungs[MOST_RUNGS];
    struct words words[MOST_RUNGS]; /* as typed */
    bool fits;                      /* some rung needs a probe */
};

static enum quench_status add_rung(struct call *call, struct ladder *ladder, const char *key,
                                   struct words word)
{
    int index = ladder->request.rung_count++;
    if (index == MOST_RUNGS)
        return FAIL_USAGE(call, "a ladder has at most %d rungs", MOST_RUNGS);
    struct quench_rung *rung = &ladder->rungs[index];
    ladder->words[index] = word;
    if (strcmp(key, "scheme") == 0) {
        rung->scheme = ladder->words[index].text;
        return QUENCH_OK;
    }
    ladder->fits = true;
    if (strcmp(key, "size") == 0)
        return quench_parse_size(word.text, &rung->target.bytes, &call->error);
    char *end;
    double bits = rung->target.bits_per_weight = strtod(word.text, &end);
    if (*end || !isfinite(bits) || bits <= 0)
        return FAIL_USAGE(call, "--bpw takes numbers above 0, such as 3.5,4.25, not '%s'",
                          word.text);
    return QUENCH_OK;
}

/* Takes the lists out of the settings, where a --scheme would be the recipe's. */
static enum quench_status read_rungs(struct call *call, struct ladder *ladder)
{
    int kept = 0;
    for (int i = 0; i < call->setting_count; i++) {
        struct setting setting = call->settings[i];
        if (strcmp(setting.key, "bpw") != 0 && strcmp(setting.key, "size") != 0 &&
            strcmp(setting.key, "scheme") != 0) {
            call->settings[kept++] = setting;
            continue;
        }
        for (const char *at = setting.value; *(at += strspn(at, ", ")); at += strcspn(at, ", "))
            TRY(add_rung(call, ladder, setting.key, words_of("%.*s", (int)strcspn(at, ", "), at)));
    }
    call->setting_count = kept;
    if (!ladder->request.rung_count)
        return FAIL_USAGE(call,
                          "list the rungs: --bpw 3.5,4.5, --size 2G,3G or --scheme Q4_K_M,Q8_0");
    return QUENCH_OK;
}

static enum quench_status read_request(struct call *call, struct ladder *ladder)
{
    struct quench_ladder_request *request = &ladder->request;
    *request = (struct quench_ladder_request){ladder->rungs,
                                              .folder = call_value(call, "output"),
                                              .name = call_value(call, "name"),
                                              .no_eval = call_switch(call, "no-eval"),
                                              .base_model = call_value(call, "base-model"),
                                              .license = call_value(call, "license")};
    if (!request->folder || !*request->folder)
        return FAIL_USAGE(call, "name the folder: quench ladder MODEL -o DIR");
    if (call_switch(call, "queue") && call_switch(call, "detach"))
        return FAIL_USAGE(call, "--queue starts nothing and --detach starts the runs: choose one");
    TRY(read_rungs(call, ladder));
    TRY(settings_recipe(call));
    TRY(settings_resources(call, &request->resources));
    TRY(call_number(call, "eval-samples", 1, INT32_MAX, &request->samples));
    TRY(call_number(call, "eval-seq-len", 2, INT32_MAX, &request->seq_len));
    return call_list(call, "eval-text", &request->text);
}

/* Without a probe, a fitted rung may fail for a reason that will not last, such as its name. */
static enum quench_status make(struct call *call, struct ladder *ladder, bool record)
{
    TRY(quench_ladder_make(call->store, call->model, call->recipe, call->probe, &ladder->request,
                           record, &call->error));
    for (int i = 0; i < ladder->request.rung_count; i++) {
        const struct quench_error *error = &ladder->rungs[i].error;
        struct line line = {0};
        line_add(&line, "the rung %s is left out: %s", ladder->words[i].text, error->message);
        if (error->status != QUENCH_OK &&
            (record || ladder->rungs[i].scheme || error->status == QUENCH_NO_FIT))
            progress_warn(line.text);
    }
    return QUENCH_OK;
}

/* What would fail after a download or a probe fails before it. */
static enum quench_status record_runs(struct call *call, struct ladder *ladder)
{
    bool probed;
    TRY(call_open_store(call));
    TRY(call_open_model(call, call->operands[0], QUENCH_FETCH_CONFIG));
    TRY(sensitivity_recall(call));
    if (!quench_model_info(call->model)->has_weights ||
        (ladder->fits && !quench_probe_suffices(call->probe, call->recipe)))
        TRY(make(call, ladder, false));
    if (ladder->fits)
        TRY(sensitivity_obtain(call, &probed));
    TRY(call_open_model(call, call->operands[0], QUENCH_FETCH_WEIGHTS));
    TRY(make(call, ladder, true));
    /* Each job reads the model for itself, and --max-ram holds for this whole process. */
    call_drop_model(call);
    quench_probe_free(call->probe);
    call->probe = NULL;
    malloc_trim(0);
    return QUENCH_OK;
}

static enum quench_status report_json(struct call *call, const struct ladder *ladder,
                                      json_t *report)
{
    json_t *rungs = json_array();
    for (int i = 0; i < ladder->request.rung_count; i++) {
        const struct quench_rung *rung = &ladder->rungs[i];
        const struct quench_run *run = NULL;
        json_t *object = json_object();
        json_add(&object, "rung", json_text(ladder->words[i].text));
        bool found = rung->run && call_reload_run(call, rung->run, &run) == QUENCH_OK;
        json_add(&object, "run", found ? json_integer(run->id) : json_null());
        json_add(&object, "status",
                 json_text(found ? quench_run_status_name(run->status) : "left out"));
        json_add(&object, "message", json_text(found ? run->message : rung->error.message));
        json_add(&object, "output", json_text(found ? run->output : NULL));
        json_append(&rungs, object);
    }
    json_add(&report, "rungs", rungs);
    return json_report(call, report);
}

static enum quench_status carry_out(struct call *call, const struct ladder *ladder,
                                    const int64_t *runs, int count)
{
    json_t *card = NULL;
    enum quench_status status = launch_queue(call, runs, count, NULL, &card);
    if (card && call->json)
        TRY(report_json(call, ladder, card));
    else
        json_decref(card);
    return status;
}

static enum quench_status make_ladder(struct call *call, struct ladder *ladder)
{
    TRY(read_request(call, ladder));
    signals_catch();
    TRY(record_runs(call, ladder));
    int64_t runs[MOST_RUNGS];
    int count = 0, failed = -1;
    for (int i = 0; i < ladder->request.rung_count; i++) {
        if (ladder->rungs[i].run)
            runs[count++] = ladder->rungs[i].run;
        else
            failed = i;
    }
    if (call_switch(call, "queue"))
        TRY(launch_later(call, runs, count));
    else if (call_switch(call, "detach") && !signals_want_stop())
        TRY(launch_detached(call, runs, count, NULL));
    else
        TRY(carry_out(call, ladder, runs, count));
    if (failed < 0)
        return QUENCH_OK;
    return FAIL(call, ladder->rungs[failed].error.status, "the rung %s was left out: %s",
                ladder->words[failed].text, ladder->rungs[failed].error.message);
}

static enum quench_status ladder(struct call *call)
{
    struct ladder *ladder = calloc(1, sizeof *ladder);
    enum quench_status status = ladder ? make_ladder(call, ladder) : FAIL_MEMORY(call);
    free(ladder);
    return status;
}

const struct command ladder_command = {
    .name = "ladder",
    .operands = "MODEL -o DIR",
    .summary = "make, evaluate and describe a model in several sizes",
    .details = "Fits each rung from one probe, runs them as one queue, evaluates them together and "
               "writes DIR/README.md. A rung that fails leaves the others to go on. After a stop, "
               "`quench resume` or the same command goes on.",
    .least_operands = 1,
    .most_operands = 1,
    .groups = TAKES_RECIPE | TAKES_RESOURCES | TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"output", "DIR", "the repository's folder", NULL},
            {"bpw", "B...", "rungs fitted to these bits per weight, such as 3.5,4.5", NULL},
            {"size", "SIZE...", "rungs fitted to these sizes, such as 2G,3G", NULL},
            {"scheme", "NAME...", "rungs of these schemes, such as Q4_K_M,Q8_0", NULL},
            {"name", "TEXT", "starts each file's name (default: the model's)", NULL},
            {"eval-text", "FILE", "as eval's --text; may be repeated", NULL},
            {"eval-samples", "N", "as eval's --samples", NULL},
            {"eval-seq-len", "N", "as eval's --seq-len", NULL},
            {"no-eval", NULL, "evaluate nothing", NULL},
            CARD_OPTIONS,
            {"detach", NULL, "print the runs' numbers and leave the ladder running", NULL},
            {"queue", NULL, "print the runs' numbers and leave them for `quench resume`", NULL},
            {0},
        },
    .run = ladder,
};
