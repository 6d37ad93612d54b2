/* llm-compressor's recipe.yaml: stages, which hold groups of modifiers, applied in order. */
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/recipe/import/config_groups.h"
#include "engine/recipe/import/translation.h"

/* A modifier that may carry schemes. */
struct modifier {
    const char *name;
    const char *method; /* NULL where quench lacks it, and its own most accurate stands in */
};

static const struct modifier modifiers[] = {
    {"QuantizationModifier", "rtn"},
    {"GPTQModifier", "gptq"},
    {"AWQModifier", NULL},
    {"AutoRoundModifier", NULL},
};

/* Those that are read, then those that change only how llm-compressor goes about its work. */
static const char KNOWN_KEYS[] =
    " scheme config_groups targets ignore kv_cache_scheme dampening_frac actorder "
    "block_size sequential_targets sequential_update offload_hessians batched_quantization "
    "bypass_divisibility_checks requires_calibration_data quantize group index start end update ";

struct reading {
    struct translation *translation;
    json_t *sections;             /* the latest first, since it overrides the others */
    bool hessians, lacking;       /* there is a GPTQModifier; a method that quench lacks */
    bool hessians_claim, nearest; /* a GPTQModifier has schemes; a QuantizationModifier has */
};

static void read_settings(struct translation *translation, const char *name, json_t *settings)
{
    const char *order = json_string_value(json_object_get(settings, "actorder"));
    translation_lose_others(translation, name, settings, KNOWN_KEYS);
    if (order && (strcasecmp(order, "group") == 0 || strcasecmp(order, "dynamic") == 0))
        translation_lose(translation, REORDERED_GROUPS);
    const json_t *damp = json_member(settings, "dampening_frac");
    char text[32];
    snprintf(text, sizeof text, "%.15g", json_number_value(damp));
    if (damp)
        translation_set(translation, KEY_DAMP,
                        json_is_string(damp) ? json_string_value(damp) : text);
}

static void read_modifier(struct reading *reading, const char *name, json_t *settings)
{
    struct translation *translation = reading->translation;
    const struct modifier *modifier = NULL;
    for (int i = 0; i < COUNT_OF(modifiers); i++)
        modifier = strcasecmp(modifiers[i].name, name) == 0 ? &modifiers[i] : modifier;
    if (!modifier) {
        translation_lose(translation,
                         "%.100s: quench rounds the weights as they are, and does not "
                         "smooth, rotate, prune or train them",
                         name);
        return;
    }
    bool claims = has_config_groups(settings);
    if (claims)
        translation_goes_on(translation, !json_array_insert(reading->sections, 0, settings));
    else
        translate_kv_cache(translation, settings);
    if (!modifier->method) {
        translation_lose(translation, "%s's method: best, quench's most accurate, stands in",
                         modifier->name);
        reading->lacking = true;
        return;
    }
    read_settings(translation, modifier->name, settings);
    if (strcmp(modifier->method, "gptq") != 0) {
        reading->nearest |= claims;
        return;
    }
    reading->hessians = true;
    reading->hessians_claim |= claims;
}

static bool is_stage(const char *key)
{
    const char *stage = strstr(key, "_stage");
    for (const char *later = stage; later; later = strstr(later + 1, "_stage"))
        stage = later;
    const char *rest = stage ? stage + strlen("_stage") : NULL;
    return rest && (!*rest || (*rest == '_' && !rest[1 + strspn(rest + 1, "0123456789")]));
}

static void read_stage(struct reading *reading, json_t *stage)
{
    const char *key, *name;
    json_t *group, *settings;
    json_object_foreach(stage, key, group)
    {
        if (string_ends_with(key, "_modifiers"))
            json_object_foreach(group, name, settings) read_modifier(reading, name, settings);
        else if (strcmp(key, "run_type") != 0)
            translation_lose(reading->translation, "the key %.100s, which holds no modifiers", key);
    }
}

void translate_llm_compressor(struct translation *translation, const json_t *recipe)
{
    struct reading reading = {translation, .sections = json_array()};
    const char *key;
    json_t *stage;
    json_object_foreach((json_t *)recipe, key, stage)
    {
        if (is_stage(key))
            read_stage(&reading, stage);
        else if (strcmp(key, "version") != 0)
            translation_lose(translation, "the key %.100s, which is no stage", key);
    }
    if (translation_goes_on(translation, reading.sections) && !json_array_size(reading.sections))
        TRANSLATION_FAIL(translation,
                         "no modifier in it has a scheme or config_groups: give the quantized "
                         "checkpoint's folder, or add a GPTQModifier or a QuantizationModifier");
    if (!reading.lacking)
        translation_set(translation, KEY_METHOD, reading.hessians ? "gptq" : "rtn");
    if (!reading.lacking && reading.hessians_claim && reading.nearest)
        translation_lose(translation, "a method for each modifier: gptq rounds every module");
    translate_config_groups(translation, reading.sections);
    json_decref(reading.sections);
}
