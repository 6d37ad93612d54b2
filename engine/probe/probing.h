/* A probe under way, as its parts share it. */
#ifndef QUENCH_PROBE_PROBING_H
#define QUENCH_PROBE_PROBING_H

#include "engine/probe/replicas.h"
#include "engine/probe/trial.h"

/* An error's *relative square* is the mean over tokens of |error|^2 / |clean residual|^2. */
struct probing {
    struct pipeline *pipeline;
    struct replicas *replicas;
    struct quench_probe *probe; /* holds relative squares until the replicas are scored */
    int sublayer;
    struct model_state all;
    struct model_state before; /* the clean replica and the other windows, before the sublayer */

    /* f32, as a replica's residual: */
    struct matrix clean, perturbed;
    struct matrix errors[PATH_COUNT]; /* the sums of the sublayer's */

    float *inverse_norms; /* on the host: 1 / |clean residual|^2 after the sublayer */
};

/* The present sublayer, or one of its experts. */
struct probe_target {
    struct sublayer sublayer;
    double share; /* of its sites' ratios */
    /* Of an expert: its tokens among the other windows' and the clean replica's. */
    const struct expert_tokens *others, *own;
    const struct hessian *prior;
};

/* The first `count` rows of `from`, to the rows from `first` on. */
void probing_copy(const struct probing *probing, const struct activations *to, int64_t first,
                  const struct activations *from, int64_t count);
double probing_relative_square(const struct probing *probing, struct matrix error);
/* Adds `perturbed` - `clean` to the path's errors, and returns its relative square. */
double probing_take_error(const struct probing *probing, enum error_path path);
/* Quantizes the module's sampled rows, and adds its ratios to its site's. */
struct trial probing_trial(struct probing *probing, struct arenas *arenas, struct trial trial);

/* Runs the clean replica. `out` gets the new residual, or what an expert adds to it. */
void probing_run(struct probing *probing, struct arenas arenas, const struct probe_target *target,
                 struct weight_source source, struct matrix out);
/* Measures the error that each module leaves. `clean` holds the result without any. */
void probing_measure(struct probing *probing, struct arenas arenas,
                     const struct probe_target *target);
/* The same for the sublayer's experts, from a few of them. */
void probing_measure_experts(struct probing *probing, struct arenas arenas);

/* The mean KL divergence of each replica from the clean one. Also measures the head. */
void probing_score(struct probing *probing, struct arenas arenas,
                   double divergences[MOST_REPLICAS]);

#endif
