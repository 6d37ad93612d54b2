#include "engine/model/fingerprint.h"

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/observer.h"

enum { BLOCK = 4096, QUICK_BLOCKS = 16, READ_BYTES = 64 * BLOCK };

static uint64_t tensor_key(const struct tensor *tensor)
{
    uint64_t key = hash_string(hash_string(0, tensor->name), tensor_type_name(tensor->type));
    return hash_bytes(key, tensor->shape, tensor->rank * (int64_t)sizeof *tensor->shape);
}

enum quench_status checkpoint_hash_begin(const struct checkpoint *checkpoint,
                                         struct quench_error *error)
{
    struct running_hash *hash = checkpoint->hash;
    if (!hash->blocks) {
        hash->sum = 0;
        hash->blocks = NEW(uint32_t, checkpoint->tensor_count);
    }
    return hash->blocks ? QUENCH_OK : FAIL_MEMORY(error);
}

/* The tensor's bytes that are in the sum, rounded up to a block. */
static int64_t hashed_bytes(struct running_hash *hash, int tensor)
{
    pthread_mutex_lock(&hash->lock);
    int64_t blocks = hash->blocks[tensor];
    pthread_mutex_unlock(&hash->lock);
    return blocks * BLOCK;
}

/* Threads hash side by side. Of two that took the same blocks, the first counts. */
static void add_blocks(const struct checkpoint *checkpoint, int tensor, int64_t offset,
                       const char *bytes, int64_t count)
{
    struct running_hash *hash = checkpoint->hash;
    uint64_t key = tensor_key(&checkpoint->tensors[tensor]), sum = 0;
    uint32_t first = (uint32_t)(offset / BLOCK), block = first;
    for (int64_t at = 0; at < count; at += BLOCK)
        sum += hash_number(hash_bytes(0, bytes + at, min64(BLOCK, count - at)), key + block++);
    pthread_mutex_lock(&hash->lock);
    if (hash->blocks[tensor] == first) {
        hash->blocks[tensor] = block;
        hash->sum += sum;
    }
    pthread_mutex_unlock(&hash->lock);
}

enum quench_status checkpoint_hash_add(const struct checkpoint *checkpoint, int tensor,
                                       int64_t offset, const void *bytes, int64_t count,
                                       struct quench_error *error)
{
    if (!checkpoint->hash || !checkpoint->hash->blocks)
        return QUENCH_OK;
    const struct tensor *about = &checkpoint->tensors[tensor];
    int64_t end = offset + count, whole_end = end == about->bytes ? end : end / BLOCK * BLOCK;
    for (int64_t at; (at = hashed_bytes(checkpoint->hash, tensor)) < end;) {
        if (at >= offset && at < whole_end) {
            add_blocks(checkpoint, tensor, at, (const char *)bytes + (at - offset), whole_end - at);
            continue;
        }
        char more[4 * BLOCK]; /* a gap, or a block that was read only in part */
        int64_t wanted = min64(round_up(max64(offset - at, 1), BLOCK), sizeof more);
        int64_t size = min64(wanted, about->bytes - at);
        TRY(file_read(&checkpoint->shards[about->shard], about->offset + at, more, size, error));
        add_blocks(checkpoint, tensor, at, more, size);
    }
    return QUENCH_OK;
}

enum quench_status checkpoint_hash_extend(const struct checkpoint *checkpoint,
                                          const uint32_t *blocks,
                                          const struct quench_observer *observer,
                                          struct quench_error *error)
{
    char *buffer = NEW(char, READ_BYTES);
    enum quench_status status = buffer ? QUENCH_OK : FAIL_MEMORY(error);
    for (int i = 0; i < checkpoint->tensor_count; i++) {
        int64_t end =
            min64(checkpoint->tensors[i].bytes, blocks ? (int64_t)blocks[i] * BLOCK : INT64_MAX);
        for (int64_t at = (int64_t)checkpoint->hash->blocks[i] * BLOCK;
             status == QUENCH_OK && at < end; at += READ_BYTES) {
            status = checkpoint_read(checkpoint, i, at, buffer, min64(READ_BYTES, end - at), error);
            if (status == QUENCH_OK)
                status =
                    observer_tell(observer, "hashing weights", i, checkpoint->tensor_count, error);
        }
    }
    free(buffer);
    return status;
}

enum quench_status checkpoint_hash_finish(const struct checkpoint *checkpoint,
                                          const struct quench_observer *observer, uint64_t *hash,
                                          struct quench_error *error)
{
    TRY(checkpoint_hash_begin(checkpoint, error));
    TRY(checkpoint_hash_extend(checkpoint, NULL, observer, error));
    *hash = checkpoint->hash->sum;
    free(checkpoint->hash->blocks);
    checkpoint->hash->blocks = NULL;
    return QUENCH_OK;
}

enum quench_status checkpoint_quick_hash(const struct checkpoint *checkpoint, uint64_t *hash,
                                         struct quench_error *error)
{
    *hash = 0;
    for (int i = 0; i < checkpoint->tensor_count; i++)
        *hash = hash_number(*hash, tensor_key(&checkpoint->tensors[i]));
    for (int64_t i = 0; i < QUICK_BLOCKS && checkpoint->tensor_count; i++) {
        const struct tensor *tensor =
            &checkpoint->tensors[i * checkpoint->tensor_count / QUICK_BLOCKS];
        char block[BLOCK];
        int64_t size = min64(BLOCK, tensor->bytes);
        TRY(file_read(&checkpoint->shards[tensor->shard], tensor->offset, block, size, error));
        *hash = hash_bytes(*hash, block, size);
    }
    return QUENCH_OK;
}

void checkpoint_stamp(const struct checkpoint *checkpoint, struct stamp *stamp)
{
    for (int i = 0; i < checkpoint->shard_count; i++)
        stamp_add_file(stamp, &checkpoint->shards[i]);
}

enum quench_status config_hash(const json_t *config, bool ordered, uint64_t *hash,
                               struct quench_error *error)
{
    char *text = json_dumps(config, JSON_COMPACT | (ordered ? 0 : JSON_SORT_KEYS));
    if (!text)
        return FAIL_MEMORY(error);
    *hash = hash_string(*hash, text);
    free(text);
    return QUENCH_OK;
}
