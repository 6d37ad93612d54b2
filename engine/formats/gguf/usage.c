#include "engine/formats/gguf/usage.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/names.h"
#include "engine/model/settings.h"
#include "engine/text/generation.h"
#include "engine/text/tokenizer/settings.h"

/* ---- Sampling ---- */

/* The keys of generation_config.json that convert_hf_to_gguf.py takes. */
static const struct {
    const char *key, *sources;
    bool whole;
} SAMPLING[] = {
    {"top_k", "top_k", true},
    {"top_p", "top_p", false},
    {"min_p", "min_p", false},
    {"xtc_probability", "xtc_probability", false},
    {"xtc_threshold", "xtc_threshold", false},
    {"temp", "temperature", false},
    {"penalty_last_n", "penalty_last_n", true},
    {"penalty_repeat", "penalty_repeat repetition_penalty", false},
    {"mirostat", "mirostat", true},
    {"mirostat_tau", "mirostat_tau", false},
    {"mirostat_eta", "mirostat_eta", false},
};

static enum quench_status put_sampling(struct gguf_writer *writer, const json_t *generation)
{
    writer->prefix = "general.sampling";
    for (int i = 0; i < COUNT_OF(SAMPLING); i++) {
        const json_t *given = config_first(generation, SAMPLING[i].sources);
        double value = json_number_value(given);
        if (given && (!json_is_number(given) || fabs(value) > INT32_MAX))
            return FAIL_INPUT(writer->error, "%s in " GENERATION_CONFIG " must be a number%s",
                              strchr(SAMPLING[i].sources, ' ') ? "repetition_penalty"
                                                               : SAMPLING[i].sources,
                              json_quotes_advice(given));
        if (given && SAMPLING[i].whole)
            gguf_put_integer(writer, SAMPLING[i].key, KIND_I32, (int64_t)value);
        else if (given)
            gguf_put_f32(writer, SAMPLING[i].key, value);
    }
    writer->prefix = NULL;
    const json_t *suppressed = json_object_get(generation, "suppress_tokens");
    size_t count = json_array_size(suppressed);
    if (count)
        gguf_put_array(writer, "tokenizer.ggml.suppress_tokens", KIND_I32, (int64_t)count);
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_array_get(suppressed, i); /* llama.cpp skips those out of range */
        gguf_put_bytes(writer, &(int32_t){json_is_integer(id) ? json_integer_value(id) : -1}, 4);
    }
    return QUENCH_OK;
}

/* ---- Pooling ---- */

/* In the order of llama_pooling_type, from 1: as one switch each, and as pooling_mode names them.
 */
static const struct {
    const char *key, *name;
} POOLINGS[] = {{"pooling_mode_mean_tokens", "mean"},
                {"pooling_mode_cls_token", "cls"},
                {"pooling_mode_lasttoken", "lasttoken"}};
enum { POOLING_MEAN = 1 };

/* 0 unless the config asks for exactly one mode, and llama.cpp has it. */
static int pooling_type(json_t *config)
{
    const json_t *mode = json_member(config, "pooling_mode");
    const char *key,
        *name = json_string_value(json_array_size(mode) == 1 ? json_array_get(mode, 0) : mode);
    int type = 0, modes = mode != NULL;
    json_t *value;
    json_object_foreach(config, key, value)
    {
        modes += !mode && string_starts_with(key, "pooling_mode_") && json_is_true(value);
    }
    for (int i = 0; i < COUNT_OF(POOLINGS); i++)
        if (mode ? name && strcmp(name, POOLINGS[i].name) == 0
                 : json_is_true(json_object_get(config, POOLINGS[i].key)))
            type = i + 1;
    bool skips_prompt = json_is_false(json_object_get(config, "include_prompt"));
    return modes == 1 && !(skips_prompt && type == POOLING_MEAN) ? type : 0;
}

/* llama.cpp normalises the pooled vector unless it is told not to, and has no other module. */
static enum quench_status read_module(const struct quench_model *model, const json_t *module,
                                      int *type, struct quench_error *error)
{
    const char *class = steps_string(module, "type", "");
    if (string_ends_with(class, ".Transformer") || string_ends_with(class, ".Normalize"))
        return QUENCH_OK;
    if (!string_ends_with(class, ".Pooling") || *type)
        return FAIL_INPUT(error,
                          "modules.json has the module %.100s, which a GGUF file cannot hold: "
                          "choose another format",
                          class);
    char name[PATH_MAX];
    json_t *config;
    snprintf(name, sizeof name, "%s/config.json", steps_string(module, "path", ""));
    TRY(model_file_tree(model, name, &config, error));
    bool found = config != NULL;
    *type = pooling_type(config);
    json_decref(config);
    if (!found)
        return FAIL_INPUT(error, "modules.json calls for %.200s, which is missing: download it",
                          name);
    return *type ? QUENCH_OK
                 : FAIL_INPUT(error,
                              "llama.cpp cannot pool as %.200s asks, only by the first token, the "
                              "last, or the mean of all: choose another format",
                              name);
}

/* *type is 0 for a model that is not sentence-transformers'. */
static enum quench_status read_pooling(const struct quench_model *model, int *type,
                                       struct quench_error *error)
{
    json_t *modules;
    enum quench_status status = model_file_tree(model, "modules.json", &modules, error);
    *type = 0;
    for (size_t i = 0; status == QUENCH_OK && i < json_array_size(modules); i++)
        status = read_module(model, json_array_get(modules, i), type, error);
    json_decref(modules);
    return status;
}

enum quench_status gguf_put_usage(struct gguf_writer *writer, const struct quench_model *model,
                                  const json_t *generation)
{
    int pooling;
    TRY(read_pooling(model, &pooling, writer->error));
    writer->prefix = gguf_family_of(model)->architecture;
    if (pooling)
        gguf_put_u32(writer, "pooling_type", pooling);
    return put_sampling(writer, generation);
}

void gguf_check_usage(const struct quench_model *model, struct notes *notes)
{
    struct quench_error error;
    struct gguf_writer writer;
    json_t *generation = NULL;
    gguf_writer_start(&writer, NULL, &error);
    enum quench_status status = generation_read(model, NULL, &generation, &error);
    if (status == QUENCH_OK)
        status = gguf_put_usage(&writer, model, generation);
    json_decref(generation);
    if (status == QUENCH_BAD_INPUT)
        notes_add(notes, QUENCH_REFUSAL, "%s", error.message);
    else
        notes->failed |= status != QUENCH_OK;
}
