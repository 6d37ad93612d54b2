/* A GGUF file: its mix as the base scheme, and a rule for each kind and type of tensor. */
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/gguf.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/formats/gguf/names.h"
#include "engine/formats/gguf/rotation.h"
#include "engine/formats/requantized.h"
#include "engine/recipe/encoding.h"
#include "engine/recipe/import/name_sets.h"
#include "engine/recipe/import/translation.h"
#include "engine/recipe/pattern.h"

/* Norms and routers are floats in every file. */
static bool has_a_choice(const struct gguf_tensor *tensor)
{
    return tensor->rank >= 2 && string_ends_with(tensor->name, ".weight") &&
           !strstr(tensor->name, "ffn_gate_inp") && encoding_is_ascii(tensor->name);
}

/* Returns the supported type of most bytes, or NULL. */
static const char *sort_tensors(struct translation *translation, const struct gguf *gguf,
                                json_t *by_type)
{
    int64_t bytes[GGUF_TYPE_LIMIT] = {0}, most = NONE;
    for (int64_t i = 0; i < gguf->tensor_count; i++) {
        const struct gguf_tensor *tensor = &gguf->tensors[i];
        const struct gguf_traits *traits = gguf_traits(tensor->type);
        if (!has_a_choice(tensor))
            continue;
        if (!traits || !traits->supported) {
            translation_lose(translation, "the type %s: its tensors take the base scheme",
                             traits ? traits->name : "of an unknown number");
            continue;
        }
        translation_goes_on(translation,
                            table_append(by_type, traits->name, json_string(tensor->name)));
        bytes[tensor->type] += tensor->bytes;
        most = most == NONE || bytes[tensor->type] > bytes[most] ? (int64_t)tensor->type : most;
    }
    return most == NONE ? NULL : gguf_traits(most)->name;
}

static void translate_tensors(struct translation *translation, const struct gguf *gguf)
{
    char key[160];
    snprintf(key, sizeof key, "%.100s.block_count", gguf_text(gguf, "general.architecture", ""));
    const struct mix *mix = mix_of_file_type(gguf_integer(gguf, "general.file_type", -1));
    json_t *by_type = json_object(), *names;
    const char *type, *commonest = sort_tensors(translation, gguf, by_type);
    if (!commonest)
        TRANSLATION_FAIL(translation, "it has no matrix of a type that quench writes");
    translation_set(translation, KEY_FORMAT, "gguf");
    if (gguf_is_rotated(gguf))
        translation_set(translation, KEY_ROTATE, "true");
    translation_set(translation, KEY_SCHEME, mix ? mix->name : commonest);
    json_object_foreach(by_type, type, names)
    {
        json_t *regexes = name_set_regexes(names, gguf_integer(gguf, key, 0));
        for (size_t i = 0;
             translation_goes_on(translation, regexes) && i < json_array_size(regexes); i++)
            translation_claim_made(
                translation,
                string_format(TENSOR_PREFIX "^%s$", json_string_value(json_array_get(regexes, i))),
                type);
        json_decref(regexes);
    }
    json_decref(by_type);
}

void translate_gguf(struct translation *translation, const char *path)
{
    struct gguf gguf;
    translation->status = gguf_open(&gguf, path, translation->error);
    if (translation->status == QUENCH_OK)
        translate_tensors(translation, &gguf);
    gguf_close(&gguf);
}
