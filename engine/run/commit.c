#include "engine/run/commit.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/audit/checksum.h"
#include "engine/base/memory.h"
#include "engine/base/system.h"
#include "engine/quant/factoring.h"

enum { MOST_WAITING = 1024 };
static const double WORK_PER_CHORE = 30;
static const double SECONDS_BETWEEN_POLLS = 0.2;

struct waiting_record {
    int module;
    uint64_t checksum;
    double error, lp_error;
    int64_t tokens;
    bool on_output;
    char fallback[FALLBACK_LENGTH];
};

enum quench_status ledger_open(struct sitting *sitting, struct quench_error *error)
{
    const char *forced = getenv("QUENCH_COMMIT_SECONDS");
    sitting->forced_interval = forced && forced[0] ? strtod(forced, NULL) : -1;
    sitting->began_at = sitting->timed_since = system_seconds();
    sitting->commit.done_at = sitting->snapshot.done_at = sitting->began_at;
    sitting->earlier_seconds = sitting->run.seconds;
    sitting->timed_phase = "preparing";
    sitting->waiting = NEW(struct waiting_record, MOST_WAITING);
    sitting->transfer = NEW(char, CHECKSUM_RUN);
    return sitting->waiting && sitting->transfer ? QUENCH_OK : FAIL_MEMORY(error);
}

bool chore_is_due(const struct sitting *sitting, const struct chore *chore, double least,
                  double most)
{
    double interval = sitting->forced_interval >= 0
                          ? sitting->forced_interval
                          : fmin(fmax(least, WORK_PER_CHORE * chore->cost), most);
    return system_seconds() - chore->done_at >= interval;
}

static void keep_time(struct sitting *sitting, const char *next_phase)
{
    double now = system_seconds();
    struct quench_timing *timing = sitting->timings;
    while (timing < sitting->timings + SITTING_MAX_PHASES - 1 && timing->phase &&
           strcmp(timing->phase, sitting->timed_phase) != 0)
        timing++;
    timing->phase = sitting->timed_phase;
    timing->seconds += now - sitting->timed_since;
    sitting->timed_phase = next_phase;
    sitting->timed_since = now;
}

/* Layers count as done up to the first with a module still to be quantized. */
static void count_layers_done(struct sitting *sitting)
{
    const struct quench_model *model = sitting->model;
    int layer_count = model->info.layer_count, layer = layer_count;
    for (int *i = &sitting->first_pending; *i < model->info.module_count; ++*i) {
        int own = model->modules[*i].about.layer;
        if (own != NONE && own < layer_count && conversion_pending(&sitting->conversion, *i)) {
            layer = own;
            break;
        }
    }
    sitting->progress.latest.layers_done = sitting->run.layers_done = layer;
}

static enum quench_status put_record(struct sitting *sitting, const struct waiting_record *waiting,
                                     struct quench_error *error)
{
    int module = waiting->module;
    const struct quench_module *about = &sitting->model->modules[module].about;
    const struct layout *layout = &sitting->output.layout;
    struct module_record record = {
        .result = {.name = about->name,
                   .scheme = blueprint_scheme(sitting->conversion.blueprint, module)->name,
                   .layer = about->layer,
                   .expert = about->expert,
                   .error = waiting->error,
                   .error_kind = waiting->on_output ? "output" : "weight",
                   .lp_error = waiting->lp_error,
                   .tokens = waiting->tokens,
                   .fallback = waiting->fallback[0] ? waiting->fallback : NULL},
        .index = module,
        .key = sitting->keys[module],
        .checksum = waiting->checksum,
        .file = layout->files[layout->modules[module].file].name,
        .placement = layout->modules[module],
    };
    return store_put_module(sitting->store, sitting->run.id, &record, error);
}

static enum quench_status write_results(struct sitting *sitting, struct quench_error *error)
{
    struct quench_run *run = &sitting->run;
    if (sitting->inputs_checked && !sitting->inputs_touched) {
        bool current;
        TRY(identity_save(&sitting->identity, run->id, &current, error));
        sitting->inputs_touched = !current;
        run->source_fingerprint = current ? identity_fingerprint(&sitting->identity) : 0;
    }
    for (int i = 0; i < sitting->waiting_count && !sitting->inputs_touched; i++)
        TRY(put_record(sitting, &sitting->waiting[i], error));
    for (int i = 0; i < SITTING_MAX_PHASES && sitting->timings[i].phase; i++)
        TRY(store_add_timing(sitting->store, run->id, sitting->timings[i].phase,
                             sitting->timings[i].seconds, error));
    const struct quench_event *latest = &sitting->progress.latest;
    run->phase = run->status == QUENCH_RUN_RUNNING ? latest->text : "";
    run->fraction = latest->fraction;
    run->seconds_left = latest->seconds_left;
    run->seconds = sitting->earlier_seconds + system_seconds() - sitting->began_at;
    run->ram_peak_bytes = max64(system_peak_bytes(), sitting->followers_peak_bytes);
    return store_update_run(sitting->store, run, error);
}

enum quench_status ledger_commit(struct sitting *sitting, struct quench_error *error)
{
    const char *phase = sitting->timed_phase;
    keep_time(sitting, "committing");
    double start = sitting->timed_since;
    if (sitting->waiting_count)
        TRY(output_sync(&sitting->output, error));
    if (sitting->waiting_count && sitting->emitted.starts)
        TRY(file_sync(&sitting->emitted.file, error));
    if (sitting->conversion.finished)
        count_layers_done(sitting);
    TRY(store_begin(sitting->store, error));
    TRY(store_end(sitting->store, write_results(sitting, error), error));
    if (sitting->waiting_count)
        progress_post(&sitting->progress, QUENCH_EVENT_COMMIT, NULL);
    sitting->waiting_count = 0;
    memset(sitting->timings, 0, sizeof sitting->timings);
    keep_time(sitting, phase);
    sitting->commit = (struct chore){sitting->timed_since, sitting->timed_since - start};
    return QUENCH_OK;
}

enum quench_status ledger_add(struct sitting *sitting, int module,
                              const struct quench_module_result *result, uint64_t checksum,
                              struct quench_error *error)
{
    if (sitting->waiting_count == MOST_WAITING)
        TRY(ledger_commit(sitting, error));
    struct waiting_record *record = &sitting->waiting[sitting->waiting_count++];
    *record = (struct waiting_record){.module = module,
                                      .checksum = checksum,
                                      .error = result->error,
                                      .lp_error = result->lp_error,
                                      .tokens = result->tokens,
                                      .on_output = strcmp(result->error_kind, "output") == 0};
    snprintf(record->fallback, sizeof record->fallback, "%s",
             result->fallback ? result->fallback : "");
    sitting->conversion.finished[module] = sitting->has_results = true;
    count_layers_done(sitting);
    return QUENCH_OK;
}

enum quench_status ledger_check_inputs(const struct sitting *sitting, struct quench_error *error)
{
    if (!sitting->inputs_touched)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "the source's files changed while run %" PRId64
                      " was reading them: let whatever writes to them finish",
                      sitting->run.id);
}

enum quench_status ledger_tick(struct sitting *sitting, const char *phase,
                               struct quench_error *error)
{
    keep_time(sitting, phase);
    /* With no results waiting, a commit only tells other processes of the progress. */
    if (sitting->waiting_count ? chore_is_due(sitting, &sitting->commit, 0.2, 60)
                               : sitting->timed_since - sitting->commit.done_at >= 1)
        TRY(ledger_commit(sitting, error));
    if (sitting->timed_since - sitting->polled_at >= SECONDS_BETWEEN_POLLS) {
        sitting->polled_at = sitting->timed_since;
        TRY(store_get_request(sitting->store, sitting->run.id, &sitting->request, error));
    }
    if (sitting->request != REQUEST_NONE || job_is_stopping(sitting->progress.job))
        return FAIL(error, QUENCH_STOPPED, "run %" PRId64 " was paused", sitting->run.id);
    return ledger_check_inputs(sitting, error);
}

enum quench_status ledger_warn(struct sitting *sitting, const char *text,
                               struct quench_error *error)
{
    progress_post(&sitting->progress, QUENCH_EVENT_WARNING, text);
    return store_add_warning(sitting->store, sitting->run.id, text, error);
}
