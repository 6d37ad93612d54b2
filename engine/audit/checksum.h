/* The checksums in a manifest, and the progress of the passes that find them. */
#ifndef QUENCH_AUDIT_CHECKSUM_H
#define QUENCH_AUDIT_CHECKSUM_H

#include "engine/formats/layout.h"

/* A module's checksum is folded in chunks of this size, so it must never change. */
enum { CHECKSUM_RUN = 1 << 20 };

struct reading {
    const struct quench_observer *observer; /* may be NULL */
    const char *what;
    int64_t done, total;
};

/* Reports that `amount` more is done. QUENCH_STOPPED if the observer asks to stop. */
enum quench_status reading_advance(struct reading *reading, int64_t amount,
                                   struct quench_error *error);

/* XXH3-64 of a range of the file, less `hole`, which may be empty. `xxhsum -H3` agrees. */
enum quench_status checksum_of_file(const struct file *file, struct piece range, struct piece hole,
                                    struct reading *reading, uint64_t *checksum,
                                    struct quench_error *error);
/*
 * Folds one more piece of a module into *checksum, through a buffer of CHECKSUM_RUN bytes or of the
 * piece's size. If there is a `copy`, the piece is also written there, at `offset`.
 */
enum quench_status checksum_fold(const struct file *file, struct piece piece, char *buffer,
                                 const struct file *copy, int64_t offset, uint64_t *checksum,
                                 struct quench_error *error);
/* The same with a buffer of its own, and no copy. */
enum quench_status checksum_of_piece(const struct file *file, struct piece piece,
                                     uint64_t *checksum, struct quench_error *error);

#endif
