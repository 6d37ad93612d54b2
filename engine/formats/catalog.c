#include "engine/formats/catalog.h"

#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/matrix.h"
#include "engine/formats/mlc/tensors.h"
#include "engine/formats/mlx/container.h"
#include "engine/model/adapter.h"

static enum quench_status open_safetensors(struct checkpoint *checkpoint, const char *path,
                                           struct quench_error *error)
{
    if (folder_has(path, ADAPTER_WEIGHTS) && !folder_has(path, "config.json"))
        return checkpoint_open_file(path, ADAPTER_WEIGHTS, checkpoint, error);
    if (path_is_folder(path))
        return checkpoint_open(path, checkpoint, error);
    char *folder = path_parent(path);
    enum quench_status status =
        folder ? checkpoint_open_file(folder, path_name(path), checkpoint, error)
               : FAIL_MEMORY(error);
    free(folder);
    return status;
}

enum quench_status catalog_open(struct catalog *catalog, const char *path,
                                struct quench_error *error)
{
    enum quench_status status;
    *catalog = (struct catalog){0};
    if (gguf_recognise(path)) {
        catalog->kind = CATALOG_GGUF;
        status = gguf_open(&catalog->gguf, path, error);
        if (status == QUENCH_OK)
            status = gguf_rotation_open(&catalog->rotation, &catalog->gguf, error);
    } else if (mlc_index_name(path)) {
        catalog->kind = CATALOG_MLC;
        status = mlc_tensors_open(path, &catalog->checkpoint, error);
    } else {
        catalog->kind = mlx_reader_format.recognises(path) ? CATALOG_MLX : CATALOG_SAFETENSORS;
        status = open_safetensors(&catalog->checkpoint, path, error);
    }
    catalog->count = (int)catalog->gguf.tensor_count + catalog->checkpoint.tensor_count;
    if (status != QUENCH_OK)
        catalog_close(catalog);
    return status;
}

void catalog_close(struct catalog *catalog)
{
    gguf_close(&catalog->gguf);
    gguf_rotation_close(&catalog->rotation);
    checkpoint_close(&catalog->checkpoint);
    *catalog = (struct catalog){0};
}

struct catalog_entry catalog_at(const struct catalog *catalog, int index)
{
    if (catalog->kind == CATALOG_GGUF) {
        const struct gguf_tensor *tensor = &catalog->gguf.tensors[index];
        const struct gguf_traits *traits = gguf_traits(tensor->type);
        return (struct catalog_entry){tensor->name,
                                      traits ? traits->name : "unknown",
                                      GGUF_MAX_RANK,
                                      tensor->shape,
                                      gguf_tensor_elements(tensor),
                                      tensor->bytes,
                                      {&catalog->gguf.parts[tensor->part], tensor->offset},
                                      .floats = traits && traits->supported};
    }
    const struct tensor *tensor = &catalog->checkpoint.tensors[index];
    return (struct catalog_entry){tensor->name,
                                  tensor_type_name(tensor->type),
                                  tensor->rank,
                                  tensor->shape,
                                  tensor_elements(tensor),
                                  tensor->bytes,
                                  {&catalog->checkpoint.shards[tensor->shard], tensor->offset},
                                  tensor_type_is_float(tensor->type)};
}

int catalog_seek(const struct catalog *catalog, const char *name)
{
    int low = 0;
    for (int high = catalog->count; low < high;) {
        int middle = (low + high) / 2;
        if (strcmp(catalog_at(catalog, middle).name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

enum quench_status catalog_read(const struct catalog *catalog, int index, int64_t first,
                                float *values, int64_t count, struct quench_error *error)
{
    if (catalog->kind != CATALOG_GGUF)
        return checkpoint_read_floats(&catalog->checkpoint, index, first, values, count, error);
    const struct gguf_tensor *tensor = &catalog->gguf.tensors[index];
    TRY(gguf_read_floats(catalog_at(catalog, index).start, tensor->type, tensor->shape[0], first,
                         values, count, error));
    int64_t size = tensor->shape[0] * tensor->shape[1];
    for (int64_t at = first, end; at < first + count; at = end) {
        end = min64((at / size + 1) * size, first + count);
        TRY(gguf_apply_scale(gguf_scale_of(&catalog->gguf, tensor, at / size), values + at - first,
                             end - at, error));
    }
    hadamard_undo(gguf_rotation_of(&catalog->rotation, &catalog->gguf, tensor), first, values,
                  count);
    return QUENCH_OK;
}
