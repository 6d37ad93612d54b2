#include "src/json.h"
#include "src/text.h"

static enum quench_status sample_model(struct call *call)
{
    const char *folder = call->operands[0];
    const char *like = call_value(call, "like");
    if (like)
        TRY(call_open_model(call, like, QUENCH_FETCH_CONFIG));
    TRY(quench_sample_model_write(folder, call->model, &call->error));
    if (call->json)
        return json_report(call, json_pack("{so}", "model", json_text(folder)));
    printf("Wrote a %srandom model to %s.\n", like ? "" : "small ", SAFE(folder));
    return QUENCH_OK;
}

const struct command sample_model_command = {
    .name = "sample-model",
    .operands = "DIR",
    .summary = "write a small random model to try things on",
    .details = "Writes a small random llama checkpoint with a tokenizer, for trying quench without "
               "a hub.",
    .least_operands = 1,
    .most_operands = 1,
    .groups = TAKES_DATABASE | TAKES_JSON,
    .options =
        (const struct cli_option[]){
            {"like", "MODEL", "take that model's config and shapes, however large, for timing",
             NULL},
            {0},
        },
    .run = sample_model,
};
