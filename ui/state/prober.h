/* Runs the probe as a job, on request. */
#ifndef QUENCH_UI_PROBER_H
#define QUENCH_UI_PROBER_H

#include "ui/state/setup.h"

struct app;

struct prober {
    struct quench_job *job; /* NULL when idle */
    struct quench_event progress;
    char *calibration;    /* the settings for which the draft's probe was looked up */
    char *awaited_target; /* of a fit that follows the probe, or NULL */
};

/* Says whether it started. */
bool prober_start(struct app *app);
void prober_collect(struct app *app);
/* Stops a probe that is under way, and waits for that. */
void prober_free(struct prober *prober);

#endif
