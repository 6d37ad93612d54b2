/* Rows of integer codes, decoded through their groups' scales and zeros. */
#ifndef QUENCH_FORMATS_HF_GROUPS_H
#define QUENCH_FORMATS_HF_GROUPS_H

#include "engine/formats/plain.h"

/* Which group each column is in. */
struct grouping {
    int64_t columns, size;
    int32_t *table; /* [columns], or NULL where groups are runs of `size`; the owner frees it */
};

/* Fills the table from an I32 g_idx, unless that is absent or says that groups are runs. */
enum quench_status grouping_load(struct grouping *grouping, struct position g_idx,
                                 struct quench_error *error);

/* values[k] = (codes[k] - zeros[g]) * scales[g], where g is the group of column k. */
void grouping_decode_row(const struct grouping *grouping, float *values, const uint8_t *codes,
                         const float *scales, const float *zeros);

#endif
