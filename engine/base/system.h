/* What this machine and this process have, as Linux reports it. */
#ifndef QUENCH_BASE_SYSTEM_H
#define QUENCH_BASE_SYSTEM_H

#include <stdint.h>

/* Cores that this process may use, affinity and cgroup quota included. */
int system_cores(void);
/* Memory that this process could hold in all, cgroup limits included. */
int64_t system_available_bytes(void);
int64_t system_resident_bytes(void);
/* VmHWM: the most that has been resident since the start, or since system_reset_peak. */
int64_t system_peak_bytes(void);
void system_reset_peak(void);
/* A monotonic clock. */
double system_seconds(void);

/* Of the environment; NULL if unset or empty. */
const char *system_variable(const char *name);

#endif
