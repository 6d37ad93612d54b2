/* The reports of call->plan. */
#ifndef QUENCH_SRC_PLAN_REPORT_H
#define QUENCH_SRC_PLAN_REPORT_H

#include "src/command.h"

extern const char *const plan_use_names[], *const plan_severity_names[], *const plan_action_names[];

enum quench_status plan_print(struct call *call, bool refused);
/* `verdict` is that of quench_plan_check. NULL when memory runs out. */
json_t *plan_json(const struct call *call, enum quench_status verdict);

/* The memory and the command to serve call->plan. Without an `output`, a name is suggested. */
void plan_print_serving(const struct call *call, const char *output);
void plan_add_serving(const struct call *call, json_t **object, const char *output);

#endif
