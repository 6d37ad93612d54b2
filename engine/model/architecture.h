/* A family's row and one config.json, worked out into a decoder and bound to a checkpoint. */
#ifndef QUENCH_MODEL_ARCHITECTURE_H
#define QUENCH_MODEL_ARCHITECTURE_H

#include "engine/model/model.h"
#include "engine/model/settings.h"

enum { MOST_LAYERS = 4096, MOST_EXPERTS = 1 << 16, WEIGHT_NAME_SIZE = 640 };

struct architecture {
    const struct family *family;
    struct settings settings; /* every failure sticks here */
    struct decoder *decoder;
    int64_t decoder_bytes, sublayer_capacity;

    enum element float_type;
    bool tied;
    int prediction_layers;

    /* Numbers of states, once a block has asked for them. Keys and values: [windowed][k, v]. */
    int embedding_state, expert_sums_state, mask_state, shared_states[2][2];
    int entry_state, index_key_state, candidate_state, depth_state, lagged_states[2];
    int64_t entry_ratio, candidate_ratio; /* of the entries in those states */
};

/* Call architecture_close whatever the outcome. */
enum quench_status architecture_open(struct architecture *architecture, const struct family *family,
                                     const struct quench_model *model, struct quench_error *error);
void architecture_close(struct architecture *architecture);

/* As transformers scales embeddings: the square root, rounded to the model's type. */
float architecture_root_of(const struct architecture *architecture, int64_t size);

/* Fills model->checkpoint with the tensors that a checkpoint of this config would have. */
enum quench_status architecture_derive(const struct architecture *architecture,
                                       struct quench_model *model, struct quench_error *error);
/* Points the decoder at the model's modules and tensors, checking every shape. */
enum quench_status architecture_bind(struct architecture *architecture,
                                     const struct quench_model *model, const char *root,
                                     struct quench_error *error);

/* Writes the name without ".weight", and returns its end. `root` is as in "model.". */
char *weight_name(const struct weight *weight, const char *root, int layer, int expert,
                  char name[WEIGHT_NAME_SIZE]);
/* The tensor of that very name, or NONE. Not for routed experts. */
int weight_find(const struct weight *weight, const struct checkpoint *checkpoint, const char *root,
                int layer);

#endif
