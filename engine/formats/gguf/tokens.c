#include "engine/formats/gguf/tokens.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/conventions.h"
#include "engine/formats/gguf/names.h"
#include "engine/formats/gguf/splitter.h"

/* For each id: where its token is, counted from 1, or 0. */
struct entry {
    int32_t spelled, added;
    float score;
};

struct table {
    struct gguf_writer *writer;
    const struct tokenizer *tokenizer;
    struct splitter splitter;
    struct entry *entries;
    int64_t count;     /* the embedding's rows */
    const char *model; /* tokenizer.ggml.model */
};

struct spelling {
    const char *text;
    int64_t length;
};

static struct spelling spelling_of(const struct table *table, int64_t id)
{
    const struct entry *entry = &table->entries[id];
    const struct vocabulary *vocabulary = &table->tokenizer->vocabulary;
    if (entry->spelled) {
        const struct token *token = &vocabulary->tokens[entry->spelled - 1];
        return (struct spelling){vocabulary->spellings.text + token->start,
                                 token[1].start - token->start};
    }
    if (!entry->added)
        return (struct spelling){"", 0};
    const struct added_token *token = &table->tokenizer->listed.tokens[entry->added - 1];
    return (struct spelling){token->text, token->length};
}

/* llama.cpp ends a token at a NUL, and then aborts if that makes two alike. */
static bool is_usable(struct spelling token)
{
    return token.length > 0 && !memchr(token.text, '\0', (size_t)token.length);
}

static bool is_spelled(struct spelling token, const char *text)
{
    return strlen(text) == (size_t)token.length && memcmp(text, token.text, strlen(text)) == 0;
}

static bool is_wrapped(struct spelling token, const char *before, const char *after)
{
    size_t start = strlen(before), end = strlen(after), length = (size_t)token.length;
    return length > start + end && memcmp(token.text, before, start) == 0 &&
           memcmp(token.text + length - end, after, end) == 0;
}

/* llama.cpp's parser of Gemma 4's answers must see these, and control tokens are not printed. */
static bool is_parsed_marker(struct spelling token)
{
    static const char *const markers[] = {"<|channel>",   "<channel|>",       "<|tool_call>",
                                          "<tool_call|>", "<|tool_response>", "<tool_response|>",
                                          "<|\"|>"};
    for (int i = 0; i < COUNT_OF(markers); i++)
        if (is_spelled(token, markers[i]))
            return true;
    return false;
}

static enum token_type type_of(const struct table *table, int64_t id, int64_t unknown)
{
    const struct entry *entry = &table->entries[id];
    struct spelling token = spelling_of(table, id);
    bool sentencepiece = !table->splitter.name;
    if (!is_usable(token))
        return TOKEN_UNUSED;
    bool gemma4 = strcmp(table->model, "gemma4") == 0;
    if (gemma4 && is_parsed_marker(token))
        return TOKEN_USER_DEFINED;
    if (sentencepiece && !gemma4 && id == unknown)
        return TOKEN_UNKNOWN;
    if (sentencepiece && token.length == 6 && is_wrapped(token, "<0x", ">"))
        return TOKEN_BYTE;
    if (!entry->added)
        return TOKEN_NORMAL;
    /* llama.cpp turns the mark back into a space only in normal tokens: Gemma's indentation. */
    if (sentencepiece && entry->spelled &&
        memmem(token.text, (size_t)token.length, SPACE_MARK, strlen(SPACE_MARK)))
        return TOKEN_NORMAL;
    /* Many tokenizers forget to call their turn markers special. Laguna's would be printed. */
    bool control = table->tokenizer->listed.tokens[entry->added - 1].special ||
                   is_spelled(token, "</assistant>") || is_wrapped(token, "<|", "|>") ||
                   is_wrapped(token, "<\uff5c", "\uff5c>");
    return control ? TOKEN_CONTROL : TOKEN_USER_DEFINED;
}

/* An added token that the embedding has no row for is left out, as Gemma's image token is. */
static enum quench_status index_tokens(const struct table *table, struct quench_error *error)
{
    const struct tokenizer *tokenizer = table->tokenizer;
    for (int32_t i = 0; i < tokenizer->vocabulary.token_count; i++) {
        int32_t id = tokenizer->vocabulary.tokens[i].id;
        if (id >= table->count || table->entries[id].spelled)
            return FAIL_INPUT(error,
                              "the tokenizer's id %" PRId32 " is used twice or lies beyond the "
                              "embedding's %" PRId64 " rows, so it is not this model's",
                              id, table->count);
        table->entries[id].spelled = i + 1;
    }
    for (int32_t i = 0; i < tokenizer->listed.count; i++)
        if (tokenizer->listed.tokens[i].id < table->count)
            table->entries[tokenizer->listed.tokens[i].id].added = i + 1;
    return QUENCH_OK;
}

static void put_tokens(const struct table *table)
{
    struct gguf_writer *writer = table->writer;
    gguf_put_array(writer, "tokens", KIND_STRING, table->count);
    for (int64_t id = 0; id < table->count; id++) {
        char filler[32];
        struct spelling token = spelling_of(table, id);
        if (!is_usable(token))
            token =
                (struct spelling){filler, snprintf(filler, sizeof filler, "[PAD%" PRId64 "]", id)};
        gguf_put_string(writer, token.text, token.length);
    }
    const char *name = steps_string(table->tokenizer->model, "unk_token", "");
    int32_t unknown = vocabulary_find(&table->tokenizer->vocabulary, name, (int64_t)strlen(name));
    gguf_put_array(writer, "token_type", KIND_I32, table->count);
    for (int64_t id = 0; id < table->count; id++)
        gguf_put_bytes(writer, &(int32_t){type_of(table, id, unknown)}, 4);
}

static void put_merges(const struct table *table)
{
    struct gguf_writer *writer = table->writer;
    const struct vocabulary *vocabulary = &table->tokenizer->vocabulary;
    gguf_put_array(writer, "merges", KIND_STRING, vocabulary->merge_count);
    for (int64_t i = 0; i < vocabulary->merge_count; i++) {
        struct spelling left = spelling_of(table, vocabulary->merges[i].left);
        struct spelling right = spelling_of(table, vocabulary->merges[i].right);
        gguf_put_bytes(writer, &(int64_t){left.length + 1 + right.length}, 8);
        gguf_put_bytes(writer, left.text, left.length);
        gguf_put_bytes(writer, " ", 1);
        gguf_put_bytes(writer, right.text, right.length);
    }
}

/* SentencePiece joins the pair whose result scores highest, so an early merge scores high. */
static void put_scores(const struct table *table)
{
    const struct vocabulary *vocabulary = &table->tokenizer->vocabulary;
    for (int64_t id = 0; id < table->count; id++)
        table->entries[id].score = (float)-vocabulary->merge_count;
    for (int64_t rank = vocabulary->merge_count - 1; rank >= 0; rank--)
        table->entries[vocabulary->merges[rank].result].score = (float)-rank;
    gguf_put_array(table->writer, "scores", KIND_F32, table->count);
    for (int64_t id = 0; id < table->count; id++)
        gguf_put_bytes(table->writer, &table->entries[id].score, 4);
}

static enum quench_status put_vocabulary(struct table *table, const struct quench_model *model)
{
    struct gguf_writer *writer = table->writer;
    TRY(splitter_find(table->tokenizer, gguf_family_of(model)->type, &table->splitter,
                      writer->error));
    table->entries = NEW(struct entry, table->count);
    if (!table->entries)
        return FAIL_MEMORY(writer->error);
    TRY(index_tokens(table, writer->error));
    const char *splitter = table->splitter.name;
    const char *own =
        splitter || table->splitter.space_prefix ? NULL : gguf_family_of(model)->tokenizer;
    table->model = own ? own : splitter ? "gpt2" : "llama";
    writer->prefix = "tokenizer.ggml";
    gguf_put_text(writer, "model", table->model);
    if (!own)
        gguf_put_text(writer, "pre", splitter ? splitter : "default");
    put_tokens(table);
    if (splitter || own)
        put_merges(table);
    if (!splitter) {
        put_scores(table);
        gguf_put_integer(writer, "add_space_prefix", KIND_BOOL, table->splitter.space_prefix);
    }
    writer->prefix = NULL;
    return QUENCH_OK;
}

/* The tokenizer's own way out, which is about calibration, gives way to ours. */
static enum quench_status explain(struct quench_error *error)
{
    struct quench_error cause = *error;
    char *advice = strstr(cause.message, TOKENIZER_WAY_OUT);
    if (advice)
        *advice = '\0';
    return FAIL_INPUT(error, "the tokenizer cannot go into a GGUF file: %s%schoose another format",
                      cause.message, advice ? "" : "; or ");
}

enum quench_status gguf_put_tokenizer(struct gguf_writer *writer, const struct quench_model *model)
{
    struct tokenizer *tokenizer = NULL;
    enum quench_status status = tokenizer_open(model, &tokenizer, writer->error);
    struct table table = {writer, tokenizer, .count = model->decoder->vocabulary_size};
    if (status == QUENCH_OK)
        status = put_vocabulary(&table, model);
    free(table.entries);
    if (status == QUENCH_BAD_INPUT)
        status = explain(writer->error);
    if (status == QUENCH_OK)
        status = gguf_put_conventions(writer, model, tokenizer);
    tokenizer_close(tokenizer);
    return status;
}

int64_t gguf_tokenizer_bytes(const struct quench_model *model)
{
    int64_t count = model->info.vocabulary_size;
    return tokenizer_bytes(model) + count * (int64_t)sizeof(struct entry);
}
