/* Whether a server will load what a recipe writes. */
#ifndef QUENCH_RECIPE_SERVING_H
#define QUENCH_RECIPE_SERVING_H

#include "engine/recipe/resolve.h"

#define IK_LLAMA_CPP "ik_llama.cpp"
#define ROTATION_NEEDS                                                                             \
    "rotated weights need llama.cpp 1.0.0 (commit f5e6915c2) or later; older builds load them "    \
    "and give nonsense"

enum load_outcome {
    LOAD_WHOLE,
    LOAD_AS_SOURCE, /* it fails, perhaps silently, on a layout that the output has from its source
                     */
    LOAD_WRONG,     /* it may carry on with wrong weights */
    LOAD_STOPS,     /* with an error, which overrules the others */
};

/* NULL past the last. */
const char *server_name_at(int index);
/* Whether the name, which may be NULL, is ik_llama.cpp's. */
bool serving_is_ik(const char *name);

/*
 * Adds refusals for what the named server cannot load over that many cards. With no name, refuses
 * what some server would load wrongly. Records its findings in the resolution too.
 */
void serving_check(struct resolution *resolution, const char *name, int64_t cards,
                   struct notes *notes);
/*
 * Whether the loaders have judged that check for this family and format: for the server `name`, or
 * if that is NULL for transformers too.
 */
bool serving_knows(const struct quench_model *model, const char *format, const char *name);
/* Makes warnings of the resolution's refusals from that check. */
void serving_waive(const struct resolution *resolution, struct notes *notes);

/* `detail` is the cause of a failure, or else what to know when loading; it may be empty. */
typedef void load_visitor(void *context, const char *server, enum load_outcome outcome,
                          const char *detail);
/* Visits each server that would try to load the format. False when memory runs out. */
bool serving_survey(const struct qconfig *qconfig, const char *format, load_visitor *visit,
                    void *context);

#endif
