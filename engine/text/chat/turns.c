#include "engine/text/chat/turns.h"

#include <stdlib.h>
#include <string.h>

#include "engine/text/rows/columns.h"

/* Takes the content over, and gives the turn. */
static json_t *add_turn(struct cells *cells, json_t *turns, const char *role, json_t *content)
{
    json_t *turn = json_pack("{ssso}", "role", role, "content", content);
    cells_check(cells, json_array_append_new(turns, turn));
    return cells->status == QUENCH_OK ? turn : NULL;
}

/* Adds a cell that is a message or a list of them, and gives whether it is. */
static bool add_messages(struct cells *cells, json_t *turns, json_t *cell)
{
    json_t *given = cells_unquoted(cells, cell);
    size_t count = json_is_array(given) ? json_array_size(given) : 1;
    bool sound = true;
    for (size_t i = 0; i < count && sound; i++) {
        json_t *turn =
            cells_unquoted(cells, json_is_array(given) ? json_array_get(given, i) : given);
        sound = i > 0 || (cell_role(turn) && json_object_size(turn) > json_is_object(given));
        if (sound)
            cells_check(cells, json_array_append(turns, turn));
        json_decref(turn);
    }
    json_decref(given);
    return sound;
}

static bool holds(const json_t *cell, const struct builder *text)
{
    return text->length && json_is_string(cell) &&
           memmem(json_string_value(cell), json_string_length(cell), text->text,
                  (size_t)text->length);
}

/* Appends the columns of a role to `text`; or, if they hold messages, to `turns`. */
static void gather(struct cells *cells, json_t *row, enum column_role role, struct builder *text,
                   json_t *turns)
{
    for (const char *const *name = COLUMN_NAMES[role]; *name; name++) {
        json_t *cell = cell_member(row, *name);
        if (string_starts_with(json_is_string(cell) ? json_string_value(cell) : "", "[{'") &&
            strstr(json_string_value(cell), "'content': "))
            cells_refuse(cells, "the messages are Python's, not JSON: write them with json.dumps");
        if (!cell || (turns && !text->length && add_messages(cells, turns, cell)))
            continue;
        if (role == COLUMN_ANSWER && cell_member(cell, "text")) /* SQuAD's {"text": [...]} */
            cell = cell_member(cell, "text");
        if (role == COLUMN_ANSWER && json_is_array(cell)) /* alternatives */
            cell = json_array_get(cell, 0);
        /* Some data sets have a column again, inside a prompt of their own. */
        if (role == COLUMN_CONTEXT || !holds(cell, text))
            cell_append(text, "\n\n", cell);
    }
}

/* Pairs of a question and its answer, or messages. */
static void add_history(struct cells *cells, json_t *turns, json_t *cell)
{
    json_t *pairs = cells_unquoted(cells, cell);
    if (json_is_array(pairs) ? !add_messages(cells, turns, pairs) : json_string_length(pairs) > 0) {
        for (size_t i = 0; i < json_array_size(pairs) || i == 0; i++) {
            json_t *pair = json_array_get(pairs, i);
            if (json_array_size(pair) != 2)
                cells_refuse(cells, "history must be a list of messages, or of [question, answer]");
            add_turn(cells, turns, "user", cell_joined(json_array_get(pair, 0), NULL));
            add_turn(cells, turns, "assistant", cell_joined(json_array_get(pair, 1), NULL));
        }
    }
    json_decref(pairs);
}

static void add_answer(struct cells *cells, json_t *turns, json_t *row)
{
    struct builder text = {0}, reasoning = {0};
    json_t *messages = json_array();
    gather(cells, row, COLUMN_ANSWER, &text, messages);
    gather(cells, row, COLUMN_REASONING, &reasoning, NULL);
    /* A preference row's answer may repeat the whole chat. */
    if (json_array_size(messages) > 0 && !cell_has_role(json_array_get(messages, 0), "assistant") &&
        !cell_speaks_as(json_array_get(messages, 0), "function_call"))
        json_array_clear(turns);
    cells_check(cells, json_array_extend(turns, messages) || text.failed || reasoning.failed);
    if (json_array_size(messages) == 0 && text.length + reasoning.length > 0)
        add_turn(cells, turns, "assistant", cell_built(&text));
    else
        free(text.text);
    json_t *last = json_array_get(turns, json_array_size(turns) - 1);
    if (reasoning.length && cell_has_role(last, "assistant"))
        cells_check(cells, json_object_set_new(last, "thought", cell_built(&reasoning)));
    else
        free(reasoning.text);
    json_decref(messages);
}

json_t *turns_from_row(struct cells *cells, json_t *row)
{
    json_t *turns = json_array(), *messages = cell_member(row, *COLUMN_NAMES[COLUMN_MESSAGES]);
    struct builder prompt = {0}, system = {0};
    cells_check(cells, !turns);
    if (messages && !add_messages(cells, turns, messages))
        cells_refuse(cells,
                     "a chat must be a list of messages in JSON, and each needs \"role\" and "
                     "\"content\", or \"from\" and \"value\"");
    if (!messages)
        add_history(cells, turns, cell_member(row, *COLUMN_NAMES[COLUMN_HISTORY]));
    gather(cells, row, COLUMN_PROMPT, &prompt, turns);
    gather(cells, row, COLUMN_CONTEXT, &prompt, turns);
    if (prompt.length || prompt.failed)
        add_turn(cells, turns, "user", cell_built(&prompt));
    if (!messages || !cell_has_role(json_array_get(turns, json_array_size(turns) - 1), "assistant"))
        add_answer(cells, turns, row);
    gather(cells, row, COLUMN_SYSTEM, &system, NULL);
    json_t *content = cell_built(&system);
    if (json_string_length(content) && json_array_size(turns) &&
        !cell_has_role(json_array_get(turns, 0), "system"))
        cells_check(cells,
                    json_array_insert_new(
                        turns, 0, json_pack("{sssO}", "role", "system", "content", content)));
    cells_check(cells, !content);
    json_decref(content);
    return turns;
}
