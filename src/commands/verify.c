#include <inttypes.h>

#include "src/json.h"
#include "src/progress.h"
#include "src/text.h"

static json_t *notes_value(const struct quench_verdict *verdict, bool faults)
{
    json_t *list = json_array();
    for (int64_t i = 0; i < verdict->note_count; i++)
        if ((verdict->notes[i].severity == QUENCH_REFUSAL) == faults)
            json_append(&list, json_text(verdict->notes[i].text));
    return list;
}

static json_t *verdict_value(const struct quench_verdict *verdict, const char *failure)
{
    json_t *object = json_object();
    json_add(&object, "ok", json_boolean(!verdict->fault_count));
    if (verdict->fault_count)
        json_add(&object, "error", json_text(failure));
    JSON_ADD(object, verdict, file_count, json_integer);
    JSON_ADD(object, verdict, bytes, json_integer);
    JSON_ADD(object, verdict, tensor_count, json_integer);
    JSON_ADD(object, verdict, source_tensor_count, json_integer);
    JSON_ADD(object, verdict, dropped_count, json_integer);
    json_add(&object, "faults", notes_value(verdict, true));
    json_add(&object, "warnings", notes_value(verdict, false));
    return object;
}

static void print_verdict(const char *path, const struct quench_verdict *verdict)
{
    text_title("%s %s", SAFE(path), verdict->fault_count ? "has faults" : "has no faults");
    if (verdict->file_count)
        text_field("files", "%s, of %s", COUNT(verdict->file_count), SIZE(verdict->bytes));
    text_field("tensors", "%s", COUNT(verdict->tensor_count));
    if (verdict->source_tensor_count)
        text_field("source", "%s tensors, of which %s were dropped",
                   COUNT(verdict->source_tensor_count), COUNT(verdict->dropped_count));
    for (int64_t i = 0; i < verdict->note_count; i++)
        text_field(verdict->notes[i].severity == QUENCH_REFUSAL ? "fault" : "warning", "%s",
                   verdict->notes[i].text);
}

static enum quench_status report(struct call *call, const struct quench_verdict *verdict)
{
    const char *path = call->operands[0];
    if (verdict->fault_count)
        call_set_error(call, QUENCH_FAILED,
                       "%s has %" PRId64 " fault%s: %scopy it again, or convert it again", path,
                       verdict->fault_count, verdict->fault_count == 1 ? "" : "s",
                       call->model ? "check the reference, " : "");
    if (call->json)
        TRY(json_report(call, verdict_value(verdict, call->error.message)));
    else
        print_verdict(path, verdict);
    return verdict->fault_count ? QUENCH_FAILED : QUENCH_OK;
}

static enum quench_status verify(struct call *call)
{
    const char *reference = call_value(call, "reference");
    if (reference)
        TRY(call_open_model(call, reference, QUENCH_FETCH_WEIGHTS));
    struct quench_verdict verdict;
    enum quench_status status =
        quench_verify(call->operands[0], call->model, &progress_observer, &verdict, &call->error);
    progress_clear();
    if (status == QUENCH_OK)
        status = report(call, &verdict);
    quench_verdict_free(&verdict);
    return status;
}

const struct command verify_command = {
    .name = "verify",
    .operands = "OUT",
    .summary = "check an output against its own manifest",
    .details = "Rereads an output: every checksum, every scale and other float, and that each "
               "tensor and side file of the source is accounted for. It needs neither the source "
               "nor the run database. Names each fault, and exits with 1 if there is one.",
    .least_operands = 1,
    .most_operands = 1,
    .groups = TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"reference", "MODEL", "also check that the output was made from this model", NULL},
            {0},
        },
    .run = verify,
};
