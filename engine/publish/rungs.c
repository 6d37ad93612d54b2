/* Makes a ladder: a recipe, a name and a queued run for each rung. */
#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/hub/cache.h"
#include "engine/recipe/recipe.h"
#include "engine/run/ladder.h"
#include "engine/store/store.h"
#include "engine/text/sources.h"

struct draft {
    struct quench_recipe *recipe;
    char *output;
};

struct making {
    struct quench_store *store;
    const struct quench_model *model;
    const struct quench_probe *probe;
    const struct quench_ladder_request *request;
    struct quench_recipe *recipe; /* that all rungs start from */
    char *folder;
    struct quench_run_list *runs;
    struct draft *drafts;
    int64_t kept_bytes, passing_bytes; /* on the disk: all outputs, and the most scratch of any */
};

static enum quench_status check_request(const struct making *making, struct quench_error *error)
{
    const struct quench_ladder_request *request = making->request;
    if (request->name && (!*request->name || strchr(request->name, '/')))
        return FAIL_INPUT(error,
                          "--name starts each file's name, so it must be a word without '/'");
    if (path_exists(making->folder) && !path_is_folder(making->folder))
        return FAIL_INPUT(error, "%s is a file, and a ladder needs a folder: choose another",
                          making->folder);
    for (const char *list = request->text; list;) {
        char *source = sources_take(&list);
        enum quench_status status =
            !source ? FAIL_MEMORY(error)
            : source_is_hub(source) || path_exists(source)
                ? QUENCH_OK
                : FAIL_INPUT(error, "there is no %s to evaluate on: check the path", source);
        free(source);
        TRY(status);
    }
    if (!request->no_eval && (!making->model->decoder || making->model->headless))
        return FAIL_INPUT(error, "the rungs could not be evaluated (%s): add --no-eval",
                          making->model->decoder ? "the model has no head"
                                                 : making->model->info.no_forward);
    return quench_model_card_check(
        &(struct quench_model_card_request){.folder = making->folder,
                                            .base_model = request->base_model,
                                            .license = request->license},
        error);
}

/* Unless one is given: the first format that has the first scheme, for the fitted rungs too. */
static enum quench_status settle_format(struct making *making, struct quench_error *error)
{
    const struct quench_rung *rung = making->request->rungs;
    const struct quench_rung *end = rung + making->request->rung_count;
    while (rung < end && !rung->scheme)
        rung++;
    if (rung == end || making->recipe->entries[KEY_FORMAT].value)
        return QUENCH_OK;
    const struct container *container;
    struct scheme scheme;
    for (int i = 0; (container = container_at(i)); i++)
        if (container->parse_scheme(making->model, rung->scheme, &scheme, error) == QUENCH_OK)
            return i ? recipe_set(making->recipe, KEY_FORMAT, container->name, error) : QUENCH_OK;
    return QUENCH_OK;
}

static enum quench_status make_recipe(const struct making *making, const struct quench_rung *rung,
                                      struct quench_recipe **recipe, struct quench_error *error)
{
    if (rung->scheme)
        return (*recipe = quench_recipe_copy(making->recipe))
                   ? recipe_set(*recipe, KEY_SCHEME, rung->scheme, error)
                   : FAIL_MEMORY(error);
    struct quench_fit fit;
    TRY(quench_fit(making->model, making->recipe, making->probe, rung->target, &fit, error));
    *recipe = fit.recipe;
    return QUENCH_OK;
}

static enum quench_status is_made_by(const struct quench_run *run, const struct quench_plan *plan,
                                     bool *same, struct quench_error *error)
{
    struct quench_recipe *before = NULL, *now = quench_recipe_copy(plan->recipe);
    enum quench_status status =
        now ? quench_recipe_parse(run->recipe, &before, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = recipe_pin_paths(now, plan->summary.calibrated, error);
    char *texts[2] = {NULL, NULL};
    if (status == QUENCH_OK && (!(texts[0] = quench_recipe_arguments(before)) ||
                                !(texts[1] = quench_recipe_arguments(now))))
        status = FAIL_MEMORY(error);
    *same = status == QUENCH_OK && strcmp(texts[0], texts[1]) == 0 &&
            strcmp(run->model, plan->model->info.source) == 0;
    free(texts[0]);
    free(texts[1]);
    quench_recipe_free(before);
    quench_recipe_free(now);
    return status;
}

/* The same command again keeps the rungs that it has finished. */
static enum quench_status place(struct making *making, int index, const struct quench_plan *plan,
                                struct quench_error *error)
{
    const struct quench_plan_summary *summary = &plan->summary;
    const struct container *container = plan->resolution.container;
    struct quench_rung *rung = &making->request->rungs[index];
    struct model_name source = hub_name_of(making->model->info.source);
    if (!container->read_rows)
        return FAIL_INPUT(error, "the %s format holds no model: choose another", container->name);
    struct quench_run about = {.scheme_label = rung->scheme ? summary->scheme_label : "mixed",
                               .bits_per_weight = summary->bits_per_weight};
    char *output = making->drafts[index].output = string_format(
        "%s/%s-%s%s", making->folder, making->request->name ? making->request->name : source.name,
        quench_run_tag(&about).text, container->bare_files ? ".gguf" : "");
    if (!output)
        return FAIL_MEMORY(error);
    for (int i = 0; i < index; i++)
        if (making->request->rungs[i].error.status == QUENCH_OK &&
            strcmp(making->drafts[i].output, output) == 0)
            return FAIL_INPUT(error, "it comes to %s, as an earlier rung does", path_name(output));
    const struct quench_run *run = making->runs->runs, *end = run + making->runs->count;
    while (run < end && strcmp(run->output, output) != 0)
        run++;
    bool taken = output_taken(container, output), same = false;
    if (taken && run < end && run->status == QUENCH_RUN_DONE) {
        TRY(is_made_by(run, plan, &same, error));
        rung->run = same ? run->id : 0;
    }
    int64_t bytes = summary->output_bytes + summary->side_file_bytes + summary->adapter_bytes;
    bool begun = run < end && run->status == QUENCH_RUN_INTERRUPTED;
    if (!taken) {
        making->kept_bytes += (int64_t)((double)bytes * (begun ? 1 - run->fraction : 1));
        making->passing_bytes = max64(making->passing_bytes, summary->output_disk_bytes - bytes);
    }
    return QUENCH_OK;
}

static enum quench_status draft_rung(struct making *making, int index, struct quench_error *error)
{
    struct draft *draft = &making->drafts[index];
    struct quench_plan *plan;
    struct quench_token_count count;
    TRY(make_recipe(making, &making->request->rungs[index], &draft->recipe, error));
    TRY(quench_plan_make(making->model, draft->recipe, &making->request->resources, making->folder,
                         &plan, error));
    enum quench_status status = quench_plan_check(plan, error);
    if (status == QUENCH_OK && plan->summary.output_disk_bytes * making->request->rung_count >
                                   path_free_bytes(making->folder))
        status = quench_plan_count_tokens(plan, NULL, &count, error);
    if (status == QUENCH_OK)
        status = place(making, index, plan, error);
    quench_plan_free(plan);
    return status;
}

static enum quench_status queue_rung(const struct making *making, int index,
                                     struct quench_error *error)
{
    const struct draft *draft = &making->drafts[index];
    struct quench_plan *plan;
    int64_t run;
    TRY(quench_plan_make(making->model, draft->recipe, &making->request->resources, draft->output,
                         &plan, error));
    enum quench_status status = quench_run_create(making->store, plan, true, &run, error);
    making->request->rungs[index].run = status == QUENCH_OK ? run : 0;
    quench_plan_free(plan);
    return status;
}

/* Does it for each rung that has no run and has not failed. Fails if no rung is left. */
static enum quench_status for_each_rung(struct making *making, bool queue,
                                        struct quench_error *error)
{
    const struct quench_ladder_request *request = making->request;
    int good = 0;
    for (int i = 0; i < request->rung_count; i++) {
        struct quench_rung *rung = &request->rungs[i];
        if (!rung->run && rung->error.status == QUENCH_OK)
            rung->error.status =
                queue ? queue_rung(making, i, &rung->error) : draft_rung(making, i, &rung->error);
        good += rung->error.status == QUENCH_OK;
    }
    *error = request->rungs[0].error;
    return good ? QUENCH_OK : error->status;
}

static enum quench_status make(struct making *making, bool record, struct quench_error *error)
{
    quench_recipe_unfit(making->recipe);
    TRY(check_request(making, error));
    TRY(settle_format(making, error));
    TRY(quench_store_runs(making->store, &making->runs, error));
    TRY(for_each_rung(making, false, error));
    int64_t needed = making->kept_bytes + making->passing_bytes;
    int64_t free_bytes = path_free_bytes(making->folder);
    if (free_bytes >= 0 && needed > free_bytes)
        return FAIL(error, QUENCH_NO_FIT,
                    "the disk of %s has %s free, and the ladder needs %s there: make room, or ask "
                    "for fewer rungs",
                    making->folder, quench_format_size(free_bytes).text,
                    quench_format_size(needed).text);
    if (!record)
        return QUENCH_OK;
    TRY(for_each_rung(making, true, error));
    return ladder_remember(making->store, making->folder, making->request, error);
}

enum quench_status quench_ladder_make(struct quench_store *store, const struct quench_model *model,
                                      const struct quench_recipe *recipe,
                                      const struct quench_probe *probe,
                                      const struct quench_ladder_request *request, bool record,
                                      struct quench_error *error)
{
    struct making making = {store,
                            model,
                            probe,
                            request,
                            quench_recipe_copy(recipe),
                            path_absolute(request->folder),
                            .drafts = NEW(struct draft, request->rung_count)};
    for (int i = 0; i < request->rung_count; i++)
        request->rungs[i] = (struct quench_rung){.scheme = request->rungs[i].scheme,
                                                 .target = request->rungs[i].target};
    enum quench_status status = making.recipe && making.folder && making.drafts
                                    ? make(&making, record, error)
                                    : FAIL_MEMORY(error);
    for (int i = 0; making.drafts && i < request->rung_count; i++) {
        quench_recipe_free(making.drafts[i].recipe);
        free(making.drafts[i].output);
    }
    free(making.drafts);
    free(making.folder);
    quench_recipe_free(making.recipe);
    quench_run_list_free(making.runs);
    return status;
}
