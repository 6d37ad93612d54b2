/* Creating, pausing, cancelling and deleting runs: all that needs no engine thread. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/base/lock.h"
#include "engine/base/string.h"
#include "engine/formats/output_adapter.h"
#include "engine/formats/parts.h"
#include "engine/plan/plan.h"
#include "engine/recipe/recipe.h"
#include "engine/run/partial.h"
#include "engine/store/store.h"
#include "engine/text/sources.h"

static bool lies_inside(const char *path, const char *folder)
{
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

static enum quench_status check_output(const struct quench_plan *plan, struct quench_error *error)
{
    if (!plan->output)
        return FAIL_INPUT(error, "a run needs an output: give -o OUT");
    if (lies_inside(plan->output, plan->model->folder))
        return FAIL_INPUT(error,
                          "the output %s is, or lies inside, the source model, which quench never "
                          "writes to: choose another output",
                          plan->output);
    if (plan->resources.scratch && !path_is_folder(plan->resources.scratch))
        return FAIL_INPUT(error, "the scratch folder %s does not exist: make it, or choose another",
                          plan->resources.scratch);
    return QUENCH_OK;
}

/* The recipe as YAML that means the same from any working folder. */
static enum quench_status recipe_to_store(const struct quench_plan *plan, char **yaml,
                                          struct quench_error *error)
{
    struct quench_recipe *recipe = quench_recipe_copy(plan->recipe);
    enum quench_status status =
        recipe ? recipe_pin_paths(recipe, plan->summary.calibrated, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK && !(*yaml = quench_recipe_yaml(recipe)))
        status = FAIL_MEMORY(error);
    quench_recipe_free(recipe);
    return status;
}

static enum quench_status fail_taken(const char *path, struct quench_error *error)
{
    return FAIL_INPUT(error, "the output %s already exists: remove it, or choose another", path);
}

/* Fails if something lies where the output would go, or a file that goes beside it. */
static enum quench_status check_free(const struct quench_plan *plan, struct quench_error *error)
{
    char *mmproj = parts_mmproj_path(plan->output);
    char *adapter = string_format("%s." OUTPUT_ADAPTER_FOLDER, plan->output);
    const struct container *container = plan->resolution.container;
    bool beside = container->bare_files && plan->resolution.qconfig.adapter_rank;
    enum quench_status status =
        !mmproj || !adapter                                ? FAIL_MEMORY(error)
        : output_taken(container, plan->output)            ? fail_taken(plan->output, error)
        : plan->totals.mmproj_bytes && path_exists(mmproj) ? fail_taken(mmproj, error)
        : beside && path_exists(adapter)                   ? fail_taken(adapter, error)
                                                           : QUENCH_OK;
    free(mmproj);
    free(adapter);
    return status;
}

/* One that is not queued reads as interrupted until a job takes it. */
static enum quench_status add_run(struct quench_store *store, const struct quench_plan *plan,
                                  const char *recipe, bool queued, int64_t *id,
                                  struct quench_error *error)
{
    TRY(check_free(plan, error));
    /* Activations are checked for when the tokens are known, which may be far fewer. */
    if (path_free_bytes(plan->output) < plan->totals.tensor_bytes + plan->totals.other_bytes)
        TRY(plan_check_disk(plan, 0, error));
    const struct quench_plan_summary *summary = &plan->summary;
    struct quench_run run = {
        .status = queued ? QUENCH_RUN_QUEUED : QUENCH_RUN_RUNNING,
        .model = plan->model->info.source,
        .output = plan->output,
        .recipe = recipe,
        .method = summary->method,
        .format = summary->format,
        .scheme = summary->scheme,
        .scheme_label = summary->scheme_label,
        .layer_count = plan->model->info.layer_count,
        .seconds_left = summary->seconds,
        .predicted_seconds = summary->seconds,
        .predicted_ram_bytes = summary->ram_peak_bytes,
        .output_bytes = summary->output_bytes,
        .bits_per_weight = summary->bits_per_weight,
    };
    return store_add_run(store, &run, &plan->resources, id, error);
}

static char *partial_folder(const char *output)
{
    return string_format("%s" PARTIAL_SUFFIX, output);
}

/* Removes the partial output, if it is this run's, or if a kill left it without an owner. */
static enum quench_status discard_work(const struct quench_run *run, struct quench_error *error)
{
    char *folder = partial_folder(run->output);
    char *lock = string_format("%s" PARTIAL_SUFFIX "/" PARTIAL_LOCK, run->output);
    struct partial partial = {0};
    enum quench_status status = folder && lock ? QUENCH_OK : FAIL_MEMORY(error);
    if (status == QUENCH_OK && !path_exists(lock))
        rmdir(folder); /* if it is empty */
    else if (status == QUENCH_OK && !lock_is_held(lock, 0))
        status = partial_open(&partial, run->output, error);
    if (partial.folder && (!partial.owner || partial_belongs_to(&partial, run)))
        status = partial_remove(&partial, error);
    partial_close(&partial);
    free(folder);
    free(lock);
    return status;
}

/* ---- Taking up a run again ---- */

struct creation {
    struct quench_store *store;
    const struct quench_plan *plan;
    char *recipe;
    bool queued;
    struct partial partial;
    int64_t added, adopted; /* runs */
};

/* `list` is of sources. Where the job has no results to compare contents with, this must do. */
static bool any_is_gone(const char *list)
{
    bool gone = false;
    while (list && !gone) {
        char *source = sources_take(&list);
        gone = source && source[0] == '/' && !path_exists(source);
        free(source);
    }
    return gone;
}

/* Whether the new command is the run's, but for the paths of inputs that may have moved. */
static enum quench_status is_same_command(const struct creation *creation,
                                          const struct quench_run *run, bool *same,
                                          struct quench_error *error)
{
    bool has_results;
    struct quench_recipe *before = NULL, *now = NULL;
    struct source_record source = {0};
    TRY(store_has_modules(creation->store, run->id, &has_results, error));
    TRY(store_get_source(creation->store, run->id, &source, error));
    has_results &= source.outline != 0;
    TRY(quench_recipe_parse(run->recipe, &before, error));
    enum quench_status status = quench_recipe_parse(creation->recipe, &now, error);
    for (enum key key = 0; key < OPTION_COUNT && status == QUENCH_OK; key++) {
        const char *path = before->entries[key].value;
        if (key_is_path(key) && path && now->entries[key].value &&
            (has_results || any_is_gone(path)))
            status = recipe_set(before, key, now->entries[key].value, error);
    }
    char *texts[2] = {NULL, NULL};
    if (status == QUENCH_OK &&
        (!(texts[0] = recipe_write_yaml(before)) || !(texts[1] = recipe_write_yaml(now))))
        status = FAIL_MEMORY(error);
    *same = status == QUENCH_OK && strcmp(texts[0], texts[1]) == 0 &&
            (has_results || any_is_gone(run->model) ||
             strcmp(run->model, creation->plan->model->info.source) == 0);
    free(texts[0]);
    free(texts[1]);
    quench_recipe_free(before);
    quench_recipe_free(now);
    return status;
}

/* The job publishes whole data unchecked, which is right only once part of it is out. */
static enum quench_status recheck_whole(struct creation *creation, const struct quench_run *run,
                                        struct quench_error *error)
{
    const struct quench_plan *plan = creation->plan;
    char *adapter = string_format("%s." OUTPUT_ADAPTER_FOLDER, plan->output);
    if (!adapter)
        return FAIL_MEMORY(error);
    bool is_out = check_free(plan, error) != QUENCH_OK || path_exists(adapter);
    free(adapter);
    if (!is_out)
        return partial_reopen(&creation->partial, error);
    bool moved = strcmp(run->model, plan->model->info.source) != 0 ||
                 strcmp(run->recipe, creation->recipe) != 0 ||
                 strcmp(path_name(run->output), path_name(plan->output)) != 0;
    return moved ? fail_taken(plan->output, error) : QUENCH_OK;
}

/* The same command again goes on with the run that it started. Any other must not destroy it. */
static enum quench_status adopt(struct creation *creation, const struct quench_run *run,
                                struct quench_error *error)
{
    const struct quench_plan *plan = creation->plan;
    const char *folder = creation->partial.folder;
    bool same;
    if (partial_is_copy(&creation->partial, run))
        return FAIL_INPUT(error,
                          "%s is a copy of %s" PARTIAL_SUFFIX ", where run %" PRId64
                          " works: remove one of them, or choose another output",
                          folder, run->output, run->id);
    TRY(is_same_command(creation, run, &same, error));
    if (!same) /* so that resume and cancel find it */
        TRY(store_move_run(creation->store, run->id, run->model, plan->output, run->recipe, error));
    if (!same)
        return FAIL_INPUT(error,
                          "%s holds run %" PRId64 ", with another model or recipe: finish it with "
                          "'quench resume %" PRId64 "', give it up with 'quench cancel %" PRId64
                          "', or choose another output",
                          folder, run->id, run->id, run->id);
    if (creation->partial.was_whole)
        TRY(recheck_whole(creation, run, error));
    TRY(store_move_run(creation->store, run->id, plan->model->info.source, plan->output,
                       creation->recipe, error));
    creation->adopted = run->id;
    return store_set_resources(creation->store, run->id, &plan->resources, error);
}

/* Adopts the folder's run, or clears what one that has ended left behind. */
static enum quench_status handle_owner(struct creation *creation, struct quench_error *error)
{
    struct partial *partial = &creation->partial;
    struct stored_run *stored = NULL;
    enum quench_status status = store_load_run(creation->store, partial->owner, &stored, error);
    if (status != QUENCH_OK && status != QUENCH_BAD_INPUT) /* that one means no such run */
        return status;
    if (status != QUENCH_OK || !partial_belongs_to(partial, &stored->run))
        status = FAIL_INPUT(error,
                            "%s holds an unfinished run of another database: resume it with that "
                            "--db, remove the folder, or choose another output",
                            partial->folder);
    else if (stored->run.status == QUENCH_RUN_DONE || stored->run.status == QUENCH_RUN_CANCELLED)
        status = partial_clear(partial, true, error);
    else
        status = adopt(creation, &stored->run, error);
    store_run_free(stored);
    return status;
}

/* The record comes before the folder, so that no kill leaves a folder that no run names. */
static enum quench_status create(struct creation *creation, struct quench_error *error)
{
    const struct quench_plan *plan = creation->plan;
    struct quench_store *store = creation->store;
    char *folder = partial_folder(plan->output);
    if (!folder)
        return FAIL_MEMORY(error);
    bool has_folder = path_exists(folder);
    free(folder);
    if (!has_folder)
        TRY(add_run(store, plan, creation->recipe, creation->queued, &creation->added, error));
    TRY(partial_open(&creation->partial, plan->output, error));
    if (creation->partial.owner)
        TRY(handle_owner(creation, error));
    if (creation->adopted)
        return QUENCH_OK;
    if (!creation->added)
        TRY(add_run(store, plan, creation->recipe, creation->queued, &creation->added, error));
    struct stored_run *stored;
    TRY(store_load_run(store, creation->added, &stored, error));
    enum quench_status status = partial_claim(&creation->partial, &stored->run, error);
    store_run_free(stored);
    TRY(status);
    return store_delete_unbegun(store, plan->output, creation->added, error);
}

enum quench_status quench_run_create(struct quench_store *store, const struct quench_plan *plan,
                                     bool queued, int64_t *run, struct quench_error *error)
{
    TRY(check_output(plan, error));
    TRY(quench_plan_check(plan, error));
    if (plan->resolution.unverified && !plan->resolution.allows_unverified)
        return FAIL_INPUT(error, "%s", plan->resolution.unverified);
    TRY(allotment_check_device(&plan->allotment, error));
    struct creation creation = {store, plan, .queued = queued};
    struct quench_error ignored;
    TRY(recipe_to_store(plan, &creation.recipe, error));
    enum quench_status status = create(&creation, error);
    struct partial *partial = &creation.partial;
    if (status != QUENCH_OK && partial->folder && !partial->owner)
        partial_remove(partial, &ignored);
    partial_close(partial);
    if (creation.added && (status != QUENCH_OK || creation.adopted))
        quench_run_delete(store, creation.added, &ignored);
    free(creation.recipe);
    *run = creation.adopted ? creation.adopted : creation.added;
    return status;
}

/* ---- Acting on a run ---- */

typedef enum quench_status run_action(struct quench_store *store, struct quench_run *run,
                                      struct quench_error *error);

static enum quench_status act_on(struct quench_store *store, int64_t id, run_action *act,
                                 struct quench_error *error)
{
    struct stored_run *stored;
    TRY(store_load_run(store, id, &stored, error));
    enum quench_status status = act(store, &stored->run, error);
    store_run_free(stored);
    return status;
}

static enum quench_status pause_run(struct quench_store *store, struct quench_run *run,
                                    struct quench_error *error)
{
    if (store_run_is_live(run->output, run->id))
        return store_set_request(store, run->id, REQUEST_PAUSE, error);
    if (run->status == QUENCH_RUN_INTERRUPTED)
        return QUENCH_OK;
    if (run->status != QUENCH_RUN_QUEUED)
        return FAIL_INPUT(error, "run %" PRId64 " is %s, so there is nothing to pause", run->id,
                          quench_run_status_name(run->status));
    run->status = QUENCH_RUN_INTERRUPTED;
    run->message = "paused before it began";
    return store_update_run(store, run, error);
}

static enum quench_status cancel_run(struct quench_store *store, struct quench_run *run,
                                     struct quench_error *error)
{
    if (run->status != QUENCH_RUN_DONE && store_run_is_live(run->output, run->id))
        return store_set_request(store, run->id, REQUEST_CANCEL, error);
    TRY(discard_work(run, error));
    if (run->status == QUENCH_RUN_DONE)
        return FAIL_INPUT(error, "run %" PRId64 " is done: 'quench delete %" PRId64 "' forgets it",
                          run->id, run->id);
    run->status = QUENCH_RUN_CANCELLED;
    run->message = run->phase = "";
    TRY(store_update_run(store, run, error));
    /* A job that has gone live meanwhile may have missed that status, and will overwrite it. */
    if (store_run_is_live(run->output, run->id))
        return store_set_request(store, run->id, REQUEST_CANCEL, error);
    return QUENCH_OK;
}

static enum quench_status delete_run(struct quench_store *store, struct quench_run *run,
                                     struct quench_error *error)
{
    if (store_run_is_live(run->output, run->id))
        return FAIL_INPUT(error, "run %" PRId64 " is running: pause or cancel it first", run->id);
    TRY(discard_work(run, error));
    return store_delete_run(store, run->id, error);
}

enum quench_status quench_run_pause(struct quench_store *store, int64_t run,
                                    struct quench_error *error)
{
    return act_on(store, run, pause_run, error);
}

enum quench_status quench_run_cancel(struct quench_store *store, int64_t run,
                                     struct quench_error *error)
{
    return act_on(store, run, cancel_run, error);
}

enum quench_status quench_run_delete(struct quench_store *store, int64_t run,
                                     struct quench_error *error)
{
    return act_on(store, run, delete_run, error);
}
