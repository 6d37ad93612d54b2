/* The model card: what a run measured, in Markdown. Equal runs give equal cards. */
#ifndef QUENCH_AUDIT_CARD_H
#define QUENCH_AUDIT_CARD_H

#include "engine/formats/docs.h"

/* All that the docs are made from, besides the modules' results. */
struct doc_inputs {
    const struct qconfig *qconfig;
    const struct quench_recipe *recipe;
    const struct quench_plan_summary *summary;
};

enum { CARD_WORST_MODULES = 5 };

struct model_card {
    const struct doc_inputs *inputs;
    struct error_tally *tallies; /* for each scheme, on weights and then on outputs */
    struct {
        int module;
        double error;
    } worst[CARD_WORST_MODULES];
    int worst_count, fallbacks;
};

/* No card for this qconfig is longer. */
int64_t card_room(const struct qconfig *qconfig);

/* False when memory runs out. */
bool card_open(struct model_card *card, const struct doc_inputs *inputs);
void card_add(struct model_card *card, int module, const struct quench_module_result *result);
/* Closes the card. The caller frees its text, which is NULL when memory runs out. */
char *card_finish(struct model_card *card, bool embedded);

#endif
