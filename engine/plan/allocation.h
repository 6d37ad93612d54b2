/* The choice that a fit faces: bundles of modules that must be stored alike, and their schemes. */
#ifndef QUENCH_PLAN_ALLOCATION_H
#define QUENCH_PLAN_ALLOCATION_H

#include "engine/plan/knapsack.h"
#include "engine/plan/plan.h"
#include "engine/probe/sensitivity.h"

/* Options' labels are indices into `schemes`, or one of these. */
enum { LABEL_KEPT = MOST_OPTIONS - 1, LABEL_FOLLOWS = MOST_OPTIONS - 2 };

/* A fit to a size or to cards has only the first. */
enum side { SIDE_CARDS, SIDE_RAM, SIDE_COUNT };

struct allocation {
    const struct quench_plan *plan; /* of the recipe with its pinned rules alone */
    const char *server;             /* that must load the result; NULL if none in particular */
    struct scheme schemes[LABEL_FOLLOWS];
    int scheme_count;

    struct knapsack_item *bundles;
    int bundle_count;
    int *bundle_of; /* for each module; NONE if the fit has no say in it */
    int *leaders;   /* for each bundle: the pinned module that it must be like, or NONE */
    bool to_cards;  /* bytes are those on all cards, copies included, and those in RAM */
    int side_starts[SIDE_COUNT + 1]; /* into the bundles */
    int64_t fixed_bytes[SIDE_COUNT]; /* outside the side's bundles */
};

/* Free the result whatever the outcome. */
enum quench_status allocation_open(struct allocation *allocation, const struct quench_plan *plan,
                                   const struct quench_probe *probe, const char *server,
                                   bool to_cards, struct quench_error *error);
/* What a plan puts on that side. */
int64_t allocation_load(const struct quench_plan *plan, bool to_cards, enum side side);
void allocation_free(struct allocation *allocation);
/* What is chosen for a module that is in a bundle; NULL to keep it as it is. */
const struct scheme *allocation_scheme(const struct allocation *allocation, int module);

/* Fills in the schemes that the format has, and that go with the recipe's base scheme. */
void allocation_list_schemes(struct allocation *allocation);
/* The server's objections to the plan's recipe if it gave this qconfig; -1 without memory. */
int allocation_objections(const struct quench_plan *plan, const struct qconfig *qconfig,
                          const char *server);

/* Adds the base scheme and the rules that give the modules what is chosen. */
enum quench_status allocation_write(const struct allocation *allocation,
                                    struct quench_recipe *recipe, struct quench_error *error);
/* Comments on the rules that `pinned` lacks, and on the whole. `plan` is the fitted recipe's. */
enum quench_status allocation_annotate(const struct quench_fit *fit,
                                       const struct quench_recipe *pinned,
                                       const struct quench_plan *plan,
                                       const struct quench_probe *probe,
                                       struct quench_error *error);

#endif
