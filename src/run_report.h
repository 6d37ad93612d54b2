/* The reports of a run and of an evaluation, which several commands print. */
#ifndef QUENCH_SRC_RUN_REPORT_H
#define QUENCH_SRC_RUN_REPORT_H

#include "src/command.h"

/* How much the text says. JSON always has everything. */
enum report_depth { REPORT_BRIEF, REPORT_FULL, REPORT_EVERY_MODULE };

enum quench_status run_report(struct call *call, int64_t run, enum report_depth depth);

#endif
