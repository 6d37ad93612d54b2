#include "engine/formats/mlc/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/formats/container.h"

enum { MOST_STOPS = 3 };

/* A prompt is the system text, then for each turn its role, `after_role`, its text and an end. */
struct conversation {
    const char *name;
    const char *system, *system_message;
    const char *user, *assistant, *tool;
    const char *assistant_turn; /* NULL for the message alone */
    const char *after_role, *after_last_role;
    const char *ends[2]; /* of the user's turn and, if it differs, of the assistant's */
    const char *stops[MOST_STOPS];
    bool starts;          /* with the start token */
    bool system_has_role; /* the system text opens the user's first turn */
    bool forgets_reasoning;
};

#define SYSTEM "{system_message}"
#define ASSISTANT_TURN "{assistant_message}"
#define HELPFUL "You are a helpful assistant."
#define CHATML_TURNS                                                                               \
    .user = "<|im_start|>user", .assistant = "<|im_start|>assistant", .after_role = "\n",          \
    .after_last_role = "\n", .ends = {"<|im_end|>\n"}, .stops = {"<|im_end|>", "<|endoftext|>"}
#define CHATML "<|im_start|>system\n" SYSTEM "<|im_end|>\n", HELPFUL, CHATML_TURNS
#define LLAMA_3                                                                                    \
    "<|start_header_id|>system<|end_header_id|>\n\n" SYSTEM "<|eot_id|>", HELPFUL,                 \
        .user = "<|start_header_id|>user", .assistant = "<|start_header_id|>assistant",            \
        .after_role = "<|end_header_id|>\n\n", .after_last_role = "<|end_header_id|>\n\n",         \
        .ends = {"<|eot_id|>"}, .starts = true

static const struct conversation conversations[] = {
    {"LM", SYSTEM, "", .user = "", .assistant = "", .after_role = "", .after_last_role = "",
     .ends = {""}, .starts = true},
    {"chatml", CHATML},
    {"chatml_nosystem", SYSTEM, "", CHATML_TURNS},
    {"llama-2", "[INST] <<SYS>>\n" SYSTEM "\n<</SYS>>\n\n", HELPFUL, .user = "<s>[INST]",
     .assistant = "[/INST]", .tool = "[INST]", .after_role = " ", .after_last_role = " ",
     .ends = {" ", " </s>"}, .stops = {"[INST]"}, .starts = true, .system_has_role = true},
    {"llama-3", LLAMA_3, .stops = {"<|eot_id|>", "<|end_of_text|>"}},
    {"llama-3_1", LLAMA_3, .tool = "<|start_header_id|>ipython",
     .stops = {"<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"}},
    {"mistral_default", "[INST] " SYSTEM, "", .user = "[INST]", .assistant = "[/INST]",
     .tool = "[INST]", .after_role = " ", .after_last_role = "", .ends = {" "}, .stops = {"</s>"},
     .starts = true, .system_has_role = true},
    {"qwen2", CHATML},
    {"qwen3", CHATML, .forgets_reasoning = true},
};

const char *conv_template_at(int index)
{
    return index < COUNT_OF(conversations) ? conversations[index].name : NULL;
}

static bool has_token(const struct tokenizer *tokenizer, const char *text)
{
    return tokenizer_added_id(tokenizer, text) != NO_TOKEN;
}

static const struct conversation *choose(const char *name, const struct mlc_family *family,
                                         const struct tokenizer *tokenizer)
{
    if (!name && !family->qwen_settings && has_token(tokenizer, "<|im_end|>"))
        name = "chatml";
    if (!name && has_token(tokenizer, "<|eot_id|>"))
        name = has_token(tokenizer, "<|eom_id|>") ? "llama-3_1" : "llama-3";
    name = name ? name : family->conv_template;
    for (int i = 0; name && i < COUNT_OF(conversations); i++)
        if (strcmp(conversations[i].name, name) == 0)
            return &conversations[i];
    return conversations;
}

/* ---- From the model's own template ---- */

static bool is_joined(const char *text, const char *first, const char *second, const char *third)
{
    return string_starts_with(text, first) && string_starts_with(text + strlen(first), second) &&
           strcmp(text + strlen(first) + strlen(second), third) == 0;
}

static bool writes_turns_alike(const struct conversation *c, const struct template_parts *own)
{
    return is_joined(own->after_user, c->ends[0], c->assistant, c->after_role) &&
           is_joined(own->after_last, c->ends[0], c->assistant, c->after_last_role) &&
           is_joined(own->after_assistant, c->ends[c->ends[1] != NULL], c->user, c->after_role);
}

/* The bytes of the whole characters with which both texts begin, or both end. */
static int shared_start(const char *a, const char *b)
{
    int length = 0;
    while (a[length] && a[length] == b[length])
        length++;
    return (int)character_start(a, length);
}

static int shared_end(const char *a, const char *b)
{
    const char *a_end = a + strlen(a), *b_end = b + strlen(b);
    int length = 0;
    while (a_end - length > a && b_end - length > b && a_end[-length - 1] == b_end[-length - 1])
        length++;
    while ((a_end[-length] & 0xc0) == 0x80)
        length--;
    return length;
}

/* Where the template puts a system message of its own into a chat without one, that message. */
static int own_system_message(const struct template_parts *own, const char **message)
{
    if (!own->before_system || !string_starts_with(own->opening, own->before_system))
        return -1;
    *message = own->opening + strlen(own->before_system);
    return string_ends_with(*message, own->after_system)
               ? (int)(strlen(*message) - strlen(own->after_system))
               : -1;
}

enum { MADE_SYSTEM, MADE_MESSAGE, MADE_ASSISTANT, MADE_TURN, MADE_END, MADE_COUNT };

/* Changes the preset to write what the template does. The new strings go to `made`. */
static bool follow_template(struct conversation *c, const struct template_parts *own, char **made)
{
    const char *message, *opened = own->before_system ? own->after_system : own->opening;
    int length = own_system_message(own, &message), user = shared_end(opened, own->after_assistant);
    int assistant = shared_start(own->after_user, own->after_last);
    int rest = (int)strlen(opened) - user, end = (int)strlen(own->after_assistant) - user;
    made[MADE_SYSTEM] = own->before_system
                            ? string_format("%s" SYSTEM "%.*s", own->before_system, rest, opened)
                            : string_format("%.*s" SYSTEM, rest, opened);
    made[MADE_MESSAGE] = length >= 0 ? string_format("%.*s", length, message)
                                     : string_copy(own->before_system ? HELPFUL : "");
    made[MADE_ASSISTANT] = string_format("%.*s", assistant, own->after_user);
    made[MADE_TURN] = string_format("%s" ASSISTANT_TURN, own->after_user + assistant);
    made[MADE_END] = string_format("%.*s", end, own->after_assistant);
    if (!writes_turns_alike(c, own))
        *c = (struct conversation){"model",
                                   made[MADE_SYSTEM],
                                   made[MADE_MESSAGE],
                                   .user = opened + rest,
                                   .assistant = made[MADE_ASSISTANT],
                                   .assistant_turn = made[MADE_TURN],
                                   .after_role = "",
                                   .after_last_role = own->after_last + assistant,
                                   .ends = {"", made[MADE_END]},
                                   .forgets_reasoning = c->forgets_reasoning};
    else if (length > 0)
        c->system_message = made[MADE_MESSAGE];
    for (int i = 0; i < MADE_COUNT; i++)
        if (!made[i])
            return false;
    return true;
}

/* ---- As JSON ---- */

/* False when memory runs out. */
static bool add_once(json_t *ids, json_int_t id)
{
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (json_integer_value(json_array_get(ids, i)) == id)
            return true;
    return id == NO_TOKEN || json_array_append_new(ids, json_integer(id)) == 0;
}

/* The ids are this model's own, where MLC's presets have those of the model they were made for. */
static bool add_stops(json_t *object, const struct conversation *conversation,
                      const struct tokenizer *tokenizer, const json_t *ends)
{
    json_t *texts = json_object_get(object, "stop_str");
    json_t *ids = json_object_get(object, "stop_token_ids");
    bool made = true;
    for (size_t i = 0; i < json_array_size(ends); i++)
        if (json_is_integer(json_array_get(ends, i)))
            made &= add_once(ids, json_integer_value(json_array_get(ends, i)));
    for (int i = 0; i < MOST_STOPS && conversation->stops[i]; i++)
        made &= json_array_append_new(texts, json_string(conversation->stops[i])) == 0 &&
                add_once(ids, tokenizer_added_id(tokenizer, conversation->stops[i]));
    return made && (!tokenizer || add_once(ids, tokenizer_named_id(tokenizer, "eos_token")));
}

static json_t *describe(const struct conversation *c, json_t *start)
{
    return json_pack(
        "{s:s, s:s, s:s, s:o, s:b, s:{s:s, s:s, s:s*}, s:{s:s, s:s, s:s}, s:[], s:[s, s*], s:s,"
        " s:s, s:[], s:[], s:b, s:s, s:b}",
        "name", c->name, "system_template", c->system, "system_message", c->system_message,
        "system_prefix_token_ids", c->starts ? json_pack("[O]", start) : json_null(),
        "add_role_after_system_message", !c->system_has_role, "roles", "user", c->user, "assistant",
        c->assistant, "tool", c->tool, "role_templates", "user", "{user_message}", "assistant",
        c->assistant_turn ? c->assistant_turn : ASSISTANT_TURN, "tool", "{tool_message}",
        "messages", "seps", c->ends[0], c->ends[1], "role_content_sep", c->after_role,
        "role_empty_sep", c->after_last_role, "stop_str", "stop_token_ids",
        "strip_reasoning_in_history", c->forgets_reasoning, "function_string", "",
        "use_function_calling", false);
}

json_t *mlc_conversation(const char *name, const struct mlc_family *family,
                         const struct tokenizer *tokenizer, const struct template_parts *own,
                         json_t *start, const json_t *ends)
{
    struct conversation conversation = *choose(name, family, tokenizer);
    char *made[MADE_COUNT] = {0};
    json_t *object = !own->opening || follow_template(&conversation, own, made)
                         ? describe(&conversation, start)
                         : NULL;
    for (int i = 0; i < MADE_COUNT; i++)
        free(made[i]);
    if (object && add_stops(object, &conversation, tokenizer, ends))
        return object;
    json_decref(object);
    return NULL;
}
