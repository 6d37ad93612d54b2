/* A recipe applied to a model: what happens to each module, and all that is wrong with that. */
#ifndef QUENCH_RECIPE_RESOLVE_H
#define QUENCH_RECIPE_RESOLVE_H

#include "engine/base/notes.h"
#include "engine/formats/container.h"
#include "engine/quant/method.h"
#include "engine/text/samples.h"

struct resolution {
    const struct method *method;
    const struct container *container;
    struct scheme base;
    int64_t automatic_group; /* of every scheme that names no group */
    double damp;
    const char *imatrix_path;          /* the recipe's string, if the method reads such a file */
    struct sample_request calibration; /* its strings are the recipe's */
    struct qconfig qconfig;            /* a module that cannot take its scheme is kept */
    int *winners;                      /* for each module, the first rule to match it, or -1 */
    bool *overruled;                   /* for each module: it does not get what that rule asks */
    bool *pinned;                      /* for each module: a rule or an option decides it */
    int shared_head;                   /* the head, if it is stored as the embedding; or -1 */
    struct quench_rule_plan *rules;
    const char *unverified; /* the note that says why the output may not load, or NULL */
    bool allows_unverified;
    int64_t first_serving_note, serving_notes_end; /* the serving check's, among all the notes */
    unsigned right_servers; /* if it refuses: a bit for each server that takes the recipe */
    int64_t serve_context, serve_cache_bytes;
};

/*
 * The recipe must outlive the result. Faults that leave a picture worth showing (a rule that
 * matches nothing, a width that does not divide, calibration without a forward pass) are refusals
 * in `notes`. The serving check adds its findings there too.
 */
enum quench_status recipe_resolve(const struct quench_recipe *recipe,
                                  const struct quench_model *model, struct resolution *resolution,
                                  struct notes *notes, struct quench_error *error);
void resolution_free(struct resolution *resolution);

/* As quench_plan_allows. */
enum quench_status resolution_allows(const struct resolution *resolution, int module,
                                     const char *scheme, struct quench_error *error);

#endif
