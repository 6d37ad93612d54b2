/* Lists of REGEX=TYPE, as llama-quantize and ik_llama.cpp take them, made into rules. */
#include <ctype.h>
#include <string.h>

#include "engine/recipe/import/import.h"
#include "engine/recipe/import/translation.h"
#include "engine/recipe/pattern.h"

#define BLANKS " \t\r\n"

enum { LONGEST_ENTRY = 4096 };

static int trimmed_length(const char *text, size_t length)
{
    while (length && strchr(BLANKS, text[length - 1]))
        length--;
    return (int)length;
}

static enum quench_status add_entry(struct quench_recipe *recipe, int index, const char *text,
                                    int length, bool lowers, struct quench_error *error)
{
    char entry[LONGEST_ENTRY];
    bool fits = snprintf(entry, sizeof entry, TENSOR_PREFIX "%.*s", length, text) < LONGEST_ENTRY;
    char *regex = strchr(entry, ':') + 1, *equals = strrchr(regex, '=');
    if (!fits)
        return FAIL_INPUT(
            error, "'%.60s...' is over %d bytes long: put each REGEX=TYPE on a line of its own",
            regex, LONGEST_ENTRY);
    if (!equals || equals == regex || !equals[1])
        return FAIL_INPUT(error, "it takes REGEX=TYPE, such as 'ffn_down=q6_K', not '%.200s'",
                          regex);
    regex[trimmed_length(regex, (size_t)(equals - regex))] = '\0';
    for (char *at = regex; lowers && *at; at++)
        *at = (char)tolower((unsigned char)*at);
    struct quench_rule rule = {entry, equals + 1 + strspn(equals + 1, BLANKS), false};
    return quench_recipe_insert_rule(recipe, index, rule, error);
}

enum quench_status quench_recipe_insert_types(struct quench_recipe *recipe, int *index,
                                              const char *text, enum quench_type_list kind,
                                              struct quench_error *error)
{
    if (kind == QUENCH_ONE_TYPE)
        return add_entry(recipe, (*index)++, text, (int)strlen(text), true, error);
    const char *ends = kind == QUENCH_CUSTOM_Q ? ",\r\n#" : BLANKS "#";
    while (*(text += strspn(text, BLANKS))) {
        size_t length = strcspn(text, *text == '#' ? "\r\n" : ends);
        if (length && *text != '#')
            TRY(add_entry(recipe, (*index)++, text, trimmed_length(text, length),
                          kind != QUENCH_CUSTOM_Q, error));
        text += length ? length : 1;
    }
    return QUENCH_OK;
}

/* Its first line that is no comment has "=", and no ": " as YAML would. */
bool import_is_type_list(const char *text)
{
    while (*(text += strspn(text, BLANKS)) == '#')
        text += strcspn(text, "\r\n");
    size_t length = strcspn(text, "\r\n#");
    return memchr(text, '=', length) && !memmem(text, length, ": ", 2);
}

void translate_type_list(struct translation *translation, const char *text)
{
    translation_set(translation, KEY_FORMAT, "gguf");
    if (translation->status == QUENCH_OK)
        translation->status = quench_recipe_insert_types(translation->recipe, &(int){0}, text,
                                                         QUENCH_CUSTOM_Q, translation->error);
}
