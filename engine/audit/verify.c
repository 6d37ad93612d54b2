/* The manifest itself, and the files that it lists. */
#include "engine/audit/verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/audit/file_set.h"
#include "engine/audit/listing.h"
#include "engine/base/hash.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/parts.h"
#include "engine/formats/requantized.h"
#include "engine/model/adapter.h"

static const int64_t LARGEST_MANIFEST = 256 * MIB;

/* ---- The manifest ---- */

static enum quench_status parse_manifest(struct verifying *verifying, const char *text,
                                         struct quench_error *error)
{
    int64_t length = verifying->doc.room.bytes;
    json_t *manifest = json_check_size(text, length, error) == QUENCH_OK
                           ? json_loadb(text, (size_t)length, 0, NULL)
                           : NULL;
    const char *seal = strstr(text, "\n" MANIFEST_SEAL);
    if (!seal || !checksum_is(manifest, "seal", hash_bytes(0, text, seal + 1 - text))) {
        FAULT(verifying, "%s is damaged or was edited, so no checksum can be trusted",
              doc_name(DOC_MANIFEST, verifying->doc.embedded));
        json_decref(manifest);
        return QUENCH_OK;
    }
    verifying->manifest = manifest;
    if (json_integer_value(json_object_get(manifest, "manifest")) != MANIFEST_VERSION)
        return FAIL_INPUT(error, "a newer quench wrote %s: verify it with that version",
                          verifying->path);
    return QUENCH_OK;
}

static enum quench_status load_manifest(struct verifying *verifying, struct quench_error *error)
{
    struct output_doc *doc = &verifying->doc;
    if (doc_open(doc, verifying->path, DOC_MANIFEST, FILE_READ, error) != QUENCH_OK) {
        FAULT(verifying,
              "there is no manifest to check against, since it is lost or quench did not write "
              "this: %s",
              error->message);
        return QUENCH_OK;
    }
    char *text;
    enum quench_status status = doc_read(doc, LARGEST_MANIFEST, &text, error);
    if (status == QUENCH_OK)
        status = parse_manifest(verifying, text, error);
    free(text);
    return status;
}

/* ---- Checksums ---- */

struct checking {
    struct verifying *verifying;
    struct reading reading;
    int part_count;
    json_t *listed; /* its keys are decoded names */

    /* The file at hand: */
    const char *name;
    struct file file;
};

static char *locate(const struct checking *checking, const char *name)
{
    const struct verifying *verifying = checking->verifying;
    if (!verifying->doc.embedded)
        return string_format("%s/%s", verifying->path, name);
    const char *first = verifying->doc.file.path;
    bool is_part = string_starts_with(name, MANIFEST_PART);
    char *whole = checking->part_count > 1 ? parts_whole_path(first) : string_copy(first),
         *path = NULL;
    if (whole && is_part)
        path = parts_path(whole,
                          (int)(strtol(name + strlen(MANIFEST_PART), NULL, 10) & MOST_PARTS) - 1,
                          checking->part_count);
    else if (whole && strcmp(name, MANIFEST_MMPROJ) == 0)
        path = listing_find_mmproj(whole);
    else if (whole)
        path = string_format("%s.%s", whole, name);
    free(whole);
    return path;
}

/* Names the module, if it lies in the damaged file at hand and is damaged itself. */
static enum quench_status check_module(void *context, const char *name, const json_t *module,
                                       struct quench_error *error)
{
    struct checking *checking = context;
    const char *file = json_string_value(json_object_get(module, "file"));
    if (!file || strcmp(file, checking->name) != 0)
        return QUENCH_OK;
    const json_t *pieces = json_object_get(module, "pieces");
    uint64_t checksum = 0;
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const json_t *pair = json_array_get(pieces, i);
        struct piece piece = {json_integer_value(json_array_get(pair, 0)),
                              json_integer_value(json_array_get(pair, 1))};
        if (piece.offset >= 0 && piece.bytes >= 0 &&
            piece.offset <= file_size(&checking->file) - piece.bytes)
            TRY(checksum_of_piece(&checking->file, piece, &checksum, error));
    }
    if (!checksum_is(module, "checksum", checksum))
        FAULT(checking->verifying, "%s is damaged: its bytes in %s do not match their checksum",
              name, path_name(checking->file.path));
    return QUENCH_OK;
}

static enum quench_status check_contents(struct checking *checking, const json_t *entry,
                                         struct quench_error *error)
{
    struct verifying *verifying = checking->verifying;
    const struct file *file = &checking->file;
    const char *shown = verifying->doc.embedded ? file->path : checking->name;
    int64_t bytes = file_size(file), written = json_integer_value(json_object_get(entry, "bytes"));
    verifying->verdict->file_count++;
    verifying->verdict->bytes += bytes;
    if (bytes != written) {
        FAULT(verifying, "%s has %" PRId64 " bytes, and was written with %" PRId64, shown, bytes,
              written);
        return QUENCH_OK;
    }
    bool holds_manifest = strcmp(file->path, verifying->doc.file.path) == 0;
    uint64_t checksum;
    TRY(checksum_of_file(file, (struct piece){0, bytes},
                         holds_manifest ? verifying->doc.room : (struct piece){0},
                         &checking->reading, &checksum, error));
    if (checksum_is(entry, "checksum", checksum))
        return QUENCH_OK;
    FAULT(verifying, "%s does not match its checksum", shown);
    return manifest_visit(verifying->manifest, "modules", check_module, checking, error);
}

static enum quench_status check_file(void *context, const char *name, const json_t *entry,
                                     struct quench_error *error)
{
    struct checking *checking = context;
    struct verifying *verifying = checking->verifying;
    if (name[0] == '/' || string_starts_with(name, "../") || strstr(name, "/../")) {
        FAULT(verifying, "the manifest lists %s, which lies outside the output", name);
        return QUENCH_OK;
    }
    char *path = locate(checking, name);
    if (!path)
        return FAIL_MEMORY(error);
    enum quench_status status = QUENCH_OK;
    checking->name = name;
    if (!path_exists(path))
        FAULT(verifying, "%s is missing", verifying->doc.embedded ? path : name);
    else if (file_open(&checking->file, path, FILE_READ, error) != QUENCH_OK)
        FAULT(verifying, "%s", error->message);
    else
        status = check_contents(checking, entry, error);
    file_close(&checking->file);
    free(path);
    return status;
}

/* ---- Accounting for files ---- */

static enum quench_status add_to_set(void *set, const char *name, const json_t *value,
                                     struct quench_error *error)
{
    (void)value;
    return json_object_set_new_nocheck(set, name, json_null()) ? FAIL_MEMORY(error) : QUENCH_OK;
}

static enum quench_status survey_file(void *context, const char *name, const json_t *entry,
                                      struct quench_error *error)
{
    struct checking *checking = context;
    checking->part_count += string_starts_with(name, MANIFEST_PART);
    checking->reading.total +=
        json_integer_value(json_object_get(entry, "bytes")) & (INT64_MAX >> 20);
    return add_to_set(checking->listed, name, entry, error);
}

static enum quench_status note_wrong_file(void *context, const char *name,
                                          struct quench_error *error)
{
    (void)error;
    struct checking *checking = context;
    if (name[0] == '.' || json_object_get(checking->listed, name) ||
        strcmp(name, DOC_FILES[DOC_MANIFEST]) == 0 || name_matches(name, "README.md " PAGE_PLOT))
        return QUENCH_OK;
    if (is_tokenizer_file(name) || strcmp(name, ADAPTER_CONFIG) == 0)
        FAULT(checking->verifying, "%s was added later, and changes what a loader reads", name);
    else
        notes_add(&checking->verifying->notes, QUENCH_WARNING,
                  "%s was added later, and is not checked", name);
    return QUENCH_OK;
}

static enum quench_status require_listed(void *context, const char *name,
                                         struct quench_error *error)
{
    (void)error;
    struct checking *checking = context;
    if (!json_object_get(checking->listed, name))
        FAULT(checking->verifying, "the source's file %s is not accounted for", name);
    return QUENCH_OK;
}

static enum quench_status verify_files(struct checking *checking, struct quench_error *error)
{
    struct verifying *verifying = checking->verifying;
    TRY(manifest_visit(verifying->manifest, "files", survey_file, checking, error));
    TRY(manifest_visit(verifying->manifest, "files", check_file, checking, error));
    if (verifying->doc.embedded)
        return QUENCH_OK;
    TRY(listing_visit_files(verifying->path, note_wrong_file, checking, error));
    if (!verifying->source)
        return QUENCH_OK;
    json_object_clear(checking->listed);
    TRY(manifest_visit(verifying->manifest, "source_files", add_to_set, checking->listed, error));
    return listing_visit_side_files(verifying->source->folder, require_listed, checking, error);
}

static enum quench_status verify_all(struct verifying *verifying, struct quench_error *error)
{
    if (!path_is_folder(verifying->path))
        TRY(output_is_requantized(verifying->path, &verifying->requantized, error));
    TRY(load_manifest(verifying, error));
    bool has_checksums = verifying->manifest && !verifying->requantized;
    if (verifying->manifest && !has_checksums)
        notes_add(&verifying->notes, QUENCH_WARNING,
                  "another tool has requantized it, so quench's checksums do not apply, and only "
                  "its tensors' values are checked");
    struct checking checking = {
        verifying, {verifying->observer, .what = "checking checksums"}, .listed = json_object()};
    enum quench_status status = !checking.listed ? FAIL_MEMORY(error)
                                : has_checksums  ? verify_files(&checking, error)
                                                 : QUENCH_OK;
    json_decref(checking.listed);
    TRY(status);
    TRY(verify_tensors(verifying, error));
    if (verifying->source && verifying->manifest)
        TRY(verify_source(verifying, error));
    return verifying->notes.failed ? FAIL_MEMORY(error) : QUENCH_OK;
}

enum quench_status quench_verify(const char *path, const struct quench_model *source,
                                 const struct quench_observer *observer,
                                 struct quench_verdict *verdict, struct quench_error *error)
{
    *verdict = (struct quench_verdict){0};
    if (!path_exists(path) && !quench_is_gguf(path))
        return FAIL_INPUT(error, "there is no %s: give a run's output, a folder or a GGUF file",
                          path);
    struct verifying verifying = {path, source, observer, .verdict = verdict};
    enum quench_status status = verify_all(&verifying, error);
    file_close(&verifying.doc.file);
    json_decref(verifying.manifest);
    verdict->notes = verifying.notes.items;
    verdict->note_count = verifying.notes.count;
    for (int64_t i = 0; i < verdict->note_count; i++)
        verdict->fault_count += verdict->notes[i].severity == QUENCH_REFUSAL;
    return status;
}

void quench_verdict_free(struct quench_verdict *verdict)
{
    notes_free(&(struct notes){.items = verdict->notes, .count = verdict->note_count});
    *verdict = (struct quench_verdict){0};
}
