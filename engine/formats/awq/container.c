#include "engine/formats/awq/container.h"

#include <inttypes.h>
#include <strings.h>

#include "engine/formats/hf/dynamic.h"
#include "engine/formats/hf/qweight.h"
#include "engine/formats/hf/sharding.h"
#include "engine/formats/hf/targets.h"
#include "engine/formats/integer_scheme.h"

enum { BITS = 4, WORD_ROWS = 8, LARGEST_GROUP = 128 };

/* A word holds eight rows of a column: the even ones, then the odd. */
static struct spot interleaved(int place)
{
    return (struct spot){place / 8 * 8 + place % 4 * 2 + place % 8 / 4, 0};
}

static const struct pack_order pack_order = {1, interleaved};
static const struct qweight_style style = {&pack_order, &pack_order, false, false};

/* ---- Schemes ---- */

static const char *const usual_schemes[] = {"W4A16-asym", NULL};

static enum quench_status name_scheme(struct scheme *scheme, struct quench_error *error)
{
    if (scheme->grid.bits != BITS)
        return FAIL_INPUT(
            error, "the awq format cannot store %d-bit weights: use 4 bits, or --format gptq",
            scheme->grid.bits);
    scheme->grid.scale_type = ELEMENT_F16;
    TRY(integer_require_usual_group(scheme, "awq", LARGEST_GROUP, error));
    return integer_name_scheme(scheme, error);
}

static enum quench_status parse_scheme(const struct quench_model *model, const char *text,
                                       struct scheme *scheme, struct quench_error *error)
{
    TRY(integer_parse_scheme(model, text, scheme, error));
    return name_scheme(scheme, error);
}

static enum quench_status accepts(const struct quench_model *model, int module,
                                  const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    TRY(integer_require_inner(about, "awq", error));
    if (about->rows % WORD_ROWS != 0)
        return FAIL_INPUT(error,
                          "%s has %" PRId64 " rows, and the awq format needs a multiple of %d: "
                          "ignore it, or use --format compressed-tensors",
                          about->name, about->rows, WORD_ROWS);
    return integer_accepts(model, module, scheme, error);
}

static enum quench_status accepts_all(const struct qconfig *qconfig, struct quench_error *error)
{
    return integer_require_one_group(qconfig, "awq", error);
}

/* ---- Writing ---- */

static int packing(const struct quench_module *module, const struct scheme *scheme,
                   struct stored_tensor *tensors)
{
    return qweight_packing(&style, module, &scheme->grid, tensors);
}

DEFINE_SHARDED_LAYOUT(packing)

/* GPTQModel takes no notice of modules_to_not_convert, and the others none of `dynamic`. */
static json_t *make_config(const struct output *output, int leading)
{
    const struct qconfig *qconfig = output->qconfig;
    json_t *config =
        json_pack("{s:s, s:i, s:I, s:b, s:s, s:o}", "quant_method", "awq", "bits", BITS,
                  "group_size", dynamic_group_size(&qconfig->schemes[leading].grid), "zero_point",
                  true, "version", "gemm", "modules_to_not_convert", targets_kept_names(qconfig));
    return dynamic_add(config, qconfig, leading);
}

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    return sharding_write_frame(output, make_config, NULL, error);
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    return qweight_write_rows(&style, output, module, rows, error);
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    return qweight_read_rows(&style, output, module, first_row, rows, values, error);
}

const struct container awq_container = {
    .name = "awq",
    .default_scheme = "W4A16-asym",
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
    static const char *const keys[] = {"version", "format", "checkpoint_format"};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        const char *layout = json_string_value(json_object_get(folder->quantization, keys[i]));
        if (layout && strcasecmp(layout, "gemm") != 0)
            return FAIL_INPUT(error, "%s has AWQ's \"%s\" layout, and quench reads only gemm",
                              folder->path, layout);
    }
    const json_t *bits = json_object_get(folder->quantization, "bits");
    if (bits && json_integer_value(bits) != BITS)
        return FAIL_INPUT(error, "%s is not 4-bit AWQ, and quench reads no other", folder->path);
    return QUENCH_OK;
}

static enum quench_status find(const struct packed_folder *folder, int tensor,
                               struct found_matrix *found, struct quench_error *error)
{
    TRY(qweight_find(&style, folder, tensor, found, error));
    return packed_require(
        folder, tensor, found->packed.tensors[0] == NONE || found->scheme.grid.bits == BITS, error);
}

static enum quench_status read_packed(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      struct packed_request request, struct quench_error *error)
{
    return qweight_read_packed(&style, folder, packed, request, error);
}

static enum quench_status predict(const struct packed_folder *folder,
                                  const struct quench_module *module, struct stored_tensor *tensors,
                                  int *count, struct quench_error *error)
{
    (void)error;
    *count = qweight_predict(&style, folder, module, tensors);
    return QUENCH_OK;
}

const struct unpacking awq_unpacking = {
    .methods = "awq",
    .read_config = read_config,
    .find = find,
    .read = read_packed,
    .predict = predict,
};
