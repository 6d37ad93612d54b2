/* Finds a model, in a folder or on the hub, and reads its config and its shards' headers. */
#ifndef QUENCH_MODEL_SOURCE_H
#define QUENCH_MODEL_SOURCE_H

#include "engine/model/family.h"
#include "engine/model/model.h"

/* Refuses a model by its config and folder, before any weights are downloaded. */
typedef enum quench_status config_check(const struct quench_model *model,
                                        struct quench_error *error);

/* Leaves the checkpoint empty if the weights are not here and the family can derive it. */
enum quench_status source_open(struct quench_model *model, const char *source,
                               enum quench_fetch fetch, const struct quench_observer *observer,
                               config_check *check, struct quench_error *error);
/* NULL for an unknown architecture. */
const struct family *source_family(const struct quench_model *model);
/* The class in config.json, unless it is one that generates text. Else NULL. */
const char *source_other_class(const struct quench_model *model);
/* The same, unless it is a bare decoder's: a classifier's, say. */
const char *source_task_head(const struct quench_model *model);

#endif
