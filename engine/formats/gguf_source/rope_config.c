/* The RoPE of a config.json that is made from a GGUF file. */
#include <math.h>

#include "engine/formats/gguf_source/reading.h"

enum { MOST_PAIRS = 8192 };

/*
 * Llama 3 divides the frequency f by 1 / (s + (1 - s) / factor), where s = slope f - offset, held
 * to [0, 1]. The line is laid through the outermost pairs between those ends, or with fewer than
 * two such, through their neighbours.
 */
static void put_llama3(struct reading *self, json_t *rope, const float *divisors, int64_t count,
                       double theta)
{
    enum { TRAINED = 8192 };
    double factor = divisors[count - 1], f[2], s[2];
    int64_t first = 0, last = count - 1;
    while (first < last && divisors[first + 1] <= 1)
        first++;
    while (last > first && divisors[last - 1] >= factor)
        last--;
    if (factor <= 1 || !require(self, first < last, "has rope_freqs that no config can say"))
        return;
    int64_t ends[2] = {first + (last - first > 1), last - (last - first > 2)};
    double step = pow(theta, -1 / (double)count);
    for (int i = 0; i < 2; i++) {
        f[i] = TRAINED * pow(step, (double)ends[i]) / (2 * M_PI);
        s[i] = (factor / divisors[ends[i]] - 1) / (factor - 1);
    }
    double slope = (s[0] - s[1]) / (f[0] - f[1]);
    if (last - first == 2)
        slope = fmax(slope, (1 - s[0]) / (f[0] / step - f[0]));
    double low = f[0] - s[0] / slope, high = low + 1 / slope;
    for (int64_t i = 0; i < count; i++) {
        double turns = TRAINED * pow(step, (double)i) / (2 * M_PI);
        double share = fmin(fmax((turns - low) * slope, 0), 1);
        require(self, low > 0 && fabs(divisors[i] * (share + (1 - share) / factor) - 1) < 1e-4,
                "has rope_freqs that no config can say");
    }
    set(self, rope, "rope_type", json_string("llama3"));
    set(self, rope, "factor", json_of_float(factor));
    set(self, rope, "low_freq_factor", json_of_float(fabs(low - 1) < 1e-4 ? 1 : low));
    set(self, rope, "high_freq_factor", json_of_float(fabs(high - 4) < 1e-4 ? 4 : high));
    set(self, rope, "original_max_position_embeddings", json_integer(TRAINED));
}

static void put_factors(struct reading *self, json_t *rope, double theta)
{
    static const char *const lists[][2] = {{"long_factor", "rope_factors_long.weight"},
                                           {"short_factor", "rope_factors_short.weight"}};
    float values[MOST_PAIRS];
    int64_t count = read_vector(self, NONE, "rope_freqs.weight", values, MOST_PAIRS), turning = 0;
    while (turning < count && values[turning] < 1e20F)
        turning++;
    if (count && self->traits->shared_layers) {
        set(self, rope, "rope_type", json_string("proportional"));
        set(self, rope, "partial_rotary_factor", json_real((double)turning / (double)count));
        if (turning && values[0] != 1)
            set(self, rope, "factor", json_of_float(values[0]));
    } else if (count) {
        put_llama3(self, rope, values, count, theta);
    }
    for (int i = 0; i < COUNT_OF(lists); i++) {
        if (!(count = read_vector(self, NONE, lists[i][1], values, MOST_PAIRS)))
            return;
        json_t *list = json_array();
        for (int64_t k = 0; k < count; k++)
            append(self, list, json_of_float(values[k]));
        set(self, rope, lists[i][0], list);
    }
    set(self, rope, "rope_type", json_string("longrope"));
    set(self, rope, "attention_factor", json_real(real(self, "rope.scaling.attn_factor", 1)));
    copy(self, self->config, "original_max_position_embeddings",
         "rope.scaling.original_context_length");
}

/* See put_yarn in metadata.c. */
static void put_yarn(struct reading *self, json_t *rope)
{
    bool latent = family_reads(self, "kv_lora_rank");
    double weight = real(self, "rope.scaling.yarn_log_multiplier", 0) * (latent ? 10 : 1);
    double logarithm = log(fmax(real(self, "rope.scaling.factor", 1), 1));
    double implied =
        latent && weight > 0 ? 1 : (10 + logarithm) / (10 + fmax(weight, 0) * logarithm);
    if (weight > 0) {
        set(self, rope, "mscale", json_of_float(latent ? weight : 1));
        set(self, rope, "mscale_all_dim", json_of_float(weight));
    }
    if (json_object_get(self->keys, "rope.scaling.attn_factor") &&
        self->traits->windows != WINDOWS_COMPRESSED)
        set(self, rope, "attention_factor",
            json_of_float(implied * real(self, "rope.scaling.attn_factor", 1)));
    if (self->traits->rounds_ramp)
        set(self, rope, "truncate", json_false());
    copy(self, rope, "truncate", "rope.scaling.yarn_truncate");
    copy(self, rope, "beta_fast", "rope.scaling.yarn_beta_fast");
    copy(self, rope, "beta_slow", "rope.scaling.yarn_beta_slow");
    copy(self, rope, "original_max_position_embeddings", "rope.scaling.original_context_length");
    copy(self, rope, "llama_4_scaling_beta", "attention.temperature_scale");
}

/* One that gives the width back when it is rounded down. */
static double share_of(int64_t width, int64_t head_size)
{
    double share = width && head_size ? (double)width / (double)head_size : 1;
    return share * (double)head_size < (double)width ? nextafter(share, 1) : share;
}

static json_t *by_layer_type(struct reading *self, json_t *full, double theta, int64_t head_size)
{
    json_t *windowed = json_pack("{ss sf}", "rope_type", "default", "rope_theta", theta);
    int64_t width = of_layer(self, "rope.dimension_count", 0, 0);
    if (family_reads(self, "partial_rotary_factor") && !self->traits->shared_layers) {
        set(self, full, "partial_rotary_factor", json_real(share_of(width, head_size)));
        width = of_layer(self, "rope.dimension_count_swa", 0, width);
        set(self, windowed, "partial_rotary_factor", json_real(share_of(width, head_size)));
    }
    return json_pack("{sO so}", "full_attention", full, "sliding_attention", windowed);
}

void gguf_config_put_rope(struct reading *self, int64_t head_size)
{
    if (self->family->no_rope)
        return;
    double theta = real(self, "rope.freq_base", 1e4);
    double local =
        real(self, "rope.freq_base_swa", self->family->windows == WINDOW_LATE ? theta : 1e4);
    double factor = real(self, "rope.scaling.factor", real(self, "rope.scale_linear", 0));
    const char *type = name_or(json_string_value(json_object_get(self->keys, "rope.scaling.type")),
                               factor > 0 && factor != 1 ? "linear" : "none");
    json_t *rope = json_pack("{ss}", "rope_type", "default");
    if (strcmp(type, "linear") == 0 || strcmp(type, "yarn") == 0) {
        set(self, rope, "rope_type", json_string(type));
        set(self, rope, "factor", json_real(factor > 0 ? factor : 1));
    } else {
        require(self, !strcmp(type, "none") || !strcmp(type, "longrope"),
                "has a rope.scaling.type that quench does not know");
    }
    if (strcmp(type, "yarn") == 0)
        put_yarn(self, rope);
    put_factors(self, rope, theta);
    json_t *sections = json_object_get(self->keys, "rope.dimension_sections");
    require(self, !sections || self->traits->mrope[0], "has M-RoPE, which this family lacks");
    if (json_array_size(sections) >= 3) {
        set(self, rope, "mrope_section",
            json_pack("[OOO]", json_array_get(sections, 0), json_array_get(sections, 1),
                      json_array_get(sections, 2)));
        set(self, rope, "mrope_interleaved", json_true());
    }
    int64_t width = of_layer(self, "rope.dimension_count", 0, 0);
    double share = share_of(width, head_size);
    if (!family_reads(self, "qk_rope_head_dim") && !self->traits->shared_layers) {
        require(self, share == 1 || family_reads(self, "partial_rotary_factor"),
                "has RoPE on a part of each head, which this family lacks");
        if (width || !family_reads(self, "partial_rotary_factor") || !self->family->adjacent_rope)
            put(self, "partial_rotary_factor", json_real(share));
    }
    put(self, "rope_local_base_freq", json_real(local));
    put(self, "rope_theta", json_real(theta));
    if (!family_reads(self, "rope_parameters")) {
        bool plain = json_object_size(rope) == 1;
        put(self, "rope_scaling", plain ? json_null() : json_incref(rope));
    } else {
        set(self, rope, "rope_theta", json_real(theta));
        put(self, "rope_parameters",
            self->family->local_rope ? by_layer_type(self, rope, local, head_size)
                                     : json_incref(rope));
    }
    json_decref(rope);
}
