#include "engine/formats/compressed_tensors/config.h"

#include <stdio.h>
#include <string.h>

#include "engine/formats/compressed_tensors/renamed.h"
#include "engine/formats/compressed_tensors/schemes.h"

static json_t *arguments(int bits, bool floating, bool symmetric, const char *strategy,
                         int64_t group, bool dynamic)
{
    return json_pack("{s:i, s:s, s:b, s:s, s:o, s:b, s:n}", "num_bits", bits, "type",
                     floating ? "float" : "int", "symmetric", symmetric, "strategy", strategy,
                     "group_size", group ? json_integer(group) : json_null(), "dynamic", dynamic,
                     "actorder");
}

/* Takes both. NULL if either is. */
static json_t *with(json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *mx_arguments(int bits, int64_t group, bool dynamic)
{
    return with(arguments(bits, true, true, "group", group, dynamic), "scale_dtype",
                json_string("torch.uint8"));
}

static json_t *nvfp4_arguments(int64_t group)
{
    return with(arguments(4, true, true, "tensor_group", group, false), "scale_dtype",
                json_string("torch.float8_e4m3fn"));
}

static json_t *static_fp8_arguments(void)
{
    return arguments(8, true, true, "tensor", 0, false);
}

static json_t *weight_arguments(const struct grid *grid)
{
    if (grid->scaling == SCALING_BLOCK)
        return with(arguments(grid->bits, true, true, "block", 0, false), "block_structure",
                    json_pack("[i, I]", SCALE_ROWS, (json_int_t)grid->group));
    if (grid->scaling == SCALING_E4M3)
        return nvfp4_arguments(grid->group);
    if (grid->scaling == SCALING_POWER)
        return mx_arguments(grid->bits, grid->group, false);
    if (grid->scaling == SCALING_TENSOR)
        return static_fp8_arguments();
    return arguments(grid->bits, grid->kind != GRID_INTEGER, grid->symmetric,
                     grid->group ? "group" : "channel", grid->group, false);
}

static json_t *input_arguments(const struct scheme *scheme)
{
    const struct input_grid *inputs = &scheme->inputs;
    if (inputs->kind == INPUTS_KEPT)
        return json_null();
    if (inputs->kind == INPUTS_NVFP4)
        return with(nvfp4_arguments(inputs->group), "dynamic", json_string("local"));
    if (inputs->kind == INPUTS_MXFP4 || inputs->kind == INPUTS_MXFP8)
        return mx_arguments(input_kind_bits(inputs->kind), inputs->group, true);
    if (scheme->static_inputs)
        return static_fp8_arguments();
    return arguments(8, inputs->kind == INPUTS_E4M3, true, inputs->group ? "group" : "token",
                     inputs->group, true);
}

/* Takes `groups` and `targets`, and adds nothing if that is empty. NULL when memory runs out. */
static json_t *with_group(json_t *groups, const struct scheme *scheme, json_t *targets)
{
    if (targets && json_array_size(targets) == 0) {
        json_decref(targets);
        return groups;
    }
    char name[32];
    snprintf(name, sizeof name, "group_%zu", json_object_size(groups));
    return with(groups, name,
                json_pack("{s:o, s:s, s:o, s:o, s:n}", "targets", targets, "format",
                          compressed_format_name(scheme), "weights",
                          weight_arguments(&scheme->grid), "input_activations",
                          input_arguments(scheme), "output_activations"));
}

struct census {
    bool uniform;  /* there is one scheme, and only modules known to be linears have it */
    bool one_form; /* of codes */
    bool packed_experts;
};

static struct census take_census(const struct qconfig *qconfig, const struct scheme *leading)
{
    struct census census = {true, true, false};
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        enum quench_role role = qconfig->model->modules[i].about.role;
        const struct scheme *scheme = qconfig_scheme(qconfig, i);
        if (!scheme)
            continue;
        census.uniform &= scheme == leading && !quench_role_is_table(role) &&
                          role != QUENCH_ROLE_OTHER && role != QUENCH_ROLE_HEAD;
        census.packed_experts |=
            qconfig->model->modules[i].about.expert >= 0 && compressed_form(scheme) == CODES_PACKED;
        census.one_form &=
            strcmp(compressed_format_name(scheme), compressed_format_name(leading)) == 0;
    }
    return census;
}

bool compressed_targets_class(const struct qconfig *qconfig)
{
    return qconfig->scheme_count == 1 && take_census(qconfig, qconfig->schemes).uniform;
}

/*
 * transformers decodes every routed expert by the first group that mentions experts, so theirs
 * leads. vLLM lets a class name override the names of fused parts, so mixed schemes use none. To
 * the servers a head is no Linear.
 */
json_t *compressed_config(const struct output *output, int leading)
{
    const struct qconfig *qconfig = output->qconfig;
    const struct scheme *first = &qconfig->schemes[leading];
    struct census census = take_census(qconfig, first);
    json_t *targets =
        census.uniform ? json_pack("[s]", "Linear") : targets_with_renamed(qconfig, leading);
    json_t *groups = with_group(json_object(), first, targets);
    for (int i = 0; !census.uniform && i < qconfig->scheme_count; i++)
        if (i != leading)
            groups = with_group(groups, &qconfig->schemes[i], targets_with_renamed(qconfig, i));
    /* Each group has its own format, but for experts SGLang reads this one. */
    const char *format = census.packed_experts ? "pack-quantized"
                         : census.one_form     ? compressed_format_name(first)
                                               : "mixed-precision";
    return json_pack("{s:s, s:s, s:s, s:o, s:o, s:o}", "quant_method", "compressed-tensors",
                     "format", format, "quantization_status", "compressed", "config_groups", groups,
                     "ignore", targets_with_renamed(qconfig, NONE), "kv_cache_scheme",
                     qconfig->fp8_cache ? static_fp8_arguments() : json_null());
}
