/* A shard is 8 bytes giving the header's length, the header in JSON, and the data. */
#include "engine/model/safetensors.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/wrong_file.h"
#include "engine/model/fingerprint.h"
#include "engine/model/footprint.h"
#include "engine/model/shards.h"
#include "engine/model/tensor_list.h"

#define FETCH_AGAIN "download the file again"

enum { LENGTH_BYTES = 8 };

struct span {
    int64_t begin, end;
    const char *name;
};

struct opening {
    struct checkpoint *checkpoint;
    struct shard_list shards;
    struct tensor_list tensors;
    bool headers_only;
    int64_t header_bytes; /* RAM taken by the largest header */
};

static enum quench_status read_header_length(const struct file *file, int64_t *length,
                                             struct quench_error *error)
{
    char start[WRONG_FILE_BYTES + 1] = {0};
    int64_t size = file_size(file);
    TRY(file_read(file, 0, start, min64(size, sizeof start - 1), error));
    memcpy(length, start, LENGTH_BYTES);
    if (size > LENGTH_BYTES && (*length < 2 || *length > LONGEST_HEADER)) {
        TRY(wrong_file_refuse(file->path, start, error));
        return FAIL_INPUT(error, "%s is not a safetensors file, or is damaged: " FETCH_AGAIN,
                          file->path);
    }
    if (size <= LENGTH_BYTES || *length > size - LENGTH_BYTES)
        return FAIL_INPUT(error, "%s is truncated: it ends inside its header; " FETCH_AGAIN,
                          file->path);
    return QUENCH_OK;
}

static enum quench_status read_header(const struct file *file, int64_t length, json_t **header,
                                      struct quench_error *error)
{
    char *text = NEW(char, length);
    if (!text)
        return FAIL_MEMORY(error);
    json_error_t fault;
    enum quench_status status = file_read(file, LENGTH_BYTES, text, length, error);
    if (status == QUENCH_OK && (status = json_check_size(text, length, error)) != QUENCH_OK)
        error_prefix(error, "%s has a damaged header", file->path);
    if (status == QUENCH_OK) {
        *header = json_loadb(text, (size_t)length, JSON_REJECT_DUPLICATES, &fault);
        if (!json_is_object(*header))
            status = FAIL_INPUT(error, "%s has a damaged header (%s): " FETCH_AGAIN, file->path,
                                *header ? "not a JSON object" : fault.text);
    }
    free(text);
    return status;
}

/* False unless `array` holds at most `capacity` whole numbers, none negative. */
static bool parse_counts(const json_t *array, int64_t *counts, size_t capacity)
{
    size_t i;
    json_t *item;
    if (!json_is_array(array) || json_array_size(array) > capacity)
        return false;
    json_array_foreach(array, i, item)
    {
        counts[i] = json_is_integer(item) ? json_integer_value(item) : -1;
        if (counts[i] < 0)
            return false;
    }
    return true;
}

/* Leaves tensor->offset relative to the start of the data. */
static enum quench_status parse_entry(const json_t *entry, struct tensor *tensor,
                                      struct quench_error *error)
{
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    int64_t ends[2] = {-1, -1};
    if (strlen(tensor->name) > LONGEST_TENSOR_NAME)
        return FAIL_INPUT(error, "its name is over %d bytes long", LONGEST_TENSOR_NAME);
    if (json_array_size(shape) > TENSOR_MAX_RANK)
        return FAIL_INPUT(error, "it has over %d dimensions", TENSOR_MAX_RANK);
    if (!type || !parse_counts(shape, tensor->shape, TENSOR_MAX_RANK) ||
        !parse_counts(json_object_get(entry, "data_offsets"), ends, 2) || ends[1] < ends[0] ||
        ends[1] < 0)
        return FAIL_INPUT(error, "its dtype, shape or data_offsets is damaged; " FETCH_AGAIN);
    while (tensor->type < TENSOR_TYPE_COUNT && strcmp(type, tensor_type_name(tensor->type)) != 0)
        tensor->type++;
    if (tensor->type == TENSOR_TYPE_COUNT)
        return FAIL_INPUT(error, "quench does not read the type %s; use a 16-bit checkpoint", type);
    tensor->rank = (int)json_array_size(shape);
    tensor->offset = ends[0];
    if (!tensor_measure(tensor) || tensor->bytes != ends[1] - ends[0])
        return FAIL_INPUT(error, "its shape does not match its %" PRId64 " bytes; " FETCH_AGAIN,
                          ends[1] - ends[0]);
    return QUENCH_OK;
}

static int by_position(const void *a, const void *b)
{
    const struct span *left = a, *right = b;
    return (left->begin > right->begin) - (left->begin < right->begin);
}

static enum quench_status check_spans(const struct file *file, int64_t data_bytes,
                                      struct span *spans, int64_t count, struct quench_error *error)
{
    qsort(spans, (size_t)count, sizeof *spans, by_position);
    for (int64_t i = 1; i < count; i++) {
        if (spans[i].begin < spans[i - 1].end)
            return FAIL_INPUT(error, "%s is damaged: %s and %s overlap; " FETCH_AGAIN, file->path,
                              spans[i - 1].name, spans[i].name);
    }
    if (count && spans[count - 1].end > data_bytes)
        return FAIL_INPUT(error, "%s is truncated: its last %s are missing; " FETCH_AGAIN,
                          file->path, quench_format_size(spans[count - 1].end - data_bytes).text);
    return QUENCH_OK;
}

/* `spans` has room for every entry of the header. */
static enum quench_status add_tensors(struct opening *opening, const char *shard_name,
                                      json_t *header, int64_t data_start, struct span *spans,
                                      struct quench_error *error)
{
    int shard = opening->checkpoint->shard_count - 1;
    const struct file *file = &opening->checkpoint->shards[shard];
    int64_t count = 0,
            data_bytes = opening->headers_only ? INT64_MAX / 2 : file_size(file) - data_start;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry)
    {
        struct tensor tensor = {.name = name, .shard = opening->headers_only ? -1 : shard};
        if (strcmp(name, "__metadata__") == 0)
            continue;
        if (parse_entry(entry, &tensor, error) != QUENCH_OK) {
            error_prefix(error, "%s, tensor %.200s", file->path, name);
            return QUENCH_BAD_INPUT;
        }
        if (tensor.bytes)
            spans[count++] = (struct span){tensor.offset, tensor.offset + tensor.bytes, name};
        tensor.offset = data_start + min64(tensor.offset, data_bytes);
        /* Of copies in several shards, the index says which counts. */
        const char *home = json_string_value(json_object_get(opening->shards.weight_map, name));
        if (!home || strcmp(home, shard_name) == 0)
            tensor_list_add(&opening->tensors, &tensor);
    }
    return check_spans(file, data_bytes, spans, count, error);
}

static enum quench_status open_shard_file(struct checkpoint *checkpoint, const char *folder,
                                          const char *name, struct quench_error *error)
{
    char *path = string_format("%s/%s", folder, name);
    if (!path)
        return FAIL_MEMORY(error);
    enum quench_status status =
        path_exists(path)
            ? file_open(&checkpoint->shards[checkpoint->shard_count++], path, FILE_READ, error)
            : FAIL_INPUT(error, "shard %s is missing, though the index lists it: download it",
                         path);
    checkpoint->table_bytes += (int64_t)(sizeof(struct file) + strlen(path)) + 32;
    free(path);
    return status;
}

static enum quench_status add_shard(struct opening *opening, const char *folder, const char *name,
                                    struct quench_error *error)
{
    struct checkpoint *checkpoint = opening->checkpoint;
    const struct file *file = &checkpoint->shards[checkpoint->shard_count];
    int64_t length;
    TRY(open_shard_file(checkpoint, folder, name, error));
    TRY(read_header_length(file, &length, error));
    json_t *header = NULL;
    enum quench_status status = read_header(file, length, &header, error);
    struct span *spans = NEW(struct span, (int64_t)json_object_size(header));
    if (status == QUENCH_OK)
        status = spans ? add_tensors(opening, name, header, LENGTH_BYTES + length, spans, error)
                       : FAIL_MEMORY(error);
    opening->header_bytes = max64(opening->header_bytes, json_footprint(header) + length);
    free(spans);
    json_decref(header);
    return status;
}

static enum quench_status check_names(const struct opening *opening, const char *folder,
                                      struct quench_error *error)
{
    const struct checkpoint *checkpoint = opening->checkpoint;
    for (int i = 1; i < checkpoint->tensor_count; i++) {
        const struct tensor *a = &checkpoint->tensors[i - 1], *b = a + 1;
        if (strcmp(a->name, b->name) == 0)
            return FAIL_INPUT(error, "%s is in two shards of %s: remove the one that is stale",
                              a->name, folder);
    }
    const char *name;
    json_t *shard;
    json_object_foreach(opening->shards.weight_map, name, shard)
    {
        if (checkpoint_find(checkpoint, name) < 0)
            return FAIL_INPUT(error,
                              "%s/%s lacks %s, which the index puts there: download both again",
                              folder, json_string_value(shard), name);
    }
    return QUENCH_OK;
}

static enum quench_status read_shards(struct opening *opening, const char *folder,
                                      struct quench_error *error)
{
    struct checkpoint *checkpoint = opening->checkpoint;
    int64_t count = (int64_t)json_object_size(opening->shards.names);
    if (!count) {
        TRY(shards_refuse_foreign(folder, error));
        return FAIL_INPUT(error, "%s has no weights: download its safetensors files", folder);
    }
    checkpoint->shards = NEW(struct file, count);
    checkpoint->hash = NEW(struct running_hash, 1);
    if (!checkpoint->shards || !checkpoint->hash)
        return FAIL_MEMORY(error);
    checkpoint->hash->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    const char *name;
    json_t *unused;
    json_object_foreach(opening->shards.names, name, unused)
        TRY(add_shard(opening, folder, name, error));
    TRY(tensor_list_finish(&opening->tensors, checkpoint, error));
    checkpoint->opening_bytes += opening->shards.parse_bytes + opening->header_bytes;
    return check_names(opening, folder, error);
}

static enum quench_status open_shards(const char *folder, const char *only, bool headers_only,
                                      struct checkpoint *checkpoint, struct quench_error *error)
{
    struct opening opening = {.checkpoint = checkpoint, .headers_only = headers_only};
    *checkpoint = (struct checkpoint){0};
    TRY(only ? shard_list_of_one(only, &opening.shards, error)
             : shard_list_open(folder, &opening.shards, error));
    enum quench_status status = read_shards(&opening, folder, error);
    shard_list_close(&opening.shards);
    tensor_list_free(&opening.tensors);
    if (status != QUENCH_OK)
        checkpoint_close(checkpoint);
    return status;
}

enum quench_status checkpoint_open(const char *folder, struct checkpoint *checkpoint,
                                   struct quench_error *error)
{
    return open_shards(folder, NULL, false, checkpoint, error);
}

enum quench_status checkpoint_open_headers(const char *folder, struct checkpoint *checkpoint,
                                           struct quench_error *error)
{
    return open_shards(folder, NULL, true, checkpoint, error);
}

enum quench_status checkpoint_open_file(const char *folder, const char *name,
                                        struct checkpoint *checkpoint, struct quench_error *error)
{
    return open_shards(folder, name, false, checkpoint, error);
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    for (int shard = 0; shard < checkpoint->shard_count; shard++)
        file_close(&checkpoint->shards[shard]);
    if (checkpoint->hash)
        free(checkpoint->hash->blocks);
    free(checkpoint->hash);
    free(checkpoint->shards);
    free(checkpoint->tensors);
    free(checkpoint->names);
    *checkpoint = (struct checkpoint){0};
}
