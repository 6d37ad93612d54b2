#include "engine/formats/mlc/container.h"

#include "engine/base/memory.h"
#include "engine/formats/hf/side_files.h"
#include "engine/formats/mlc/chat_config.h"
#include "engine/formats/mlc/index.h"
#include "engine/formats/mlc/matrix.h"
#include "engine/formats/mlc/mode.h"
#include "engine/formats/mlc/shards.h"

/* A router is counted at 16 bits here, since without a scheme the mode is unknown. */
static int64_t module_bytes(const struct quench_model *model, int module,
                            const struct scheme *scheme)
{
    const struct quench_module *about = &model->modules[module].about;
    if (!scheme)
        return about->tied || about->extra ? 0 : 2 * about->rows * about->columns;
    return about->rows * grid_group_count(&scheme->grid, about->columns) *
           (MLC_GROUP_BYTES + element_bytes(scheme->grid.scale_type));
}

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    TRY(side_files_copy(output, error));
    return mlc_chat_config_write(output, error);
}

/* ---- Routers, norms and biases, which are small enough to hold whole ---- */

static enum quench_status read_part(const struct quench_model *model,
                                    const struct mlc_parameter *parameter, int index, float *values,
                                    struct quench_error *error)
{
    int part = mlc_part(parameter, index);
    int64_t rows = mlc_part_rows(model, parameter, index);
    if (mlc_is_vector(parameter))
        return weights_read_floats(&model->weights, part, 0, values, rows, error);
    return weights_read_f32_rows(&model->weights, part, 0, rows, values, error);
}

static enum quench_status copy_floats(const struct output *output, const struct mlc_walk *walk,
                                      float *values, struct quench_error *error)
{
    const struct quench_model *model = output->qconfig->model;
    const struct mlc_parameter *parameter = &walk->parameter;
    const struct scheme *mode = mlc_mode_of(output->qconfig);
    int64_t count = 0;
    for (int i = 0; i < parameter->part_count; i++) {
        TRY(read_part(model, parameter, i, values + count, error));
        count += mlc_part_rows(model, parameter, i) * parameter->columns;
    }
    if (!floats_fit(values, mode->grid.scale_type, count))
        return FAIL_INPUT(error,
                          "%s%s has a value that is not finite in %s: check the checkpoint, or use "
                          "--scheme q4f32_1",
                          parameter->name, walk->tensors->suffix, mode->name);
    return floats_write((struct position){&output->files[walk->shard], walk->offsets[0]},
                        mode->grid.scale_type, values, count, error);
}

static enum quench_status write_rest(const struct output *output,
                                     const struct quench_observer *observer,
                                     struct quench_error *error)
{
    for (struct mlc_walk walk = {.qconfig = output->qconfig}; mlc_walk_next(&walk);) {
        if (walk.parameter.kind == MLC_QUANTIZED)
            continue;
        float *values = NEW(float, walk.parameter.rows *walk.parameter.columns);
        enum quench_status status =
            values ? copy_floats(output, &walk, values, error) : FAIL_MEMORY(error);
        free(values);
        TRY(status);
    }
    return mlc_index_write(output, observer, error);
}

/* ---- Rows ---- */

static struct mlc_matrix matrix_of(const struct output *output, int module)
{
    const struct placement *placement = &output->layout.modules[module];
    const struct file *file = &output->files[placement->file];
    const struct grid *grid = &mlc_mode_of(output->qconfig)->grid;
    return (struct mlc_matrix){.grid = grid,
                               .columns = output->qconfig->model->modules[module].about.columns,
                               .scale_type = grid->scale_type,
                               .codes = {file, placement->pieces[MLC_CODES].offset},
                               .scales = {file, placement->pieces[MLC_SCALES].offset}};
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    struct mlc_matrix matrix = matrix_of(output, module);
    int64_t groups = rows->rows * grid_group_count(matrix.grid, matrix.columns);
    if (floats_fit(rows->scales, matrix.scale_type, groups))
        return mlc_matrix_write(&matrix, rows, error);
    return FAIL_INPUT(
        error,
        "%s has a scale that is not finite in %s: check its weights, or use --scheme q4f32_1",
        output->qconfig->model->modules[module].about.name, mlc_mode_of(output->qconfig)->name);
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    struct mlc_matrix matrix = matrix_of(output, module);
    return mlc_matrix_read(&matrix, first_row, rows, values, error);
}

const struct container mlc_container = {
    .name = "mlc",
    .default_scheme = "q4f16_1",
    .usual_schemes = mlc_usual_schemes,
    .reads_as_grid = true,
    .decoder_only = true,
    .parse_scheme = mlc_parse_scheme,
    .name_scheme = mlc_name_scheme,
    .accepts = mlc_accepts,
    .accepts_all = mlc_accepts_all,
    .ties_head = mlc_ties_head,
    .review = mlc_review,
    .module_bytes = module_bytes,
    .measure = mlc_measure,
    .lay_out = mlc_lay_out,
    .list_tensors = mlc_list_tensors,
    .write_frame = write_frame,
    .write_rows = write_rows,
    .write_rest = write_rest,
    .read_rows = read_rows,
};
