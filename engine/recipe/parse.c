/* Reads a recipe from YAML. Every fault is reported with its line. */
#include <limits.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/recipe/choices.h"
#include "engine/recipe/comments.h"
#include "engine/recipe/encoding.h"
#include "engine/recipe/yaml_fault.h"

struct reader {
    yaml_parser_t parser;
    yaml_event_t event;
    int line; /* of a fault, from 1 */
    struct quench_recipe *recipe;
    struct span *spans;
    int64_t span_count, span_capacity;
    enum key key; /* with `rule`, what the scalars being read belong to */
    int rule;
};

enum field { FIELD_MATCH, FIELD_SCHEME, FIELD_OPTIONAL, FIELD_COUNT };

static const char *field_name_at(int index)
{
    static const char *const names[FIELD_COUNT] = {"match", "scheme", "optional"};
    return index < FIELD_COUNT ? names[index] : NULL;
}

static bool is_at(const struct reader *reader, yaml_event_type_t type)
{
    return reader->event.type == type;
}

static enum quench_status advance(struct reader *reader, struct quench_error *error)
{
    yaml_event_delete(&reader->event);
    if (!yaml_parser_parse(&reader->parser, &reader->event))
        return yaml_fault_explain(&reader->parser, &reader->line, error);
    reader->line = (int)reader->event.start_mark.line + 1;
    if (is_at(reader, YAML_ALIAS_EVENT))
        return FAIL_INPUT(error, "YAML reads a leading '*' as an alias: " QUOTING_ADVICE);
    return QUENCH_OK;
}

static bool is_null(const struct reader *reader)
{
    if (!is_at(reader, YAML_SCALAR_EVENT) ||
        reader->event.data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return false;
    const char *text = (const char *)reader->event.data.scalar.value;
    return !*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0;
}

/* The text of the current event, which must be a scalar. It lasts until the next advance. */
static enum quench_status peek_scalar(const struct reader *reader, const char *what,
                                      const char **text, struct quench_error *error)
{
    if (!is_at(reader, YAML_SCALAR_EVENT))
        return FAIL_INPUT(error, "%s must be one value, not a list or a mapping", what);
    *text = (const char *)reader->event.data.scalar.value;
    if (strlen(*text) != reader->event.data.scalar.length)
        return FAIL_INPUT(error, "%s holds a null character", what);
    return QUENCH_OK;
}

/* Notes where the current scalar lies, and moves on. */
static enum quench_status pass_scalar(struct reader *reader, struct quench_error *error)
{
    if (!RESERVE(reader->spans, reader->span_capacity, reader->span_count + 1))
        return FAIL_MEMORY(error);
    yaml_mark_t start = reader->event.start_mark, end = reader->event.end_mark;
    reader->spans[reader->span_count++] =
        (struct span){{(int64_t)start.line, (int64_t)start.column},
                      {(int64_t)end.line, (int64_t)end.column},
                      reader->key,
                      reader->rule};
    return advance(reader, error);
}

static enum quench_status read_field(struct reader *reader, enum field field, char **fields,
                                     struct quench_error *error)
{
    const char *text;
    TRY(peek_scalar(reader, field_name_at(field), &text, error));
    if (fields[field])
        return FAIL_INPUT(error, "this rule has '%s' twice: start each rule with '- '",
                          field_name_at(field));
    fields[field] = string_copy(text);
    return fields[field] ? pass_scalar(reader, error) : FAIL_MEMORY(error);
}

static enum quench_status read_fields(struct reader *reader, char **fields,
                                      struct quench_error *error)
{
    if (!is_at(reader, YAML_MAPPING_START_EVENT))
        return read_field(reader, FIELD_MATCH, fields, error);
    TRY(advance(reader, error));
    while (!is_at(reader, YAML_MAPPING_END_EVENT)) {
        const char *name;
        TRY(peek_scalar(reader, "a key", &name, error));
        int field = 0;
        while (field < FIELD_COUNT && strcmp(name, field_name_at(field)) != 0)
            field++;
        if (field == FIELD_COUNT) {
            choice_refuse(field_name_at, "rule key", name, error);
            return QUENCH_BAD_INPUT;
        }
        TRY(pass_scalar(reader, error));
        TRY(read_field(reader, (enum field)field, fields, error));
    }
    return advance(reader, error);
}

static enum quench_status add_rule(struct reader *reader, char *const *fields,
                                   struct quench_error *error)
{
    struct quench_rule rule = {fields[FIELD_MATCH], fields[FIELD_SCHEME], false};
    if (reader->key == KEY_IGNORE && rule.scheme)
        return FAIL_INPUT(error, "an ignore takes no scheme: move it under 'rules'");
    if (!rule.pattern || (reader->key == KEY_RULES && !rule.scheme))
        return FAIL_INPUT(error, "this rule has no '%s': write {match: PATTERN%s}",
                          rule.pattern ? "scheme" : "match",
                          reader->key == KEY_RULES ? ", scheme: SCHEME" : "");
    if (fields[FIELD_OPTIONAL])
        TRY(switch_parse(fields[FIELD_OPTIONAL], &rule.optional, error));
    return quench_recipe_insert_rule(reader->recipe, INT_MAX, rule, error);
}

static enum quench_status read_rule(struct reader *reader, struct quench_error *error)
{
    char *fields[FIELD_COUNT] = {0};
    int line = reader->line;
    reader->rule++;
    enum quench_status status = read_fields(reader, fields, error);
    if (status == QUENCH_OK) {
        status = add_rule(reader, fields, error);
        if (status != QUENCH_OK)
            reader->line = line;
    }
    for (int i = 0; i < FIELD_COUNT; i++)
        free(fields[i]);
    return status;
}

/* A lone rule may stand for a list of one. */
static enum quench_status read_list(struct reader *reader, struct quench_error *error)
{
    if (is_null(reader))
        return pass_scalar(reader, error);
    if (!is_at(reader, YAML_SEQUENCE_START_EVENT))
        return read_rule(reader, error);
    TRY(advance(reader, error));
    while (!is_at(reader, YAML_SEQUENCE_END_EVENT))
        TRY(read_rule(reader, error));
    return advance(reader, error);
}

static enum quench_status read_items(struct reader *reader, struct builder *lines,
                                     struct quench_error *error)
{
    TRY(advance(reader, error));
    while (!is_at(reader, YAML_SEQUENCE_END_EVENT)) {
        const char *text;
        TRY(peek_scalar(reader, "each item", &text, error));
        builder_format(lines, "%s%s", lines->text ? "\n" : "", text);
        TRY(pass_scalar(reader, error));
    }
    TRY(lines->failed ? FAIL_MEMORY(error)
                      : recipe_set(reader->recipe, reader->key, lines->text, error));
    return advance(reader, error);
}

static enum quench_status read_entry(struct reader *reader, struct quench_error *error)
{
    const char *text;
    TRY(peek_scalar(reader, "a key", &text, error));
    TRY(key_find(text, KEY_COUNT, &reader->key, error));
    struct entry *entry = &reader->recipe->entries[reader->key];
    if (entry->line)
        return FAIL_INPUT(error, "'%s' is already on line %d: keep one of the two", text,
                          entry->line);
    entry->line = reader->line;
    reader->rule = -1;
    TRY(pass_scalar(reader, error));
    if (reader->key >= OPTION_COUNT)
        return read_list(reader, error);
    if (key_takes_list(reader->key) && is_at(reader, YAML_SEQUENCE_START_EVENT)) {
        struct builder lines = {0};
        enum quench_status status = read_items(reader, &lines, error);
        free(lines.text);
        return status;
    }
    TRY(peek_scalar(reader, key_name(reader->key), &text, error));
    TRY(recipe_set(reader->recipe, reader->key, is_null(reader) ? NULL : text, error));
    return pass_scalar(reader, error);
}

static enum quench_status read_document(struct reader *reader, struct quench_error *error)
{
    TRY(advance(reader, error));
    if (is_at(reader, YAML_MAPPING_START_EVENT)) {
        TRY(advance(reader, error));
        while (!is_at(reader, YAML_MAPPING_END_EVENT))
            TRY(read_entry(reader, error));
    } else if (!is_null(reader)) {
        return FAIL_INPUT(error, "a recipe is lines of 'key: value', such as 'method: gptq'");
    }
    TRY(advance(reader, error)); /* to the document's end */
    return advance(reader, error);
}

static enum quench_status read_stream(struct reader *reader, struct quench_error *error)
{
    TRY(advance(reader, error)); /* to the stream's start */
    TRY(advance(reader, error));
    if (is_at(reader, YAML_DOCUMENT_START_EVENT))
        TRY(read_document(reader, error));
    if (!is_at(reader, YAML_STREAM_END_EVENT))
        return FAIL_INPUT(error, "a second document starts here: a file holds one recipe");
    return QUENCH_OK;
}

static enum quench_status read_text(const char *text, struct quench_recipe *recipe,
                                    struct quench_error *error)
{
    struct reader reader = {.recipe = recipe, .line = 1};
    if (!yaml_parser_initialize(&reader.parser))
        return FAIL_MEMORY(error);
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text, strlen(text));
    enum quench_status status = read_stream(&reader, error);
    if (status == QUENCH_BAD_INPUT)
        error_prefix(error, "line %d", reader.line);
    if (status == QUENCH_OK && !comments_attach(recipe, text, reader.spans, reader.span_count))
        status = FAIL_MEMORY(error);
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    free(reader.spans);
    return status;
}

enum quench_status quench_recipe_parse(const char *yaml, struct quench_recipe **result,
                                       struct quench_error *error)
{
    char *text;
    *result = NULL;
    TRY(encoding_normalise(yaml, &text, error));
    struct quench_recipe *recipe = quench_recipe_new();
    enum quench_status status = recipe ? read_text(text, recipe, error) : FAIL_MEMORY(error);
    free(text);
    if (status == QUENCH_OK)
        *result = recipe;
    else
        quench_recipe_free(recipe);
    return status;
}
