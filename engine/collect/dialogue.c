#include "engine/collect/dialogue.h"

#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/text/chat/cells.h"

enum { BYTES_PER_TOKEN = 4 }; /* for a server that does not count */

struct dialogue {
    struct server *server;
    json_t *script;   /* the prompt's messages; a tool's result is removed once it is used */
    json_t *body;     /* of the next request */
    json_t *messages; /* its own */
    size_t answered;  /* messages up to the last answer */
    int64_t tokens;
    bool over;
    struct quench_error *error;
};

static const char *called_name(const json_t *call)
{
    const char *name =
        json_string_value(json_object_get(json_object_get(call, "function"), "name"));
    return name ? name : "";
}

static json_t *filled_member(const json_t *object, const char *key, const char *other)
{
    json_t *value = json_object_get(object, key);
    value = json_string_length(value) ? value : json_object_get(object, other);
    return json_string_length(value) ? value : NULL;
}

/* The API has a call's arguments as text, and chat templates take an object. NULL if it is none. */
static json_t *arguments_of(const json_t *call)
{
    json_t *given = json_object_get(json_object_get(call, "function"), "arguments");
    const char *text = json_string_value(given);
    json_t *value = !given || json_is_null(given) || (text && !*text) ? json_object()
                    : text                                            ? json_loads(text, 0, NULL)
                                                                      : json_incref(given);
    if (json_is_object(value))
        return value;
    json_decref(value);
    return NULL;
}

/* One call that is cut short or garbled would make a template refuse the whole file. */
static bool are_whole(const json_t *calls)
{
    bool whole = true;
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *arguments = arguments_of(json_array_get(calls, i));
        whole &= arguments && *called_name(json_array_get(calls, i));
        json_decref(arguments);
    }
    return whole;
}

/* Asks for the next answer, and appends it. */
static enum quench_status ask(struct dialogue *self)
{
    struct server *server = self->server;
    json_t *reply;
    TRY(server_ask(server, "chat/completions", self->body, &reply, self->error));
    json_t *choice = json_array_get(json_object_get(reply, "choices"), 0);
    json_t *message = json_object_get(choice, "message"), *usage = json_object_get(reply, "usage");
    json_t *calls = json_object_get(message, "tool_calls");
    json_t *content = json_object_get(message, "content");
    json_t *reasoning = filled_member(message, "reasoning_content", "reasoning");
    const char *end = json_string_value(json_object_get(choice, "finish_reason"));
    bool broken =
        !are_whole(calls) || (end && name_matches(end, "length error abort content_filter"));
    calls = json_array_size(calls) && are_whole(calls) ? calls : NULL;
    bool in_parts = json_array_size(content), says = in_parts || json_string_length(content);
    enum quench_status status = QUENCH_OK;
    if (!says && !calls && !reasoning) {
        const char *said = server_complaint(server, reply);
        server->refused = true;
        status = FAIL(self->error, QUENCH_FAILED, "the reply of %s holds no answer%s%.300s",
                      server->base, *said ? ": " : "", said);
    } else if (json_array_append_new(self->messages,
                                     json_pack("{sssosO*sO*}", "role", "assistant", "content",
                                               says ? json_incref(content) : json_string(""),
                                               "reasoning_content", reasoning, "tool_calls",
                                               calls))) {
        status = FAIL_MEMORY(self->error);
    } else {
        self->answered = json_array_size(self->messages);
        self->tokens = min64(json_integer_value(json_object_get(usage, "total_tokens")), INT32_MAX);
        if (self->tokens <= 0)
            self->tokens = (int64_t)json_dumpb(self->body, NULL, 0, JSON_COMPACT) / BYTES_PER_TOKEN;
        self->over = broken || !(says || calls) || self->tokens >= server->request->max_tokens;
    }
    json_decref(reply);
    return status;
}

/* The script's next result of that function, by its own name or that of the call before it. */
static size_t find_result(const json_t *script, const char *name)
{
    const json_t *calls = NULL;
    size_t i = 0;
    for (size_t nth = 0; i < json_array_size(script); i++) {
        json_t *turn = json_array_get(script, i);
        if (cell_has_role(turn, "assistant")) {
            calls = json_object_get(turn, "tool_calls");
            nth = 0;
        } else if (json_is_null(turn) || cell_has_role(turn, "tool")) {
            const char *own = json_string_value(json_object_get(turn, "name"));
            const char *called = called_name(json_array_get(calls, nth++));
            if (!json_is_null(turn) && strcmp(own ? own : called, name) == 0)
                break;
        }
    }
    return i;
}

/* No tool is run. A call gets the result that the script has, or else it ends the chat. */
static enum quench_status answer_calls(struct dialogue *self, const json_t *calls)
{
    for (size_t i = 0; i < json_array_size(calls) && !self->over; i++) {
        const json_t *call = json_array_get(calls, i);
        size_t at = find_result(self->script, called_name(call));
        json_t *result = json_object_get(json_array_get(self->script, at), "content");
        self->over = !result;
        if (result && (json_array_append_new(
                           self->messages, json_pack("{sssO*sssO}", "role", "tool", "tool_call_id",
                                                     json_object_get(call, "id"), "name",
                                                     called_name(call), "content", result)) ||
                       json_array_set_new(self->script, at, json_null())))
            return FAIL_MEMORY(self->error);
    }
    return QUENCH_OK;
}

static enum quench_status take_turns(struct dialogue *self)
{
    for (size_t i = 0; i < json_array_size(self->script) && !self->over; i++) {
        json_t *turn = json_array_get(self->script, i), *next = json_array_get(self->script, i + 1);
        bool asks = cell_has_role(turn, "user");
        if (!asks && !cell_has_role(turn, "system"))
            continue;
        if (json_array_append_new(self->messages,
                                  json_pack("{sssO}", "role", asks ? "user" : "system", "content",
                                            json_object_get(turn, "content"))))
            return FAIL_MEMORY(self->error);
        for (asks &= !cell_has_role(next, "user"); asks && !self->over;) {
            TRY(ask(self));
            json_t *calls =
                json_object_get(json_array_get(self->messages, self->answered - 1), "tool_calls");
            TRY(answer_calls(self, calls));
            asks = calls;
        }
    }
    self->server->refused = !self->answered;
    return self->answered ? QUENCH_OK : FAIL_INPUT(self->error, "a prompt has no user's turn");
}

static bool parse_arguments(json_t *messages)
{
    bool failed = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *calls = json_object_get(json_array_get(messages, i), "tool_calls");
        for (size_t j = 0; j < json_array_size(calls); j++) {
            json_t *call = json_array_get(calls, j);
            failed |= json_object_set_new(json_object_get(call, "function"), "arguments",
                                          arguments_of(call)) != 0;
        }
    }
    return !failed;
}

enum quench_status dialogue_hold(struct server *server, const json_t *settings, json_t *prompt,
                                 json_t *row, struct quench_error *error)
{
    struct dialogue self = {server, json_object_get(prompt, "messages"), json_deep_copy(settings),
                            json_array(), .error = error};
    json_t *tools = json_object_get(prompt, "tools");
    bool has_tools = json_array_size(tools);
    server->refused = false;
    enum quench_status status = json_object_set(self.body, "messages", self.messages) ||
                                        (has_tools && json_object_set(self.body, "tools", tools))
                                    ? FAIL_MEMORY(error)
                                    : take_turns(&self);
    if (status != QUENCH_OK && server->refused && self.answered)
        status = QUENCH_OK;
    while (json_array_size(self.messages) > self.answered)
        json_array_remove(self.messages, self.answered);
    if (status == QUENCH_OK && !parse_arguments(self.messages))
        status = FAIL_MEMORY(error);
    json_t *variables = json_object_get(self.body, "chat_template_kwargs");
    if (status == QUENCH_OK &&
        json_object_update_new(row, json_pack("{sIsOsO*sO*}", "tokens", (json_int_t)self.tokens,
                                              "messages", self.messages, "tools",
                                              has_tools ? tools : NULL, "chat_template_kwargs",
                                              variables)))
        status = FAIL_MEMORY(error);
    if (status == QUENCH_OK && json_dumpb(row, NULL, 0, 0) >= CONVERSATION_BYTES) {
        server->refused = true;
        status =
            FAIL_INPUT(error, "a chat is over the 1 MiB that --calib reads: lower --max-tokens");
    }
    json_decref(self.messages);
    json_decref(self.body);
    return status;
}
