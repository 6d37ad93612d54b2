/* Which run wrote an output, and from which source: by content, since paths get used again. */
#ifndef QUENCH_RUN_PROVENANCE_H
#define QUENCH_RUN_PROVENANCE_H

#include "engine/base/notes.h"
#include "engine/run/identity.h"

struct provenance {
    struct quench_store *store;
    const char *path; /* absolute */

    struct stamp stamp;
    uint64_t fingerprint;
    struct stored_run *stored; /* NULL if no run wrote this to this path; the caller frees */
};

/* Set the first two members before. If `run` is not 0, it fails unless the output is that run's. */
enum quench_status provenance_find(struct provenance *provenance, int64_t run,
                                   const struct quench_observer *observer,
                                   struct quench_error *error);

enum source_verdict { SOURCE_SAME, SOURCE_DIFFERS, SOURCE_UNKNOWN };

/* Whether the run that was found read this model. */
enum quench_status provenance_check_source(const struct provenance *provenance,
                                           struct identity *source,
                                           const struct quench_observer *observer,
                                           enum source_verdict *verdict,
                                           struct quench_error *error);
/* Fails if the output's files have been touched since it was found. */
enum quench_status provenance_check_current(const struct provenance *provenance,
                                            struct quench_error *error);
/* Gives an output a finished run of the method "external", so that it can be compared. */
enum quench_status provenance_add_external(const struct provenance *provenance,
                                           const struct identity *source, int64_t *run,
                                           struct quench_error *error);

#define METHOD_EXTERNAL "external"

#endif
