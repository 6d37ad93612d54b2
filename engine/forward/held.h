/*
 * A sublayer's matrices, in bf16, which stay on a card while it is calibrated. So each weight
 * crosses to the card once, and its quantized value is decoded there.
 */
#ifndef QUENCH_FORWARD_HELD_H
#define QUENCH_FORWARD_HELD_H

#include "engine/worker/arenas.h"

enum { MOST_HELD = 32 };

struct held_matrix {
    int module;
    struct matrix weights;
    int64_t loaded; /* rows, from the first on */
    bool rounded;   /* the source had another type, so a solver cannot start from them */
};

struct held_weights {
    struct weight_source source;
    int count;
    struct held_matrix matrices[MOST_HELD];
};

/* NULL unless the module is held. `held` may be NULL too. */
struct held_matrix *held_find(struct held_weights *held, int module);
/* Loads what is missing of the first `rows` rows, and returns how many weights that was. */
int64_t held_load(struct worker *worker, const struct held_weights *held,
                  struct held_matrix *matrix, int64_t rows);
/* The module with its first `rows` rows loaded, unless it is not held or they would be rounded. */
struct held_matrix *held_load_exactly(struct worker *worker, struct held_weights *held, int module,
                                      int64_t rows);

#endif
