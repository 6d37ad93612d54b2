#include "engine/run/commit.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/audit/checksum.h"
#include "engine/base/memory.h"
#include "engine/base/system.h"
#include "engine/quant/factoring.h"

enum { MOST_WAITING = 1024 };
static const double WORK_PER_COST = 30;
static const double SECONDS_BETWEEN_POLLS = 0.2, SECONDS_BETWEEN_HEARTBEATS = 1;
static const double LONGEST_INTERVAL = 60;

struct waiting_record {
    int module;
    uint64_t checksum;
    double error, lp_error;
    int64_t tokens;
    bool on_output;
    char fallback[FALLBACK_LENGTH];
};

enum quench_status commit_open(struct run_context *ctx, struct quench_error *error)
{
    const char *forced = getenv("QUENCH_COMMIT_SECONDS");
    ctx->forced_interval = forced && forced[0] ? strtod(forced, NULL) : -1;
    ctx->began_at = ctx->timed_since = system_seconds();
    ctx->commit.done_at = ctx->snapshot.done_at = ctx->began_at;
    ctx->earlier_seconds = ctx->run.seconds;
    ctx->timed_phase = "preparing";
    ctx->waiting = NEW(struct waiting_record, MOST_WAITING);
    ctx->transfer = NEW(char, CHECKSUM_RUN);
    return ctx->waiting && ctx->transfer ? QUENCH_OK : FAIL_MEMORY(error);
}

static bool has_waited(const struct periodic *periodic, double now, double least, double most)
{
    return now - periodic->done_at >= fmin(fmax(least, WORK_PER_COST * periodic->cost), most);
}

bool periodic_is_due(const struct run_context *ctx, const struct periodic *periodic, double least,
                     double most)
{
    if (ctx->forced_interval >= 0)
        least = most = ctx->forced_interval;
    return has_waited(periodic, system_seconds(), least, most);
}

static void keep_time(struct run_context *ctx, const char *next_phase)
{
    double now = system_seconds();
    struct quench_timing *timing = ctx->timings;
    while (timing < ctx->timings + RUN_MAX_PHASES - 1 && timing->phase &&
           strcmp(timing->phase, ctx->timed_phase) != 0)
        timing++;
    timing->phase = ctx->timed_phase;
    timing->seconds += now - ctx->timed_since;
    ctx->timed_phase = next_phase;
    ctx->timed_since = now;
}

/* Layers count as done up to the first with a module still to be quantized. */
static void count_layers_done(struct run_context *ctx)
{
    const struct quench_model *model = ctx->model;
    int layer_count = model->info.layer_count, layer = layer_count;
    for (int *i = &ctx->first_pending; *i < model->info.module_count; ++*i) {
        int own = model->modules[*i].about.layer;
        if (own != NONE && own < layer_count && conversion_pending(&ctx->conversion, *i)) {
            layer = own;
            break;
        }
    }
    ctx->progress.latest.layers_done = ctx->run.layers_done = layer;
}

static enum quench_status put_record(struct run_context *ctx, const struct waiting_record *waiting,
                                     struct quench_error *error)
{
    int module = waiting->module;
    const struct quench_module *about = &ctx->model->modules[module].about;
    const struct layout *layout = &ctx->output.layout;
    struct module_record record = {
        .result = {.name = about->name,
                   .scheme = qconfig_scheme(ctx->conversion.qconfig, module)->name,
                   .layer = about->layer,
                   .expert = about->expert,
                   .error = waiting->error,
                   .error_kind = waiting->on_output ? "output" : "weight",
                   .lp_error = waiting->lp_error,
                   .tokens = waiting->tokens,
                   .fallback = waiting->fallback[0] ? waiting->fallback : NULL},
        .index = module,
        .key = ctx->keys[module],
        .checksum = waiting->checksum,
        .file = layout->files[layout->modules[module].file].name,
        .placement = layout->modules[module],
    };
    return store_put_module(ctx->store, ctx->run.id, &record, error);
}

static enum quench_status write_results(struct run_context *ctx, struct quench_error *error)
{
    struct quench_run *run = &ctx->run;
    if (ctx->inputs_checked && !ctx->inputs_touched) {
        bool current;
        TRY(identity_save(&ctx->identity, run->id, &current, error));
        ctx->inputs_touched = !current;
        run->source_fingerprint = current ? identity_fingerprint(&ctx->identity) : 0;
    }
    for (int i = 0; i < ctx->waiting_count && !ctx->inputs_touched; i++)
        TRY(put_record(ctx, &ctx->waiting[i], error));
    for (int i = 0; i < RUN_MAX_PHASES && ctx->timings[i].phase; i++)
        TRY(store_add_timing(ctx->store, run->id, ctx->timings[i].phase, ctx->timings[i].seconds,
                             error));
    const struct quench_event *latest = &ctx->progress.latest;
    run->phase = run->status == QUENCH_RUN_RUNNING ? latest->text : "";
    run->fraction = latest->fraction;
    run->seconds_left = latest->seconds_left;
    run->seconds = ctx->earlier_seconds + system_seconds() - ctx->began_at;
    run->ram_peak_bytes = max64(system_peak_bytes(), ctx->followers_peak_bytes);
    return store_update_run(ctx->store, run, error);
}

enum quench_status commit_now(struct run_context *ctx, struct quench_error *error)
{
    const char *phase = ctx->timed_phase;
    keep_time(ctx, "committing");
    double start = ctx->timed_since;
    if (ctx->waiting_count)
        TRY(output_sync(&ctx->output, error));
    if (ctx->waiting_count && ctx->adapter.starts)
        TRY(file_sync(&ctx->adapter.file, error));
    if (ctx->conversion.finished)
        count_layers_done(ctx);
    TRY(store_begin(ctx->store, error));
    TRY(store_end(ctx->store, write_results(ctx, error), error));
    if (ctx->waiting_count)
        progress_post(&ctx->progress, QUENCH_EVENT_COMMIT, NULL);
    ctx->waiting_count = 0;
    memset(ctx->timings, 0, sizeof ctx->timings);
    keep_time(ctx, phase);
    ctx->commit = (struct periodic){ctx->timed_since, ctx->timed_since - start};
    return QUENCH_OK;
}

enum quench_status commit_add(struct run_context *ctx, int module,
                              const struct quench_module_result *result, uint64_t checksum,
                              struct quench_error *error)
{
    assert(conversion_pending(&ctx->conversion, module));
    if (ctx->waiting_count == MOST_WAITING)
        TRY(commit_now(ctx, error));
    struct waiting_record *record = &ctx->waiting[ctx->waiting_count++];
    *record = (struct waiting_record){.module = module,
                                      .checksum = checksum,
                                      .error = result->error,
                                      .lp_error = result->lp_error,
                                      .tokens = result->tokens,
                                      .on_output = strcmp(result->error_kind, "output") == 0};
    snprintf(record->fallback, sizeof record->fallback, "%s",
             result->fallback ? result->fallback : "");
    ctx->conversion.finished[module] = ctx->has_results = true;
    count_layers_done(ctx);
    return QUENCH_OK;
}

enum quench_status commit_check_inputs(const struct run_context *ctx, struct quench_error *error)
{
    if (!ctx->inputs_touched)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "the source's files changed while run %" PRId64
                      " was reading them: let whatever writes to them finish",
                      ctx->run.id);
}

static enum quench_status poll_request(struct run_context *ctx, struct quench_error *error)
{
    return store_get_request(ctx->store, ctx->run.id, &ctx->request, error);
}

/*
 * For what no result depends on. It hardly waits for a lock, and a failure only puts it off, unless
 * the database is of no more use.
 */
static enum quench_status
try_if_due(struct run_context *ctx, struct periodic *periodic, double least,
           enum quench_status (*attempt)(struct run_context *, struct quench_error *),
           struct quench_error *error)
{
    const char *phase = ctx->timed_phase;
    double start = ctx->timed_since;
    if (!has_waited(periodic, start, least, LONGEST_INTERVAL))
        return QUENCH_OK;
    store_set_patience(ctx->store, false);
    enum quench_status status = attempt(ctx, error);
    store_set_patience(ctx->store, true);
    keep_time(ctx, phase);
    *periodic = (struct periodic){ctx->timed_since, ctx->timed_since - start};
    if (status == QUENCH_BAD_INPUT)
        return status;
    if (status != QUENCH_OK && !ctx->warned_of_database) {
        ctx->warned_of_database = true;
        error_prefix(error, "the run goes on, but its progress and pauses may come late");
        progress_post(&ctx->progress, QUENCH_EVENT_WARNING, error->message);
    }
    return QUENCH_OK;
}

enum quench_status commit_tick(struct run_context *ctx, const char *phase,
                               struct quench_error *error)
{
    keep_time(ctx, phase);
    /* With no results waiting, a commit is a heartbeat: it tells other processes of the progress.
     */
    if (!ctx->waiting_count)
        TRY(try_if_due(ctx, &ctx->commit, SECONDS_BETWEEN_HEARTBEATS, commit_now, error));
    else if (periodic_is_due(ctx, &ctx->commit, 0.2, LONGEST_INTERVAL))
        TRY(commit_now(ctx, error));
    TRY(try_if_due(ctx, &ctx->poll, SECONDS_BETWEEN_POLLS, poll_request, error));
    if (ctx->request != REQUEST_NONE || job_is_stopping(ctx->progress.job))
        return FAIL(error, QUENCH_STOPPED, "run %" PRId64 " was paused", ctx->run.id);
    return commit_check_inputs(ctx, error);
}

static bool observe(void *context, const char *what, int64_t done, int64_t total)
{
    struct run_context *ctx = context;
    progress_tell(&ctx->progress, what, done, total);
    if (ctx->stop.status == QUENCH_OK)
        ctx->stop.status = commit_tick(ctx, ctx->observed_phase, &ctx->stop);
    return ctx->stop.status == QUENCH_OK;
}

const struct quench_observer *commit_observer(struct run_context *ctx, const char *phase)
{
    ctx->observed_phase = phase;
    ctx->observer = (struct quench_observer){observe, ctx};
    return &ctx->observer;
}

enum quench_status commit_warning(struct run_context *ctx, const char *text,
                                  struct quench_error *error)
{
    progress_post(&ctx->progress, QUENCH_EVENT_WARNING, text);
    return store_add_warning(ctx->store, ctx->run.id, text, error);
}
