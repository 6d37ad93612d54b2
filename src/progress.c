#include "src/progress.h"

#include <math.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "src/signals.h"
#include "src/text.h"

enum { BAR_WIDTH = 20, REMEMBERED_WARNINGS = 64 };
static const double terminal_interval = 0.1, log_interval = 10; /* seconds between lines */

static struct {
    bool quiet;
    bool line_shown;
    double shown_at;
    char *warnings[REMEMBERED_WARNINGS];
} state;

void progress_set_quiet(bool quiet)
{
    state.quiet = quiet;
}

static bool can_rewrite(void)
{
    const char *terminal = getenv("TERM");
    return isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
}

void progress_clear(void)
{
    if (state.line_shown)
        fputs("\r\033[K", stderr);
    state.line_shown = false;
}

void progress_say(const char *format, ...)
{
    if (state.quiet)
        return;
    struct line line;
    va_list values;
    va_start(values, format);
    vsnprintf(line.text, sizeof line.text, format, values);
    va_end(values);
    progress_clear();
    fprintf(stderr, "%s\n", SAFE(line.text));
}

void progress_warn(const char *text)
{
    int at = 0;
    for (; at < REMEMBERED_WARNINGS && state.warnings[at]; at++)
        if (strcmp(state.warnings[at], text) == 0)
            return;
    if (at < REMEMBERED_WARNINGS)
        state.warnings[at] = strdup(text);
    progress_clear();
    fprintf(stderr, "warning: %s\n", SAFE(text));
}

/* Short work shows nothing in a log: its first line is due one interval after its first report. */
static bool is_due(void)
{
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double now = (double)clock.tv_sec + 1e-9 * (double)clock.tv_nsec;
    if (state.shown_at == 0)
        state.shown_at = now;
    if (state.quiet || now - state.shown_at < (can_rewrite() ? terminal_interval : log_interval))
        return false;
    state.shown_at = now;
    return true;
}

static void show(double fraction, const char *text)
{
    fraction = fmin(fmax(fraction, 0), 1);
    int percent = (int)(100 * fraction), filled = (int)(BAR_WIDTH * fraction);
    if (!can_rewrite()) {
        fprintf(stderr, "%3d%%  %s\n", percent, SAFE(text));
        return;
    }
    struct line line = {0};
    line_add(&line, "%3d%% [", percent);
    for (int i = 0; i < BAR_WIDTH; i++)
        line_add(&line, "%c", i < filled ? '=' : ' ');
    line_add(&line, "] %s", text);
    /* A line that wraps cannot be rewritten. No character is wider than it is long. */
    size_t columns = (size_t)text_columns(STDERR_FILENO) - 1;
    struct quench_printable_text safe = quench_printable(line.text);
    fprintf(stderr, "\r%.*s\033[K", (int)columns, safe.text);
    state.line_shown = true;
}

static bool observe(void *context, const char *what, int64_t done, int64_t total)
{
    (void)context;
    if (total > 0 && is_due())
        show((double)done / (double)total, what);
    return !signals_want_stop();
}

const struct quench_observer progress_observer = {.progress = observe};

static void show_event(const struct quench_event *event)
{
    struct line line = {0};
    line_add(&line, "%s", event->text);
    if (event->seconds_left >= 0)
        line_add(&line, ", %s left", DURATION(event->seconds_left));
    if (event->ram_bytes > 0)
        line_add(&line, ", RAM %s", SIZE(event->ram_bytes));
    show(event->fraction, line.text);
}

/* Whether the job has finished. */
static bool drain_events(struct quench_job *job)
{
    struct quench_event event;
    while (quench_job_next_event(job, &event)) {
        if (event.kind == QUENCH_EVENT_FINISHED)
            return true;
        if (event.kind == QUENCH_EVENT_WARNING)
            progress_warn(event.text);
        else if (event.kind == QUENCH_EVENT_PROGRESS && is_due())
            show_event(&event);
    }
    return false;
}

enum quench_status progress_watch(struct call *call, struct quench_job *job,
                                  struct quench_evaluations *results)
{
    struct pollfd sources[] = {{.fd = quench_job_descriptor(job), .events = POLLIN},
                               {.fd = signals_descriptor(), .events = POLLIN}};
    bool stopping = false;
    while (!drain_events(job)) {
        if (!stopping && signals_want_stop()) {
            stopping = true;
            quench_job_stop(job);
            progress_say("stopping...");
        }
        poll(sources, stopping ? 1 : 2, -1);
    }
    progress_clear();
    return quench_job_finish(job, results, &call->error);
}
