#include "engine/model/rope.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/architecture.h"

/* A scaling changes the plain frequencies, theta^(-2i/r), that are already in `rope`. */
struct scaling {
    struct settings *settings;
    const json_t *parameters;
    struct rope *rope;
    double trained, stretch; /* positions in pretraining; the maximum now, divided by that */
};

static double parameter(const struct scaling *scaling, const char *key, double absent)
{
    return settings_positive(scaling->settings, scaling->parameters, key, absent);
}

static double needed(const struct scaling *scaling, const char *key)
{
    settings_require(scaling->settings, config_first(scaling->parameters, key),
                     "the RoPE scaling lacks its %s", key);
    return parameter(scaling, key, 1);
}

/* For keys where 0 means the same as absence. */
static double optional(const struct scaling *scaling, const char *key, double absent)
{
    const json_t *value = json_object_get(scaling->parameters, key);
    return json_is_number(value) && json_number_value(value) == 0 ? absent
                                                                  : parameter(scaling, key, absent);
}

/* Moves pair i's frequency `share` of the way, held to [0, 1], to itself divided by `factor`. */
static void slow_down(struct rope *rope, int64_t i, double share, double factor)
{
    share = fmin(fmax(share, 0), 1);
    rope->frequencies[i] = (float)(rope->frequencies[i] * (1 - share + share / factor));
}

static void scale_linear(const struct scaling *scaling)
{
    double factor = needed(scaling, "factor");
    for (int64_t i = 0; i < scaling->rope->width / 2; i++)
        slow_down(scaling->rope, i, 1, factor);
}

static void scale_llama3(const struct scaling *scaling)
{
    double factor = needed(scaling, "factor");
    double low = needed(scaling, "low_freq_factor"), high = needed(scaling, "high_freq_factor");
    settings_require(scaling->settings, high >= low, "high_freq_factor is below low_freq_factor");
    for (int64_t i = 0; i < scaling->rope->width / 2; i++) {
        double turns = scaling->trained * scaling->rope->frequencies[i] / (2 * M_PI);
        slow_down(scaling->rope, i, high > low ? (high - turns) / (high - low) : turns < low,
                  factor);
    }
}

static double yarn_magnitude(double factor, double weight)
{
    return factor <= 1 ? 1 : 1 + 0.1 * weight * log(factor);
}

/* The pair that makes `turns` turns over the trained positions. */
static double yarn_pair(const struct scaling *scaling, double turns)
{
    return (double)scaling->rope->width * log(scaling->trained / (2 * M_PI * turns)) /
           (2 * log(scaling->rope->theta));
}

static void scale_yarn(const struct scaling *scaling)
{
    struct rope *rope = scaling->rope;
    double factor = parameter(scaling, "factor", scaling->stretch);
    double fast = optional(scaling, "beta_fast", 32), slow = optional(scaling, "beta_slow", 1);
    double low = yarn_pair(scaling, fast), high = yarn_pair(scaling, slow);
    bool truncate = !json_is_false(json_object_get(scaling->parameters, "truncate"));
    rope->unusual_ramp = fast != 32 || slow != 1 || !truncate;
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, (double)rope->width - 1);
    for (int64_t i = 0; i < rope->width / 2; i++)
        slow_down(rope, i, ((double)i - low) / (high == low ? 0.001 : high - low), factor);
    double own = optional(scaling, "mscale", 0), all = optional(scaling, "mscale_all_dim", 0);
    double magnitude = own > 0 && all > 0
                           ? yarn_magnitude(factor, own) / yarn_magnitude(factor, all)
                           : yarn_magnitude(factor, 1);
    rope->magnitude = (float)parameter(scaling, "attention_factor", magnitude);
}

static void divide_by_list(const struct scaling *scaling, const char *key, float *frequencies)
{
    const json_t *factors = json_object_get(scaling->parameters, key);
    int64_t pairs = scaling->rope->width / 2;
    bool sound = (int64_t)json_array_size(factors) == pairs;
    for (int64_t i = 0; sound && i < pairs; i++) {
        double factor = json_number_value(json_array_get(factors, (size_t)i));
        sound = factor > 1e-30;
        frequencies[i] = (float)(frequencies[i] / (sound ? factor : 1));
    }
    settings_require(scaling->settings, sound, "%s must hold %" PRId64 " positive numbers", key,
                     pairs);
}

static void scale_longrope(const struct scaling *scaling)
{
    struct rope *rope = scaling->rope;
    rope->long_frequencies = NEW(float, rope->width / 2);
    settings_require_memory(scaling->settings, rope->long_frequencies);
    if (!rope->long_frequencies)
        return;
    memcpy(rope->long_frequencies, rope->frequencies, (size_t)(rope->width / 2) * sizeof(float));
    divide_by_list(scaling, "short_factor", rope->frequencies);
    divide_by_list(scaling, "long_factor", rope->long_frequencies);
    rope->long_after = (int64_t)fmin(scaling->trained, LARGEST_SETTING);
    double factor = parameter(scaling, "factor", scaling->stretch);
    double magnitude = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(fmax(scaling->trained, 2)));
    rope->magnitude = (float)parameter(scaling, "attention_factor", magnitude);
}

/* Gemma 4 pairs channels across the whole head, but turns only the first pairs. */
static void scale_proportional(const struct scaling *scaling)
{
    struct rope *rope = scaling->rope;
    int64_t turning =
        (int64_t)(parameter(scaling, "partial_rotary_factor", 1) * (double)rope->width / 2);
    double factor = parameter(scaling, "factor", 1);
    for (int64_t i = 0; i < rope->width / 2; i++)
        rope->frequencies[i] = i < turning ? (float)(rope->frequencies[i] / factor) : 0;
}

static const struct {
    const char *type;
    void (*apply)(const struct scaling *scaling);
    enum rope_scaling kind;
} SCALINGS[] = {
    {"linear", scale_linear, ROPE_LINEAR}, {"llama3", scale_llama3, ROPE_LLAMA3},
    {"yarn", scale_yarn, ROPE_YARN},       {"longrope", scale_longrope, ROPE_LONG},
    {"su", scale_longrope, ROPE_LONG},     {"proportional", scale_proportional, ROPE_PROPORTIONAL},
};

static void apply_scaling(struct architecture *architecture, struct scaling *scaling)
{
    struct settings *settings = scaling->settings;
    struct decoder *decoder = architecture->decoder;
    const char *type = settings_text(settings, scaling->parameters, "rope_type type", "default");
    if (strcmp(type, "default") == 0)
        return;
    if (architecture->family->yarn_is_longrope && strcmp(type, "yarn") == 0)
        type = "longrope";
    const char *key = "original_max_position_embeddings";
    double most = (double)decoder->max_positions;
    scaling->trained =
        settings_positive(settings, settings->values, key, parameter(scaling, key, most));
    scaling->stretch = most / scaling->trained;
    double magnitude = yarn_magnitude(parameter(scaling, "factor", scaling->stretch),
                                      optional(scaling, "mscale_all_dim", 0));
    if (architecture->family->growing_queries)
        scaling->rope->query_growth = (float)optional(scaling, "llama_4_scaling_beta", 0);
    scaling->rope->score_scale = (float)(magnitude * magnitude);
    for (int i = 0; i < COUNT_OF(SCALINGS); i++) {
        if (strcmp(type, SCALINGS[i].type) == 0) {
            SCALINGS[i].apply(scaling);
            scaling->rope->scaling = SCALINGS[i].kind;
            scaling->rope->factor = parameter(scaling, "factor", scaling->stretch);
            scaling->rope->trained_positions = (int64_t)fmin(scaling->trained, LARGEST_SETTING);
            return;
        }
    }
    settings_lack(settings, "RoPE scaling of type %s", type);
}

static int64_t rotated_width(struct architecture *architecture, const struct scaling *scaling,
                             int64_t size)
{
    struct settings *settings = scaling->settings;
    const char *key = "partial_rotary_factor";
    const char *type = settings_text(settings, scaling->parameters, "rope_type type", "");
    bool whole = strcmp(type, "proportional") == 0 || settings_has(settings, "qk_rope_head_dim");
    double share =
        whole ? 1 : parameter(scaling, key, settings_positive(settings, settings->values, key, 1));
    if (share != 1 && !settings_has(settings, key))
        settings_lack(settings, "%s with a %s", architecture->family->type, key);
    settings_require(settings, share <= 1, "%s is over 1", key);

    int64_t width = (int64_t)((double)size * fmin(share, 1));
    if (width < 2 || width % 2)
        settings_lack(settings, "RoPE over %" PRId64 " channels", width);
    return width;
}

/* `parameters` may be NULL. A theta among them beats the one under `theta_key`. */
static void add_rope(struct architecture *architecture, const json_t *parameters,
                     const char *theta_key, int64_t head_size)
{
    struct settings *settings = &architecture->settings;
    struct rope *rope = &architecture->decoder->ropes[architecture->decoder->rope_count++];
    struct scaling scaling = {.settings = settings, .parameters = parameters, .rope = rope};
    settings_require(settings, !parameters || json_is_object(parameters),
                     "rope_scaling and rope_parameters must be objects");
    rope->theta = parameter(&scaling, "rope_theta",
                            settings_positive(settings, settings->values, theta_key, 1e4));
    rope->head_size = head_size;
    rope->width = rotated_width(architecture, &scaling, head_size);
    rope->magnitude = rope->score_scale = 1;
    rope->frequencies = NEW(float, rope->width / 2);
    settings_require_memory(settings, rope->frequencies);
    if (!rope->frequencies)
        return;
    for (int64_t i = 0; i < rope->width / 2; i++)
        rope->frequencies[i] = rope_plain_frequency(rope, i);
    apply_scaling(architecture, &scaling);
}

void ropes_make(struct architecture *architecture, int64_t head_size, int64_t windowed_size)
{
    json_t *old = config_first(architecture->settings.values, "rope_scaling");
    const json_t *new = config_first(architecture->settings.values, "rope_parameters");
    if (json_is_object(old) && !json_object_size(old))
        old = NULL;
    if (!architecture->family->local_rope) {
        if (config_first(old ? old : new, "full_attention sliding_attention"))
            settings_lack(&architecture->settings, "%s with a RoPE for each type of layer",
                          architecture->family->type);
        add_rope(architecture, old ? old : new, "rope_theta", head_size);
        return;
    }
    /* Here the old spelling adds to the full layers' parameters. */
    json_t *given = json_object_get(new, "full_attention");
    json_t *full = json_is_object(given) ? json_copy(given) : json_object();
    bool failed = json_is_object(old) && json_object_update(full, old);
    settings_require_memory(&architecture->settings, failed ? NULL : full);
    add_rope(architecture, full, "rope_theta", head_size);
    json_decref(full);
    add_rope(architecture, config_first(new, "sliding_attention"), "rope_local_base_freq",
             windowed_size);
}
