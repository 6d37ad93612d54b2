/*
 * The content hash of a checkpoint: the sum of XXH3 over each 4 KiB block of each tensor, keyed by
 * the tensor's name, type and shape and the block's number. So it does not depend on the sharding,
 * and checkpoint_read can add to it in whatever order the tensors are read. Hashes are stored, so
 * none of the arithmetic here may change.
 */
#ifndef QUENCH_MODEL_FINGERPRINT_H
#define QUENCH_MODEL_FINGERPRINT_H

#include <pthread.h>

#include "engine/base/stamp.h"
#include "engine/model/model.h"

struct running_hash {
    pthread_mutex_t lock;
    uint64_t sum;
    uint32_t *blocks; /* [tensors]: how many leading blocks are in the sum; NULL while it is off */
};

/* RAM for `blocks`, and for the copies that pass through the run database. */
enum { RUNNING_HASH_BYTES_PER_TENSOR = 12 };

/* These three need the checkpoint to themselves. From the first on, all that is read is hashed. */
enum quench_status checkpoint_hash_begin(const struct checkpoint *checkpoint,
                                         struct quench_error *error);
/* Reads on until each tensor has that many blocks in the sum; with NULL, all of them. */
enum quench_status checkpoint_hash_extend(const struct checkpoint *checkpoint,
                                          const uint32_t *blocks,
                                          const struct quench_observer *observer,
                                          struct quench_error *error);
/* Reads what has not been hashed, which is everything if hashing is off, and turns it off. */
enum quench_status checkpoint_hash_finish(const struct checkpoint *checkpoint,
                                          const struct quench_observer *observer, uint64_t *hash,
                                          struct quench_error *error);
/* For checkpoint_read: these bytes have been read. Any gap before them is read here. */
enum quench_status checkpoint_hash_add(const struct checkpoint *checkpoint, int tensor,
                                       int64_t offset, const void *bytes, int64_t count,
                                       struct quench_error *error);

/* Of the tensor table and 16 blocks. Unequal ones prove at once that two checkpoints differ. */
enum quench_status checkpoint_quick_hash(const struct checkpoint *checkpoint, uint64_t *hash,
                                         struct quench_error *error);
void checkpoint_stamp(const struct checkpoint *checkpoint, struct stamp *stamp);
/* Folds a config's values into *hash, and with `ordered` the order of its keys too. */
enum quench_status config_hash(const json_t *config, bool ordered, uint64_t *hash,
                               struct quench_error *error);

#endif
