#include "engine/formats/gguf/layout.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/gguf.h"
#include "engine/formats/gguf/metadata.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/formats/gguf/mmproj.h"
#include "engine/formats/gguf/rotation.h"
#include "engine/formats/gguf/tokens.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/formats/parts.h"

/* A record with the longest name, and the padding after its data; a later part's other bytes. */
enum { RECORD_BYTES = 160, PART_BYTES = 160 };
enum { FILE_BYTES_PER_TOKEN = 64 }; /* with its type and its merges, roughly */

const char *const DOC_KEYS[DOC_COUNT] = {
    [DOC_RECIPE] = "quench.recipe", [DOC_CARD] = "quench.card", [DOC_MANIFEST] = "quench.manifest"};

struct survey {
    struct layout_totals totals;
    struct gguf_layout *details; /* NULL to count only */
};

static enum quench_status add_content(void *context, const struct content *content,
                                      struct quench_error *error)
{
    struct survey *survey = context;
    struct gguf_layout *details = survey->details;
    survey->totals.tensor_count++;
    survey->totals.tensor_bytes += content->tensor.bytes;
    survey->totals.parameters += gguf_tensor_elements(&content->tensor);
    if (!details)
        return QUENCH_OK;
    if (!RESERVE(details->contents, details->capacity, details->count + 1))
        return FAIL_MEMORY(error);
    details->contents[details->count++] = *content;
    return QUENCH_OK;
}

struct layout_totals gguf_measure(const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    struct survey survey = {0};
    struct quench_error unused;
    contents_visit_output(qconfig, add_content, &survey, &unused);
    int64_t own = survey.totals.tensor_bytes;
    mmproj_visit(qconfig, add_content, &survey, &unused);
    survey.totals.mmproj_bytes = survey.totals.tensor_bytes - own;
    struct layout_totals totals = survey.totals;
    totals.other_bytes =
        totals.tensor_count * RECORD_BYTES + model->info.vocabulary_size * FILE_BYTES_PER_TOKEN;
    totals.table_bytes = 2 * totals.tensor_count * (int64_t)sizeof(struct content) +
                         model->info.module_count * (int64_t)sizeof(struct placement);
    totals.frame_bytes = gguf_tokenizer_bytes(model);
    return totals;
}

/* ---- Headers ---- */

static void put_origin(struct gguf_writer *writer, json_t *origin)
{
    const char *key;
    json_t *value;
    json_object_foreach(origin, key, value)
    {
        if (json_is_string(value))
            gguf_put_text(writer, key, json_string_value(value));
        else if (json_is_integer(value))
            gguf_put_u32(writer, key, json_integer_value(value));
        else
            gguf_put_array(writer, key, KIND_STRING, (int64_t)json_array_size(value));
        for (size_t i = 0; i < json_array_size(value); i++)
            gguf_put_string(writer, json_string_value(json_array_get(value, i)),
                            (int64_t)json_string_length(json_array_get(value, i)));
    }
}

/* Without these, llama.cpp may round the inputs of NVFP4 weights to 4 bits too. */
static void put_input_precisions(struct gguf_writer *writer, const struct gguf_layout *details)
{
    int64_t count = 0;
    for (int64_t i = 0; i < details->count; i++)
        count += details->contents[i].tensor.type == GGUF_NVFP4;
    if (!count)
        return;
    gguf_put_array(writer, "general.tensor_extra.name", KIND_STRING, count);
    for (int64_t i = 0; i < details->count; i++) {
        const struct gguf_tensor *tensor = &details->contents[i].tensor;
        if (tensor->type == GGUF_NVFP4)
            gguf_put_string(writer, tensor->name, (int64_t)strlen(tensor->name));
    }
    gguf_put_array(writer, "general.tensor_extra.prec_a4", KIND_BOOL, count);
    while (count--)
        gguf_put_bytes(writer, &(char){false}, 1);
}

static enum quench_status put_model_keys(struct gguf_writer *writer, const struct qconfig *qconfig,
                                         const struct gguf_layout *details)
{
    bool inherits = gguf_inherits_keys(qconfig->model);
    if (inherits)
        TRY(gguf_inherit_keys(writer, qconfig));
    else
        gguf_put_metadata(writer, qconfig);
    writer->prefix = NULL;
    put_origin(writer, qconfig->origin);
    put_input_precisions(writer, details);
    gguf_put_rotation(writer, qconfig, details->contents, details->model_count);
    for (int i = 0; i < DOC_COUNT; i++)
        if (qconfig->doc_bytes[i])
            gguf_put_blank(writer, DOC_KEYS[i], qconfig->doc_bytes[i]);
    return inherits ? QUENCH_OK : gguf_put_tokenizer(writer, qconfig->model);
}

/* Ends a part's header, and gives its tensors their places. */
static enum quench_status put_records(struct gguf_writer *writer, const struct layout *layout,
                                      int part, int64_t *file_bytes)
{
    const struct gguf_layout *details = layout->details;
    if (details->parts > 1 && part < details->parts) {
        gguf_put_integer(writer, "split.no", KIND_U16, part);
        gguf_put_integer(writer, "split.count", KIND_U16, details->parts);
        gguf_put_integer(writer, "split.tensors.count", KIND_I32, details->model_count);
    }
    struct content *first = details->contents, *end = first + details->count;
    for (struct content *content = first; content < end; content++)
        if (content->tensor.part == part)
            content->tensor.offset = gguf_put_tensor(writer, &content->tensor);
    int64_t start;
    TRY(gguf_writer_finish(writer, &start));
    for (struct content *content = first; content < end; content++)
        content->tensor.offset += content->tensor.part == part ? start : 0;
    *file_bytes = start + writer->data_bytes;
    return QUENCH_OK;
}

enum quench_status gguf_write_frame(const struct output *output, struct quench_error *error)
{
    for (int part = 0; part < output->layout.file_count; part++) {
        struct gguf_writer writer;
        int64_t bytes;
        gguf_writer_start(&writer, &output->files[part], error);
        if (part == 0)
            TRY(put_model_keys(&writer, output->qconfig, output->layout.details));
        if (output->layout.has_mmproj && part == output->layout.file_count - 1)
            TRY(mmproj_put_keys(&writer, output->qconfig));
        TRY(put_records(&writer, &output->layout, part, &bytes));
        if (bytes != output->layout.files[part].bytes)
            return FAIL(error, QUENCH_STOPPED,
                        "the model's side files changed while they were being read: resume");
    }
    return QUENCH_OK;
}

/* ---- Laying out ---- */

static bool is_second_half(const struct content *content)
{
    return content->kind == CONTENT_ROWS && content->first > 0;
}

/*
 * Returns the number of parts. A tensor that is over the limit by itself has a part to itself. The
 * two tensors of a module that is cut, or that has a tensor scale, stay in one part.
 */
static int divide(const struct gguf_layout *details, int64_t key_bytes, int64_t limit)
{
    int part = 0;
    int64_t used = key_bytes + PART_BYTES;
    for (int64_t first = 0, end = 0; limit && first < details->count; first = end) {
        struct content *contents = details->contents;
        int64_t bytes = 0;
        end = first + 1;
        for (int64_t i = end; i < min64(first + 3, details->count); i++) /* past any bias */
            if ((is_second_half(&contents[i]) && contents[i].module == contents[first].module) ||
                (contents[i].kind == CONTENT_SCALES && i == first + 1))
                end = i + 1;
        for (int64_t i = first; i < end; i++)
            bytes += contents[i].tensor.bytes + RECORD_BYTES;
        if (used + bytes > limit && (first > 0 || PART_BYTES + bytes <= limit)) {
            part++;
            used = PART_BYTES;
        }
        used += bytes;
        for (int64_t i = first; i < end; i++)
            contents[i].tensor.part = part;
    }
    return part + 1;
}

static void place_modules(const struct qconfig *qconfig, const struct layout *layout)
{
    const struct gguf_layout *details = layout->details;
    for (int64_t i = 0; i < details->count; i++) {
        const struct content *content = &details->contents[i];
        const struct gguf_tensor *tensor = &content->tensor;
        int64_t row_bytes = gguf_row_bytes(tensor->type, tensor->shape[0]);
        for (int j = 0; j < content_slab_count(content) && qconfig_scheme(qconfig, content->module);
             j++) {
            struct slab slab = content_slab(qconfig->model, content, j);
            struct placement *placement = &layout->modules[slab.module];
            placement->file = tensor->part;
            placement->pieces[placement->piece_count++] =
                (struct piece){tensor->offset + slab.start * row_bytes, slab.rows * row_bytes};
            if (tensor->type == GGUF_NVFP4)
                placement->pieces[placement->piece_count++] =
                    (struct piece){content[1].tensor.offset + 4 * (int64_t)j, 4};
        }
    }
}

enum quench_status gguf_lay_out(const struct qconfig *qconfig, struct layout *layout,
                                struct quench_error *error)
{
    struct gguf_layout *details = NEW(struct gguf_layout, 1);
    *layout = (struct layout){.details = details,
                              .modules = NEW(struct placement, qconfig->model->info.module_count)};
    if (!details || !layout->modules)
        return FAIL_MEMORY(error);
    struct survey survey = {.details = details};
    TRY(contents_visit_output(qconfig, add_content, &survey, error));
    details->model_count = details->count;
    struct gguf_writer writer;
    gguf_writer_start(&writer, NULL, error);
    TRY(put_model_keys(&writer, qconfig, details));
    int parts = details->parts = divide(details, writer.offset, qconfig->split_bytes);
    if (parts > MOST_PARTS)
        return FAIL_INPUT(error, "%d parts are too many: raise --split-max-size", parts);
    TRY(mmproj_visit(qconfig, add_content, &survey, error));
    for (int64_t i = details->model_count; i < details->count; i++) {
        details->contents[i].tensor.part = parts;
        TRY(mmproj_complete(qconfig->model, &details->contents[i], error));
    }
    layout->files = NEW(struct layout_file, parts + 1);
    if (!layout->files)
        return FAIL_MEMORY(error);
    layout->has_mmproj = details->count > details->model_count;
    layout->file_count = parts + layout->has_mmproj;
    const char *name = qconfig->file_name ? qconfig->file_name : "model.gguf";
    for (int part = 0; part < layout->file_count; part++) {
        struct layout_file *file = &layout->files[part];
        file->name = part == parts ? parts_mmproj_path(name) : parts_path(name, part, parts);
        if (!file->name)
            return FAIL_MEMORY(error);
        if (part == parts)
            TRY(mmproj_put_keys(&writer, qconfig));
        TRY(put_records(&writer, layout, part, &file->bytes));
        gguf_writer_start(&writer, NULL, error);
    }
    place_modules(qconfig, layout);
    return QUENCH_OK;
}

void gguf_free_details(void *details)
{
    free(((struct gguf_layout *)details)->contents);
    free(details);
}

struct listing {
    quench_tensor_visitor *visit;
    void *context;
};

/* Shapes are given outermost first, as for the other formats. */
static enum quench_status list_content(void *context, const struct content *content,
                                       struct quench_error *error)
{
    (void)error;
    const struct listing *listing = context;
    struct gguf_tensor tensor = content->tensor;
    int64_t shape[GGUF_MAX_RANK] = {0};
    for (int axis = 0; axis < tensor.rank; axis++)
        shape[axis] = tensor.shape[tensor.rank - 1 - axis];
    listing->visit(listing->context,
                   &(struct quench_tensor){tensor.name, gguf_traits(tensor.type)->name, tensor.rank,
                                           shape, tensor.bytes});
    return QUENCH_OK;
}

void gguf_list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit, void *context)
{
    struct quench_error unused;
    struct listing listing = {visit, context};
    (void)contents_visit_output(qconfig, list_content, &listing, &unused);
    (void)mmproj_visit(qconfig, list_content, &listing, &unused);
}
