/* compressed-tensors' presets and arguments, as schemes. */
#include <string.h>
#include <strings.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/recipe/import/config_groups.h"
#include "kernels/grid.h"

enum { PRESET_GROUP = 128, NVFP4_GROUP = 16, MX_GROUP = 32 };

static const char GROUP_KEYS[] = " targets weights input_activations output_activations format ";
static const char ARGUMENT_KEYS[] =
    " num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype "
    "zp_dtype observer observer_kwargs ";

static const struct {
    const char *name, *scheme;
    bool exact;
} presets[] = {
    {"UNQUANTIZED", "", true},
    {"W4A16_ASYM", "W4A16-g128-asym", true},
    {"W8A8", "W8A8-channel", true},
    {"INT8", "W8A8-channel", true},
    {"FP8_DYNAMIC", "FP8_DYNAMIC", true},
    {"FP8_BLOCK", "FP8_BLOCK", true},
    {"NVFP4A16", "NVFP4A16", true},
    {"W4AFP8", "W4A16-g128", false},
    {"FP8", "FP8", true},
    {"MXFP8", "MXFP8", true},
    {"MXFP6A8", "MXFP8", false},
    {"MXFP8A16", "W8A16-g32", false},
    {"MXFP6A16", "W8A16-g32", false},
    {"NVFP4", "NVFP4", true},
    {"MXFP4", "MXFP4", true},
    {"MXFP4A16", "MXFP4A16", true},
    {"MXFP4XFP8", "MXFP4A16", false},
};

static struct scheme_name named(const char *text)
{
    struct scheme_name name;
    snprintf(name.text, sizeof name.text, "%s", text);
    return name;
}

/* `input_bits` is 0 where inputs are kept, and negative where they are floats. */
static struct scheme_name integers(struct translation *translation, int64_t bits, int input_bits,
                                   int64_t group, bool symmetric)
{
    bool rounds = input_bits == 8 && symmetric && bits >= 4;
    struct scheme_name name =
        translation_integers(translation, bits, rounds ? 8 : 16, group, symmetric);
    if (input_bits && !rounds)
        translation_lose(translation, "the rounding of inputs beside %s weights", name.text);
    return name;
}

struct scheme_name translate_preset(struct translation *translation, const char *preset)
{
    for (int i = 0; i < COUNT_OF(presets); i++) {
        if (strcasecmp(presets[i].name, preset) != 0)
            continue;
        if (!presets[i].exact)
            translation_lose(translation, "the scheme %s, which becomes %s", presets[i].name,
                             presets[i].scheme);
        return named(presets[i].scheme);
    }
    const char *inputs = strchr("Ww", preset[0]) && strlen(preset) > 3 ? preset + 2 : "";
    int input_bits = strcasecmp(inputs, "A4") == 0 ? 4 : strcasecmp(inputs, "A8") == 0 ? 8 : 0;
    if (input_bits || strcasecmp(inputs, "A16") == 0)
        return integers(translation, preset[1] - '0', input_bits, PRESET_GROUP, true);
    TRANSLATION_FAIL(translation,
                     "'%.100s' is no scheme of llm-compressor's that quench knows: write it as "
                     "config_groups, or use one such as W4A16, W8A8 or FP8_DYNAMIC",
                     preset);
    return named("");
}

/* Older releases save an enumeration as a list of its one value. */
static bool says(const json_t *arguments, const char *key, const char *word)
{
    const json_t *value = json_object_get(arguments, key);
    const char *text = json_string_value(json_is_array(value) ? json_array_get(value, 0) : value);
    return text && strcasecmp(text, word) == 0;
}

static int64_t group_of(const json_t *arguments)
{
    return json_whole(arguments, "group_size", 0);
}

/* Whether inputs get a symmetric 8-bit grid as they come, for each `group` of a token or all. */
static bool inputs_are(const json_t *inputs, const char *type, int64_t group)
{
    return json_whole(inputs, "num_bits", 8) == 8 &&
           says(inputs, "type", "float") == (strcmp(type, "float") == 0) &&
           json_is_true(json_object_get(inputs, "dynamic")) &&
           !json_is_false(json_object_get(inputs, "symmetric")) &&
           (group ? group_of(inputs) == group : says(inputs, "strategy", "token"));
}

/* Whether the arguments are symmetric floats of that width, in such groups; 0 is the whole tensor.
 */
static bool floats_are(const json_t *arguments, int64_t bits, int64_t group)
{
    return says(arguments, "type", "float") && json_whole(arguments, "num_bits", 8) == bits &&
           !json_is_false(json_object_get(arguments, "symmetric")) &&
           (group ? group_of(arguments) == group
                  : !group_of(arguments) && (says(arguments, "strategy", "tensor") ||
                                             !json_member(arguments, "strategy")));
}

static bool is_static_fp8(const json_t *arguments)
{
    return floats_are(arguments, 8, 0) && !json_is_true(json_object_get(arguments, "dynamic"));
}

void translate_kv_cache(struct translation *translation, const json_t *section)
{
    const json_t *cache = json_member(section, "kv_cache_scheme");
    bool fp8 = says(cache, "type", "float") && json_whole(cache, "num_bits", 8) == 8;
    if (fp8)
        translation_set(translation, KEY_KV_CACHE, "fp8");
    if (cache && !is_static_fp8(cache))
        translation_lose(translation, "kv_cache_scheme: the KV cache %s",
                         fp8 ? "gets one static scale for a layer's keys, and one for its values"
                             : "keeps the server's type");
}

static struct scheme_name floats(struct translation *translation, const json_t *weights,
                                 const json_t *inputs)
{
    int64_t bits = translation_whole(translation, weights, "num_bits", 8);
    const json_t *block = json_object_get(weights, "block_structure");
    const char *scheme = "FP8_DYNAMIC";
    bool exact = (says(weights, "strategy", "channel") || group_of(weights) == -1) &&
                 inputs_are(inputs, "float", 0);
    if (bits <= 4) {
        bool mx = group_of(weights) == MX_GROUP,
             rounds = floats_are(inputs, 4, mx ? MX_GROUP : NVFP4_GROUP);
        scheme = mx ? (rounds ? "MXFP4" : "MXFP4A16") : rounds ? "NVFP4" : "NVFP4A16";
        exact = (mx || group_of(weights) == NVFP4_GROUP) && (rounds || !inputs);
    } else if (group_of(weights) == MX_GROUP && says(weights, "scale_dtype", "torch.uint8") &&
               inputs) {
        scheme = "MXFP8";
        exact = inputs_are(inputs, "float", MX_GROUP);
    } else if (is_static_fp8(inputs)) {
        scheme = "FP8";
        exact = is_static_fp8(weights);
    } else if (says(weights, "strategy", "block")) {
        scheme = "FP8_BLOCK";
        exact = inputs_are(inputs, "float", SCALE_ROWS) &&
                (says(weights, "block_structure", "128x128") ||
                 (json_integer_value(json_array_get(block, 0)) == SCALE_ROWS &&
                  json_integer_value(json_array_get(block, 1)) == SCALE_ROWS));
    }
    if (!exact || (bits != 4 && bits != 8))
        translation_lose(translation, "the scales or the inputs of FP%d weights, which become %s",
                         (int)min64(max64(bits, 0), 64), scheme);
    return named(scheme);
}

static void remark_search(struct translation *translation, const json_t *weights)
{
    const char *observer = json_string_value(json_object_get(weights, "observer"));
    if (observer && !strstr(observer, "minmax"))
        translation_lose(translation, "the observer %.40s: quench's method chooses the scales",
                         observer);
    if (says(weights, "actorder", "group") || says(weights, "actorder", "dynamic") ||
        json_is_true(json_object_get(weights, "actorder")))
        translation_lose(translation, REORDERED_GROUPS);
}

struct scheme_name translate_group(struct translation *translation, const json_t *group,
                                   const char *format)
{
    const json_t *weights = json_member(group, "weights");
    const json_t *inputs = json_member(group, "input_activations");
    if (json_member(group, "output_activations") || (inputs && !weights))
        translation_lose(translation, "the rounding of activations by themselves, or of outputs");
    translation_lose_others(translation, "a config group", group, GROUP_KEYS);
    translation_lose_others(translation, "a config group's weights", weights, ARGUMENT_KEYS);
    if (!weights)
        return named("");
    remark_search(translation, weights);
    if (says(weights, "type", "float"))
        return floats(translation, weights, inputs);

    int64_t size = translation_whole(translation, weights, "group_size", 0);
    if (size != -1 && size <= 0 && !says(weights, "strategy", "channel"))
        translation_lose(translation, "one scale for a tensor or a block: each row gets its own");
    int input_bits = !inputs                                  ? 0
                     : says(inputs, "type", "float")          ? -1
                     : json_whole(inputs, "num_bits", 8) == 8 ? 8
                                                              : -1;
    struct scheme_name name =
        integers(translation, translation_whole(translation, weights, "num_bits", 8), input_bits,
                 size, translation_flag(translation, weights, "symmetric", true));
    if (!strstr(name.text, "A8"))
        return name;
    if (!inputs_are(inputs, "int", 0))
        translation_lose(translation, "static, grouped or asymmetric 8-bit inputs: each token "
                                      "gets a symmetric scale as it comes");
    const char *own = json_string_value(json_object_get(group, "format"));
    format = own ? own : format;
    size_t length = strlen(name.text);
    if (format && strcmp(format, "pack-quantized") == 0)
        snprintf(name.text + length, sizeof name.text - length, "-packed");
    return name;
}
