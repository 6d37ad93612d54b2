#include "engine/audit/manifest.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/audit/file_set.h"
#include "engine/audit/listing.h"
#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/output_adapter.h"
#include "engine/formats/parts.h"
#include "engine/model/files.h"
#include "engine/model/fingerprint.h"

enum { FLUSH_BYTES = 1 << 16 };

/* ---- Names ---- */

static bool is_plain(char byte)
{
    return byte >= ' ' && byte < 0x7f && !strchr("%\"\\", byte);
}

static int64_t encoded_length(const char *name)
{
    int64_t length = 0;
    for (; *name; name++)
        length += is_plain(*name) ? 1 : 3;
    return length;
}

static void put_text(struct manifest *manifest, const char *text)
{
    builder_append(&manifest->waiting, "\"", 1);
    for (; *text; text++) {
        if (is_plain(*text))
            builder_append(&manifest->waiting, text, 1);
        else
            builder_format(&manifest->waiting, "%%%02X", (unsigned char)*text);
    }
    builder_append(&manifest->waiting, "\"", 1);
}

/* The caller frees; NULL when memory runs out. */
static char *decode(const char *name)
{
    struct builder text = {0};
    for (; *name; name++) {
        char byte = *name;
        if (byte == '%' && isxdigit((unsigned char)name[1]) && isxdigit((unsigned char)name[2])) {
            byte = (char)strtol((char[]){name[1], name[2], 0}, NULL, 16);
            name += 2;
        }
        builder_append(&text, &byte, 1);
    }
    return builder_finish(&text);
}

int64_t manifest_room(const struct qconfig *qconfig, int64_t tensor_count)
{
    enum { HEADING = 1024, SOURCE_TENSOR = 20, TENSOR = 96, MODULE = 192, PART = 96 };
    const struct quench_model *model = qconfig->model;
    int64_t bytes = HEADING + encoded_length(model->info.architecture) + tensor_count * TENSOR +
                    (qconfig->split_bytes ? tensor_count + 2 : 2) * PART;
    for (int i = 0; i < model->checkpoint.tensor_count; i++)
        bytes += SOURCE_TENSOR + encoded_length(model->checkpoint.tensors[i].name);
    for (int i = 0; i < model->info.module_count; i++)
        if (qconfig_scheme(qconfig, i))
            bytes += MODULE + encoded_length(model->modules[i].about.name);
    return bytes;
}

/* ---- JSON, a piece at a time ---- */

#define STEP(manifest, call)                                                                       \
    ((void)((manifest)->status == QUENCH_OK && ((manifest)->status = (call))))

static void flush(struct manifest *manifest)
{
    struct builder *waiting = &manifest->waiting;
    STEP(manifest, waiting->failed ? FAIL_MEMORY(manifest->error)
                                   : doc_append(&manifest->doc, waiting->text, waiting->length,
                                                manifest->error));
    waiting->length = 0;
}

static void put_key(struct manifest *manifest, const char *key)
{
    if (manifest->waiting.length >= FLUSH_BYTES)
        flush(manifest);
    builder_format(&manifest->waiting, "%s\n  ", manifest->first ? "" : ",");
    manifest->first = false;
    put_text(manifest, key);
    builder_format(&manifest->waiting, ": ");
}

static void put_pair(struct manifest *manifest, const char *key, const char *value)
{
    put_key(manifest, key);
    put_text(manifest, value);
}

static void put_hash(struct manifest *manifest, const char *key, uint64_t hash)
{
    put_key(manifest, key);
    builder_format(&manifest->waiting, "\"%016" PRIx64 "\"", hash);
}

static void next_section(struct manifest *manifest, const char *name)
{
    builder_format(&manifest->waiting, "\n},\n\"%s\": {", name);
    manifest->first = true;
}

/* ---- The source ---- */

struct fates {
    const struct qconfig *qconfig;
    const char **of; /* for each source tensor; NULL while unknown */
};

static void note_kept(void *context, const struct quench_tensor *tensor)
{
    const struct fates *fates = context;
    int index = checkpoint_find(&fates->qconfig->model->checkpoint, tensor->name);
    if (index != NONE && !fates->of[index])
        fates->of[index] = FATE_KEPT;
}

/* Of a tensor that is not quantized, and whose name the output lacks. */
static const char *other_fate(const struct output *output, int tensor)
{
    const struct quench_model *model = output->qconfig->model;
    const struct tensor_use *use = &model->uses[tensor];
    if (use->unused)
        return FATE_DROPPED;
    if (use->extra && output->container->holds_extra &&
        output->container->holds_extra(output->qconfig, tensor))
        return "converted";
    bool keeps_names = !output->container->decoder_only &&
                       string_ends_with(output->layout.files[0].name, ".safetensors");
    if (keeps_names && use->first_module != NONE)
        return output->qconfig->modules[use->first_module].action == QUENCH_DROP ? FATE_DROPPED
                                                                                 : "converted";
    return keeps_names || use->extra ||
                   string_ends_with(model->checkpoint.tensors[tensor].name, ".inv_freq")
               ? FATE_DROPPED
               : "converted";
}

static void put_source_tensors(struct manifest *manifest)
{
    const struct output *output = manifest->output;
    const struct quench_model *model = output->qconfig->model;
    struct fates fates = {output->qconfig, NEW(const char *, model->checkpoint.tensor_count)};
    if (!fates.of) {
        STEP(manifest, FAIL_MEMORY(manifest->error));
        return;
    }
    for (int i = 0; i < model->info.module_count; i++)
        if (qconfig_scheme(output->qconfig, i) && !model->modules[i].about.tied)
            fates.of[model->modules[i].tensor] =
                model->checkpoint.tensors[model->modules[i].tensor].rank == 2 ? FATE_QUANTIZED
                                                                              : FATE_SPLIT;
    output->container->list_tensors(output->qconfig, note_kept, &fates);
    for (int i = 0; i < model->checkpoint.tensor_count; i++)
        put_pair(manifest, model->checkpoint.tensors[i].name,
                 fates.of[i] ? fates.of[i] : other_fate(output, i));
    free((void *)fates.of);
}

static enum quench_status put_side_file(void *context, const char *name, struct quench_error *error)
{
    (void)error;
    struct manifest *manifest = context;
    const struct quench_model *model = manifest->output->qconfig->model;
    struct quench_model output = {.folder = manifest->output->folder};
    bool rewritten = strcmp(name, "config.json") == 0 ||
                     model_file_folder(model, name) != model->folder || /* it is the adapter's */
                     (string_ends_with(name, ".json") &&
                      model_file_bytes(&output, name) != model_file_bytes(model, name));
    for (int i = 0; i < DOC_COUNT; i++)
        rewritten |= strcmp(name, DOC_FILES[i]) == 0;
    put_pair(manifest, name,
             name_matches(name, "README.md") && folder_has(manifest->output->folder, SOURCE_CARD)
                 ? "copied as " SOURCE_CARD
             : !folder_has(manifest->output->folder, name) ? "left out"
             : rewritten                                   ? "rewritten"
                                                           : "copied");
    return manifest->status;
}

/* ---- The output ---- */

static void put_tensor(void *context, const struct quench_tensor *tensor)
{
    struct manifest *manifest = context;
    if (manifest->output->layout.has_mmproj && parts_is_mmproj_tensor(tensor->name))
        return; /* that file has only its checksum */
    put_key(manifest, tensor->name);
    builder_format(&manifest->waiting, "%" PRId64, tensor->bytes);
}

void manifest_begin(struct manifest *manifest, const char *path, const struct output *output,
                    const struct doc_inputs *inputs, struct source_hashes source,
                    struct quench_error *error)
{
    const struct quench_model *model = output->qconfig->model;
    *manifest = (struct manifest){output, .first = true, .error = error};
    manifest->status = doc_open(&manifest->doc, path, DOC_MANIFEST, FILE_UPDATE, error);
    builder_format(&manifest->waiting, "{\n\"manifest\": %d,\n\"about\": {", MANIFEST_VERSION);
    put_pair(manifest, "architecture", model->info.architecture);
    put_pair(manifest, "method", inputs->summary->method);
    put_pair(manifest, "format", inputs->summary->format);
    put_pair(manifest, "scheme", inputs->summary->scheme);
    uint64_t config = 0;
    STEP(manifest, config_hash(model->config, false, &config, error));
    next_section(manifest, "source");
    put_hash(manifest, "weights", source.weights);
    put_hash(manifest, "config", config);
    put_hash(manifest, "tokenizer", source.tokenizer);
    next_section(manifest, "source_files");
    if (!manifest->doc.embedded)
        STEP(manifest, listing_visit_side_files(model->folder, put_side_file, manifest, error));
    next_section(manifest, "source_tensors");
    put_source_tensors(manifest);
    next_section(manifest, "tensors");
    output->container->list_tensors(output->qconfig, put_tensor, manifest);
    next_section(manifest, "modules");
}

struct file_name {
    char text[32];
};

static const char *weights_name(const struct manifest *manifest, int file, struct file_name *room)
{
    const struct layout *layout = &manifest->output->layout;
    if (layout->has_mmproj && file == layout->file_count - 1)
        return MANIFEST_MMPROJ;
    snprintf(room->text, sizeof room->text, MANIFEST_PART "%d", file + 1);
    return manifest->doc.embedded ? room->text : layout->files[file].name;
}

void manifest_add_module(struct manifest *manifest, int module,
                         const struct quench_module_result *result, uint64_t checksum)
{
    const struct placement *placement = &manifest->output->layout.modules[module];
    struct builder *text = &manifest->waiting;
    put_key(manifest, result->name);
    builder_format(text, "{\"scheme\": \"%s\", \"%s_error\": %.6g, \"file\": ", result->scheme,
                   result->error_kind, isfinite(result->error) ? result->error : -1);
    put_text(manifest, weights_name(manifest, placement->file, &(struct file_name){0}));
    builder_format(text, ", \"pieces\": [");
    for (int i = 0; i < placement->piece_count; i++)
        builder_format(text, "%s[%" PRId64 ", %" PRId64 "]", i ? ", " : "",
                       placement->pieces[i].offset, placement->pieces[i].bytes);
    builder_format(text, "], \"checksum\": \"%016" PRIx64 "\"}", checksum);
}

static void put_checksum(struct manifest *manifest, const char *name, const struct file *file,
                         struct piece hole)
{
    uint64_t checksum = 0;
    int64_t bytes = file_size(file);
    STEP(manifest, checksum_of_file(file, (struct piece){0, bytes}, hole, &manifest->reading,
                                    &checksum, manifest->error));
    manifest->fingerprint += output_fingerprint_part(name, checksum);
    put_key(manifest, name);
    builder_format(&manifest->waiting, "{\"bytes\": %" PRId64 ", \"checksum\": \"%016" PRIx64 "\"}",
                   bytes, checksum);
}

static enum quench_status put_file(void *context, const char *name, struct quench_error *error)
{
    struct manifest *manifest = context;
    const char *inside = strchr(name, '/');
    bool embedded = manifest->doc.embedded;
    if (embedded ? !inside : strcmp(name, DOC_FILES[DOC_MANIFEST]) == 0)
        return QUENCH_OK;
    char *path = string_format("%s/%s", manifest->output->folder, name);
    /* The one folder beside a GGUF file is its adapter. */
    char *label = embedded ? string_format(OUTPUT_ADAPTER_FOLDER "%s", inside) : string_copy(name);
    struct file file = {0};
    STEP(manifest, path && label ? file_open(&file, path, FILE_READ, error) : FAIL_MEMORY(error));
    if (manifest->status == QUENCH_OK)
        put_checksum(manifest, label, &file, (struct piece){0});
    file_close(&file);
    free(path);
    free(label);
    return manifest->status;
}

enum quench_status manifest_finish(struct manifest *manifest,
                                   const struct quench_observer *observer)
{
    const struct output *output = manifest->output;
    struct output_doc *doc = &manifest->doc;
    manifest->reading = (struct reading){observer, .what = "taking checksums"};
    for (int i = 0; i < output->layout.file_count; i++)
        manifest->reading.total += output->layout.files[i].bytes;
    next_section(manifest, "files");
    for (int i = 0; doc->embedded && i < output->layout.file_count; i++)
        put_checksum(manifest, weights_name(manifest, i, &(struct file_name){0}), &output->files[i],
                     i == 0 ? doc->room : (struct piece){0});
    STEP(manifest, listing_visit_files(output->folder, put_file, manifest, manifest->error));
    builder_format(&manifest->waiting, "\n},\n");
    flush(manifest);
    uint64_t seal = 0;
    STEP(manifest, checksum_of_file(&doc->file, (struct piece){doc->room.offset, doc->length},
                                    (struct piece){0}, &manifest->reading, &seal, manifest->error));
    builder_format(&manifest->waiting, MANIFEST_SEAL "%016" PRIx64 "\"\n}\n", seal);
    flush(manifest);
    STEP(manifest, doc_finish(doc, manifest->error));
    file_close(&doc->file);
    free(manifest->waiting.text);
    return manifest->status;
}

/* ---- Reading ---- */

bool checksum_is(const json_t *owner, const char *key, uint64_t checksum)
{
    char text[17];
    const char *stored = json_string_value(json_object_get(owner, key));
    snprintf(text, sizeof text, "%016" PRIx64, checksum);
    return stored && strcmp(stored, text) == 0;
}

enum quench_status manifest_visit(const json_t *manifest, const char *section,
                                  member_visitor *visit, void *context, struct quench_error *error)
{
    const char *key;
    json_t *value;
    json_object_foreach(json_object_get(manifest, section), key, value)
    {
        char *name = decode(key);
        enum quench_status status = name ? visit(context, name, value, error) : FAIL_MEMORY(error);
        free(name);
        TRY(status);
    }
    return QUENCH_OK;
}
