#include "engine/run/overlap.h"

#include <inttypes.h>
#include <stdlib.h>

#include "engine/store/store.h"
#include "engine/text/sketch.h"

#define KEY_FORMAT "sketch of tokens %016" PRIx64

static const double LEAST_TO_MENTION = 0.1;

enum quench_status overlap_remember(struct quench_store *store, const struct samples *samples,
                                    struct quench_error *error)
{
    char key[64], *sketch = sketch_make(samples);
    snprintf(key, sizeof key, KEY_FORMAT, samples->fingerprint);
    enum quench_status status =
        sketch ? quench_store_remember(store, key, sketch, error) : FAIL_MEMORY(error);
    free(sketch);
    return status;
}

enum quench_status overlap_check(struct quench_store *store, const struct quench_run *run,
                                 const struct samples *samples, struct notes *notes,
                                 struct quench_error *error)
{
    char key[64], *sketch;
    snprintf(key, sizeof key, KEY_FORMAT, run->token_fingerprint);
    TRY(quench_store_recall(store, key, &sketch, error));
    double overlap = sketch ? sketch_overlap(sketch, samples) : 0;
    if (overlap >= LEAST_TO_MENTION)
        notes_add(notes, QUENCH_WARNING,
                  "the evaluation text overlaps the calibration text (about %.0f%% of it), which "
                  "flatters "
                  "the figures: give other text with --text",
                  100 * overlap);
    free(sketch);
    return QUENCH_OK;
}
