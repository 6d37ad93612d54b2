#include "engine/formats/mlx/container.h"

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/observer.h"
#include "engine/base/string.h"
#include "engine/formats/hf/sharding.h"
#include "engine/formats/hf/side_files.h"
#include "engine/formats/mlx/config.h"
#include "engine/formats/mlx/limits.h"
#include "engine/formats/mlx/parameters.h"
#include "engine/formats/mlx/schemes.h"
#include "engine/formats/repack.h"

_Static_assert((int)MLX_MOST_TENSORS <= (int)MODULE_MAX_PIECES, "each tensor is a piece");
_Static_assert((int)WEIGHT_NAME_SIZE <= (int)ITEM_NAME_SIZE, "items are named by mlx_name");

enum { COPIED_FLOATS = 1 << 17 };

json_t *mlx_quantization(const json_t *config)
{
    json_t *section = json_member(config, "quantization");
    return json_member(section, "bits") && json_member(section, "group_size") ? section : NULL;
}

/* ---- The layout. An item is a parameter, and its index the cursor that leads to it. ---- */

static bool next_item(const struct qconfig *qconfig, int *at, char *name,
                      struct inventory_item *item)
{
    struct mlx_parameter parameter;
    item->index = *at;
    if (!mlx_next_parameter(qconfig->model, at, &parameter))
        return false;
    mlx_name(qconfig->model, &parameter, mlx_family_of(qconfig->model)->traits & MLX_NESTED, name);
    item->name = name;
    item->parameters = parameter.parts * parameter.rows * parameter.columns;
    item->tensor_count =
        mlx_tensors(&parameter, mlx_storage_in(qconfig, &parameter), item->tensors);
    return true;
}

static const struct item_list ITEMS = {"mlx", next_item};

static struct mlx_parameter parameter_at(const struct qconfig *qconfig, const struct tour *tour)
{
    struct mlx_parameter parameter = {0};
    mlx_next_parameter(qconfig->model, &(int){tour->item.index}, &parameter);
    return parameter;
}

/* Without `files`, only its offsets are known. */
static struct mlx_matrix part_at(const struct qconfig *qconfig, const struct tour *tour,
                                 const struct file *files, const struct mlx_parameter *parameter,
                                 int part)
{
    struct position starts[MLX_MOST_TENSORS] = {0};
    for (int i = 0; i < tour->item.tensor_count; i++)
        starts[i] = (struct position){files ? &files[tour->shard] : NULL, tour->offsets[i]};
    return mlx_part(parameter, mlx_storage_in(qconfig, parameter), starts, part);
}

static int64_t module_bytes(const struct quench_model *model, int module,
                            const struct scheme *scheme)
{
    const struct quench_module *about = &model->modules[module].about;
    struct mlx_storage storage = mlx_storage_of(model, scheme);
    int64_t bytes = 0;
    if (about->extra || (about->tied && mlx_ties_head(model)))
        return 0;
    for (int piece = 0; piece < mlx_piece_count(storage); piece++)
        bytes += about->rows * mlx_row_bytes(storage, about->columns, piece);
    return bytes;
}

/* MXFP4 that holds the publisher's own values, in no more bytes, beats the base scheme. */
static struct scheme base_type(const struct qconfig *qconfig, int module, const struct scheme *base,
                               bool informed)
{
    (void)informed;
    const struct quench_model *model = qconfig->model;
    struct scheme own = {"MXFP4", .grid = GRID_MXFP4};
    return repack_fate(&mlx_container, model, module, &own) == REPACK_LOSSLESS &&
                   module_bytes(model, module, &own) <= module_bytes(model, module, base)
               ? own
               : *base;
}

static struct layout_totals measure(const struct qconfig *qconfig)
{
    return sharding_measure_list(qconfig, &ITEMS);
}

static void list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit, void *context)
{
    sharding_visit_list(qconfig, &ITEMS, visit, context);
}

static enum quench_status lay_out(const struct qconfig *qconfig, struct layout *layout,
                                  struct quench_error *error)
{
    TRY(sharding_lay_out_list(qconfig, &ITEMS, layout, error));
    for (struct tour tour = tour_start(qconfig, layout); tour_next(&tour);) {
        struct mlx_parameter parameter = parameter_at(qconfig, &tour);
        for (int part = 0; mlx_storage_in(qconfig, &parameter).bits && part < parameter.parts;
             part++) {
            struct mlx_matrix matrix = part_at(qconfig, &tour, NULL, &parameter, part);
            struct placement *placement = &layout->modules[mlx_module(&parameter, part)];
            *placement = (struct placement){tour.shard, .piece_count = tour.item.tensor_count};
            for (int i = 0; i < placement->piece_count; i++)
                placement->pieces[i] = (struct piece){matrix.pieces[i].offset,
                                                      tour.item.tensors[i].bytes / parameter.parts};
        }
    }
    return QUENCH_OK;
}

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    TRY(sharding_write_headers(output, error));
    json_t *source = NULL, *config = NULL;
    char *path = string_format("%s/config.json", output->folder);
    enum quench_status status =
        path ? side_files_config(output, &source, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = mlx_config_make(output->qconfig, source, &config, error);
    if (status == QUENCH_OK)
        status = json_file_save(path, config, error);
    json_decref(source);
    json_decref(config);
    free(path);
    return status;
}

/* ---- All that is not quantized ---- */

struct copier {
    const struct output *output;
    const struct quench_observer *observer;
    float *values;
    int64_t capacity, done, total; /* the last two in bytes */
};

static enum quench_status read_source(const struct quench_model *model,
                                      const struct mlx_parameter *parameter, int part, int64_t row,
                                      int64_t rows, float *values, struct quench_error *error)
{
    int index = mlx_module(parameter, part);
    if (parameter->kind == MLX_MATRIX)
        return weights_read_f32_rows(&model->weights, index, row, rows, values, error);
    if (parameter->kind == MLX_BIAS)
        return weights_read_floats(&model->weights, model->modules[index].bias,
                                   model->modules[index].first_row + row, values, rows, error);
    TRY(weights_read_floats(&model->weights, index, row, values, rows, error));
    for (int64_t i = 0; parameter->offset != 0 && i < rows; i++)
        values[i] += parameter->offset;
    return QUENCH_OK;
}

static enum quench_status copy_part(struct copier *copier, const struct tour *tour,
                                    const struct mlx_parameter *parameter, int part,
                                    struct quench_error *error)
{
    const struct qconfig *qconfig = copier->output->qconfig;
    struct mlx_matrix to = part_at(qconfig, tour, copier->output->files, parameter, part);
    int64_t batch = max64(COPIED_FLOATS / to.columns, 1);
    if (!RESERVE(copier->values, copier->capacity, batch * to.columns))
        return FAIL_MEMORY(error);
    for (int64_t row = 0; row < parameter->rows; row += batch) {
        int64_t rows = min64(batch, parameter->rows - row);
        TRY(read_source(qconfig->model, parameter, part, row, rows, copier->values, error));
        if (!floats_fit(copier->values, to.storage.type, rows * to.columns))
            return FAIL_INPUT(error,
                              "%s%s has a value that is not finite as %s: if the checkpoint is "
                              "damaged, fetch it again",
                              tour->item.name, tour->item.tensors->suffix,
                              tensor_type_name(tour->item.tensors->type));
        TRY(mlx_matrix_write_floats(&to, row, rows, copier->values, error));
        copier->done += rows * mlx_row_bytes(to.storage, to.columns, MLX_WEIGHT);
        TRY(observer_tell(copier->observer, "copying", copier->done, copier->total, error));
    }
    return QUENCH_OK;
}

static enum quench_status copy_all(struct copier *copier, struct quench_error *error)
{
    const struct qconfig *qconfig = copier->output->qconfig;
    const struct layout *layout = &copier->output->layout;
    for (struct tour tour = tour_start(qconfig, layout); tour_next(&tour);)
        copier->total += tour.item.tensors->type == TENSOR_U32 ? 0 : item_bytes(&tour.item);
    for (struct tour tour = tour_start(qconfig, layout); tour_next(&tour);) {
        struct mlx_parameter parameter = parameter_at(qconfig, &tour);
        for (int part = 0; tour.item.tensors->type != TENSOR_U32 && part < parameter.parts; part++)
            TRY(copy_part(copier, &tour, &parameter, part, error));
    }
    return QUENCH_OK;
}

static enum quench_status write_rest(const struct output *output,
                                     const struct quench_observer *observer,
                                     struct quench_error *error)
{
    struct copier copier = {output, .observer = observer};
    enum quench_status status = copy_all(&copier, error);
    free(copier.values);
    return status;
}

/* ---- Rows ---- */

static struct mlx_matrix matrix_of(const struct output *output, int module)
{
    const struct quench_model *model = output->qconfig->model;
    struct mlx_matrix matrix = {mlx_storage_of(model, qconfig_scheme(output->qconfig, module)),
                                .columns = model->modules[module].about.columns};
    int count = output->layout.modules[module].piece_count;
    matrix.halves = count / mlx_piece_count(matrix.storage);
    for (int i = 0; i < count; i++)
        matrix.pieces[i] = sharding_piece(output, module, i);
    return matrix;
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    struct mlx_matrix matrix = matrix_of(output, module);
    TRY(sharding_check_scales(output, module, rows, matrix.storage.type, error));
    TRY(sharding_check_scales(output, module,
                              &(struct quantized_rows){.rows = rows->rows, .scales = rows->zeros},
                              matrix.storage.type, error));
    return mlx_matrix_write(&matrix, rows, error);
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    struct mlx_matrix matrix = matrix_of(output, module);
    return mlx_matrix_read(&matrix, first_row, rows, values, error);
}

const struct container mlx_container = {
    .name = "mlx",
    .hub_library = "mlx",
    .default_scheme = "W4A16",
    .usual_schemes = mlx_usual_schemes,
    .reads_as_grid = true,
    .usual_group = 64,
    .decoder_only = true,
    .parse_scheme = mlx_parse_scheme,
    .name_scheme = mlx_name_scheme,
    .accepts = mlx_accepts,
    .spares = mlx_spares,
    .mix_type = base_type,
    .ties_head = mlx_ties_head,
    .review = mlx_review,
    .module_bytes = module_bytes,
    .measure = measure,
    .list_tensors = list_tensors,
    .lay_out = lay_out,
    .free_details = sharding_free_details,
    .write_frame = write_frame,
    .write_rows = write_rows,
    .write_rest = write_rest,
    .read_rows = read_rows,
};
