#include "engine/recipe/import/yaml_tree.h"

#include <math.h>
#include <string.h>

#include "engine/base/string.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/yaml_fault.h"

/* An alias counts as all that it stands for, so no walk over the tree is longer than this. */
enum { MOST_VALUES = 1 << 18, DEEPEST = 64 };

struct reader {
    yaml_parser_t parser;
    yaml_event_t event;
    json_t *anchors; /* name -> [value, how many values that is] */
    json_int_t values;
};

static enum quench_status advance(struct reader *reader, struct quench_error *error)
{
    yaml_event_delete(&reader->event);
    if (yaml_parser_parse(&reader->parser, &reader->event))
        return QUENCH_OK;
    int line = 1;
    enum quench_status status = yaml_fault_explain(&reader->parser, &line, error);
    reader->event.start_mark.line = (size_t)line - 1;
    return status;
}

static json_t *scalar_value(const yaml_event_t *event)
{
    const char *text = (const char *)event->data.scalar.value;
    if (event->data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return json_string_nocheck(text);
    if (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0)
        return json_null();
    char *end;
    double number = strtod(text, &end);
    if (!*end && isfinite(number))
        return fabs(number) < 0x1p53 && number == floor(number) ? json_integer((json_int_t)number)
                                                                : json_real(number);
    struct quench_error unused;
    bool on;
    return switch_parse(text, &on, &unused) == QUENCH_OK ? json_boolean(on)
                                                         : json_string_nocheck(text);
}

/* Takes the value. A merge key adds the members that the mapping lacks. */
static enum quench_status add_member(json_t *mapping, const char *key, json_t *value,
                                     struct quench_error *error)
{
    if (strcmp(key, "<<") != 0)
        return json_object_set_new_nocheck(mapping, key, value) ? FAIL_MEMORY(error) : QUENCH_OK;
    bool made = !json_is_object(value) || json_object_update_missing(mapping, value) == 0;
    for (size_t i = 0; made && i < json_array_size(value); i++) {
        json_t *other = json_array_get(value, i);
        made = !json_is_object(other) || json_object_update_missing(mapping, other) == 0;
    }
    json_decref(value);
    return made ? QUENCH_OK : FAIL_MEMORY(error);
}

static enum quench_status read_value(struct reader *reader, int depth, json_t **value,
                                     struct quench_error *error);

// NOLINTNEXTLINE(misc-no-recursion): to DEEPEST at most
static enum quench_status read_item(struct reader *reader, int depth, json_t *owner,
                                    struct quench_error *error)
{
    json_t *value;
    if (json_is_array(owner)) {
        TRY(read_value(reader, depth, &value, error));
        return json_array_append_new(owner, value) ? FAIL_MEMORY(error) : QUENCH_OK;
    }
    if (reader->event.type != YAML_SCALAR_EVENT)
        return FAIL_INPUT(error, "a key must be one value, not a list, a mapping or an alias");
    char *key = string_copy((const char *)reader->event.data.scalar.value);
    enum quench_status status = key ? advance(reader, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = read_value(reader, depth, &value, error);
    if (status == QUENCH_OK)
        status = add_member(owner, key, value, error);
    free(key);
    return status;
}

static enum quench_status follow_alias(struct reader *reader, json_t **value,
                                       struct quench_error *error)
{
    const char *name = (const char *)reader->event.data.alias.anchor;
    const json_t *pair = json_object_get(reader->anchors, name);
    if (!pair)
        return FAIL_INPUT(error, "the alias *%.100s has no anchor: put a pattern in quotes", name);
    *value = json_incref(json_array_get(pair, 0));
    reader->values += json_integer_value(json_array_get(pair, 1));
    return QUENCH_OK;
}

/* Leaves the event at the value's last. *value is the caller's, even after a failure. */
// NOLINTNEXTLINE(misc-no-recursion)
static enum quench_status fill_value(struct reader *reader, int depth, json_t **value,
                                     struct quench_error *error)
{
    const yaml_event_t *event = &reader->event;
    if (event->type == YAML_ALIAS_EVENT)
        return follow_alias(reader, value, error);
    reader->values++;
    *value = event->type == YAML_SCALAR_EVENT          ? scalar_value(event)
             : event->type == YAML_MAPPING_START_EVENT ? json_object()
                                                       : json_array();
    if (!*value || event->type == YAML_SCALAR_EVENT)
        return *value ? QUENCH_OK : FAIL_MEMORY(error);
    if (depth == DEEPEST)
        return FAIL_INPUT(error, "it nests more than %d deep, which no recipe does", DEEPEST);
    TRY(advance(reader, error));
    while (event->type != YAML_MAPPING_END_EVENT && event->type != YAML_SEQUENCE_END_EVENT)
        TRY(read_item(reader, depth + 1, *value, error));
    return QUENCH_OK;
}

static const char *anchor_of(const yaml_event_t *event)
{
    return (
        const char *)(event->type == YAML_SCALAR_EVENT           ? event->data.scalar.anchor
                      : event->type == YAML_MAPPING_START_EVENT  ? event->data.mapping_start.anchor
                      : event->type == YAML_SEQUENCE_START_EVENT ? event->data.sequence_start.anchor
                                                                 : NULL);
}

/* Reads the value that starts at the current event, and moves past it. */
// NOLINTNEXTLINE(misc-no-recursion)
static enum quench_status read_value(struct reader *reader, int depth, json_t **value,
                                     struct quench_error *error)
{
    const char *named = anchor_of(&reader->event);
    char *anchor = named ? string_copy(named) : NULL;
    json_int_t before = reader->values;
    *value = NULL;
    enum quench_status status =
        named && !anchor ? FAIL_MEMORY(error) : fill_value(reader, depth, value, error);
    if (status == QUENCH_OK && reader->values > MOST_VALUES)
        status = FAIL_INPUT(
            error, "with its aliases written out it holds over %d values, which no recipe does",
            MOST_VALUES);
    if (status == QUENCH_OK && anchor &&
        json_object_set_new(reader->anchors, anchor,
                            json_pack("[OI]", *value, reader->values - before)))
        status = FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = advance(reader, error);
    free(anchor);
    if (status != QUENCH_OK) {
        json_decref(*value);
        *value = NULL;
    }
    return status;
}

static enum quench_status read_document(struct reader *reader, json_t **tree,
                                        struct quench_error *error)
{
    TRY(advance(reader, error)); /* to the stream's start */
    TRY(advance(reader, error));
    if (reader->event.type != YAML_DOCUMENT_START_EVENT)
        return FAIL_INPUT(error, "it holds only comments");
    TRY(advance(reader, error));
    return read_value(reader, 0, tree, error);
}

enum quench_status yaml_tree_parse(const char *text, json_t **tree, struct quench_error *error)
{
    struct reader reader = {.anchors = json_object()};
    *tree = NULL;
    if (!reader.anchors || !yaml_parser_initialize(&reader.parser)) {
        json_decref(reader.anchors);
        return FAIL_MEMORY(error);
    }
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text, strlen(text));
    enum quench_status status = read_document(&reader, tree, error);
    if (status == QUENCH_BAD_INPUT)
        error_prefix(error, "line %zu", reader.event.start_mark.line + 1);
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    json_decref(reader.anchors);
    return status;
}
