#include "engine/formats/hf/sharding.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/formats/hf/side_files.h"
#include "engine/formats/hf/targets.h"
#include "engine/model/shards.h"

enum { LENGTH_BYTES = 8, DATA_ALIGNMENT = 64, TEXT_FLUSH_BYTES = 64 * 1024 };

struct shard {
    int64_t data_start; /* 0 until the header has been measured */
    int64_t class_bytes[WIDTH_CLASSES];
};

struct shards {
    module_packing *packing;
    const struct item_list *items; /* optional */
    int64_t limit;
    struct shard *list;
    int64_t count, capacity;
};

static struct layout_totals with_shards(const struct qconfig *qconfig, struct layout_totals totals)
{
    /* The usual size of a tensor's lines in header and index. */
    enum { TEXT_PER_TENSOR = 240 };
    /* A shard's records and path, and a bound on the config's JSON tree. */
    enum { RAM_PER_SHARD = 1024, RAM_FOR_CONFIG = 1 << 20 };
    const struct quench_model_info *info = &qconfig->model->info;
    int64_t most_shards = 2 * totals.tensor_bytes / SHARD_BYTES + 1;
    totals.other_bytes = totals.tensor_count * TEXT_PER_TENSOR;
    totals.table_bytes = info->module_count * (int64_t)sizeof(struct placement) +
                         most_shards * RAM_PER_SHARD + RAM_FOR_CONFIG;
    return totals;
}

struct layout_totals sharding_measure(const struct qconfig *qconfig, module_packing *packing)
{
    return with_shards(qconfig, inventory_measure(qconfig, packing));
}

struct layout_totals sharding_measure_list(const struct qconfig *qconfig,
                                           const struct item_list *items)
{
    struct layout_totals totals = {0};
    struct inventory_item item;
    char name[ITEM_NAME_SIZE];
    for (int at = 0; items->next(qconfig, &at, name, &item);) {
        totals.tensor_count += item.tensor_count;
        totals.tensor_bytes += item_bytes(&item);
        totals.parameters += item.parameters;
    }
    return with_shards(qconfig, totals);
}

void sharding_visit_list(const struct qconfig *qconfig, const struct item_list *items,
                         quench_tensor_visitor *visit, void *context)
{
    char name[ITEM_NAME_SIZE];
    struct inventory_item item;
    for (int at = 0; items->next(qconfig, &at, name, &item);)
        for (int i = 0; i < item.tensor_count; i++)
            stored_tensor_visit(item.name, &item.tensors[i], visit, context);
}

/* ---- Placing ---- */

static int width_class(enum tensor_type type)
{
    int64_t bytes = tensor_type_bytes(type);
    return (bytes < 8) + (bytes < 4) + (bytes < 2);
}

static int64_t sum_before(const int64_t *class_bytes, int end)
{
    int64_t sum = 0;
    for (int i = 0; i < end; i++)
        sum += class_bytes[i];
    return sum;
}

struct tour tour_start(const struct qconfig *qconfig, const struct layout *layout)
{
    const struct shards *shards = layout->details;
    return (struct tour){.shards = shards, .inventory = inventory_start(qconfig, shards->packing)};
}

/* Leaves the offsets counted from the start of each tensor's width class. */
static bool advance(struct tour *tour)
{
    const struct item_list *items = tour->shards->items;
    if (items ? !items->next(tour->inventory.qconfig, &tour->at, tour->name, &tour->item)
              : !inventory_next(&tour->inventory, &tour->item))
        return false;
    int64_t filled = sum_before(tour->filled, WIDTH_CLASSES);
    if (filled > 0 && filled + item_bytes(&tour->item) > tour->shards->limit) {
        tour->shard++;
        memset(tour->filled, 0, sizeof tour->filled);
    }
    for (int i = 0; i < tour->item.tensor_count; i++) {
        const struct stored_tensor *tensor = &tour->item.tensors[i];
        tour->offsets[i] = tour->filled[width_class(tensor->type)];
        tour->filled[width_class(tensor->type)] += tensor->bytes;
    }
    return true;
}

bool tour_next(struct tour *tour)
{
    if (!advance(tour))
        return false;
    const struct shard *shard = &tour->shards->list[tour->shard];
    for (int i = 0; i < tour->item.tensor_count; i++)
        tour->offsets[i] += shard->data_start +
                            sum_before(shard->class_bytes, width_class(tour->item.tensors[i].type));
    return true;
}

static bool divide_into_shards(const struct qconfig *qconfig, struct layout *layout)
{
    struct shards *shards = layout->details;
    struct tour tour = tour_start(qconfig, layout);
    do {
        shards->count = tour.shard + 1;
        if (!RESERVE(shards->list, shards->capacity, shards->count))
            return false;
        shards->list[tour.shard].data_start = 0;
        memcpy(shards->list[tour.shard].class_bytes, tour.filled, sizeof tour.filled);
    } while (advance(&tour));
    return true;
}

static void place_decoded(const struct qconfig *qconfig, const struct tour *tour,
                          struct placement *placements)
{
    const struct quench_model *model = qconfig->model;
    int tensor = tour->item.index;
    enum element type;
    if (!tensor_type_element(tour->item.tensors[0].type, &type))
        return;
    for (int module = NONE; (module = next_module_inside(model, tensor, module)) != NONE;) {
        if (!qconfig_scheme(qconfig, module))
            continue;
        struct plain_matrix matrix =
            plain_inside(model, module, (struct position){.offset = tour->offsets[0]}, type);
        placements[module] = (struct placement){
            tour->shard, 1, {plain_piece(&matrix, model->modules[module].about.rows)}};
    }
}

static void place_modules(const struct qconfig *qconfig, struct layout *layout)
{
    for (struct tour tour = tour_start(qconfig, layout); tour_next(&tour);) {
        const struct inventory_item *item = &tour.item;
        if (item->kind == ITEM_SOURCE) {
            place_decoded(qconfig, &tour, layout->modules);
        } else if (item->kind != ITEM_CACHE && qconfig_scheme(qconfig, item->index)) {
            struct placement *placement = &layout->modules[item->index];
            placement->file = tour.shard;
            for (int i = 0; i < item->tensor_count && !item->tensors[i].constant; i++)
                placement->pieces[placement->piece_count++] =
                    (struct piece){tour.offsets[i], item->tensors[i].bytes};
        }
    }
}

/* ---- Headers and index. They can be tens of megabytes, so they are streamed. ---- */

struct stream {
    struct builder text; /* not yet written */
    struct position at;  /* without a file, the text is only counted */
};

static enum quench_status flush(struct stream *stream, struct quench_error *error)
{
    struct builder *text = &stream->text;
    if (text->failed)
        return FAIL_MEMORY(error);
    if (stream->at.file)
        TRY(file_write(stream->at.file, stream->at.offset, text->text, text->length, error));
    stream->at.offset += text->length;
    text->length = 0;
    return QUENCH_OK;
}

static enum quench_status flush_if_full(struct stream *stream, struct quench_error *error)
{
    return stream->text.length < TEXT_FLUSH_BYTES ? QUENCH_OK : flush(stream, error);
}

static void append_key(struct builder *text, const struct inventory_item *item, int tensor)
{
    builder_append(text, "\"", 1);
    for (const char *rest = item->name; *rest;) {
        int64_t plain = 0;
        while ((unsigned char)rest[plain] >= ' ' && rest[plain] != '"' && rest[plain] != '\\')
            plain++;
        builder_append(text, rest, plain);
        rest += plain;
        if (*rest)
            builder_format(text, "\\u%04x", (unsigned)*rest++);
    }
    builder_format(text, "%s\":", item->tensors[tensor].suffix);
}

static void append_entries(struct builder *text, const struct tour *tour)
{
    for (int i = 0; i < tour->item.tensor_count; i++) {
        const struct stored_tensor *tensor = &tour->item.tensors[i];
        int64_t start = tour->offsets[i] - tour->shards->list[tour->shard].data_start;
        builder_append(text, ",", 1);
        append_key(text, &tour->item, i);
        builder_format(text, "{\"dtype\":\"%s\",\"shape\":[", tensor_type_name(tensor->type));
        for (int axis = 0; axis < tensor->rank; axis++)
            builder_format(text, "%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
        builder_format(text, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", start,
                       start + tensor->bytes);
    }
}

/* Takes the shard's items from the tour, which is at the first of them if *more. */
static enum quench_status stream_header(struct stream *stream, struct tour *tour, bool *more,
                                        struct quench_error *error)
{
    int shard = tour->shard;
    uint64_t length = (uint64_t)(tour->shards->list[shard].data_start - LENGTH_BYTES);
    builder_append(&stream->text, &length, LENGTH_BYTES);
    builder_format(&stream->text, "{\"__metadata__\":{\"format\":\"%s\"}",
                   tour->shards->items ? tour->shards->items->format : "pt");
    for (; *more && tour->shard == shard; *more = tour_next(tour)) {
        append_entries(&stream->text, tour);
        TRY(flush_if_full(stream, error));
    }
    int64_t end = stream->at.offset + stream->text.length + 1;
    builder_format(&stream->text, "}%*s", (int)(round_up(end, DATA_ALIGNMENT) - end), "");
    return flush(stream, error);
}

/* Writes the headers to `files`, or with none notes where each ends. */
static enum quench_status stream_headers(const struct qconfig *qconfig, const struct layout *layout,
                                         const struct file *files, struct quench_error *error)
{
    const struct shards *shards = layout->details;
    struct tour tour = tour_start(qconfig, layout);
    struct stream stream = {0};
    enum quench_status status = QUENCH_OK;
    bool more = tour_next(&tour);
    for (int i = 0; i < shards->count && status == QUENCH_OK; i++) {
        stream.at = (struct position){files ? &files[i] : NULL, 0};
        status = stream_header(&stream, &tour, &more, error);
        if (!files)
            shards->list[i].data_start = stream.at.offset;
    }
    free(stream.text.text);
    return status;
}

static enum quench_status stream_index(const struct output *output, struct stream *stream,
                                       struct quench_error *error)
{
    const struct shards *shards = output->layout.details;
    int64_t bytes = 0;
    for (int64_t i = 0; i < shards->count; i++)
        bytes += sum_before(shards->list[i].class_bytes, WIDTH_CLASSES);
    builder_format(&stream->text,
                   "{\n  \"metadata\": {\"total_size\": %" PRId64 "},\n  \"weight_map\": {", bytes);
    const char *separator = "";
    for (struct tour tour = tour_start(output->qconfig, &output->layout); tour_next(&tour);) {
        for (int i = 0; i < tour.item.tensor_count; i++) {
            builder_format(&stream->text, "%s\n    ", separator);
            append_key(&stream->text, &tour.item, i);
            builder_format(&stream->text, " \"%s\"", output->layout.files[tour.shard].name);
            separator = ",";
        }
        TRY(flush_if_full(stream, error));
    }
    builder_format(&stream->text, "\n  }\n}\n");
    TRY(flush(stream, error));
    TRY(file_resize(stream->at.file, stream->at.offset, error));
    return file_sync(stream->at.file, error);
}

enum quench_status sharding_write_headers(const struct output *output, struct quench_error *error)
{
    TRY(stream_headers(output->qconfig, &output->layout, output->files, error));
    if (output->layout.file_count == 1)
        return QUENCH_OK;
    char *path = string_format("%s/%s", output->folder, SHARD_INDEX);
    if (!path)
        return FAIL_MEMORY(error);
    struct file index;
    struct stream stream = {.at.file = &index};
    enum quench_status status = file_open(&index, path, FILE_UPDATE, error);
    if (status == QUENCH_OK)
        status = stream_index(output, &stream, error);
    file_close(&index);
    free(stream.text.text);
    free(path);
    return status;
}

enum quench_status sharding_write_frame(const struct output *output, config_maker *make_config,
                                        const char *file_name, struct quench_error *error)
{
    TRY(sharding_write_headers(output, error));
    int leading = leading_scheme(output->qconfig);
    if (leading == NONE)
        return side_files_write(output, NULL, error);
    json_t *config = make_config(output, leading);
    enum quench_status status =
        config ? side_files_write(output, config, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK && file_name) {
        char *path = string_format("%s/%s", output->folder, file_name);
        status = path ? json_file_save(path, config, error) : FAIL_MEMORY(error);
        free(path);
    }
    json_decref(config);
    return status;
}

/* ---- Packed modules ---- */

struct position sharding_piece(const struct output *output, int module, int piece)
{
    const struct placement *placement = &output->layout.modules[module];
    if (piece >= placement->piece_count)
        return (struct position){0};
    return (struct position){&output->files[placement->file], placement->pieces[piece].offset};
}

enum quench_status sharding_check_scales(const struct output *output, int module,
                                         const struct quantized_rows *rows, enum element type,
                                         struct quench_error *error)
{
    const struct quench_module *about = &output->qconfig->model->modules[module].about;
    const struct grid *grid = &qconfig_scheme(output->qconfig, module)->grid;
    if (floats_fit(rows->scales, type, rows->rows * grid_group_count(grid, about->columns)))
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s has a scale that is not finite as %s: check its weights, or ignore it",
                      about->name, tensor_type_name(element_tensor_type(type)));
}

/* ---- The layout ---- */

static bool name_files(struct layout *layout)
{
    const struct shards *shards = layout->details;
    layout->files = NEW(struct layout_file, shards->count);
    if (!layout->files)
        return false;
    layout->file_count = (int)shards->count;
    for (int i = 0; i < layout->file_count; i++) {
        const struct shard *shard = &shards->list[i];
        struct layout_file *file = &layout->files[i];
        file->bytes = shard->data_start + sum_before(shard->class_bytes, WIDTH_CLASSES);
        file->name = layout->file_count == 1 ? string_copy(SINGLE_SHARD)
                                             : string_format("model-%05d-of-%05d.safetensors",
                                                             i + 1, layout->file_count);
        if (!file->name)
            return false;
    }
    return true;
}

static enum quench_status lay_out_files(const struct qconfig *qconfig, struct shards empty,
                                        struct layout *layout, struct quench_error *error)
{
    struct shards *shards = NEW(struct shards, 1);
    *layout = (struct layout){.modules = NEW(struct placement, qconfig->model->info.module_count),
                              .details = shards};
    if (!shards || !layout->modules)
        return FAIL_MEMORY(error);
    *shards = empty;
    if (!divide_into_shards(qconfig, layout))
        return FAIL_MEMORY(error);
    TRY(stream_headers(qconfig, layout, NULL, error));
    return name_files(layout) ? QUENCH_OK : FAIL_MEMORY(error);
}

enum quench_status sharding_lay_out(const struct qconfig *qconfig, module_packing *packing,
                                    int64_t shard_bytes, struct layout *layout,
                                    struct quench_error *error)
{
    TRY(lay_out_files(qconfig, (struct shards){packing, .limit = shard_bytes}, layout, error));
    place_modules(qconfig, layout);
    return QUENCH_OK;
}

enum quench_status sharding_lay_out_list(const struct qconfig *qconfig,
                                         const struct item_list *items, struct layout *layout,
                                         struct quench_error *error)
{
    return lay_out_files(qconfig, (struct shards){.items = items, .limit = SHARD_BYTES}, layout,
                         error);
}

void sharding_free_details(void *details)
{
    struct shards *shards = details;
    free(shards->list);
    free(shards);
}
