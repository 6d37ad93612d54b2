/* The recipe object: options, rules, YAML with its comments, files and arguments. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wordexp.h>

#include "engine/base/file.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/recipe/recipe.h"

static struct quench_error error;

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != QUENCH_OK)                                                                   \
            fail_msg("%s", error.message);                                                         \
    } while (0)

static void assert_refused(enum quench_status status, const char *words)
{
    assert_int_equal(status, QUENCH_BAD_INPUT);
    if (!strstr(error.message, words))
        fail_msg("no \"%s\" in \"%s\"", words, error.message);
}

static struct quench_recipe *parse(const char *yaml)
{
    struct quench_recipe *recipe;
    assert_ok(quench_recipe_parse(yaml, &recipe, &error));
    return recipe;
}

static void assert_yaml(const struct quench_recipe *recipe, const char *expected)
{
    char *yaml = quench_recipe_yaml(recipe);
    assert_string_equal(yaml, expected);
    free(yaml);
}

static void add(struct quench_recipe *recipe, int index, const char *pattern, const char *scheme)
{
    assert_ok(quench_recipe_insert_rule(recipe, index, (struct quench_rule){pattern, scheme, false},
                                        &error));
}

static void options_have_defaults_and_keep_them_when_refused(void **state)
{
    (void)state;
    static const char *const refused[][3] = {
        {"method", "gtpq", "did you mean 'gptq'"},
        {"format", "compressed", "did you mean 'compressed-tensors'"},
        {"serve", "ollama", "vllm, sglang, transformers, llama.cpp"},
        {"sample", "1", "did you mean 'samples'"},
        {"samples", "0", "from 1 to"},
        {"samples", "12x", "'12x'"},
        {"seed", "99999999999999999999", "whole number"},
        {"damp", "nan", "from 0 to 1"},
        {"damp", "0,01", "such as 0.01"},
        {"asym", "maybe", "neither true nor false"},
        {"scheme", "W4", "W4A16"},
        {"calib", "", "path"},
    };
    struct quench_recipe *recipe = quench_recipe_new();
    for (int i = 0; i < COUNT_OF(refused); i++)
        assert_refused(quench_recipe_set(recipe, refused[i][0], refused[i][1], &error),
                       refused[i][2]);
    assert_yaml(recipe, "");
    assert_string_equal(quench_recipe_get(recipe, "method"), "best");
    assert_string_equal(quench_recipe_get(recipe, "format"), "compressed-tensors");
    assert_string_equal(quench_recipe_get(recipe, "scheme"), "W4A16");
    assert_string_equal(quench_recipe_get(recipe, "seq-len"), "2048");
    assert_null(quench_recipe_get(recipe, "bits"));

    assert_ok(quench_recipe_set(recipe, "method", "RTN", &error));
    assert_ok(quench_recipe_set(recipe, "samples", "7", &error));
    assert_ok(quench_recipe_set(recipe, "samples", NULL, &error));
    assert_string_equal(quench_recipe_get(recipe, "samples"), "128");
    assert_yaml(recipe, "method: rtn\n");
    quench_recipe_free(recipe);
}

static void ignores_stay_before_other_rules(void **state)
{
    (void)state;
    struct quench_recipe *recipe = quench_recipe_new();
    add(recipe, 0, "c", "W8A16");
    add(recipe, 9, "a", NULL);
    add(recipe, 0, "b", "drop");
    assert_int_equal(quench_recipe_move_rule(recipe, 2, 0), 1);
    assert_int_equal(quench_recipe_move_rule(recipe, 0, 2), 0);
    assert_yaml(recipe, "ignore:\n  - a\n"
                        "rules:\n  - {match: c, scheme: W8A16}\n  - {match: b, scheme: drop}\n");
    quench_recipe_free(recipe);
}

static const char COMMENTED[] = "# Größe: the heading\n"
                                "\n"
                                "scheme: W4A16-g64  # beside an option\n"
                                "# above an option\n"
                                "method: gptq\n"
                                "\n"
                                "rules:  # beside a list\n"
                                "  # above the first\n"
                                "  - {match: 'é #1*', scheme: W8A16}  # beside the first\n"
                                "  - {match: b, scheme: W3A16, optional: true}  # the second\n"
                                "ignore:\n"
                                "  - lm_head  # the head\n"
                                "# the end\n";

static void comments_survive_copies_edits_and_moves(void **state)
{
    (void)state;
    struct quench_recipe *loaded = parse(COMMENTED), *recipe = quench_recipe_copy(loaded);
    quench_recipe_free(loaded);
    assert_yaml(recipe, COMMENTED);

    assert_ok(quench_recipe_set(recipe, "scheme", "W8A16", &error));
    assert_ok(quench_recipe_set(recipe, "method", NULL, &error));
    assert_ok(quench_recipe_set(recipe, "seed", "3", &error));
    quench_recipe_move_rule(recipe, 1, 2);
    quench_recipe_remove_rule(recipe, 2);
    add(recipe, 2, "é #1*", "W8A16");
    assert_ok(
        quench_recipe_replace_rule(recipe, 1, (struct quench_rule){"b", NULL, false}, &error));
    assert_yaml(recipe, "# Größe: the heading\n"
                        "\n"
                        "scheme: W8A16  # beside an option\n"
                        "# above an option\n"
                        "method:\n"
                        "seed: 3\n"
                        "\n"
                        "rules:  # beside a list\n"
                        "  # above the first\n"
                        "  - {match: 'é #1*', scheme: W8A16}  # beside the first\n"
                        "ignore:\n"
                        "  - lm_head  # the head\n"
                        "  - b  # the second\n"
                        "# the end\n");
    quench_recipe_free(recipe);
}

static void comments_survive_other_layouts(void **state)
{
    (void)state;
    struct quench_recipe *recipe = parse("---\n"
                                         "ignore: [a, # one\n"
                                         "  \"b#c\"] # two\n"
                                         "group_size: # three\n"
                                         "  64\n"
                                         "rules:\n"
                                         "- # four\n"
                                         "  match: d # five\n"
                                         "  # six\n"
                                         "  scheme: W8A16 # seven");
    assert_yaml(recipe, "ignore:\n"
                        "  - a  # one\n"
                        "  - 'b#c'  # two\n"
                        "group-size: 64  # three\n"
                        "rules:\n"
                        "  # four\n"
                        "  # six\n"
                        "  - {match: d, scheme: W8A16}  # five  # seven\n");
    quench_recipe_free(recipe);
}

static void windows_files_read_the_same(void **state)
{
    (void)state;
    static const char marked[] = "\xef\xbb\xbf# é\r\nseed:\u00a01 # x\r\n";
    struct quench_recipe *recipe = parse(marked);
    assert_yaml(recipe, "# é\nseed: 1  # x\n");
    quench_recipe_free(recipe);
}

static void faults_in_yaml_name_their_line(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"seed: 1\nmetod: rtn\n", "line 2: unknown recipe key 'metod': did you mean 'method'"},
        {"seed: 1\n\nseed: 2\n", "line 3: 'seed' is already on line 1"},
        {"\nbits: [4]\n", "line 2: bits must be one value"},
        {"ignore:\n  - a\n  - 're:('\n  - b\n", "line 3: bad pattern 're:('"},
        {"ignore:\n  - *.q_proj\n", "single quotes"},
        {"ignore:\n  - \"re:.*\\.mlp\"\n", "single quotes"},
        {"ignore:\n\t- a\n", "line 2"},
        {"ignore:\n  - ''\n", "line 2: a pattern is empty"},
        {"ignore: [[[a]]]\n", "one value"},
        {"ignore:\n  - {match: a, scheme: W8A16}\n", "move it under 'rules'"},
        {"rules:\n  - match: a\n  - match: b\n", "line 2: this rule has no 'scheme'"},
        {"rules:\n  - {mach: a}\n", "did you mean 'match'"},
        {"rules:\n\n  - {match: a, scheme: W9}\n", "line 3"},
        {"seed: 1\n---\nseed: 2\n", "line 2: a second document"},
        {"- a\n", "key: value"},
        {"seed: 1\n# caf\xe9\n", "line 2: this is not UTF-8"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        struct quench_recipe *recipe;
        assert_refused(quench_recipe_parse(cases[i][0], &recipe, &error), cases[i][1]);
        assert_null(recipe);
    }
}

static const char *const AWKWARD[] = {
    "it's",      "a b",    "$HOME `x`", "re:\\d+\"",      "null", "-",     "~",
    "a: b #, c", "*.x=y}", "a\nb\x1b",  "层\u2028\u00a0", " a ",  "--set",
};

static struct quench_recipe *awkward_recipe(void)
{
    struct quench_recipe *recipe = quench_recipe_new();
    for (int i = 0; i < COUNT_OF(AWKWARD); i++) {
        add(recipe, INT_MAX, AWKWARD[i], NULL);
        assert_ok(quench_recipe_insert_rule(
            recipe, INT_MAX, (struct quench_rule){AWKWARD[i], "W8A16", true}, &error));
    }
    return recipe;
}

static void any_pattern_survives_yaml(void **state)
{
    (void)state;
    struct quench_recipe *recipe = awkward_recipe();
    char *yaml = quench_recipe_yaml(recipe);
    struct quench_recipe *again = parse(yaml);
    assert_int_equal(quench_recipe_rule_count(again), 2 * COUNT_OF(AWKWARD));
    for (int i = 0; i < 2 * COUNT_OF(AWKWARD); i++) {
        struct quench_rule rule = quench_recipe_rule(again, i);
        assert_string_equal(rule.pattern, AWKWARD[i % COUNT_OF(AWKWARD)]);
        assert_int_equal(rule.optional, i >= COUNT_OF(AWKWARD));
    }
    free(yaml);
    quench_recipe_free(again);
    quench_recipe_free(recipe);
}

static void any_pattern_survives_a_shell(void **state)
{
    (void)state;
    struct quench_recipe *recipe = awkward_recipe();
    assert_ok(quench_recipe_set(recipe, "asym", "yes", &error));
    assert_ok(quench_recipe_set(recipe, "calib", "my text.txt", &error));
    char *line = quench_recipe_arguments(recipe);
    wordexp_t words;
    assert_int_equal(wordexp(line, &words, WRDE_NOCMD), 0);
    assert_int_equal(words.we_wordc, 3 + 4 * COUNT_OF(AWKWARD));
    assert_true(string_starts_with(line, "--asym --calib 'my text.txt' --ignore "));
    for (int i = 0; i < COUNT_OF(AWKWARD); i++) {
        char **ignore = words.we_wordv + 3 + 2 * i, **set = ignore + 2 * COUNT_OF(AWKWARD);
        char *expected = string_format("%s=W8A16", AWKWARD[i]);
        assert_string_equal(ignore[0], "--ignore");
        assert_string_equal(ignore[1], AWKWARD[i]);
        assert_string_equal(set[0], "--optional-set");
        assert_string_equal(set[1], expected);
        free(expected);
    }
    wordfree(&words);
    free(line);
    quench_recipe_free(recipe);
}

static void assert_file(const char *path, const char *expected)
{
    char *text;
    int64_t count;
    assert_ok(file_load(path, MIB, &text, &count, &error));
    assert_string_equal(text, expected);
    free(text);
}

static void calib_is_relative_to_the_file(void **state)
{
    (void)state;
    char pattern[] = "/tmp/quench-recipe-XXXXXX";
    assert_non_null(mkdtemp(pattern));
    char *folder = path_absolute(pattern), *start = path_absolute(".");
    char *calib = string_format("%s/a/text/c.txt", folder);
    char *absolute = string_format("calib: %s\n", calib);
    assert_int_equal(chdir(folder), 0);
    assert_ok(path_make_folders("a", &error));
    assert_ok(path_make_folders("b", &error));

    struct quench_recipe *recipe = parse("calib: a/text/c.txt"), *loaded;
    assert_yaml(recipe, absolute);
    assert_ok(quench_recipe_save(recipe, "a/r.yaml", &error));
    assert_file("a/r.yaml", "calib: text/c.txt\n");
    assert_ok(quench_recipe_load("a/r.yaml", &loaded, &error));
    assert_string_equal(quench_recipe_get(loaded, "calib"), calib);
    assert_ok(quench_recipe_save(loaded, "b/r.yaml", &error));
    assert_file("b/r.yaml", absolute);

    assert_int_equal(symlink("a/r.yaml", "link.yaml"), 0);
    assert_ok(quench_recipe_set(loaded, "calib", NULL, &error));
    assert_ok(quench_recipe_save(loaded, "link.yaml", &error));
    assert_file("a/r.yaml", "# Every option has its default.\n");

    assert_int_equal(chdir(start), 0);
    assert_ok(path_remove(folder, &error));
    quench_recipe_free(recipe);
    quench_recipe_free(loaded);
    free(absolute);
    free(calib);
    free(start);
    free(folder);
}

static void presets_load_with_optional_rules(void **state)
{
    (void)state;
    struct quench_recipe *recipe;
    for (int i = 0; quench_preset_at(i); i++) {
        assert_ok(quench_recipe_load(quench_preset_at(i), &recipe, &error));
        assert_true(string_starts_with(recipe->heading, "# "));
        for (int rule = 0; rule < quench_recipe_rule_count(recipe); rule++)
            assert_true(quench_recipe_rule(recipe, rule).optional);
        quench_recipe_free(recipe);
    }
    assert_refused(quench_recipe_load("expert_only", &recipe, &error),
                   "did you mean 'experts-only'");
    assert_refused(quench_recipe_load("absent.yaml", &recipe, &error), "absent.yaml");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(options_have_defaults_and_keep_them_when_refused),
        cmocka_unit_test(ignores_stay_before_other_rules),
        cmocka_unit_test(comments_survive_copies_edits_and_moves),
        cmocka_unit_test(comments_survive_other_layouts),
        cmocka_unit_test(windows_files_read_the_same),
        cmocka_unit_test(faults_in_yaml_name_their_line),
        cmocka_unit_test(any_pattern_survives_yaml),
        cmocka_unit_test(any_pattern_survives_a_shell),
        cmocka_unit_test(calib_is_relative_to_the_file),
        cmocka_unit_test(presets_load_with_optional_rules),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
