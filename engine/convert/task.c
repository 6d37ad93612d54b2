#include "engine/convert/calibration.h"
#include "engine/convert/imatrix.h"
#include "engine/convert/repacking.h"
#include "engine/convert/solve.h"
#include "engine/pipeline/balancer.h"
#include "engine/pipeline/collective.h"

/* Each of these modules goes wholly to one worker. */
static void convert_without_samples(struct pipeline *pipeline, struct arenas arenas,
                                    struct conversion *conversion)
{
    const struct quench_model *model = pipeline->setup.model;
    struct balancer balancer = {.workers = pipeline->team->size};
    pipeline->independent = true;
    pipeline->repeats = 1.0 / balancer.workers;
    for (int i = 0; i < model->info.module_count && pipeline->worker.status == QUENCH_OK; i++) {
        const struct quench_module *about = &model->modules[i].about;
        if (!conversion_pending(conversion, i) || conversion_calibrates(conversion, i))
            continue;
        if (!pipeline_counting(pipeline) &&
            balancer_give(&balancer, (double)(about->rows * about->columns)) !=
                pipeline->team->rank)
            continue;
        pipeline->position.layer = about->layer < model->info.layer_count ? about->layer : NONE;
        if (conversion_repacks(conversion, i))
            repack_module(pipeline, arenas, conversion, i);
        else if (conversion->imatrix)
            imatrix_from_file(pipeline, arenas, conversion, i);
        else
            solve_module(pipeline, arenas, conversion, i, NULL);
    }
    pipeline->repeats = 1;
    pipeline->independent = false;
    collective_wait(pipeline);
}

static void run_task(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    convert_without_samples(pipeline, arenas, context);
    calibration_run(pipeline, arenas, context);
}

struct pipeline_task conversion_task(struct conversion *conversion)
{
    return (struct pipeline_task){run_task, conversion};
}
