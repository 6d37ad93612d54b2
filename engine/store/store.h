/* The run database, as the engine writes it. */
#ifndef QUENCH_STORE_STORE_H
#define QUENCH_STORE_STORE_H

#include "engine/base/error.h"
#include "engine/formats/layout.h"
#include "engine/text/samples.h"

/*
 * A run's partial output is the folder OUTPUT + this suffix. The run is live while byte `id` of
 * the lock file in that folder is locked. One that is recorded as running and is not live reads as
 * interrupted.
 */
#define PARTIAL_SUFFIX ".partial"
#define PARTIAL_LOCK "lock"

bool store_run_is_live(const char *output, int64_t run);

enum run_request { REQUEST_NONE, REQUEST_PAUSE, REQUEST_CANCEL };

/* A finished module: its result, and what finds and proves its bytes. */
struct module_record {
    struct quench_module_result result;
    int index; /* in the model */
    uint64_t key, checksum;
    const char *file;
    struct placement placement; /* its `file` number is not kept */
    uint64_t source;            /* when read: its run's source_fingerprint */
};

/* A connection waits half a minute for another's lock, unless it is told not to be patient. */
void store_set_patience(struct quench_store *store, bool patient);

/* Writes between these two land together, and durably. store_end rolls back unless given OK. */
enum quench_status store_begin(struct quench_store *store, struct quench_error *error);
enum quench_status store_end(struct quench_store *store, enum quench_status status,
                             struct quench_error *error);

/* Ids are never used twice. NULL strings are stored as empty; `created` is set here. */
enum quench_status store_add_run(struct quench_store *store, const struct quench_run *run,
                                 const struct quench_resources *resources, int64_t *id,
                                 struct quench_error *error);
/*
 * Rewrites what a job changes: status, kernels, message, phase, the fingerprints, tokens, layer
 * counts, fraction, times, memory, output size and bits per weight.
 */
enum quench_status store_update_run(struct quench_store *store, const struct quench_run *run,
                                    struct quench_error *error);
enum quench_status store_delete_run(struct quench_store *store, int64_t run,
                                    struct quench_error *error);
/* Deletes the other runs for that output whose process ended before they began. */
enum quench_status store_delete_unbegun(struct quench_store *store, const char *output, int64_t run,
                                        struct quench_error *error);
/* Gives a run new paths. Its former model and recipe are kept until the move is settled. */
enum quench_status store_move_run(struct quench_store *store, int64_t run, const char *model,
                                  const char *output, const char *recipe,
                                  struct quench_error *error);
/* Unless the new paths hold the `same` inputs, the former ones come back. */
enum quench_status store_settle_move(struct quench_store *store, int64_t run, bool same,
                                     struct quench_error *error);

/* A run without its modules. Free with store_run_free. */
struct stored_run {
    struct quench_run run;
    struct quench_resources resources;
};

enum quench_status store_load_run(struct quench_store *store, int64_t run,
                                  struct stored_run **result, struct quench_error *error);
void store_run_free(struct stored_run *run);
enum quench_status store_set_resources(struct quench_store *store, int64_t run,
                                       const struct quench_resources *resources,
                                       struct quench_error *error);

enum quench_status store_set_request(struct quench_store *store, int64_t run,
                                     enum run_request request, struct quench_error *error);
enum quench_status store_get_request(struct quench_store *store, int64_t run,
                                     enum run_request *request, struct quench_error *error);

/* Replaces the run's record of that module, if it has one. */
enum quench_status store_put_module(struct quench_store *store, int64_t run,
                                    const struct module_record *record, struct quench_error *error);
enum quench_status store_has_modules(struct quench_store *store, int64_t run, bool *has,
                                     struct quench_error *error);
/* Deletes the run's modules, similarities and source record. */
enum quench_status store_forget_results(struct quench_store *store, int64_t run,
                                        struct quench_error *error);
/* Layers with equal keys and sources have equal similarities. */
enum quench_status store_put_similarity(struct quench_store *store, int64_t run, uint64_t key,
                                        const struct quench_similarity *similarity,
                                        struct quench_error *error);
/* Whether the run has the layer's under that key. It takes that of a finished run of `source`. */
enum quench_status store_claim_similarity(struct quench_store *store, int64_t run, int layer,
                                          uint64_t key, uint64_t source, bool *has,
                                          struct quench_error *error);
/* A warning that the run already has is not added again. */
enum quench_status store_add_warning(struct quench_store *store, int64_t run, const char *text,
                                     struct quench_error *error);
/* Adds to the run's time in that phase. */
enum quench_status store_add_timing(struct quench_store *store, int64_t run, const char *phase,
                                    double seconds, struct quench_error *error);
/*
 * The newest finished run that wrote an output with that fingerprint at that absolute path; else
 * the newest there, if it recorded no fingerprint; else 0. A fingerprint of 0 matches any.
 */
enum quench_status store_find_output(struct quench_store *store, const char *output,
                                     uint64_t fingerprint, int64_t *run,
                                     struct quench_error *error);
enum quench_status store_put_evaluation(struct quench_store *store, int64_t run,
                                        const struct quench_evaluation *evaluation,
                                        struct quench_error *error);

/* The hash of some files' contents, under that of their stamp. 0 if none is remembered. */
enum quench_status store_remember_hash(struct quench_store *store, uint64_t stamp, uint64_t hash,
                                       struct quench_error *error);
enum quench_status store_recall_hash(struct quench_store *store, uint64_t stamp, uint64_t *hash,
                                     struct quench_error *error);

/* All that a run's committed results were made from: see struct identity and struct running_hash.
 */
struct source_record {
    uint64_t outline, stamp, sum;
    uint32_t *blocks;
    int count; /* of `blocks`; 0 once `sum` covers all weights */
};

enum quench_status store_put_source(struct quench_store *store, int64_t run,
                                    const struct source_record *record, struct quench_error *error);
/* `record` comes with room for its blocks, and is left alone if the run has none. */
enum quench_status store_get_source(struct quench_store *store, int64_t run,
                                    struct source_record *record, struct quench_error *error);

/* Only the latest are kept, and only if they are few. Their count is 0 if none have that key. */
enum quench_status store_put_samples(struct quench_store *store, uint64_t key,
                                     const struct samples *samples, const struct notes *notes,
                                     struct quench_error *error);
enum quench_status store_get_samples(struct quench_store *store, uint64_t key,
                                     struct samples *samples, struct notes *notes,
                                     struct quench_error *error);

/* *probe is NULL if none is stored under the key. */
enum quench_status store_get_probe(struct quench_store *store, const struct quench_model *model,
                                   uint64_t key, struct quench_probe **probe,
                                   struct quench_error *error);
/* Whether any stored probe is of a model of this shape. */
enum quench_status store_has_probe_like(struct quench_store *store,
                                        const struct quench_model *model, bool *has,
                                        struct quench_error *error);
/* Replaces any probe under that key; `created` is set here. */
enum quench_status store_put_probe(struct quench_store *store, uint64_t key, const char *model,
                                   const struct quench_probe *probe, struct quench_error *error);

/* `output` is that of the record's run. Any status but OK ends the walk and is returned. */
typedef enum quench_status module_visitor(void *context, const struct module_record *record,
                                          const char *output, struct quench_error *error);

/* A run's records, by index. */
enum quench_status store_visit_modules(struct quench_store *store, int64_t run,
                                       module_visitor *visit, void *context,
                                       struct quench_error *error);
/* The records with this key in finished runs, the newest run first. Indexed. */
enum quench_status store_visit_key(struct quench_store *store, uint64_t key, module_visitor *visit,
                                   void *context, struct quench_error *error);

#endif
