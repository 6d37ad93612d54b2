#include "engine/text/generation.h"

#include <inttypes.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/model/files.h"
#include "engine/model/settings.h"

static const struct {
    const char *token, *id;
} KEYS[] = {
    {"eos_token", "eos_token_id"}, {"bos_token", "bos_token_id"}, {"pad_token", "pad_token_id"}};

bool generation_needs_tokens(const struct quench_model *model)
{
    const char *folder = model_file_folder(model, "tokenizer_config.json");
    return folder && folder != model->folder;
}

static bool holds_id(const json_t *ids, int32_t id)
{
    bool held = json_is_integer(ids) && json_integer_value(ids) == id;
    for (size_t i = 0; i < json_array_size(ids); i++)
        held |= holds_id(json_array_get(ids, i), id);
    return held;
}

enum quench_status generation_align(const struct quench_model *model,
                                    const struct tokenizer *tokenizer, json_t *config,
                                    bool replace_end, bool *changed, struct quench_error *error)
{
    int64_t rows = model->info.vocabulary_size;
    for (int i = 0; tokenizer && generation_needs_tokens(model) && i < COUNT_OF(KEYS); i++) {
        int32_t id = tokenizer_named_id(tokenizer, KEYS[i].token);
        json_t *old = json_member(config, KEYS[i].id);
        bool is_end = i == 0;
        if (is_end && rows && id >= rows)
            return FAIL_INPUT(error,
                              "the adapter's end token has the id %" PRId32 ", beyond the "
                              "embedding's %" PRId64 " rows: give the model that the adapter was "
                              "trained on, with its vocabulary resized",
                              id, rows);
        if (id == NO_TOKEN || id >= rows || holds_id(old, id))
            continue;
        *changed = true;
        if (is_end && json_is_array(old)
                ? json_array_insert_new(old, 0, json_integer(id))
                : json_object_set_new(config, KEYS[i].id,
                                      is_end && old && !replace_end ? json_pack("[iO]", id, old)
                                                                    : json_integer(id)))
            return FAIL_MEMORY(error);
    }
    return QUENCH_OK;
}

enum quench_status generation_read(const struct quench_model *model,
                                   const struct tokenizer *tokenizer, json_t **generation,
                                   struct quench_error *error)
{
    const char *folder = model_file_folder(model, GENERATION_CONFIG);
    if (folder)
        TRY(folder_load_json(folder, GENERATION_CONFIG, generation, error));
    else if (!(*generation = json_object()))
        return FAIL_MEMORY(error);
    for (int i = 0; i < COUNT_OF(KEYS); i++) {
        const json_t *ids = config_first(model->config, KEYS[i].id);
        ids = ids ? ids : config_first(model->text_config, KEYS[i].id);
        if (ids && !json_member(*generation, KEYS[i].id) &&
            json_object_set_new(*generation, KEYS[i].id, json_deep_copy(ids)))
            return FAIL_MEMORY(error);
    }
    return generation_align(model, tokenizer, *generation, false, &(bool){0}, error);
}
