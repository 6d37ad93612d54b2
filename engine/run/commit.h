/*
 * Commits a run's progress to the database. A commit syncs the output's data and then records, in
 * one transaction, the modules finished since the last one, with the hash of the weights that have
 * been read. If the source's files were touched meanwhile, it drops those modules.
 */
#ifndef QUENCH_RUN_COMMIT_H
#define QUENCH_RUN_COMMIT_H

#include "engine/run/run_context.h"

enum quench_status commit_open(struct run_context *ctx, struct quench_error *error);
/* Notes a module whose bytes are in the output. */
enum quench_status commit_add(struct run_context *ctx, int module,
                              const struct quench_module_result *result, uint64_t checksum,
                              struct quench_error *error);
enum quench_status commit_now(struct run_context *ctx, struct quench_error *error);
/* Fails if a commit has found the source's files touched. */
enum quench_status commit_check_inputs(const struct run_context *ctx, struct quench_error *error);
/*
 * To be called at every step of any work, with a lasting name for its phase. Keeps the time,
 * commits if that is due, and gives QUENCH_STOPPED if anyone has asked the run to stop.
 */
enum quench_status commit_tick(struct run_context *ctx, const char *phase,
                               struct quench_error *error);
/* For slow work outside the pipeline: it reports progress, and calls commit_tick. */
const struct quench_observer *commit_observer(struct run_context *ctx, const char *phase);
enum quench_status commit_warning(struct run_context *ctx, const char *text,
                                  struct quench_error *error);
/* Whether it is due again, at an interval of `least` to `most` seconds. */
bool periodic_is_due(const struct run_context *ctx, const struct periodic *periodic, double least,
                     double most);

#endif
