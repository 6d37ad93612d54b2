#include "engine/formats/mlc/tensors.h"

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/mlc/container.h"
#include "engine/model/tensor_list.h"

const char *mlc_index_name(const char *folder)
{
    return folder_has(folder, MLC_INDEX)       ? MLC_INDEX
           : folder_has(folder, MLC_OLD_INDEX) ? MLC_OLD_INDEX
                                               : NULL;
}

/* One of a type that quench's modes do not have is a row of bytes. */
static struct tensor describe(const json_t *record)
{
    const json_t *shape = json_object_get(record, "shape");
    struct tensor tensor = {.rank = (int)min64((int64_t)json_array_size(shape), TENSOR_MAX_RANK)};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = json_integer_value(json_array_get(shape, (size_t)axis));
    if (json_says(record, "dtype", "float32"))
        tensor.type = json_says(record, "format", "f32-to-bf16") ? TENSOR_BF16 : TENSOR_F32;
    else if (json_says(record, "dtype", "float16"))
        tensor.type = TENSOR_F16;
    else if (json_says(record, "dtype", "uint32"))
        tensor.type = TENSOR_U32;
    else
        tensor = (struct tensor){
            .type = TENSOR_U8, .rank = 1, .shape = {json_whole(record, "nbytes", -1)}};
    tensor.name = json_string_value(json_object_get(record, "name"));
    tensor.offset = json_whole(record, "byteOffset", -1);
    return tensor;
}

static enum quench_status add_shard(struct tensor_list *list, struct checkpoint *checkpoint,
                                    const char *folder, const json_t *shard,
                                    struct quench_error *error)
{
    const char *name = json_string_value(json_object_get(shard, "dataPath"));
    if (!name || !is_inner_path(name) || !json_says(shard, "format", "raw-shard"))
        return FAIL_INPUT(error,
                          "%s is damaged: its index lists a shard that is no raw-shard file "
                          "of this folder",
                          folder);
    char *path = string_format("%s/%s", folder, name);
    struct file *file = &checkpoint->shards[checkpoint->shard_count++];
    enum quench_status status = path ? file_open(file, path, FILE_READ, error) : FAIL_MEMORY(error);
    free(path);
    TRY(status);
    const json_t *records = json_object_get(shard, "records"), *record;
    for (size_t i = 0; (record = json_array_get(records, i)); i++) {
        struct tensor tensor = describe(record);
        tensor.shard = checkpoint->shard_count - 1;
        if (!tensor.name || !tensor_measure(&tensor) || tensor.offset < 0 ||
            tensor.bytes != json_whole(record, "nbytes", -1) ||
            tensor.offset > file_size(file) - tensor.bytes)
            return FAIL_INPUT(error, "%s is damaged: it does not hold all of %.200s", file->path,
                              tensor.name ? tensor.name : "a tensor");
        tensor_list_add(list, &tensor);
    }
    return QUENCH_OK;
}

enum quench_status mlc_tensors_open(const char *folder, struct checkpoint *checkpoint,
                                    struct quench_error *error)
{
    enum { RAM_PER_RECORD = 2048 }; /* as a tree, which is freed but may stay resident */
    const char *name = mlc_index_name(folder);
    json_t *index;
    *checkpoint = (struct checkpoint){0};
    TRY(folder_load_json(folder, name ? name : MLC_INDEX, &index, error));
    struct tensor_list list = {0};
    const json_t *shards = json_object_get(index, "records");
    checkpoint->shards = NEW(struct file, (int64_t)json_array_size(shards));
    enum quench_status status = checkpoint->shards ? QUENCH_OK : FAIL_MEMORY(error);
    for (size_t i = 0; status == QUENCH_OK && i < json_array_size(shards); i++)
        status = add_shard(&list, checkpoint, folder, json_array_get(shards, i), error);
    if (status == QUENCH_OK)
        status = tensor_list_finish(&list, checkpoint, error);
    checkpoint->table_bytes += checkpoint->tensor_count * (int64_t)RAM_PER_RECORD;
    tensor_list_free(&list);
    json_decref(index);
    if (status != QUENCH_OK)
        checkpoint_close(checkpoint);
    return status;
}
