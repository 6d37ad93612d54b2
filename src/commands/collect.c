#include <inttypes.h>
#include <stdlib.h>

#include "src/json.h"
#include "src/progress.h"
#include "src/signals.h"
#include "src/text.h"

/* Another service's key, such as $OPENAI_API_KEY, is never sent unasked. */
static enum quench_status find_key(struct call *call, const char **key)
{
    const char *variable = call_value(call, "api-key-env");
    *key = getenv(variable ? variable : "QUENCH_API_KEY");
    if (variable && !*key)
        return FAIL_USAGE(call, "the variable that --api-key-env names is not set: give its "
                                "name, not the key");
    return QUENCH_OK;
}

static enum quench_status report(struct call *call, const struct quench_collect_request *request,
                                 const struct quench_collection *done)
{
    struct line skipped = {0};
    line_add(&skipped, "%s prompts were skipped; the first because %s", COUNT(done->skipped),
             done->first_skipped.message);
    if (done->skipped)
        progress_warn(skipped.text);
    if (done->tokens < request->tokens)
        progress_warn(
            "the prompts ran out before the tokens were reached: give more with --prompts");
    if (call->json)
        return json_report(
            call, json_pack("{sosssIsIsIsIsIsI}", "output", json_text(request->output), "model",
                            done->model, "chats", (json_int_t)done->chats, "new_chats",
                            (json_int_t)done->new_chats, "tokens", (json_int_t)done->tokens,
                            "reasoning_chats", (json_int_t)done->reasoning_chats, "tool_calls",
                            (json_int_t)done->tool_calls, "skipped", (json_int_t)done->skipped));
    text_title("%s", request->output);
    text_field("model", "%s", done->model);
    text_field("chats", "%s, of which %s new and %s with reasoning", COUNT(done->chats),
               COUNT(done->new_chats), COUNT(done->reasoning_chats));
    text_field("tool calls", "%s", COUNT(done->tool_calls));
    text_field("tokens", "%s", COUNT(done->tokens));
    text_field("to use them all", "--calib %s --samples %" PRId64, request->output, done->chats);
    return QUENCH_OK;
}

static enum quench_status collect(struct call *call)
{
    struct quench_collect_request request = {.server = call_value(call, "server"),
                                             .output = call_value(call, "output"),
                                             .model = call_value(call, "model"),
                                             .extra_body = call_value(call, "extra-body"),
                                             .prompts = {.column = call_value(call, "text-column"),
                                                         .encoding = call_value(call, "encoding")},
                                             .tokens = INT64_C(128) * 2048,
                                             .max_tokens = 2048,
                                             .parallel = 8,
                                             .timeout_seconds = 1800};
    if (!request.server || !request.output)
        return FAIL_USAGE(call, "name the server and the file: quench collect --server "
                                "http://localhost:8080 -o chats.jsonl");
    TRY(find_key(call, &request.key));
    TRY(call_list(call, "prompts", &request.prompts.sources));
    TRY(call_number(call, "tokens", 1, INT32_MAX, &request.tokens));
    TRY(call_number(call, "max-tokens", 1, INT32_MAX, &request.max_tokens));
    TRY(call_number(call, "parallel", 1, 256, &request.parallel));
    TRY(call_number(call, "timeout", 1, 1000000, &request.timeout_seconds));
    struct quench_collection done;
    signals_catch();
    enum quench_status status = quench_collect(&request, &progress_observer, &done, &call->error);
    progress_clear();
    TRY(status);
    return report(call, &request, &done);
}

const struct command collect_command = {
    .name = "collect",
    .operands = "--server URL -o FILE",
    .summary = "have a served model write its own calibration chats",
    .details = "Has the model behind an OpenAI-compatible server answer prompts, and appends the "
               "chats, with reasoning and tool calls, to a file for --calib. The same command "
               "resumes. The key in $QUENCH_API_KEY, if any, goes to that URL only.",
    .groups = TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"server", "URL", "such as http://localhost:8080", NULL},
            {"output", "FILE", "the chats, as JSON lines", NULL},
            {"model", "NAME", "which of the server's models (default: its only one)", NULL},
            {"prompts", "FILE", "a prompt on each line, or rows (default: the bundled ones)", NULL},
            {"text-column", "NAME", "the column of the rows to read", NULL},
            {"encoding", "NAME", "of text without a byte order mark (default: UTF-8)", NULL},
            {"tokens", "N", "stop when the file has so many (default: 262144)", NULL},
            {"max-tokens", "N", "in one answer; a chat ends once it has so many (default: 2048)",
             NULL},
            {"parallel", "N", "requests at once (default: 8)", NULL},
            {"timeout", "SECONDS", "for one answer (default: 1800)", NULL},
            {"extra-body", "JSON", "more members for each request, such as the temperature", NULL},
            {"api-key-env", "NAME", "the variable with the key (default: QUENCH_API_KEY)", NULL},
            {0},
        },
    .run = collect,
};
