/* From what the user asked for to devices, a thread count and budgets. */
#ifndef QUENCH_PLAN_RESOURCES_H
#define QUENCH_PLAN_RESOURCES_H

#include "engine/base/notes.h"
#include "engine/pipeline/budget.h"
#include "engine/plan/devices.h"

/* The RAM that a budget leaves to an open run database. */
enum { STORE_WORKING_BYTES = 3 << 20 };

struct allotment {
    struct quench_resources asked; /* without its strings */
    struct device_list named;
    int64_t free_ram; /* this process's share */

    /* These, and the budget's limits, are set by allotment_take. */
    struct devices devices;
    int threads; /* of this process */
    struct budget budget;
};

/* The budget's overheads are those of the program with `model` open. No device is chosen yet. */
enum quench_status allotment_of(const struct quench_resources *resources,
                                const struct quench_model *model, struct allotment *allotment,
                                struct quench_error *error);
/* Adds to the budget's overheads what loading and holding the samples takes. */
void allotment_add_samples(struct allotment *allotment, const struct quench_model *model,
                           const struct sample_request *request);
void allotment_take(struct allotment *allotment, const struct device_list *list);
/* Warns of what may go wrong with the devices that it has taken. */
void allotment_review(const struct allotment *allotment, struct notes *notes);

/* What is to be done. Its setup has the model and the samples' sizes, and nothing else. */
struct allotted_work {
    struct pipeline_task task;
    struct pipeline_setup setup;
    bool knows_teams; /* else one worker does it, on the first device */
};

/* On the devices that it has taken. `layers` is as in pipeline_count. */
struct memory_plan allotment_fit(const struct allotment *allotment,
                                 const struct allotted_work *work, struct quench_memory *layers);
/* As budget_check, but it names a card that other programs have left too little of. */
enum quench_status allotment_check_fit(const struct allotment *allotment,
                                       const struct memory_plan *fit, struct quench_error *error);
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
