#include <math.h>

#include "src/json.h"
#include "src/progress.h"
#include "src/table.h"

static const char *const KINDS[QUENCH_CHANGE_KINDS] = {[QUENCH_SAME] = "same",
                                                       [QUENCH_CHANGED] = "changed",
                                                       [QUENCH_REMOVED] = "removed",
                                                       [QUENCH_ADDED] = "added",
                                                       [QUENCH_INCOMPARABLE] = "incomparable"};

struct listing {
    bool json, all, decoded;
    int64_t counts[QUENCH_CHANGE_KINDS], total;
    json_t *tensors;
    struct text_table table;
};

static json_t *change_value(const struct quench_change *change)
{
    json_t *object = json_object();
    JSON_ADD(object, change, name, json_text);
    json_add(&object, "status", json_text(KINDS[change->kind]));
    json_add(&object, "type_a", json_text(change->types[0]));
    json_add(&object, "type_b", json_text(change->types[1]));
    JSON_ADD(object, change, count, json_integer);
    JSON_ADD(object, change, changed, json_integer);
    JSON_ADD(object, change, error, json_figure);
    JSON_ADD(object, change, largest, json_figure);
    return object;
}

static void list_change(void *context, const struct quench_change *change)
{
    struct listing *listing = context;
    listing->counts[change->kind]++;
    listing->total++;
    if (change->kind == QUENCH_SAME && !listing->all)
        return;
    if (listing->json) {
        json_append(&listing->tensors, change_value(change));
        return;
    }
    if (!listing->table.stream)
        table_add(&listing->table, "tensor\tstatus\tvalues changed\terror\tlargest gap\n");
    double share = change->count ? 100.0 * (double)change->changed / (double)change->count : NAN;
    table_add(&listing->table, "%s\t%s\t%s\t%s\t%s\n", SAFE(change->name), KINDS[change->kind],
              FIXED(share, 1, "%"), FIGURE(change->error), FIGURE(change->largest));
}

static enum quench_status report_json(struct call *call, const struct listing *listing)
{
    json_t *object = json_object();
    json_add(&object, "identical", json_boolean(listing->counts[QUENCH_SAME] == listing->total));
    json_add(&object, "decoded", json_boolean(listing->decoded));
    for (int kind = 0; kind < QUENCH_CHANGE_KINDS; kind++)
        json_add(&object, KINDS[kind], json_integer(listing->counts[kind]));
    json_add(&object, "tensors", json_incref(listing->tensors));
    return json_report(call, object);
}

static void print_totals(const struct call *call, const struct listing *listing)
{
    struct line line = {0};
    for (int kind = 0; kind < QUENCH_CHANGE_KINDS; kind++)
        if (listing->counts[kind])
            line_add(&line, "%s%s %s", line.text[0] ? ", " : "", COUNT(listing->counts[kind]),
                     KINDS[kind]);
    text_title("%s", listing->counts[QUENCH_SAME] == listing->total ? "No tensor differs"
                                                                    : "The checkpoints differ");
    text_field("A", "%s", call->operands[0]);
    text_field("B", "%s", call->operands[1]);
    text_field("compared", "%s",
               listing->decoded ? "decoded, as the weights of one model"
                                : "by the names in their files");
    text_field("tensors", "%s", line.text);
}

static enum quench_status diff(struct call *call)
{
    struct listing listing = {.json = call->json,
                              .all = call_switch(call, "all"),
                              .tensors = json_array(),
                              .table.alignment = "llr"};
    struct quench_diff_request request = {{call->operands[0], call->operands[1]},
                                          call_value(call, "reference"),
                                          &progress_observer,
                                          list_change,
                                          &listing};
    enum quench_status status = quench_diff(&request, &listing.decoded, &call->error);
    progress_clear();
    if (listing.table.stream) {
        enum quench_status printed = table_print(call, &listing.table);
        status = status == QUENCH_OK ? printed : status;
        putchar('\n');
    }
    if (status == QUENCH_OK && call->json)
        status = report_json(call, &listing);
    else if (status == QUENCH_OK)
        print_totals(call, &listing);
    json_decref(listing.tensors);
    return status;
}

const struct command diff_command = {
    .name = "diff",
    .operands = "A B",
    .summary = "which tensors differ between two checkpoints, and by how much",
    .details = "Compares two checkpoints in any formats that quench reads, decoding those that are "
               "quantized. A tensor's error is |B - A|^2 / |A|^2.",
    .least_operands = 2,
    .most_operands = 2,
    .groups = TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"reference", "MODEL", "the model of both, if neither's config tells its tensors",
             NULL},
            {"all", NULL, "list the tensors that are the same too", NULL},
            {0},
        },
    .run = diff,
};
