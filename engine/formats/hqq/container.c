#include "engine/formats/hqq/container.h"

#include <string.h>

#include "engine/formats/hf/copying.h"
#include "engine/formats/hf/sharding.h"
#include "engine/formats/hf/side_files.h"
#include "engine/formats/hqq/config.h"
#include "engine/formats/hqq/scheme.h"

enum { PIECE_CODES, PIECE_SCALES, PIECE_ZEROS, PIECE_COUNT };

/* ---- Settings, each of which hqq stores as a small tensor ---- */

struct setting {
    const char *suffix;
    enum tensor_type type;
    int64_t numbers[2]; /* a scalar, or with TENSOR_I64 a pair */
    const char *text;
};

enum { SETTING_COUNT = 16 };

struct settings {
    struct setting list[SETTING_COUNT];
};

static struct settings settings_of(const struct quench_module *module, const struct scheme *scheme)
{
    static const char *const packings[] = {
        [1] = "1bit_u8", [2] = "2bit_u8", [3] = "3bit_32", [4] = "4bit_u8", [8] = "8bit_u8"};
    static const char *const types[] = {[ELEMENT_F32] = "torch.float32",
                                        [ELEMENT_BF16] = "torch.bfloat16",
                                        [ELEMENT_F16] = "torch.float16"};
    const struct grid *grid = &scheme->grid;
    return (struct settings){{
        {".shape", TENSOR_I64, .numbers = {module->rows, module->columns}},
        {".nbits", TENSOR_I32, .numbers = {grid->bits}},
        {".group_size", TENSOR_I32, .numbers = {grid_group_size(grid, module->columns)}},
        {".axis", TENSOR_I32, .numbers = {!scheme->strided}},
        {".packing", TENSOR_U8, .text = packings[grid->bits]},
        {".unpack_view_dtype", TENSOR_U8, .text = grid->bits == 3 ? "torch.int32" : "torch.uint8"},
        {".compute_dtype", TENSOR_U8, .text = types[grid->scale_type]},
        {".view_as_float", TENSOR_U8, .numbers = {false}},
        {".quant_scale", TENSOR_U8, .numbers = {false}},
        {".quant_zero", TENSOR_U8, .numbers = {false}},
        {".offload_meta", TENSOR_U8, .numbers = {false}},
        {".encoded_state_dict", TENSOR_U8, .numbers = {true}},
        {".stores_quant_config", TENSOR_U8, .numbers = {true}},
        {".channel_wise", TENSOR_U8, .numbers = {true}},
        {".optimize", TENSOR_U8, .numbers = {true}},
        {".round_zero", TENSOR_U8, .numbers = {false}},
    }};
}

static struct stored_tensor stored_setting(const struct setting *setting)
{
    int64_t length = setting->text ? (int64_t)strlen(setting->text) : 0;
    length = setting->type == TENSOR_I64 ? 2 : length;
    struct stored_tensor tensor =
        stored_matrix(setting->suffix, setting->type, 0, max64(length, 1));
    tensor.rank = length > 0;
    tensor.constant = true;
    return tensor;
}

static enum quench_status write_settings(const struct output *output, const struct tour *tour,
                                         struct quench_error *error)
{
    int module = tour->item.index;
    struct settings settings = settings_of(&output->qconfig->model->modules[module].about,
                                           qconfig_scheme(output->qconfig, module));
    for (int i = 0; i < SETTING_COUNT; i++) {
        const struct setting *setting = &settings.list[i];
        const void *bytes = setting->text ? (const void *)setting->text : setting->numbers;
        TRY(file_write(&output->files[tour->shard], tour->offsets[PIECE_COUNT + i], bytes,
                       tour->item.tensors[PIECE_COUNT + i].bytes, error));
    }
    return QUENCH_OK;
}

/* ---- The layout ---- */

static int packing(const struct quench_module *module, const struct scheme *scheme,
                   struct stored_tensor *tensors)
{
    struct slab_matrix matrix = hqq_matrix(module, scheme);
    struct slabs slabs = slabs_of(&matrix);
    enum tensor_type type = element_tensor_type(matrix.scale_type);
    int64_t rows = matrix.strided ? 1 : matrix.groups, columns = matrix.groups / rows;
    tensors[PIECE_CODES] = stored_matrix(".W_q", slabs.word_bytes == 1 ? TENSOR_U8 : TENSOR_I32,
                                         slabs.rows, slabs.columns);
    tensors[PIECE_SCALES] = stored_matrix(".scale", type, rows, columns);
    tensors[PIECE_ZEROS] = stored_matrix(".zero", type, rows, columns);
    struct settings settings = settings_of(module, scheme);
    for (int i = 0; i < SETTING_COUNT; i++)
        tensors[PIECE_COUNT + i] = stored_setting(&settings.list[i]);
    return PIECE_COUNT + SETTING_COUNT;
}

static int64_t module_bytes(const struct quench_model *model, int module,
                            const struct scheme *scheme)
{
    return inventory_module_bytes(model, module, scheme, packing);
}

static struct layout_totals measure(const struct qconfig *qconfig)
{
    struct layout_totals totals = sharding_measure(qconfig, packing);
    totals.table_bytes += hqq_config_bytes(qconfig);
    return totals;
}

static void list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit, void *context)
{
    inventory_list_tensors(qconfig, packing, visit, context);
}

static enum quench_status lay_out(const struct qconfig *qconfig, struct layout *layout,
                                  struct quench_error *error)
{
    return sharding_lay_out(qconfig, packing, SHARD_BYTES, layout, error);
}

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    TRY(sharding_write_headers(output, error));
    json_t *config = hqq_config(output->qconfig);
    enum quench_status status =
        config ? side_files_write(output, config, error) : FAIL_MEMORY(error);
    json_decref(config);
    return status;
}

static enum quench_status write_rest(const struct output *output,
                                     const struct quench_observer *observer,
                                     struct quench_error *error)
{
    for (struct tour tour = tour_start(output->qconfig, &output->layout); tour_next(&tour);)
        if (tour.item.kind == ITEM_PACKED)
            TRY(write_settings(output, &tour, error));
    return copy_unquantized(output, observer, error);
}

/* ---- Rows ---- */

static struct slab_matrix matrix_of(const struct output *output, int module)
{
    const struct placement *placement = &output->layout.modules[module];
    const struct file *file = &output->files[placement->file];
    struct slab_matrix matrix = hqq_matrix(&output->qconfig->model->modules[module].about,
                                           qconfig_scheme(output->qconfig, module));
    matrix.codes = (struct position){file, placement->pieces[PIECE_CODES].offset};
    matrix.scales = (struct position){file, placement->pieces[PIECE_SCALES].offset};
    matrix.zeros = (struct position){file, placement->pieces[PIECE_ZEROS].offset};
    return matrix;
}

static enum quench_status write_groups(const struct output *output, int module,
                                       const struct quantized_rows *groups,
                                       struct quench_error *error)
{
    struct slab_matrix matrix = matrix_of(output, module);
    if (floats_fit(groups->scales, matrix.scale_type, groups->rows) &&
        floats_fit(groups->zeros, matrix.zero_type, groups->rows))
        return slabs_write(&matrix, groups, error);
    return FAIL_INPUT(
        error, "%s has a scale or zero that is not finite as %s: check its weights, or ignore it",
        output->qconfig->model->modules[module].about.name,
        tensor_type_name(element_tensor_type(matrix.scale_type)));
}

/* Rows come only for schemes whose groups are runs of a row's columns. */
static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    int64_t in_row = grid_group_count(&qconfig_scheme(output->qconfig, module)->grid,
                                      output->qconfig->model->modules[module].about.columns);
    struct quantized_rows groups = *rows;
    groups.first_row *= in_row;
    groups.rows *= in_row;
    return write_groups(output, module, &groups, error);
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    struct slab_matrix matrix = matrix_of(output, module);
    int64_t columns = output->qconfig->model->modules[module].about.columns;
    return slabs_read(&matrix, first_row * columns, rows * columns, values, error);
}

const struct container hqq_container = {
    .name = "hqq",
    .default_scheme = "W4A16",
    .usual_schemes = hqq_usual_schemes,
    .parse_scheme = hqq_parse_scheme,
    .name_scheme = hqq_name_scheme,
    .accepts = hqq_accepts,
    .review = hqq_review,
    .module_bytes = module_bytes,
    .measure = measure,
    .lay_out = lay_out,
    .free_details = sharding_free_details,
    .list_tensors = list_tensors,
    .write_frame = write_frame,
    .write_rows = write_rows,
    .write_groups = write_groups,
    .write_rest = write_rest,
    .read_rows = read_rows,
};
