/* Reading an importance matrix. */
#include "engine/formats/imatrix.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/base/wrong_file.h"

enum { FLOAT_BYTES = sizeof(float), MOST_ENTRIES = 1 << 18, LONGEST_NAME = 4096 };

#define MAKE_AGAIN "fetch it again, or make one with `quench imatrix`"

static enum quench_status add_entry(struct imatrix *imatrix, const struct imatrix_entry *entry,
                                    struct quench_error *error)
{
    if (!RESERVE(imatrix->entries, imatrix->capacity, imatrix->count + 1))
        return FAIL_MEMORY(error);
    imatrix->entries[imatrix->count++] = *entry;
    return QUENCH_OK;
}

/* ---- The GGUF form ---- */

static enum quench_status add_tensor(struct imatrix *imatrix, const struct gguf *gguf,
                                     const struct gguf_tensor *sums, struct quench_error *error)
{
    struct imatrix_entry entry = {.offset = sums->offset, .count = gguf_tensor_elements(sums)};
    char name[2 * GGUF_NAME_ROOM];
    memcpy(entry.name, sums->name, strlen(sums->name) - strlen(IMATRIX_SUMS));
    snprintf(name, sizeof name, "%s" IMATRIX_COUNTS, entry.name);
    const struct gguf_tensor *counts = gguf_tensor(gguf, name);
    if (counts) {
        entry.tokens_offset = counts->offset;
        entry.token_count = gguf_tensor_elements(counts);
    }
    if (!counts || sums->type != GGUF_F32 || counts->type != GGUF_F32 || entry.token_count < 1 ||
        entry.count % entry.token_count)
        return FAIL_INPUT(error, "%s lacks F32 sums and counts that match for %s: " MAKE_AGAIN,
                          imatrix->file.path, entry.name);
    return add_entry(imatrix, &entry, error);
}

static enum quench_status index_gguf(struct imatrix *imatrix, struct quench_error *error)
{
    const char *path = imatrix->file.path;
    struct gguf gguf;
    TRY(gguf_open(&gguf, path, error));
    const struct gguf_key *texts = gguf_key(&gguf, "imatrix.datasets");
    snprintf(imatrix->dataset, sizeof imatrix->dataset, "%s",
             texts && texts->text ? path_name(texts->text) : "");
    imatrix->chunks = gguf_integer(&gguf, "imatrix.chunk_count", 0);
    enum quench_status status = QUENCH_OK;
    for (int64_t i = 0; gguf.part_count == 1 && i < gguf.tensor_count && status == QUENCH_OK; i++)
        if (string_ends_with(gguf.tensors[i].name, IMATRIX_SUMS))
            status = add_tensor(imatrix, &gguf, &gguf.tensors[i], error);
    gguf_close(&gguf);
    if (status == QUENCH_OK && !imatrix->count)
        return FAIL_INPUT(error,
                          "%s is a GGUF file, but no importance matrix: --imatrix takes what "
                          "`quench imatrix` or llama-imatrix wrote",
                          path);
    return status;
}

/* ---- The legacy form ---- */

struct cursor {
    const struct file *file;
    int64_t offset, size;
};

static enum quench_status skip(struct cursor *cursor, int64_t bytes, struct quench_error *error)
{
    if (bytes < 0 || bytes > cursor->size - cursor->offset)
        return FAIL_INPUT(error, "%s is cut short or damaged at byte %" PRId64 ": " MAKE_AGAIN,
                          cursor->file->path, cursor->offset);
    cursor->offset += bytes;
    return QUENCH_OK;
}

static enum quench_status take(struct cursor *cursor, void *bytes, int64_t count,
                               struct quench_error *error)
{
    TRY(skip(cursor, count, error));
    return file_read(cursor->file, cursor->offset - count, bytes, count, error);
}

static enum quench_status index_legacy_entry(struct imatrix *imatrix, struct cursor *cursor,
                                             struct quench_error *error)
{
    struct imatrix_entry entry = {0};
    int32_t length, calls_and_count[2];
    TRY(take(cursor, &length, sizeof length, error));
    bool nameable = length > 0 && length < GGUF_NAME_ROOM; /* no tensor has a longer name */
    TRY(nameable ? take(cursor, entry.name, length, error)
                 : skip(cursor, length > 0 && length <= LONGEST_NAME ? length : -1, error));
    TRY(take(cursor, calls_and_count, sizeof calls_and_count, error));
    entry.offset = cursor->offset;
    entry.count = calls_and_count[1];
    TRY(skip(cursor, entry.count > 0 ? entry.count * FLOAT_BYTES : -1, error));
    return nameable ? add_entry(imatrix, &entry, error) : QUENCH_OK;
}

/* The legacy form has no magic, so a stranger shows by its impossible count of entries. */
static enum quench_status refuse_wrong_file(const char *path, const char *start,
                                            struct quench_error *error)
{
    TRY(wrong_file_refuse(path, start, error));
    return FAIL_INPUT(
        error, "%s is no importance matrix: %s", path,
        *start ? "calibration text goes to --calib, and `quench imatrix` makes an imatrix from it"
               : "it is empty or damaged, so " MAKE_AGAIN);
}

static enum quench_status index_entries(struct imatrix *imatrix, struct quench_error *error)
{
    struct cursor cursor = {&imatrix->file, sizeof(int32_t), file_size(&imatrix->file)};
    char start[WRONG_FILE_BYTES + 1] = "";
    TRY(file_read(&imatrix->file, 0, start, min64(cursor.size, sizeof start - 1), error));
    if (string_starts_with(start, GGUF_MAGIC))
        return index_gguf(imatrix, error);
    int32_t count;
    memcpy(&count, start, sizeof count);
    if (count < 1 || count > MOST_ENTRIES)
        return refuse_wrong_file(imatrix->file.path, start, error);
    for (int32_t i = 0; i < count; i++)
        TRY(index_legacy_entry(imatrix, &cursor, error));
    int32_t chunks_and_length[2]; /* the oldest files end before them */
    if (cursor.size - cursor.offset < (int64_t)sizeof chunks_and_length)
        return QUENCH_OK;
    TRY(take(&cursor, chunks_and_length, sizeof chunks_and_length, error));
    int64_t length = max64(min64(chunks_and_length[1], cursor.size - cursor.offset), 0);
    int64_t kept = min64(length, sizeof imatrix->dataset - 1);
    imatrix->chunks = chunks_and_length[0];
    return file_read(&imatrix->file, cursor.offset + length - kept, imatrix->dataset, kept, error);
}

/* ---- Both ---- */

/* An entry starts with its name, so a name serves as a key. */
static int compare_names(const void *a, const void *b)
{
    return strcmp(a, b);
}

static enum quench_status sort_entries(const struct imatrix *imatrix, struct quench_error *error)
{
    if (imatrix->count)
        qsort(imatrix->entries, (size_t)imatrix->count, sizeof *imatrix->entries, compare_names);
    for (int64_t i = 1; i < imatrix->count; i++)
        if (strcmp(imatrix->entries[i - 1].name, imatrix->entries[i].name) == 0)
            return FAIL_INPUT(error, "%s holds %s twice: " MAKE_AGAIN, imatrix->file.path,
                              imatrix->entries[i].name);
    return QUENCH_OK;
}

enum quench_status imatrix_open(struct imatrix *imatrix, const char *path,
                                struct quench_error *error)
{
    *imatrix = (struct imatrix){0};
    TRY(file_open(&imatrix->file, path, FILE_READ, error));
    enum quench_status status = index_entries(imatrix, error);
    if (status == QUENCH_OK)
        status = sort_entries(imatrix, error);
    if (status != QUENCH_OK)
        imatrix_close(imatrix);
    return status;
}

void imatrix_close(struct imatrix *imatrix)
{
    file_close(&imatrix->file);
    free(imatrix->entries);
    *imatrix = (struct imatrix){0};
}

static enum quench_status scan_floats(const struct imatrix *imatrix, const char *name,
                                      int64_t offset, int64_t count, uint64_t *fingerprint,
                                      struct quench_error *error)
{
    float values[4096];
    for (int64_t done = 0; done < count; done += COUNT_OF(values)) {
        int64_t part = min64(COUNT_OF(values), count - done);
        TRY(file_read(&imatrix->file, offset + done * FLOAT_BYTES, values, part * FLOAT_BYTES,
                      error));
        for (int64_t i = 0; i < part; i++)
            if (!isfinite(values[i]) || values[i] < 0)
                return FAIL_INPUT(error,
                                  "%s holds %g for %s, which no sum of squares or count can be; "
                                  "activations that overflow fp16 do this: " MAKE_AGAIN,
                                  imatrix->file.path, (double)values[i], name);
        *fingerprint = hash_bytes(*fingerprint, values, part * FLOAT_BYTES);
    }
    return QUENCH_OK;
}

enum quench_status imatrix_scan(const struct imatrix *imatrix, uint64_t *fingerprint,
                                struct quench_error *error)
{
    *fingerprint = 0;
    for (int64_t i = 0; i < imatrix->count; i++) {
        const struct imatrix_entry *entry = &imatrix->entries[i];
        *fingerprint = hash_string(*fingerprint, entry->name);
        TRY(scan_floats(imatrix, entry->name, entry->offset, entry->count, fingerprint, error));
        TRY(scan_floats(imatrix, entry->name, entry->tokens_offset, entry->token_count, fingerprint,
                        error));
    }
    return QUENCH_OK;
}

const struct imatrix_entry *imatrix_entry(const struct imatrix *imatrix, const char *name)
{
    return imatrix->count ? bsearch(name, imatrix->entries, (size_t)imatrix->count,
                                    sizeof *imatrix->entries, compare_names)
                          : NULL;
}

/* How the legacy form marks an expert that had no tokens. */
static bool all_equal(const float *values, int64_t count)
{
    for (int64_t i = 1; i < count; i++)
        if (values[i] != values[0])
            return false;
    return true;
}

enum quench_status imatrix_read(const struct imatrix *imatrix, const struct imatrix_entry *entry,
                                int row, float *sums, int64_t width, int64_t *tokens,
                                struct quench_error *error)
{
    TRY(file_read(&imatrix->file, entry->offset + row * width * FLOAT_BYTES, sums,
                  width * FLOAT_BYTES, error));
    if (entry->token_count * width != entry->count) {
        *tokens = entry->count > width && all_equal(sums, width) ? 0 : -1;
        return QUENCH_OK;
    }
    float count;
    TRY(file_read(&imatrix->file, entry->tokens_offset + (int64_t)row * FLOAT_BYTES, &count,
                  sizeof count, error));
    *tokens = (int64_t)fminf(fmaxf(count, 0), 1e18F);
    return QUENCH_OK;
}
