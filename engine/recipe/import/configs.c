/* A checkpoint's quantization_config, by its quant_method. */
#include <string.h>
#include <strings.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/formats/mlx/container.h"
#include "engine/model/settings.h"
#include "engine/recipe/choices.h"
#include "engine/recipe/dialect.h"
#include "engine/recipe/import/config_groups.h"
#include "engine/recipe/import/translation.h"
#include "engine/recipe/pattern.h"

enum { USUAL_GROUP = 128, HQQ_GROUP = 64 };

static void lose_rotation(struct translation *translation, const json_t *config, const char *key)
{
    const json_t *value = json_object_get(config, key);
    if (json_object_size(value) || json_string_length(value))
        translation_lose(translation, "%s: quench neither rotates nor prunes weights", key);
}

static void from_compressed_tensors(struct translation *translation, const json_t *config)
{
    json_t *sections = json_pack("[O]", config);
    lose_rotation(translation, config, "transform_config");
    lose_rotation(translation, config, "sparsity_config");
    if (translation_goes_on(translation, sections))
        translate_config_groups(translation, sections);
    json_decref(sections);
}

/* Claims the modules whose names hold `text` with these regular expressions on either side. */
static void claim_around(struct translation *translation, const char *before, const json_t *text,
                         const char *after, const char *scheme)
{
    if (!json_string_length(text)) {
        TRANSLATION_FAIL(translation, "a list of modules in it holds something other than names");
        return;
    }
    struct builder pattern = {0};
    builder_format(&pattern, REGEX_PREFIX "%s", before);
    dialect_escape(json_string_value(text), &pattern);
    builder_format(&pattern, "%s", after);
    translation_claim_made(translation, builder_finish(&pattern), scheme);
}

/* ---- GPTQ, AWQ and QQQ, which share GPTQModel's keys ---- */

struct integers {
    int64_t bits, group;
    int input_bits;
    bool symmetric;
};

/* `usual`, with what the object says. */
static struct integers read_integers(struct translation *translation, const json_t *object,
                                     struct integers usual)
{
    static const char *const widths[] = {"w_bit", "wbits", "bits"};
    for (int i = 0; i < COUNT_OF(widths); i++)
        usual.bits = translation_whole(translation, object, widths[i], usual.bits);
    usual.group = translation_whole(translation, object, "q_group_size", usual.group);
    usual.group = translation_whole(translation, object, "group_size", usual.group);
    usual.symmetric = translation_flag(translation, object, "sym", usual.symmetric);
    return usual;
}

static struct scheme_name name_of(struct translation *translation, struct integers grid)
{
    return translation_integers(translation, grid.bits, grid.input_bits, grid.group,
                                grid.symmetric);
}

static void lose_order(struct translation *translation, const json_t *object)
{
    if (json_is_true(json_object_get(object, "desc_act")) &&
        !json_is_true(json_object_get(object, "static_groups")))
        translation_lose(translation, REORDERED_GROUPS);
}

/* The rules that keep modules come first, wherever they stand. */
static void claim_dynamic(struct translation *translation, json_t *rules, struct integers base)
{
    const char *key;
    json_t *changes;
    for (int keeping = 1; keeping >= 0; keeping--) {
        json_object_foreach(rules, key, changes)
        {
            if (string_starts_with(key, "-:") != keeping)
                continue;
            const char *regex = keeping || string_starts_with(key, "+:") ? key + 2 : key;
            lose_order(translation, changes);
            translation_claim_made(
                translation, string_format(REGEX_PREFIX "%s", regex),
                keeping ? NULL
                        : name_of(translation, read_integers(translation, changes, base)).text);
        }
    }
}

static void claim_integers(struct translation *translation, const json_t *config,
                           struct integers usual)
{
    struct integers base = read_integers(translation, config, usual);
    struct scheme_name scheme = name_of(translation, base);
    const json_t *kept = json_object_get(config, "modules_to_not_convert");
    const json_t *steps = json_object_get(config, "modules_in_block_to_quantize");
    lose_order(translation, config);
    lose_rotation(translation, config, "rotation");
    for (size_t i = 0; i < json_array_size(kept); i++)
        claim_around(translation, ".*", json_array_get(kept, i), "", NULL);
    claim_dynamic(translation, json_object_get(config, "dynamic"), base);
    if (translation_flag(translation, config, "lm_head", false))
        translation_claim(translation, "lm_head", scheme.text);
    for (size_t i = 0; i < json_array_size(steps); i++)
        for (size_t j = 0; j < json_array_size(json_array_get(steps, i)); j++)
            claim_around(translation, ".*\\.", json_array_get(json_array_get(steps, i), j), "$",
                         scheme.text);
    translation_claim_rest(translation, json_array_size(steps) ? NULL : scheme.text);
}

static void from_gptq(struct translation *translation, const json_t *config)
{
    const char *layout = json_string_value(config_first(config, "checkpoint_format format"));
    bool second = layout && strcasecmp(layout, "gptq_v2") == 0;
    if (layout && !second && strcasecmp(layout, "gptq") != 0)
        translation_lose(translation, "the layout %.40s, which becomes GPTQ's own", layout);
    translation_set(translation, KEY_FORMAT, second ? "gptq_v2" : "gptq");
    claim_integers(translation, config, (struct integers){0, USUAL_GROUP, 16, true});
}

static void from_awq(struct translation *translation, const json_t *config)
{
    const char *layout = json_string_value(config_first(config, "version format"));
    if (layout && strcasecmp(layout, "gemm") != 0)
        translation_lose(translation, "the layout %.40s, which becomes gemm", layout);
    translation_lose(translation,
                     "AWQ's scaling by activations: quench's method does the rounding");
    translation_set(translation, KEY_FORMAT, "awq");
    bool symmetric = !translation_flag(translation, config, "zero_point", true);
    claim_integers(translation, config, (struct integers){4, USUAL_GROUP, 16, symmetric});
}

static void from_qqq(struct translation *translation, const json_t *config)
{
    translation_set(translation, KEY_FORMAT, "qqq");
    claim_integers(translation, config, (struct integers){4, -1, 8, true});
}

/* ---- HQQ ---- */

static struct scheme_name hqq_scheme(struct translation *translation, const json_t *settings)
{
    const json_t *weights = json_object_get(settings, "weight_quant_params");
    double bits = json_number_value(json_object_get(weights, "nbits"));
    int64_t group = translation_whole(translation, weights, "group_size",
                                      json_object_get(weights, "group_size") ? 0 : HQQ_GROUP);
    bool ternary = bits > 1 && bits < 2;
    if (ternary)
        translation_lose(translation, "ternary weights, which become 2-bit");
    struct scheme_name plain = translation_integers(
                           translation,
                           bits == 1 || ternary
                               ? 2
                               : translation_whole(translation, weights, "nbits", 0),
                           16, group, true),
                       name;
    if (bits == 1)
        plain.text[1] = '1';
    snprintf(name.text, sizeof name.text, "%.27s%s%s%s", plain.text,
             translation_whole(translation, weights, "axis", 1) ? "" : "-axis0",
             json_member(settings, "scale_quant_params") ? "-qscale" : "",
             json_member(settings, "zero_quant_params") ? "-qzero" : "");
    return name;
}

/* A tag is a name without its numbers: mlp.experts.up_proj. */
static void claim_tag(struct translation *translation, const char *tag, const char *scheme)
{
    struct builder pattern = {0};
    builder_format(&pattern, REGEX_PREFIX "(.*\\.)?");
    for (const char *at = tag; *at; at++) {
        dialect_escape((const char[]){*at, '\0'}, &pattern);
        if (*at == '.' && at - tag >= 7 && strncmp(at - 7, "experts", 7) == 0)
            builder_format(&pattern, "(\\d+\\.)?");
    }
    builder_format(&pattern, scheme ? "$" : "(\\.|$)");
    translation_claim_made(translation, builder_finish(&pattern), scheme);
}

static void from_hqq(struct translation *translation, const json_t *config)
{
    json_t *by_tag = json_object_get(config, "quant_config"), *settings;
    const json_t *skipped = json_object_get(config, "skip_modules");
    const char *tag;
    translation_set(translation, KEY_FORMAT, "hqq");
    for (size_t i = 0; i < json_array_size(skipped); i++)
        if (json_string_length(json_array_get(skipped, i)))
            claim_tag(translation, json_string_value(json_array_get(skipped, i)), NULL);
    if (json_member(by_tag, "weight_quant_params")) {
        translation_claim_rest(translation, hqq_scheme(translation, by_tag).text);
        return;
    }
    json_object_foreach(by_tag, tag, settings)
    {
        if (!json_is_null(settings))
            claim_tag(translation, tag, hqq_scheme(translation, settings).text);
    }
    translation_claim_rest(translation, NULL);
}

/* ---- FP8, as DeepSeek and Qwen publish it ---- */

static void from_fp8(struct translation *translation, const json_t *config)
{
    const json_t *kept = config_first(config, "modules_to_not_convert ignored_layers");
    const char *scheme = json_member(config, "weight_block_size") ? "FP8_BLOCK" : "FP8_DYNAMIC";
    json_t *section = json_pack("{s:s, s:[s]}", "scheme", scheme, "ignore", "lm_head");
    translation_lose(translation, "the fp8 format, which becomes compressed-tensors' %s", scheme);
    if (translation_goes_on(
            translation,
            section && (!json_is_array(kept) ||
                        !json_array_extend(json_object_get(section, "ignore"), (json_t *)kept))))
        from_compressed_tensors(translation, section);
    json_decref(section);
}

static const struct {
    const char *name;
    void (*translate)(struct translation *translation, const json_t *config);
} methods[] = {
    {"compressed-tensors", from_compressed_tensors},
    {"gptq", from_gptq},
    {"awq", from_awq},
    {"qqq", from_qqq},
    {"hqq", from_hqq},
    {"fp8", from_fp8},
};

static const char *method_at(int index)
{
    return index < COUNT_OF(methods) ? methods[index].name : NULL;
}

void translate_config(struct translation *translation, const json_t *config)
{
    const json_t *inner = config_first(config, TEXT_CONFIG_KEYS);
    const json_t *section = config_first(config, "quantization_config compression_config");
    translation->layer_count = json_whole(inner ? inner : config, "num_hidden_layers", 0);
    if (mlx_quantization(config)) {
        translate_mlx(translation, mlx_quantization(config));
        return;
    }
    section = section ? section : json_member(inner, "quantization_config");
    section = section ? section : config;
    /* The files of AutoGPTQ and AutoAWQ did not always name their method. */
    const char *name = json_string_value(json_object_get(section, "quant_method"));
    if (!name)
        name = json_member(section, "w_bit") ? "awq" : json_member(section, "bits") ? "gptq" : NULL;
    if (!name) {
        TRANSLATION_FAIL(translation, "it is not quantized, so there is no scheme to take: give a "
                                      "recipe file, a preset or a quantized checkpoint");
        return;
    }
    for (int i = 0; i < COUNT_OF(methods); i++) {
        if (strcasecmp(methods[i].name, name) == 0) {
            methods[i].translate(translation, section);
            return;
        }
    }
    choice_refuse(method_at, "quant_method", name, translation->error);
    translation->status = QUENCH_BAD_INPUT;
}
