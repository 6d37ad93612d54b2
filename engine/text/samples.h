/* The token sequences that calibrate or evaluate a model. */
#ifndef QUENCH_TEXT_SAMPLES_H
#define QUENCH_TEXT_SAMPLES_H

#include "engine/base/notes.h"

struct sample_request {
    const char *path;                            /* a list of sources; NULL for the bundled text */
    const char *column, *chat_format, *encoding; /* NULL to find them out */
    int64_t count, length;
    uint64_t seed;
    bool evaluation; /* takes the first windows, and the bundled evaluation text */
};

struct samples {
    int32_t *ids;    /* all samples, end to end; each id is inside the model's vocabulary */
    int64_t *starts; /* [count + 1] */
    uint8_t *kinds;  /* of the bundled text: an enum quench_text_kind for each sample; else NULL */
    int64_t count, longest;
    int64_t sink_samples; /* of `count`, the last so many: see sink samples.h */
    uint64_t fingerprint; /* without them */
};

/*
 * Up to request->count samples of up to request->length tokens, and at least one. Several sources
 * get equal shares, as far as they can fill them. A shortfall is a warning in `notes`. The
 * tokenizer is loaded only if needed, and is gone on return.
 */
enum quench_status samples_load(const struct quench_model *model,
                                const struct sample_request *request,
                                const struct quench_observer *observer, struct samples *samples,
                                struct notes *notes, struct quench_error *error);
void samples_free(struct samples *samples);

/*
 * The most RAM that samples_load takes, besides the ids that it returns. It only glances at each
 * file, and is quick enough to ask on every keystroke.
 */
int64_t samples_loading_bytes(const struct quench_model *model,
                              const struct sample_request *request);
/* What stays in RAM after it: the samples, and the bundled text or the network's libraries. */
int64_t samples_held_bytes(const struct sample_request *request);

#endif
