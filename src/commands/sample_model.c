#include "src/json.h"
#include "src/text.h"

static enum quench_status sample_model(struct call *call)
{
    const char *folder = call->operands[0];
    TRY(quench_sample_model_write(folder, NULL, &call->error));
    if (call->json)
        return json_report(call, json_pack("{so}", "model", json_text(folder)));
    printf("Wrote a small random model to %s.\n", SAFE(folder));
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
    .run = sample_model,
};
