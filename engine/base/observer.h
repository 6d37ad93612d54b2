/* Telling an observer of slow work. */
#ifndef QUENCH_BASE_OBSERVER_H
#define QUENCH_BASE_OBSERVER_H

#include "engine/base/error.h"

/* QUENCH_STOPPED if it asks to stop. `observer` may be NULL. */
static inline enum quench_status observer_tell(const struct quench_observer *observer,
                                               const char *doing, int64_t done, int64_t total,
                                               struct quench_error *error)
{
    if (!observer || !observer->progress ||
        observer->progress(observer->context, doing, done, total))
        return QUENCH_OK;
    return FAIL(error, QUENCH_STOPPED, "stopped while %s", doing);
}

#endif
