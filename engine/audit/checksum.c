#include "engine/audit/checksum.h"

#include <xxhash.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/observer.h"

enum quench_status reading_advance(struct reading *reading, int64_t amount,
                                   struct quench_error *error)
{
    reading->done += amount;
    return observer_tell(reading->observer, reading->what, min64(reading->done, reading->total),
                         reading->total, error);
}

static enum quench_status feed(XXH3_state_t *state, char *buffer, const struct file *file,
                               int64_t at, int64_t end, struct reading *reading,
                               struct quench_error *error)
{
    for (; at < end; at += CHECKSUM_RUN) {
        int64_t count = min64(CHECKSUM_RUN, end - at);
        TRY(file_read(file, at, buffer, count, error));
        XXH3_64bits_update(state, buffer, (size_t)count);
        TRY(reading_advance(reading, count, error));
    }
    return QUENCH_OK;
}

enum quench_status checksum_of_file(const struct file *file, struct piece range, struct piece hole,
                                    struct reading *reading, uint64_t *checksum,
                                    struct quench_error *error)
{
    XXH3_state_t *state = XXH3_createState();
    char *buffer = NEW(char, CHECKSUM_RUN);
    enum quench_status status =
        state && buffer && XXH3_64bits_reset(state) == XXH_OK
            ? feed(state, buffer, file, range.offset, hole.offset, reading, error)
            : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = feed(state, buffer, file, max64(range.offset, hole.offset + hole.bytes),
                      range.offset + range.bytes, reading, error);
    *checksum = status == QUENCH_OK ? XXH3_64bits_digest(state) : 0;
    XXH3_freeState(state);
    free(buffer);
    return status;
}

enum quench_status checksum_fold(const struct file *file, struct piece piece, char *buffer,
                                 const struct file *copy, int64_t offset, uint64_t *checksum,
                                 struct quench_error *error)
{
    for (int64_t done = 0; done < piece.bytes; done += CHECKSUM_RUN) {
        int64_t count = min64(CHECKSUM_RUN, piece.bytes - done);
        TRY(file_read(file, piece.offset + done, buffer, count, error));
        *checksum = hash_bytes(*checksum, buffer, count);
        if (copy)
            TRY(file_write(copy, offset + done, buffer, count, error));
    }
    return QUENCH_OK;
}

enum quench_status checksum_of_piece(const struct file *file, struct piece piece,
                                     uint64_t *checksum, struct quench_error *error)
{
    char *buffer = NEW(char, min64(piece.bytes, CHECKSUM_RUN));
    enum quench_status status =
        buffer ? checksum_fold(file, piece, buffer, NULL, 0, checksum, error) : FAIL_MEMORY(error);
    free(buffer);
    return status;
}
