#include "engine/recipe/hints.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/recipe/choices.h"
#include "engine/recipe/pattern.h"

#define WORD_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

enum { LONGEST = 200, MOST_TEMPLATES = 256, SHORTEST_WORD = 3 };

struct search {
    struct name_index *names;
    const char *pattern;
    int *scratch;
    int template_count;
    struct hint hint;
};

/* Suggests before + `length` characters of body + after, if that matches anything. */
static bool try_spelling(struct search *search, const char *reason, const char *before,
                         const char *body, size_t length, const char *after)
{
    char spelling[2 * LONGEST];
    snprintf(spelling, sizeof spelling, "%s%.*s%s", before, (int)length, body, after);
    struct quench_error unused;
    int count;
    if (pattern_select(search->names, spelling, search->scratch, &count, &unused) != QUENCH_OK ||
        count == 0)
        return false;
    snprintf(search->hint.text, sizeof search->hint.text, "%s: '%s' matches %d", reason, spelling,
             count);
    return true;
}

static bool try_regex_spellings(struct search *search)
{
    const char *body = search->pattern + strlen(REGEX_PREFIX);
    return !string_starts_with(body, ".*") &&
           try_spelling(search, "a regular expression must match from the start of the name",
                        REGEX_PREFIX ".*", body, strlen(body), "");
}

static bool try_other_spellings(struct search *search)
{
    static const char whole[] = "a name or a glob must match the whole name";
    const char *pattern = search->pattern;
    size_t length = strlen(pattern);
    if (string_ends_with(pattern, ".weight") &&
        try_spelling(search, "module names do not end in '.weight'", "", pattern,
                     length - strlen(".weight"), ""))
        return true;
    bool surely_regex = strpbrk(pattern, "\\^$(|+") || string_starts_with(pattern, ".*");
    static const char prefixed[] = "a regular expression needs 're:' before it";
    if (surely_regex)
        return try_spelling(search, prefixed, REGEX_PREFIX, pattern, length, "") ||
               try_spelling(search, prefixed, REGEX_PREFIX ".*", pattern, length, "");
    return try_spelling(search, whole, "*.", pattern, length, "") ||
           try_spelling(search, whole, "", pattern, length, ".*") ||
           try_spelling(search, whole, "*.", pattern, length, ".*") ||
           (strstr(pattern, ".*") &&
            try_spelling(search, prefixed, REGEX_PREFIX, pattern, length, ""));
}

static const char *template_text(const struct search *search, int template)
{
    return name_index_text(search->names, search->names->templates[template].first_module);
}

/* The first name inside the layers, which follow the embedding. */
static const char *example_name(const struct search *search)
{
    return template_text(search, search->template_count > 1);
}

static bool suggest_name(struct search *search)
{
    const char *nearest = NULL;
    int fewest = INT_MAX;
    for (int i = 0; i < search->template_count; i++) {
        const char *name =
            name_index_text(search->names, name_index_like(search->names, i, search->pattern));
        int edits = string_distance(search->pattern, name);
        if (edits < fewest) {
            fewest = edits;
            nearest = name;
        }
    }
    if (!nearest || !choice_is_near(search->pattern, fewest))
        return false;
    snprintf(search->hint.text, sizeof search->hint.text, "did you mean '%s'?", nearest);
    return true;
}

/* For a word that no name holds, the nearest part between two dots of a name. */
static bool suggest_part(struct search *search, const char *word)
{
    char nearest[LONGEST] = "", part[LONGEST];
    int fewest = INT_MAX;
    for (int i = 0; i < search->template_count; i++) {
        const char *name = template_text(search, i);
        if (strstr(name, word))
            return false;
        for (; *name; name += strspn(name, ".")) {
            size_t length = strcspn(name, ".");
            snprintf(part, sizeof part, "%.*s", (int)length, name);
            name += length;
            int edits = string_distance(word, part);
            if (edits < fewest) {
                fewest = edits;
                memcpy(nearest, part, sizeof part);
            }
        }
    }
    if (choice_is_near(word, fewest))
        snprintf(search->hint.text, sizeof search->hint.text,
                 "no name contains '%s': did you mean '%s'?", word, nearest);
    else
        snprintf(search->hint.text, sizeof search->hint.text,
                 "no name contains '%s'; they look like '%s'", word, example_name(search));
    return true;
}

static bool suggest_word(struct search *search)
{
    for (const char *at = search->pattern; *at;) {
        size_t length = strspn(at, WORD_LETTERS);
        char word[LONGEST];
        snprintf(word, sizeof word, "%.*s", (int)length, at);
        if (length >= SHORTEST_WORD && suggest_part(search, word))
            return true;
        at += length ? length : *at == '\\' && at[1] ? 2 : 1;
    }
    return false;
}

static bool find_hint(struct search *search)
{
    enum pattern_kind kind = pattern_kind(search->pattern);
    if (kind == PATTERN_REGEX ? try_regex_spellings(search) : try_other_spellings(search))
        return true;
    return (kind == PATTERN_EXACT && suggest_name(search)) || suggest_word(search);
}

struct hint hint_for_pattern(struct name_index *names, const char *pattern, int *scratch)
{
    struct search search = {.names = names,
                            .pattern = pattern,
                            .scratch = scratch,
                            .template_count = (int)min64(names->template_count, MOST_TEMPLATES)};
    if (!names->module_count)
        return (struct hint){"the model has no weight matrices"};
    if (strstr(pattern, "norm"))
        return (struct hint){"norms are never quantized and need no rule, so remove it"};
    if (strlen(pattern) >= LONGEST || !find_hint(&search))
        snprintf(search.hint.text, sizeof search.hint.text,
                 "the model has %d layers, and names look like '%s'",
                 names->model->info.layer_count, example_name(&search));
    return search.hint;
}
