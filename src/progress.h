/* Standard error: one rewritten line on a terminal, an occasional line elsewhere, and warnings. */
#ifndef QUENCH_SRC_PROGRESS_H
#define QUENCH_SRC_PROGRESS_H

#include "src/command.h"

/* Shows downloads and the like, and ends them when a signal asks. */
extern const struct quench_observer progress_observer;

/* Silences all but warnings. */
void progress_set_quiet(bool quiet);
void progress_say(const char *format, ...) PRINTF_LIKE(1, 2);
/* Says each warning once. */
void progress_warn(const char *text);
/* Takes the rewritten line away. */
void progress_clear(void);

/* Shows a job to its end, stops it when a signal asks, and frees it. `results` may be NULL. */
enum quench_status progress_watch(struct call *call, struct quench_job *job,
                                  struct quench_evaluations *results);

#endif
