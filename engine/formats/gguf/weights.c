/* Reads a GGUF file, quench's or another tool's, as the weights of a known model. */
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/matrix.h"
#include "engine/formats/reader_format.h"

#define WRONG_MODEL "give the model that it was made from as the reference"

/* Where a module is. */
struct entry {
    const struct gguf_tensor *tensor; /* NULL for an extra */
    const struct gguf_tensor *keys;   /* kv_b's other half, when `tensor` is that for values */
    int64_t first_row;                /* among all the tensor's rows */
};

struct vector {
    struct content content;
    const struct gguf_tensor *tensor;
};

struct gguf_weights {
    const struct quench_model *model;
    struct gguf gguf;
    struct entry *entries; /* one for each module */
    struct vector *vectors;
    int64_t vector_count, vector_capacity;
};

/* ---- Finding the tensors ---- */

static const char *path_of(const struct gguf_weights *weights)
{
    return weights->gguf.parts[0].path;
}

static const struct gguf_tensor *sibling(const struct gguf_weights *weights, int module,
                                         const char *stem)
{
    int layer = weights->model->modules[module].about.layer;
    return gguf_tensor(&weights->gguf, gguf_name(layer, stem, "weight").text);
}

static enum quench_status check_tensor(const struct gguf_weights *weights,
                                       const struct gguf_tensor *found,
                                       const struct gguf_tensor *wanted, struct quench_error *error)
{
    if (!found)
        return FAIL_INPUT(error, "%s has no %s: " WRONG_MODEL, path_of(weights), wanted->name);
    if (memcmp(found->shape, wanted->shape, sizeof found->shape) != 0)
        return FAIL_INPUT(error, "%s: %s has another shape than %s calls for: " WRONG_MODEL,
                          path_of(weights), found->name, weights->model->info.source);
    const struct gguf_traits *traits = gguf_traits(found->type);
    if (traits && traits->supported)
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "%s: %s is %s (type %d), which quench does not decode: expand the file with "
                      "llama-quantize --allow-requantize IN OUT F32, or use llama-perplexity",
                      path_of(weights), found->name, traits ? traits->name : "of an unknown type",
                      (int)found->type);
}

static enum quench_status find_vector(struct gguf_weights *weights, const struct content *content,
                                      struct quench_error *error)
{
    const struct gguf_tensor *found = gguf_tensor(&weights->gguf, content->tensor.name);
    TRY(check_tensor(weights, found, &content->tensor, error));
    if (!RESERVE(weights->vectors, weights->vector_capacity, weights->vector_count + 1))
        return FAIL_MEMORY(error);
    weights->vectors[weights->vector_count++] = (struct vector){*content, found};
    return QUENCH_OK;
}

/* Older files hold kv_b whole. */
static enum quench_status find_half(const struct gguf_weights *weights,
                                    const struct content *content, struct quench_error *error)
{
    const struct quench_module *about = &weights->model->modules[content->module].about;
    const struct gguf_tensor *whole = sibling(weights, content->module, gguf_module_stem(about));
    struct entry *entry = &weights->entries[content->module];
    if (whole && !sibling(weights, content->module, GGUF_KEY_HALF)) {
        entry->tensor = whole;
        return check_tensor(weights, whole,
                            &(struct gguf_tensor){.shape = {about->columns, about->rows, 1, 1}},
                            error);
    }
    const struct gguf_tensor *found = gguf_tensor(&weights->gguf, content->tensor.name);
    *(content->kind == CONTENT_KEY_HALF ? &entry->keys : &entry->tensor) = found;
    return check_tensor(weights, found, &content->tensor, error);
}

/* Some files join each expert's gate and up, and Gemma's lack the rows that pad the vocabulary. */
static enum quench_status find_matrix(const struct gguf_weights *weights,
                                      const struct content *content, struct quench_error *error)
{
    const struct quench_model *model = weights->model;
    enum quench_role role = model->modules[content->module].about.role;
    struct gguf_tensor wanted = content->tensor;
    const struct gguf_tensor *found = gguf_tensor(&weights->gguf, wanted.name);
    int64_t first_row = 0;
    if (!found && role == QUENCH_ROLE_HEAD)
        found = weights->entries[model->decoder->embedding].tensor;
    if (!found && content->kind == CONTENT_EXPERTS && role != QUENCH_ROLE_DOWN) {
        found = sibling(weights, content->module, "ffn_gate_up_exps");
        first_row = role == QUENCH_ROLE_UP ? wanted.shape[1] : 0;
        wanted.shape[1] *= 2;
    }
    if (found && (role == QUENCH_ROLE_EMBEDDING || role == QUENCH_ROLE_HEAD) &&
        gguf_family_of(model)->gemma)
        wanted.shape[1] = min64(wanted.shape[1], found->shape[1]);
    for (int i = 0; i < content_module_count(content); i++)
        weights->entries[content->module + i * content->stride] =
            (struct entry){found, NULL, first_row + i * wanted.shape[1]};
    return check_tensor(weights, found, &wanted, error);
}

static enum quench_status find_content(void *context, const struct content *content,
                                       struct quench_error *error)
{
    switch (content->kind) {
    case CONTENT_ROPE_FACTORS:
        return QUENCH_OK;
    case CONTENT_VECTOR:
        return find_vector(context, content, error);
    case CONTENT_KEY_HALF:
    case CONTENT_VALUE_HALF:
        return find_half(context, content, error);
    default:
        return find_matrix(context, content, error);
    }
}

/* A file may hold a head of its own where the original ties it. */
static enum quench_status find_tied_head(const struct gguf_weights *weights,
                                         struct quench_error *error)
{
    int head = weights->model->decoder->head;
    const struct quench_module *about = &weights->model->modules[head].about;
    struct content content = {
        CONTENT_MATRIX, {.shape = {about->columns, about->rows, 1, 1}}, .module = head};
    memcpy(content.tensor.name, gguf_module_name(about).text, GGUF_NAME_ROOM);
    return about->tied ? find_matrix(weights, &content, error) : QUENCH_OK;
}

static enum quench_status load(struct gguf_weights *weights, const char *path,
                               struct quench_error *error)
{
    const struct quench_model *model = weights->model;
    const struct gguf_family *family = gguf_family_of(model);
    TRY(gguf_open(&weights->gguf, path, error));
    const char *architecture = gguf_text(&weights->gguf, "general.architecture", NULL);
    if (!architecture)
        return FAIL_INPUT(error,
                          "%s names no architecture, so it holds no model: give one that does",
                          path_of(weights));
    if (!family || strcmp(architecture, family->architecture) != 0)
        return FAIL_INPUT(error, "%s holds a %.60s model, and %s is a %s: " WRONG_MODEL,
                          path_of(weights), architecture, model->info.source,
                          model->info.architecture);
    weights->entries = NEW(struct entry, model->info.module_count);
    if (!weights->entries)
        return FAIL_MEMORY(error);
    TRY(contents_visit(model, find_content, weights, error));
    return find_tied_head(weights, error);
}

static enum quench_status open_weights(const char *path, const struct quench_model *model,
                                       void **state, struct quench_error *error)
{
    struct gguf_weights *weights = *state = NEW(struct gguf_weights, 1);
    if (!weights)
        return FAIL_MEMORY(error);
    weights->model = model;
    return load(weights, path, error);
}

static void close_weights(void *state)
{
    struct gguf_weights *weights = state;
    gguf_close(&weights->gguf);
    free(weights->entries);
    free(weights->vectors);
    free(weights);
}

static int64_t table_bytes(const void *state)
{
    const struct gguf_weights *weights = state;
    return weights->gguf.table_bytes + weights->vector_capacity * (int64_t)sizeof(struct vector) +
           weights->model->info.module_count * (int64_t)sizeof(struct entry);
}

/* ---- Reading ---- */

static struct position position_of(const struct gguf_weights *weights,
                                   const struct gguf_tensor *tensor, int64_t row)
{
    return (struct position){&weights->gguf.parts[tensor->part],
                             tensor->offset +
                                 gguf_type_bytes(tensor->type, row * tensor->shape[0])};
}

/* `slab` has room for one head's keys. */
static enum quench_status join_halves(const struct gguf_weights *weights, const struct entry *entry,
                                      int64_t first_row, int64_t rows, float *values, float *slab,
                                      struct quench_error *error)
{
    const struct gguf_tensor *keys = entry->keys, *half = entry->tensor;
    int64_t rank = half->shape[0], key_rows = keys->shape[0], size = key_rows + half->shape[1];
    for (int64_t row = first_row; row < first_row + rows; row++, values += rank) {
        int64_t head = row / size, within = row % size;
        if (within >= key_rows) {
            TRY(gguf_read_floats(
                position_of(weights, half, head * half->shape[1] + within - key_rows), half->type,
                values, rank, error));
            continue;
        }
        if (within == 0 || row == first_row)
            TRY(gguf_read_floats(position_of(weights, keys, head * rank), keys->type, slab,
                                 rank * key_rows, error));
        for (int64_t i = 0; i < rank; i++)
            values[i] = slab[i * key_rows + within];
    }
    return QUENCH_OK;
}

static enum quench_status read_rows(const void *state, int module, int64_t first_row, int64_t rows,
                                    void *values, enum element *type, struct quench_error *error)
{
    const struct gguf_weights *weights = state;
    const struct entry *entry = &weights->entries[module];
    const struct quench_module *about = &weights->model->modules[module].about;
    *type = ELEMENT_F32;
    if (!entry->tensor)
        return FAIL_INPUT(error, "%s does not hold %s, which lies outside the decoder",
                          path_of(weights), about->name);
    if (entry->keys) {
        float *slab = NEW(float, entry->keys->shape[0] * entry->keys->shape[1]);
        enum quench_status status =
            slab ? join_halves(weights, entry, first_row, rows, values, slab, error)
                 : FAIL_MEMORY(error);
        free(slab);
        return status;
    }
    struct gguf_matrix matrix = {position_of(weights, entry->tensor, entry->first_row),
                                 entry->tensor->type, about->columns,
                                 interleaved_head(weights->model, module)};
    int64_t held = min64(rows, max64(entry->tensor->shape[1] - first_row, 0));
    TRY(gguf_matrix_read(&matrix, first_row, held, values, type, error));
    if (held == rows)
        return QUENCH_OK;
    floats_widen(values, *type, held * about->columns);
    *type = ELEMENT_F32;
    /* Rows that pad the vocabulary, and that the file lacks, are the original's. */
    return weights_read_f32_rows(&weights->model->weights, module, first_row + held, rows - held,
                                 (float *)values + held * about->columns, error);
}

static enum quench_status restore_vector(const struct gguf_weights *weights,
                                         const struct vector *vector, float *values,
                                         struct quench_error *error)
{
    const struct content *content = &vector->content;
    int64_t count = content->tensor.shape[0];
    int64_t head = interleaved_head(weights->model, content->module);
    float *stored = NEW(float, count);
    if (!stored)
        return FAIL_MEMORY(error);
    enum quench_status status = gguf_read_floats(position_of(weights, vector->tensor, 0),
                                                 vector->tensor->type, stored, count, error);
    for (int64_t i = 0; i < count; i++)
        values[i] = stored[interleaved_row(head, i)] / content->gain - content->offset;
    free(stored);
    return status;
}

static enum quench_status read_vector(const void *state, int tensor, float *values,
                                      struct quench_error *error)
{
    const struct gguf_weights *weights = state;
    for (int64_t i = 0; i < weights->vector_count; i++)
        if (weights->vectors[i].content.vector == tensor)
            return restore_vector(weights, &weights->vectors[i], values, error);
    return FAIL_INPUT(error, "%s does not hold %s, which the decoder does not use",
                      path_of(weights), weights->model->checkpoint.tensors[tensor].name);
}

const struct reader_format gguf_reader_format = {
    .recognises = gguf_recognise,
    .open = open_weights,
    .close = close_weights,
    .table_bytes = table_bytes,
    .read_rows = read_rows,
    .read_vector = read_vector,
};
