/*
 * A recipe being made from another tool's settings. Those give modules away by first match, with
 * "unquantized" as one more scheme, whereas a recipe tries its ignores first.
 */
#ifndef QUENCH_RECIPE_IMPORT_TRANSLATION_H
#define QUENCH_RECIPE_IMPORT_TRANSLATION_H

#include <jansson.h>

#include "engine/base/string.h"
#include "engine/recipe/recipe.h"

#define IMPORTED_LINE "# Imported from "
#define LOST_LINE "# Not carried over: "
#define REORDERED_GROUPS                                                                           \
    "groups in activation order, which vLLM no longer loads: groups are runs of columns"

struct translation {
    struct quench_recipe *recipe;
    struct builder heading;
    struct builder claimed; /* a regular expression for the modules that have a scheme so far */
    int lost_count;
    int64_t layer_count;       /* of the model that the settings were for; 0 if unknown */
    enum quench_status status; /* the first failure sticks */
    struct quench_error *error;
};

#define TRANSLATION_FAIL(translation, ...)                                                         \
    ((translation)->status = (translation)->status                                                 \
                                 ? (translation)->status                                           \
                                 : FAIL_INPUT((translation)->error, __VA_ARGS__))

/* Finish it whatever the outcome. */
bool translation_begin(struct translation *translation, const char *path,
                       struct quench_error *error);
enum quench_status translation_finish(struct translation *translation,
                                      struct quench_recipe **result);
/* Whether it may go on. `made` is false if memory has just run out. */
bool translation_goes_on(struct translation *translation, bool made);

/* Records, once, something that the recipe cannot say, and what happens in its place. */
void translation_lose(struct translation *translation, const char *format, ...) PRINTF_LIKE(2, 3);
void translation_set(struct translation *translation, enum key key, const char *value);

/* Loses each member that is not among `known`, which has a space before and after every key. */
void translation_lose_others(struct translation *translation, const char *owner,
                             const json_t *object, const char *known);

/* A member, which may be in quotes. `absent` if it is missing or null; anything else fails. */
int64_t translation_whole(struct translation *translation, const json_t *object, const char *key,
                          int64_t absent);
bool translation_flag(struct translation *translation, const json_t *object, const char *key,
                      bool absent);

/* Gives a scheme, or with NULL none, to the matching modules that no earlier claim took. */
void translation_claim(struct translation *translation, const char *pattern, const char *scheme);
/* The same for a pattern that was just made, which is freed. */
void translation_claim_made(struct translation *translation, char *pattern, const char *scheme);
/* Claims all other linear layers of the decoder. */
void translation_claim_rest(struct translation *translation, const char *scheme);
/* Whether a claim so far matches the name. */
bool translation_covers(struct translation *translation, const char *name);

/* Appends an exact name or a "re:" pattern to a choice of regular expressions. */
void choice_append(struct builder *choice, const char *pattern);

struct scheme_name {
    char text[48];
};

/* The narrowest of the widths 2, 3, 4 and 8 that holds `bits`. A group below 1 is a whole row. */
struct scheme_name translation_integers(struct translation *translation, int64_t bits,
                                        int input_bits, int64_t group, bool symmetric);

/* What a recipe can be made from. */
void translate_llm_compressor(struct translation *translation, const json_t *recipe);
void translate_folder(struct translation *translation, const char *folder);
/* A whole config.json, or its quantization_config. */
void translate_config(struct translation *translation, const json_t *config);
void translate_mlx(struct translation *translation, json_t *quantization);
void translate_type_list(struct translation *translation, const char *text);
void translate_gguf(struct translation *translation, const char *path);

#endif
