#include "engine/text/tokenizer/steps.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/text/tokenizer/normalize.h"
#include "engine/text/tokenizer/split.h"

/* What ByteLevel splits by when use_regex is on. */
#define BYTE_LEVEL_PATTERN                                                                         \
    "'(?:[stmd]|re|ve|ll)| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

const char *steps_string(const json_t *object, const char *key, const char *otherwise)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : otherwise;
}

static bool flag(const json_t *step, const char *key, bool otherwise)
{
    const json_t *value = json_object_get(step, key);
    return json_is_boolean(value) ? json_is_true(value) : otherwise;
}

static bool is_empty(const json_t *step)
{
    return !step || json_is_null(step);
}

static bool has_type(const json_t *step, const char *type)
{
    return strcmp(steps_string(step, "type", ""), type) == 0;
}

static enum quench_status refuse(const char *section, const json_t *step,
                                 struct quench_error *error)
{
    return FAIL_INPUT(error, "the %s '%.60s' is not supported", section,
                      steps_string(step, "type", "without a type"));
}

static struct split_rule pattern_rule(const json_t *step)
{
    const json_t *pattern = json_object_get(step, "pattern");
    const char *literal = steps_string(pattern, "String", NULL);
    return (struct split_rule){.pattern = literal ? literal : steps_string(pattern, "Regex", ""),
                               .literal = literal != NULL};
}

enum quench_status steps_add_normalizer(struct chain *chain, const json_t *step)
{
    if (is_empty(step))
        return QUENCH_OK;
    if (has_type(step, "NFC"))
        return normalize_add_nfc(chain);
    if (has_type(step, "Prepend"))
        return normalize_add_prefix(chain, steps_string(step, "prepend", ""), PREFIX_ALWAYS);
    if (has_type(step, "Replace")) {
        struct split_rule rule = pattern_rule(step);
        rule.replacement = steps_string(step, "content", "");
        return split_add(chain, rule);
    }
    if (!has_type(step, "Sequence"))
        return refuse("normalizer", step, chain->error);
    const json_t *steps = json_object_get(step, "normalizers");
    for (size_t i = 0; i < json_array_size(steps); i++)
        TRY(steps_add_normalizer(chain, json_array_get(steps, i)));
    return QUENCH_OK;
}

static enum quench_status add_isolating(struct chain *chain, const char *pattern)
{
    return split_add(
        chain, (struct split_rule){.pattern = pattern, .cut_before = true, .cut_after = true});
}

static enum quench_status add_split(struct chain *chain, const json_t *step)
{
    static const struct {
        const char *name;
        bool inverted, cut_before, cut_after, drop_gaps;
        const char *replacement;
    } behaviours[] = {
        {"Isolated", false, true, true, false, NULL},
        {"Isolated", true, true, true, false, NULL},
        {"Removed", false, true, true, false, ""},
        {"Removed", true, true, true, true, NULL},
        {"MergedWithPrevious", false, false, true, false, NULL},
        {"MergedWithNext", false, true, false, false, NULL},
    };
    const char *name = steps_string(step, "behavior", "");
    bool inverted = flag(step, "invert", false);
    for (int i = 0; i < COUNT_OF(behaviours); i++) {
        if (strcmp(behaviours[i].name, name) != 0 || behaviours[i].inverted != inverted)
            continue;
        struct split_rule rule = pattern_rule(step);
        rule.cut_before = behaviours[i].cut_before;
        rule.cut_after = behaviours[i].cut_after;
        rule.drop_gaps = behaviours[i].drop_gaps;
        rule.replacement = behaviours[i].replacement;
        return split_add(chain, rule);
    }
    return FAIL_INPUT(chain->error, "the %sSplit behavior '%.60s' is not supported",
                      inverted ? "inverted " : "", name);
}

static enum quench_status add_metaspace(struct chain *chain, const json_t *step)
{
    const char *mark = steps_string(step, "replacement", "\u2581");
    const char *scheme = steps_string(step, "prepend_scheme", "always");
    TRY(split_add(chain,
                  (struct split_rule){.pattern = " ", .literal = true, .replacement = mark}));
    if (flag(step, "add_prefix_space", true) && strcmp(scheme, "never") != 0)
        TRY(normalize_add_prefix(
            chain, mark, strcmp(scheme, "first") == 0 ? PREFIX_FIRST_IF_ABSENT : PREFIX_IF_ABSENT));
    if (!flag(step, "split", true))
        return QUENCH_OK;
    return split_add(chain,
                     (struct split_rule){.pattern = mark, .literal = true, .cut_before = true});
}

static enum quench_status add_byte_level(struct chain *chain, const json_t *step)
{
    if (flag(step, "add_prefix_space", true))
        TRY(normalize_add_prefix(chain, " ", PREFIX_IF_ABSENT));
    return flag(step, "use_regex", true) ? add_isolating(chain, BYTE_LEVEL_PATTERN) : QUENCH_OK;
}

enum quench_status steps_add_pre_tokenizer(struct chain *chain, const json_t *step,
                                           bool *byte_level)
{
    if (is_empty(step))
        return QUENCH_OK;
    if (*byte_level)
        return refuse("step after ByteLevel", step, chain->error);
    if (has_type(step, "ByteLevel")) {
        *byte_level = true;
        return add_byte_level(chain, step);
    }
    if (has_type(step, "Split"))
        return add_split(chain, step);
    if (has_type(step, "Metaspace"))
        return add_metaspace(chain, step);
    if (has_type(step, "Digits"))
        return add_isolating(chain, flag(step, "individual_digits", false) ? "\\p{N}" : "\\p{N}+");
    if (!has_type(step, "Sequence"))
        return refuse("pre-tokenizer", step, chain->error);
    const json_t *steps = json_object_get(step, "pretokenizers");
    for (size_t i = 0; i < json_array_size(steps); i++)
        TRY(steps_add_pre_tokenizer(chain, json_array_get(steps, i), byte_level));
    return QUENCH_OK;
}

static enum quench_status add_special(const json_t *template, const char *name,
                                      struct start_tokens *start, struct quench_error *error)
{
    const json_t *special = json_object_get(json_object_get(template, "special_tokens"), name);
    const json_t *ids = json_object_get(special, "ids");
    bool usable = json_is_array(ids);
    for (size_t i = 0; usable && i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        json_int_t value = json_is_integer(id) ? json_integer_value(id) : -1;
        usable = value >= 0 && value <= INT32_MAX && start->count < MOST_START_TOKENS;
        if (usable)
            start->ids[start->count++] = (int32_t)value;
    }
    return usable ? QUENCH_OK : FAIL_INPUT(error, "the start token '%.60s' has bad ids", name);
}

enum quench_status steps_find_wrapping(const json_t *step, struct start_tokens *start,
                                       struct start_tokens *end, struct quench_error *error)
{
    if (is_empty(step) || has_type(step, "ByteLevel"))
        return QUENCH_OK;
    if (has_type(step, "Sequence")) {
        /* Each wraps the result of those before it. */
        const json_t *steps = json_object_get(step, "processors");
        for (size_t i = json_array_size(steps); i > 0; i--)
            TRY(steps_find_wrapping(json_array_get(steps, i - 1), start, end, error));
        return QUENCH_OK;
    }
    if (!has_type(step, "TemplateProcessing"))
        return refuse("post-processor", step, error);
    const json_t *items = json_object_get(step, "single");
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *special = json_object_get(json_array_get(items, i), "SpecialToken");
        if (special)
            TRY(add_special(step, steps_string(special, "id", ""), start, error));
        else
            start = end;
    }
    return QUENCH_OK;
}
