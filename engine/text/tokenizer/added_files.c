#include "engine/text/tokenizer/added_files.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/tokenizer/settings.h"

struct gathering {
    struct tokenizer *tokenizer;
    json_t *indices;   /* a token's text -> its index in `listed` */
    int64_t own_count; /* tokenizer.json's own come first */
    bool *in_vocab;    /* for each token */
    int64_t vocab_count;
    struct quench_error *error;
};

static struct added_token *find(const struct gathering *gathering, const char *text, int64_t length)
{
    const json_t *index = length ? json_object_getn(gathering->indices, text, length) : NULL;
    return index ? &gathering->tokenizer->listed.tokens[json_integer_value(index)] : NULL;
}

static enum quench_status append(const struct gathering *gathering, struct added_token token)
{
    struct added_list *list = &gathering->tokenizer->listed;
    if (token.length && json_object_setn_new_nocheck(gathering->indices, token.text, token.length,
                                                     json_integer(list->count)))
        return FAIL_MEMORY(gathering->error);
    return added_list_append(list, token, gathering->error);
}

static bool is_set(const json_t *entry, const char *key)
{
    return json_is_true(json_object_get(entry, key));
}

/* `entry` is a string or an object with the flags. */
static struct added_token token_of(const json_t *entry, int32_t id)
{
    const json_t *content = json_is_object(entry) ? json_object_get(entry, "content") : entry;
    return (struct added_token){.text = (char *)json_string_value(content),
                                .length = (int64_t)json_string_length(content),
                                .id = id,
                                .lstrip = is_set(entry, "lstrip"),
                                .rstrip = is_set(entry, "rstrip"),
                                .single_word = is_set(entry, "single_word"),
                                .normalized = is_set(entry, "normalized"),
                                .special = is_set(entry, "special")};
}

/* An item of tokenizer.json's added_tokens. */
static enum quench_status read_own(struct scanner *scanner, void *gathering)
{
    json_t *entry;
    TRY(scanner_tree(scanner, &entry));
    const json_t *id = json_object_get(entry, "id");
    struct added_token token = token_of(entry, (int32_t)json_integer_value(id));
    enum quench_status status =
        token.text && json_is_integer(id) && token.id >= 0 && token.id == json_integer_value(id)
            ? append(gathering, token)
            : scanner_fail(scanner, "an added token lacks its content or id; %s", scanner->advice);
    json_decref(entry);
    return status;
}

/* A member of added_tokens_decoder, whose flags replace those of tokenizer.json. */
static enum quench_status read_declared(struct scanner *scanner, void *context)
{
    struct gathering *gathering = context;
    char key[16], *end;
    snprintf(key, sizeof key, "%.*s", (int)scanner->key.length,
             scanner->key.length ? scanner->key.text : "");
    long long id = strtoll(key, &end, 10);
    json_t *entry;
    TRY(scanner_tree(scanner, &entry));
    struct added_token token = token_of(entry, (int32_t)id);
    token.normalized |= !json_object_get(entry, "normalized") && !token.special;
    struct added_token *own = find(gathering, token.text, token.length);
    enum quench_status status = QUENCH_OK;
    if (!token.text || end == key || *end || id < 0 || id > INT32_MAX) {
        status =
            scanner_fail(scanner, "an added token lacks its content or id; %s", scanner->advice);
    } else if (own) {
        gathering->tokenizer->amended |=
            own->lstrip != token.lstrip || own->rstrip != token.rstrip ||
            own->single_word != token.single_word || own->normalized != token.normalized;
        token.text = own->text;
        token.id = own->id;
        token.special |= own->special;
        *own = token;
    } else {
        status = append(gathering, token);
    }
    json_decref(entry);
    return status;
}

static enum quench_status read_config_member(struct scanner *scanner, void *gathering)
{
    return scanner_key_is(scanner, "added_tokens_decoder") && scanner_look(scanner) == '{'
               ? scanner_each(scanner, '{', read_declared, gathering)
               : scanner_skip(scanner);
}

static enum quench_status read_config(struct scanner *scanner, void *gathering)
{
    return scanner_each(scanner, '{', read_config_member, gathering);
}

/* A member of added_tokens.json. */
static enum quench_status read_older_member(struct scanner *scanner, void *gathering)
{
    struct added_token token = {scanner->key.text, scanner->key.length, .normalized = true};
    TRY(scanner_id(scanner, &token.id));
    return find(gathering, token.text, token.length) ? QUENCH_OK : append(gathering, token);
}

static enum quench_status read_older(struct scanner *scanner, void *gathering)
{
    return scanner_each(scanner, '{', read_older_member, gathering);
}

/* A token that the settings name, or a list or an object of such. */
static enum quench_status add_named(const struct gathering *gathering, json_t *entry)
{
    struct added_token token = token_of(entry, NO_TOKEN);
    struct added_token *listed = find(gathering, token.text, token.length);
    const json_t *settings = gathering->tokenizer->settings;
    token.special = true;
    if (listed && listed - gathering->tokenizer->listed.tokens >= gathering->own_count) {
        listed->special = true;
        listed->normalized &= json_object_get(settings, "added_tokens_decoder") != NULL;
    }
    if (token.text)
        return listed ? QUENCH_OK : append(gathering, token);
    for (size_t i = 0; i < json_array_size(entry); i++)
        TRY(add_named(gathering, json_array_get(entry, i)));
    const char *key;
    json_t *member;
    json_object_foreach(entry, key, member) TRY(add_named(gathering, member));
    return QUENCH_OK;
}

static enum quench_status add_all_named(const struct gathering *gathering)
{
    /* In the order in which transformers gives them ids. */
    static const char *const endings[] = {"bos_token",  "eos_token", "unk_token",
                                          "sep_token",  "pad_token", "cls_token",
                                          "mask_token", "_token",    "_special_tokens"};
    for (int i = 0; i < COUNT_OF(endings); i++) {
        const char *key;
        json_t *entry;
        json_object_foreach(gathering->tokenizer->settings, key, entry)
        {
            if (string_ends_with(key, endings[i]))
                TRY(add_named(gathering, entry));
        }
    }
    return QUENCH_OK;
}

static void note_in_vocab(struct gathering *gathering, struct added_token *token, int32_t id)
{
    gathering->vocab_count++;
    if (token) {
        token->id = id;
        gathering->in_vocab[token - gathering->tokenizer->listed.tokens] = true;
    }
}

static enum quench_status read_vocab_member(struct scanner *scanner, void *gathering)
{
    int32_t id;
    TRY(scanner_id(scanner, &id));
    note_in_vocab(gathering, find(gathering, scanner->key.text, scanner->key.length), id);
    return QUENCH_OK;
}

/* Unigram's vocab is a list of [text, score]. */
static enum quench_status read_vocab_item(struct scanner *scanner, void *context)
{
    struct gathering *gathering = context;
    json_t *item;
    TRY(scanner_tree(scanner, &item));
    struct added_token token = token_of(json_array_get(item, 0), NO_TOKEN);
    note_in_vocab(gathering, find(gathering, token.text, token.length),
                  (int32_t)gathering->vocab_count);
    json_decref(item);
    return QUENCH_OK;
}

static int compare_ids(const void *first, const void *second)
{
    const struct added_token *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

/*
 * transformers gives a token that tokenizer.json lacks the next free id, whatever id is declared
 * for it. If those differ, nothing says which one the model was trained with.
 */
static enum quench_status number_new(const struct gathering *gathering, int64_t rows)
{
    struct tokenizer *tokenizer = gathering->tokenizer;
    struct added_token *tokens = tokenizer->listed.tokens;
    int64_t count = tokenizer->listed.count, next = gathering->vocab_count, declared = 0;
    for (int64_t i = 0; i < gathering->own_count; i++)
        next = max64(next, tokens[i].id + 1LL);
    struct added_token *sorted = NEW(struct added_token, count - gathering->own_count);
    if (!sorted)
        return FAIL_MEMORY(gathering->error);
    for (int64_t i = gathering->own_count; i < count; i++)
        if (!gathering->in_vocab[i] && tokens[i].id != NO_TOKEN)
            sorted[declared++] = tokens[i];
    qsort(sorted, (size_t)declared, sizeof *sorted, compare_ids);
    enum quench_status status = QUENCH_OK;
    for (int64_t i = 0; i < declared && status == QUENCH_OK; i++, next++)
        if (sorted[i].id != next)
            status =
                FAIL_INPUT(gathering->error,
                           "tokenizer_config.json or added_tokens.json gives '%.*s' the id "
                           "%" PRId32 ", but tokenizer.json lacks it, so transformers gives it "
                           "%" PRId64 ": put the token into tokenizer.json with its right id",
                           (int)min64(sorted[i].length, 100), sorted[i].text, sorted[i].id, next);
    free(sorted);
    tokenizer->id_count = next;
    for (int64_t i = gathering->own_count; i < count; i++) {
        if (tokens[i].id == NO_TOKEN) {
            tokens[i].unusable = next >= rows;
            tokens[i].id = (int32_t)min64(next++, INT32_MAX);
            tokenizer->id_count += !tokens[i].unusable;
        }
        tokenizer->amended |= !tokens[i].unusable;
    }
    return status;
}

static enum quench_status gather(struct gathering *gathering, const struct quench_model *model,
                                 struct scanner *scanner, struct text_position added_tokens,
                                 struct text_position vocab)
{
    struct tokenizer *tokenizer = gathering->tokenizer;
    scanner->at = added_tokens;
    if (added_tokens.line)
        TRY(scanner_each(scanner, '[', read_own, gathering));
    gathering->own_count = tokenizer->listed.count;
    TRY(json_object_get(tokenizer->settings, "added_tokens_decoder")
            ? model_file_scan(model, "tokenizer_config.json", read_config, gathering,
                              scanner->error)
            : model_file_scan(model, "added_tokens.json", read_older, gathering, scanner->error));
    TRY(add_all_named(gathering));
    gathering->in_vocab = NEW(bool, tokenizer->listed.count);
    if (!gathering->in_vocab)
        return FAIL_MEMORY(scanner->error);
    scanner->at = vocab;
    if (vocab.line)
        TRY(scanner_look(scanner) == '['
                ? scanner_each(scanner, '[', read_vocab_item, gathering)
                : scanner_each(scanner, '{', read_vocab_member, gathering));
    return number_new(gathering, model->info.vocabulary_size);
}

enum quench_status added_files_read(struct tokenizer *tokenizer, const struct quench_model *model,
                                    struct scanner *scanner, struct text_position added_tokens,
                                    struct text_position vocab)
{
    struct gathering gathering = {tokenizer, json_object(), .error = scanner->error};
    enum quench_status status = gathering.indices
                                    ? gather(&gathering, model, scanner, added_tokens, vocab)
                                    : FAIL_MEMORY(scanner->error);
    json_decref(gathering.indices);
    free(gathering.in_vocab);
    return status;
}
