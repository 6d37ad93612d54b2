/*
 * The activations that are alive at a resume point, so that a run can go on from there without
 * computing the layers before it again. The bytes lie alike wherever the data lives, and however
 * many workers hold it.
 */
#ifndef QUENCH_PIPELINE_SNAPSHOT_H
#define QUENCH_PIPELINE_SNAPSHOT_H

#include "engine/pipeline/activations.h"

/* The start of a sublayer, or the point in it after that many experts. */
struct resume_point {
    int sublayer, expert;
};

/* Of its bytes, this worker holds one range. */
struct snapshot_part {
    int64_t bytes;
    int64_t start, held_bytes;
    struct location held;
};

enum { SNAPSHOT_MAX_PARTS = 2 * DECODER_MAX_STATES + 14 };

struct snapshot {
    struct pipeline *pipeline;
    struct resume_point resume_point;
    int part_count;
    struct snapshot_part parts[SNAPSHOT_MAX_PARTS];
    int64_t bytes;
};

void snapshot_add(struct snapshot *snapshot, struct snapshot_part part);
void snapshot_add_activations(struct snapshot *snapshot, const struct activations *activations);
void snapshot_add_whole(struct snapshot *snapshot, struct location location, int64_t bytes);

/*
 * Copy the parts, end to end, to or from a file at `offset`. Failures stick to the worker. A team
 * writes together, and only rank 0 has the file; each worker reads by itself.
 */
void snapshot_write(const struct snapshot *snapshot, const struct file *file, int64_t offset);
void snapshot_read(const struct snapshot *snapshot, const struct file *file, int64_t offset);

#endif
