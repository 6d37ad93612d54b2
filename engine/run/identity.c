#include "engine/run/identity.h"

#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/model/adapter.h"

static struct stamp take_stamp(const struct identity *identity)
{
    struct stamp stamp = {0};
    checkpoint_stamp(checkpoint_stored(&identity->model->checkpoint), &stamp);
    if (identity->model->adapter)
        checkpoint_stamp(&identity->model->adapter->checkpoint, &stamp);
    if (identity->imatrix)
        stamp_add_file(&stamp, identity->imatrix);
    return stamp;
}

bool identity_is_current(const struct identity *identity)
{
    return stamp_hash(take_stamp(identity)) == stamp_hash(identity->stamp);
}

/* The quick hash tells apart what stamps cannot: disk images, whose every ctime may be 0. */
static enum quench_status recall(const struct identity *identity,
                                 const struct checkpoint *checkpoint, uint64_t *quick,
                                 uint64_t *key, uint64_t *hash, struct quench_error *error)
{
    struct stamp stamp = {0};
    checkpoint_stamp(checkpoint, &stamp);
    TRY(checkpoint_quick_hash(checkpoint, quick, error));
    *key = hash_number(stamp_hash(stamp), *quick);
    *hash = 0;
    return identity->store ? store_recall_hash(identity->store, *key, hash, error) : QUENCH_OK;
}

static enum quench_status finish(const struct identity *identity,
                                 const struct checkpoint *checkpoint, uint64_t key, uint64_t *hash,
                                 const struct quench_observer *observer, struct quench_error *error)
{
    if (*hash)
        return QUENCH_OK;
    TRY(checkpoint_hash_finish(checkpoint, observer, hash, error));
    return identity->store && identity_is_current(identity)
               ? store_remember_hash(identity->store, key, *hash, error)
               : QUENCH_OK;
}

enum quench_status identity_open(struct identity *identity, const struct quench_observer *observer,
                                 struct quench_error *error)
{
    const struct quench_model *model = identity->model;
    identity->stamp = take_stamp(identity);
    stamp_settle(identity->stamp);
    TRY(recall(identity, checkpoint_stored(&model->checkpoint), &identity->outline,
               &identity->weights_stamp, &identity->weights, error));
    TRY(config_hash(model->config, false, &identity->outline, error));
    if (model->adapter) {
        uint64_t quick, key, hash;
        TRY(recall(identity, &model->adapter->checkpoint, &quick, &key, &hash, error));
        TRY(finish(identity, &model->adapter->checkpoint, key, &hash, observer, error));
        identity->outline = hash_number(identity->outline, hash);
        /* The order of an adapter's patterns matters. */
        TRY(config_hash(model->adapter->config, true, &identity->outline, error));
    }
    bool as_read = identity->store && !identity->weights;
    return as_read ? checkpoint_hash_begin(checkpoint_stored(&model->checkpoint), error)
                   : QUENCH_OK;
}

enum quench_status identity_complete(struct identity *identity,
                                     const struct quench_observer *observer,
                                     struct quench_error *error)
{
    return finish(identity, checkpoint_stored(&identity->model->checkpoint),
                  identity->weights_stamp, &identity->weights, observer, error);
}

uint64_t identity_fingerprint(const struct identity *identity)
{
    return identity->weights ? hash_number(identity->outline, identity->weights) : 0;
}

/* The lock keeps out any block that was read after the stamps were found unchanged. */
enum quench_status identity_save(const struct identity *identity, int64_t run, bool *current,
                                 struct quench_error *error)
{
    const struct checkpoint *checkpoint = checkpoint_stored(&identity->model->checkpoint);
    struct running_hash *hash = checkpoint->hash;
    pthread_mutex_lock(&hash->lock);
    *current = identity_is_current(identity);
    struct source_record record = {identity->outline, identity->weights_stamp,
                                   identity->weights ? identity->weights : hash->sum, hash->blocks,
                                   identity->weights ? 0 : checkpoint->tensor_count};
    enum quench_status status =
        *current ? store_put_source(identity->store, run, &record, error) : QUENCH_OK;
    pthread_mutex_unlock(&hash->lock);
    return status;
}

static enum quench_status compare(struct identity *identity, const struct source_record *record,
                                  const struct quench_observer *observer, bool *same,
                                  struct quench_error *error)
{
    const struct checkpoint *checkpoint = checkpoint_stored(&identity->model->checkpoint);
    struct running_hash *hash = checkpoint->hash;
    if (record->outline != identity->outline)
        return QUENCH_OK;
    if (!record->count) {
        TRY(identity_complete(identity, observer, error));
        *same = identity->weights == record->sum;
        return QUENCH_OK;
    }
    TRY(checkpoint_hash_begin(checkpoint, error));
    if (record->stamp == identity->weights_stamp) {
        memcpy(hash->blocks, record->blocks, (size_t)record->count * sizeof *hash->blocks);
        hash->sum = record->sum;
    }
    TRY(checkpoint_hash_extend(checkpoint, record->blocks, observer, error));
    *same = hash->sum == record->sum;
    return QUENCH_OK;
}

enum quench_status identity_resume(struct identity *identity, int64_t run,
                                   const struct quench_observer *observer,
                                   enum identity_match *match, struct quench_error *error)
{
    int count = checkpoint_stored(&identity->model->checkpoint)->tensor_count;
    struct source_record record = {.blocks = NEW(uint32_t, count), .count = count};
    bool same = false;
    enum quench_status status =
        record.blocks ? store_get_source(identity->store, run, &record, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = compare(identity, &record, observer, &same, error);
    *match = !record.outline ? IDENTITY_UNRECORDED : same ? IDENTITY_SAME : IDENTITY_DIFFERS;
    free(record.blocks);
    return status;
}
