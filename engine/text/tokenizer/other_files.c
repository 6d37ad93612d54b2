#include "engine/text/tokenizer/other_files.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/model/files.h"
#include "engine/text/tokenizer/patterns.h"
#include "engine/text/tokenizer/settings.h"
#include "engine/text/tokenizer/steps.h"

#define SAVE_IT "have transformers' tokenizer.save_pretrained write a tokenizer.json"

struct converter {
    const struct quench_model *model;
    struct bpe_draft draft;
    json_t *settings;
    json_t *declared; /* added_tokens_decoder, as {id: [text, special]} */
    bool starts;      /* with the start token, unless add_bos_token says otherwise */
    struct quench_error *error;
};

static bool has_class(const struct converter *self, const char *start)
{
    return string_starts_with(steps_string(self->settings, "tokenizer_class", ""), start);
}

static const json_t *declared_at(const struct converter *self, int32_t id)
{
    char key[16];
    snprintf(key, sizeof key, "%d", (int)id);
    return json_object_get(self->declared, key);
}

/* The token that is declared with that id, or else a special one spelled `filler`. */
static enum quench_status add_declared(struct converter *self, int32_t id, const char *filler)
{
    const json_t *entry = declared_at(self, id);
    const char *text = entry ? json_string_value(json_array_get(entry, 0)) : filler;
    enum piece_kind kind = json_is_false(json_array_get(entry, 1)) ? PIECE_ADDED : PIECE_SPECIAL;
    return bpe_draft_add(&self->draft, text, (int64_t)strlen(text), id,
                         (struct piece_traits){.kind = kind}, self->error);
}

/* ---- vocab.json and merges.txt ---- */

static enum quench_status read_token(struct scanner *scanner, void *draft)
{
    int32_t id;
    TRY(scanner_id(scanner, &id));
    return bpe_draft_add(draft, scanner->key.text, scanner->key.length, id,
                         (struct piece_traits){0}, scanner->error);
}

static enum quench_status read_vocab(struct scanner *scanner, void *draft)
{
    return scanner_each(scanner, '{', read_token, draft);
}

static enum quench_status read_merges(struct scanner *scanner, void *context)
{
    struct bpe_draft *draft = context;
    struct builder line = {0};
    enum quench_status status =
        vocabulary_index(&draft->vocabulary) ? QUENCH_OK : FAIL_MEMORY(scanner->error);
    while (status == QUENCH_OK && scanner_look(scanner) != SCANNER_END) {
        int64_t number = scanner->at.line;
        line.length = 0;
        status = scanner_line(scanner, &line, 2LL * DRAFT_LONGEST_TOKEN);
        while (line.length && strchr(" \t\r\n", line.text[line.length - 1]))
            line.length--;
        if (status != QUENCH_OK || (line.length >= 8 && !memcmp(line.text, "#version", 8)))
            continue;
        const char *space = line.length ? memchr(line.text, ' ', (size_t)line.length) : NULL;
        int64_t cut = space ? space - line.text : 0;
        if (vocabulary_find(&draft->vocabulary, line.text, cut) == NO_TOKEN ||
            vocabulary_find(&draft->vocabulary, space + 1, line.length - cut - 1) == NO_TOKEN) {
            scanner->at.line = number;
            status =
                scanner_fail(scanner, "this is not two tokens of vocab.json; %s", scanner->advice);
        } else {
            bpe_draft_add_merge(draft, line.text, line.length);
        }
    }
    free(line.text);
    TRY(status);
    TRY(scanner->input->status);
    return draft->merges.length || draft->merges.failed
               ? QUENCH_OK
               : scanner_fail(scanner, "there are no merges; %s", scanner->advice);
}

/* The two files do not say how text is split, so transformers goes by the class. */
static enum quench_status convert_vocab(struct converter *self)
{
    const char *type = self->model->info.architecture ? self->model->info.architecture : "";
    bool classless = !json_object_get(self->settings, "tokenizer_class");
    bool qwen = has_class(self, "Qwen") || (classless && string_starts_with(type, "qwen"));
    bool marks = has_class(self, "Qwen3_5") || string_starts_with(type, "qwen3_5");
    if (!qwen && !has_class(self, "GPT2") && !has_class(self, "GPTNeoX"))
        return FAIL_INPUT(self->error,
                          "vocab.json and merges.txt do not say how text is split, and "
                          "tokenizer_class in tokenizer_config.json is none of GPT2Tokenizer, "
                          "GPTNeoXTokenizer and Qwen2Tokenizer: " SAVE_IT);
    bpe_draft_split_bytes(&self->draft,
                          (const char *[]){!qwen   ? NULL
                                           : marks ? QWEN35_PATTERN
                                                   : QWEN2_PATTERN,
                                           NULL},
                          !qwen, !has_class(self, "GPT2"),
                          json_is_true(json_object_get(self->settings, "add_prefix_space")));
    TRY(model_file_scan(self->model, "vocab.json", read_vocab, &self->draft, self->error));
    return model_file_scan(self->model, "merges.txt", read_merges, &self->draft, self->error);
}

/* ---- The others ---- */

static enum quench_status convert_sentencepiece(struct converter *self)
{
    char *path =
        string_format("%s/tokenizer.model", model_file_folder(self->model, "tokenizer.model"));
    enum quench_status status =
        path ? sentencepiece_read(&self->draft, path, self->settings, self->error)
             : FAIL_MEMORY(self->error);
    free(path);
    self->starts = true;
    return status;
}

static enum quench_status convert_tekken(struct converter *self)
{
    self->starts = true;
    return model_file_scan(self->model, "tekken.json", tekken_read, &self->draft, self->error);
}

/* Kimi's class has the pattern, and 256 special tokens of which the config names a few. */
static enum quench_status convert_tiktoken(struct converter *self)
{
    enum { RESERVED = 256 };
    struct bpe_draft *draft = &self->draft;
    if (!has_class(self, "TikTokenTokenizer"))
        return FAIL_INPUT(self->error,
                          "tiktoken.model does not say how text is split, and tokenizer_class in "
                          "tokenizer_config.json is not Kimi's TikTokenTokenizer: " SAVE_IT);
    bpe_draft_split_bytes(draft, (const char *[]){KIMI_PATTERN, NULL}, false, false, false);
    TRY(model_file_scan(self->model, "tiktoken.model", tiktoken_read, draft, self->error));
    int32_t first = (int32_t)draft->vocabulary.token_count;
    for (int32_t id = first; id < first + RESERVED; id++) {
        char reserved[40];
        snprintf(reserved, sizeof reserved, "<|reserved_token_%d|>", (int)id);
        TRY(add_declared(self, id, reserved));
    }
    return QUENCH_OK;
}

/* ---- What tokenizer_config.json adds ---- */

static enum quench_status read_declared(struct scanner *scanner, void *declared)
{
    json_t *entry;
    char key[16];
    snprintf(key, sizeof key, "%.*s", (int)scanner->key.length,
             scanner->key.length ? scanner->key.text : "");
    TRY(scanner_tree(scanner, &entry));
    json_t *text = json_object_get(entry, "content");
    bool failed = json_is_string(text) &&
                  json_object_set_new_nocheck(
                      declared, key,
                      json_pack("[Ob]", text, json_is_true(json_object_get(entry, "special"))));
    json_decref(entry);
    return failed ? FAIL_MEMORY(scanner->error) : QUENCH_OK;
}

static enum quench_status read_member(struct scanner *scanner, void *declared)
{
    return scanner_key_is(scanner, "added_tokens_decoder") && scanner_look(scanner) == '{'
               ? scanner_each(scanner, '{', read_declared, declared)
               : scanner_skip(scanner);
}

static enum quench_status read_config(struct scanner *scanner, void *declared)
{
    return scanner_each(scanner, '{', read_member, declared);
}

/* The token that `name` names, if `key` asks for it. *id comes as the file's own choice. */
static enum quench_status choose_wrapping(struct converter *self, const char *key, bool usual,
                                          const char *name, int32_t *id)
{
    const json_t *wish = json_object_get(self->settings, key);
    const char *text = tokenizer_token_text(json_object_get(self->settings, name));
    bool wanted = json_is_boolean(wish) ? json_is_true(wish) : usual;
    *id = !wanted ? NO_TOKEN : text ? bpe_draft_find(&self->draft, text) : *id;
    /* If it is an added token, those before it come too, since ids are given in order. */
    for (int32_t next = (int32_t)self->draft.vocabulary.token_count;
         wanted && text && *id == NO_TOKEN && declared_at(self, next); next++) {
        TRY(add_declared(self, next, ""));
        const json_t *own = json_array_get(declared_at(self, next), 0);
        *id = strcmp(json_string_value(own), text) == 0 ? next : NO_TOKEN;
    }
    return QUENCH_OK;
}

static enum quench_status convert(struct converter *self, struct builder *text)
{
    TRY(tokenizer_settings_read(self->model, self->settings, self->error));
    TRY(model_file_scan(self->model, "tokenizer_config.json", read_config, self->declared,
                        self->error));
    const char *file = model_vocabulary_file(self->model);
    TRY(strcmp(file, "tekken.json") == 0      ? convert_tekken(self)
        : strcmp(file, "vocab.json") == 0     ? convert_vocab(self)
        : strcmp(file, "tiktoken.model") == 0 ? convert_tiktoken(self)
                                              : convert_sentencepiece(self));
    TRY(choose_wrapping(self, "add_bos_token", self->starts, "bos_token", &self->draft.start));
    TRY(choose_wrapping(self, "add_eos_token", false, "eos_token", &self->draft.end));
    return bpe_draft_spell(&self->draft, text, self->error);
}

enum quench_status tokenizer_convert(const struct quench_model *model, struct builder *text,
                                     struct quench_error *error)
{
    struct converter self = {
        model, {.start = NO_TOKEN, .end = NO_TOKEN}, json_object(), json_object(), .error = error};
    enum quench_status status =
        self.settings && self.declared ? convert(&self, text) : FAIL_MEMORY(error);
    bpe_draft_free(&self.draft);
    json_decref(self.settings);
    json_decref(self.declared);
    return status;
}
