#include "engine/text/tokenizer.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/model/files.h"
#include "engine/text/tokenizer/added_files.h"
#include "engine/text/tokenizer/bpe.h"
#include "engine/text/tokenizer/other_files.h"
#include "engine/text/tokenizer/settings.h"

#define LARGEST_FILE (512 * MIB)

/* The file with its small parts as trees, and the places of its large ones. */
struct outline {
    const struct quench_model *source;
    struct tokenizer *tokenizer;
    bool unreadable; /* another file that could not be turned into a tokenizer.json */
    bool whole;      /* the vocabulary and the chain are wanted too */
    json_t *top, *model;
    struct text_position tokens, merges, added; /* on line 0 if absent */
};

static enum quench_status keep_member(struct scanner *scanner, json_t *object,
                                      const char *const *keys)
{
    while (*keys && !scanner_key_is(scanner, *keys))
        keys++;
    if (!*keys)
        return scanner_skip(scanner);
    json_t *value = NULL;
    TRY(scanner_tree(scanner, &value));
    return json_object_set_new(object, *keys, value) == 0 ? QUENCH_OK : FAIL_MEMORY(scanner->error);
}

static enum quench_status outline_model(struct scanner *scanner, void *context)
{
    static const char *const keys[] = {"type",
                                       "dropout",
                                       "unk_token",
                                       "fuse_unk",
                                       "byte_fallback",
                                       "continuing_subword_prefix",
                                       "ignore_merges",
                                       "end_of_word_suffix",
                                       NULL};
    struct outline *outline = context;
    if (scanner_key_is(scanner, "vocab"))
        outline->tokens = scanner->at;
    if (scanner_key_is(scanner, "merges"))
        outline->merges = scanner->at;
    return keep_member(scanner, outline->model, keys);
}

static enum quench_status outline_top(struct scanner *scanner, void *context)
{
    static const char *const keys[] = {"normalizer", "pre_tokenizer", "post_processor", "decoder",
                                       NULL};
    struct outline *outline = context;
    if (scanner_key_is(scanner, "model"))
        return scanner_each(scanner, '{', outline_model, outline);
    if (!scanner_key_is(scanner, "added_tokens"))
        return keep_member(scanner, outline->top, keys);
    outline->added = scanner->at;
    TRY(scanner_skip(scanner));
    outline->tokenizer->added_start = outline->added.offset;
    outline->tokenizer->added_end = scanner->at.offset;
    return QUENCH_OK;
}

static bool is_set(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

static enum quench_status check_model(const struct outline *outline, struct quench_error *error)
{
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const char *type = steps_string(outline->model, "type", "BPE");
    if (strcmp(type, "BPE") != 0)
        return FAIL_INPUT(error, "the model '%.60s' is not supported, only BPE", type);
    if (!outline->tokens.line || !outline->merges.line)
        return FAIL_INPUT(error, "a model without vocab and merges is not supported");
    if (json_number_value(json_object_get(outline->model, "dropout")) > 0)
        return FAIL_INPUT(error, "BPE dropout is not supported");
    for (int i = 0; i < COUNT_OF(affixes); i++)
        if (*steps_string(outline->model, affixes[i], ""))
            return FAIL_INPUT(error, "%s is not supported", affixes[i]);
    return QUENCH_OK;
}

static enum quench_status build_chain(struct tokenizer *tokenizer, const struct outline *outline)
{
    struct chain *chain = &tokenizer->chain;
    const char *unknown = steps_string(outline->model, "unk_token", "");
    struct bpe_settings settings = {
        .vocabulary = &tokenizer->vocabulary,
        .byte_fallback = is_set(outline->model, "byte_fallback"),
        .ignore_merges = is_set(outline->model, "ignore_merges"),
        .fuse_unknown = is_set(outline->model, "fuse_unk"),
        .unknown = vocabulary_find(&tokenizer->vocabulary, unknown, (int64_t)strlen(unknown))};
    for (int64_t i = 0; i < tokenizer->listed.count; i++) {
        struct added_token token = tokenizer->listed.tokens[i];
        if (!token.unusable &&
            !(token.special && is_set(tokenizer->settings, "split_special_tokens")))
            TRY(added_list_append(token.normalized ? &tokenizer->normalized : &tokenizer->raw,
                                  token, chain->error));
    }
    TRY(added_add(chain, &tokenizer->raw));
    TRY(steps_add_normalizer(chain, json_object_get(outline->top, "normalizer")));
    TRY(added_normalize(chain, &tokenizer->normalized));
    TRY(added_add(chain, &tokenizer->normalized));
    TRY(steps_add_pre_tokenizer(chain, json_object_get(outline->top, "pre_tokenizer"),
                                &settings.byte_level));
    tokenizer->byte_level = settings.byte_level;
    TRY(bpe_add(chain, settings));
    return steps_find_wrapping(json_object_get(outline->top, "post_processor"), &tokenizer->start,
                               &tokenizer->end, chain->error);
}

/* Adds the file's name and the way out to a refusal. */
static enum quench_status explain(enum quench_status status, const struct scanner *scanner)
{
    if (status != QUENCH_BAD_INPUT)
        return status;
    struct quench_error cause = *scanner->error;
    return FAIL_INPUT(scanner->error, "%s: %s; " TOKENIZER_WAY_OUT, scanner->input->name,
                      cause.message);
}

static enum quench_status read_file(struct scanner *scanner, void *context)
{
    struct outline *outline = context;
    struct tokenizer *tokenizer = outline->tokenizer;
    if (scanner->input->size > LARGEST_FILE)
        return explain(FAIL_INPUT(scanner->error, "over 512 MiB is not supported"), scanner);
    scanner_look(scanner);
    tokenizer->added_start = tokenizer->added_end = scanner->at.offset + 1;
    TRY(scanner_each(scanner, '{', outline_top, outline));
    if (outline->whole)
        TRY(explain(check_model(outline, scanner->error), scanner));
    TRY(tokenizer_settings_read(outline->source, tokenizer->settings, scanner->error));
    TRY(added_files_read(tokenizer, outline->source, scanner, outline->added, outline->tokens));
    if (!outline->whole)
        return QUENCH_OK;
    scanner->at = outline->tokens;
    TRY(vocabulary_read_tokens(&tokenizer->vocabulary, scanner));
    scanner->at = outline->merges;
    TRY(vocabulary_read_merges(&tokenizer->vocabulary, scanner));
    return explain(build_chain(tokenizer, outline), scanner);
}

static enum quench_status read_other_file(struct outline *outline, const char *name,
                                          struct quench_error *error)
{
    struct builder text = {0};
    char *label =
        string_format("%s/%s, as a tokenizer.json", model_file_folder(outline->source, name), name);
    enum quench_status status =
        label ? tokenizer_convert(outline->source, &text, error) : FAIL_MEMORY(error);
    memory_trim();
    if (status == QUENCH_OK)
        status = text_scan(label, &text, read_file, outline, error);
    free(text.text);
    free(label);
    outline->unreadable = status == QUENCH_BAD_INPUT && !text.length;
    return status;
}

static enum quench_status load(const struct quench_model *model, bool whole,
                               struct tokenizer **result, struct quench_error *error)
{
    *result = NULL;
    const char *name = model_vocabulary_file(model);
    const char *source = model->info.source;
    if (!name && whole && source && *source == '/' && !path_is_folder(source))
        return FAIL_INPUT(
            error,
            "%s has no tokenizer whose tokenizer.ggml.model and tokenizer.ggml.pre quench "
            "knows: start from the Hugging Face model, or " TOKENIZER_WAY_OUT,
            source);
    if (!name)
        return whole
                   ? FAIL_INPUT(error,
                                "there is no %s/tokenizer.json, nor a vocab.json with merges.txt, "
                                "tokenizer.model, tekken.json or tiktoken.model: add one, "
                                "or " TOKENIZER_WAY_OUT,
                                model->folder)
                   : QUENCH_OK;
    struct tokenizer *tokenizer = NEW(struct tokenizer, 1);
    if (!tokenizer)
        return FAIL_MEMORY(error);
    *tokenizer = (struct tokenizer){.chain.error = error,
                                    .sections = json_object(),
                                    .model = json_object(),
                                    .settings = json_object()};
    struct outline outline = {model, tokenizer, .whole = whole, .top = tokenizer->sections,
                              .model = tokenizer->model};
    enum quench_status status = !outline.top || !outline.model ? FAIL_MEMORY(error)
                                : model_file_folder(model, "tokenizer.json")
                                    ? model_file_scan(model, name, read_file, &outline, error)
                                    : read_other_file(&outline, name, error);
    if (status == QUENCH_OK)
        *result = tokenizer;
    else
        tokenizer_close(tokenizer);
    return outline.unreadable && !whole ? QUENCH_OK : status;
}

enum quench_status tokenizer_open(const struct quench_model *model, struct tokenizer **result,
                                  struct quench_error *error)
{
    return load(model, true, result, error);
}

enum quench_status tokenizer_inspect(const struct quench_model *model, struct tokenizer **result,
                                     struct quench_error *error)
{
    return load(model, false, result, error);
}

void tokenizer_close(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    while (tokenizer->chain.count > 0)
        chain_drop_last(&tokenizer->chain);
    vocabulary_free(&tokenizer->vocabulary);
    added_list_free(&tokenizer->raw);
    added_list_free(&tokenizer->normalized);
    added_list_free(&tokenizer->listed);
    json_decref(tokenizer->sections);
    json_decref(tokenizer->model);
    json_decref(tokenizer->settings);
    free(tokenizer);
    memory_trim();
}

int32_t tokenizer_added_id(const struct tokenizer *tokenizer, const char *text)
{
    for (int64_t i = 0; tokenizer && text && i < tokenizer->listed.count; i++) {
        const struct added_token *token = &tokenizer->listed.tokens[i];
        if (token->length == (int64_t)strlen(text) && !memcmp(token->text, text, token->length))
            return token->id;
    }
    return NO_TOKEN;
}

int32_t tokenizer_named_id(const struct tokenizer *tokenizer, const char *key)
{
    return tokenizer_added_id(tokenizer,
                              tokenizer_token_text(json_object_get(tokenizer->settings, key)));
}

int64_t tokenizer_conversion_bytes(const struct quench_model *model)
{
    enum { TEXT_PER_TOKEN = 96 }; /* its entry, and its merges */
    return model_vocabulary_file(model) && !model_file_folder(model, "tokenizer.json")
               ? TEXT_PER_TOKEN * min64(model->info.vocabulary_size, DRAFT_MOST_TOKENS)
               : 0;
}

int64_t tokenizer_bytes(const struct quench_model *model)
{
    /*
     * A token takes 16 bytes and its spelling, and a merge 20. No file spells them in under a third
     * of that. Vocabularies have up to about 2.3 merges a token, which bounds an indented file
     * better, and serves before the file is downloaded.
     */
    enum { BYTES_PER_TOKEN = 96, BYTES_PER_FILE_BYTE = 3 };
    const int64_t buffers = 6 * MIB; /* filters, BPE's window, and the libraries' code and tables */
    int64_t tables = BYTES_PER_TOKEN * min64(model->info.vocabulary_size, LARGEST_FILE);
    int64_t size = min64(model_file_bytes(model, "tokenizer.json"), LARGEST_FILE);
    if (size)
        tables = min64(BYTES_PER_FILE_BYTE * size, max64(tables, size * 2 / 3));
    return buffers + tables + tokenizer_conversion_bytes(model);
}
