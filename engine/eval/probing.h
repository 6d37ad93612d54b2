/* A probe under way, as its parts share it. */
#ifndef QUENCH_EVAL_PROBING_H
#define QUENCH_EVAL_PROBING_H

#include "engine/eval/replicas.h"
#include "engine/eval/trial.h"

/* An error's *energy* is the mean over a lane's tokens of |error|^2 / |clean state|^2. */
struct probing {
    struct pipeline *pipeline;
    struct replicas *replicas;
    struct quench_probe *probe; /* its divergences are energies until the lanes are scored */
    struct model_state all;
    struct model_state
        before; /* the clean lane and the other windows, as they were before this half */

    /* f32 [a lane's tokens, hidden]: */
    struct matrix clean, disturbed;
    struct matrix errors[ROUTE_COUNT]; /* the sums of this half's */

    struct buffer row_words;
    float *inverse_norms; /* on the host: 1 / |clean state|^2 after this half */
};

double probing_energy(const struct probing *probing, struct matrix error);
/* Takes `clean` from `disturbed`, adds that to the route's errors, and returns its energy. */
double probing_take_error(const struct probing *probing, enum route route);
/* Rehearses a module with its ratios going to its site. */
struct trial probing_trial(struct probing *probing, struct arenas *arenas, struct trial trial);

/*
 * Finds the energy of the error that each module of a branch leaves in the states. `clean` must
 * hold the undisturbed result. The selections, of the other windows' tokens and of the lane's, are
 * NULL for a dense branch.
 */
struct examined {
    struct branch branch;
    const struct selection *others, *own;
    double share; /* of its sites' ratios */
};

void probing_examine(struct probing *probing, struct arenas arenas,
                     const struct examined *examined);
/* The branch's work on the clean lane, into `out`: an expert's output, or the whole new states. */
void probing_cross(struct probing *probing, struct arenas arenas, const struct examined *examined,
                   struct weight_source source, struct matrix out);

/* The same for a mixture-of-experts block, from a few of its experts. */
void probing_examine_experts(struct probing *probing, struct arenas arenas,
                             const struct decoder_layer *layer);

/* The mean KL divergence of each lane from the clean one. Also rehearses and scores the head. */
void probing_score(struct probing *probing, struct arenas arenas,
                   double divergences[MOST_REPLICAS]);

#endif
