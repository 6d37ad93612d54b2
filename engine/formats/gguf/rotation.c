#include "engine/formats/gguf/rotation.h"

#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"

#define ARCHITECTURES "llama qwen3 qwen3moe qwen35 qwen35moe qwen3next"
#define TRANSFORM "normalized-sylvester-walsh-hadamard"
#define AXIS "input-last-dimension"

/* No quantized matrix has a width that the first does not divide. */
enum { SMALLEST_BLOCK = 32, LARGEST_BLOCK_READ = 1 << 16, MOST_WIDTHS = 64, MOST_SIGNS = 1 << 24 };

/* ---- Writing ---- */

enum quench_status gguf_rotation_block(const struct quench_model *model, int64_t *block,
                                       struct quench_error *error)
{
    const struct gguf_family *family = gguf_family_of(model);
    if (!family || !name_matches(family->architecture, ARCHITECTURES))
        return FAIL_INPUT(error,
                          "llama.cpp rotates only its architectures llama, qwen3, qwen3moe, "
                          "qwen35, qwen35moe and qwen3next, and not %s: leave out --rotate",
                          family ? family->architecture : model->info.architecture);
    *block = HADAMARD_USUAL_BLOCK;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *about = &model->modules[i].about;
        while (!about->extra && about->columns % SMALLEST_BLOCK == 0 && about->columns % *block)
            *block /= 2;
    }
    return QUENCH_OK;
}

/* Of llama.cpp's graphs for prediction layers, only qwen35's undoes the embedding's rotation. */
void gguf_review_rotation(const struct qconfig *qconfig, struct notes *notes)
{
    if (qconfig->rotation_block && contents_prediction_layers(qconfig) &&
        strcmp(gguf_family_of(qconfig->model)->architecture, "qwen35") != 0 &&
        qconfig_rotation(qconfig, qconfig->model->decoder->embedding).block)
        notes_add(notes, QUENCH_REFUSAL,
                  "llama.cpp cannot run this model's MTP layers on a tied embedding that is "
                  "rotated: drop them with --set 'mtp.*=drop', give --token-embedding-type BF16, "
                  "or leave out --rotate");
}

static bool is_rotated(const struct qconfig *qconfig, const struct content *content)
{
    return content->kind == CONTENT_ROWS && qconfig_rotation(qconfig, content->module).block;
}

/* Returns how many of the matrices are rotated, a tied embedding aside, and maybe puts their names.
 */
static int64_t put_names(struct gguf_writer *writer, const struct qconfig *qconfig,
                         const struct content *contents, int64_t count)
{
    int64_t named = 0;
    for (const struct content *content = contents; content < contents + count; content++) {
        if (!is_rotated(qconfig, content) || content->module == qconfig->model->decoder->embedding)
            continue;
        named++;
        if (writer)
            gguf_put_string(writer, content->tensor.name, (int64_t)strlen(content->tensor.name));
    }
    return named;
}

/* The same for the distinct widths, in ascending order, or for their signs. */
static int64_t put_signs(struct gguf_writer *writer, const struct qconfig *qconfig,
                         const struct content *contents, int64_t count, bool values)
{
    struct hadamard own = hadamard_of_block(qconfig->rotation_block);
    int64_t items = 0;
    for (int64_t last = 0, width;; last = width) {
        width = INT64_MAX;
        for (const struct content *content = contents; content < contents + count; content++)
            if (is_rotated(qconfig, content) && content->tensor.shape[0] > last)
                width = min64(width, content->tensor.shape[0]);
        if (width == INT64_MAX)
            return items;
        for (int64_t i = 0; i < (values ? width : 1); i++, items++)
            if (writer)
                gguf_put_bytes(writer, &(int32_t){values ? hadamard_sign(own, i) : (int32_t)width},
                               sizeof(int32_t));
    }
}

void gguf_put_rotation(struct gguf_writer *writer, const struct qconfig *qconfig,
                       const struct content *contents, int64_t count)
{
    int64_t names = put_names(NULL, qconfig, contents, count);
    if (!names)
        return;
    bool tied = qconfig_rotation(qconfig, qconfig->model->decoder->embedding).block;
    gguf_put_u32(writer, GGUF_ROTATION "version", tied ? 2 : 1);
    gguf_put_u32(writer, GGUF_ROTATION "block_size", qconfig->rotation_block);
    gguf_put_text(writer, GGUF_ROTATION "transform", TRANSFORM);
    gguf_put_text(writer, GGUF_ROTATION "axis", AXIS);
    gguf_put_text(writer, GGUF_ROTATION "sign_mode", "explicit");
    for (int values = 0; values < 2; values++) {
        gguf_put_array(writer, values ? GGUF_ROTATION "sign_values" : GGUF_ROTATION "sign_widths",
                       KIND_I32, put_signs(NULL, qconfig, contents, count, values));
        put_signs(writer, qconfig, contents, count, values);
    }
    gguf_put_array(writer, GGUF_ROTATION "weight_names", KIND_STRING, names);
    put_names(writer, qconfig, contents, count);
    if (!tied)
        return;
    gguf_put_integer(writer, GGUF_ROTATION "tied_output", KIND_BOOL, true);
    gguf_put_array(writer, GGUF_ROTATION "inverse_weight_names", KIND_STRING, 1);
    gguf_put_string(writer, "token_embd.weight", (int64_t)strlen("token_embd.weight"));
}

/* ---- Reading ---- */

struct reading {
    struct gguf_rotation *rotation;
    const struct gguf *gguf;
    int64_t block, width_count; /* the latter is 0 if all signs are 1 */
    int32_t widths[MOST_WIDTHS];
    struct quench_error *error;
};

static enum quench_status require(const struct reading *reading, bool holds, const char *key)
{
    if (holds)
        return QUENCH_OK;
    return FAIL_INPUT(reading->error,
                      "%s has rotated weights, and its " GGUF_ROTATION "%s is damaged or of a kind "
                      "that quench does not know: download it again, or use llama.cpp's tools",
                      reading->gguf->parts->path, key);
}

static bool holds_integers(const struct gguf_key *key, int64_t most)
{
    return key && key->is_array && (key->kind == KIND_I32 || key->kind == KIND_U32) &&
           key->count > 0 && key->count <= most;
}

static enum quench_status read_signs(struct reading *reading)
{
    const struct gguf *gguf = reading->gguf;
    const struct gguf_key *widths = gguf_key(gguf, GGUF_ROTATION "sign_widths"),
                          *values = gguf_key(gguf, GGUF_ROTATION "sign_values");
    TRY(require(reading, holds_integers(widths, MOST_WIDTHS), "sign_widths"));
    reading->width_count = widths->count;
    TRY(file_read(gguf->parts, widths->items, reading->widths, 4 * widths->count, reading->error));
    int64_t count = 0;
    for (int64_t i = 0; i < widths->count; count += reading->widths[i++])
        TRY(require(reading, reading->widths[i] > 0, "sign_widths"));
    TRY(require(reading, holds_integers(values, MOST_SIGNS) && values->count == count,
                "sign_values"));
    int8_t *signs = reading->rotation->signs = NEW(int8_t, count);
    if (!signs)
        return FAIL_MEMORY(reading->error);
    reading->rotation->table_bytes += count;
    int32_t run[1024];
    for (int64_t i = 0; i < count; i++) {
        int32_t *sign = &run[i % COUNT_OF(run)];
        if (sign == run)
            TRY(file_read(gguf->parts, values->items + 4 * i, run,
                          4 * min64(count - i, COUNT_OF(run)), reading->error));
        TRY(require(reading, *sign == 1 || *sign == -1, "sign_values"));
        signs[i] = (int8_t)*sign;
    }
    return QUENCH_OK;
}

static enum quench_status rotate_tensor(const struct reading *reading,
                                        const struct gguf_tensor *tensor)
{
    struct hadamard *own = &reading->rotation->of_tensors[tensor - reading->gguf->tensors];
    *own = (struct hadamard){reading->block, .period = tensor->shape[0]};
    for (int64_t i = 0, first = 0; i < reading->width_count; first += reading->widths[i++])
        if (reading->widths[i] == own->period)
            own->signs = reading->rotation->signs + first;
    TRY(require(reading, own->signs || !reading->width_count, "sign_widths"));
    return require(reading, own->period % own->block == 0, "block_size");
}

/* Rows that are looked up are stored as those that multiply are, so the two lists mean the same. */
static enum quench_status read_names(const struct reading *reading, const char *name, bool needed)
{
    const struct gguf *gguf = reading->gguf;
    const struct gguf_key *key = gguf_key(gguf, gguf_name(NONE, GGUF_ROTATION, name).text);
    TRY(require(reading, key ? key->is_array && key->kind == KIND_STRING : !needed, name));
    for (int64_t i = 0, at = key ? key->items : 0; key && i < key->count; i++) {
        char text[GGUF_NAME_ROOM] = "";
        int64_t length;
        TRY(file_read(gguf->parts, at, &length, sizeof length, reading->error));
        TRY(require(reading, length >= 0 && length < GGUF_NAME_ROOM, name));
        TRY(file_read(gguf->parts, at + 8, text, length, reading->error));
        at += 8 + length;
        const struct gguf_tensor *tensor = gguf_tensor(gguf, text);
        TRY(require(reading,
                    tensor && tensor->rank >= 2 && !name_matches(text, "*_[kv]_b.* *conv*"), name));
        TRY(rotate_tensor(reading, tensor));
    }
    return QUENCH_OK;
}

enum quench_status gguf_rotation_open(struct gguf_rotation *rotation, const struct gguf *gguf,
                                      struct quench_error *error)
{
    *rotation = (struct gguf_rotation){0};
    if (!gguf_is_rotated(gguf))
        return QUENCH_OK;
    int64_t version = gguf_integer(gguf, GGUF_ROTATION "version", 0),
            block = gguf_integer(gguf, GGUF_ROTATION "block_size", 0);
    const char *mode = gguf_text(gguf, GGUF_ROTATION "sign_mode", "");
    struct reading reading = {rotation, gguf, block, .error = error};
    TRY(require(&reading, version == 1 || version == 2, "version"));
    TRY(require(&reading, block > 0 && block <= LARGEST_BLOCK_READ && !(block & (block - 1)),
                "block_size"));
    TRY(require(&reading, !strcmp(gguf_text(gguf, GGUF_ROTATION "transform", ""), TRANSFORM),
                "transform"));
    TRY(require(&reading, !strcmp(gguf_text(gguf, GGUF_ROTATION "axis", ""), AXIS), "axis"));
    TRY(require(&reading, !strcmp(mode, "explicit") || !strcmp(mode, "identity"), "sign_mode"));
    if (strcmp(mode, "explicit") == 0)
        TRY(read_signs(&reading));
    rotation->grouped_values = gguf_integer(gguf, GGUF_ROTATION "gdn_v_grouped", 0);
    TRY(require(&reading,
                !rotation->grouped_values ||
                    strcmp(gguf_text(gguf, "general.architecture", ""), "qwen3next") != 0,
                "gdn_v_grouped"));
    if (!(rotation->of_tensors = NEW(struct hadamard, gguf->tensor_count)))
        return FAIL_MEMORY(error);
    rotation->table_bytes += gguf->tensor_count * (int64_t)sizeof *rotation->of_tensors;
    TRY(read_names(&reading, "weight_names", true));
    return read_names(&reading, "inverse_weight_names", false);
}

void gguf_rotation_close(struct gguf_rotation *rotation)
{
    free(rotation->of_tensors);
    free(rotation->signs);
    *rotation = (struct gguf_rotation){0};
}
