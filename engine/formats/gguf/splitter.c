#include "engine/formats/gguf/splitter.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/text/tokenizer/patterns.h"

/* A tokenizer's steps are spelled out one after another, each in these brackets. */
#define STEP(text) "<" text ">"

#define GPT2 STEP("ByteLevel regex")
#define BYTES STEP("ByteLevel")
#define LLAMA3 STEP(LLAMA3_PATTERN) BYTES
#define DEEPSEEK3                                                                                  \
    STEP("\\p{N}{1,3}")                                                                            \
    STEP("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+")                                             \
    STEP("[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?"      \
         "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*" SPACES)                                      \
    BYTES

/* The first that fits is taken. Where names do the same, the family's own is preferred. */
static const struct {
    const char *name, *steps;
    const char *family; /* optional: the model's type must start so */
    bool whole_words;   /* the tokenizer must have ignore_merges */
} SPLITTERS[] = {
    {"olmo", GPT2, "olmo", false},
    {"gpt-2", GPT2, NULL, false},
    {"refact", STEP("\\p{N}") GPT2, "granite", false},
    {"smollm", STEP("\\p{N}") GPT2, NULL, false},
    {"glm4", LLAMA3, "glm", false},
    {"llama-bpe", LLAMA3, NULL, true},
    {"dbrx", LLAMA3, NULL, false},
    {"qwen2", STEP(QWEN2_PATTERN) BYTES, NULL, false},
    {"laguna", STEP("Split " MERGED_WITH_NEXT "(?:\\r?\\n)+(?!\\r?\\n)") STEP(QWEN2_PATTERN) BYTES,
     NULL, false},
    {"qwen35", STEP(QWEN35_PATTERN) BYTES, NULL, false},
    {"tekken", STEP(TEKKEN_PATTERN) BYTES, NULL, false},
    {"llama4", STEP(GPT4O_PATTERN) BYTES, "muse", false},
    {"gpt-4o", STEP(GPT4O_PATTERN) BYTES, NULL, false},
    {"kimi-k2", STEP(KIMI_PATTERN) BYTES, NULL, false},
    {"deepseek-v3", DEEPSEEK3, NULL, false},
};

/* llama.cpp's other names for the same steps. */
static const char *const ALIASES[][2] = {
    {"llama3 llama-v3 falcon3 lfm2", "llama-bpe"},
    {"pixtral", "tekken"},
    {"smaug-bpe chatglm-bpe", "dbrx"},
    {"deepseek-r1-qwen", "qwen2"},
    {"starcoder command-r exaone", "smollm"},
    {"phi-2 mpt", "gpt-2"},
    {"joyai-llm hunyuan-dense", "deepseek-v3"},
    {"minimax-m2", "gpt-4o"},
    {"glm5", "glm4"},
};

/* Normalizers and pre-tokenizers that come to what llama.cpp's SentencePiece does. */
static const struct {
    const char *steps;
    bool space_prefix;
} SENTENCEPIECES[] = {
    {STEP("Prepend " SPACE_MARK) STEP("spaces"), true},
    {STEP("spaces") STEP("Prepend " SPACE_MARK), true},
    {STEP("spaces"), false},
    {STEP("spaces") STEP("Split MergedWithPrevious  "),
     false}, /* there are none left to split at */
};

static bool has(const json_t *object, const char *key, const char *text)
{
    return strcmp(steps_string(object, key, ""), text) == 0;
}

static bool lacks(const json_t *object, const char *flag)
{
    return json_is_false(json_object_get(object, flag));
}

static void spell_split(struct builder *steps, const json_t *step)
{
    const json_t *pattern = json_object_get(step, "pattern");
    const char *text = steps_string(pattern, "Regex", steps_string(pattern, "String", ""));
    bool inverted = json_is_true(json_object_get(step, "invert"));
    /* The known patterns match all text, so keeping only the matches also isolates them. */
    bool isolates =
        has(step, "behavior", "Isolated") || (has(step, "behavior", "Removed") && inverted);
    builder_format(steps, "<");
    if (!isolates)
        builder_format(steps, "Split %s ", steps_string(step, "behavior", ""));
    for (; *text; text++) {
        if (*text == '\r' || *text == '\n')
            builder_append(steps, *text == '\r' ? "\\r" : "\\n", 2);
        else
            builder_append(steps, text, 1);
    }
    builder_format(steps, ">");
}

static void spell_metaspace(struct builder *steps, const json_t *step)
{
    builder_format(steps, STEP("spaces"));
    if (!lacks(step, "add_prefix_space") && !has(step, "prepend_scheme", "never"))
        builder_format(steps, STEP("Prepend %s"), steps_string(step, "replacement", SPACE_MARK));
}

/* llama.cpp takes text as it comes, so NFC is passed over. */
static void spell(struct builder *steps, const json_t *step)
{
    if (!json_is_object(step) || has(step, "type", "NFC"))
        return;
    if (has(step, "type", "Sequence")) {
        const json_t *list = json_object_get(step, "pretokenizers");
        list = list ? list : json_object_get(step, "normalizers");
        for (size_t i = 0; i < json_array_size(list); i++)
            spell(steps, json_array_get(list, i));
    } else if (has(step, "type", "Split")) {
        spell_split(steps, step);
    } else if (has(step, "type", "Metaspace")) {
        spell_metaspace(steps, step);
    } else if (has(step, "type", "ByteLevel")) {
        builder_format(steps, STEP("ByteLevel%s%s"), lacks(step, "use_regex") ? "" : " regex",
                       lacks(step, "add_prefix_space") ? "" : " with a space before");
    } else if (has(step, "type", "Digits")) {
        builder_format(steps, STEP("\\p{N}%s"),
                       json_is_true(json_object_get(step, "individual_digits")) ? "" : "+");
    } else if (has(step, "type", "Prepend")) {
        builder_format(steps, STEP("Prepend %s"), steps_string(step, "prepend", ""));
    } else if (has(json_object_get(step, "pattern"), "String", " ") &&
               has(step, "content", SPACE_MARK)) {
        builder_format(steps, STEP("spaces"));
    } else {
        builder_format(steps, STEP("%s"), steps_string(step, "type", ""));
    }
}

static bool look_up(const char *steps, const json_t *model, const char *type,
                    struct splitter *splitter)
{
    for (int i = 0; i < COUNT_OF(SPLITTERS); i++) {
        const char *family = SPLITTERS[i].family;
        *splitter = (struct splitter){SPLITTERS[i].name, false};
        if (strcmp(steps, SPLITTERS[i].steps) == 0 &&
            (!family || string_starts_with(type, family)) &&
            (!SPLITTERS[i].whole_words || json_is_true(json_object_get(model, "ignore_merges"))))
            return true;
    }
    for (int i = 0; i < COUNT_OF(SENTENCEPIECES); i++) {
        *splitter = (struct splitter){NULL, SENTENCEPIECES[i].space_prefix};
        if (strcmp(steps, SENTENCEPIECES[i].steps) == 0)
            return json_is_true(json_object_get(model, "byte_fallback"));
    }
    return false;
}

enum quench_status splitter_find(const struct tokenizer *tokenizer, const char *type,
                                 struct splitter *splitter, struct quench_error *error)
{
    struct builder builder = {0};
    spell(&builder, json_object_get(tokenizer->sections, "normalizer"));
    spell(&builder, json_object_get(tokenizer->sections, "pre_tokenizer"));
    char *steps = builder_finish(&builder);
    if (!steps)
        return FAIL_MEMORY(error);
    enum quench_status status = QUENCH_OK;
    if (!look_up(steps, tokenizer->model, type, splitter))
        status = FAIL_INPUT(error,
                            "quench knows no pre-tokenizer of llama.cpp's that splits text as this "
                            "tokenizer does (%.300s)",
                            *steps ? steps : "not at all");
    free(steps);
    return status;
}

bool splitter_restore(const char *name, struct bpe_draft *draft, bool *starts)
{
    for (int i = 0; i < COUNT_OF(ALIASES); i++)
        name = name_matches(name, ALIASES[i][0]) ? ALIASES[i][1] : name;
    int row = 0, count = 0;
    while (row < COUNT_OF(SPLITTERS) && strcmp(SPLITTERS[row].name, name) != 0)
        row++;
    if (row == COUNT_OF(SPLITTERS))
        return false;
    char *steps = string_copy(SPLITTERS[row].steps);
    const char *patterns[8] = {0};
    for (char *at = steps, *end; at && (end = strstr(at + 1, "><")); at = end + 1) {
        patterns[count++] = at + (string_starts_with(at + 1, "Split ") ? sizeof "Split " : 1);
        *end = '\0';
    }
    /* Qwen's own tokenizers compose characters first, which no key says. */
    bpe_draft_split_bytes(draft, patterns, string_ends_with(SPLITTERS[row].steps, GPT2),
                          string_starts_with(name, "qwen"), false);
    *starts = SPLITTERS[row].whole_words || strcmp(name, "tekken") == 0;
    draft->ignore_merges = *starts || strcmp(name, "glm4") == 0;
    draft->failed |= !steps;
    free(steps);
    return true;
}
