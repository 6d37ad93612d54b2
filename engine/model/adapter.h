/* A PEFT LoRA or DoRA adapter, bound to one model's tensors. */
#ifndef QUENCH_MODEL_ADAPTER_H
#define QUENCH_MODEL_ADAPTER_H

#include <pthread.h>

#include "engine/model/files.h"

#define ADAPTER_CONFIG "adapter_config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"
#define ADAPTER_PREFIX "base_model.model."

/* W + scale B A, and with a magnitude each row then scaled to that length. */
struct update {
    int a, b, magnitude; /* tensors of the adapter; the last may be NONE */
    int64_t rank;
    float scale;
    bool transposed; /* W takes (B A)' */
    /* Of stacked experts: A is [experts, rank, inputs] and B [outputs, rank, experts]. */
    int experts;
    int64_t first_output; /* the module's first row of B */
};

/* What the adapter does to a whole tensor of the model. The ints are its tensors, or NONE. */
struct change {
    int replacement;
    int original; /* as it was under PEFT's wrappers */
    int addend;   /* of a bias, to be multiplied by `scale` */
    float scale;
    int tokens; /* rows that replace those at `token_ids` */
    const json_t *token_ids;
};

/* One module's update as W + left right, in f32. */
struct factors {
    pthread_mutex_t lock;
    int module;          /* NONE while empty */
    float *left, *right; /* [rows, rank] and [rank, columns] */
    float *magnitudes;   /* [rows] */
    float *stacks[2];    /* the last B of stacked experts: gate and up's, and down's */
    int stacked[2];      /* those tensors */
};

struct adapter {
    const struct quench_model *model; /* the base, or `resized` */
    struct quench_model *resized;
    char *folder;
    bool hides[MODEL_FILE_COUNT]; /* the base's files of that kind, by having its own */
    json_t *config;
    struct checkpoint checkpoint;
    int *update_of; /* for each module of the model, or NONE */
    struct update *updates;
    int64_t update_count, update_capacity;
    struct change *changes; /* one for each tensor of the model */
    struct factors *factors;
    bool merges; /* into the weights, and is not applied beside them as when served */
    int64_t table_bytes;
};

/* Refuses, naming it, whatever it could not apply as PEFT does. */
enum quench_status adapter_open(const char *folder, const struct quench_model *model, bool merges,
                                struct adapter **result, struct quench_error *error);
/* Its steps: the rows of the embedding that it saved, or else the model's; and the binding. */
int64_t adapter_vocabulary(const struct adapter *adapter);
enum quench_status adapter_bind(struct adapter *adapter, const struct quench_model *base,
                                struct quench_error *error);
void adapter_close(struct adapter *adapter);

struct weight_source weights_with_adapter(const struct weight_source *inner,
                                          const struct adapter *adapter);
/* Whether a change or an update touches the tensor. `adapter` may be NULL. */
bool adapter_touches(const struct adapter *adapter, int tensor);

/*
 * `base` with the adapter merged into whatever is read from it. The result shares the base's
 * tables, so close it first.
 */
enum quench_status model_merge(const struct quench_model *base, const char *adapter_folder,
                               struct quench_model **result, struct quench_error *error);

#endif
