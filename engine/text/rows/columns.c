#include "engine/text/rows/columns.h"

#include <string.h>
#include <strings.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"

const char MASK_COLUMN[] = "attention_mask";
const char *const COLUMN_NAMES[COLUMN_ROLES][NAMES_PER_ROLE] = {
    [COLUMN_IDS] = {"input_ids"},
    [COLUMN_MESSAGES] = {"messages", "conversations", "conversation"},
    [COLUMN_TEXT] = {"text"},
    [COLUMN_PROMPT] = {"instruction", "prompt", "question", "query", "problem", "inputs", "user"},
    [COLUMN_CONTEXT] = {"input", "context", "passage", "article", "document", "choices", "options"},
    [COLUMN_ANSWER] = {"output", "response", "completion", "chosen", "solution", "answer",
                       "outputs", "answers", "target", "targets", "assistant"},
    [COLUMN_REASONING] = {"reasoning_content", "thinking", "reasoning", "thought", "rationale",
                          "cot", "complex_cot"},
    [COLUMN_SYSTEM] = {"system", "system_prompt", "system_message"},
    [COLUMN_HISTORY] = {"history"},
    [COLUMN_VARIABLES] = {"tools", "documents", "chat_template_kwargs"},
};

enum { MOST_NAMES = 1000, PROSE_ANSWERS = 6 };

/* COLUMN_ROLES if it has none. */
static enum column_role role_of(const char *name, int *index)
{
    for (enum column_role role = 0; role < COLUMN_ROLES; role++)
        for (*index = 0; COLUMN_NAMES[role][*index]; ++*index)
            if (strcasecmp(COLUMN_NAMES[role][*index], name) == 0)
                return role;
    return COLUMN_ROLES;
}

static bool describes_row(const char *name)
{
    static const char *const names[] = {"source", "category", "type",  "task",   "lang", "language",
                                        "split",  "dataset",  "topic", "domain", "url",  "subject"};
    bool found = !*name || string_has_extension(name, "id");
    for (int i = 0; i < COUNT_OF(names); i++)
        found |= strcasecmp(names[i], name) == 0;
    return found;
}

/* ---- --text-column ---- */

/* The name's place among the wanted ones, or -1. */
static int wanted_index(const char *list, const char *name)
{
    if (strcmp(list, name) == 0)
        return 0;
    for (int i = 0; *list && i < MOST_NAMES; i++) {
        list += strspn(list, ",+ ");
        size_t length = strcspn(list, ",+");
        if (length > 0 && length == strlen(name) && strncasecmp(list, name, length) == 0)
            return i;
        list += length;
    }
    return -1;
}

/* How many columns are to be joined; 0 unless several are. */
static int joined_count(const struct columns *columns)
{
    int count = 0;
    for (const char *at = columns->wanted; at && (at = strchr(at, '+')); at++)
        count++;
    return count && strcmp(columns->wanted, columns->name) != 0 ? count + 1 : 0;
}

/* ---- Choosing ---- */

void columns_offer(struct columns *columns, const char *name, enum cell cell)
{
    size_t length = strlen(columns->seen);
    snprintf(columns->seen + length, sizeof columns->seen - length, "%s%s", length ? ", " : "",
             name);
    int index, place = columns->wanted ? wanted_index(columns->wanted, name) : -1;
    enum column_role role = role_of(name, &index);
    if (role < COLUMN_ROLES)
        columns->cells[role][index] = cell;
    else if (cell == CELL_STRING && !describes_row(name))
        snprintf(columns->unknown, sizeof columns->unknown, "%s", name);
    if (place < 0)
        return;
    columns->listed |= 1U << role;
    if (place < MOST_JOINED)
        columns->joined[place] = cell;
    int merit = (cell == CELL_EMPTY ? 1 : 2) * MOST_NAMES - place;
    if (merit > columns->merit) {
        columns->merit = merit;
        columns->cell = cell;
        snprintf(columns->name, sizeof columns->name, "%s", name);
    }
}

/* The best name of the role whose cell is `least` or beyond, or NULL. */
static const char *first_of(const struct columns *columns, enum column_role role, enum cell least)
{
    for (int i = 0; COLUMN_NAMES[role][i]; i++)
        if (columns->cells[role][i] >= least)
            return COLUMN_NAMES[role][i];
    return NULL;
}

static bool is(const char *name, const char *other)
{
    return name && strcmp(name, other) == 0;
}

static bool take(struct columns *columns, const char *name, enum cell cell)
{
    int index;
    enum column_role role = role_of(name, &index);
    columns->kind =
        role == COLUMN_MESSAGES || (role != COLUMN_IDS && cell == CELL_OBJECTS) ? DOCUMENT_CHAT
        : role == COLUMN_IDS || (role != COLUMN_TEXT && cell == CELL_NUMBERS)   ? DOCUMENT_IDS
                                                                                : DOCUMENT_TEXT;
    if (name != columns->name)
        snprintf(columns->name, sizeof columns->name, "%s", name);
    return true;
}

/* As TRL has it, a `prompt` and its `completion` or `chosen` are one text, cut in two. */
static bool take_parts(struct columns *columns, const char *prompt, const char *answer)
{
    bool has_messages = false, has_more = false;
    for (enum column_role role = COLUMN_PROMPT; role < COLUMN_VARIABLES; role++) {
        for (int i = 0; i < NAMES_PER_ROLE; i++)
            has_messages |= columns->cells[role][i] == CELL_OBJECTS;
        has_more |=
            role != COLUMN_PROMPT && role != COLUMN_ANSWER && first_of(columns, role, CELL_EMPTY);
    }
    columns->prefers_text = !has_more && (!prompt || is(prompt, "prompt")) &&
                            (!answer || is(answer, "completion") || is(answer, "chosen"));
    columns->joint = has_messages || is(prompt, "instruction") ? NULL
                     : columns->prefers_text                   ? ""
                                                               : "\n\n";
    columns->in_parts = true;
    return take(columns, prompt ? prompt : answer, CELL_OBJECTS);
}

static bool join_as_text(struct columns *columns)
{
    columns->joint = "\n\n";
    columns->kind = DOCUMENT_CHAT;
    return columns->in_parts = columns->prefers_text = true;
}

static bool choose_usual(struct columns *columns, enum cell least)
{
    const char *prompt = first_of(columns, COLUMN_PROMPT, least);
    const char *answer = first_of(columns, COLUMN_ANSWER, CELL_EMPTY);
    for (enum column_role role = COLUMN_IDS; role <= COLUMN_TEXT && !columns->wanted; role++) {
        if (!first_of(columns, role, least))
            continue;
        take(columns, first_of(columns, role, least), columns->cells[role][0]);
        /* `text` beside an answer is its prompt, unless there is another. A target is a label. */
        for (int i = 0; columns->kind == DOCUMENT_TEXT && !prompt && i < PROSE_ANSWERS; i++)
            if (columns->cells[COLUMN_ANSWER][i] == CELL_STRING)
                return join_as_text(columns);
        return true;
    }
    if (!prompt && answer)
        prompt = first_of(columns, COLUMN_CONTEXT, least);
    return (prompt || is(first_of(columns, COLUMN_ANSWER, least), "chosen")) &&
           take_parts(columns, prompt, answer);
}

static bool choose_joined(struct columns *columns, int count)
{
    join_as_text(columns);
    for (int i = 0; i < count; i++) {
        if (i == MOST_JOINED || columns->joined[i] == CELL_ABSENT) {
            columns->name[0] = '\0';
            return false;
        }
        if (columns->joined[i] == CELL_OBJECTS)
            columns->joint = NULL;
    }
    return true;
}

bool columns_choose(struct columns *columns)
{
    int count = joined_count(columns);
    /* Nobody who names a prompt and its answer wants the prompt alone. */
    if (columns->listed & (1U << COLUMN_PROMPT | 1U << COLUMN_CONTEXT) &&
        columns->listed & 1U << COLUMN_ANSWER && !count)
        return choose_usual(columns, CELL_EMPTY);
    if (columns->wanted)
        return count ? choose_joined(columns, count)
                     : columns->merit && take(columns, columns->name, columns->cell) &&
                           columns->cell != CELL_EMPTY;
    if (choose_usual(columns, CELL_STRING))
        return true;
    choose_usual(columns, CELL_EMPTY);
    return false;
}

enum quench_status columns_check(const struct columns *columns, const struct input *input)
{
    const char *seen = columns->seen, *name = columns->name;
    if (columns->in_parts && !columns->wanted && *columns->unknown &&
        !first_of(columns, COLUMN_ANSWER, CELL_EMPTY))
        return FAIL_INPUT(input->error,
                          "the rows of %s have '%s', but no answer under a usual name: give "
                          "--text-column %s+%s for both, or --text-column %s for it alone",
                          input->name, name, name, columns->unknown, name);
    if (*name)
        return QUENCH_OK;
    if (!*seen)
        return FAIL_INPUT(input->error, "the first row of %s has no columns: give rows with text",
                          input->name);
    if (columns->wanted)
        return FAIL_INPUT(input->error,
                          "%s has no column '%s': give --text-column one of %s, or up to %d "
                          "joined by +",
                          input->name, columns->wanted, seen, MOST_JOINED);
    return FAIL_INPUT(input->error,
                      "the rows of %s have neither text, messages, a prompt nor input_ids: give "
                      "--text-column one of %s, or up to %d joined by +",
                      input->name, seen, MOST_JOINED);
}

/* ---- Reading ---- */

/* The mask of chosen_input_ids is chosen_attention_mask. */
static bool is_mask(const char *ids, const char *name)
{
    size_t stem = string_has_extension(ids, "input_ids") ? strlen(ids) - strlen("input_ids") : 0;
    return strncasecmp(ids, name, stem) == 0 && strcasecmp(name + stem, MASK_COLUMN) == 0;
}

const char *columns_key(const struct columns *columns, const char *name)
{
    enum document_kind kind = columns->kind;
    int index, count = joined_count(columns);
    int place = count ? wanted_index(columns->wanted, name) : -1;
    if (place >= 0)
        return place + 1 < count ? COLUMN_NAMES[COLUMN_CONTEXT][place]
                                 : *COLUMN_NAMES[COLUMN_ANSWER];
    if (!columns->in_parts && strcasecmp(name, columns->name) == 0)
        return *COLUMN_NAMES[kind == DOCUMENT_IDS    ? COLUMN_IDS
                             : kind == DOCUMENT_CHAT ? COLUMN_MESSAGES
                                                     : COLUMN_TEXT];
    if (kind != DOCUMENT_CHAT)
        return kind == DOCUMENT_IDS && is_mask(columns->name, name) ? MASK_COLUMN : NULL;
    enum column_role role = role_of(name, &index);
    if (role == COLUMN_TEXT && strcmp(columns->name, *COLUMN_NAMES[role]) == 0 && !count)
        return *COLUMN_NAMES[COLUMN_PROMPT];
    enum column_role first = columns->in_parts && !count ? COLUMN_PROMPT
                             : columns->wanted           ? COLUMN_SYSTEM
                                                         : COLUMN_ANSWER;
    return role >= first && role < COLUMN_ROLES ? COLUMN_NAMES[role][index] : NULL;
}
