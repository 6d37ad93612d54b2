#include "engine/run/progress.h"

#include <math.h>
#include <stdio.h>

#include "engine/base/system.h"

static const double SECONDS_BETWEEN_EVENTS = 0.1;
/* The plan's rate counts as this share of the work already timed, so early estimates are calm. */
static const double PRIOR_SHARE = 0.02;

struct progress progress_open(struct quench_job *job)
{
    return (struct progress){.job = job, .latest = {.text = "starting", .seconds_left = -1}};
}

void progress_begin(struct progress *progress, double whole, double left)
{
    progress->whole = fmax(whole, 1e-9);
    progress->left = fmin(fmax(left, 1e-9), progress->whole);
    progress->began_at = system_seconds();
    progress->latest.fraction = 1 - progress->left / progress->whole;
    progress->latest.seconds_left = left;
}

void progress_post(struct progress *progress, enum quench_event_kind kind, const char *text)
{
    progress->latest.ram_bytes = system_resident_bytes();
    progress->latest.ram_peak_bytes = system_peak_bytes();
    if (kind == QUENCH_EVENT_PROGRESS) /* else frequent commits would freeze the figures */
        progress->posted_at = system_seconds();
    struct quench_event event = progress->latest;
    event.kind = kind;
    if (text)
        snprintf(event.text, sizeof event.text, "%s", text);
    job_post(progress->job, &event);
}

static bool is_due(const struct progress *progress)
{
    return system_seconds() - progress->posted_at >= SECONDS_BETWEEN_EVENTS;
}

void progress_move(struct progress *progress, const struct task_position *position)
{
    if (!is_due(progress))
        return;
    struct quench_event *latest = &progress->latest;
    double done = fmin(position->seconds_done, progress->left),
           prior = PRIOR_SHARE * progress->left;
    double pace = (system_seconds() - progress->began_at + prior) / (done + prior);
    latest->fraction = 1 - (progress->left - done) / progress->whole;
    latest->seconds_left = pace * (progress->left - done);
    if (position->layer == NONE)
        snprintf(latest->text, sizeof latest->text, "%s", position->phase);
    else if (position->expert == NONE)
        snprintf(latest->text, sizeof latest->text, "layer %d: %s", position->layer,
                 position->phase);
    else
        snprintf(latest->text, sizeof latest->text, "layer %d, expert %d: %s", position->layer,
                 position->expert, position->phase);
    progress_post(progress, QUENCH_EVENT_PROGRESS, NULL);
}

void progress_tell(struct progress *progress, const char *what, int64_t done, int64_t total)
{
    if (!is_due(progress))
        return;
    struct quench_event *latest = &progress->latest;
    if (total > 0)
        snprintf(latest->text, sizeof latest->text, "%s (%.0f%%)", what,
                 100 * (double)done / (double)total);
    else
        snprintf(latest->text, sizeof latest->text, "%s", what);
    progress_post(progress, QUENCH_EVENT_PROGRESS, NULL);
}
