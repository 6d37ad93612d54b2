#include "engine/formats/gptq/container.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/string.h"
#include "engine/formats/hf/dynamic.h"
#include "engine/formats/hf/qweight.h"
#include "engine/formats/hf/sharding.h"
#include "engine/formats/hf/targets.h"
#include "engine/formats/integer_scheme.h"

enum { LARGEST_GROUP = 1024 };

static struct spot in_order(int place)
{
    return (struct spot){place, 0};
}

static const struct pack_order zeros_pack_order = {1, in_order};
static const struct qweight_style version_1 = {NULL, &zeros_pack_order, true, true};
static const struct qweight_style version_2 = {NULL, &zeros_pack_order, false, true};

/* ---- Schemes ---- */

static enum quench_status name_scheme(struct scheme *scheme, struct quench_error *error)
{
    scheme->grid.scale_type = ELEMENT_F16;
    TRY(integer_require_usual_group(scheme, "gptq", LARGEST_GROUP, error));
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
    int bits = scheme->grid.bits, unit = bits == 3 ? 32 : 32 / bits;
    if (quench_role_is_table(about->role))
        return FAIL_INPUT(error, "the gptq format cannot quantize an embedding: ignore %s",
                          about->name);
    if (about->rows % unit != 0 || about->columns % unit != 0)
        return FAIL_INPUT(error,
                          "%s is %" PRId64 " by %" PRId64 ", and at %d bits the gptq format needs "
                          "multiples of %d: ignore it, or use --format compressed-tensors",
                          about->name, about->rows, about->columns, bits, unit);
    return integer_accepts(model, module, scheme, error);
}

/* Version 1 has no safe way to store a zero of 0. */
static uint64_t edition(const struct qconfig *qconfig)
{
    for (int i = 0; i < qconfig->scheme_count; i++)
        if (!qconfig->schemes[i].grid.symmetric)
            return 2;
    return 1;
}

/* ---- Writing ---- */

static const struct qweight_style *style_of(const struct output *output)
{
    bool second = output->container == &gptq_v2_container || edition(output->qconfig) == 2;
    return second ? &version_2 : &version_1;
}

static int packing(const struct quench_module *module, const struct scheme *scheme,
                   struct stored_tensor *tensors)
{
    return qweight_packing(&version_1, module, &scheme->grid, tensors);
}

DEFINE_SHARDED_LAYOUT(packing)

static bool list_module(json_t *names, const char *name)
{
    static const char whole[] = "gate_up_proj";
    int stem = (int)(strlen(name) - strlen(whole));
    return json_array_append_new(names, json_string(name)) == 0 &&
           (!string_ends_with(name, whole) ||
            (json_array_append_new(names, json_sprintf("%.*sgate_proj", stem, name)) == 0 &&
             json_array_append_new(names, json_sprintf("%.*sup_proj", stem, name)) == 0));
}

/*
 * transformers learns of kept linears only from this list, and vLLM looks in it for names that no
 * tensor has, such as the halves of a gate_up_proj. Takes the config; NULL when memory runs out.
 */
static json_t *list_modules(json_t *config, const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    json_t *names = json_array();
    bool made = config && names, others = false, kept = false, experts = false;
    for (int i = 0; made && i < model->info.module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        if (!qconfig_scheme(qconfig, i)) {
            kept |= module->layer >= 0 && !module->extra;
        } else if (module->expert >= 0) {
            size_t own = json_array_size(names);
            made = targets_add_other_names(names, qconfig, i);
            others |= json_array_size(names) > own;
            experts = true;
        } else {
            others |= module->role == QUENCH_ROLE_GATE_UP;
            made = list_module(names, targets_name_ending(model, module->name));
            size_t own = json_array_size(names);
            made = made && targets_add_other_names(names, qconfig, i);
            others |= json_array_size(names) > own;
        }
    }
    if (made && (others || (kept && !experts)))
        made = json_object_set_new(config, "modules_in_block_to_quantize",
                                   json_pack("[O]", names)) == 0;
    json_decref(names);
    if (made)
        return config;
    json_decref(config);
    return NULL;
}

/*
 * transformers reads no `dynamic`. It stops at codes narrower than the config's, but misreads wider
 * ones, and zeros if the config has none. SGLang reads none for experts, so there theirs must lead.
 */
static int base_scheme(const struct qconfig *qconfig, int leading)
{
    for (int i = 0; i < qconfig->model->info.module_count; i++)
        if (qconfig->model->modules[i].about.expert >= 0 && qconfig_scheme(qconfig, i))
            return leading;
    for (int i = 0; i < qconfig->scheme_count; i++) {
        const struct grid *grid = &qconfig->schemes[i].grid,
                          *base = &qconfig->schemes[leading].grid;
        if (2 * grid->bits + !grid->symmetric > 2 * base->bits + !base->symmetric)
            leading = i;
    }
    return leading;
}

static json_t *make_config(const struct output *output, int leading)
{
    const struct qconfig *qconfig = output->qconfig;
    leading = base_scheme(qconfig, leading);
    const struct grid *grid = &qconfig->schemes[leading].grid;
    /* Columns may be swept in any order, but groups stay runs: to a loader that is no desc_act. */
    json_t *config =
        json_pack("{s:s, s:i, s:I, s:b, s:b, s:s, s:b}", "quant_method", "gptq", "bits", grid->bits,
                  "group_size", dynamic_group_size(grid), "sym", grid->symmetric, "desc_act", false,
                  "checkpoint_format", style_of(output) == &version_1 ? "gptq" : "gptq_v2",
                  "lm_head", qconfig_unties_head(qconfig));
    return dynamic_add(list_modules(config, qconfig), qconfig, leading);
}

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    return sharding_write_frame(output, make_config, "quantize_config.json", error);
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    return qweight_write_rows(style_of(output), output, module, rows, error);
}

static enum quench_status read_rows(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error)
{
    return qweight_read_rows(style_of(output), output, module, first_row, rows, values, error);
}

#define SHARED_MEMBERS                                                                             \
    .default_scheme = "W4A16", .usual_schemes = integer_usual_schemes,                             \
    .parse_scheme = parse_scheme, .name_scheme = name_scheme, .accepts = accepts,                  \
    .write_frame = write_frame, .write_rows = write_rows, .read_rows = read_rows,                  \
    .reads_as_grid = true, SHARDED_MEMBERS

const struct container gptq_container = {
    .name = "gptq", .edition = edition, .wants_groups = true, SHARED_MEMBERS};
const struct container gptq_v2_container = {
    .name = "gptq_v2", .wants_groups = true, SHARED_MEMBERS};

/* ---- Reading ---- */

static const char *stated_format(const struct packed_folder *folder)
{
    const char *format =
        json_string_value(json_object_get(folder->quantization, "checkpoint_format"));
    if (!format)
        format = json_string_value(json_object_get(folder->quantization, "format"));
    if (json_is_true(json_object_get(folder->quantization, "is_marlin_format")))
        return "marlin";
    return format ? format : "gptq";
}

static const struct qweight_style *stated_style(const struct packed_folder *folder)
{
    if (strcmp(stated_format(folder), "gptq") == 0)
        return &version_1;
    return strcmp(stated_format(folder), "gptq_v2") == 0 ? &version_2 : NULL;
}

static enum quench_status read_config(struct packed_folder *folder, struct quench_error *error)
{
    if (!stated_style(folder))
        return FAIL_INPUT(error,
                          "%s has the checkpoint format \"%s\": of GPTQ's formats quench reads "
                          "gptq and gptq_v2",
                          folder->path, stated_format(folder));
    return packed_refuse_rotation(folder, "rotation", error);
}

static enum quench_status find(const struct packed_folder *folder, int tensor,
                               struct found_matrix *found, struct quench_error *error)
{
    return qweight_find(stated_style(folder), folder, tensor, found, error);
}

static enum quench_status read_packed(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      struct packed_request request, struct quench_error *error)
{
    return qweight_read_packed(stated_style(folder), folder, packed, request, error);
}

static enum quench_status predict(const struct packed_folder *folder,
                                  const struct quench_module *module, struct stored_tensor *tensors,
                                  int *count, struct quench_error *error)
{
    (void)error;
    *count = qweight_predict(stated_style(folder), folder, module, tensors);
    return QUENCH_OK;
}

const struct unpacking gptq_unpacking = {
    .methods = "gptq",
    .read_config = read_config,
    .find = find,
    .read = read_packed,
    .predict = predict,
};
