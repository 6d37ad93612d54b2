#include "engine/formats/docs.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/file.h"
#include "engine/formats/gguf/gguf.h"

const char *const DOC_FILES[DOC_COUNT] = {[DOC_RECIPE] = "quench-recipe.yaml",
                                          [DOC_CARD] = "QUENCH.md",
                                          [DOC_MANIFEST] = "quench-manifest.json"};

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
        return FAIL(error, QUENCH_FAILED, "a key of %s outgrew its space; this is a bug in quench",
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

enum quench_status doc_read(struct output_doc *doc, int64_t limit, char **text,
                            struct quench_error *error)
{
    doc->room.bytes = min64(doc->room.bytes, limit);
    *text = NEW(char, doc->room.bytes + 1);
    return *text ? file_read(&doc->file, doc->room.offset, *text, doc->room.bytes, error)
                 : FAIL_MEMORY(error);
}

const char *doc_name(enum doc_kind kind, bool embedded)
{
    return (embedded ? DOC_KEYS : DOC_FILES)[kind];
}

enum quench_status output_visit_parts(const char *output, part_visitor *visit, void *context,
                                      struct quench_error *error)
{
    struct gguf gguf;
    TRY(gguf_open(&gguf, output, error));
    const struct gguf_key *key = gguf_key(&gguf, DOC_KEYS[DOC_MANIFEST]);
    struct piece manifest = {key ? key->text_offset : 0, key ? key->text_bytes : 0};
    enum quench_status status = QUENCH_OK;
    for (int i = 0; i < gguf.part_count && status == QUENCH_OK; i++)
        status = visit(context, i, gguf.parts[i].path, i ? (struct piece){0} : manifest, error);
    gguf_close(&gguf);
    return status;
}

bool doc_names_adapter(const char *output)
{
    struct output_doc doc;
    struct quench_error ignored;
    char *yaml = NULL;
    bool named = doc_open(&doc, output, DOC_RECIPE, FILE_READ, &ignored) == QUENCH_OK &&
                 doc_read(&doc, 16 * MIB, &yaml, &ignored) == QUENCH_OK &&
                 (string_starts_with(yaml, "adapter:") || strstr(yaml, "\nadapter:"));
    file_close(&doc.file);
    free(yaml);
    return named;
}
