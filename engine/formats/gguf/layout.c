#include "engine/formats/gguf/layout.h"

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/gguf.h"
#include "engine/formats/gguf/metadata.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/formats/gguf/tokens.h"
#include "engine/formats/parts.h"

/* A record with the longest name, and the padding after its data; a later part's other bytes. */
enum { RECORD_BYTES = 160, PART_BYTES = 160 };
enum { FILE_BYTES_PER_TOKEN = 64 }; /* with its type and its merges, roughly */

const char *const DOC_KEYS[DOC_COUNT] = {
    [DOC_RECIPE] = "quench.recipe", [DOC_CARD] = "quench.card", [DOC_MANIFEST] = "quench.manifest"};

static struct content typed(const struct qconfig *qconfig, struct content content)
{
    struct gguf_tensor *tensor = &content.tensor;
    tensor->type = content_module_count(&content)
                       ? gguf_module_type(qconfig->model, content.module,
                                          qconfig_storage(qconfig, content.module))
                       : GGUF_F32;
    tensor->bytes = gguf_type_bytes(tensor->type, gguf_tensor_elements(tensor));
    return content;
}

struct survey {
    const struct qconfig *qconfig;
    struct layout_totals totals;
    struct gguf_layout *details; /* NULL to count only */
};

static enum quench_status add_content(void *context, const struct content *untyped,
                                      struct quench_error *error)
{
    struct survey *survey = context;
    struct gguf_layout *details = survey->details;
    struct content content = typed(survey->qconfig, *untyped);
    survey->totals.tensor_count++;
    survey->totals.tensor_bytes += content.tensor.bytes;
    survey->totals.parameters += gguf_tensor_elements(&content.tensor);
    if (!details)
        return QUENCH_OK;
    if (!RESERVE(details->contents, details->capacity, details->count + 1))
        return FAIL_MEMORY(error);
    details->contents[details->count++] = content;
    return QUENCH_OK;
}

struct layout_totals gguf_measure(const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    struct survey survey = {.qconfig = qconfig};
    struct quench_error unused;
    contents_visit(model, add_content, &survey, &unused);
    struct layout_totals totals = survey.totals;
    totals.other_bytes =
        totals.tensor_count * RECORD_BYTES + model->info.vocabulary_size * FILE_BYTES_PER_TOKEN;
    totals.table_bytes = 2 * totals.tensor_count * (int64_t)sizeof(struct content) +
                         model->info.module_count * (int64_t)sizeof(struct placement);
    totals.frame_bytes = gguf_tokenizer_bytes(model);
    return totals;
}

/* ---- Headers ---- */

static enum quench_status put_model_keys(struct gguf_writer *writer, const struct qconfig *qconfig)
{
    gguf_put_metadata(writer, qconfig);
    writer->prefix = NULL;
    for (int i = 0; i < DOC_COUNT; i++)
        if (qconfig->doc_bytes[i])
            gguf_put_blank(writer, DOC_KEYS[i], qconfig->doc_bytes[i]);
    return gguf_put_tokenizer(writer, qconfig->model);
}

/* Ends a part's header, and gives its tensors their places. */
static enum quench_status put_records(struct gguf_writer *writer, const struct layout *layout,
                                      int part, int64_t *file_bytes)
{
    const struct gguf_layout *details = layout->details;
    if (layout->file_count > 1) {
        gguf_put_integer(writer, "split.no", KIND_U16, part);
        gguf_put_integer(writer, "split.count", KIND_U16, layout->file_count);
        gguf_put_integer(writer, "split.tensors.count", KIND_I32, details->count);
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
            TRY(put_model_keys(&writer, output->qconfig));
        TRY(put_records(&writer, &output->layout, part, &bytes));
        if (bytes != output->layout.files[part].bytes)
            return FAIL(error, QUENCH_STOPPED,
                        "the tokenizer's files changed while they were being read: resume");
    }
    return QUENCH_OK;
}

/* ---- Laying out ---- */

/* Returns the number of parts. A tensor that is over the limit by itself has a part to itself. */
static int divide(const struct gguf_layout *details, int64_t key_bytes, int64_t limit)
{
    int part = 0;
    int64_t used = key_bytes + PART_BYTES;
    for (int64_t i = 0; limit && i < details->count; i++) {
        struct gguf_tensor *tensor = &details->contents[i].tensor;
        int64_t bytes = tensor->bytes + RECORD_BYTES;
        if (used + bytes > limit && (i > 0 || PART_BYTES + bytes <= limit)) {
            part++;
            used = PART_BYTES;
        }
        used += bytes;
        tensor->part = part;
    }
    return part + 1;
}

static void place_modules(const struct qconfig *qconfig, const struct layout *layout)
{
    const struct gguf_layout *details = layout->details;
    for (int64_t i = 0; i < details->count; i++) {
        const struct content *content = &details->contents[i];
        int count = content_module_count(content);
        for (int j = 0; j < count && qconfig_scheme(qconfig, content->module); j++) {
            int64_t bytes = content->tensor.bytes / count;
            layout->modules[content->module + j * content->stride] = (struct placement){
                content->tensor.part, 1, {{content->tensor.offset + j * bytes, bytes}}};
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
    struct survey survey = {qconfig, .details = details};
    TRY(contents_visit(qconfig->model, add_content, &survey, error));
    struct gguf_writer writer;
    gguf_writer_start(&writer, NULL, error);
    TRY(put_model_keys(&writer, qconfig));
    int parts = divide(details, writer.offset, qconfig->split_bytes);
    if (parts > MOST_PARTS)
        return FAIL_INPUT(error, "%d parts are too many: raise --split-max-size", parts);
    layout->files = NEW(struct layout_file, parts);
    if (!layout->files)
        return FAIL_MEMORY(error);
    layout->file_count = parts;
    const char *name = qconfig->file_name ? qconfig->file_name : "model.gguf";
    for (int part = 0; part < parts; part++) {
        layout->files[part].name = parts_path(name, part, parts);
        if (!layout->files[part].name)
            return FAIL_MEMORY(error);
        TRY(put_records(&writer, layout, part, &layout->files[part].bytes));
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
    const struct qconfig *qconfig;
    quench_tensor_visitor *visit;
    void *context;
};

/* Shapes are given outermost first, as for the other formats. */
static enum quench_status list_content(void *context, const struct content *untyped,
                                       struct quench_error *error)
{
    (void)error;
    const struct listing *listing = context;
    struct gguf_tensor tensor = typed(listing->qconfig, *untyped).tensor;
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
    (void)contents_visit(qconfig->model, list_content, &(struct listing){qconfig, visit, context},
                         &unused);
}
