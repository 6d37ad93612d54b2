/* What stat() says of some files. While it stays the same, so do their contents. */
#ifndef QUENCH_BASE_STAMP_H
#define QUENCH_BASE_STAMP_H

#include "engine/base/file.h"

/* Start from {0}. */
struct stamp {
    uint64_t files; /* hash of inodes, sizes, mtimes and ctimes: equal wherever they are mounted */
    uint64_t devices; /* hash of device numbers */
    int tick_ms;      /* the coarsest timestamp resolution among those that changed lately */
};

void stamp_add_file(struct stamp *stamp, const struct file *file);
/* Follows links. Returns whether it is a regular file. */
bool stamp_add_path(struct stamp *stamp, const char *path);
uint64_t stamp_hash(struct stamp stamp);
/*
 * A write in the same clock tick as the last one leaves the times as they were. So call this
 * between taking a stamp and reading what it is to vouch for.
 */
void stamp_settle(struct stamp stamp);

#endif
