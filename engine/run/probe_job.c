/* The job that probes a model's sensitivity, and stores what it finds. */
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/base/system.h"
#include "engine/model/adapter.h"
#include "engine/plan/resources.h"
#include "engine/probe/probe.h"
#include "engine/recipe/recipe.h"
#include "engine/run/probe_key.h"
#include "engine/run/single_task.h"

struct probe_job {
    char *database, *source;
    struct quench_recipe *recipe;
    struct quench_resources resources;

    struct quench_store *store;
    struct quench_model *base; /* if the model is a merge */
    struct single_task single;
    struct probe_args order;
};

static void free_args(void *context)
{
    struct probe_job *probe_job = context;
    resources_free(&probe_job->resources);
    quench_recipe_free(probe_job->recipe);
    free(probe_job->database);
    free(probe_job->source);
    free(probe_job);
}

static enum quench_status cut_replicas(struct probe_job *probe_job,
                                       const struct quench_observer *observer,
                                       struct quench_error *error)
{
    const struct quench_recipe *recipe = probe_job->recipe;
    int64_t length = recipe_integer(recipe, KEY_SEQ_LEN);
    int64_t enough = max64(divide_up(replicas_useful_tokens(), length), 128);
    probe_job->single.request =
        (struct sample_request){.path = recipe_text(recipe, KEY_CALIB),
                                .column = recipe_text(recipe, KEY_TEXT_COLUMN),
                                .chat_format = recipe_text(recipe, KEY_CHAT_FORMAT),
                                .encoding = recipe_text(recipe, KEY_ENCODING),
                                .count = min64(recipe_integer(recipe, KEY_SAMPLES), enough),
                                .length = length,
                                .seed = (uint64_t)recipe_integer(recipe, KEY_SEED)};
    struct samples samples = {0};
    enum quench_status status = samples_load(probe_job->single.model, &probe_job->single.request,
                                             observer, &samples, &probe_job->single.notes, error);
    if (status == QUENCH_OK)
        status = replicas_make(&probe_job->order.replicas, &samples,
                               probe_job->single.model->info.layer_count, error);
    samples_free(&samples);
    return status;
}

static enum quench_status run_probe(struct probe_job *probe_job, struct quench_error *error)
{
    struct quench_observer observer = single_task_observer(&probe_job->single);
    TRY(quench_model_open(probe_job->source, QUENCH_FETCH_WEIGHTS, &observer,
                          &probe_job->single.model, error));
    const struct quench_model *model = probe_job->single.model;
    if (!model->decoder)
        return FAIL_INPUT(error, "cannot probe %s: %s", probe_job->source, model->info.no_forward);
    TRY(quench_store_open(probe_job->database, &probe_job->store, error));
    if (!probe_job->resources.no_reuse)
        TRY(quench_probe_find(probe_job->store, model, probe_job->recipe, &observer,
                              &probe_job->order.probe, error));
    if (quench_probe_suffices(probe_job->order.probe, probe_job->recipe))
        return QUENCH_OK;
    quench_probe_free(probe_job->order.probe);
    probe_job->order.probe = NULL;
    double began = system_seconds();
    struct probe_key key;
    TRY(probe_key_open(&key, probe_job->store, model, probe_job->recipe, &observer, error));
    const char *adapter = recipe_text(probe_job->recipe, KEY_ADAPTER);
    if (adapter) {
        probe_job->base = probe_job->single.model;
        TRY(model_merge(model, adapter, &probe_job->single.model, error));
    }
    TRY(cut_replicas(probe_job, &observer, error));
    struct quench_probe *probe = probe_job->order.probe = sensitivity_new(model);
    if (!probe)
        return FAIL_MEMORY(error);
    TRY(single_task_run(&probe_job->single, probe_task(&probe_job->order),
                        &probe_job->order.replicas.samples,
                        replicas_bytes() + 2 * sensitivity_bytes(model), error));
    if (!sensitivity_is_sound(probe))
        return FAIL_INPUT(error, "the probe met NaN or infinity: the checkpoint is damaged, so "
                                 "fetch it again");
    probe->info =
        (struct quench_probe_info){.seconds = system_seconds() - began,
                                   .tokens = probe_job->order.replicas.tokens,
                                   .tokens_offered = sensitivity_tokens_offered(probe_job->recipe)};
    uint64_t value;
    TRY(probe_key_finish(&key, &observer, &value, error));
    return store_put_probe(probe_job->store, value, model->info.source, probe, error);
}

static enum quench_status work(struct quench_job *job, void *order, struct quench_error *error)
{
    struct probe_job *probe_job = order;
    probe_job->single =
        (struct single_task){.progress = progress_open(job),
                             .resources = &probe_job->resources,
                             .beside = probe_job->database,
                             .stopped = "the probe was stopped, and nothing of it is kept"};
    enum quench_status status = run_probe(probe_job, error);
    samples_free(&probe_job->order.replicas.samples);
    quench_probe_free(probe_job->order.probe);
    single_task_close(&probe_job->single);
    quench_model_close(probe_job->base);
    quench_store_close(probe_job->store);
    return status;
}

enum quench_status quench_job_probe(const struct quench_store *store, const char *model,
                                    const struct quench_recipe *recipe,
                                    const struct quench_resources *resources,
                                    struct quench_job **result, struct quench_error *error)
{
    struct probe_job *probe_job = NEW(struct probe_job, 1);
    if (!probe_job)
        return FAIL_MEMORY(error);
    probe_job->database = string_copy(quench_store_path(store));
    probe_job->source = string_copy(model);
    probe_job->recipe = quench_recipe_copy(recipe);
    if (!resources_copy(&probe_job->resources, resources) || !probe_job->database ||
        !probe_job->source || !probe_job->recipe) {
        free_args(probe_job);
        return FAIL_MEMORY(error);
    }
    return job_start((struct job_work){work, free_args, probe_job}, result, error);
}
