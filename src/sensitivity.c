#include "src/sensitivity.h"

#include "src/progress.h"
#include "src/settings.h"
#include "src/signals.h"

static enum quench_status find(struct call *call, const struct quench_observer *reading)
{
    quench_probe_free(call->probe);
    call->probe = NULL;
    TRY(call_open_store(call));
    enum quench_status status = quench_probe_find(call->store, call->model, call->recipe, reading,
                                                  &call->probe, &call->error);
    progress_clear();
    return status;
}

enum quench_status sensitivity_recall(struct call *call)
{
    const struct quench_model_info *info = quench_model_info(call->model);
    return info->has_weights && !info->no_forward ? find(call, NULL) : QUENCH_OK;
}

enum quench_status sensitivity_obtain(struct call *call, bool *probed)
{
    struct quench_resources resources;
    struct quench_job *job;
    TRY(settings_resources(call, &resources));
    TRY(find(call, resources.no_reuse ? NULL : &progress_observer));
    *probed = resources.no_reuse || !quench_probe_suffices(call->probe, call->recipe);
    if (!*probed)
        return QUENCH_OK;
    quench_probe_free(call->probe);
    quench_model_close(call->model); /* the job opens its own, and the budget allows for one */
    call->probe = NULL;
    call->model = NULL;
    signals_catch();
    progress_say("probing the model's sensitivity, once for this calibration set");
    TRY(quench_job_probe(call->store, call->operands[0], call->recipe, &resources, &job,
                         &call->error));
    TRY(progress_watch(call, job, NULL));
    TRY(call_open_model(call, call->operands[0], QUENCH_FETCH_CONFIG));
    TRY(find(call, &progress_observer));
    if (!call->probe)
        return FAIL(call, QUENCH_FAILED,
                    "the model or the calibration text changed during the probe: try again");
    return QUENCH_OK;
}
