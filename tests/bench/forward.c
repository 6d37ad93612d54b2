/*
 * forward MODEL IDS.jsonl
 * Prints the CPU seconds of a pass through the layers on one thread, and those of its delta rule.
 */
#include <stdio.h>
#include <time.h>

#include "engine/pipeline/layers.h"

static void (*untimed)(struct device *device, const struct delta_rule_op *op);
static clock_t in_delta_rule;

static void timed(struct device *device, const struct delta_rule_op *op)
{
    in_delta_rule -= clock();
    untimed(device, op);
    in_delta_rule += clock();
}

static enum quench_status open_timed(int card, int threads, struct device **device,
                                     struct quench_error *error)
{
    TRY(cpu_backend.open(card, threads, device, error));
    untimed = (*device)->delta_rule;
    (*device)->delta_rule = timed;
    return QUENCH_OK;
}

static void walk(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    const struct quench_model *model = context;
    struct model_state state = model_state_open(pipeline, &arenas, model->weights);
    layers_run(&state, arenas);
}

static enum quench_status run(char **arguments, struct quench_error *error)
{
    struct quench_model *model;
    TRY(quench_model_open(arguments[0], QUENCH_FETCH_WEIGHTS, NULL, &model, error));
    struct sample_request request = {.path = arguments[1], .count = 256, .length = 8192};
    struct samples samples = {0};
    struct notes notes = {0};
    TRY(samples_load(model, &request, NULL, &samples, &notes, error));
    struct backend backend = cpu_backend;
    backend.open = open_timed;
    struct pipeline_task task = {walk, model};
    struct pipeline_args args = {.setup = {.model = model,
                                           .backend = &backend,
                                           .threads = 1,
                                           .tokens = samples.starts[samples.count],
                                           .longest = samples.longest},
                                 .samples = &samples};
    args.demand = pipeline_count(&args.setup, task, NULL);
    clock_t start = clock();
    TRY(pipeline_run(&args, task, error));
    printf("%f %f\n", (double)(clock() - start) / CLOCKS_PER_SEC,
           (double)in_delta_rule / CLOCKS_PER_SEC);
    return QUENCH_OK;
}

int main(int argc, char **argv)
{
    struct quench_error error;
    enum quench_status status =
        argc == 3 ? run(argv + 1, &error) : FAIL_INPUT(&error, "usage: MODEL IDS.jsonl");
    if (status != QUENCH_OK)
        fprintf(stderr, "%s\n", error.message);
    return status != QUENCH_OK;
}
