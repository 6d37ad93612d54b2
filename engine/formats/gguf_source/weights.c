#include "engine/formats/gguf_source/weights.h"

#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/blocks.h"
#include "engine/formats/gguf/rotation.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/formats/reader_format.h"
#include "engine/model/family.h"
#include "engine/model/fingerprint.h"
#include "engine/model/tensor_list.h"

void gguf_source_close(void *context)
{
    struct gguf_source *source = context;
    if (source->reader)
        gguf_reader_format.close(source->reader);
    gguf_close(&source->gguf);
    checkpoint_close(&source->stored);
    free(source->places);
    free(source);
}

/* ---- Reading ---- */

static enum quench_status read_rows(const struct weight_source *source, int module,
                                    int64_t first_row, int64_t rows, void *values,
                                    enum element *type, struct quench_error *error)
{
    const struct gguf_source *file = source->context;
    return gguf_reader_format.read_rows(file->reader, module, first_row, rows, values, type, error);
}

static enum quench_status unpack_rows(const struct gguf_matrix *matrix, int64_t first_row,
                                      int64_t rows, struct code_rows to, struct quench_error *error)
{
    int64_t size = gguf_row_bytes(matrix->type, matrix->columns);
    uint8_t *bytes = NEW(uint8_t, size);
    enum quench_status status = bytes ? QUENCH_OK : FAIL_MEMORY(error);
    for (int64_t row = 0; status == QUENCH_OK && row < rows; row++) {
        int64_t at = permutation_apply(&matrix->order, first_row + row) - matrix->first;
        if (at >= 0 && at < matrix->rows &&
            (status = position_read(position_after(matrix->start, at * size), bytes, size,
                                    error)) == QUENCH_OK)
            gguf_unpack(matrix->type, bytes, row * matrix->columns, matrix->columns, to);
    }
    free(bytes);
    return status;
}

/* Their columns are in the file's order. */
static enum quench_status read_codes(const struct weight_source *source, int module,
                                     int64_t first_row, int64_t rows, struct code_rows to,
                                     struct quench_error *error)
{
    const struct gguf_source *file = source->context;
    const struct gguf_place *place = &file->places[module];
    for (int i = 0; i < 2 && place->tensors[i]; i++) {
        struct gguf_matrix matrix =
            gguf_matrix_of(source->model, &file->gguf.parts[place->tensors[i]->part],
                           place->tensors[i], place->slabs[i]);
        TRY(unpack_rows(&matrix, first_row, rows, to, error));
    }
    return QUENCH_OK;
}

/* Those of a tensor's elements from `first` on that belong to the module. */
static enum quench_status gather_module(const struct weight_source *source, int index,
                                        int64_t first, float *values, int64_t count,
                                        struct quench_error *error)
{
    const struct module *module = &source->model->modules[index];
    const struct tensor *tensor = &source->model->checkpoint.tensors[module->tensor];
    int64_t columns = module->about.columns, rows = module->about.rows;
    /* Weight (row, k) is element start + row * down + k * across of the range. */
    int64_t across = module->transposed ? tensor->shape[tensor->rank - 1] : 1;
    int64_t down = module->transposed ? 1 : columns, within = module->first_row % across;
    int64_t start = (module->first_row - within) * columns + within - first;
    if (start >= count || start + (rows - 1) * down + (columns - 1) * across < 0)
        return QUENCH_OK;
    int64_t top = module->transposed ? 0 : max64(-start, 0) / columns;
    int64_t end = min64(rows, divide_up(count - start, down));
    int64_t batch = min64(plain_batch_rows(columns), end - top);
    float *buffer = NEW(float, batch *columns);
    enum quench_status status = buffer ? QUENCH_OK : FAIL_MEMORY(error);
    for (; status == QUENCH_OK && top < end; top += batch) {
        int64_t height = min64(batch, end - top);
        status = weights_read_f32_rows(source, index, top, height, buffer, error);
        for (int64_t row = 0; row < height; row++)
            for (int64_t k = 0, at = start + (top + row) * down; k < columns; k++, at += across)
                if (at >= 0 && at < count)
                    values[at] = buffer[row * columns + k];
    }
    free(buffer);
    return status;
}

static enum quench_status read_floats(const struct weight_source *source, int tensor, int64_t first,
                                      float *values, int64_t count, struct quench_error *error)
{
    const struct quench_model *model = source->model;
    const struct tensor_use *use = &model->uses[tensor];
    for (int i = use->first_module, left = use->module_count; left; i++) {
        if (model->modules[i].tensor != tensor || model->modules[i].about.tied)
            continue;
        TRY(gather_module(source, i, first, values, count, error));
        left--;
    }
    if (use->module_count)
        return QUENCH_OK;
    const struct gguf_source *file = source->context;
    float *whole = NEW(float, tensor_elements(&model->checkpoint.tensors[tensor]));
    enum quench_status status =
        whole ? gguf_reader_format.read_vector(file->reader, tensor, whole, error)
              : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        memcpy(values, whole + first, (size_t)count * sizeof *whole);
    free(whole);
    return status;
}

/* ---- Finding the tensors ---- */

struct census {
    struct gguf_source *source;
    const struct quench_model *model;
    bool *read; /* for each of the file's tensors */
};

/* A file may join two modules, and older ones hold kv_b whole. */
static enum quench_status find_content(void *context, const struct content *content,
                                       struct quench_error *error)
{
    const struct census *census = context;
    const struct gguf *gguf = &census->source->gguf;
    const struct gguf_tensor *found = gguf_tensor(gguf, content->tensor.name);
    struct gguf_join join = {0};
    if (!found && content->module != NONE) {
        const struct quench_module *about = &census->model->modules[content->module].about;
        join = gguf_join_of(census->model, content->module);
        found = gguf_tensor(gguf, join.stem ? gguf_name(about->layer, join.stem, ".weight").text
                                            : gguf_module_name(about).text);
    }
    if (!found)
        return FAIL_INPUT(error, "%s has no %s: " GGUF_USE_ORIGINAL, census->model->source,
                          content->tensor.name);
    census->read[found - gguf->tensors] = true;
    for (int i = 0; i < content_slab_count(content); i++) {
        struct slab slab = content_slab(census->model, content, i);
        struct gguf_place *place = &census->source->places[slab.module];
        int64_t all = found->shape[1];
        if (join.stem)
            slab.start = i * all + (content->module == join.first ? 0 : all - slab.rows);
        int half = place->tensors[0] != NULL;
        place->tensors[half] = found;
        place->slabs[half] = slab;
    }
    return QUENCH_OK;
}

/* RoPE factors that change nothing, keys that no layer computes, and MTP layers that are not kept.
 */
static bool is_idle(const struct quench_model *model, const char *name)
{
    return strcmp(name, "rope_freqs.weight") == 0 ||
           (!gguf_family_of(model)->predicts && name_matches(name, "blk.*") &&
            strtol(name + strlen("blk."), NULL, 10) >= model->decoder->layer_count) ||
           (gguf_family_of(model)->shared_layers &&
            name_matches(name, "*.attn_[kv].weight *.attn_k_norm.weight"));
}

/* A tensor that nothing reads would change what the model computes. */
static enum quench_status find_tensors(struct census *census, struct quench_error *error)
{
    const struct quench_model *model = census->model;
    struct gguf_source *source = census->source;
    TRY(contents_visit(model, find_content, census, error));
    for (int64_t i = 0; i < source->gguf.tensor_count; i++)
        if (!census->read[i] && !is_idle(model, source->gguf.tensors[i].name))
            return FAIL_INPUT(error, "%s has %s, which quench's %s does not: " GGUF_USE_ORIGINAL,
                              model->source, source->gguf.tensors[i].name,
                              model->info.architecture);
    enum quench_status status =
        gguf_reader_format.open(model->source, model, &source->reader, error);
    struct quench_error cause = *error;
    char *shape = status == QUENCH_BAD_INPUT ? strstr(cause.message, "another shape than") : NULL;
    return shape ? FAIL_INPUT(error, "%.*sanother shape than its keys call for: download it again",
                              (int)(shape - cause.message), cause.message)
                 : status;
}

static enum quench_status list_stored(struct gguf_source *source, struct quench_error *error)
{
    struct gguf *gguf = &source->gguf;
    struct checkpoint *stored = &source->stored;
    struct tensor_list list = {0};
    for (int64_t i = 0; i < gguf->tensor_count; i++) {
        const struct gguf_tensor *own = &gguf->tensors[i];
        enum element type;
        bool floats = gguf_type_element(own->type, &type);
        struct tensor tensor = {own->name, floats ? element_tensor_type(type) : TENSOR_U8,
                                .shard = own->part, .offset = own->offset, own->bytes};
        for (int axis = own->rank; --axis > 0;)
            tensor.shape[tensor.rank++] = own->shape[axis];
        tensor.shape[tensor.rank++] = floats || !gguf_traits(own->type)
                                          ? own->shape[0]
                                          : gguf_row_bytes(own->type, own->shape[0]);
        tensor_list_add(&list, &tensor);
    }
    enum quench_status status = tensor_list_finish(&list, stored, error);
    tensor_list_free(&list);
    TRY(status);
    stored->shards = NEW(struct file, gguf->part_count);
    stored->hash = NEW(struct running_hash, 1);
    if (!stored->shards || !stored->hash)
        return FAIL_MEMORY(error);
    stored->hash->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    for (; stored->shard_count < gguf->part_count; stored->shard_count++)
        TRY(file_open(&stored->shards[stored->shard_count], gguf->parts[stored->shard_count].path,
                      FILE_READ, error));
    return QUENCH_OK;
}

static void describe(struct quench_model *model, struct gguf_source *source)
{
    int64_t weights[GGUF_TYPE_LIMIT] = {0};
    enum gguf_type most = GGUF_F32;
    for (int i = 0; i < model->info.module_count; i++) {
        struct module *module = &model->modules[i];
        const struct gguf_tensor *const *tensors = source->places[i].tensors;
        if (!tensors[0] && !module->about.tied)
            continue;
        if (module->about.tied)
            source->places[i] = source->places[model->decoder->embedding];
        enum gguf_type type = tensors[0]->type;
        weights[type] += module->about.tied ? 0 : module->about.rows * module->about.columns;
        most = weights[type] > weights[most] ? type : most;
        if (gguf_type_element(type, &(enum element){0}))
            continue;
        bool whole = !gguf_is_rotated(&source->gguf) && module->about.role != QUENCH_ROLE_KV_B &&
                     !gguf_is_column_half(&module->about) &&
                     (!tensors[1] || tensors[1]->type == type);
        struct source_scheme *scheme = &source->schemes[type][whole];
        *scheme = (struct source_scheme){"", *gguf_grid(type), 1, whole && gguf_unpacks(type)};
        stpcpy(scheme->name, gguf_traits(type)->name);
        module->about.source_scheme = scheme->name;
        module->source = scheme;
    }
    model->info.type = gguf_traits(most)->name;
    model->info.has_weights = true;
    model->info.tensor_count = source->stored.tensor_count;
    model->info.bytes = 0;
    for (int i = 0; i < source->stored.tensor_count; i++)
        model->info.bytes += source->stored.tensors[i].bytes;
    model->checkpoint.stored = &source->stored;
    for (int i = 0; i < model->checkpoint.tensor_count; i++)
        model->checkpoint.tensors[i].origin = NONE;
    model->table_bytes += source->gguf.table_bytes +
                          gguf_reader_format.table_bytes(source->reader) +
                          source->stored.table_bytes +
                          model->info.module_count * (int64_t)sizeof *source->places + 2 * MIB;
}

enum quench_status gguf_source_attach(struct gguf_source *source, struct quench_model *model,
                                      struct quench_error *error)
{
    struct census census = {source, model, NEW(bool, source->gguf.tensor_count)};
    source->places = NEW(struct gguf_place, model->info.module_count);
    enum quench_status status =
        census.read && source->places ? find_tensors(&census, error) : FAIL_MEMORY(error);
    free(census.read);
    TRY(status);
    TRY(list_stored(source, error));
    describe(model, source);
    model->weights = (struct weight_source){model, .context = source, read_rows, read_floats,
                                            .read_codes = read_codes};
    return QUENCH_OK;
}
