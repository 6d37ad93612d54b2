#include "engine/formats/mlc/index.h"

#include <md5.h>
#include <stdlib.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/base/observer.h"
#include "engine/base/string.h"
#include "engine/formats/mlc/container.h"
#include "engine/formats/mlc/shards.h"

enum { BUFFER_BYTES = 1 << 20 };

struct indexer {
    const struct output *output;
    const struct quench_observer *observer;
    struct layout_totals totals;
    int64_t done; /* bytes summed */
    uint8_t *buffer;
    json_t *shards;
};

static enum quench_status add_shard(struct indexer *indexer, int shard, struct quench_error *error)
{
    const struct layout_file *planned = &indexer->output->layout.files[shard];
    const struct quench_observer *observer = indexer->observer;
    MD5_CTX md5;
    MD5Init(&md5);
    for (int64_t at = 0; at < planned->bytes; at += BUFFER_BYTES) {
        int64_t count = min64(BUFFER_BYTES, planned->bytes - at);
        TRY(file_read(&indexer->output->files[shard], at, indexer->buffer, count, error));
        MD5Update(&md5, indexer->buffer, (size_t)count);
        indexer->done += count;
        TRY(observer_tell(observer, "summing the shards", indexer->done,
                          indexer->totals.tensor_bytes, error));
    }
    char sum[MD5_DIGEST_STRING_LENGTH];
    json_t *record =
        json_pack("{s:s, s:s, s:I, s:[], s:s}", "dataPath", planned->name, "format", "raw-shard",
                  "nbytes", (json_int_t)planned->bytes, "records", "md5sum", MD5End(&md5, sum));
    return json_array_append_new(indexer->shards, record) == 0 ? QUENCH_OK : FAIL_MEMORY(error);
}

/* "raw" keeps f32 values whole, where MLC's converter cuts them to bf16. */
static json_t *tensor_record(const struct mlc_walk *walk, int index)
{
    const struct stored_tensor *tensor = &walk->tensors[index];
    json_t *shape = json_array();
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (json_array_append_new(shape, json_integer(tensor->shape[axis])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s+, s:o, s:s, s:s, s:I, s:I}", "name", walk->parameter.name,
                     tensor->suffix, "shape", shape, "dtype", mlc_type_name(tensor->type), "format",
                     "raw", "nbytes", (json_int_t)tensor->bytes, "byteOffset",
                     (json_int_t)walk->offsets[index]);
}

static enum quench_status list_shards(struct indexer *indexer, struct quench_error *error)
{
    for (int i = 0; i < indexer->output->layout.file_count; i++)
        TRY(add_shard(indexer, i, error));
    for (struct mlc_walk walk = {.qconfig = indexer->output->qconfig}; mlc_walk_next(&walk);) {
        json_t *records =
            json_object_get(json_array_get(indexer->shards, (size_t)walk.shard), "records");
        for (int i = 0; i < walk.tensor_count; i++)
            if (json_array_append_new(records, tensor_record(&walk, i)) != 0)
                return FAIL_MEMORY(error);
    }
    return QUENCH_OK;
}

static enum quench_status save(const struct indexer *indexer, struct quench_error *error)
{
    static const char *const names[] = {MLC_INDEX, MLC_OLD_INDEX};
    const struct layout_totals *totals = &indexer->totals;
    double bytes = (double)totals->tensor_bytes;
    json_t *index = json_pack("{s:{s:I, s:f, s:f}, s:O}", "metadata", "ParamSize",
                              (json_int_t)totals->tensor_count, "ParamBytes", bytes, "BitsPerParam",
                              8 * bytes / (double)totals->parameters, "records", indexer->shards);
    enum quench_status status = QUENCH_OK;
    for (int i = 0; i < COUNT_OF(names) && status == QUENCH_OK; i++) {
        char *path = string_format("%s/%s", indexer->output->folder, names[i]);
        status = index && path ? json_file_save(path, index, error) : FAIL_MEMORY(error);
        free(path);
    }
    json_decref(index);
    return status;
}

enum quench_status mlc_index_write(const struct output *output,
                                   const struct quench_observer *observer,
                                   struct quench_error *error)
{
    struct indexer indexer = {.output = output,
                              .observer = observer,
                              .totals = mlc_measure(output->qconfig),
                              .buffer = malloc(BUFFER_BYTES),
                              .shards = json_array()};
    enum quench_status status =
        indexer.buffer && indexer.shards ? list_shards(&indexer, error) : FAIL_MEMORY(error);
    free(indexer.buffer);
    if (status == QUENCH_OK)
        status = save(&indexer, error);
    json_decref(indexer.shards);
    return status;
}
