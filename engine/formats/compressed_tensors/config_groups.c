#include "engine/formats/compressed_tensors/config_groups.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/model/regex.h"

enum { MOST_BITS = 8 };

/* 0 unless it is an integer from 1 to INT32_MAX. */
static int32_t size_of(const json_t *value)
{
    json_int_t number = json_integer_value(value);
    return number > 0 && number <= INT32_MAX ? (int32_t)number : 0;
}

static bool read_weights(const json_t *weights, struct config_group *group)
{
    const json_t *block = json_object_get(weights, "block_structure");
    group->bits = size_of(json_object_get(weights, "num_bits"));
    group->floating = json_says(weights, "type", "float");
    group->symmetric = !json_is_false(json_object_get(weights, "symmetric"));
    group->group_size = size_of(json_object_get(weights, "group_size"));
    if (json_says(weights, "strategy", "block")) {
        group->block_rows = size_of(json_array_get(block, 0));
        group->block_columns = size_of(json_array_get(block, 1));
        if (!group->block_rows || !group->block_columns)
            return false;
    }
    return group->floating ? group->bits == 4 || group->bits == 8
                           : group->bits >= 1 && group->bits <= MOST_BITS;
}

/* NVFP4's and the MX formats', whose scales are bytes. */
static bool read_small_float_inputs(const json_t *inputs, struct config_group *group)
{
    int bits = size_of(json_object_get(inputs, "num_bits"));
    group->static_inputs = json_says(inputs, "strategy", "tensor_group");
    group->inputs.group = size_of(json_object_get(inputs, "group_size"));
    group->inputs.kind = group->static_inputs ? INPUTS_NVFP4
                         : bits == 4          ? INPUTS_MXFP4
                                              : INPUTS_MXFP8;
    if (group->static_inputs)
        return bits == 4 && group->inputs.group == 16 && json_says(inputs, "dynamic", "local");
    return (bits == 4 || bits == 8) && group->inputs.group == 32 &&
           json_is_true(json_object_get(inputs, "dynamic"));
}

static bool read_inputs(const json_t *inputs, struct config_group *group)
{
    if (!json_is_object(inputs))
        return true;
    bool floating = json_says(inputs, "type", "float");
    if (floating && (json_says(inputs, "scale_dtype", "torch.uint8") ||
                     json_says(inputs, "strategy", "tensor_group")))
        return read_small_float_inputs(inputs, group);
    const json_t *dynamic = json_object_get(inputs, "dynamic");
    bool grouped = json_says(inputs, "strategy", "group");
    group->inputs.kind = floating                                              ? INPUTS_E4M3
                         : json_is_false(json_object_get(inputs, "symmetric")) ? INPUTS_ASYMMETRIC
                                                                               : INPUTS_INT8;
    group->inputs.group = grouped ? size_of(json_object_get(inputs, "group_size")) : 0;
    group->static_inputs = !json_is_true(dynamic);
    if (size_of(json_object_get(inputs, "num_bits")) != 8 || json_is_string(dynamic) ||
        json_says(inputs, "scale_dtype", "torch.uint8"))
        return false;
    if (group->static_inputs)
        return json_says(inputs, "strategy", "tensor");
    return group->inputs.group > 0 || json_says(inputs, "strategy", "token");
}

static enum quench_status read_group(const struct packed_folder *folder, const char *name,
                                     const json_t *entry, struct config_group *group,
                                     struct quench_error *error)
{
    group->name = name;
    group->targets = json_object_get(entry, "targets");
    if (!read_weights(json_object_get(entry, "weights"), group))
        return FAIL_INPUT(error,
                          "%s: config group %s has weights that are not integers of 1 to 8 bits, "
                          "FP8 or FP4, and quench reads no others",
                          folder->path, name);
    group->strange_inputs = !read_inputs(json_object_get(entry, "input_activations"), group) ||
                            json_is_object(json_object_get(entry, "output_activations"));
    return QUENCH_OK;
}

enum quench_status config_groups_read(struct packed_folder *folder, struct quench_error *error)
{
    json_t *entry, *entries = json_object_get(folder->quantization, "config_groups");
    struct config_groups *groups = folder->details =
        memory_new(1, sizeof *groups + json_object_size(entries) * sizeof *groups->list);
    if (!groups)
        return FAIL_MEMORY(error);
    TRY(packed_refuse_rotation(folder, "transform_config", error));
    const char *name;
    json_object_foreach(entries, name, entry)
    {
        /* One without weights rounds only attention's keys and values. */
        if (json_member(entry, "weights"))
            TRY(read_group(folder, name, entry, &groups->list[groups->count++], error));
    }
    return QUENCH_OK;
}

bool config_groups_agree(const struct config_group *a, const struct config_group *b)
{
    return a->bits == b->bits && a->block_rows == b->block_rows &&
           a->block_columns == b->block_columns && a->inputs.kind == b->inputs.kind &&
           a->inputs.group == b->inputs.group && a->static_inputs == b->static_inputs &&
           a->strange_inputs == b->strange_inputs;
}

enum quench_status config_group_claim(const struct config_group *group, const char *name,
                                      enum claim *claim, struct quench_error *error)
{
    *claim = CLAIM_NONE;
    for (size_t i = 0; i < json_array_size(group->targets) && *claim < CLAIM_NAME; i++) {
        const char *target = json_string_value(json_array_get(group->targets, i));
        bool matches = false;
        if (!target)
            continue;
        if (*claim < CLAIM_PATTERN && string_starts_with(target, "re:"))
            TRY(regex_match(target + strlen("re:"), name, &matches, error));
        if (strcmp(target, name) == 0)
            *claim = CLAIM_NAME;
        else if (matches)
            *claim = CLAIM_PATTERN;
        else if (*claim < CLAIM_CLASS && strcmp(target, "Linear") == 0)
            *claim = CLAIM_CLASS;
    }
    return QUENCH_OK;
}
