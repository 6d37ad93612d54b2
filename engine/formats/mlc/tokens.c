#include "engine/formats/mlc/tokens.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/model/files.h"
#include "engine/text/tokenizer/other_files.h"

/* The step of that type in a normalizer or a decoder, which is one step or a sequence of them. */
static const json_t *find_step(const json_t *step, const char *type)
{
    const json_t *steps = json_object_get(step, "decoders");
    steps = steps ? steps : json_object_get(step, "normalizers");
    for (size_t i = 0; i < json_array_size(steps); i++)
        if (json_says(json_array_get(steps, i), "type", type))
            return json_array_get(steps, i);
    return json_says(step, "type", type) ? step : NULL;
}

json_t *mlc_tokenizer_info(const struct tokenizer *tokenizer)
{
    const json_t *sections = tokenizer ? tokenizer->sections : NULL;
    const json_t *decoder = json_object_get(sections, "decoder");
    const json_t *prepend = find_step(json_object_get(sections, "normalizer"), "Prepend");
    const json_t *strip = find_step(decoder, "Strip");
    return json_pack("{s:s, s:b, s:b}", "token_postproc_method",
                     find_step(decoder, "ByteLevel") ? "byte_level" : "byte_fallback",
                     "prepend_space_in_encode", json_says(prepend, "prepend", "\u2581"),
                     "strip_space_in_decode",
                     json_says(strip, "content", " ") && json_whole(strip, "start", 0) == 1 &&
                         json_whole(strip, "stop", 0) == 0);
}

static int compare_ids(const void *first, const void *second)
{
    const struct added_token *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

/* The tokenizers library numbers them in the order in which they come. */
static void put_added(struct builder *text, const struct added_list *list)
{
    if (list->count)
        qsort(list->tokens, (size_t)list->count, sizeof *list->tokens, compare_ids);
    builder_format(text, "[");
    for (int64_t i = 0; i < list->count && !list->tokens[i].unusable; i++) {
        const struct added_token *token = &list->tokens[i];
        json_t *entry = json_pack(
            "{si ss% sb sb sb sb sb}", "id", token->id, "content", token->text,
            (size_t)token->length, "single_word", token->single_word, "lstrip", token->lstrip,
            "rstrip", token->rstrip, "normalized", token->normalized, "special", token->special);
        char *line = json_dumps(entry, 0);
        builder_format(text, "%s\n    %s", i ? "," : "", line ? line : "");
        text->failed |= !line;
        free(line);
        json_decref(entry);
    }
    builder_format(text, "\n  ]");
}

/* Replaces the bytes [start, end) of a file by the text. */
static enum quench_status splice(const struct file *file, int64_t start, int64_t end,
                                 const struct builder *text, struct quench_error *error)
{
    char chunk[64 * KIB];
    int64_t size = file_size(file), shift = max64(text->length - (end - start), 0);
    TRY(file_read(file, start - 1, chunk, 1, error));
    if (chunk[0] != (start == end ? '{' : ':'))
        return FAIL_INPUT(error, "MLC reads tokenizer.json as UTF-8: convert it with iconv");
    for (int64_t count; size > end; size -= count) {
        count = min64(size - end, sizeof chunk);
        TRY(file_read(file, size - count, chunk, count, error));
        TRY(file_write(file, size - count + shift, chunk, count, error));
    }
    memset(chunk, ' ', sizeof chunk);
    for (int64_t at = start + text->length; at < end; at += (int64_t)sizeof chunk)
        TRY(file_write(file, at, chunk, min64(end - at, sizeof chunk), error));
    TRY(file_write(file, start, text->text, text->length, error));
    return file_sync(file, error);
}

static enum quench_status write_converted(const struct output *output, struct quench_error *error)
{
    struct builder text = {0};
    enum quench_status status = tokenizer_convert(output->qconfig->model, &text, error);
    if (status == QUENCH_OK)
        status = save_in_folder(output->folder, "tokenizer.json", text.text, text.length, error);
    free(text.text);
    return status;
}

enum quench_status mlc_tokenizer_amend(const struct output *output,
                                       const struct tokenizer *tokenizer,
                                       struct quench_error *error)
{
    if (tokenizer && !model_file_folder(output->qconfig->model, "tokenizer.json"))
        TRY(write_converted(output, error));
    if (!tokenizer || !tokenizer->amended)
        return QUENCH_OK;
    bool absent = tokenizer->added_start == tokenizer->added_end;
    struct builder text = {0};
    builder_format(&text, "%s ", absent ? "\"added_tokens\":" : "");
    put_added(&text, &tokenizer->listed);
    builder_format(&text, "%s", absent ? "," : "");
    char *path = string_format("%s/tokenizer.json", output->folder);
    struct file file = {0};
    enum quench_status status =
        path && !text.failed ? file_open(&file, path, FILE_UPDATE, error) : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = splice(&file, tokenizer->added_start, tokenizer->added_end, &text, error);
    file_close(&file);
    free(text.text);
    free(path);
    return status;
}
