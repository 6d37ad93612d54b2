#include "engine/formats/gguf/file.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/header.h"
#include "engine/formats/parts.h"

bool gguf_recognise(const char *path)
{
    struct quench_error ignored;
    struct file file = {0};
    char magic[4], *found = parts_find_path(path);
    bool recognised = found && !path_is_folder(found) &&
                      file_open(&file, found, FILE_READ, &ignored) == QUENCH_OK &&
                      (string_has_extension(found, ".gguf") ||
                       (file_read(&file, 0, magic, sizeof magic, &ignored) == QUENCH_OK &&
                        memcmp(magic, GGUF_MAGIC, sizeof magic) == 0));
    file_close(&file);
    free(found);
    return recognised;
}

void gguf_close(struct gguf *gguf)
{
    for (int i = 0; i < gguf->part_count; i++)
        file_close(&gguf->parts[i]);
    for (int64_t i = 0; i < gguf->key_count; i++) {
        free(gguf->keys[i].name);
        free(gguf->keys[i].text);
    }
    free(gguf->parts);
    free(gguf->keys);
    free(gguf->tensors);
    *gguf = (struct gguf){0};
}

static enum quench_status open_alone(struct gguf *gguf, const char *path,
                                     struct quench_error *error)
{
    gguf->parts = path ? NEW(struct file, 1) : NULL;
    if (!gguf->parts)
        return FAIL_MEMORY(error);
    gguf->part_count = 1;
    TRY(file_open(gguf->parts, path, FILE_READ, error));
    return gguf_parse_header(gguf->parts, gguf, error);
}

static enum quench_status open_part(struct gguf *part, const char *whole, int number, int count,
                                    struct quench_error *error)
{
    char *path = parts_path(whole, number, count);
    enum quench_status status =
        path && !path_exists(path)
            ? FAIL_INPUT(error,
                         "%s is missing: keep all %d parts in one folder, under their own names",
                         path, count)
            : open_alone(part, path, error);
    if (status == QUENCH_OK && (gguf_integer(part, "split.no", -1) != number ||
                                gguf_integer(part, "split.count", -1) != count))
        status = FAIL_INPUT(error, "%s is not part %d of %d, as its name says: download it again",
                            path, number + 1, count);
    free(path);
    return status;
}

/* Takes the file and the tensors of `part`. */
static enum quench_status append_part(struct gguf *gguf, struct gguf *part,
                                      struct quench_error *error)
{
    int64_t parts = gguf->part_count, tensors = gguf->tensor_count;
    if (!RESERVE(gguf->parts, parts, parts + 1) ||
        !RESERVE(gguf->tensors, tensors, tensors + part->tensor_count))
        return FAIL_MEMORY(error);
    for (int64_t i = 0; i < part->tensor_count; i++) {
        part->tensors[i].part = gguf->part_count;
        gguf->tensors[gguf->tensor_count++] = part->tensors[i];
    }
    gguf->table_bytes += part->table_bytes;
    gguf->parts[gguf->part_count++] = part->parts[0];
    part->part_count = 0;
    return QUENCH_OK;
}

static enum quench_status open_parts(struct gguf *gguf, const char *whole, int count,
                                     struct quench_error *error)
{
    TRY(open_part(gguf, whole, 0, count, error));
    for (int i = 1; i < count; i++) {
        struct gguf part = {0};
        enum quench_status status = open_part(&part, whole, i, count, error);
        if (status == QUENCH_OK)
            status = append_part(gguf, &part, error);
        gguf_close(&part);
        TRY(status);
    }
    int64_t stated = gguf_integer(gguf, "split.tensors.count", gguf->tensor_count);
    if (stated != gguf->tensor_count)
        return FAIL_INPUT(error,
                          "the parts of %s hold %" PRId64 " tensors, not %" PRId64
                          ": they do not belong together, so download them again",
                          whole, gguf->tensor_count, stated);
    return QUENCH_OK;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(a, b); /* a tensor starts with its name */
}

static enum quench_status load(struct gguf *gguf, const char *path, struct quench_error *error)
{
    TRY(open_alone(gguf, path, error));
    int64_t count = gguf_integer(gguf, "split.count", 1);
    if (count > 1 && count <= MOST_PARTS) {
        gguf_close(gguf);
        char *whole = parts_whole_path(path);
        enum quench_status status =
            whole ? open_parts(gguf, whole, (int)count, error) : FAIL_MEMORY(error);
        free(whole);
        TRY(status);
    }
    qsort(gguf->tensors, (size_t)gguf->tensor_count, sizeof *gguf->tensors, by_name);
    for (int64_t i = 1; i < gguf->tensor_count; i++)
        if (by_name(&gguf->tensors[i - 1], &gguf->tensors[i]) == 0)
            return FAIL_INPUT(error, "%s is damaged: it holds %s twice; download or make it again",
                              path, gguf->tensors[i].name);
    return QUENCH_OK;
}

enum quench_status gguf_open(struct gguf *gguf, const char *path, struct quench_error *error)
{
    *gguf = (struct gguf){0};
    char *found = parts_find_path(path);
    enum quench_status status = found ? load(gguf, found, error) : FAIL_MEMORY(error);
    free(found);
    if (status != QUENCH_OK)
        gguf_close(gguf);
    return status;
}

const struct gguf_tensor *gguf_tensor(const struct gguf *gguf, const char *name)
{
    return bsearch(name, gguf->tensors, (size_t)gguf->tensor_count, sizeof *gguf->tensors, by_name);
}
