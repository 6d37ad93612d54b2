#include "engine/audit/output_docs.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/file.h"

static enum quench_status open_embedded(struct paper *paper, const char *output,
                                        enum paper_kind kind, enum file_mode mode,
                                        struct quench_error *error)
{
    struct gguf gguf;
    TRY(gguf_open(&gguf, output, error));
    const struct gguf_key *key = gguf_key(&gguf, PAPER_KEYS[kind]);
    enum quench_status status;
    if (key && key->text) {
        paper->room = (struct piece){key->text_offset, key->text_bytes};
        status = file_open(&paper->file, gguf.parts[0].path, mode, error);
    } else {
        status = FAIL_INPUT(error, "%s has no key %s", output, PAPER_KEYS[kind]);
    }
    gguf_close(&gguf);
    return status;
}

enum quench_status paper_open(struct paper *paper, const char *output, enum paper_kind kind,
                              enum file_mode mode, struct quench_error *error)
{
    *paper = (struct paper){.embedded = !path_is_folder(output)};
    if (paper->embedded)
        return open_embedded(paper, output, kind, mode, error);
    char *path = string_format("%s/%s", output, PAPER_FILES[kind]);
    enum quench_status status =
        path ? file_open(&paper->file, path, mode, error) : FAIL_MEMORY(error);
    free(path);
    paper->room.bytes = status == QUENCH_OK ? file_size(&paper->file) : 0;
    return status;
}

enum quench_status paper_append(struct paper *paper, const char *text, int64_t length,
                                struct quench_error *error)
{
    if (paper->embedded && paper->length + length > paper->room.bytes)
        return FAIL(error, QUENCH_FAILED, "a key of %s outgrew its room; this is a bug in quench",
                    paper->file.path);
    paper->length += length;
    return file_write(&paper->file, paper->room.offset + paper->length - length, text, length,
                      error);
}

enum quench_status paper_finish(const struct paper *paper, struct quench_error *error)
{
    if (!paper->embedded)
        TRY(file_resize(&paper->file, paper->length, error));
    return file_sync(&paper->file, error);
}

enum quench_status paper_save(const char *output, enum paper_kind kind, const char *text,
                              struct quench_error *error)
{
    if (!text)
        return FAIL_MEMORY(error);
    struct paper paper;
    enum quench_status status = paper_open(&paper, output, kind, FILE_UPDATE, error);
    if (status == QUENCH_OK)
        status = paper_append(&paper, text, (int64_t)strlen(text), error);
    if (status == QUENCH_OK)
        status = paper_finish(&paper, error);
    file_close(&paper.file);
    return status;
}

bool paper_names_adapter(const char *output)
{
    struct paper paper;
    struct quench_error ignored;
    char *yaml = paper_open(&paper, output, PAPER_RECIPE, FILE_READ, &ignored) == QUENCH_OK &&
                         paper.room.bytes < 16 * MIB
                     ? NEW(char, paper.room.bytes + 1)
                     : NULL;
    bool named =
        yaml &&
        file_read(&paper.file, paper.room.offset, yaml, paper.room.bytes, &ignored) == QUENCH_OK &&
        (string_starts_with(yaml, "adapter:") || strstr(yaml, "\nadapter:"));
    file_close(&paper.file);
    free(yaml);
    return named;
}
