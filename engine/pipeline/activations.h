/*
 * Activations with a row for each of the worker's tokens. The first rows lie on the device, the
 * next in RAM and the last in the scratch file. Spilled ones show one batch at a time through a
 * window.
 */
#ifndef QUENCH_PIPELINE_ACTIVATIONS_H
#define QUENCH_PIPELINE_ACTIVATIONS_H

#include "engine/pipeline/pipeline.h"
#include "engine/worker/location.h"

struct activations {
    struct worker *worker;
    int64_t rows;
    int64_t first_token;      /* that of row 0, among all the team's */
    struct matrix held;       /* the rows on the device */
    struct matrix window;     /* without rows if those are all */
    struct location location; /* of all rows */

    /* Optional: spilled rows that were gathered lately, each at its place in the token list. */
    struct matrix recent;
    int32_t *recent_tokens; /* on the host: whose row is at each place */
    int gathers;            /* of the same list in a row, for predicting time */
};

/* If `pooled`, with a row for each of the team's tokens. `share` of SHARES stays on the device. */
struct activations activations_open(struct pipeline *pipeline, struct arenas *arenas,
                                    enum element type, int64_t columns, bool pooled, int share);
/*
 * Takes room for lists of so many rows, so that spilled ones cross to the device once for their
 * `gathers`. No row may change after the first of them.
 */
void activations_keep_recent(struct activations *activations, struct arenas *arenas, int64_t rows,
                             int gathers);
/* Some of its rows, which share its window. */
struct activations activations_part(const struct activations *activations, int64_t first,
                                    int64_t count);
int64_t activations_row_bytes(const struct activations *activations);
/* Notes, for predicting time, that the phase will move each token's row this many times. */
void activations_count_transfers(const struct activations *activations, int transfers);
void activations_count_gather(const struct activations *activations);

/* Where rows are to be put before activations_store. A window holds whatever was there last. */
struct matrix activations_window(const struct activations *activations, int64_t first,
                                 int64_t count);
struct matrix activations_load(const struct activations *activations, int64_t first, int64_t count);
void activations_store(const struct activations *activations, int64_t first, int64_t count);

void activations_clear(const struct activations *activations);

/* Starts fetching rows that a later gather or combine will want. */
void activations_prefetch(const struct activations *activations, const int32_t *tokens,
                          int64_t count);
/* out[i] = scales[i] * the row of token i; `scales` is optional. */
void activations_gather(const struct activations *activations, struct token_list list,
                        struct buffer scales, struct matrix out);
/* The row of token i += in[i] */
void activations_combine(const struct activations *activations, struct token_list list,
                         struct matrix in);

#endif
