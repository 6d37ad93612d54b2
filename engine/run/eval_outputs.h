/* What an evaluation reads: the outputs, their one reference, and the runs that they belong to. */
#ifndef QUENCH_RUN_EVAL_OUTPUTS_H
#define QUENCH_RUN_EVAL_OUTPUTS_H

#include "engine/formats/reader.h"
#include "engine/run/provenance.h"
#include "engine/run/single_task.h"

struct eval_output {
    char *path; /* absolute */
    struct provenance provenance;
    int64_t owner; /* the run that its figures belong to, or 0 */
    struct reader *reader;
};

/* Set the first two members. Closing closes the task too, whose model is the reference. */
struct eval_outputs {
    const struct quench_eval_request *asked;
    struct single_task *single;
    struct quench_store *store; /* NULL without a database */
    struct quench_model *base;  /* if the reference is a merge */
    struct identity source;
    struct eval_output *items;
    int count;
};

enum quench_status eval_outputs_open(struct eval_outputs *outputs, const char *database,
                                     const struct quench_observer *observer,
                                     struct quench_error *error);
/* Fails if a file has changed meanwhile. Sets the result's run, if it is kept with one. */
enum quench_status eval_outputs_keep(struct eval_outputs *outputs, struct eval_output *output,
                                     const struct quench_observer *observer,
                                     struct quench_evaluation *result, struct quench_error *error);
void eval_outputs_close(struct eval_outputs *outputs);

#endif
