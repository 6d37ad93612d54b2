/* The job that probes a model's sensitivity, and stores what it finds. */
#include "engine/base/system.h"
#include "engine/model/adapter.h"
#include "engine/probe/probe.h"
#include "engine/recipe/recipe.h"
#include "engine/run/probe_key.h"
#include "engine/run/single_task.h"

struct probe_job {
    const struct job_args *args;
    struct quench_store *store;
    struct quench_model *base; /* if the model is a merge */
    struct single_task single;
    struct probe_args task;
};

static enum quench_status cut_replicas(struct probe_job *self,
                                       const struct quench_observer *observer,
                                       struct quench_error *error)
{
    const struct quench_recipe *recipe = self->args->recipe;
    int64_t length = recipe_integer(recipe, KEY_SEQ_LEN);
    int64_t enough = max64(divide_up(replicas_useful_tokens(), length), 128);
    self->single.request =
        (struct sample_request){.path = recipe_text(recipe, KEY_CALIB),
                                .column = recipe_text(recipe, KEY_TEXT_COLUMN),
                                .chat_format = recipe_text(recipe, KEY_CHAT_FORMAT),
                                .encoding = recipe_text(recipe, KEY_ENCODING),
                                .count = min64(recipe_integer(recipe, KEY_SAMPLES), enough),
                                .length = length,
                                .seed = (uint64_t)recipe_integer(recipe, KEY_SEED)};
    struct samples samples = {0};
    enum quench_status status = samples_load(self->single.model, &self->single.request, observer,
                                             &samples, &self->single.notes, error);
    if (status == QUENCH_OK)
        status = replicas_make(&self->task.replicas, &samples, self->single.model->info.layer_count,
                               error);
    samples_free(&samples);
    return status;
}

static enum quench_status run_probe(struct probe_job *self, struct quench_error *error)
{
    struct quench_observer observer = single_task_observer(&self->single);
    TRY(quench_model_open(self->args->model, QUENCH_FETCH_WEIGHTS, &observer, &self->single.model,
                          error));
    const struct quench_model *model = self->single.model;
    if (!model->decoder)
        return FAIL_INPUT(error, "cannot probe %s: %s", self->args->model, model->info.no_forward);
    TRY(quench_store_open(self->args->database, &self->store, error));
    if (!self->args->resources.no_reuse)
        TRY(quench_probe_find(self->store, model, self->args->recipe, &observer, &self->task.probe,
                              error));
    if (quench_probe_suffices(self->task.probe, self->args->recipe))
        return QUENCH_OK;
    quench_probe_free(self->task.probe);
    self->task.probe = NULL;
    double began = system_seconds();
    struct probe_key key;
    TRY(probe_key_open(&key, self->store, model, self->args->recipe, &observer, error));
    const char *adapter = recipe_text(self->args->recipe, KEY_ADAPTER);
    if (adapter) {
        self->base = self->single.model;
        TRY(model_merge(model, adapter, &self->single.model, error));
    }
    TRY(cut_replicas(self, &observer, error));
    struct quench_probe *probe = self->task.probe = sensitivity_new(model);
    if (!probe)
        return FAIL_MEMORY(error);
    TRY(single_task_run(&self->single, probe_task(&self->task), &self->task.replicas.samples,
                        replicas_bytes() + 2 * sensitivity_bytes(model), error));
    if (!sensitivity_is_sound(probe))
        return FAIL_INPUT(error, "the probe met NaN or infinity: the checkpoint is damaged, so "
                                 "fetch it again");
    probe->info = (struct quench_probe_info){.seconds = system_seconds() - began,
                                             .tokens = self->task.replicas.tokens,
                                             .tokens_offered =
                                                 sensitivity_tokens_offered(self->args->recipe)};
    uint64_t value;
    TRY(probe_key_finish(&key, &observer, &value, error));
    return store_put_probe(self->store, value, model->info.source, probe, error);
}

static enum quench_status work(struct quench_job *job, const struct job_args *args,
                               struct quench_error *error)
{
    struct probe_job self = {
        args, .single = {.progress = progress_open(job),
                         .resources = &args->resources,
                         .beside = args->database,
                         .stopped = "the probe was stopped, and nothing of it is kept"}};
    enum quench_status status = run_probe(&self, error);
    samples_free(&self.task.replicas.samples);
    quench_probe_free(self.task.probe);
    single_task_close(&self.single);
    quench_model_close(self.base);
    quench_store_close(self.store);
    return status;
}

enum quench_status quench_job_probe(const struct quench_store *store, const char *model,
                                    const struct quench_recipe *recipe,
                                    const struct quench_resources *resources,
                                    struct quench_job **result, struct quench_error *error)
{
    return job_start(work, store, recipe, resources, (struct job_args){.model = model}, result,
                     error);
}
