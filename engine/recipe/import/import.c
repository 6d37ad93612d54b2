#include "engine/recipe/import/import.h"

#include <string.h>

#include "engine/base/file.h"
#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/formats/docs.h"
#include "engine/formats/requantized.h"
#include "engine/recipe/encoding.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/import/translation.h"
#include "engine/recipe/import/yaml_tree.h"

static bool is_llm_compressors(const char *text)
{
    return strstr(text, "_stage") && strstr(text, "_modifiers");
}

bool import_recognises(const char *text)
{
    return is_llm_compressors(text) || import_is_type_list(text) ||
           strstr(text, "\"quant_method\"") || strstr(text, "\"quantization_config\"") ||
           strstr(text, "\"model_type\"");
}

/* An output's own recipe names its files without their folders, so they cannot be found again. */
static void translate_own(struct translation *translation, const char *yaml)
{
    struct quench_recipe *recipe;
    translation->status = quench_recipe_parse(yaml, &recipe, translation->error);
    if (translation->status != QUENCH_OK)
        return;
    quench_recipe_free(translation->recipe);
    translation->recipe = recipe;
    if (recipe->entries[KEY_IMATRIX].value)
        translation_set(translation, KEY_METHOD, recipe_text(recipe, KEY_METHOD));
    for (enum key key = 0; key < OPTION_COUNT; key++) {
        if (!key_is_path(key) || !recipe->entries[key].value)
            continue;
        translation_lose(translation, "%s %.200s, whose place is not recorded: give --%s to use it",
                         key_name(key), recipe->entries[key].value, key_name(key));
        translation_set(translation, key, NULL);
    }
}

static void translate_checkpoint(struct translation *translation, const char *path)
{
    struct quench_error *error = translation->error;
    struct output_doc doc = {0};
    char *yaml = NULL;
    bool requantized;
    enum quench_status status = output_is_requantized(path, &requantized, error);
    if (status == QUENCH_OK && !requantized)
        status = doc_open(&doc, path, DOC_RECIPE, FILE_READ, error);
    if (status == QUENCH_OK && !requantized)
        status = doc.embedded ? doc_read(&doc, LARGEST_RECIPE, &yaml, error)
                              : quench_text_load(doc.file.path, LARGEST_RECIPE, &yaml, error);
    else if (status == QUENCH_BAD_INPUT && !folder_has(path, DOC_FILES[DOC_RECIPE]))
        status = QUENCH_OK; /* it has none */
    translation->status = status;
    if (status == QUENCH_OK && yaml)
        translate_own(translation, yaml);
    else if (status == QUENCH_OK)
        (path_is_folder(path) ? translate_folder : translate_gguf)(translation, path);
    file_close(&doc.file);
    free(yaml);
}

static void translate(struct translation *translation, const char *path, const char *text)
{
    json_t *tree = NULL;
    if (!text) {
        translate_checkpoint(translation, path);
    } else if (import_is_type_list(text)) {
        translate_type_list(translation, text);
    } else if (is_llm_compressors(text)) {
        char *clean = NULL;
        translation->status = encoding_normalise(text, &clean, translation->error);
        if (clean)
            translation->status = yaml_tree_parse(clean, &tree, translation->error);
        free(clean);
        if (tree)
            translate_llm_compressor(translation, tree);
    } else {
        translation->status = json_file_load(path, &tree, translation->error);
        if (tree)
            translate_config(translation, tree);
    }
    json_decref(tree);
}

enum quench_status import_path(const char *path, const char *text, struct quench_recipe **result,
                               struct quench_error *error)
{
    struct translation translation;
    if (translation_begin(&translation, path, error))
        translate(&translation, path, text);
    return translation_finish(&translation, result);
}

void import_review(const struct quench_recipe *recipe, const struct resolution *resolution,
                   struct notes *notes)
{
    if (!recipe->heading || !string_starts_with(recipe->heading, IMPORTED_LINE))
        return;
    for (const char *line = recipe->heading; (line = strstr(line, LOST_LINE));) {
        line += strlen(LOST_LINE);
        notes_add(notes, QUENCH_WARNING, "not carried over: %.*s", (int)strcspn(line, "\n"), line);
    }
    struct faults unmatched = {0};
    for (int i = recipe->ignore_count; i < recipe->rule_count; i++) {
        if (!recipe->rules[i].optional || resolution->rules[i].matches)
            continue;
        struct quench_error *fault = faults_add(&unmatched, (uint64_t)i);
        if (fault)
            error_set(fault, QUENCH_BAD_INPUT,
                      "the imported rule '%.300s' matches nothing in this model: compare it with "
                      "the names that `quench inspect` lists",
                      recipe->rules[i].pattern);
    }
    faults_report(&unmatched, QUENCH_WARNING, "rules", notes);
}
