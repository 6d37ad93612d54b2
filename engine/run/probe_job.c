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

struct inquiry {
    char *database, *source;
    struct quench_recipe *recipe;
    struct quench_resources resources;

    struct quench_store *store;
    struct quench_model *base; /* if the model is a merge */
    struct single_task single;
    struct probe_order order;
};

static void free_inquiry(void *context)
{
    struct inquiry *inquiry = context;
    resources_free(&inquiry->resources);
    quench_recipe_free(inquiry->recipe);
    free(inquiry->database);
    free(inquiry->source);
    free(inquiry);
}

static enum quench_status cut_replicas(struct inquiry *inquiry,
                                       const struct quench_observer *observer,
                                       struct quench_error *error)
{
    const struct quench_recipe *recipe = inquiry->recipe;
    int64_t length = recipe_integer(recipe, KEY_SEQ_LEN);
    int64_t enough = max64(divide_up(replicas_useful_tokens(), length), 128);
    inquiry->single.request =
        (struct sample_request){.path = recipe_text(recipe, KEY_CALIB),
                                .column = recipe_text(recipe, KEY_TEXT_COLUMN),
                                .chat_format = recipe_text(recipe, KEY_CHAT_FORMAT),
                                .encoding = recipe_text(recipe, KEY_ENCODING),
                                .count = min64(recipe_integer(recipe, KEY_SAMPLES), enough),
                                .length = length,
                                .seed = (uint64_t)recipe_integer(recipe, KEY_SEED)};
    struct samples samples = {0};
    enum quench_status status = samples_load(inquiry->single.model, &inquiry->single.request,
                                             observer, &samples, &inquiry->single.notes, error);
    if (status == QUENCH_OK)
        status = replicas_make(&inquiry->order.replicas, &samples,
                               inquiry->single.model->info.layer_count, error);
    samples_free(&samples);
    return status;
}

static enum quench_status inquire(struct inquiry *inquiry, struct quench_error *error)
{
    struct quench_observer observer = single_task_observer(&inquiry->single);
    TRY(quench_model_open(inquiry->source, QUENCH_FETCH_WEIGHTS, &observer, &inquiry->single.model,
                          error));
    const struct quench_model *model = inquiry->single.model;
    if (!model->decoder)
        return FAIL_INPUT(error, "cannot probe %s: %s", inquiry->source, model->info.no_forward);
    TRY(quench_store_open(inquiry->database, &inquiry->store, error));
    if (!inquiry->resources.no_reuse)
        TRY(quench_probe_find(inquiry->store, model, inquiry->recipe, &observer,
                              &inquiry->order.probe, error));
    if (quench_probe_suffices(inquiry->order.probe, inquiry->recipe))
        return QUENCH_OK;
    quench_probe_free(inquiry->order.probe);
    inquiry->order.probe = NULL;
    double began = system_seconds();
    struct probe_key key;
    TRY(probe_key_open(&key, inquiry->store, model, inquiry->recipe, &observer, error));
    const char *adapter = recipe_text(inquiry->recipe, KEY_ADAPTER);
    if (adapter) {
        inquiry->base = inquiry->single.model;
        TRY(model_merge(model, adapter, &inquiry->single.model, error));
    }
    TRY(cut_replicas(inquiry, &observer, error));
    struct quench_probe *probe = inquiry->order.probe = sensitivity_new(model);
    if (!probe)
        return FAIL_MEMORY(error);
    TRY(single_task_run(&inquiry->single, probe_task(&inquiry->order),
                        &inquiry->order.replicas.samples,
                        replicas_bytes() + 2 * sensitivity_bytes(model), error));
    if (!sensitivity_is_sound(probe))
        return FAIL_INPUT(error, "the probe met NaN or infinity: the checkpoint is damaged, so "
                                 "fetch it again");
    probe->info =
        (struct quench_probe_info){.seconds = system_seconds() - began,
                                   .tokens = inquiry->order.replicas.tokens,
                                   .tokens_offered = sensitivity_tokens_offered(inquiry->recipe)};
    uint64_t value;
    TRY(probe_key_finish(&key, &observer, &value, error));
    return store_put_probe(inquiry->store, value, model->info.source, probe, error);
}

static enum quench_status work(struct quench_job *job, void *order, struct quench_error *error)
{
    struct inquiry *inquiry = order;
    inquiry->single =
        (struct single_task){.progress = progress_open(job),
                             .resources = &inquiry->resources,
                             .beside = inquiry->database,
                             .stopped = "the probe was stopped, and nothing of it is kept"};
    enum quench_status status = inquire(inquiry, error);
    samples_free(&inquiry->order.replicas.samples);
    quench_probe_free(inquiry->order.probe);
    single_task_close(&inquiry->single);
    quench_model_close(inquiry->base);
    quench_store_close(inquiry->store);
    return status;
}

enum quench_status quench_job_probe(const struct quench_store *store, const char *model,
                                    const struct quench_recipe *recipe,
                                    const struct quench_resources *resources,
                                    struct quench_job **result, struct quench_error *error)
{
    struct inquiry *inquiry = NEW(struct inquiry, 1);
    if (!inquiry)
        return FAIL_MEMORY(error);
    inquiry->database = string_copy(quench_store_path(store));
    inquiry->source = string_copy(model);
    inquiry->recipe = quench_recipe_copy(recipe);
    if (!resources_copy(&inquiry->resources, resources) || !inquiry->database || !inquiry->source ||
        !inquiry->recipe) {
        free_inquiry(inquiry);
        return FAIL_MEMORY(error);
    }
    return job_start((struct job_work){work, free_inquiry, inquiry}, result, error);
}
