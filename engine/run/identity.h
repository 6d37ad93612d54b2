/*
 * Which model a job works on, by content. The weights are hashed as the job reads them, unless the
 * database remembers their hash under the stamp of their files.
 */
#ifndef QUENCH_RUN_IDENTITY_H
#define QUENCH_RUN_IDENTITY_H

#include "engine/model/fingerprint.h"
#include "engine/store/store.h"

struct identity {
    struct quench_store *store;       /* without one, only identity_complete hashes */
    const struct quench_model *model; /* with any adapter merged */
    const struct file *imatrix;       /* optional; it is only watched for changes */

    struct stamp stamp;     /* of the shards, the adapter and the imatrix */
    uint64_t weights_stamp; /* of the shards alone, and their quick hash */
    uint64_t outline;       /* hash of config, adapter, and the weights' quick hash */
    uint64_t weights;       /* their hash; 0 until it is known */
};

/* Set the first three members before. */
enum quench_status identity_open(struct identity *identity, const struct quench_observer *observer,
                                 struct quench_error *error);
/* Reads whatever weights have not been hashed. No other thread may be reading the model. */
enum quench_status identity_complete(struct identity *identity,
                                     const struct quench_observer *observer,
                                     struct quench_error *error);
/* A run's source_fingerprint; 0 until the weights' hash is known. */
uint64_t identity_fingerprint(const struct identity *identity);
/* Whether its files are untouched since it was opened, so that all read from them is one model. */
bool identity_is_current(const struct identity *identity);

/* Records with the run what has been read so far. If it is not *current, nothing is recorded. */
enum quench_status identity_save(const struct identity *identity, int64_t run, bool *current,
                                 struct quench_error *error);

enum identity_match { IDENTITY_UNRECORDED, IDENTITY_SAME, IDENTITY_DIFFERS };

/* Compares all that the run had read with the model, and goes on hashing from there. */
enum quench_status identity_resume(struct identity *identity, int64_t run,
                                   const struct quench_observer *observer,
                                   enum identity_match *match, struct quench_error *error);

#endif
