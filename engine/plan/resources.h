/* From what the user asked for to devices, a thread count and budgets. */
#ifndef QUENCH_PLAN_RESOURCES_H
#define QUENCH_PLAN_RESOURCES_H

#include "engine/base/notes.h"
#include "engine/pipeline/budget.h"
#include "engine/plan/devices.h"

/* The RAM that a budget leaves to an open run database. */
enum { STORE_WORKING_BYTES = 3 << 20 };

struct allotment {
    const struct backend *backend;
    struct devices devices;
    int threads; /* of this process */
    struct budget budget;
};

/* The budget's overheads are those of the program with `model` open. */
enum quench_status allotment_of(const struct quench_resources *resources,
                                const struct quench_model *model, struct allotment *allotment,
                                struct notes *notes, struct quench_error *error);
/* Adds to the budget's overheads what loading and holding the samples takes. */
void allotment_add_samples(struct allotment *allotment, const struct quench_model *model,
                           const struct sample_request *request);
/* For one worker, on the first device. */
struct pipeline_setup allotment_setup(const struct allotment *allotment,
                                      const struct quench_model *model, int64_t tokens,
                                      int64_t longest);
/* For a worker on each device or rank, and so only for a task that knows of teams. */
struct pipeline_setup allotment_team_setup(const struct allotment *allotment,
                                           const struct quench_model *model, int64_t tokens,
                                           int64_t longest);
/* Fails if the devices can only be planned for. */
enum quench_status allotment_check_device(const struct allotment *allotment,
                                          struct quench_error *error);

/* With each member of `given`, which may be NULL, that is set. It copies no string. */
struct quench_resources resources_merged(struct quench_resources own,
                                         const struct quench_resources *given);
/* `from` may be NULL. False if memory runs out. Free the copy in either case. */
bool resources_copy(struct quench_resources *to, const struct quench_resources *from);
void resources_free(struct quench_resources *resources);

#endif
