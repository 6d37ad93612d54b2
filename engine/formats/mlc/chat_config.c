#include "engine/formats/mlc/chat_config.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/mlc/container.h"
#include "engine/formats/mlc/conversation.h"
#include "engine/formats/mlc/mode.h"
#include "engine/formats/mlc/tokens.h"
#include "engine/model/settings.h"
#include "engine/text/generation.h"

enum { UNUSED = -1, ATTENTION_SINKS = 4, BATCH_SIZE = 128 };

/* An object being built. It becomes NULL when memory runs out. */
static void put(json_t **object, const char *key, json_t *value)
{
    if (json_object_set_new(*object, key, value) == 0)
        return;
    json_decref(*object);
    *object = NULL;
}

/* ---- model_config ---- */

static json_t *rope_base(const struct quench_model *model)
{
    const json_t *given = config_first(mlc_rope_settings(model), "rope_theta");
    given = given ? given : config_first(model->text_config, "rope_theta");
    double usual = model->info.expert_count ? 1e6 : 1e4;
    double base = given ? json_number_value(given) : usual;
    return base == floor(base) && base < 0x1p53 ? json_integer((json_int_t)base) : json_real(base);
}

static json_t *rope_scaling(const struct quench_model *model)
{
    if (!mlc_rope_type(model))
        return json_null();
    json_t *scaling = json_copy(mlc_rope_settings(model));
    json_object_del(scaling, "rope_theta");
    put(&scaling, "rope_type", json_string(mlc_rope_type(model)));
    return scaling;
}

/* The shortest decimal that the float came from. */
static json_t *decimal(float value)
{
    char text[32];
    snprintf(text, sizeof text, "%.7g", (double)value);
    return json_real(strtod(text, NULL));
}

/* Where MLC has no sliding window, the context ends before one would matter. */
static void put_windows(json_t **object, const struct quench_model *model)
{
    const struct mlc_family *family = mlc_family_of(model);
    const struct decoder *decoder = model->decoder;
    int64_t window = 0;
    for (int i = 0; i < decoder->layer_count; i++)
        window = max64(window, decoder_attention(decoder, i)->window);
    int64_t context = window ? min64(window, decoder->max_positions) : decoder->max_positions;
    bool slides = family->slides && window;
    put(object, "context_window_size", json_integer(slides ? UNUSED : context));
    put(object, "sliding_window_size", json_integer(slides ? window : UNUSED));
    put(object, "prefill_chunk_size", json_integer(min64(context, family->longest_prefill)));
    put(object, "attention_sink_size", json_integer(family->slides ? ATTENTION_SINKS : UNUSED));
    put(object, "tensor_parallel_shards", json_integer(1));
    put(object, "pipeline_parallel_stages", json_integer(1));
}

static json_t *model_config(const struct quench_model *model)
{
    const struct mlc_family *family = mlc_family_of(model);
    const struct decoder *decoder = model->decoder;
    bool sparse = decoder_is_sparse(decoder, 0);
    int down = decoder_find(decoder, 0, sparse ? QUENCH_BLOCK_EXPERTS : QUENCH_BLOCK_MLP,
                            QUENCH_ROLE_DOWN);
    int q = decoder_find(decoder, 0, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_Q);
    json_t *object = json_object();
    put(&object, "hidden_size", json_integer(decoder->hidden_size));
    put(&object, "intermediate_size", json_integer(model->modules[down].about.columns));
    put(&object, "num_attention_heads", json_integer(decoder_attention(decoder, 0)->heads));
    put(&object, "num_key_value_heads", json_integer(decoder_attention(decoder, 0)->kv_heads));
    put(&object, "head_dim", json_integer(decoder_attention(decoder, 0)->head_size));
    put(&object, "num_hidden_layers", json_integer(decoder->layer_count));
    put(&object, "rms_norm_eps", decimal(decoder_op(decoder, 0, OP_NORM)->norm.epsilon));
    put(&object, "vocab_size", json_integer(decoder->vocabulary_size));
    put(&object, family->qwen_settings ? "rope_theta" : "position_embedding_base",
        rope_base(model));
    if (family->can_tie)
        put(&object, "tie_word_embeddings", json_boolean(mlc_ties_head(model)));
    if (family->scales_rope)
        put(&object, "rope_scaling", rope_scaling(model));
    if (family->qwen_settings) {
        put(&object, "hidden_act", json_string("silu"));
        put(&object, "attention_bias", json_boolean(model->modules[q].bias != NONE));
    }
    if (sparse) {
        put(&object, "num_local_experts", json_integer(decoder->routing.expert_count));
        put(&object, "num_experts_per_tok", json_integer(decoder->routing.active_count));
    }
    put_windows(&object, model);
    if (!family->slides) {
        json_object_del(object, "sliding_window_size"); /* the key alone changes what is compiled */
        json_object_del(object, "attention_sink_size");
    }
    put(&object, "max_batch_size", json_integer(BATCH_SIZE));
    return object;
}

/* ---- The rest ---- */

/* From generation_config.json, else from config.json, else the tokenizer's, else MLC's default. */
static void put_generation(json_t **object, const json_t *generation, const json_t *config,
                           const struct tokenizer *tokenizer)
{
    static const struct {
        const char *key;
        int usual;
    } settings[] = {{"temperature", 1},
                    {"presence_penalty", 0},
                    {"frequency_penalty", 0},
                    {"repetition_penalty", 1},
                    {"top_p", 1},
                    {"pad_token_id", 0},
                    {"bos_token_id", 1},
                    {"eos_token_id", 2}};
    for (int i = 0; i < COUNT_OF(settings); i++) {
        const char *key = settings[i].key;
        char token[sizeof "eos_token"];
        snprintf(token, sizeof token, "%.*s", (int)sizeof token - 1, key);
        int32_t named = tokenizer ? tokenizer_named_id(tokenizer, token) : NO_TOKEN;
        json_t *given = config_first(generation, key);
        given = given ? given : config_first(config, key);
        if (string_ends_with(key, "_id"))
            put(object, key,
                given ? json_incref(given)
                      : json_integer(named != NO_TOKEN && named < tokenizer->id_count
                                         ? named
                                         : settings[i].usual));
        else
            put(object, key, json_real(given ? json_number_value(given) : settings[i].usual));
    }
}

static json_t *tokenizer_files(const char *folder)
{
    static const char *const names[] = {"tokenizer.model",   "tokenizer.json",
                                        "vocab.json",        "merges.txt",
                                        "added_tokens.json", "tokenizer_config.json"};
    json_t *files = json_array();
    for (int i = 0; files && i < COUNT_OF(names); i++) {
        char *path = string_format("%s/%s", folder, names[i]);
        if (!path || (path_exists(path) && json_array_append_new(files, json_string(names[i])))) {
            json_decref(files);
            files = NULL;
        }
        free(path);
    }
    return files;
}

static json_t *chat_config(const struct output *output, const json_t *generation,
                           const struct tokenizer *tokenizer, const struct template_parts *template)
{
    const struct qconfig *qconfig = output->qconfig;
    const struct quench_model *model = qconfig->model;
    const struct mlc_family *family = mlc_family_of(model);
    int64_t vocabulary = model->decoder->vocabulary_size;
    json_t *object =
        json_pack("{s:s, s:s, s:s, s:o}", "version", "0.1.0", "model_type", family->type,
                  "quantization", mlc_mode_of(qconfig)->name, "model_config", model_config(model));
    put(&object, "vocab_size", json_integer(vocabulary));
    put(&object, "active_vocab_size",
        json_integer(tokenizer && tokenizer->id_count ? min64(tokenizer->id_count, vocabulary)
                                                      : vocabulary));
    put_windows(&object, model);
    put_generation(&object, generation, model->text_config, tokenizer);
    put(&object, "tokenizer_files", tokenizer_files(output->folder));
    put(&object, "tokenizer_info", mlc_tokenizer_info(tokenizer));
    json_t *end = json_object_get(object, "eos_token_id");
    json_t *ends = json_is_array(end) ? json_incref(end) : json_pack("[O]", end);
    put(&object, "conv_template",
        ends ? mlc_conversation(qconfig->conv_template, family, tokenizer, template,
                                json_object_get(object, "bos_token_id"), ends)
             : NULL);
    json_decref(ends);
    return object;
}

enum quench_status mlc_chat_config_write(const struct output *output, struct quench_error *error)
{
    const struct quench_model *model = output->qconfig->model;
    char *path = string_format("%s/%s", output->folder, MLC_CHAT_CONFIG);
    json_t *generation = NULL, *config = NULL;
    struct tokenizer *tokenizer = NULL;
    struct template_parts template = {0};
    enum quench_status status =
        path ? tokenizer_inspect(model, &tokenizer, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = generation_read(model, tokenizer, &generation, error);
    if (status == QUENCH_OK && !output->qconfig->conv_template)
        status = template_parts_find(model, &template, error);
    if (status == QUENCH_OK)
        status = mlc_tokenizer_amend(output, tokenizer, error);
    if (status == QUENCH_OK) {
        config = chat_config(output, generation, tokenizer, &template);
        status = config ? json_file_save(path, config, error) : FAIL_MEMORY(error);
    }
    json_decref(config);
    json_decref(generation);
    template_parts_free(&template);
    tokenizer_close(tokenizer);
    free(path);
    return status;
}
