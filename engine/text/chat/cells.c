#include "engine/text/chat/cells.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "engine/base/numbers.h"
#include "engine/text/scanner.h"

void cells_refuse(struct cells *cells, const char *cause)
{
    if (cells->status == QUENCH_OK)
        cells->status = FAIL_INPUT(cells->error, "%s", cause);
}

void cells_check(struct cells *cells, int failed)
{
    if (failed && cells->status == QUENCH_OK)
        cells->status = FAIL_MEMORY(cells->error);
}

json_t *cells_unquoted(struct cells *cells, json_t *value)
{
    const char *text = json_string_value(value);
    if (!text || !strchr("[{", text[strspn(text, " \t\r\n")]))
        return json_incref(value);
    struct input input;
    struct scanner scanner = {0};
    struct quench_error problem;
    json_t *tree = NULL;
    enum quench_status status =
        input_open_memory(&input, "", text, (int64_t)json_string_length(value), &problem);
    if (status == QUENCH_OK)
        status = scanner_open_input(&scanner, &input, "");
    if (status == QUENCH_OK)
        status = scanner_tree_within(&scanner, &cells->room, &tree);
    if (tree && scanner_look(&scanner) != SCANNER_END) { /* text that only starts as JSON */
        json_decref(tree);
        tree = NULL;
    }
    cells_check(cells, status == QUENCH_FAILED);
    if (cells->room < 0)
        cells_refuse(cells, "the chat is over 1 MiB");
    scanner_close(&scanner);
    input_close(&input);
    return tree ? tree : json_incref(value);
}

json_t *cell_built(struct builder *text)
{
    json_t *value =
        text->failed ? NULL
                     : json_stringn_nocheck(text->length ? text->text : "", (size_t)text->length);
    free(text->text);
    return value;
}

static int append_dump(const char *bytes, size_t count, void *text)
{
    builder_append(text, bytes, (int64_t)count);
    return 0;
}

void cell_append(struct builder *text, const char *between, const json_t *value)
{
    if (!value || (json_is_string(value) && !json_string_length(value)))
        return;
    builder_format(text, "%s", text->length ? between : "");
    if (json_is_string(value))
        builder_append(text, json_string_value(value), (int64_t)json_string_length(value));
    else
        text->failed |= json_dump_callback(value, append_dump, text,
                                           JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) != 0;
}

json_t *cell_joined(const json_t *first, const json_t *second)
{
    struct builder text = {0};
    cell_append(&text, "", first);
    cell_append(&text, "\n\n", second);
    return cell_built(&text);
}

json_t *cell_member(const json_t *object, const char *names)
{
    for (size_t length; *names; names += length + (names[length] != 0)) {
        json_t *value = json_object_getn(object, names, length = strcspn(names, " "));
        if (value && !json_is_null(value))
            return value;
    }
    return NULL;
}

bool cell_speaks_as(const json_t *turn, const char *speaker)
{
    const char *given = json_string_value(cell_member(turn, "role from"));
    size_t length = strlen(speaker);
    given = given ? given + strspn(given, " ") : "";
    return strncasecmp(given, speaker, length) == 0 && !given[length + strspn(given + length, " ")];
}

const char *cell_role(const json_t *turn)
{
    static const char *const roles[][2] = {
        {"user", "user"},
        {"human", "user"},
        {"assistant", "assistant"},
        {"gpt", "assistant"},
        {"chatgpt", "assistant"},
        {"bot", "assistant"},
        {"model", "assistant"},
        {"function_call", "assistant"},
        {"system", "system"},
        {"developer", "system"},
        {"tool", "tool"},
        {"observation", "tool"},
        {"function_response", "tool"},
        {"function", "tool"},
    };
    for (int i = 0; i < COUNT_OF(roles); i++)
        if (cell_speaks_as(turn, roles[i][0]))
            return roles[i][1];
    return json_string_value(cell_member(turn, "role from"));
}

bool cell_has_role(const json_t *turn, const char *role)
{
    return cell_role(turn) && strcmp(cell_role(turn), role) == 0;
}
