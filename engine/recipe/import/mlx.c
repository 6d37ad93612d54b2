/* The `quantization` of an MLX folder's config.json. */
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/recipe/dialect.h"
#include "engine/recipe/import/translation.h"
#include "engine/recipe/pattern.h"

/* Routers, which are never quantized here, and the parts into which mlx-lm cuts kv_b_proj. */
#define ALWAYS_KEPT                                                                                \
    "*.gate *.router *.router.* *.gate.proj *.shared_expert_gate *.embed_q *.unembed_out "         \
    "*.kv_b_proj"

static struct scheme_name scheme_of(struct translation *translation, const json_t *entry)
{
    const char *mode = json_string_value(json_object_get(entry, "mode"));
    int64_t bits = translation_whole(translation, entry, "bits", 4),
            group = translation_whole(translation, entry, "group_size", 64);
    struct scheme_name name = {"MXFP4"};
    if (mode && strcmp(mode, "mxfp4") == 0)
        return name;
    bool affine = !mode || strcmp(mode, "affine") == 0;
    snprintf(name.text, sizeof name.text, "W%dA16-g%d", (int)bits, affine ? (int)group : 32);
    if (!affine)
        translation_lose(translation, "the mode %.40s, which becomes %s", mode, name.text);
    return name;
}

/* A regular expression for the source's names of the module at that path. */
static char *pattern_of(const char *path)
{
    static const char *const stacks[] = {"experts.switch_glu.", "switch_mlp.", ".experts."};
    static const char *const leaves[][2] = {{"gate_proj", "(gate_proj|gate_up_proj|w1)"},
                                            {"up_proj", "(up_proj|w3)"},
                                            {"down_proj", "(down_proj|w2)"},
                                            {"fc1", "up_proj"},
                                            {"fc2", "down_proj"}};
    const char *layers = strstr(path, "layers."), *leaf = strrchr(path, '.'), *stack = NULL;
    leaf = leaf ? leaf + 1 : path;
    const char *start = layers && layers < leaf ? layers : leaf;
    for (int i = 0; i < COUNT_OF(stacks) && !stack; i++)
        stack = strstr(start, stacks[i]);
    const char *end = stack ? stack + (*stack == '.') : leaf, *choice = NULL;
    for (int i = 0; i < COUNT_OF(leaves); i++)
        choice = strcmp(leaf, leaves[i][0]) == 0 ? leaves[i][1] : choice;
    struct builder pattern = {0};
    builder_format(&pattern, REGEX_PREFIX "(.*\\.)?");
    for (const char *at = start; at < end; at++)
        dialect_escape((const char[]){*at, '\0'}, &pattern);
    builder_format(&pattern, "%s%s", stack ? "experts\\.\\d+\\." : "", choice ? choice : "");
    if (!choice)
        dialect_escape(leaf, &pattern);
    builder_format(&pattern, "$");
    return builder_finish(&pattern);
}

void translate_mlx(struct translation *translation, json_t *quantization)
{
    const char *path;
    json_t *entry;
    translation_set(translation, KEY_FORMAT, "mlx");
    for (int keeping = 1; keeping >= 0; keeping--) {
        json_object_foreach(quantization, path, entry)
        {
            if (keeping ? !json_is_false(entry) : !json_is_object(entry))
                continue;
            if (!name_matches(path, ALWAYS_KEPT))
                translation_claim_made(translation, pattern_of(path),
                                       keeping ? NULL : scheme_of(translation, entry).text);
            else if (!keeping)
                translation_lose(translation, "quantized routers and kv_b_proj, which are kept");
        }
    }
    translation_claim_rest(translation, scheme_of(translation, quantization).text);
}
