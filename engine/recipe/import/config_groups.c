/*
 * Within a section, compressed-tensors gives a module to its exact name, else to the first regular
 * expression in alphabetical order, else to its class. The section's ignores beat all three.
 */
#include "engine/recipe/import/config_groups.h"

#include <ctype.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/recipe/import/name_sets.h"
#include "engine/recipe/pattern.h"

#define EMBEDDINGS ".*(embed_tokens|word_embeddings|wte)$"

/* A list this short reads better as it is. */
enum { FEW_NAMES = 3 };

/* One section at work. */
struct importer {
    struct translation *translation;
    json_t *schemes;      /* target -> scheme, which is empty for none */
    struct builder guard; /* a choice of what it ignores and other sections do not */
};

bool has_config_groups(const json_t *section)
{
    return json_member(section, "scheme") ||
           json_object_size(json_object_get(section, "config_groups"));
}

/* Of a list of strings, for which one string may stand. NULL past the last. */
static const char *string_at(struct translation *translation, const json_t *list, size_t index)
{
    const json_t *item = json_is_array(list) ? json_array_get(list, index) : index ? NULL : list;
    if (item && !json_is_null(list) && !json_string_length(item))
        TRANSLATION_FAIL(translation, "targets and ignore must be lists of names");
    return translation->status ? NULL : json_string_value(item);
}

static bool is_class(const char *target)
{
    return isupper((unsigned char)*target) && !strchr(target, '.');
}

/* ---- Targets and their schemes ---- */

static void add_targets(struct importer *importer, const json_t *targets, struct scheme_name scheme)
{
    const char *target;
    for (size_t i = 0; (target = string_at(importer->translation, targets, i)); i++)
        translation_goes_on(importer->translation, !json_object_set_new(importer->schemes, target,
                                                                        json_string(scheme.text)));
}

static void gather_targets(struct importer *importer, const json_t *section)
{
    struct translation *translation = importer->translation;
    const char *format = json_string_value(json_object_get(section, "format")), *name;
    json_t *scheme = json_member(section, "scheme"), *entry, *linear = json_string("Linear");
    const json_t *targets = json_member(section, "targets");
    if (translation_goes_on(translation, linear) && json_is_string(scheme))
        add_targets(importer, targets ? targets : linear,
                    translate_preset(translation, json_string_value(scheme)));
    json_decref(linear);
    json_object_foreach(scheme, name, entry)
        add_targets(importer, entry, translate_preset(translation, name));
    json_object_foreach(json_object_get(section, "config_groups"), name, entry)
    {
        if (json_is_object(entry) && !json_member(entry, "targets"))
            TRANSLATION_FAIL(translation, "the config group %.100s has no targets", name);
        else if (json_is_object(entry))
            add_targets(importer, json_object_get(entry, "targets"),
                        translate_group(translation, entry, format));
        else
            add_targets(importer, entry, translate_preset(translation, name));
    }
    translate_kv_cache(translation, section);
}

/* ---- Patterns ---- */

static void add_pattern(struct translation *translation, json_t *patterns, const char *pattern)
{
    translation_goes_on(translation,
                        pattern && !json_array_append_new(patterns, json_string(pattern)));
}

static void add_names(struct translation *translation, json_t *patterns, const json_t *names,
                      int64_t layer_count)
{
    bool few = json_array_size(names) <= FEW_NAMES;
    for (size_t i = 0; few && i < json_array_size(names); i++)
        few = pattern_kind(json_string_value(json_array_get(names, i))) == PATTERN_EXACT;
    if (few) {
        translation_goes_on(translation, !names || !json_array_extend(patterns, (json_t *)names));
        return;
    }
    json_t *regexes = name_set_regexes(names, layer_count);
    for (size_t i = 0; translation_goes_on(translation, regexes) && i < json_array_size(regexes);
         i++) {
        const char *regex = json_string_value(json_array_get(regexes, i));
        char *pattern =
            strchr(regex, '\\') ? string_format(REGEX_PREFIX "%s$", regex) : string_copy(regex);
        add_pattern(translation, patterns, pattern);
        free(pattern);
    }
    json_decref(regexes);
}

static void lose_class(struct translation *translation, const char *class)
{
    translation_lose(translation, "the class %.100s: name its modules with a rule", class);
}

/* The keys of `ignores` as patterns. NULL after a failure. */
static json_t *ignore_patterns(struct translation *translation, json_t *ignores)
{
    json_t *patterns = json_array(), *names = json_array(), *unused;
    const char *target;
    json_object_foreach(ignores, target, unused)
    {
        if (strcmp(target, "Embedding") == 0)
            add_pattern(translation, patterns, REGEX_PREFIX EMBEDDINGS);
        else if (strcmp(target, "Linear") == 0)
            add_pattern(translation, patterns, REGEX_PREFIX "(?!" EMBEDDINGS ")");
        else if (is_class(target))
            lose_class(translation, target);
        else
            add_pattern(translation, pattern_kind(target) == PATTERN_REGEX ? patterns : names,
                        target);
    }
    if (translation_goes_on(translation, patterns && names))
        add_names(translation, patterns, names, translation->layer_count);
    json_decref(names);
    return patterns;
}

/* ---- Claims ---- */

static void claim(struct importer *importer, const char *pattern, const char *scheme)
{
    struct builder own = {0};
    scheme = *scheme ? scheme : NULL;
    if (!importer->guard.length) {
        translation_claim(importer->translation, pattern, scheme);
        return;
    }
    choice_append(&own, pattern);
    char *regex = builder_finish(&own);
    translation_claim_made(
        importer->translation,
        regex ? string_format(REGEX_PREFIX "(?!%s)%s", importer->guard.text, regex) : NULL, scheme);
    free(regex);
}

static const char *scheme_of(const struct importer *importer, const char *target)
{
    return json_string_value(json_object_get(importer->schemes, target));
}

static void claim_names(struct importer *importer)
{
    struct translation *translation = importer->translation;
    json_t *by_scheme = json_object(), *patterns = json_array(), *value;
    const char *key;
    json_object_foreach(importer->schemes, key, value)
    {
        if (!is_class(key) && pattern_kind(key) != PATTERN_REGEX)
            translation_goes_on(
                translation, table_append(by_scheme, json_string_value(value), json_string(key)));
    }
    json_object_foreach(by_scheme, key, value)
    {
        /* Not for any layer, which would take in prediction layers. */
        add_names(translation, patterns, value, 0);
        for (size_t i = 0; i < json_array_size(patterns); i++)
            claim(importer, json_string_value(json_array_get(patterns, i)), key);
        json_array_clear(patterns);
    }
    json_decref(patterns);
    json_decref(by_scheme);
}

static int alphabetically(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void claim_regexes(struct importer *importer)
{
    const char **regexes = NEW(const char *, (int64_t)json_object_size(importer->schemes)), *target;
    size_t count = 0;
    json_t *unused;
    if (!regexes) {
        translation_goes_on(importer->translation, false);
        return;
    }
    json_object_foreach(importer->schemes, target, unused)
    {
        if (pattern_kind(target) == PATTERN_REGEX)
            regexes[count++] = target;
        else if (is_class(target) && strcmp(target, "Linear") != 0 &&
                 strcmp(target, "Embedding") != 0)
            lose_class(importer->translation, target);
    }
    qsort(regexes, count, sizeof *regexes, alphabetically);
    for (size_t i = 0; i < count; i++)
        claim(importer, regexes[i], scheme_of(importer, regexes[i]));
    free(regexes);
}

/* Returns whether that settled every module. The head is a Linear too. */
static bool claim_classes(struct importer *importer, bool last)
{
    struct translation *translation = importer->translation;
    const char *linear = scheme_of(importer, "Linear"),
               *embedding = scheme_of(importer, "Embedding");
    if (embedding)
        claim(importer, REGEX_PREFIX EMBEDDINGS, embedding);
    if (!linear)
        return false;
    if (!*linear || (importer->guard.length && !last)) {
        claim(importer, REGEX_PREFIX "(?!" EMBEDDINGS ")", linear);
        return false;
    }
    if (importer->guard.length)
        translation_claim_made(translation, string_format(REGEX_PREFIX "%s", importer->guard.text),
                               NULL);
    if (!translation_covers(translation, "lm_head"))
        translation_claim(translation, "lm_head", linear);
    translation_claim_rest(translation, linear);
    return true;
}

/* The section's ignores as the keys of an object, but for those in `common`. */
static json_t *ignores_of(struct translation *translation, const json_t *section,
                          const json_t *common)
{
    json_t *set = json_object();
    const char *target;
    for (size_t i = 0; (target = string_at(translation, json_object_get(section, "ignore"), i));
         i++)
        if (!json_object_get(common, target))
            translation_goes_on(translation, !json_object_set_new(set, target, json_true()));
    return set;
}

static bool claim_section(struct translation *translation, const json_t *section,
                          const json_t *common, bool last)
{
    struct importer importer = {translation, .schemes = json_object()};
    json_t *ignores = ignores_of(translation, section, common);
    json_t *patterns = ignore_patterns(translation, ignores);
    for (size_t i = 0; i < json_array_size(patterns); i++)
        choice_append(&importer.guard, json_string_value(json_array_get(patterns, i)));
    bool settled = true;
    if (translation_goes_on(translation, importer.schemes && !importer.guard.failed)) {
        gather_targets(&importer, section);
        claim_names(&importer);
        claim_regexes(&importer);
        settled = claim_classes(&importer, last);
    }
    json_decref(ignores);
    json_decref(patterns);
    json_decref(importer.schemes);
    free(importer.guard.text);
    return settled;
}

void translate_config_groups(struct translation *translation, const json_t *sections)
{
    size_t count = json_array_size(sections);
    json_t *common = ignores_of(translation, json_array_get(sections, 0), NULL), *unused;
    for (size_t i = 1; i < count; i++) {
        json_t *own = ignores_of(translation, json_array_get(sections, i), NULL);
        const char *target;
        void *next;
        json_object_foreach_safe(common, next, target, unused)
        {
            if (!json_object_get(own, target))
                json_object_del(common, target);
        }
        json_decref(own);
    }
    json_t *patterns = ignore_patterns(translation, common);
    for (size_t i = 0; i < json_array_size(patterns); i++)
        translation_claim(translation, json_string_value(json_array_get(patterns, i)), NULL);
    bool settled = false;
    for (size_t i = 0; i < count && !settled; i++)
        settled = claim_section(translation, json_array_get(sections, i), common, i + 1 == count);
    if (!settled)
        translation_claim_rest(translation, NULL);
    json_decref(patterns);
    json_decref(common);
}
