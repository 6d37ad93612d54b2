/*
 * What a sitting has done, on its way into the database. A commit syncs the output's data and then
 * records, in one transaction, the modules finished since the last one, with the hash of the
 * weights that have been read. If the source's files were touched meanwhile, it drops those
 * modules.
 */
#ifndef QUENCH_RUN_COMMIT_H
#define QUENCH_RUN_COMMIT_H

#include "engine/run/run_context.h"

enum quench_status ledger_open(struct sitting *sitting, struct quench_error *error);
/* Notes a module whose bytes are in the output. */
enum quench_status ledger_add(struct sitting *sitting, int module,
                              const struct quench_module_result *result, uint64_t checksum,
                              struct quench_error *error);
enum quench_status ledger_commit(struct sitting *sitting, struct quench_error *error);
/* Fails if a commit has found that. */
enum quench_status ledger_check_inputs(const struct sitting *sitting, struct quench_error *error);
/*
 * To be called at every step of any work, with a lasting name for its phase. Keeps the time,
 * commits if that is due, and gives QUENCH_STOPPED if anyone has asked the run to stop.
 */
enum quench_status ledger_tick(struct sitting *sitting, const char *phase,
                               struct quench_error *error);
enum quench_status ledger_warn(struct sitting *sitting, const char *text,
                               struct quench_error *error);
/* Whether a chore's time has come, if at least `least` and at most `most` seconds lie between. */
bool chore_is_due(const struct sitting *sitting, const struct chore *chore, double least,
                  double most);

#endif
