/* Rotary frequencies, from either spelling of the config: rope_scaling or rope_parameters. */
#ifndef QUENCH_MODEL_ROPE_H
#define QUENCH_MODEL_ROPE_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

enum rope_scaling { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_LONG, ROPE_PROPORTIONAL };

/* Scaling is already applied: channel pair i turns by position * frequencies[i]. */
struct rope {
    int64_t head_size, width; /* r, the rotated channels of a head */
    float *frequencies;       /* [r/2] */
    float *long_frequencies;  /* optional: for samples longer than `long_after` */
    int64_t long_after;
    float magnitude;    /* multiplies cosine and sine */
    float query_growth; /* queries are times 1 + this * ln(1 + position / trained_positions) */
    float score_scale;  /* multiplies the scores of latent attention */

    /* Where the frequencies came from, for formats that store that: */
    enum rope_scaling scaling;
    double theta, factor;
    int64_t trained_positions;
    bool unusual_ramp; /* YaRN's betas or truncation are not the defaults */
};

static inline float rope_plain_frequency(const struct rope *rope, int64_t pair)
{
    return 1 / powf((float)rope->theta, (float)(2 * pair) / (float)rope->width);
}

struct architecture;

/* Fills the decoder's ropes, for full and windowed layers' heads. Failures stick to the settings.
 */
void ropes_make(struct architecture *architecture, int64_t head_size, int64_t windowed_size);

#endif
