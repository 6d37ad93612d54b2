/*
 * Which stored probe serves a model and a recipe: by the contents of the weights, config,
 * tokenizer, adapter and calibration text. Methods, schemes and the seed play no part.
 */
#ifndef QUENCH_RUN_PROBE_KEY_H
#define QUENCH_RUN_PROBE_KEY_H

#include "engine/run/identity.h"

struct probe_key {
    struct identity identity; /* of the model without any adapter */
    const struct quench_recipe *recipe;
    uint64_t stamp; /* of all those files */
    uint64_t files; /* hash of all but the weights and config */
};

/* Hashes all but the weights, which are hashed from now on as they are read. */
enum quench_status probe_key_open(struct probe_key *key, struct quench_store *store,
                                  const struct quench_model *model,
                                  const struct quench_recipe *recipe,
                                  const struct quench_observer *observer,
                                  struct quench_error *error);
/* Reads the rest of the weights, and fails if any of the files has been touched meanwhile. */
enum quench_status probe_key_finish(struct probe_key *key, const struct quench_observer *observer,
                                    uint64_t *value, struct quench_error *error);

/* A key is remembered under *hash, which costs a few stat calls and 64 KiB of reading. */
enum quench_status probe_key_stamp(const struct quench_model *model,
                                   const struct quench_recipe *recipe, struct stamp *stamp,
                                   uint64_t *hash, struct quench_error *error);

#endif
