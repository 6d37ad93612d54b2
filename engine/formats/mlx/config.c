#include "engine/formats/mlx/config.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/formats/hf/targets.h"
#include "engine/formats/mlx/parameters.h"

/* Keys of a wrapper that beat its decoder's. */
#define OUTER_KEYS "bos_token_id eos_token_id pad_token_id dtype torch_dtype transformers_version"
/* transformers, through which mlx-lm loads the tokenizer, refuses integers for these. */
#define REAL_KEYS "*_factor *_limit *_multiplier *_scaling *_softcapping"

struct making {
    const struct quench_model *model;
    const struct decoder *decoder;
    const struct mlx_family *family;
    struct settings settings;
    bool failed; /* memory ran out */
};

/* Takes `value`. */
static void put(struct making *making, json_t *object, const char *key, json_t *value)
{
    making->failed |= json_object_set_new(object, key, value) != 0;
}

enum quench_status mlx_settings_open(const struct quench_model *model, struct settings *settings,
                                     struct quench_error *error)
{
    return settings_open(settings, model->decoder->family, model->text_config,
                         model->text_config != model->config, error);
}

bool mlx_next_word(const char **words, struct mlx_word *word)
{
    if (!*words || !**words)
        return false;
    int key = (int)strcspn(*words, " =:"), all = (int)strcspn(*words, " ");
    *word = (struct mlx_word){.sign = (char)(key < all ? (*words)[key] : 0)};
    snprintf(word->key, sizeof word->key, "%.*s", key, *words);
    if (word->sign)
        snprintf(word->value, sizeof word->value, "%.*s", all - key - 1, *words + key + 1);
    *words += all + ((*words)[all] == ' ');
    return true;
}

/* ---- Layers ---- */

bool mlx_layer_is_full(const struct decoder *decoder, int layer)
{
    const struct attention *attention = decoder_attention(decoder, layer);
    return attention->heads && !attention->window;
}

int mlx_layer_period(const struct decoder *decoder)
{
    for (int layer = 0; layer < decoder->layer_count; layer++)
        if (mlx_layer_is_full(decoder, layer))
            return layer + 1;
    return 0;
}

int mlx_dense_layers(const struct decoder *decoder)
{
    int count = 0;
    while (count < decoder->layer_count && !decoder_is_sparse(decoder, count))
        count++;
    return count;
}

/* These give a layer's entry in a list, or null to have none. */
typedef json_t *layer_value(const struct decoder *decoder, int layer);

/* mlx-lm needs one full layer, and so runs a model that has none without its windows. */
static json_t *layer_type(const struct decoder *decoder, int layer)
{
    const struct attention *attention = decoder_attention(decoder, layer);
    return json_string(!attention->heads                                ? "conv"
                       : attention->window && mlx_layer_period(decoder) ? "sliding_attention"
                                                                        : "full_attention");
}

static json_t *is_windowed(const struct decoder *decoder, int layer)
{
    return json_integer(decoder_attention(decoder, layer)->window > 0);
}

static json_t *is_indexed(const struct decoder *decoder, int layer)
{
    return json_integer(decoder_op(decoder, layer, OP_SELECT)->kind == OP_SELECT);
}

static json_t *is_sparse(const struct decoder *decoder, int layer)
{
    return json_integer(decoder_is_sparse(decoder, layer));
}

static json_t *mlp_type(const struct decoder *decoder, int layer)
{
    return json_string(decoder_is_sparse(decoder, layer) ? "sparse" : "dense");
}

static json_t *if_dense(const struct decoder *decoder, int layer)
{
    return decoder_is_sparse(decoder, layer) ? json_null() : json_integer(layer);
}

static json_t *if_full(const struct decoder *decoder, int layer)
{
    return mlx_layer_is_full(decoder, layer) ? json_integer(layer) : json_null();
}

static json_t *theta(const struct decoder *decoder, int layer)
{
    return json_real(decoder_op(decoder, layer, OP_ROPE)->kind ? decoder->ropes[0].theta : 0);
}

static json_t *list_layers(struct making *making, layer_value *value)
{
    json_t *list = json_array();
    for (int layer = 0; layer < making->decoder->layer_count; layer++) {
        json_t *own = value(making->decoder, layer);
        making->failed |= !json_is_null(own) && json_array_append_new(list, own);
    }
    return list;
}

/* ---- The family's keys ---- */

static json_t *setting(const struct making *making, const char *key)
{
    json_t *value = json_object_get(making->settings.values, key);
    if (json_is_integer(value) && name_matches(key, REAL_KEYS))
        return json_real(json_number_value(value));
    return value ? json_incref(value) : json_null();
}

static json_t *derive(struct making *making, const char *key)
{
    static const struct {
        const char *key;
        layer_value *value;
    } lists[] = {{"layer_types", layer_type},           {"hybrid_layer_pattern", is_windowed},
                 {"sparse_attention_freq", is_indexed}, {"moe_layer_freq", is_sparse},
                 {"mlp_layer_types", mlp_type},         {"mlp_only_layers", if_dense},
                 {"full_attn_idxs", if_full},           {"layer_rope_theta", theta}};
    for (int i = 0; i < COUNT_OF(lists); i++)
        if (strcmp(key, lists[i].key) == 0)
            return list_layers(making, lists[i].value);
    const struct decoder *decoder = making->decoder;
    const struct attention *full =
        decoder_attention(decoder, (int)max64(mlx_layer_period(decoder) - 1, 0));
    if (name_matches(key, "full_attention_interval sliding_window_pattern"))
        return json_integer(mlx_layer_period(decoder));
    if (name_matches(key, "rope_local_base_freq swa_rope_theta"))
        return json_real(decoder->ropes[1].theta);
    if (strcmp(key, "first_k_dense_replace") == 0)
        return json_integer(mlx_dense_layers(decoder));
    if (strcmp(key, "rotary_dim") == 0)
        return json_integer(decoder->ropes[0].width);
    if (strcmp(key, "global_head_dim") == 0)
        return json_integer(full->head_size);
    if (strcmp(key, "num_global_key_value_heads") == 0)
        return json_integer(full->kv_heads);
    if (strcmp(key, "swa_num_key_value_heads") == 0)
        return json_integer(2 * full->kv_heads);
    if (strcmp(key, "n_shared_experts") == 0 && !settings_count(&making->settings, key, 0))
        return json_null();
    return setting(making, key);
}

static void put_settings(struct making *making, json_t *config)
{
    const char *key, *words = making->family->keys;
    json_t *value;
    json_object_foreach(making->settings.values, key, value)
    {
        if (!json_object_get(config, key) && strcmp(key, "num_experts") != 0 &&
            (json_is_number(value) || json_is_boolean(value)))
            put(making, config, key, setting(making, key));
    }
    int64_t heads = settings_size(&making->settings, "num_attention_heads", 1);
    if (!json_member(config, "num_key_value_heads"))
        put(making, config, "num_key_value_heads", json_integer(heads));
    if (!json_member(config, "head_dim") && !settings_has(&making->settings, "kv_lora_rank"))
        put(making, config, "head_dim", json_integer(making->decoder->hidden_size / heads));
    /* Several classes that mlx-lm builds on Llama's would heed a list that transformers ignores. */
    if (!settings_has(&making->settings, "layer_types"))
        json_object_del(config, "layer_types");
    put(making, config, "tie_word_embeddings", json_boolean(mlx_ties_head(making->model)));
    for (struct mlx_word word; mlx_next_word(&words, &word);)
        put(making, config, word.key,
            word.sign == ':'   ? json_loads(word.value, JSON_DECODE_ANY, NULL)
            : word.sign == '=' ? setting(making, word.value)
                               : derive(making, word.key));
}

/* ---- RoPE ---- */

/* mlx-lm has no attention_factor, and weighs mscale otherwise when it is given alone. */
static void put_magnitude(struct making *making, json_t *parameters, const struct rope *rope)
{
    double step = 0.1 * log(rope->factor);
    const json_t *given = json_member(parameters, "mscale");
    double below = 1 + step * json_number_value(json_member(parameters, "mscale_all_dim"));
    double theirs = (1 + step * (given ? json_number_value(given) : 1)) / below;
    if (step > 0 && fabs(theirs - rope->magnitude) > 1e-6)
        put(making, parameters, "mscale", json_real((rope->magnitude * below - 1) / step));
}

/* `given` and `over` are the source's, either of which may be NULL. */
static json_t *rope_parameters(struct making *making, const struct rope *rope, json_t *given,
                               json_t *over)
{
    static const char *const types[] = {
        [ROPE_PLAIN] = "default", [ROPE_LINEAR] = "linear", [ROPE_LLAMA3] = "llama3",
        [ROPE_YARN] = "yarn",     [ROPE_LONG] = "longrope", [ROPE_PROPORTIONAL] = "proportional"};
    json_t *parameters = json_object(), *sources[] = {given, over}, *value;
    const char *key;
    for (int i = 0; i < COUNT_OF(sources); i++) {
        json_object_foreach(sources[i], key, value)
        {
            if (!json_is_null(value))
                put(making, parameters, key, json_incref(value));
        }
    }
    put(making, parameters, "rope_type", json_string(types[rope->scaling]));
    put(making, parameters, "type", json_string(types[rope->scaling]));
    put(making, parameters, "rope_theta", json_real(rope->theta));
    if (rope->scaling != ROPE_PLAIN && rope->scaling != ROPE_PROPORTIONAL)
        put(making, parameters, "factor", json_real(rope->factor));
    if (rope->scaling == ROPE_LLAMA3 || rope->scaling == ROPE_YARN || rope->scaling == ROPE_LONG)
        put(making, parameters, "original_max_position_embeddings",
            json_integer(rope->trained_positions));
    if (rope->scaling == ROPE_YARN)
        put_magnitude(making, parameters, rope);
    if (making->decoder->family->growing_queries) {
        if (rope->query_growth == 0)
            put(making, parameters, "llama_4_scaling_beta", json_real(0));
        put(making, parameters, "original_max_position_embeddings",
            json_integer(rope->scaling ? rope->trained_positions : making->decoder->max_positions));
    }
    json_t *share = json_member(making->settings.values, "partial_rotary_factor");
    if (share && !json_member(parameters, "partial_rotary_factor"))
        put(making, parameters, "partial_rotary_factor", json_incref(share));
    return parameters;
}

static void put_ropes(struct making *making, json_t *config)
{
    const struct rope *ropes = making->decoder->ropes;
    json_t *old = json_member(making->settings.values, "rope_scaling"),
           *new = json_member(making->settings.values, "rope_parameters");
    bool two = making->decoder->rope_count > 1;
    json_t *full = two ? rope_parameters(making, ropes, json_member(new, "full_attention"), old)
                       : rope_parameters(making, ropes, json_object_size(old) ? old : new, NULL);
    json_object_del(config, "rope_parameters");
    json_object_del(config, "rope_scaling");
    if (making->family->traits & MLX_ROPE_PARAMETERS) {
        json_object_del(config, "rope_theta");
        put(making, config, "rope_parameters",
            two ? json_pack("{soso}", "full_attention", full, "sliding_attention",
                            rope_parameters(making, &ropes[1],
                                            json_member(new, "sliding_attention"), NULL))
                : full);
        return;
    }
    json_t *share = json_object_get(full, "partial_rotary_factor");
    if (share)
        put(making, config, "partial_rotary_factor", json_incref(share));
    put(making, config, "rope_theta", json_real(ropes->theta));
    put(making, config, "rope_scaling", ropes->scaling ? json_incref(full) : json_null());
    if (ropes->scaling == ROPE_LONG)
        put(making, config, "original_max_position_embeddings",
            json_integer(ropes->trained_positions));
    json_decref(full);
}

/* ---- Quantization ---- */

static json_t *describe_storage(struct mlx_storage storage)
{
    return storage.bits ? json_pack("{sisiss}", "group_size", storage.group, "bits", storage.bits,
                                    "mode", storage.fp4 ? "mxfp4" : "affine")
                        : json_false();
}

/* Each module that differs from the leading scheme has an entry, which is false if it is kept. */
static json_t *describe_quantization(struct making *making, const struct qconfig *qconfig)
{
    int leading = leading_scheme(qconfig);
    json_t *usual = describe_storage(
        leading == NONE ? (struct mlx_storage){.bits = 4, .group = 64}
                        : mlx_storage_of(making->model, &qconfig->schemes[leading]));
    json_t *all = json_deep_copy(usual);
    struct mlx_parameter parameter;
    for (int at = 0; mlx_next_parameter(making->model, &at, &parameter);) {
        if (parameter.kind != MLX_MATRIX ||
            module_is_router(&making->model->modules[mlx_module(&parameter, 0)].about))
            continue;
        char name[WEIGHT_NAME_SIZE];
        mlx_name(making->model, &parameter, making->family->traits & MLX_NESTED, name);
        char *end = name + strlen(name);
        json_t *own = describe_storage(mlx_storage_in(qconfig, &parameter));
        for (int half = 0; half < parameter.halves && !json_equal(own, usual); half++) {
            stpcpy(end, mlx_half_name(&parameter, half));
            put(making, all, name, json_incref(own));
        }
        json_decref(own);
    }
    json_decref(usual);
    return all;
}

/* ---- The whole ---- */

static json_t *decoder_part(const struct quench_model *model, json_t *source)
{
    const char *key;
    json_t *part;
    json_object_foreach(model->config, key, part)
    {
        if (part == model->text_config)
            return json_object_get(source, key);
    }
    return source;
}

static void take_outer_keys(struct making *making, json_t *config, json_t *source)
{
    const char *key;
    json_t *value;
    json_object_foreach(config == source ? NULL : source, key, value)
    {
        if (name_matches(key, OUTER_KEYS) && !json_is_null(value))
            put(making, config, key, json_incref(value));
    }
}

static json_t *make(struct making *making, const struct qconfig *qconfig, json_t *source)
{
    const struct mlx_family *family = making->family;
    json_t *config = json_incref(decoder_part(making->model, source));
    take_outer_keys(making, config, source);
    put_settings(making, config);
    if (making->decoder->rope_count)
        put_ropes(making, config);
    if (family->traits & MLX_NESTED) {
        json_t *inner = config;
        put(making, inner, "model_type", json_string(family->family));
        take_outer_keys(making, config = json_object(), inner);
        put(making, config, "text_config", inner);
    }
    /* A family's other names, such as kimi_k2, choose the tokenizer too. */
    if (family->type || !json_says(config, "model_type", "kimi_k2"))
        put(making, config, "model_type", json_string(name_or(family->type, family->family)));
    json_t *quantization = describe_quantization(making, qconfig);
    put(making, config, "quantization", json_incref(quantization));
    put(making, config, "quantization_config", quantization);
    return config;
}

enum quench_status mlx_config_make(const struct qconfig *qconfig, json_t *source, json_t **config,
                                   struct quench_error *error)
{
    const struct quench_model *model = qconfig->model;
    struct making making = {model, model->decoder, .family = mlx_family_of(model)};
    enum quench_status status = mlx_settings_open(model, &making.settings, error);
    *config = status == QUENCH_OK ? make(&making, qconfig, source) : NULL;
    settings_close(&making.settings);
    return making.failed ? FAIL_MEMORY(error) : status;
}
