/* Reads a GGUF file, quench's or another tool's, as the weights of a known model. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/matrix.h"
#include "engine/formats/gguf/rotation.h"
#include "engine/formats/reader_format.h"

#define WRONG_MODEL "give the model that it was made from as the reference"

/* Where a module is: in one tensor, or cut in two. Of kv_b, the keys' half is the second. */
struct entry {
    const struct gguf_tensor *tensors[2]; /* none for an extra that the file lacks */
    int32_t rows;                         /* in the first */
    int32_t starts[2];                    /* among each tensor's rows */
};

struct vector {
    struct content content;
    const struct gguf_tensor *tensor;
};

struct gguf_weights {
    const struct quench_model *model;
    struct gguf gguf;
    struct gguf_rotation rotation;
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
    return gguf_tensor(&weights->gguf, gguf_name(layer, stem, ".weight").text);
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
    if (wanted->type == GGUF_I32 ? found->type == GGUF_I32 : traits && traits->supported)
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
    if ((!found && content->extra) || content->source == NONE)
        return QUENCH_OK;
    struct gguf_tensor wanted = content->tensor;
    wanted.type = content->integers ? GGUF_I32 : GGUF_F32;
    TRY(check_tensor(weights, found, &wanted, error));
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
        *entry = (struct entry){{whole}, .rows = (int32_t)about->rows};
        return check_tensor(weights, whole,
                            &(struct gguf_tensor){.shape = {about->columns, about->rows, 1, 1}},
                            error);
    }
    const struct gguf_tensor *found = gguf_tensor(&weights->gguf, content->tensor.name);
    entry->tensors[content->kind == CONTENT_KEY_HALF] = found;
    return !found && content->extra ? QUENCH_OK
                                    : check_tensor(weights, found, &content->tensor, error);
}

/* A file may join two modules, and Gemma's lack the rows that pad the vocabulary. */
static enum quench_status find_rows(const struct gguf_weights *weights,
                                    const struct content *content, struct quench_error *error)
{
    const struct quench_model *model = weights->model;
    enum quench_role role = model->modules[content->module].about.role;
    struct gguf_join join = gguf_join_of(model, content->module);
    struct content stored = *content;
    int64_t *rows = &stored.tensor.shape[1];
    const struct gguf_tensor *found = gguf_tensor(&weights->gguf, content->tensor.name);
    if (!found && role == QUENCH_ROLE_HEAD && !content->extra)
        found = weights->entries[model->decoder->embedding].tensors[0];
    if (!found && join.stem && (found = sibling(weights, join.first, join.stem))) {
        stored.joined = join.second - join.first;
        stored.module = join.first;
        *rows = model->modules[join.first].about.rows + model->modules[join.second].about.rows;
    }
    if (!found && content->extra)
        return QUENCH_OK;
    if (found && (role == QUENCH_ROLE_EMBEDDING || role == QUENCH_ROLE_HEAD) &&
        gguf_family_of(model)->trims_vocabulary)
        *rows = min64(*rows, found->shape[1]);
    for (int i = 0; i < content_slab_count(&stored); i++) {
        struct slab slab = content_slab(model, &stored, i);
        struct entry *entry = &weights->entries[slab.module];
        entry->tensors[slab.first > 0] = found;
        entry->starts[slab.first > 0] = (int32_t)slab.start;
        entry->rows = (int32_t)(slab.first ? slab.first : slab.rows);
    }
    return check_tensor(weights, found, &stored.tensor, error);
}

/* Two modules lie side by side. Each starts at the column `starts[0]`. */
static enum quench_status find_columns(const struct gguf_weights *weights,
                                       const struct content *content, struct quench_error *error)
{
    const struct gguf_tensor *found = gguf_tensor(&weights->gguf, content->tensor.name);
    for (int i = 0; found && i < 2; i++)
        weights->entries[content->module + i] =
            (struct entry){{found}, .starts = {(int32_t)(i * content->tensor.shape[0] / 2)}};
    return found ? check_tensor(weights, found, &content->tensor, error) : QUENCH_OK;
}

static enum quench_status find_content(void *context, const struct content *content,
                                       struct quench_error *error)
{
    switch (content->kind) {
    case CONTENT_ROPE_FACTORS:
        return QUENCH_OK;
    case CONTENT_COLUMNS:
        return find_columns(context, content, error);
    case CONTENT_ELEMENTS:
        return find_vector(context, content, error);
    case CONTENT_KEY_HALF:
    case CONTENT_VALUE_HALF:
        return find_half(context, content, error);
    default:
        return find_rows(context, content, error);
    }
}

/* A file may hold a head of its own where the original ties it. */
static enum quench_status find_tied_head(const struct gguf_weights *weights,
                                         struct quench_error *error)
{
    int head = weights->model->decoder->head;
    const struct quench_module *about = &weights->model->modules[head].about;
    struct content content = {
        CONTENT_ROWS, {.shape = {about->columns, about->rows, 1, 1}}, .module = head};
    memcpy(content.tensor.name, gguf_module_name(about).text, GGUF_NAME_ROOM);
    return about->tied ? find_rows(weights, &content, error) : QUENCH_OK;
}

static enum quench_status load(struct gguf_weights *weights, const char *path,
                               struct quench_error *error)
{
    const struct quench_model *model = weights->model;
    TRY(gguf_open(&weights->gguf, path, error));
    const char *architecture = gguf_text(&weights->gguf, "general.architecture", NULL);
    if (!architecture)
        return FAIL_INPUT(error,
                          "%s names no architecture, so it holds no model: give one that does",
                          path_of(weights));
    if (!gguf_family_matches(model, architecture))
        return FAIL_INPUT(error, "%s holds a %.60s model, and %s is a %s: " WRONG_MODEL,
                          path_of(weights), architecture, model->info.source,
                          model->info.architecture);
    TRY(gguf_rotation_open(&weights->rotation, &weights->gguf, error));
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
    gguf_rotation_close(&weights->rotation);
    free(weights->entries);
    free(weights->vectors);
    free(weights);
}

static int64_t table_bytes(const void *state)
{
    const struct gguf_weights *weights = state;
    return weights->gguf.table_bytes + weights->rotation.table_bytes +
           weights->vector_capacity * (int64_t)sizeof(struct vector) +
           weights->model->info.module_count * (int64_t)sizeof(struct entry);
}

/* ---- Reading ---- */

static struct position position_of(const struct gguf_weights *weights,
                                   const struct gguf_tensor *tensor, int64_t row)
{
    return (struct position){&weights->gguf.parts[tensor->part],
                             tensor->offset + row * gguf_row_bytes(tensor->type, tensor->shape[0])};
}

/* `slab` has room for one head's keys. */
static enum quench_status join_halves(const struct gguf_weights *weights, const struct entry *entry,
                                      int64_t first_row, int64_t rows, float *values, float *slab,
                                      struct quench_error *error)
{
    const struct gguf_tensor *keys = entry->tensors[1], *half = entry->tensors[0];
    int64_t rank = half->shape[0], key_rows = keys->shape[0], size = key_rows + half->shape[1];
    for (int64_t row = first_row; row < first_row + rows; row++, values += rank) {
        int64_t head = row / size, within = row % size;
        if (within >= key_rows) {
            TRY(gguf_read_floats(
                position_of(weights, half, head * half->shape[1] + within - key_rows), half->type,
                rank, 0, values, rank, error));
            continue;
        }
        if (within == 0 || row == first_row)
            TRY(gguf_read_floats(position_of(weights, keys, head * rank), keys->type, key_rows, 0,
                                 slab, rank * key_rows, error));
        for (int64_t i = 0; i < rank; i++)
            values[i] = slab[i * key_rows + within];
    }
    return QUENCH_OK;
}

static enum quench_status read_columns(const struct gguf_weights *weights,
                                       const struct entry *entry, int64_t first_row, int64_t rows,
                                       float *values, struct quench_error *error)
{
    const struct gguf_tensor *both = entry->tensors[0];
    int64_t width = both->shape[0];
    float *row = NEW(float, width);
    enum quench_status status = row ? QUENCH_OK : FAIL_MEMORY(error);
    for (int64_t i = 0; i < rows && status == QUENCH_OK; i++) {
        status = gguf_read_floats(position_of(weights, both, first_row + i), both->type, width, 0,
                                  row, width, error);
        memcpy(values + i * width / 2, row + entry->starts[0], (size_t)width / 2 * sizeof *row);
    }
    free(row);
    return status;
}

static enum quench_status read_rows(const void *state, int module, int64_t first_row, int64_t rows,
                                    void *values, enum element *type, struct quench_error *error)
{
    const struct gguf_weights *weights = state;
    const struct entry *entry = &weights->entries[module];
    const struct quench_module *about = &weights->model->modules[module].about;
    *type = ELEMENT_F32;
    const struct gguf_tensor *const *tensors = entry->tensors;
    if (!tensors[0])
        return FAIL_INPUT(error, "%s does not hold %s, which lies outside the decoder",
                          path_of(weights), about->name);
    if (gguf_is_column_half(about))
        return read_columns(weights, entry, first_row, rows, values, error);
    if (tensors[1] && about->role == QUENCH_ROLE_KV_B) {
        float *slab = NEW(float, tensors[1]->shape[0] * tensors[1]->shape[1]);
        enum quench_status status =
            slab ? join_halves(weights, entry, first_row, rows, values, slab, error)
                 : FAIL_MEMORY(error);
        free(slab);
        return status;
    }
    int64_t held = tensors[1] ? rows : min64(rows, max64(entry->rows - first_row, 0));
    struct hadamard turn = gguf_rotation_of(&weights->rotation, &weights->gguf, tensors[0]);
    if (tensors[1] &&
        gguf_rotation_of(&weights->rotation, &weights->gguf, tensors[1]).block != turn.block)
        return FAIL_INPUT(error, "%s rotates only one of %s and %s, which quench reads as one",
                          path_of(weights), tensors[0]->name, tensors[1]->name);
    if (held == rows && !tensors[1] && !turn.block &&
        !gguf_scale_of(&weights->gguf, tensors[0], 0).file)
        gguf_type_element(tensors[0]->type, type);
    for (int i = 0; i < 2 && tensors[i]; i++) {
        struct slab slab = {module, i ? entry->rows : 0,
                            i ? about->rows - entry->rows : entry->rows, entry->starts[i]};
        struct gguf_matrix matrix = gguf_matrix_of(
            weights->model, &weights->gguf.parts[tensors[i]->part], tensors[i], slab);
        matrix.scale =
            gguf_scale_of(&weights->gguf, tensors[i], slab.start / max64(tensors[i]->shape[1], 1));
        TRY(gguf_matrix_read(&matrix, first_row, held, values, *type, error));
    }
    hadamard_undo(turn, 0, values, held * about->columns);
    if (held < rows) /* rows that pad the vocabulary, and that the file lacks, are the original's */
        return weights_read_f32_rows(&weights->model->weights, module, first_row + held,
                                     rows - held, (float *)values + held * about->columns, error);
    if (turn.block && weights->rotation.grouped_values)
        return QUENCH_OK;
    return permute_columns(permutation_inverse(gguf_column_order(weights->model, module)), values,
                           rows, about->columns, element_bytes(*type), error);
}

static enum quench_status restore_vector(const struct gguf_weights *weights,
                                         const struct vector *vector, float *values,
                                         struct quench_error *error)
{
    const struct content *content = &vector->content;
    struct permutation back = permutation_inverse(content->order);
    int64_t count = gguf_tensor_elements(&content->tensor);
    float *stored = NEW(float, count);
    if (!stored)
        return FAIL_MEMORY(error);
    enum quench_status status =
        gguf_read_floats(position_of(weights, vector->tensor, 0),
                         content->integers ? GGUF_F32 : vector->tensor->type,
                         vector->tensor->shape[0], 0, stored, count, error);
    for (int64_t i = 0; content->integers && i < count; i++) {
        int32_t whole;
        memcpy(&whole, &stored[i], sizeof whole);
        stored[i] = (float)whole;
    }
    for (int64_t i = 0; i < count; i++) {
        float value = content->function == FUNCTION_NEGATIVE_EXP
                          ? logf(fmaxf(-stored[i], FLT_TRUE_MIN))
                          : stored[i];
        values[permutation_apply(&back, content->first + i)] =
            value / content->gain - content->offset;
    }
    free(stored);
    return status;
}

static enum quench_status read_vector(const void *state, int tensor, float *values,
                                      struct quench_error *error)
{
    const struct gguf_weights *weights = state;
    const struct tensor *about = &weights->model->checkpoint.tensors[tensor];
    bool found = false;
    for (int64_t i = 0; i < tensor_elements(about); i++) /* as a product's factor, or as padding */
        values[i] = 1;
    for (int64_t i = 0; i < weights->vector_count; i++) {
        const struct content *content = &weights->vectors[i].content;
        found |= content->multiplied && content->factor == tensor;
        if (content->source != tensor)
            continue;
        found = true;
        TRY(restore_vector(weights, &weights->vectors[i], values, error));
    }
    const int64_t *constants = decoder_constants(weights->model->decoder, tensor);
    for (int64_t i = 0; constants && i < tensor_elements(about); i++) /* which are keys there */
        values[i] = (float)constants[i];
    if (found || constants)
        return QUENCH_OK;
    return FAIL_INPUT(error, "%s does not hold %s, which the decoder does not use",
                      path_of(weights), about->name);
}

const struct reader_format gguf_reader_format = {
    .recognises = gguf_recognise,
    .open = open_weights,
    .close = close_weights,
    .table_bytes = table_bytes,
    .read_rows = read_rows,
    .read_vector = read_vector,
};
