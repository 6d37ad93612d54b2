#include "engine/text/tokenizer/split.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

#include "engine/base/memory.h"

/* Unicode's White_Space, which is \s to Oniguruma. PCRE2's \s also takes U+180E. */
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

struct split {
    struct split_rule rule; /* only its switches outlive split_add */
    char *replacement;
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
    bool inside_match; /* one too long to hold has been passed on in part */
};

static void pass_gap(struct filter *filter, const char *text, int64_t length, bool last)
{
    const struct split *split = filter->state;
    filter_pass(filter, text, split->rule.drop_gaps ? 0 : length, last);
}

/* text[0, start) is a gap, and text[start, end) a match or, unless `whole`, the start of one. */
static void pass_match(struct filter *filter, const char *text, int64_t start, int64_t end,
                       bool whole)
{
    struct split *split = filter->state;
    bool continued = split->inside_match && start == 0;
    bool cut = whole && split->rule.cut_after;
    if (!continued)
        pass_gap(filter, text, start, split->rule.cut_before);
    if (split->replacement)
        filter_pass(filter, split->replacement, whole ? (int64_t)strlen(split->replacement) : 0,
                    cut);
    else
        filter_pass(filter, text + start, end - start, cut);
    split->inside_match = !whole;
}

/* The match at `start` may go on in text yet to come. Returns how much was dealt with. */
static int64_t hold_match(struct filter *filter, const char *text, int64_t start, int64_t length)
{
    if (length - start <= FILTER_HOLD) {
        pass_gap(filter, text, start, false);
        return start;
    }
    /* Only a run of one class of characters is this long, and its end matches as the whole does. */
    int64_t end = character_start(text, length - FILTER_HOLD / 2);
    pass_match(filter, text, start, end, false);
    return end;
}

static void fail_match(struct chain *chain, int code)
{
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(code, reason, sizeof reason);
    chain->status = FAIL_INPUT(chain->error,
                               "the tokenizer's pattern failed on this text (%s): tokenize it "
                               "elsewhere and give JSONL rows of input_ids",
                               (const char *)reason);
}

static int64_t run_split(struct filter *filter, const char *text, int64_t length, bool last)
{
    struct split *split = filter->state;
    uint32_t options =
        PCRE2_NO_UTF_CHECK | (last ? 0 : PCRE2_PARTIAL_HARD) | (filter->started ? PCRE2_NOTBOL : 0);
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(split->match);
    int64_t at = 0;
    while (at < length && filter->chain->status == QUENCH_OK) {
        int code = pcre2_match(split->code, (PCRE2_SPTR)text, (size_t)length, (size_t)at, options,
                               split->match, split->context);
        if (code == PCRE2_ERROR_PARTIAL)
            return at + hold_match(filter, text + at, (int64_t)found[0] - at, length - at);
        if (code < 0 && code != PCRE2_ERROR_NOMATCH)
            fail_match(filter->chain, code);
        if (code < 0)
            break;
        pass_match(filter, text + at, (int64_t)found[0] - at, (int64_t)found[1] - at, true);
        at = (int64_t)found[1];
    }
    split->inside_match = false;
    pass_gap(filter, text + at, length - at, last);
    return length;
}

static void release_split(void *state)
{
    struct split *split = state;
    free(split->replacement);
    pcre2_code_free(split->code);
    pcre2_match_data_free(split->match);
    pcre2_match_context_free(split->context);
    pcre2_jit_stack_free(split->stack);
    free(split);
}

/* The length of the rest of a class, without its closing bracket. */
static int class_length(const char *at)
{
    int length = 0;
    while (at[length] && at[length] != ']')
        length += at[length] == '\\' && at[length + 1] ? 2 : 1;
    return length;
}

/* Spells out \s and \S, and [A&&[^B]] as "not B, but A". To PCRE2, \p{Han} has punctuation too. */
static void translate_into(struct builder *result, const char *at, const char *end, bool in_class)
{
    static const char han[] = "\\p{Han}", but[] = "&&[^";
    for (int length; at < end; at += length) {
        int size = *at == '[' && !in_class ? class_length(at) : 0;
        const char *cut = memmem(at, (size_t)size, but, strlen(but));
        length = at[0] == '\\' && at[1] ? 2 : 1;
        if (cut && string_starts_with(at + size, "]]")) {
            builder_format(result, "(?:(?![");
            translate_into(result, cut + strlen(but), at + size, true);
            builder_format(result, "])[");
            translate_into(result, at + 1, cut, true);
            builder_format(result, "])");
            length = size + 2;
            continue;
        }
        if (string_starts_with(at, han)) {
            builder_format(result, "\\p{sc:Han}");
            length = (int)strlen(han);
        } else if (length == 2 && at[1] == 's') {
            builder_format(result, in_class ? "%s" : "[%s]", WHITE_SPACE);
        } else if (length == 2 && at[1] == 'S' && !in_class) {
            builder_format(result, "[^%s]", WHITE_SPACE);
        } else {
            builder_append(result, at, length);
        }
        in_class = *at == '[' || (in_class && *at != ']');
    }
}

/* From Oniguruma's dialect to PCRE2's. The caller frees. */
static char *translate(const char *pattern)
{
    struct builder result = {0};
    translate_into(&result, pattern, pattern + strlen(pattern), false);
    return builder_finish(&result);
}

static enum quench_status compile(struct split *split, struct quench_error *error)
{
    struct split_rule rule = split->rule;
    char *pattern = rule.literal ? string_copy(rule.pattern) : translate(rule.pattern);
    if (!pattern)
        return FAIL_MEMORY(error);
    uint32_t options =
        rule.literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    int code;
    PCRE2_SIZE offset;
    split->code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, options | PCRE2_UTF,
                                &code, &offset, NULL);
    free(pattern);
    /* Text that has been passed on is gone, so a pattern cannot look behind. */
    uint32_t looks_behind = 0, matches_empty = 0;
    pcre2_pattern_info(split->code, PCRE2_INFO_MAXLOOKBEHIND, &looks_behind);
    pcre2_pattern_info(split->code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (!split->code || looks_behind || matches_empty || strstr(rule.pattern, "\\K"))
        return FAIL_INPUT(error, "the pattern '%.300s' is not supported", rule.pattern);
    /* Where there is no JIT, the interpreter gives the same matches. */
    pcre2_jit_compile(split->code, PCRE2_JIT_COMPLETE | PCRE2_JIT_PARTIAL_HARD);
    return QUENCH_OK;
}

enum quench_status split_add(struct chain *chain, struct split_rule rule)
{
    static const struct filter_kind kind = {run_split, release_split};
    struct split *split = NEW(struct split, 1);
    if (!split)
        return FAIL_MEMORY(chain->error);
    TRY(chain_append(chain, &kind, split));
    split->rule = rule;
    TRY(compile(split, chain->error));
    split->replacement = rule.replacement ? string_copy(rule.replacement) : NULL;
    split->match = pcre2_match_data_create(1, NULL);
    split->context = pcre2_match_context_create(NULL);
    if (!split->match || !split->context || (rule.replacement && !split->replacement))
        return FAIL_MEMORY(chain->error);
    split->stack = pcre2_jit_stack_create(1 << 15, 1 << 21, NULL);
    pcre2_jit_stack_assign(split->context, NULL, split->stack);
    return QUENCH_OK;
}
