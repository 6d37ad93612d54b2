/*
 * logits MODEL IDS.jsonl OUT.f32 [QUANTIZED]
 * Writes f32 [tokens, vocabulary] logits of a model, or of a quantized output of it.
 * LOGITS_BACKEND may name another backend than the CPU.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/base/system.h"
#include "engine/eval/evaluation.h"
#include "engine/pipeline/layers.h"
#include "engine/pipeline/phase.h"

struct dump {
    struct quench_model *model;
    struct reader *reader;
    struct samples samples;
    struct file file;
};

static void write_tile(struct worker *worker, const struct dump *dump, struct matrix logits,
                       int64_t first_token, int64_t first_id)
{
    const struct decoder *decoder = dump->model->decoder;
    int64_t vocabulary = dump->model->modules[decoder->head].about.rows;
    float *row = worker->host_staging, cap = decoder->logit_soft_cap;
    for (int64_t token = 0; token < logits.rows; token++) {
        worker->device->download(worker->device, row, matrix_rows(logits, token, 1).data,
                                 4 * logits.columns);
        for (int64_t i = 0; i < logits.columns; i++) {
            float logit = row[i] * decoder->logit_scale;
            row[i] = cap > 0 ? cap * tanhf(logit / cap) : logit;
        }
        int64_t offset = 4 * ((first_token + token) * vocabulary + first_id);
        WORKER_DO(worker, file_write(&dump->file, offset, row, 4 * logits.columns, worker->error));
    }
}

static void walk(struct pipeline *pipeline, struct arenas arenas, void *context)
{
    const struct dump *dump = context;
    struct model_state model_state = model_state_open(
        pipeline, &arenas, dump->reader ? *reader_weights(dump->reader) : dump->model->weights);
    layers_run(&model_state, arenas);
    struct head head;
    head_open(&head, &model_state, &arenas);
    struct matrix input =
        forward_buffer(&model_state.forward, &arenas, ELEMENT_BF16, head.stage.width);
    phase_begin(pipeline, &arenas, "logits", (struct phase_cost){0});
    for (struct batch batch = {0}; batch_next(&head.pass, &batch);) {
        input.rows = batch.count;
        head_load_input(&head, &batch, input);
        for (int64_t id = 0; id < head.projection.rows; id += WEIGHT_TILE_ROWS)
            write_tile(&pipeline->worker, dump, head_logits(&head, input, id), batch.first, id);
    }
}

static enum quench_status run(struct dump *dump, char **arguments, struct quench_error *error)
{
    TRY(quench_model_open(arguments[0], QUENCH_FETCH_WEIGHTS, NULL, &dump->model, error));
    if (!dump->model->decoder)
        return FAIL_INPUT(error, "%s", dump->model->info.no_forward);
    struct sample_request request = {.path = arguments[1], .count = 256, .length = 8192};
    struct notes notes = {0};
    enum quench_status status =
        samples_load(dump->model, &request, NULL, &dump->samples, &notes, error);
    notes_free(&notes);
    TRY(status);
    TRY(path_remove(arguments[2], error));
    TRY(file_open(&dump->file, arguments[2], FILE_UPDATE, error));
    if (arguments[3])
        TRY(reader_open(arguments[3], dump->model, &dump->reader, error));
    const char *named = getenv("LOGITS_BACKEND");
    const struct backend *backend = named ? backend_find(named) : &cpu_backend;
    if (!backend)
        return FAIL_INPUT(error, "there is no backend '%s'", named);
    struct pipeline_task task = {walk, dump};
    struct pipeline_args args = {.setup = {.model = dump->model,
                                           .backend = backend,
                                           .threads = system_cores(),
                                           .tokens = dump->samples.starts[dump->samples.count],
                                           .longest = dump->samples.longest},
                                 .samples = &dump->samples};
    args.demand = pipeline_count(&args.setup, task, NULL);
    return pipeline_run(&args, task, error);
}

int main(int argc, char **argv)
{
    struct dump dump = {0};
    struct quench_error error;
    enum quench_status status = argc == 4 || argc == 5
                                    ? run(&dump, argv + 1, &error)
                                    : FAIL_INPUT(&error, "usage: MODEL IDS.jsonl OUT [QUANTIZED]");
    if (status != QUENCH_OK)
        fprintf(stderr, "logits: %s\n", error.message);
    file_close(&dump.file);
    reader_close(dump.reader);
    samples_free(&dump.samples);
    quench_model_close(dump.model);
    return (int)status;
}
