/* What pause, cancel, delete and label share. */
#ifndef QUENCH_SRC_RUN_ACTION_H
#define QUENCH_SRC_RUN_ACTION_H

#include "src/command.h"

/* For commands that change the runs that their operands name. All are found before any changes. */
typedef enum quench_status run_action(struct call *call, int64_t run);
enum quench_status runs_act(struct call *call, run_action *act, const char *outcome);

#endif
