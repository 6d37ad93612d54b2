/*
 * The tokens of a probe: the same few windows of text many times over, as *replicas*, so that each
 * layer's weights are read once for all. One replica stays clean. Each other gets one kind of error
 * injected in one *band* of layers, and is computed only from there on.
 *
 *   | clean replica | other windows, for statistics | replica 0 | replica 1 | ...
 */
#ifndef QUENCH_PROBE_REPLICAS_H
#define QUENCH_PROBE_REPLICAS_H

#include "engine/pipeline/model_state.h"

/* Errors that pass through o_proj or down_proj act unlike those of the projection itself. */
enum error_path { PATH_INNER, PATH_OUTER, PATH_COUNT };

static inline enum error_path replicas_path(const struct quench_module *module)
{
    return module->role == QUENCH_ROLE_O || module->role == QUENCH_ROLE_DOWN ? PATH_OUTER
                                                                             : PATH_INNER;
}

enum { MOST_BANDS = 6, REPLICAS_PER_BAND = 2 * PATH_COUNT };
enum { EMBEDDING_REPLICA = 0, MOST_REPLICAS = 1 + MOST_BANDS * REPLICAS_PER_BAND };

struct replicas {
    struct samples samples; /* of equal length; narrowed by replicas_select */
    int64_t tokens;         /* in one replica: no more than a batch */
    int64_t other_tokens;
    int band_count;
    int edges[MOST_BANDS + 1]; /* band b has the layers from edges[b] to before edges[b + 1] */
};

/* Cuts windows from the calibration samples. Free with samples_free, whatever the outcome. */
enum quench_status replicas_make(struct replicas *replicas, const struct samples *calibration,
                                 int layer_count, struct quench_error *error);
/* The most that replicas_make allocates. */
int64_t replicas_bytes(void);
/* More calibration tokens than this make no larger probe. */
int64_t replicas_useful_tokens(void);

int replicas_count(const struct replicas *replicas);
int replicas_band(const struct replicas *replicas, int layer);
int replicas_index(int band, enum quench_block block, enum error_path path);
int64_t replicas_first_token(const struct replicas *replicas, int replica);

/* The model's states from token `first` on, to which the pipeline's passes are now confined. */
struct model_state replicas_select(struct replicas *replicas, const struct model_state *model,
                                   int64_t first, int64_t count);

#endif
