#include "engine/text/tokenizer/draft.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"

#define MARK "\u2581"

enum { LARGEST_TEXT = 256 << 20 };

enum quench_status bpe_draft_add(struct bpe_draft *draft, const char *text, int64_t length,
                                 int32_t id, struct piece_traits traits, struct quench_error *error)
{
    struct vocabulary *vocabulary = &draft->vocabulary;
    int64_t count = vocabulary->token_count;
    if (count == DRAFT_MOST_TOKENS || length > DRAFT_LONGEST_TOKEN ||
        vocabulary->spellings.length > LARGEST_TEXT)
        return FAIL_INPUT(
            error, "a tokenizer of over %d tokens, %d bytes in one or %s in all is not supported",
            DRAFT_MOST_TOKENS, DRAFT_LONGEST_TOKEN, quench_format_size(LARGEST_TEXT).text);
    if (!length)
        return QUENCH_OK;
    uint32_t start = (uint32_t)vocabulary->spellings.length;
    builder_append(&vocabulary->spellings, text, length);
    if (vocabulary->spellings.failed ||
        !RESERVE(vocabulary->tokens, draft->token_capacity, count + 2) ||
        !RESERVE(draft->traits, draft->trait_capacity, count + 1))
        return FAIL_MEMORY(error);
    vocabulary->tokens[count] = (struct token){start, id};
    vocabulary->tokens[count + 1].start = (uint32_t)vocabulary->spellings.length;
    draft->traits[vocabulary->token_count++] = traits;
    return QUENCH_OK;
}

static void put_string(struct builder *text, const char *bytes, int64_t length)
{
    builder_append(text, "\"", 1);
    for (int64_t at = 0, plain = 0; at < length; at = ++plain) {
        while (plain < length && (unsigned char)bytes[plain] >= ' ' &&
               !strchr("\"\\", bytes[plain]))
            plain++;
        builder_append(text, bytes + at, plain - at);
        if (plain < length)
            builder_format(text, "\\u%04x", (unsigned)bytes[plain]);
    }
    builder_append(text, "\"", 1);
}

static void put_pair(struct builder *text, bool first, const char *left, int64_t left_length,
                     const char *right, int64_t right_length)
{
    builder_append(text, first ? "\n[" : ",[", 2);
    put_string(text, left, left_length);
    builder_append(text, ",", 1);
    put_string(text, right, right_length);
    builder_append(text, "]", 1);
}

void bpe_draft_add_merge(struct bpe_draft *draft, const char *line, int64_t length)
{
    const char *space = length > 1 ? memchr(line + 1, ' ', (size_t)length - 1) : NULL;
    int64_t left = space ? space - line : length, right = max64(length - left - 1, 0);
    put_pair(&draft->merges, !draft->merges.length, line, left, line + length - right, right);
}

/* ---- Steps ---- */

static json_t *byte_level(bool space_prefix, bool gpt2)
{
    return json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", space_prefix,
                     "trim_offsets", true, "use_regex", gpt2);
}

void bpe_draft_split_bytes(struct bpe_draft *draft, const char *const *patterns, bool gpt2,
                           bool nfc, bool space_prefix)
{
    json_t *steps = json_array();
    for (; *patterns; patterns++) {
        bool merged = string_starts_with(*patterns, MERGED_WITH_NEXT);
        draft->failed |= json_array_append_new(
            steps, json_pack("{ss s{ss} ss sb}", "type", "Split", "pattern", "Regex",
                             *patterns + (merged ? strlen(MERGED_WITH_NEXT) : 0), "behavior",
                             merged ? "MergedWithNext" : "Isolated", "invert", false));
    }
    draft->failed |= json_array_append_new(steps, byte_level(space_prefix, gpt2));
    draft->byte_level = true;
    draft->sections =
        json_pack("{so s{ss so} so}", "normalizer",
                  nfc ? json_pack("{ss}", "type", "NFC") : json_null(), "pre_tokenizer", "type",
                  "Sequence", "pretokenizers", steps, "decoder", byte_level(true, true));
}

void bpe_draft_mark_spaces(struct bpe_draft *draft, const char *prefix)
{
    json_t *steps = json_pack("[{ss s{ss} ss} {ss} {ss}]", "type", "Replace", "pattern", "String",
                              MARK, "content", " ", "type", "ByteFallback", "type", "Fuse");
    if (strcmp(prefix, "never") != 0)
        draft->failed |=
            json_array_append_new(steps, json_pack("{ss ss si si}", "type", "Strip", "content", " ",
                                                   "start", 1, "stop", 0));
    draft->sections = json_pack("{sn s{ss ss ss sb} s{ss so}}", "normalizer", "pre_tokenizer",
                                "type", "Metaspace", "replacement", MARK, "prepend_scheme", prefix,
                                "split", false, "decoder", "type", "Sequence", "decoders", steps);
}

/* ---- Spelling ---- */

/* Of the token at that place in the vocabulary. */
static const char *spelling(const struct bpe_draft *draft, int64_t index, int64_t *length)
{
    const struct token *token = &draft->vocabulary.tokens[index];
    *length = token[1].start - token->start;
    return draft->vocabulary.spellings.text + token->start;
}

int32_t bpe_draft_find(const struct bpe_draft *draft, const char *text)
{
    for (int64_t i = 0, length; text && i < draft->vocabulary.token_count; i++) {
        const char *own = spelling(draft, i, &length);
        if (length == (int64_t)strlen(text) && memcmp(own, text, (size_t)length) == 0)
            return draft->vocabulary.tokens[i].id;
    }
    return NO_TOKEN;
}

static void put_token(struct builder *text, const struct bpe_draft *draft, int64_t index)
{
    int64_t length;
    const char *bytes = spelling(draft, index, &length);
    put_string(text, bytes, length);
}

static int64_t index_of(const struct bpe_draft *draft, int32_t id)
{
    for (int64_t i = 0; i < draft->vocabulary.token_count; i++)
        if (draft->vocabulary.tokens[i].id == id)
            return i;
    return -1;
}

/* The template of TemplateProcessing for one sequence, "A" or "B". */
static void put_template(struct builder *text, const int64_t around[2], const char *sequence)
{
    if (around[0] >= 0)
        builder_format(text, "{\"SpecialToken\":{\"id\":\"0\",\"type_id\":0}},");
    builder_format(text, "{\"Sequence\":{\"id\":\"%s\",\"type_id\":0}}", sequence);
    if (around[1] >= 0)
        builder_format(text, ",{\"SpecialToken\":{\"id\":\"1\",\"type_id\":0}}");
}

static void put_post_processor(struct builder *text, const struct bpe_draft *draft)
{
    const int64_t around[2] = {index_of(draft, draft->start), index_of(draft, draft->end)};
    builder_format(text, "\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":[");
    put_template(text, around, "A");
    builder_format(text, "],\"pair\":[");
    put_template(text, around, "A");
    builder_format(text, ",");
    put_template(text, around, "B");
    builder_format(text, "],\"special_tokens\":{");
    for (int i = 0; i < 2; i++) {
        if (around[i] < 0)
            continue;
        builder_format(text, "%s\"%d\":{\"id\":\"%d\",\"ids\":[%" PRId32 "],\"tokens\":[",
                       i && around[0] >= 0 ? "," : "", i, i, i ? draft->end : draft->start);
        put_token(text, draft, around[i]);
        builder_format(text, "]}");
    }
    builder_format(text, "}},\n");
}

static void put_added(struct builder *text, const struct bpe_draft *draft)
{
    builder_format(text, "\"added_tokens\":[");
    for (int64_t i = 0, done = 0; i < draft->vocabulary.token_count; i++) {
        if (draft->traits[i].kind < PIECE_ADDED)
            continue;
        builder_format(text, "%s\n{\"id\":%" PRId32 ",\"content\":", done++ ? "," : "",
                       draft->vocabulary.tokens[i].id);
        put_token(text, draft, i);
        builder_format(text,
                       ",\"single_word\":false,\"lstrip\":false,\"rstrip\":false,"
                       "\"normalized\":false,\"special\":%s}",
                       draft->traits[i].kind == PIECE_SPECIAL ? "true" : "false");
    }
    builder_format(text, "],\n");
}

static int by_score(const void *a, const void *b, void *traits)
{
    int32_t left = *(const int32_t *)a, right = *(const int32_t *)b;
    const struct piece_traits *of = traits;
    return of[left].score != of[right].score ? (of[left].score > of[right].score ? -1 : 1)
                                             : left - right;
}

/* SentencePiece and tiktoken join any two neighbours that spell a token. The longest left leads. */
static bool put_derived_merges(struct builder *text, struct bpe_draft *draft)
{
    const struct vocabulary *vocabulary = &draft->vocabulary;
    int32_t *order = NEW(int32_t, vocabulary->token_count), count = 0;
    if (!order)
        return false;
    for (int32_t i = 0; i < vocabulary->token_count; i++)
        if (draft->traits[i].kind == PIECE_NORMAL)
            order[count++] = i;
    qsort_r(order, (size_t)count, sizeof *order, by_score, draft->traits);
    for (int64_t i = 0, done = 0, length; i < count && text->length < 2LL * LARGEST_TEXT; i++) {
        const char *token = spelling(draft, order[i], &length);
        for (int64_t cut = length - 1; cut > 0; cut--)
            if (vocabulary_find(vocabulary, token, cut) != NO_TOKEN &&
                vocabulary_find(vocabulary, token + cut, length - cut) != NO_TOKEN)
                put_pair(text, !done++, token, cut, token + cut, length - cut);
    }
    free(order);
    return true;
}

static bool put_model(struct builder *text, struct bpe_draft *draft)
{
    const char *characters = draft->byte_level ? "false" : "true";
    int64_t unknown = draft->byte_level ? -1 : index_of(draft, draft->unknown);
    builder_format(text,
                   "\"model\":{\"type\":\"BPE\",\"fuse_unk\":%s,\"byte_fallback\":%s,"
                   "\"ignore_merges\":%s,",
                   characters, characters, draft->ignore_merges ? "true" : "false");
    if (unknown >= 0) {
        builder_format(text, "\"unk_token\":");
        put_token(text, draft, unknown);
        builder_format(text, ",");
    }
    builder_format(text, "\"vocab\":{\n");
    for (int64_t i = 0; i < draft->vocabulary.token_count; i++) {
        builder_append(text, ",", i > 0);
        put_token(text, draft, i);
        builder_format(text, ":%" PRId32, draft->vocabulary.tokens[i].id);
    }
    builder_format(text, "},\n\"merges\":[");
    if (draft->merges.length)
        builder_append(text, draft->merges.text, draft->merges.length);
    bool made = draft->merges.length ||
                (vocabulary_index(&draft->vocabulary) && put_derived_merges(text, draft));
    builder_format(text, "]}}\n");
    return made;
}

enum quench_status bpe_draft_spell(struct bpe_draft *draft, struct builder *text,
                                   struct quench_error *error)
{
    char *sections = json_dumps(draft->sections, JSON_EMBED);
    builder_format(text, "{\"version\":\"1.0\",\n%s,\n", sections ? sections : "");
    put_post_processor(text, draft);
    put_added(text, draft);
    bool made = put_model(text, draft) && sections;
    free(sections);
    return made && !text->failed && !draft->failed && !draft->merges.failed ? QUENCH_OK
                                                                            : FAIL_MEMORY(error);
}

void bpe_draft_free(struct bpe_draft *draft)
{
    vocabulary_free(&draft->vocabulary);
    free(draft->traits);
    free(draft->merges.text);
    json_decref(draft->sections);
}
