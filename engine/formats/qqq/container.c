#include "engine/formats/qqq/container.h"

#include <inttypes.h>

#include "engine/formats/hf/dynamic.h"
#include "engine/formats/hf/sharding.h"
#include "engine/formats/integer_scheme.h"
#include "engine/formats/qqq/matrix.h"

enum { BITS = 4, GROUP = 128, LINE_COLUMNS = 16, TILE = 64 };
enum { CODES, CHANNEL_SCALES, GROUP_SCALES };

/* ---- Schemes ---- */

static const char *const usual_schemes[] = {"W4A8-channel", "W4A8-g128", NULL};

static enum quench_status name_scheme(struct scheme *scheme, struct quench_error *error)
{
    int64_t group = scheme->grid.group == GROUP_AUTOMATIC ? GROUP : scheme->grid.group;
    if (scheme->grid.bits != BITS || !scheme->grid.symmetric || (group != 0 && group != GROUP))
        return FAIL_INPUT(error,
                          "the qqq format holds only W4A8-g128 and W4A8-channel: choose one, "
                          "or use --format compressed-tensors for other widths and groups");
    scheme->grid = group ? (struct grid)GRID_QQQ_GROUP(GROUP) : (struct grid)GRID_QQQ_CHANNEL;
    scheme->inputs.kind = INPUTS_BALANCED;
    scheme->packed = false;
    return integer_name_scheme(scheme, error);
}

static enum quench_status parse_scheme(const struct quench_model *model, const char *text,
                                       struct scheme *scheme, struct quench_error *error)
{
    if (!integer_scheme_read(model, text, scheme) || scheme->inputs.kind == INPUTS_KEPT)
        return FAIL_INPUT(
            error, "the qqq format has no scheme \"%s\": use W4A8-g128 or W4A8-channel", text);
    return name_scheme(scheme, error);
}

static enum quench_status accepts(const struct quench_model *model, int module,
                                  const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    TRY(integer_require_inner(about, "qqq", error));
    if (about->rows % TILE != 0 || about->columns % TILE != 0)
        return FAIL_INPUT(error,
                          "%s is %" PRId64 " by %" PRId64 ", and the qqq format needs multiples of "
                          "%d: ignore it, or use --format compressed-tensors --scheme W4A8",
                          about->name, about->rows, about->columns, TILE);
    if (about->columns % grid_group_size(&scheme->grid, about->columns) != 0)
        return FAIL_INPUT(error,
                          "%s is %" PRId64 " wide, which groups of %d do not divide: use --scheme "
                          "W4A8-channel, or --format compressed-tensors --scheme W4A8-g64",
                          about->name, about->columns, GROUP);
    return QUENCH_OK;
}

static enum quench_status accepts_all(const struct qconfig *qconfig, struct quench_error *error)
{
    return integer_require_one_group(qconfig, "qqq", error);
}

/* ---- Writing ---- */

/* Loaders take a module that is one group wide as one without groups, whatever the config says. */
static int packing(const struct quench_module *module, const struct scheme *scheme,
                   struct stored_tensor *tensors)
{
    int64_t groups = grid_group_count(&scheme->grid, module->columns);
    tensors[CODES] =
        stored_matrix(".B", TENSOR_I32, module->columns / LINE_COLUMNS, 2 * module->rows);
    tensors[CHANNEL_SCALES] = stored_matrix(".s_channel", TENSOR_F32, 1, module->rows);
    tensors[GROUP_SCALES] = stored_matrix(".s_group", TENSOR_F16, groups, module->rows);
    return GROUP_SCALES + (groups > 1);
}

DEFINE_SHARDED_LAYOUT(packing)

/* QQQ's own loader reads `wbits`, and GPTQModel the keys after `group_size`. */
static json_t *make_config(const struct output *output, int leading)
{
    const struct qconfig *qconfig = output->qconfig;
    json_t *config =
        json_pack("{s:s, s:i, s:I, s:s, s:b, s:b}", "quant_method", "qqq", "wbits", BITS,
                  "group_size", dynamic_group_size(&qconfig->schemes[leading].grid),
                  "checkpoint_format", "qqq", "sym", true, "desc_act", false);
    return dynamic_add(config, qconfig, leading);
}

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    return sharding_write_frame(output, make_config, NULL, error);
}

static struct qqq_matrix matrix_of(const struct output *output, int module)
{
    const struct quench_module *about = &output->qconfig->model->modules[module].about;
    const struct grid *grid = &qconfig_scheme(output->qconfig, module)->grid;
    return (struct qqq_matrix){.rows = about->rows,
                               .columns = about->columns,
                               .groups = grid_group_count(grid, about->columns),
                               .codes = sharding_piece(output, module, CODES),
                               .channel_scales = sharding_piece(output, module, CHANNEL_SCALES),
                               .group_scales = sharding_piece(output, module, GROUP_SCALES)};
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    struct qqq_matrix matrix = matrix_of(output, module);
    TRY(sharding_check_scales(output, module, rows, ELEMENT_F32, error));
    return qqq_write_rows(&matrix, rows, error);
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    struct qqq_matrix matrix = matrix_of(output, module);
    return qqq_read_rows(&matrix, first_row, rows, values, error);
}

const struct container qqq_container = {
    .name = "qqq",
    .default_scheme = "W4A8",
    .usual_schemes = usual_schemes,
    .reads_as_grid = true,
    .parse_scheme = parse_scheme,
    .name_scheme = name_scheme,
    .accepts = accepts,
    .accepts_all = accepts_all,
    .write_frame = write_frame,
    .write_rows = write_rows,
    .read_rows = read_rows,
    SHARDED_MEMBERS,
};

/* ---- Reading ---- */

static enum quench_status read_config(struct packed_folder *folder, struct quench_error *error)
{
    return packed_refuse_rotation(folder, "rotation", error);
}

static enum quench_status require_shape(const struct packed_folder *folder, int tensor,
                                        enum tensor_type type, int64_t rows, int64_t columns,
                                        struct quench_error *error)
{
    const struct tensor *found = packed_piece(folder, tensor);
    return packed_require(folder, tensor,
                          found->type == type && tensor_has_shape(found, rows, columns), error);
}

static enum quench_status find(const struct packed_folder *folder, int tensor,
                               struct found_matrix *found, struct quench_error *error)
{
    if (!packed_take_codes(folder, tensor, ".B", found))
        return QUENCH_OK;
    int *tensors = found->packed.tensors;
    int64_t rows = found->packed.rows = packed_piece(folder, tensor)->shape[1] / 2;
    int64_t columns = found->packed.columns = packed_piece(folder, tensor)->shape[0] * LINE_COLUMNS;
    found->scheme = (struct source_scheme){"QQQ", .grid.bits = BITS};
    TRY(packed_require(folder, tensor, rows % TILE == 0 && columns % TILE == 0, error));
    TRY(require_shape(folder, tensor, TENSOR_I32, columns / LINE_COLUMNS, 2 * rows, error));
    TRY(packed_need(folder, found, CHANNEL_SCALES, ".s_channel", error));
    TRY(require_shape(folder, tensors[CHANNEL_SCALES], TENSOR_F32, 1, rows, error));

    int scales = packed_find(folder, tensor, found->stem, ".s_group");
    if (scales == NONE || packed_piece(folder, scales)->bytes == 0)
        return QUENCH_OK;
    tensors[GROUP_SCALES] = scales;
    TRY(packed_require(folder, scales, columns % GROUP == 0, error));
    return require_shape(folder, scales, TENSOR_F16, columns / GROUP, rows, error);
}

static enum quench_status read_packed(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      struct packed_request request, struct quench_error *error)
{
    (void)folder;
    struct qqq_matrix matrix = {
        .rows = packed->rows,
        .columns = packed->columns,
        .groups = packed->tensors[GROUP_SCALES] == NONE ? 1 : packed->columns / GROUP,
        .codes = request.pieces[CODES],
        .channel_scales = request.pieces[CHANNEL_SCALES],
        .group_scales = request.pieces[GROUP_SCALES]};
    return qqq_read_rows(&matrix, request.first_row, request.rows, request.values, error);
}

const struct unpacking qqq_unpacking = {
    .methods = "qqq",
    .has_settings = true,
    .inputs = INPUTS_BALANCED,
    .read_config = read_config,
    .find = find,
    .read = read_packed,
};
