#include "engine/formats/gguf/conventions.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/usage.h"
#include "engine/hub/cache.h"
#include "engine/model/settings.h"
#include "engine/text/chat/formats.h"
#include "engine/text/generation.h"

enum { MOST_TEMPLATES = 16, NAME_SIZE = 48 };

struct conventions {
    struct gguf_writer *writer;
    const struct quench_model *model;
    const struct tokenizer *tokenizer;
    json_t *generation;
};

/* ---- Special tokens ---- */

static int64_t checked_id(const struct conventions *conventions, int64_t id)
{
    return id >= 0 && id < conventions->model->decoder->vocabulary_size ? id : NO_TOKEN;
}

/* Item `index` of a list of ids, or of a single one. */
static int64_t id_in(const struct conventions *conventions, const json_t *ids, size_t index)
{
    const json_t *id = json_is_array(ids) ? json_array_get(ids, index) : index ? NULL : ids;
    return json_is_integer(id) ? checked_id(conventions, json_integer_value(id)) : NO_TOKEN;
}

/* By its text in the tokenizer's files, and else by its id in the configs. */
static int64_t special_id(const struct conventions *conventions, const char *key)
{
    int64_t id = checked_id(conventions, tokenizer_named_id(conventions->tokenizer, key));
    char id_key[NAME_SIZE];
    snprintf(id_key, sizeof id_key, "%s_id", key);
    const json_t *ids = config_first(conventions->model->config, id_key);
    ids = ids ? ids : config_first(conventions->generation, id_key);
    return id != NO_TOKEN ? id : id_in(conventions, ids, 0);
}

static void put_id(struct gguf_writer *writer, const char *key, int64_t id)
{
    if (id != NO_TOKEN)
        gguf_put_u32(writer, key, id);
}

/*
 * llama.cpp stops at each of these. The first is also the one that it can append to a text, as
 * embedding models have it.
 */
static const char *const END_KEYS[] = {"ggml.eos_token_id", "ggml.eot_token_id",
                                       "ggml.eom_token_id", "ggml.fim_pad_token_id"};

static enum quench_status put_ends(const struct conventions *conventions, int64_t appended)
{
    const json_t *ids = config_first(conventions->generation, "eos_token_id");
    int64_t ends[COUNT_OF(END_KEYS)], named = special_id(conventions, "eos_token");
    int count = 0;
    for (size_t i = 0; i < 3 + json_array_size(ids); i++) {
        int64_t id = i == 0 ? appended : i == 1 ? named : id_in(conventions, ids, i - 2);
        for (int j = 0; j < count; j++)
            id = ends[j] == id ? NO_TOKEN : id;
        if (id == NO_TOKEN)
            continue;
        if (count == COUNT_OF(END_KEYS))
            return FAIL_INPUT(conventions->writer->error,
                              "the model has over %d end tokens, and a GGUF file can name no more: "
                              "shorten eos_token_id in " GENERATION_CONFIG ", or choose another "
                              "format",
                              count);
        put_id(conventions->writer, END_KEYS[count], id);
        ends[count++] = id;
    }
    return QUENCH_OK;
}

static enum quench_status put_special_tokens(const struct conventions *conventions)
{
    struct gguf_writer *writer = conventions->writer;
    const struct tokenizer *tokenizer = conventions->tokenizer;
    const struct start_tokens *starts = &tokenizer->start, *ends = &tokenizer->end;
    int64_t added = starts->count == 1 ? checked_id(conventions, starts->ids[0]) : NO_TOKEN;
    int64_t appended = ends->count == 1 ? checked_id(conventions, ends->ids[0]) : NO_TOKEN;
    int64_t start = added != NO_TOKEN ? added : special_id(conventions, "bos_token");
    if (ends->count && appended == NO_TOKEN)
        return FAIL_INPUT(writer->error,
                          "the tokenizer ends each text with %d special tokens, and llama.cpp can "
                          "append only one of the model's: choose another format",
                          ends->count);
    /* Without the key, llama.cpp takes an ordinary token for the start. */
    put_id(writer, "ggml.bos_token_id",
           start != NO_TOKEN ? start : special_id(conventions, "eos_token"));
    TRY(put_ends(conventions, appended));
    put_id(writer, "ggml.unknown_token_id", special_id(conventions, "unk_token"));
    put_id(writer, "ggml.padding_token_id", special_id(conventions, "pad_token"));
    gguf_put_integer(writer, "ggml.add_bos_token", KIND_BOOL, added != NO_TOKEN);
    gguf_put_integer(writer, "ggml.add_eos_token", KIND_BOOL, appended != NO_TOKEN);
    /* Without the key, llama.cpp removes the spaces before punctuation for some pre-tokenizers. */
    gguf_put_integer(
        writer, "ggml.clean_spaces", KIND_BOOL,
        json_is_true(json_object_get(tokenizer->settings, "clean_up_tokenization_spaces")));
    return QUENCH_OK;
}

/* ---- The name ---- */

/*
 * A file cannot say that a token swallows the white space after it. llama.cpp makes the special
 * tokens do so if the name has "phi3" in it, and then fails to load without Phi-3's markers.
 */
static void put_name(const struct conventions *conventions)
{
    static const char *const markers[] = {"<unk>", "<s>", "</s>", "<|endoftext|>"};
    const struct tokenizer *tokenizer = conventions->tokenizer;
    char name[NAME_MAX + sizeof " (phi3)"];
    snprintf(name, sizeof name, "%s", hub_name_of(conventions->model->info.source).name);
    bool claims_phi = strcasestr(name, "phi3") || strcasestr(name, "phi-3");
    bool marked = true, strips = false;
    for (int i = 0; i < COUNT_OF(markers); i++)
        marked &= tokenizer_added_id(tokenizer, markers[i]) != NO_TOKEN ||
                  vocabulary_find(&tokenizer->vocabulary, markers[i],
                                  (int64_t)strlen(markers[i])) != NO_TOKEN;
    for (int64_t i = 0; i < tokenizer->listed.count; i++)
        strips |= tokenizer->listed.tokens[i].rstrip && tokenizer->listed.tokens[i].special;
    if (marked && strips && !claims_phi)
        memcpy(name + strlen(name), " (phi3)", sizeof " (phi3)");
    if (marked || !claims_phi)
        gguf_put_text(conventions->writer, "general.name", name);
}

/* ---- Templates ---- */

/* A list holds {name, template}, and the one named "default" is the main one. */
static void put_named_templates(struct gguf_writer *writer, const json_t *list)
{
    char names[MOST_TEMPLATES][NAME_SIZE];
    int count = 0;
    bool has_default = false;
    for (size_t i = 0; i < json_array_size(list) && count < MOST_TEMPLATES; i++) {
        const char *text = steps_string(json_array_get(list, i), "template", NULL);
        char *name = names[count], key[2 * NAME_SIZE];
        snprintf(name, NAME_SIZE, "%s", steps_string(json_array_get(list, i), "name", ""));
        for (char *at = name; *at; at++)
            *at = isalnum((unsigned char)*at) ? *at : '_';
        bool is_default = strcmp(name, "default") == 0, taken = is_default && has_default;
        for (int j = 0; j < count; j++)
            taken |= strcmp(names[j], name) == 0;
        if (!text || !*name || taken)
            continue;
        snprintf(key, sizeof key, "chat_template.%s", name);
        gguf_put_text(writer, is_default ? "chat_template" : key, text);
        has_default |= is_default;
        count += !is_default;
    }
    if (count)
        gguf_put_array(writer, "chat_templates", KIND_STRING, count);
    for (int i = 0; i < count; i++)
        gguf_put_string(writer, names[i], (int64_t)strlen(names[i]));
}

static enum quench_status put_all(const struct conventions *conventions)
{
    struct gguf_writer *writer = conventions->writer;
    put_name(conventions);
    TRY(gguf_put_usage(writer, conventions->model, conventions->generation));
    writer->prefix = "tokenizer";
    TRY(put_special_tokens(conventions));
    const json_t *template = json_object_get(conventions->tokenizer->settings, "chat_template");
    const char *format = chat_format_of_family(conventions->model);
    if (json_is_string(template))
        gguf_put_text(writer, "chat_template", json_string_value(template));
    else if (format && !json_array_size(template)) /* llama.cpp would fall back on ChatML */
        gguf_put_text(writer, "chat_template", chat_format_template(format));
    else
        put_named_templates(writer, template);
    return QUENCH_OK;
}

enum quench_status gguf_put_conventions(struct gguf_writer *writer,
                                        const struct quench_model *model,
                                        const struct tokenizer *tokenizer)
{
    struct conventions conventions = {writer, model, tokenizer, NULL};
    enum quench_status status =
        generation_read(model, tokenizer, &conventions.generation, writer->error);
    if (status == QUENCH_OK)
        status = put_all(&conventions);
    writer->prefix = NULL;
    json_decref(conventions.generation);
    return status;
}
