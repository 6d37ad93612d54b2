#include "src/run_action.h"

#include <inttypes.h>
#include <stdlib.h>

#include "src/json.h"

enum quench_status runs_act(struct call *call, run_action *act, const char *outcome)
{
    const struct quench_run *run;
    for (int i = 0; i < call->operand_count; i++)
        TRY(call_find_run(call, call->operands[i], &run));
    json_t *ids = json_array();
    enum quench_status status = QUENCH_OK;
    for (int i = 0; status == QUENCH_OK && i < call->operand_count; i++) {
        int64_t id = strtoll(call->operands[i], NULL, 10);
        status = act(call, id);
        json_append(&ids, json_integer(id));
        if (status == QUENCH_OK && !call->json)
            printf("run %" PRId64 " %s\n", id, outcome);
    }
    if (status == QUENCH_OK && call->json)
        status = json_report(call, json_pack("{sO}", outcome, ids));
    json_decref(ids);
    return status;
}
