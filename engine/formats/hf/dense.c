#include "engine/formats/hf/dense.h"

#include "engine/base/memory.h"
#include "engine/formats/hf/copying.h"
#include "engine/formats/hf/groups.h"
#include "engine/formats/hf/sharding.h"
#include "engine/formats/hf/side_files.h"
#include "engine/formats/integer_scheme.h"

static int64_t module_bytes(const struct quench_model *model, int module,
                            const struct scheme *scheme)
{
    return inventory_module_bytes(model, module, scheme, NULL);
}

/* A module is checked, reused and sent between ranks as one stretch of the file, which is its
 * alone. */
static enum quench_status accepts(const struct quench_model *model, int module,
                                  const struct scheme *scheme, struct quench_error *error)
{
    const struct module *source = &model->modules[module];
    const struct tensor *tensor = &model->checkpoint.tensors[source->tensor];
    if (source->transposed && source->about.rows != tensor->shape[tensor->rank - 1])
        return FAIL_INPUT(
            error,
            "%s shares the rows of a transposed tensor, which the dense format cannot rewrite: "
            "choose another format, or save the model again with save_pretrained",
            source->about.name);
    return integer_accepts(model, module, scheme, error);
}

static struct layout_totals measure(const struct qconfig *qconfig)
{
    return sharding_measure(qconfig, NULL);
}

static void list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit, void *context)
{
    inventory_list_tensors(qconfig, NULL, visit, context);
}

static enum quench_status lay_out(const struct qconfig *qconfig, struct layout *layout,
                                  struct quench_error *error)
{
    const struct quench_model *model = qconfig->model;
    *layout = (struct layout){0};
    for (int i = 0; i < model->info.module_count; i++) {
        int tensor = model->modules[i].tensor, first = model->uses[tensor].first_module;
        if ((qconfig->modules[i].action == QUENCH_DROP) !=
            (qconfig->modules[first].action == QUENCH_DROP))
            return FAIL_INPUT(error,
                              "the dense format cannot drop a part of %s: drop all of its modules "
                              "or none",
                              model->checkpoint.tensors[tensor].name);
    }
    return sharding_lay_out(qconfig, NULL, SHARD_BYTES, layout, error);
}

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    TRY(sharding_write_headers(output, error));
    return side_files_write(output, NULL, error);
}

static struct plain_matrix matrix_of(const struct output *output, int module)
{
    const struct quench_model *model = output->qconfig->model;
    const struct placement *placement = &output->layout.modules[module];
    enum element type = ELEMENT_F32;
    tensor_type_element(written_type(model, model->modules[module].tensor), &type);
    struct plain_matrix matrix = plain_inside(model, module, (struct position){0}, type);
    matrix.start = (struct position){&output->files[placement->file], placement->pieces[0].offset};
    return matrix;
}

/* Rows `first` onward of `rows`, through `values`. */
static enum quench_status write_batch(const struct output *output, int module,
                                      const struct quantized_rows *rows, int64_t first,
                                      int64_t count, float *values, struct quench_error *error)
{
    const struct grid *grid = &qconfig_scheme(output->qconfig, module)->grid;
    struct plain_matrix matrix = matrix_of(output, module);
    int64_t columns = matrix.columns, groups = grid_group_count(grid, columns);
    struct grouping grouping = {columns, grid_group_size(grid, columns), NULL};
    for (int64_t row = first; row < first + count; row++)
        grouping_decode_row(&grouping, values + (row - first) * columns,
                            rows->codes + row * columns, rows->scales + row * groups,
                            rows->zeros + row * groups);
    if (!floats_fit(values, matrix.type, count * columns))
        return FAIL_INPUT(error,
                          "%s decodes to a weight that is not finite as %s: check its weights, or "
                          "ignore it",
                          output->qconfig->model->modules[module].about.name,
                          tensor_type_name(element_tensor_type(matrix.type)));
    return plain_write_rows(&matrix, rows->first_row + first, count, values, error);
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    int64_t columns = output->qconfig->model->modules[module].about.columns;
    int64_t batch = min64(plain_batch_rows(columns), rows->rows);
    float *values = NEW(float, batch *columns);
    enum quench_status status = values ? QUENCH_OK : FAIL_MEMORY(error);
    for (int64_t row = 0; status == QUENCH_OK && row < rows->rows; row += batch)
        status =
            write_batch(output, module, rows, row, min64(rows->rows - row, batch), values, error);
    free(values);
    return status;
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    struct plain_matrix matrix = matrix_of(output, module);
    enum element type;
    TRY(plain_read_rows(&matrix, first_row, rows, values, &type, error));
    floats_widen(values, type, rows * matrix.columns);
    return QUENCH_OK;
}

const struct container dense_container = {
    .name = "dense",
    .default_scheme = "W4A16",
    .usual_schemes = integer_usual_schemes,
    .decoded = true,
    .parse_scheme = integer_parse_scheme,
    .name_scheme = integer_name_scheme,
    .accepts = accepts,
    .module_bytes = module_bytes,
    .measure = measure,
    .lay_out = lay_out,
    .free_details = sharding_free_details,
    .list_tensors = list_tensors,
    .write_frame = write_frame,
    .write_rows = write_rows,
    .write_rest = copy_unquantized,
    .read_rows = read_rows,
};
