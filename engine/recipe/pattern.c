/*
 * A pattern is tried on few of a large model's names. A layer whose prefix cannot begin a match is
 * skipped, and names or whole layers that differ only in digits that the pattern cannot tell apart
 * share a verdict.
 */
#include "engine/recipe/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/recipe/dialect.h"
#include "engine/recipe/encoding.h"
#include "engine/recipe/glob.h"

enum {
    TRIALS_BEFORE_JIT = 100, /* about what compiling to machine code costs */
    LONGEST_PATTERN = 1 << 16,
    MOST_HEAP_KIB = 16 << 10,
    MOST_VERDICTS = 1 << 22,
};

/*
 * A name gets USUAL_STEPS of backtracking. One that needs more is tried again with twice as many,
 * up to MOST_STEPS, and all such tries together may take EXTRA_STEPS.
 */
enum { USUAL_STEPS = 1 << 12, MOST_STEPS = 1 << 20, EXTRA_STEPS = 1 << 27 };

enum verdict { VERDICT_UNKNOWN, VERDICT_NO, VERDICT_YES };

/* Numbers with one class are alike to the pattern. */
struct number_classes {
    uint16_t *of_number;
    int count;
};

/* Where a section's matches lie in the result. */
struct cached_matches {
    const struct name_section *section;
    int start, count;
};

struct matcher {
    pcre2_code *code;
    pcre2_match_data *data;
    pcre2_match_context *limits;
    int trials;
    int64_t extra_steps;
    struct number_classes classes[NAME_NUMBERS];
    uint8_t *verdicts;            /* [template, class, class]; NULL if there would be too many */
    struct cached_matches *cache; /* the latest for each class of first numbers */
};

enum pattern_kind pattern_kind(const char *pattern)
{
    if (string_starts_with(pattern, REGEX_PREFIX))
        return PATTERN_REGEX;
    if (string_starts_with(pattern, TENSOR_PREFIX))
        return PATTERN_TENSOR;
    return strpbrk(pattern, "*?[{") ? PATTERN_GLOB : PATTERN_EXACT;
}

static enum quench_status compile_regex(const char *regex, bool ascii_names, bool anchored,
                                        pcre2_code **code, struct quench_error *error)
{
    int fault;
    PCRE2_SIZE offset;
    bool quicker = ascii_names && encoding_is_ascii(regex) && !strstr(regex, "\\x{");
    uint32_t unicode = quicker ? 0 : PCRE2_UTF | PCRE2_UCP | PCRE2_MATCH_INVALID_UTF;
    *code = pcre2_compile((PCRE2_SPTR)regex, PCRE2_ZERO_TERMINATED,
                          (anchored ? PCRE2_ANCHORED : 0) | unicode, &fault, &offset, NULL);
    if (*code)
        return QUENCH_OK;
    if (fault == PCRE2_ERROR_HEAP_FAILED)
        return FAIL_MEMORY(error);
    PCRE2_UCHAR cause[160];
    pcre2_get_error_message(fault, cause, sizeof cause);
    return FAIL_INPUT(error, "%s%s", (const char *)cause,
                      *regex == '*' ? ": write '.*' for any text, or drop 're:' for a glob" : "");
}

static enum quench_status compile_pattern(const char *pattern, bool ascii_names, pcre2_code **code,
                                          struct quench_error *error)
{
    struct builder builder = {0};
    enum pattern_kind kind = pattern_kind(pattern);
    enum quench_status status = kind == PATTERN_REGEX || kind == PATTERN_TENSOR
                                    ? dialect_from_python(strchr(pattern, ':') + 1, &builder, error)
                                    : glob_to_regex(pattern, &builder, error);
    char *regex = builder_finish(&builder);
    if (status == QUENCH_OK)
        status = regex ? compile_regex(regex, ascii_names, kind != PATTERN_TENSOR, code, error)
                       : FAIL_MEMORY(error);
    free(regex);
    if (status == QUENCH_BAD_INPUT)
        error_prefix(error, "bad pattern '%.300s'", pattern);
    return status;
}

static enum quench_status check_text(const char *pattern, struct quench_error *error)
{
    if (!pattern || !*pattern)
        return FAIL_INPUT(error, "a pattern is empty: give a module's name, a glob, or 're:' and "
                                 "a regular expression");
    if (strlen(pattern) > LONGEST_PATTERN)
        return FAIL_INPUT(
            error, "the pattern '%.60s...' is over %d bytes long: split it into several rules",
            pattern, LONGEST_PATTERN);
    return encoding_is_utf8(pattern) ? QUENCH_OK : FAIL_INPUT(error, "a pattern is not UTF-8");
}

enum quench_status pattern_check(const char *pattern, struct quench_error *error)
{
    TRY(check_text(pattern, error));
    if (pattern_kind(pattern) == PATTERN_EXACT)
        return QUENCH_OK;
    pcre2_code *code = NULL;
    TRY(compile_pattern(pattern, false, &code, error));
    pcre2_code_free(code);
    return QUENCH_OK;
}

/* Back references and character codes can single out a digit without showing it. */
static bool hides_digits(const char *pattern)
{
    for (const char *at = strchr(pattern, '\\'); at && at[1]; at = strchr(at + 2, '\\'))
        if (strchr("0123456789xuU", at[1]))
            return true;
    return strstr(pattern, "(?P=") != NULL;
}

/* A digit that the pattern shows is a class. So is each run between those, which no range cuts. */
static void classify_digits(const char *pattern, int classes[10])
{
    bool hidden = hides_digits(pattern);
    bool shown[10] = {0}, is_glob = pattern_kind(pattern) == PATTERN_GLOB;
    for (const char *at = pattern; *at; at++)
        if (is_glob && glob_numbers_length(at))
            at += glob_numbers_length(at) - 1;
        else if (*at >= '0' && *at <= '9')
            shown[*at - '0'] = true;
    classes[0] = 0;
    for (int digit = 1; digit < 10; digit++)
        classes[digit] = classes[digit - 1] + (hidden || shown[digit] || shown[digit - 1]);
}

/* Numbers are alike if their digits are, one by one. */
static bool classify_numbers(const int digits[10], int largest, struct number_classes *classes)
{
    /* [class of the leading digits + 1, or 0 for none; class of the last] holds a class + 1 */
    uint16_t *longer = NEW(uint16_t, (largest + 2) * 10);
    classes->of_number = NEW(uint16_t, largest + 1);
    bool ready = longer && classes->of_number;
    for (int number = 0; ready && number <= largest; number++) {
        int leading = number < 10 ? 0 : classes->of_number[number / 10] + 1;
        uint16_t *class = &longer[leading * 10 + digits[number % 10]];
        if (!*class)
            *class = (uint16_t)++classes->count;
        classes->of_number[number] = *class - 1;
    }
    free(longer);
    return ready;
}

/* Numbers stay alike only if each of a glob's ranges holds both or neither. */
static bool split_by_ranges(const char *glob, int largest, struct number_classes *classes)
{
    for (const char *at = glob; (at = strchr(at, '{')); at++) {
        if (!glob_numbers_length(at))
            continue;
        uint16_t *halves = NEW(uint16_t, 2 * classes->count); /* each holds a class + 1 */
        if (!halves)
            return false;
        classes->count = 0;
        for (int number = 0; number <= largest; number++) {
            uint16_t *class =
                &halves[2 * classes->of_number[number] + glob_numbers_hold(at, number)];
            *class = *class ? *class : (uint16_t)++classes->count;
            classes->of_number[number] = *class - 1;
        }
        free(halves);
    }
    return true;
}

static enum quench_status matcher_compile(struct matcher *matcher, const char *pattern,
                                          bool ascii_names, struct quench_error *error)
{
    TRY(compile_pattern(pattern, ascii_names, &matcher->code, error));
    matcher->data = pcre2_match_data_create(1, NULL);
    matcher->limits = pcre2_match_context_create(NULL);
    if (!matcher->data || !matcher->limits)
        return FAIL_MEMORY(error);
    pcre2_set_match_limit(matcher->limits, USUAL_STEPS);
    pcre2_set_heap_limit(matcher->limits, MOST_HEAP_KIB);
    return QUENCH_OK;
}

static enum quench_status matcher_open(struct matcher *matcher, const struct name_index *names,
                                       const char *pattern, struct quench_error *error)
{
    TRY(matcher_compile(matcher, pattern, names->ascii, error));
    int digits[10];
    classify_digits(pattern, digits);
    int64_t verdicts = names->template_count;
    for (int n = 0; n < NAME_NUMBERS; n++) {
        if (!classify_numbers(digits, names->largest[n], &matcher->classes[n]) ||
            !split_by_ranges(pattern, names->largest[n], &matcher->classes[n]))
            return FAIL_MEMORY(error);
        verdicts *= matcher->classes[n].count;
    }
    matcher->cache = NEW(struct cached_matches, matcher->classes[0].count);
    if (!matcher->cache)
        return FAIL_MEMORY(error);
    if (verdicts > MOST_VERDICTS)
        return QUENCH_OK;
    matcher->verdicts = NEW(uint8_t, verdicts);
    return matcher->verdicts ? QUENCH_OK : FAIL_MEMORY(error);
}

static void matcher_close(struct matcher *matcher)
{
    pcre2_code_free(matcher->code);
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->limits);
    for (int n = 0; n < NAME_NUMBERS; n++)
        free(matcher->classes[n].of_number);
    free(matcher->verdicts);
    free(matcher->cache);
}

static enum quench_status try_name(struct matcher *matcher, const char *name, uint8_t *verdict,
                                   struct quench_error *error)
{
    /* Where there is no JIT, this fails and the interpreter carries on. */
    if (++matcher->trials == TRIALS_BEFORE_JIT)
        pcre2_jit_compile(matcher->code, PCRE2_JIT_COMPLETE);
    int result = pcre2_match(matcher->code, (PCRE2_SPTR)name, strlen(name), 0, 0, matcher->data,
                             matcher->limits);
    for (uint32_t steps = 2 * USUAL_STEPS;
         result == PCRE2_ERROR_MATCHLIMIT && steps <= MOST_STEPS &&
         (matcher->extra_steps += steps) <= EXTRA_STEPS;
         steps *= 2) {
        pcre2_set_match_limit(matcher->limits, steps);
        result = pcre2_match(matcher->code, (PCRE2_SPTR)name, strlen(name), 0, 0, matcher->data,
                             matcher->limits);
        pcre2_set_match_limit(matcher->limits, USUAL_STEPS);
    }
    if (result == PCRE2_ERROR_NOMEMORY)
        return FAIL_MEMORY(error);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        return FAIL_INPUT(error, "it backtracks too much on '%.200s': remove nested repeats", name);
    *verdict = result >= 0 ? VERDICT_YES : VERDICT_NO;
    return QUENCH_OK;
}

enum quench_status pattern_open(const char *pattern, struct matcher **result,
                                struct quench_error *error)
{
    *result = NEW(struct matcher, 1);
    return *result ? matcher_compile(*result, pattern, true, error) : FAIL_MEMORY(error);
}

enum quench_status pattern_test(struct matcher *matcher, const char *name, bool *matches,
                                struct quench_error *error)
{
    uint8_t verdict = VERDICT_UNKNOWN;
    TRY(try_name(matcher, name, &verdict, error));
    *matches = verdict == VERDICT_YES;
    return QUENCH_OK;
}

void pattern_close(struct matcher *matcher)
{
    if (matcher)
        matcher_close(matcher);
    free(matcher);
}

/* A hard partial match gives no verdict that more text could overturn. */
static uint8_t try_prefix(struct matcher *matcher, const char *name, int length)
{
    if (!length)
        return VERDICT_UNKNOWN;
    int result = pcre2_match(matcher->code, (PCRE2_SPTR)name, (size_t)length, 0, PCRE2_PARTIAL_HARD,
                             matcher->data, matcher->limits);
    return result == PCRE2_ERROR_NOMATCH ? VERDICT_NO : VERDICT_UNKNOWN;
}

static enum quench_status try_section(struct matcher *matcher, const struct name_index *names,
                                      struct name_section section, int *modules, int *count,
                                      struct quench_error *error)
{
    if (try_prefix(matcher, name_index_text(names, section.first), section.prefix_length) ==
        VERDICT_NO)
        return QUENCH_OK;
    const struct number_classes first = matcher->classes[0], second = matcher->classes[1];
    uint8_t *verdicts = matcher->verdicts;
    int found = *count;
    for (int i = section.first; i < section.end; i++) {
        struct name name = names->modules[i];
        int64_t row = (int64_t)name.template * first.count + first.of_number[name.numbers[0]];
        uint8_t unshared = VERDICT_UNKNOWN;
        uint8_t *verdict = verdicts
                               ? &verdicts[row * second.count + second.of_number[name.numbers[1]]]
                               : &unshared;
        if (*verdict == VERDICT_UNKNOWN)
            TRY(try_name(matcher, name_index_text(names, i), verdict, error));
        modules[found] = i;
        found += *verdict == VERDICT_YES;
    }
    *count = found;
    return QUENCH_OK;
}

static enum quench_status select_section(struct matcher *matcher, const struct name_index *names,
                                         const struct name_section *section, int *modules,
                                         int *count, struct quench_error *error)
{
    int class = matcher->classes[0].of_number[names->modules[section->first].numbers[0]];
    struct cached_matches cached = matcher->cache[class];
    int start = *count;
    if (!cached.section || cached.section->layout != section->layout) {
        TRY(try_section(matcher, names, *section, modules, count, error));
        matcher->cache[class] = (struct cached_matches){section, start, *count - start};
        return QUENCH_OK;
    }
    int shift = section->first - cached.section->first;
    for (int i = 0; i < cached.count; i++)
        modules[start + i] = modules[cached.start + i] + shift;
    *count += cached.count;
    return QUENCH_OK;
}

static enum quench_status select_modules(struct name_index *names, const char *pattern,
                                         int *modules, int *count, struct quench_error *error)
{
    if (pattern_kind(pattern) == PATTERN_EXACT) {
        int module = name_index_find(names, pattern);
        if (module != NONE)
            modules[(*count)++] = module;
        return QUENCH_OK;
    }
    struct matcher matcher = {0};
    enum quench_status status = matcher_open(&matcher, names, pattern, error);
    for (int i = 0; status == QUENCH_OK && i < names->section_count; i++) {
        status = select_section(&matcher, names, &names->sections[i], modules, count, error);
        if (status == QUENCH_BAD_INPUT)
            error_prefix(error, "bad pattern '%.300s'", pattern);
    }
    matcher_close(&matcher);
    return status;
}

static enum quench_status test_tensor(void *matcher, const char *name, bool *matches,
                                      struct quench_error *error)
{
    return pattern_test(matcher, name, matches, error);
}

/* An exact name may leave out ".weight", and for every layer "blk.N." too. */
static enum quench_status test_exact_tensor(void *pattern, const char *name, bool *matches,
                                            struct quench_error *error)
{
    (void)error;
    size_t length = strlen(pattern);
    if (string_starts_with(name, "blk.") && !string_starts_with(pattern, "blk."))
        name = strchr(name + strlen("blk."), '.') + 1;
    *matches = strncmp(name, pattern, length) == 0 &&
               (!name[length] || strcmp(name + length, ".weight") == 0);
    return QUENCH_OK;
}

enum quench_status pattern_select_tensors(const struct quench_model *model, const char *pattern,
                                          int *modules, int *count, struct tensor_name *unquantized,
                                          struct quench_error *error)
{
    if (pattern_kind(pattern) == PATTERN_EXACT)
        return tensor_names_select(model, test_exact_tensor, (void *)pattern, modules, count,
                                   unquantized, error);
    struct matcher *matcher;
    enum quench_status status = pattern_open(pattern, &matcher, error);
    if (status == QUENCH_OK)
        status =
            tensor_names_select(model, test_tensor, matcher, modules, count, unquantized, error);
    pattern_close(matcher);
    return status;
}

enum quench_status pattern_select(struct name_index *names, const char *pattern, int *modules,
                                  int *count, struct quench_error *error)
{
    *count = 0;
    if (pattern_kind(pattern) != PATTERN_TENSOR) {
        TRY(select_modules(names, pattern, modules, count, error));
        if (*count || !tensor_names_meant(pattern))
            return QUENCH_OK;
    }
    return pattern_select_tensors(names->model, pattern, modules, count, &(struct tensor_name){0},
                                  error);
}

enum quench_status quench_pattern_match(const struct quench_model *model, const char *pattern,
                                        bool *matches, struct quench_error *error)
{
    memset(matches, 0, (size_t)model->info.module_count * sizeof *matches);
    TRY(check_text(pattern, error));
    struct name_index names;
    int count = 0;
    int *modules = NEW(int, model->info.module_count);
    enum quench_status status = name_index_open(&names, model, error);
    if (status == QUENCH_OK)
        status =
            modules ? pattern_select(&names, pattern, modules, &count, error) : FAIL_MEMORY(error);
    for (int i = 0; status == QUENCH_OK && i < count; i++)
        matches[modules[i]] = true;
    name_index_close(&names);
    free(modules);
    return status;
}
