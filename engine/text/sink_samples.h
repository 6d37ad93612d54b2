/*
 * Sink samples have one token each. They are made up and put after the real ones. A sequence's
 * first token becomes the attention sink of all the rest, by a mechanism in the first layers that
 * rounding can break. A text shows a solver one first token for each sample, which is too few to
 * protect it.
 */
#ifndef QUENCH_TEXT_SINK_SAMPLES_H
#define QUENCH_TEXT_SINK_SAMPLES_H

#include "engine/text/samples.h"

enum { SINK_SAMPLE_BYTES = 20 }; /* its id, its start, and a worker's copy of that */

/* The most that are added to so many tokens. */
int64_t sink_samples_for(int64_t tokens);
/* Adds none if the samples all begin alike, since the model's prompts then will too. */
enum quench_status sink_samples_add(struct samples *samples, int64_t vocabulary_size,
                                    struct quench_error *error);

#endif
