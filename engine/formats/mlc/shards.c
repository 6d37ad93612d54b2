#include "engine/formats/mlc/shards.h"

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/mlc/mode.h"
#include "engine/text/tokenizer.h"

/* A browser fetches and caches whole shards. A larger parameter has one to itself. */
static const int64_t SHARD_BYTES = 32 * MIB;

bool mlc_walk_next(struct mlc_walk *walk)
{
    if (!mlc_next_parameter(walk->qconfig->model, &walk->at, &walk->parameter))
        return false;
    walk->tensor_count =
        mlc_tensors(&walk->parameter, &mlc_mode_of(walk->qconfig)->grid, walk->tensors);
    int64_t bytes = 0;
    for (int i = 0; i < walk->tensor_count; i++)
        bytes += walk->tensors[i].bytes;
    if (walk->filled > 0 && walk->filled + bytes > SHARD_BYTES) {
        walk->shard++;
        walk->filled = 0;
    }
    for (int i = 0; i < walk->tensor_count; i++) {
        walk->offsets[i] = walk->filled;
        walk->filled += walk->tensors[i].bytes;
    }
    return true;
}

struct layout_totals mlc_measure(const struct qconfig *qconfig)
{
    /* The usual size of a tensor's lines in both indexes. */
    enum { TEXT_PER_TENSOR = 640 };
    /* Bounds: a tensor's part of the index as a tree and as text, and the configs' trees. */
    enum { RAM_PER_TENSOR = 4096, RAM_FOR_CONFIGS = 1 << 20 };
    const struct quench_model_info *info = &qconfig->model->info;
    struct layout_totals totals = {0};
    for (struct mlc_walk walk = {.qconfig = qconfig}; mlc_walk_next(&walk);) {
        totals.parameters += walk.parameter.rows * walk.parameter.columns;
        totals.tensor_count += walk.tensor_count;
        for (int i = 0; i < walk.tensor_count; i++)
            totals.tensor_bytes += walk.tensors[i].bytes;
    }
    totals.other_bytes = totals.tensor_count * TEXT_PER_TENSOR;
    totals.frame_bytes = 3 * tokenizer_conversion_bytes(qconfig->model) / 2; /* and its tables */
    totals.table_bytes = info->module_count * (int64_t)sizeof(struct placement) +
                         totals.tensor_count * RAM_PER_TENSOR + RAM_FOR_CONFIGS;
    return totals;
}

/* Joining modules is only an offset in each of the two tensors. */
static void place_parts(const struct mlc_walk *walk, struct placement *placements)
{
    const struct mlc_parameter *parameter = &walk->parameter;
    int64_t first = 0;
    for (int part = 0; part < parameter->part_count; part++) {
        int64_t rows = mlc_part_rows(walk->qconfig->model, parameter, part);
        struct placement *placement = &placements[mlc_part(parameter, part)];
        *placement = (struct placement){.file = walk->shard, .piece_count = MLC_MOST_TENSORS};
        for (int i = 0; i < MLC_MOST_TENSORS; i++) {
            int64_t row_bytes = walk->tensors[i].bytes / parameter->rows;
            placement->pieces[i] =
                (struct piece){walk->offsets[i] + first * row_bytes, rows * row_bytes};
        }
        first += rows;
    }
}

enum quench_status mlc_lay_out(const struct qconfig *qconfig, struct layout *layout,
                               struct quench_error *error)
{
    *layout = (struct layout){0};
    TRY(mlc_accepts_all(qconfig, error));
    struct mlc_walk walk = {.qconfig = qconfig};
    while (mlc_walk_next(&walk))
        continue;
    layout->files = NEW(struct layout_file, walk.shard + 1);
    layout->modules = NEW(struct placement, qconfig->model->info.module_count);
    if (!layout->files || !layout->modules)
        return FAIL_MEMORY(error);
    layout->file_count = walk.shard + 1;
    for (walk = (struct mlc_walk){.qconfig = qconfig}; mlc_walk_next(&walk);) {
        struct layout_file *file = &layout->files[walk.shard];
        file->bytes = walk.filled;
        file->name = file->name ? file->name : string_format("params_shard_%d.bin", walk.shard);
        if (!file->name)
            return FAIL_MEMORY(error);
        if (walk.parameter.kind == MLC_QUANTIZED)
            place_parts(&walk, layout->modules);
    }
    return QUENCH_OK;
}

void mlc_list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit, void *context)
{
    for (struct mlc_walk walk = {.qconfig = qconfig}; mlc_walk_next(&walk);)
        for (int i = 0; i < walk.tensor_count; i++)
            stored_tensor_visit(walk.parameter.name, &walk.tensors[i], visit, context);
}
