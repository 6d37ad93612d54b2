/* A tokenizer's files from a GGUF file's keys: the inverse of gguf/tokens.c and conventions.c. */
#include <stdio.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/splitter.h"
#include "engine/formats/gguf/tokens.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/files.h"
#include "engine/text/generation.h"

#define LARGEST_LIST (256 * MIB)

/* A key's items as they are stored: numbers of 4 bytes, or strings behind their lengths. */
struct list {
    char *bytes;
    int64_t count, size, at;
};

struct gathering {
    const struct gguf *gguf;
    const char *folder;
    struct list tokens, types, scores, merges;
    struct bpe_draft draft;
    struct builder text;
    json_t *settings, *generation, *ends;
    bool failed; /* for lack of memory */
    struct quench_error *error;
};

/* An absent key gives an empty list. */
static enum quench_status load_list(const struct gathering *self, const char *name, bool strings,
                                    struct list *list)
{
    const struct gguf_key *key = gguf_key(self->gguf, name);
    if (!key)
        return QUENCH_OK;
    *list = (struct list){.count = key->count, .size = key->end - key->items};
    if (list->size > LARGEST_LIST ||
        (strings ? key->kind != KIND_STRING
                 : gguf_kind_bytes(key->kind) != 4 || key->count < self->tokens.count))
        return FAIL_INPUT(self->error,
                          "%s is damaged: %s has the wrong type or length; download it again",
                          self->gguf->parts[0].path, name);
    list->bytes = NEW(char, list->size + 1);
    return list->bytes
               ? file_read(self->gguf->parts, key->items, list->bytes, list->size, self->error)
               : FAIL_MEMORY(self->error);
}

/* The bounds hold even if the file has changed since its header was checked. */
static const char *next_string(struct list *list, int64_t *length)
{
    uint64_t stated = 0;
    if (list->at + 8 <= list->size)
        memcpy(&stated, list->bytes + list->at, 8);
    int64_t start = min64(list->at + 8, list->size);
    *length = stated < (uint64_t)(list->size - start) ? (int64_t)stated : list->size - start;
    list->at = start + *length;
    return list->bytes + start;
}

static void set(struct gathering *self, json_t *object, const char *key, json_t *value)
{
    self->failed |= json_object_set_new(object, key, value) != 0;
}

static int32_t id_of(const struct gathering *self, const char *name)
{
    char key[64];
    snprintf(key, sizeof key, "tokenizer.ggml.%s_token_id", name);
    int64_t id = gguf_integer(self->gguf, key, NO_TOKEN);
    return id >= 0 && id < self->tokens.count ? (int32_t)id : NO_TOKEN;
}

/* ---- The vocabulary ---- */

static void add_end(struct gathering *self, int32_t id)
{
    for (size_t i = 0; i < json_array_size(self->ends); i++)
        id = json_integer_value(json_array_get(self->ends, i)) == id ? NO_TOKEN : id;
    self->failed |= id != NO_TOKEN && json_array_append_new(self->ends, json_integer(id));
}

/* llama.cpp stops at these by their text, so a file need not name them. */
static bool ends_turn(const struct gathering *self, const char *text)
{
    bool harmony = strcmp(gguf_text(self->gguf, "general.architecture", ""), "gpt-oss") == 0;
    return name_matches(text, "<|eot_id|> <|eom_id|> <|im_end|> <end_of_turn> <turn|> <|return|> "
                              "<|call|> <|endoftext|> <|end_of_text|>") ||
           (!harmony && strcmp(text, "<|end|>") == 0);
}

static enum quench_status add_tokens(struct gathering *self)
{
    static const char *const roles[][2] = {{"bos", "bos_token"},
                                           {"eos", "eos_token"},
                                           {"unknown", "unk_token"},
                                           {"padding", "pad_token"}};
    int32_t named[COUNT_OF(roles)];
    for (int i = 0; i < COUNT_OF(roles); i++)
        named[i] = id_of(self, roles[i][0]);
    for (int32_t id = 0; id < self->tokens.count && id <= DRAFT_MOST_TOKENS; id++) {
        int32_t type = TOKEN_NORMAL;
        struct piece_traits traits = {0};
        int64_t length;
        const char *text = next_string(&self->tokens, &length);
        if (self->types.bytes)
            memcpy(&type, self->types.bytes + 4 * (int64_t)id, 4);
        if (self->scores.bytes)
            memcpy(&traits.score, self->scores.bytes + 4 * (int64_t)id, 4);
        if (type == TOKEN_UNUSED && length > 4 && memcmp(text, "[PAD", 4) == 0)
            continue;
        traits.kind = type == TOKEN_NORMAL                             ? PIECE_NORMAL
                      : type == TOKEN_USER_DEFINED                     ? PIECE_ADDED
                      : type == TOKEN_CONTROL || type == TOKEN_UNKNOWN ? PIECE_SPECIAL
                                                                       : PIECE_INERT;
        if (type == TOKEN_UNKNOWN && self->draft.unknown == NO_TOKEN)
            self->draft.unknown = id;
        TRY(bpe_draft_add(&self->draft, text, length, id, traits, self->error));
        /* transformers would make a special token of an ordinary one that is named. */
        for (int i = 0; i < COUNT_OF(roles); i++)
            if (id == named[i] && traits.kind >= PIECE_ADDED)
                set(self, self->settings, roles[i][1], json_stringn_nocheck(text, (size_t)length));
        char word[16];
        if (traits.kind >= PIECE_ADDED &&
            snprintf(word, sizeof word, "%.*s", (int)length, text) < (int)sizeof word &&
            ends_turn(self, word))
            add_end(self, id);
    }
    return QUENCH_OK;
}

/* False if quench does not know how llama.cpp splits the text. *starts: with the start token. */
static bool choose_steps(struct gathering *self, bool *starts)
{
    const char *model = gguf_text(self->gguf, "tokenizer.ggml.model", "");
    bool pieces = strcmp(model, "llama") == 0;
    if (strcmp(model, "gpt2") == 0) {
        const char *name = gguf_text(self->gguf, "tokenizer.ggml.pre", "");
        *starts = false;
        return splitter_restore(name, &self->draft, starts) && self->merges.bytes;
    }
    *starts = true;
    self->merges.count = pieces ? 0 : self->merges.count;
    bool prefix = gguf_integer(self->gguf, "tokenizer.ggml.add_space_prefix", pieces);
    bpe_draft_mark_spaces(&self->draft, prefix ? "always" : "never");
    return pieces || strcmp(model, "gemma4") == 0;
}

static enum quench_status save_vocabulary(struct gathering *self)
{
    bool starts, known = choose_steps(self, &starts) && self->tokens.count;
    starts = gguf_integer(self->gguf, "tokenizer.ggml.add_bos_token", starts);
    bool appends = gguf_integer(self->gguf, "tokenizer.ggml.add_eos_token", false);
    self->draft.start = starts ? id_of(self, "bos") : NO_TOKEN;
    self->draft.end = appends ? id_of(self, "eos") : NO_TOKEN;
    self->draft.unknown = id_of(self, "unknown");
    TRY(add_tokens(self));
    if (!known)
        return QUENCH_OK;
    for (int64_t i = 0, length; i < self->merges.count; i++) {
        const char *line = next_string(&self->merges, &length);
        bpe_draft_add_merge(&self->draft, line, length);
    }
    TRY(bpe_draft_spell(&self->draft, &self->text, self->error));
    return save_in_folder(self->folder, "tokenizer.json", self->text.text, self->text.length,
                          self->error);
}

/* ---- Templates and settings ---- */

static enum quench_status save_templates(const struct gathering *self)
{
    static const char main[] = "tokenizer.chat_template";
    const struct gguf *gguf = self->gguf;
    enum quench_status status = QUENCH_OK;
    int room = 16;
    for (const struct gguf_key *key = gguf->keys;
         status == QUENCH_OK && key < gguf->keys + gguf->key_count; key++) {
        if (!string_starts_with(key->name, main) || key->is_array || !key->text)
            continue;
        const char *own = key->name + strlen(main);
        char name[128] = "chat_template.jinja";
        if (*own && (*own != '.' || strpbrk(own + 1, "./") || strlen(own) > 64 || room-- <= 0))
            continue;
        if (*own)
            snprintf(name, sizeof name, TEMPLATES_FOLDER "/%s.jinja", own + 1);
        struct list text = {0};
        int64_t length = 0;
        status = load_list(self, key->name, true, &text);
        const char *start = status == QUENCH_OK && text.bytes ? next_string(&text, &length) : NULL;
        if (start)
            status = save_in_folder(self->folder, name, start, length, self->error);
        free(text.bytes);
    }
    return status;
}

static enum quench_status save_json(const struct gathering *self, const char *name, json_t *value)
{
    char *path = string_format("%s/%s", self->folder, name);
    enum quench_status status =
        path && !self->failed ? json_file_save(path, value, self->error) : FAIL_MEMORY(self->error);
    free(path);
    return status;
}

static enum quench_status save_generation(struct gathering *self, json_t *sampling)
{
    static const char *const names[][2] = {{"temp", "temperature"},
                                           {"top_k", "top_k"},
                                           {"top_p", "top_p"},
                                           {"min_p", "min_p"},
                                           {"penalty_repeat", "repetition_penalty"}};
    TRY(gguf_keys_as_json(self->gguf, "general.sampling.", sampling, self->error));
    for (int i = 0; i < COUNT_OF(names); i++)
        if (json_is_number(json_object_get(sampling, names[i][0])))
            set(self, self->generation, names[i][1],
                json_incref(json_object_get(sampling, names[i][0])));
    if (json_object_size(self->generation) && json_whole(sampling, "temp", 1))
        set(self, self->generation, "do_sample", json_true());
    if (json_array_size(self->ends))
        set(self, self->generation, "eos_token_id", json_incref(self->ends));
    return save_json(self, GENERATION_CONFIG, self->generation);
}

static enum quench_status save_all(struct gathering *self, json_t *sampling)
{
    TRY(load_list(self, "tokenizer.ggml.tokens", true, &self->tokens));
    TRY(load_list(self, "tokenizer.ggml.token_type", false, &self->types));
    TRY(load_list(self, "tokenizer.ggml.scores", false, &self->scores));
    TRY(load_list(self, "tokenizer.ggml.merges", true, &self->merges));
    add_end(self, id_of(self, "eos"));
    add_end(self, id_of(self, "eot"));
    add_end(self, id_of(self, "eom"));
    TRY(save_vocabulary(self));
    TRY(save_templates(self));
    set(self, self->settings, "tokenizer_class", json_string("PreTrainedTokenizerFast"));
    set(self, self->settings, "clean_up_tokenization_spaces",
        json_boolean(gguf_integer(self->gguf, "tokenizer.ggml.clean_spaces", false)));
    if (self->text.length)
        TRY(save_json(self, "tokenizer_config.json", self->settings));
    return save_generation(self, sampling);
}

enum quench_status gguf_save_tokenizer(const struct gguf *gguf, const char *folder, int64_t *bytes,
                                       struct quench_error *error)
{
    struct gathering self = {gguf,          folder,       .settings = json_object(),
                             json_object(), json_array(), .error = error};
    json_t *sampling = json_object();
    enum quench_status status = self.settings && self.generation && self.ends && sampling
                                    ? save_all(&self, sampling)
                                    : FAIL_MEMORY(error);
    *bytes = 2 * (self.tokens.size + self.merges.size) + 48 * self.tokens.count + self.text.length;
    free(self.tokens.bytes);
    free(self.types.bytes);
    free(self.scores.bytes);
    free(self.merges.bytes);
    free(self.text.text);
    bpe_draft_free(&self.draft);
    json_decref(self.settings);
    json_decref(self.generation);
    json_decref(self.ends);
    json_decref(sampling);
    return status;
}
