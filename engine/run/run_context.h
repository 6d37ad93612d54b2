/* One job's work on a run: from its start or its resumption to its end or a stop. */
#ifndef QUENCH_RUN_RUN_CONTEXT_H
#define QUENCH_RUN_RUN_CONTEXT_H

#include <pthread.h>

#include "engine/plan/plan.h"
#include "engine/run/identity.h"
#include "engine/run/partial.h"
#include "engine/run/progress.h"
#include "engine/store/store.h"

/* A costly step that recurs, such as a commit, and may take a few percent of the time. */
struct periodic {
    double done_at, cost;
};

enum { RUN_MAX_PHASES = 20 };

struct run_context {
    pthread_mutex_t lock; /* held by a worker while it reports progress or a result */
    /* For `transfer`, while workers run. Under the other, a writer's hashing would stall its card.
     */
    pthread_mutex_t transfer_lock;
    struct progress progress;
    struct quench_store *store;
    struct quench_run run;
    struct partial partial;
    double began_at, earlier_seconds;
    char kernels[256];
    enum run_request request;
    int64_t followers_peak_bytes; /* the most RAM that another rank has taken */

    struct quench_model *model;
    struct quench_plan *plan;
    struct identity identity;
    bool inputs_checked; /* against those of the finished modules; each commit then records them */
    bool inputs_touched; /* while it worked, so nothing since the last commit counts */
    uint64_t tokenizer;  /* the hash of the source's tokenizer files */
    struct samples samples;
    struct output output;
    struct output_adapter adapter;
    struct conversion conversion;
    uint64_t *keys; /* of each quantized module: with one source, equal keys mean equal bytes */
    uint64_t *layer_keys; /* of each layer's activations */
    uint64_t key;         /* of the whole conversion */
    char *transfer;       /* CHECKSUM_RUN bytes, for checksums and copies */
    bool has_results;     /* in the database, or waiting for it */

    /* For commit.c: */
    struct waiting_record *waiting;
    int waiting_count, first_pending;
    struct periodic commit, snapshot, poll;
    bool warned_of_database;
    double forced_interval;                       /* QUENCH_COMMIT_SECONDS, or negative */
    struct quench_timing timings[RUN_MAX_PHASES]; /* since the last commit */
    const char *timed_phase;
    double timed_since;
    struct quench_observer observer;
    const char *observed_phase;
    struct quench_error stop; /* why the observer stopped the work, which it cannot say itself */
};

/* Opens the run's model and makes its plan, which must be able to run here. Always free both. */
enum quench_status run_open_plan(const struct quench_run *run,
                                 const struct quench_resources *resources,
                                 const struct quench_observer *observer,
                                 struct quench_model **model, struct quench_plan **plan,
                                 struct quench_error *error);
/* Of all that the plan reads as it goes. Not yet open. */
struct identity plan_identity(const struct quench_plan *plan, struct quench_store *store);
/* Converts what is left of the run, as far as the whole output in the partial folder. */
enum quench_status run_convert(struct run_context *ctx, const struct quench_resources *resources,
                               struct quench_error *error);
void run_release(struct run_context *ctx);

#endif
