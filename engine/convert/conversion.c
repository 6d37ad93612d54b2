#include "engine/convert/conversion.h"

#include <math.h>

static int find_reader(const struct sublayer *sublayer, int module)
{
    for (struct stage stage = {0}; sublayer_next_stage(sublayer, &stage);)
        for (int i = 0; i < stage.module_count; i++)
            if (stage.modules[i] == module)
                return stage.first_op;
    return 0;
}

struct resume_point conversion_resume_point(const struct quench_model *model, int module)
{
    const struct decoder *decoder = model->decoder;
    const struct quench_module *about = &model->modules[module].about;
    bool is_expert =
        about->block == QUENCH_BLOCK_EXPERTS || about->block == QUENCH_BLOCK_SHARED_EXPERT;
    int experts = decoder->routing.expert_count;
    if (module == decoder->embedding)
        module = decoder->head;
    for (int i = decoder->layer_starts[about->layer == NONE ? decoder->layer_count : about->layer];
         i < decoder->sublayer_count; i++) {
        const struct sublayer *sublayer = &decoder->sublayers[i];
        int reader = is_expert ? 0 : find_reader(sublayer, module);
        if (is_expert && sublayer->routed)
            return (struct resume_point){i, about->expert == NONE ? experts : about->expert};
        if (reader)
            return (struct resume_point){
                i, sublayer->routed && reader > sublayer_find(sublayer, OP_EXPERTS) ? experts : 0};
    }
    return (struct resume_point){0};
}

bool conversion_can_start_at(const struct conversion *conversion, struct resume_point start)
{
    const struct quench_model *model = conversion->qconfig->model;
    for (int i = 0; i < model->info.module_count; i++) {
        if (!conversion_pending(conversion, i) || !conversion_calibrates(conversion, i))
            continue;
        struct resume_point own = conversion_resume_point(model, i);
        if (own.sublayer < start.sublayer ||
            (own.sublayer == start.sublayer && own.expert < start.expert))
            return false;
    }
    for (int layer = 0; layer < model->info.layer_count; layer++)
        if (conversion_comparison_pending(conversion, layer) &&
            model->decoder->layer_starts[layer + 1] <= start.sublayer)
            return false;
    return true;
}

void conversion_reach(const struct conversion *conversion, struct worker *worker, int module)
{
    const struct recorder *recorder = &conversion->recorder;
    if (recorder->reach)
        WORKER_DO(worker, recorder->reach(recorder->context, module, true, worker->error));
}

void conversion_write_inputs(const struct conversion *conversion, struct worker *worker, int module)
{
    const struct scheme *scheme = qconfig_scheme(conversion->qconfig, module);
    if (!worker_ready(worker) || !scheme->static_inputs)
        return;
    struct input_grid inputs = scheme_inputs(scheme, conversion->input_peak);
    if (!isfinite(conversion->input_peak + inputs.fixed.scale))
        WORKER_FAIL(worker, QUENCH_BAD_INPUT,
                    "the inputs of %s are not finite in calibration: if the checkpoint is damaged, "
                    "fetch it again; or choose a scheme without static input scales",
                    conversion->qconfig->model->modules[module].about.name);
    conversion_reach(conversion, worker, module);
    WORKER_DO(worker, conversion->container->write_inputs(conversion->output, module, &inputs,
                                                          worker->error));
}

struct permutation conversion_column_order(const struct conversion *conversion, int module)
{
    const struct output *output = conversion->output;
    return output && output->container->column_order
               ? output->container->column_order(conversion->qconfig->model, module)
               : (struct permutation){0};
}

static enum quench_status read_source_rows(const struct weight_source *source, int module,
                                           int64_t first_row, int64_t rows, void *values,
                                           enum element *type, struct quench_error *error)
{
    TRY(weights_read_rows(source->inner, module, first_row, rows, values, type, error));
    return permute_columns(conversion_column_order(source->context, module), values, rows,
                           source->model->modules[module].about.columns, element_bytes(*type),
                           error);
}

struct weight_source conversion_source(const struct conversion *conversion)
{
    const struct quench_model *model = conversion->qconfig->model;
    return (struct weight_source){model, &model->weights, conversion,
                                  .read_rows = read_source_rows};
}

static enum quench_status read_target_rows(const struct weight_source *source, int module,
                                           int64_t first_row, int64_t rows, void *values,
                                           enum element *type, struct quench_error *error)
{
    const struct conversion *conversion = source->context;
    struct hadamard rotation = qconfig_rotation(conversion->qconfig, module);
    int64_t count = rows * source->model->modules[module].about.columns;
    TRY(read_source_rows(source, module, first_row, rows, values, type, error));
    if (!rotation.block)
        return QUENCH_OK;
    floats_widen(values, *type, count);
    *type = ELEMENT_F32;
    hadamard_apply(rotation, 0, values, count);
    return QUENCH_OK;
}

struct weight_source conversion_targets(const struct conversion *conversion)
{
    const struct quench_model *model = conversion->qconfig->model;
    return (struct weight_source){model, &model->weights, conversion,
                                  .read_rows = read_target_rows};
}

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct conversion *conversion = source->context;
    const struct output *output = conversion->output;
    /* A tied embedding is quantized last, so the layers see the original's. */
    if (conversion_is_imatrix(conversion) || !qconfig_scheme(conversion->qconfig, module) ||
        conversion_is_tied_embedding(conversion, module))
        return read_source_rows(source, module, first_row, rows, values, type, error);
    if (conversion->recorder.reach)
        TRY(conversion->recorder.reach(conversion->recorder.context, module, false, error));
    *type = ELEMENT_F32;
    TRY(output->container->read_rows(output, module, first_row, rows, values, error));
    hadamard_undo(qconfig_rotation(conversion->qconfig, module), 0, values,
                  rows * source->model->modules[module].about.columns);
    return QUENCH_OK;
}

static struct input_grid input_grid(const struct weight_source *source, int module)
{
    const struct conversion *conversion = source->context;
    const struct scheme *scheme = qconfig_scheme(conversion->qconfig, module);
    return scheme && !conversion_is_imatrix(conversion) ? scheme->inputs : (struct input_grid){0};
}

static enum quench_status read_input_scale(const struct weight_source *source, int module,
                                           struct input_grid *inputs, struct quench_error *error)
{
    const struct conversion *conversion = source->context;
    if (inputs->kind == INPUTS_KEPT || !qconfig_scheme(conversion->qconfig, module)->static_inputs)
        return QUENCH_OK;
    if (conversion->recorder.reach)
        TRY(conversion->recorder.reach(conversion->recorder.context, module, false, error));
    return conversion->container->read_inputs(conversion->output, module, inputs, error);
}

struct weight_source conversion_weights(const struct conversion *conversion)
{
    const struct quench_model *model = conversion->qconfig->model;
    return (struct weight_source){model,
                                  &model->weights,
                                  conversion,
                                  .read_rows = read_rows,
                                  .input_grid = input_grid,
                                  .read_input_scale = read_input_scale};
}
