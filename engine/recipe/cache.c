#include "engine/recipe/cache.h"

#include <string.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"

/* Sizes are doubles here, so that no config can overflow them. */

static double tokens_held(int64_t context, int64_t window)
{
    return (double)(window > 0 ? min64(context, window) : context);
}

/* One key for each `ratio` tokens, in the layers that choose keys themselves. */
static double indexer_values(const struct decoder *decoder, int layer, int64_t context)
{
    for (int i = decoder->layer_starts[layer]; i < decoder->layer_starts[layer + 1]; i++) {
        const struct op *ops = decoder->sublayers[i].ops;
        const struct op *select = &ops[sublayer_find(&decoder->sublayers[i], OP_SELECT)];
        if (select->kind == OP_SELECT)
            return (double)ops[select->in[1]].width * (double)context /
                   (double)max64(select->select.ratio, 1);
    }
    return 0;
}

/* A layer without attention, or with an earlier layer's keys, has `cached` 0. */
static double decoder_values(const struct quench_model *model, int64_t context, int64_t cards)
{
    double values = 0;
    for (int i = 0; i < model->decoder->layer_count; i++) {
        const struct attention *attention = decoder_attention(model->decoder, i);
        bool latent =
            decoder_find(model->decoder, i, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_KV_A) != NONE;
        double entries = attention->ratio ? (double)context / (double)attention->ratio : 0;
        values += (double)attention->cached * (tokens_held(context, attention->window) + entries) /
                  (double)(latent ? 1 : max64(1, min64(cards, attention->kv_heads)));
        values += indexer_values(model->decoder, i, context);
    }
    return values;
}

static int64_t setting(const json_t *config, const char *key, int64_t fallback)
{
    int64_t value = json_whole(config, key, 0);
    return value > 0 ? value : fallback;
}

static double config_width(const json_t *config, int64_t hidden_size, int64_t cards)
{
    if (setting(config, "kv_lora_rank", 0))
        return (double)setting(config, "kv_lora_rank", 0) + setting(config, "qk_rope_head_dim", 0);
    int64_t heads = setting(config, "num_attention_heads", setting(config, "n_head", 0));
    if (!heads)
        return 0;
    int64_t head_size = setting(config, "head_dim", hidden_size / heads);
    int64_t kv_heads = json_is_true(json_object_get(config, "multi_query")) ? 1 : heads;
    kv_heads = setting(config, "num_key_value_heads", kv_heads);
    return (double)kv_heads / (double)min64(cards, kv_heads) *
           ((double)head_size + setting(config, "v_head_dim", head_size));
}

/* Linear attention and state-space layers keep a state that does not grow, and count as none. */
static double config_tokens(const json_t *config, int layer, int64_t context)
{
    int64_t window = setting(config, "sliding_window", 0);
    const char *letters = json_string_value(json_object_get(config, "hybrid_override_pattern"));
    if (letters)
        return (size_t)layer < strlen(letters) && letters[layer] == '*' ? (double)context : 0;
    const json_t *types = json_object_get(config, "layer_types");
    const char *type = json_string_value(json_array_get(
        types ? types : json_object_get(config, "layers_block_type"), (size_t)layer));
    if (type && strcmp(type, "hybrid") == 0)
        return (double)context;
    if (layer % setting(config, "attn_layer_period", 1) != setting(config, "attn_layer_offset", 0))
        return 0;
    if (type && strstr(type, "sliding"))
        return tokens_held(context, window);
    if (type && strstr(type, "chunked"))
        return tokens_held(context, setting(config, "attention_chunk_size", 0));
    if (type)
        return strstr(type, "attention") && !strstr(type, "linear") ? (double)context : 0;
    if ((layer + 1) % setting(config, "full_attention_interval", 1))
        return 0;
    int64_t period = setting(config, "sliding_window_pattern", 0);
    bool full = json_is_false(json_object_get(config, "use_sliding_window")) ||
                (period && (layer + 1) % period == 0);
    return tokens_held(context, full ? 0 : window);
}

static double config_values(const struct quench_model *model, int64_t context, int64_t cards)
{
    double tokens = 0;
    for (int i = 0; i < model->info.layer_count; i++)
        tokens += config_tokens(model->text_config, i, context);
    return tokens * config_width(model->text_config, model->info.hidden_size, cards);
}

int64_t cache_bytes_on_card(const struct qconfig *qconfig, int64_t context, int64_t cards)
{
    const struct quench_model *model = qconfig->model;
    double bytes = (qconfig->fp8_cache ? 1 : 2) *
                   (model->decoder ? decoder_values : config_values)(model, context, cards);
    return (int64_t)(bytes < 0x1p61 ? bytes : 0x1p61);
}

int64_t cache_bytes(const struct qconfig *qconfig, int64_t context)
{
    return cache_bytes_on_card(qconfig, context, 1);
}

int64_t cache_longest_context(const struct quench_model *model)
{
    return setting(model->text_config, "max_position_embeddings", 0);
}
