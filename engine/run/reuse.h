/* Work that need not be done again: a run's own, and that of earlier runs. All of it is checked. */
#ifndef QUENCH_RUN_REUSE_H
#define QUENCH_RUN_REUSE_H

#include "engine/run/run_context.h"

/* Fills in the context's keys. */
void reuse_make_keys(struct run_context *ctx);
/* Marks as finished the recorded modules whose bytes are in the output, unharmed. */
enum quench_status reuse_own(struct run_context *ctx, struct quench_error *error);
/* Copies modules with the same key and source from the outputs of finished runs. */
enum quench_status reuse_earlier(struct run_context *ctx, struct quench_error *error);

/* Marks as compared the layers whose similarity this run has or, with `reuse`, a finished one. */
enum quench_status reuse_similarities(struct run_context *ctx, bool reuse,
                                      struct quench_error *error);

/* Of the module's bytes as they are in the output now. */
enum quench_status checksum_module(const struct run_context *ctx, int module, uint64_t *checksum,
                                   struct quench_error *error);
/* Adds a module's part of the emitted adapter to its checksum, or takes it out again. */
enum quench_status checksum_toggle_adapter(const struct run_context *ctx, int module,
                                           uint64_t *checksum, struct quench_error *error);

#endif
