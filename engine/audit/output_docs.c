#include "engine/audit/output_docs.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/file.h"

static enum quench_status open_embedded(struct output_doc *doc, const char *output,
                                        enum doc_kind kind, enum file_mode mode,
                                        struct quench_error *error)
{
    struct gguf gguf;
    TRY(gguf_open(&gguf, output, error));
    const struct gguf_key *key = gguf_key(&gguf, DOC_KEYS[kind]);
    enum quench_status status;
    if (key && key->text) {
        doc->room = (struct piece){key->text_offset, key->text_bytes};
        status = file_open(&doc->file, gguf.parts[0].path, mode, error);
    } else {
        status = FAIL_INPUT(error, "%s has no key %s", output, DOC_KEYS[kind]);
    }
    gguf_close(&gguf);
    return status;
}

enum quench_status doc_open(struct output_doc *doc, const char *output, enum doc_kind kind,
                            enum file_mode mode, struct quench_error *error)
{
    *doc = (struct output_doc){.embedded = !path_is_folder(output)};
    if (doc->embedded)
        return open_embedded(doc, output, kind, mode, error);
    char *path = string_format("%s/%s", output, DOC_FILES[kind]);
    enum quench_status status =
        path ? file_open(&doc->file, path, mode, error) : FAIL_MEMORY(error);
    free(path);
    doc->room.bytes = status == QUENCH_OK ? file_size(&doc->file) : 0;
    return status;
}

enum quench_status doc_append(struct output_doc *doc, const char *text, int64_t length,
                              struct quench_error *error)
{
    if (doc->embedded && doc->length + length > doc->room.bytes)
        return FAIL(error, QUENCH_FAILED, "a key of %s outgrew its room; this is a bug in quench",
                    doc->file.path);
    doc->length += length;
    return file_write(&doc->file, doc->room.offset + doc->length - length, text, length, error);
}

enum quench_status doc_finish(const struct output_doc *doc, struct quench_error *error)
{
    if (!doc->embedded)
        TRY(file_resize(&doc->file, doc->length, error));
    return file_sync(&doc->file, error);
}

enum quench_status doc_save(const char *output, enum doc_kind kind, const char *text,
                            struct quench_error *error)
{
    if (!text)
        return FAIL_MEMORY(error);
    struct output_doc doc;
    enum quench_status status = doc_open(&doc, output, kind, FILE_UPDATE, error);
    if (status == QUENCH_OK)
        status = doc_append(&doc, text, (int64_t)strlen(text), error);
    if (status == QUENCH_OK)
        status = doc_finish(&doc, error);
    file_close(&doc.file);
    return status;
}

bool doc_names_adapter(const char *output)
{
    struct output_doc doc;
    struct quench_error ignored;
    char *yaml = doc_open(&doc, output, DOC_RECIPE, FILE_READ, &ignored) == QUENCH_OK &&
                         doc.room.bytes < 16 * MIB
                     ? NEW(char, doc.room.bytes + 1)
                     : NULL;
    bool named =
        yaml &&
        file_read(&doc.file, doc.room.offset, yaml, doc.room.bytes, &ignored) == QUENCH_OK &&
        (string_starts_with(yaml, "adapter:") || strstr(yaml, "\nadapter:"));
    file_close(&doc.file);
    free(yaml);
    return named;
}
