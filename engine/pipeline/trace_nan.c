#include "engine/pipeline/trace_nan.h"

#include <inttypes.h>

/* Every layer is checked as it is quantized, so the cause is near, and a model is long to read. */
enum { LAYERS_SEARCHED = 3 };

static bool is_damaged(const struct quench_model *model, int module)
{
    struct quench_weight_stats stats;
    struct quench_error ignored;
    return quench_model_stats(model, module, NULL, &stats, &ignored) == QUENCH_OK &&
           stats.non_finite > 0;
}

/* The first matrix with NaN or infinity, of the embedding and those shortly before `module`. */
static int find_damaged(const struct quench_model *model, int module)
{
    int layer = model->modules[module].about.layer;
    int first_layer = (layer == NONE ? model->info.layer_count : layer) - LAYERS_SEARCHED;
    for (int i = 0; i <= module; i++) {
        int own = model->modules[i].about.layer;
        if ((own == NONE || own >= first_layer) && is_damaged(model, i))
            return i;
    }
    return NONE;
}

void trace_nan(struct pipeline *pipeline, int module, int64_t token)
{
    const struct quench_model *model = pipeline->setup.model;
    const int64_t *starts = pipeline->partition.all->starts;
    worker_finish(&pipeline->worker);
    if (!worker_ready(&pipeline->worker))
        return;
    token += pipeline->partition.first_token;
    if (pipeline->setup.sink_samples && token >= pipeline_text_tokens(pipeline)) {
        WORKER_FAIL(&pipeline->worker, QUENCH_BAD_INPUT,
                    "the input of %s is NaN or infinite when a sample begins with token id %" PRId32
                    ": if the checkpoint is damaged, fetch it again; if the model never uses that "
                    "token, begin all calibration samples with one that it does use",
                    model->modules[module].about.name, pipeline->partition.all->ids[token]);
        return;
    }
    int64_t sample = 0;
    while (starts[sample + 1] <= token)
        sample++;
    int damaged = find_damaged(model, module);
    WORKER_FAIL(&pipeline->worker, QUENCH_BAD_INPUT,
                "the input of %s is NaN or infinite at token %" PRId64 " of sample %" PRId64
                ": %s is damaged, so fetch the checkpoint again",
                model->modules[module].about.name, token - starts[sample], sample,
                damaged == NONE ? "a tensor before it" : model->modules[damaged].about.name);
}
