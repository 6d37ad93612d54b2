#include "engine/text/chat/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "engine/text/chat/turns.h"

#define REASONING_FIELD_NAMES "reasoning_content thinking reasoning"

struct talk {
    struct cells cells;
    enum conversation_form form;
    struct template_traits traits;
    json_t *messages;
    json_t *waiting_system; /* for FORM_NO_SYSTEM */
    int call_count;
};

/* What one turn says. */
struct content {
    struct builder words, reasoning;
    json_t *calls;
};

/* Takes the value over. */
static void set(struct talk *talk, json_t *object, const char *key, json_t *value)
{
    cells_check(&talk->cells, json_object_set_new_nocheck(object, key, value));
}

/* ---- Content ---- */

static bool is_of_type(const json_t *part, const char *word)
{
    const char *type = json_string_value(json_object_get(part, "type"));
    return type && strstr(type, word);
}

/* A language model sees no images or sounds, and nobody sees encrypted reasoning. */
static bool is_opaque(const json_t *part)
{
    return cell_member(part, "image image_url audio video inline_data") ||
           is_of_type(part, "image") || is_of_type(part, "audio") || is_of_type(part, "video") ||
           is_of_type(part, "redacted") || is_of_type(part, "encrypted");
}

/* A string, a part, or a list of those, in the layouts of OpenAI, Anthropic, Mistral and Gemini. */
static void read_parts(struct talk *talk, json_t *part, struct builder *text,
                       struct content *content)
{
    for (size_t i = 0; i < json_array_size(part); i++)
        read_parts(talk, json_array_get(part, i), text, content);
    if (!json_is_object(part)) {
        cell_append(text, "", json_is_array(part) || json_is_null(part) ? NULL : part);
        return;
    }
    bool thinks = is_of_type(part, "think") || is_of_type(part, "reasoning") ||
                  is_of_type(part, "thought") || json_is_true(json_object_get(part, "thought"));
    json_t *inner = cell_member(part, "text thinking reasoning content summary refusal value");
    if (is_of_type(part, "tool_use"))
        cells_check(&talk->cells,
                    json_array_append_new(content->calls,
                                          json_pack("{sO*s{sO*sO*}}", "id", cell_member(part, "id"),
                                                    "function", "name", cell_member(part, "name"),
                                                    "arguments", cell_member(part, "input"))));
    else if (inner)
        read_parts(talk, inner, thinks ? &content->reasoning : text, content);
    else if (!is_opaque(part) && !is_of_type(part, "text") && !thinks)
        cells_refuse(&talk->cells, "a part of a message is neither text, reasoning nor an image");
}

/* A tool's result may be any JSON. */
static bool is_in_parts(const json_t *turn, const json_t *given)
{
    const json_t *first = json_is_array(given) ? json_array_get(given, 0) : given;
    if (cell_has_role(turn, "tool"))
        return json_is_array(given) && (is_of_type(first, "text") || is_opaque(first));
    return json_is_array(given) || (cell_member(first, "type") && cell_member(first, "text"));
}

/* ---- Tools ---- */

/* Mistral's templates insist on nine letters and digits. ShareGPT's layout has no place for ids. */
static void give_id(struct talk *talk, json_t *object, const char *key, const json_t *turn)
{
    if (!cell_member(object, key) &&
        (talk->form >= FORM_CALL_IDS || !cell_member(turn, "role") ||
         cell_speaks_as(turn, "function_call") || cell_speaks_as(turn, "observation")))
        set(talk, object, key, json_sprintf("call%05d", talk->call_count));
}

static json_t *function_of(json_t *call)
{
    return json_is_object(json_object_get(call, "function")) ? json_object_get(call, "function")
                                                             : call;
}

static json_t *make_call(struct talk *talk, json_t *call, const json_t *turn)
{
    json_t *function = json_copy(function_of(call)),
           *arguments = cell_member(function, "arguments");
    if (arguments && talk->form == FORM_OTHER_ARGUMENTS)
        set(talk, function, "arguments",
            json_is_string(arguments) ? cells_unquoted(&talk->cells, arguments)
                                      : cell_joined(arguments, NULL));
    json_t *made = json_copy(call);
    if (!cell_member(made, "type"))
        set(talk, made, "type", json_string("function"));
    set(talk, made, "function", function);
    talk->call_count++;
    give_id(talk, made, "id", turn);
    return made;
}

/* `given` is one call or a list, perhaps as text. Gives those that do not become words. */
static json_t *make_calls(struct talk *talk, json_t *given, struct builder *words,
                          const json_t *turn)
{
    json_t *calls = cells_unquoted(&talk->cells, given), *made = json_array();
    size_t count = json_is_array(calls) ? json_array_size(calls) : 1;
    for (size_t i = 0; i < count; i++) {
        json_t *call = json_is_array(calls) ? json_array_get(calls, i) : calls;
        if (!talk->traits.calls || talk->form >= FORM_NO_TOOLS || !json_is_object(call))
            cell_append(words, "\n", function_of(call));
        else
            cells_check(&talk->cells, json_array_append_new(made, make_call(talk, call, turn)));
    }
    json_decref(calls);
    return made;
}

/* Null, or a list in OpenAI's layout. */
static json_t *tools_of(struct talk *talk, json_t *row)
{
    json_t *given = cells_unquoted(&talk->cells, cell_member(row, "tools"));
    size_t count = json_is_object(given) ? json_object_size(given) > 0 : json_array_size(given);
    json_t *tools = count && talk->form < FORM_NO_TOOLS ? json_array() : json_null();
    for (size_t i = 0; json_is_array(tools) && i < count; i++) {
        json_t *tool =
            cells_unquoted(&talk->cells, json_is_array(given) ? json_array_get(given, i) : given);
        cells_check(&talk->cells,
                    json_array_append_new(
                        tools, function_of(tool) != tool
                                   ? json_incref(tool)
                                   : json_pack("{sssO}", "type", "function", "function", tool)));
        json_decref(tool);
    }
    json_decref(given);
    return tools;
}

/* ---- Turns ---- */

/* Puts the words and the reasoning where the template reads them. */
static void put_content(struct talk *talk, json_t *message, json_t *words, json_t *reasoning,
                        bool from_field)
{
    enum reasoning_place place = talk->traits.reasoning;
    if (place == REASONING_UNREAD || (!json_string_length(reasoning) && place != REASONING_FIELD))
        place = from_field || !json_string_length(reasoning) ? REASONING_FIELDS : REASONING_TAGS;
    if (place == REASONING_TAGS) {
        struct builder text = {0};
        builder_format(&text, "<think>\n");
        cell_append(&text, "", reasoning);
        builder_format(&text, "\n</think>\n\n");
        cell_append(&text, "", words);
        set(talk, message, "content", cell_built(&text));
    } else {
        set(talk, message, "content", json_incref(words));
    }
    if (place == REASONING_PART || talk->traits.parts)
        set(talk, message, "content",
            json_pack("[{sssO}]", "type", "text", "text", json_object_get(message, "content")));
    if (place == REASONING_PART)
        cells_check(&talk->cells, json_array_insert_new(json_object_get(message, "content"), 0,
                                                        json_pack("{sssO}", "type", "thinking",
                                                                  "thinking", reasoning)));
    if (place > REASONING_FIELD || !(from_field || json_string_length(reasoning)))
        return;
    set(talk, message, "thinking", json_incref(reasoning));
    set(talk, message, "reasoning_content", json_incref(reasoning));
    if (place == REASONING_FIELD)
        set(talk, message, "reasoning", json_incref(reasoning));
}

/* With the turn's other members, which some templates read. Data frames fill in nulls. */
static json_t *start_message(struct talk *talk, json_t *turn)
{
    const char *role = cell_role(turn), *key;
    if (talk->form >= FORM_NO_TOOLS && strcmp(role, "tool") == 0)
        role = "user";
    if (talk->traits.developer && talk->form < FORM_NO_TOOLS && cell_speaks_as(turn, "developer"))
        role = "developer";
    json_t *message = json_pack("{soss}", "role", json_string_nocheck(role), "content", ""), *value;
    json_object_foreach(turn, key, value)
    {
        if (!json_is_null(value) && strcmp(key, "role") != 0)
            set(talk, message, key, json_incref(value));
    }
    for (const char *const *name =
             (const char *[]){"from", "value", "function_call", "tool_calls", NULL};
         *name; name++)
        json_object_del(message, *name);
    if (strcmp(role, "tool") == 0)
        give_id(talk, message, "tool_call_id", turn);
    return message;
}

static void add_turn(struct talk *talk, json_t *turn)
{
    json_t *given = cell_member(turn, "content value"),
           *calls = cell_member(turn, "tool_calls function_call");
    json_t *thoughts =
        cell_member(turn, REASONING_FIELD_NAMES " thought thoughts reasoning_details");
    if (!cell_role(turn) || !(given || calls || thoughts || json_object_get(turn, "content") ||
                              json_object_size(turn) == 1)) {
        cells_refuse(&talk->cells,
                     "each message needs \"role\" and \"content\", or \"from\" and \"value\"");
        return;
    }
    struct content content = {.calls = json_array()};
    bool in_parts = is_in_parts(turn, given);
    if (cell_speaks_as(turn, "function_call"))
        calls = given;
    else if (in_parts)
        read_parts(talk, given, &content.words, &content);
    else
        cell_append(&content.words, "", given);
    if (!content.reasoning.length && !json_is_boolean(thoughts))
        read_parts(talk, thoughts, &content.reasoning, &content);

    json_t *message = start_message(talk, turn);
    json_t *made = make_calls(talk, calls ? calls : content.calls, &content.words, turn);
    json_t *own = cell_built(&content.words), *reasoning = cell_built(&content.reasoning);
    json_t *words = cell_joined(talk->waiting_system, own);
    cells_check(&talk->cells, !made || !own || !reasoning);
    put_content(talk, message, words, reasoning,
                json_is_string(cell_member(turn, REASONING_FIELD_NAMES)));
    if (in_parts && talk->form == FORM_PARTS)
        set(talk, message, "content", json_incref(given));
    if (json_array_size(made) > 0)
        set(talk, message, "tool_calls", json_incref(made));

    json_decref(talk->waiting_system);
    bool waits = talk->form == FORM_NO_SYSTEM && cell_has_role(turn, "system");
    talk->waiting_system = waits ? json_incref(words) : NULL;
    if (!waits)
        cells_check(&talk->cells, json_array_append(talk->messages, message));
    for (json_t **value = (json_t *[]){message, made, own, reasoning, words, content.calls},
                **end = value + 6;
         value < end; value++)
        json_decref(*value);
}

enum quench_status conversation_from_row(json_t *row, enum conversation_form form,
                                         struct template_traits traits, json_t *variables,
                                         struct quench_error *error)
{
    struct talk talk = {
        {CONVERSATION_BYTES, .error = error}, form, traits, .messages = json_array()};
    json_t *turns = turns_from_row(&talk.cells, row);
    for (size_t i = 0; i < json_array_size(turns) && talk.cells.status == QUENCH_OK; i++)
        add_turn(&talk, json_array_get(turns, i));
    if (talk.waiting_system)
        cells_refuse(&talk.cells, "the template has no system role, and no turn follows that one");
    json_t *own = cells_unquoted(&talk.cells, cell_member(row, "chat_template_kwargs")), *value;
    json_t *documents = cells_unquoted(&talk.cells, cell_member(row, "documents"));
    const char *key;
    json_object_foreach(own, key, value)
    {
        if (!json_is_null(value))
            set(&talk, variables, key, json_incref(value));
    }
    set(&talk, variables, "messages", talk.messages);
    set(&talk, variables, "tools", tools_of(&talk, row));
    set(&talk, variables, "documents", documents ? documents : json_null());
    json_decref(own);
    json_decref(talk.waiting_system);
    json_decref(turns);
    return talk.cells.status;
}
