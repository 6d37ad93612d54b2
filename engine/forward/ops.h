/* Carries out the operations of a sublayer (engine/model/decoder.h). */
#ifndef QUENCH_FORWARD_OPS_H
#define QUENCH_FORWARD_OPS_H

#include "engine/forward/forward.h"

/* An operation with its weights and buffers. */
struct op_instance {
    const struct sublayer *sublayer;
    const struct op *op;
    const struct op_class *class;
    const struct forward *forward;
    struct worker *worker; /* the forward's, or its host's if the backend lacks the operation */
    struct linear linears[2];
    float scale;
    struct buffer buffers[4];
    struct matrix matrices[2];
    struct buffer on_host[OP_MAX_INPUTS + 1]; /* copies of its inputs and its result */
};

/* The matrices of one batch. */
struct operands {
    const struct batch *batch;
    struct matrix in[OP_MAX_INPUTS], out;
};

/* A row of the table in ops.c. `open` takes all but the result's buffer, and is optional. */
struct op_class {
    void (*open)(struct op_instance *self, struct arenas *arenas);
    void (*apply)(const struct op_instance *self, const struct operands *operands);
    /* Optional: its OPERATION_BIT, if a backend may lack that, and its name in a plan. */
    uint64_t needs;
    const char *name;
};

extern const struct op_class rope_class, attention_class, convolve_class, delta_rule_class;
extern const struct op_class sparse_attention_class, layer_norm_class, pool_class, select_class;
extern const struct op_class mix_class, hyper_weights_class, agreement_class, ngrams_class;
extern const struct op_class depth_attention_class;

/* For the classes: the operation's tensor number `index` in f32, or nothing if it has none. */
struct matrix op_load_tensor(const struct op_instance *self, struct arenas *arenas, int index);
/*
 * Each token's place in its sample, less `lag`; and each sample's first row, then their end. They
 * are left in the host's staging area too.
 */
void op_upload_positions(const struct op_instance *self, const struct batch *batch, int64_t lag,
                         struct buffer to);
void op_upload_starts(const struct op_instance *self, const struct batch *batch, struct buffer to);

void op_open(struct op_instance *self, const struct forward *forward,
             const struct sublayer *sublayer, int value, struct arenas *arenas);
void op_apply(const struct op_instance *self, const struct operands *operands);
/* The name of the first operation that needs one of these OPERATION_BITs, which it takes out. */
const char *op_name_needing(uint64_t *operations);

#endif
