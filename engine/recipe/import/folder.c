/* A checkpoint's folder: which of its files tells how it was quantized. */
#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/container.h"
#include "engine/formats/mlc/container.h"
#include "engine/formats/mlc/mode.h"
#include "engine/formats/requantized.h"
#include "engine/model/settings.h"
#include "engine/recipe/import/translation.h"

static void translate_mlc(struct translation *translation, const json_t *config)
{
    const char *mode = json_string_value(json_object_get(config, "quantization"));
    char sibling[16];
    snprintf(sibling, sizeof sibling, "%.6s1", mode ? mode : "");
    translation_set(translation, KEY_FORMAT, "mlc");
    if (!mode || !mlc_mode_find(sibling)) {
        TRANSLATION_FAIL(translation,
                         "its mode is %.40s, and quench writes q4f16_1, q4f32_1 and q3f16_1",
                         mode ? mode : "not named");
        return;
    }
    if (!mlc_mode_find(mode))
        translation_lose(translation, "the mode %.40s, which becomes %s", mode, sibling);
    translation_set(translation, KEY_SCHEME, sibling);
}

static json_t *load(struct translation *translation, const char *folder, const char *name)
{
    json_t *object = NULL;
    if (translation->status == QUENCH_OK && folder_has(folder, name))
        translation->status = folder_load_json(folder, name, &object, translation->error);
    return object;
}

/* config.json speaks first; the oldest checkpoints have only a file of the quantizer's own. */
static json_t *load_config(struct translation *translation, const char *folder)
{
    static const char *const others[] = {"quantize_config.json", "quant_config.json"};
    json_t *config = load(translation, folder, "config.json");
    if (config_first(config, "quantization_config compression_config quantization"))
        return config;
    for (int i = 0; i < COUNT_OF(others); i++) {
        json_t *other = load(translation, folder, others[i]);
        if (other) {
            json_decref(config);
            return other;
        }
    }
    return config;
}

void translate_folder(struct translation *translation, const char *folder)
{
    bool mlc = folder_has(folder, MLC_CHAT_CONFIG);
    json_t *config =
        mlc ? load(translation, folder, MLC_CHAT_CONFIG) : load_config(translation, folder);
    if (!config)
        TRANSLATION_FAIL(translation, "this folder has no config.json: give a recipe file, a GGUF "
                                      "file or the folder of a quantized checkpoint");
    else if (translation->status == QUENCH_OK)
        (mlc ? translate_mlc : translate_config)(translation, config);
    json_decref(config);
}
