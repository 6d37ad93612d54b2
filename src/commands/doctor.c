#include <math.h>
#include <stdlib.h>

#include "src/json.h"
#include "src/table.h"

/* The CPU, or a card. */
struct examined {
    char label[24];
    struct quench_card card;
    bool usable, timed;
    struct quench_error problem;
    struct quench_speed timings[QUENCH_SPEED_COUNT];
};

struct devices {
    struct examined cpu, *cards;
    int card_count;
    struct quench_error no_cards; /* the reason, if there are none */
};

static enum quench_status examine_devices(struct call *call, struct devices *devices)
{
    bool timed = call_switch(call, "benchmark"), thorough = call_switch(call, "thorough");
    devices->cpu = (struct examined){.label = "cpu", .timed = timed};
    if (timed)
        TRY(quench_benchmark(-1, devices->cpu.timings, &call->error));
    if (quench_card_count(&devices->card_count, &devices->no_cards) != QUENCH_OK)
        return QUENCH_OK;
    devices->cards = calloc((size_t)devices->card_count, sizeof *devices->cards);
    if (!devices->cards)
        return FAIL_MEMORY(call);
    for (int i = 0; i < devices->card_count; i++) {
        struct examined *it = &devices->cards[i];
        snprintf(it->label, sizeof it->label, "cuda:%d", i);
        it->usable = quench_card_examine(i, thorough, &it->card, &it->problem) == QUENCH_OK;
        /* A refused card is timed too, and keeps its first problem. */
        struct quench_error later, *problem = it->usable ? &it->problem : &later;
        if (timed && it->card.check_count) {
            it->timed = quench_benchmark(i, it->timings, problem) == QUENCH_OK;
            it->usable &= it->timed;
        }
    }
    return QUENCH_OK;
}

static json_t *timings_value(const struct examined *device)
{
    if (!device->timed)
        return json_null();
    json_t *list = json_array();
    for (int i = 0; i < QUENCH_SPEED_COUNT; i++) {
        const struct quench_speed *timing = &device->timings[i];
        json_t *object = json_object();
        JSON_ADD(object, timing, name, json_text);
        JSON_ADD(object, timing, size, json_integer);
        JSON_ADD(object, timing, seconds, json_figure);
        JSON_ADD(object, timing, rate, json_figure);
        JSON_ADD(object, timing, unit, json_text);
        json_append(&list, object);
    }
    return list;
}

static json_t *checks_value(const struct quench_card *card)
{
    json_t *list = json_array();
    for (int i = 0; i < card->check_count; i++) {
        const struct quench_operation_check *check = &card->checks[i];
        json_t *object = json_object();
        JSON_ADD(object, check, operation, json_text);
        JSON_ADD(object, check, cases, json_integer);
        JSON_ADD(object, check, tolerance_used, json_figure);
        json_add(&object, "problem", json_text(check->problem[0] ? check->problem : NULL));
        json_append(&list, object);
    }
    return list;
}

static json_t *card_value(const struct examined *device)
{
    const struct quench_card *card = &device->card;
    json_t *object = json_object();
    json_add(&object, "device", json_text(device->label));
    JSON_ADD(object, card, name, json_text);
    JSON_ADD(object, card, capability, json_text);
    JSON_ADD(object, card, free_bytes, json_integer);
    JSON_ADD(object, card, total_bytes, json_integer);
    JSON_ADD(object, card, cases, json_integer);
    JSON_ADD(object, device, usable, json_boolean);
    json_add(&object, "problem", json_text(device->usable ? NULL : device->problem.message));
    json_add(&object, "warning", json_text(card->warning[0] ? card->warning : NULL));
    json_add(&object, "product_flops", json_figure(device->usable ? card->product_flops : NAN));
    json_add(&object, "solver_flops", json_figure(device->usable ? card->solver_flops : NAN));
    json_add(&object, "checks", checks_value(card));
    json_add(&object, "benchmark", timings_value(device));
    return object;
}

static void add_devices(json_t **object, const struct devices *devices)
{
    json_t *cards = json_array();
    for (int i = 0; i < devices->card_count; i++)
        json_append(&cards, card_value(&devices->cards[i]));
    json_add(object, "benchmark", timings_value(&devices->cpu));
    json_add(object, "cards", cards);
    json_add(object, "cards_problem",
             json_text(devices->card_count ? NULL : devices->no_cards.message));
}

static void print_cards(const struct devices *devices)
{
    if (!devices->card_count)
        text_field("cards", "none: %s", devices->no_cards.message);
    for (int i = 0; i < devices->card_count; i++) {
        const struct examined *it = &devices->cards[i];
        const struct quench_card *card = &it->card;
        if (card->name[0])
            text_field(it->label, "%s, compute capability %s, %s free of %s", card->name,
                       card->capability, SIZE(card->free_bytes), SIZE(card->total_bytes));
        if (it->usable) {
            text_field("", "every operation agrees with the CPU, in %d cases", card->cases);
            text_field("", "%s TFLOP/s in products and %s in the solver",
                       FIXED(card->product_flops / 1e12, 1, ""),
                       FIXED(card->solver_flops / 1e12, 1, ""));
        } else {
            text_field(card->name[0] ? "" : it->label, "%s", it->problem.message);
        }
        if (card->warning[0])
            text_field("", "%s", card->warning);
    }
}

static enum quench_status print_checks(struct call *call, const struct examined *device)
{
    const struct quench_card *card = &device->card;
    if (!card->check_count)
        return QUENCH_OK;
    text_heading("Self-test of %s", device->label);
    struct text_table table = {.alignment = "lrrl"};
    table_add(&table, "operation\tcases\ttolerance used\t\n");
    for (const struct quench_operation_check *check = card->checks;
         check < card->checks + card->check_count; check++)
        table_add(&table, "%s\t%d\t%s\t%s\n", check->operation, check->cases,
                  FIXED(100 * check->tolerance_used, 1, "%"), SAFE(check->problem));
    return table_print(call, &table);
}

static enum quench_status print_timings(struct call *call, const struct examined *device)
{
    if (!device->timed)
        return QUENCH_OK;
    text_heading("Speed of %s", device->label);
    struct text_table table = {.alignment = "lrrl"};
    table_add(&table, "operation\tsize\trate\tunit\n");
    for (int i = 0; i < QUENCH_SPEED_COUNT; i++) {
        const struct quench_speed *timing = &device->timings[i];
        table_add(&table, "%s\t%s\t%s\t%s\n", timing->name, COUNT(timing->size),
                  FIGURE(timing->rate), timing->unit);
    }
    return table_print(call, &table);
}

static void collect_model(void *context, const char *id)
{
    json_append(context, json_text(id));
}

/* `problem` is why the database cannot be used, or NULL. */
static json_t *machine_value(const struct call *call, const struct quench_machine *machine,
                             const struct devices *devices, const char *problem, json_t *models)
{
    json_t *object = json_object();
    JSON_ADD(object, machine, version, json_text);
    JSON_ADD(object, machine, kernels, json_text);
    JSON_ADD(object, machine, supported, json_text);
    JSON_ADD(object, machine, kernels_problem, json_text);
    JSON_ADD(object, machine, blas, json_text);
    JSON_ADD(object, machine, cores, json_integer);
    JSON_ADD(object, machine, available_bytes, json_integer);
    JSON_ADD(object, machine, product_flops, json_figure);
    JSON_ADD(object, machine, solver_flops, json_figure);
    add_devices(&object, devices);
    json_add(&object, "database", json_text(problem ? NULL : quench_store_path(call->store)));
    json_add(&object, "database_problem", json_text(problem));
    json_add(&object, "cached_models", json_incref(models));
    return object;
}

static enum quench_status print_machine(struct call *call, const struct quench_machine *machine,
                                        const struct devices *devices, const char *problem,
                                        const json_t *models)
{
    text_title("quench %s", machine->version);
    text_field("kernels", "%s", machine->kernels);
    text_field("supported", "%s; QUENCH_KERNELS forces one", machine->supported);
    if (machine->kernels_problem)
        text_field("warning", "%s", machine->kernels_problem);
    text_field("BLAS", "%s", machine->blas);
    text_field("cores", "%d, each %s GFLOP/s in products and %s in the solver", machine->cores,
               FIXED(machine->product_flops / 1e9, 0, ""),
               FIXED(machine->solver_flops / 1e9, 0, ""));
    text_field("memory", "%s available", SIZE(machine->available_bytes));
    print_cards(devices);
    if (problem)
        text_field("database", "%s", problem);
    else
        text_field("database", "%s, %d run%s", quench_store_path(call->store), call->runs->count,
                   call->runs->count == 1 ? "" : "s");
    if (!json_array_size(models))
        text_field("hub cache", "empty");
    for (size_t i = 0; i < json_array_size(models); i++)
        text_field(i ? "" : "hub cache", "%s", json_string_value(json_array_get(models, i)));
    for (int i = 0; i < devices->card_count; i++)
        TRY(print_checks(call, &devices->cards[i]));
    TRY(print_timings(call, &devices->cpu));
    for (int i = 0; i < devices->card_count; i++)
        TRY(print_timings(call, &devices->cards[i]));
    return QUENCH_OK;
}

static enum quench_status doctor(struct call *call)
{
    struct quench_machine machine;
    TRY(quench_machine_describe(&machine, &call->error));
    struct devices devices = {0};
    TRY(examine_devices(call, &devices));
    const char *problem = call_list_runs(call) == QUENCH_OK ? NULL : call->error.message;
    json_t *models = json_array();
    quench_hub_cached(collect_model, (void *)&models);
    enum quench_status status = QUENCH_OK;
    if (call->json)
        status = json_report(call, machine_value(call, &machine, &devices, problem, models));
    else
        status = print_machine(call, &machine, &devices, problem, models);
    json_decref(models);
    free(devices.cards);
    return status;
}

const struct command doctor_command = {
    .name = "doctor",
    .operands = "",
    .summary = "what this machine and this build can do",
    .details = "Shows the kernel variant in use, this machine's cores, speed and memory, the run "
               "database and the models in the hub cache. Lists the CUDA cards, and checks every "
               "operation on each against the CPU.",
    .groups = TAKES_DATABASE | TAKES_JSON,
    .options =
        (const struct cli_option[]){
            {"thorough", NULL, "check the cards on large inputs", NULL},
            {"benchmark", NULL, "time the main operations on the CPU and on each card", NULL},
            {NULL, NULL, NULL, NULL},
        },
    .run = doctor,
};
