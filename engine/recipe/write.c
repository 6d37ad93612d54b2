/* A recipe as text: YAML with its comments, and command-line options. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "engine/base/string.h"
#include "engine/recipe/encoding.h"
#include "engine/recipe/recipe.h"
#include "engine/text/sources.h"

static bool is_plain(const char *text)
{
    return *text && !text[strspn(text, PLAIN_CHARACTERS)];
}

static void write_double_quoted(struct builder *yaml, const char *text)
{
    builder_format(yaml, "\"");
    while (*text) {
        const char *start = text;
        int32_t character = encoding_next(&text);
        if (encoding_needs_escape(character) || character == '"' || character == '\\')
            builder_format(yaml, "\\u%04x", character < 0 ? 0xfffdU : (unsigned)character);
        else
            builder_append(yaml, start, text - start);
    }
    builder_format(yaml, "\"");
}

/* `quote` stands for a single quote inside. */
static void write_single_quoted(struct builder *builder, const char *text, const char *quote)
{
    for (; *text; text++)
        builder_append(builder, *text == '\'' ? quote : text,
                       *text == '\'' ? (int64_t)strlen(quote) : 1);
}

static void write_scalar(struct builder *yaml, const char *text)
{
    bool escaped = false;
    for (const char *at = text; *at;)
        escaped |= encoding_needs_escape(encoding_next(&at));
    if (escaped) {
        write_double_quoted(yaml, text);
    } else if (is_plain(text) && strcmp(text, "-") != 0 && strcasecmp(text, "null") != 0) {
        builder_format(yaml, "%s", text);
    } else {
        builder_format(yaml, "'");
        write_single_quoted(yaml, text, "''");
        builder_format(yaml, "'");
    }
}

static void write_items(struct builder *yaml, const char *list)
{
    for (const char *before = "["; list; before = ", ") {
        char *item = sources_take(&list);
        builder_format(yaml, "%s", before);
        write_scalar(yaml, item ? item : "");
        yaml->failed |= !item;
        free(item);
    }
    builder_format(yaml, "]");
}

static void write_lines(struct builder *yaml, const char *lines, const char *indent)
{
    while (lines && *lines) {
        int length = (int)strcspn(lines, "\n");
        builder_format(yaml, "%s%.*s\n", length ? indent : "", length, lines);
        lines += length + (lines[length] != '\0');
    }
}

static void end_line(struct builder *yaml, const struct comments *comments)
{
    if (comments->beside)
        builder_format(yaml, "  %s", comments->beside);
    builder_format(yaml, "\n");
}

static void write_rule(struct builder *yaml, const struct rule *rule)
{
    bool mapping = rule->scheme || rule->optional;
    write_lines(yaml, rule->comments.above, "  ");
    builder_format(yaml, "  - %s", mapping ? "{match: " : "");
    write_scalar(yaml, rule->pattern);
    if (rule->scheme) {
        builder_format(yaml, ", scheme: ");
        write_scalar(yaml, rule->scheme);
    }
    builder_format(yaml, "%s%s", rule->optional ? ", optional: true" : "", mapping ? "}" : "");
    end_line(yaml, &rule->comments);
}

/* A key without a value is written only to hold its comments. */
static void write_entry(struct builder *yaml, const struct quench_recipe *recipe, enum key key,
                        const char *value)
{
    const struct comments *comments = &recipe->entries[key].comments;
    int first = key == KEY_RULES ? recipe->ignore_count : 0;
    int end = key == KEY_RULES ? recipe->rule_count : key == KEY_IGNORE ? recipe->ignore_count : 0;
    bool commented = comments->beside || (comments->above && strchr(comments->above, '#'));
    if (!value && first == end && !commented)
        return;
    write_lines(yaml, comments->above, "");
    builder_format(yaml, "%s:%s", key_name(key), value ? " " : "");
    if (value && key_takes_list(key) && sources_count(value) > 1)
        write_items(yaml, value);
    else if (value)
        write_scalar(yaml, value);
    end_line(yaml, comments);
    for (int i = first; i < end; i++)
        write_rule(yaml, &recipe->rules[i]);
}

/* Keys keep their order in the file. A new option follows the last one, and a new list ends it. */
static int64_t key_rank(const struct quench_recipe *recipe, int key)
{
    int64_t line = recipe->entries[key].line;
    if (line)
        return line * 2 * KEY_COUNT + key;
    for (int i = 0; i < OPTION_COUNT; i++)
        line = recipe->entries[i].line > line ? recipe->entries[i].line : line;
    return ((key < OPTION_COUNT ? line : INT_MAX) * 2 + 1) * KEY_COUNT + key;
}

char *recipe_write_yaml(const struct quench_recipe *recipe)
{
    int order[KEY_COUNT];
    for (int key = 0; key < KEY_COUNT; key++) {
        int at = key;
        for (; at > 0 && key_rank(recipe, order[at - 1]) > key_rank(recipe, key); at--)
            order[at] = order[at - 1];
        order[at] = key;
    }
    struct builder yaml = {0};
    write_lines(&yaml, recipe->heading, "");
    for (int i = 0; i < KEY_COUNT; i++)
        write_entry(&yaml, recipe, (enum key)order[i], recipe->entries[order[i]].value);
    write_lines(&yaml, recipe->closing, "");
    return builder_finish(&yaml);
}

char *recipe_portable_yaml(const struct quench_recipe *recipe)
{
    static const struct quench_recipe bare;
    struct builder yaml = {0};
    for (int key = 0; key < OPTION_COUNT; key++) {
        const char *value = recipe->entries[key].value;
        bool is_path = value && key_is_path((enum key)key);
        char *names = is_path ? sources_names(value, false) : NULL;
        yaml.failed |= is_path && !names;
        write_entry(&yaml, &bare, (enum key)key, is_path ? names : value);
        free(names);
    }
    for (int i = 0; i < recipe->rule_count; i++) {
        struct rule rule = recipe->rules[i];
        rule.comments = (struct comments){0};
        if (i == 0 || i == recipe->ignore_count)
            builder_format(&yaml, "%s:\n",
                           key_name(i < recipe->ignore_count ? KEY_IGNORE : KEY_RULES));
        write_rule(&yaml, &rule);
    }
    if (!yaml.length)
        builder_format(&yaml, ALL_DEFAULTS);
    return builder_finish(&yaml);
}

/* `scheme` may be NULL. */
static void write_argument(struct builder *line, const char *text, const char *scheme)
{
    const char *quote = is_plain(text) && !scheme ? "" : "'";
    builder_format(line, " %s", quote);
    write_single_quoted(line, text, "'\\''");
    if (scheme) {
        builder_format(line, "=");
        write_single_quoted(line, scheme, "'\\''");
    }
    builder_format(line, "%s", quote);
}

char *quench_recipe_arguments(const struct quench_recipe *recipe)
{
    struct builder line = {0};
    for (int key = 0; key < OPTION_COUNT; key++) {
        const struct quench_option *option = quench_option_at(key);
        const char *value = recipe->entries[key].value;
        if (option->value_name ? !value : !recipe_switch(recipe, (enum key)key))
            continue;
        do {
            char *item = key_takes_list((enum key)key) ? sources_take(&value) : NULL;
            line.failed |= key_takes_list((enum key)key) && !item;
            builder_format(&line, "%s--%s", line.length ? " " : "", option->key);
            if (option->value_name && !line.failed)
                write_argument(&line, item ? item : value, NULL);
            free(item);
        } while (value && key_takes_list((enum key)key));
    }
    for (int i = 0; i < recipe->rule_count; i++) {
        const struct rule *rule = &recipe->rules[i];
        builder_format(&line, "%s--%s%s", line.length ? " " : "", rule->optional ? "optional-" : "",
                       rule->scheme ? "set" : "ignore");
        write_argument(&line, rule->pattern, rule->scheme);
    }
    return builder_finish(&line);
}
