/* Samples through a tokenizer in which an ASCII character's id is its code. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/file.h"
#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/base/system.h"
#include "engine/model/model.h"
#include "engine/text/samples.h"

#define START_TOKEN                                                                                \
    "{\"type\": \"TemplateProcessing\", \"single\": [{\"SpecialToken\": {\"id\": \"s\"}}, "        \
    "{\"Sequence\": {}}, {\"SpecialToken\": {\"id\": \"s\"}}], "                                   \
    "\"special_tokens\": {\"s\": {\"ids\": [94]}}}" /* ^ */

static char folder[] = "/tmp/quench-samples-XXXXXX", path[64];
static struct quench_model model = {.folder = folder, .info.vocabulary_size = 128};
static struct quench_error error;
static struct samples samples;
static struct notes notes;

static FILE *create(const char *name)
{
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    return file;
}

/* The `extra` tokens are numbers, each merged from two others. */
static void write_tokenizer(const char *post_processor, int extra)
{
    FILE *file = create("tokenizer.json");
    fprintf(file, "{\"post_processor\": %s, \"model\": {\"vocab\": {", post_processor);
    for (int id = 0; id < 128; id++)
        fprintf(file, "%s\"\\u%04x\":%d", id ? "," : "", (unsigned)id, id);
    for (int i = 10; i < extra; i++)
        fprintf(file, ",\"%d\":%d", i, 128 + i);
    fputs("}, \"merges\": [", file);
    for (int i = 10; i < extra; i++)
        fprintf(file, "%s\"%d %d\"", i > 10 ? "," : "", i / 10, i % 10);
    fputs("]}}", file);
    fclose(file);
    model.info.vocabulary_size = 128 + extra;
}

static enum quench_status load(const char *text, struct sample_request request)
{
    samples_free(&samples);
    notes_free(&notes);
    notes = (struct notes){0};
    if (text) {
        FILE *file = create("data");
        fputs(text, file);
        fclose(file);
        request.path = path;
    }
    return samples_load(&model, &request, NULL, &samples, &notes, &error);
}

/* `expected` has a bar after each sample. */
static void expect(const char *text, struct sample_request request, const char *expected,
                   int warnings)
{
    assert_int_equal(load(text, request), QUENCH_OK);
    struct builder found = {0};
    for (int64_t i = 0; i < samples.count; i++) {
        for (int64_t at = samples.starts[i]; at < samples.starts[i + 1]; at++)
            builder_format(&found, "%c", samples.ids[at]);
        builder_format(&found, "|");
    }
    assert_string_equal(builder_finish(&found), expected);
    assert_int_equal(notes.count, warnings);
    free(found.text);
}

static void windows_and_rows(void **state)
{
    (void)state;
    struct sample_request two = {.count = 2, .length = 3, .evaluation = true};
    struct sample_request many = {.count = 9, .length = 3};
    write_tokenizer("null", 0);
    expect("abcdefghij", two, "abc|def|", 0);
    expect("abcde", two, "abc|", 1);
    expect("abcde", many, "abc|de|", 1);
    expect("\xef\xbb\xbfx\r\ny\r\nzz", two, "x\ny|\nzz|", 0);
    expect("{ int x; }", two, "{ i|nt |", 0);
    write_tokenizer(START_TOKEN, 0);
    expect("abcdefg", two, "^ab|^cd|", 0);
    expect("^abcdefg", two, "^ab|^cd|", 0);
    expect("{\"text\": \"abc\"}\r\n\r\n{\"n\": [1], \"text\": \"d\"}", many, "^ab|^c|^d|", 1);
    expect("[{\"text\": \"ab\"},\n {\"text\": \"cd\"}]", two, "^ab|^cd|", 0);
    expect("{\"input_ids\": [97, 98, 99, 100]}\n{\"input_ids\": [101, 102]}", two, "abc|ef|", 1);
}

static void seeds_choose_distinct_windows(void **state)
{
    (void)state;
    const char *text = "aAbBcCdDeEfFgGhHiIjJ";
    int chosen[10] = {0};
    write_tokenizer("null", 0);
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct sample_request request = {.count = 2, .length = 2, .seed = seed};
        assert_int_equal(load(text, request), QUENCH_OK);
        uint64_t fingerprint = samples.fingerprint;
        assert_int_equal(load(text, request), QUENCH_OK);
        assert_int_equal(samples.fingerprint, fingerprint);
        assert_int_not_equal(samples.ids[0], samples.ids[2]);
        for (int i = 0; i < 4; i += 2) {
            assert_int_equal(samples.ids[i] - 'a', samples.ids[i + 1] - 'A');
            chosen[samples.ids[i] - 'a']++;
        }
    }
    for (int i = 0; i < COUNT_OF(chosen); i++)
        assert_in_range(chosen[i], 35, 85); /* 60, with a deviation of 7 */
}

static void a_chat_has_only_its_templates_start_token(void **state)
{
    (void)state;
    write_tokenizer(START_TOKEN, 0);
    FILE *file = create("tokenizer_config.json");
    fputs("{\"bos_token\": \"^\"}", file);
    fclose(file);
    struct sample_request request = {.chat_format = "plain", .count = 2, .length = 4};
    expect("{\"instruction\": \"a\"}\n{\"instruction\": \"bcdef\"}", request, "^a|^bcd|", 0);
}

/* Source i has sizes[i] windows, each of which is the letter 'a' + i and a number. */
static void load_sources(const int sizes[3], struct sample_request request, int shares[3])
{
    struct builder list = {0};
    for (int i = 0; i < 3; i++) {
        FILE *file = create((char[]){(char)('a' + i), 0});
        for (int j = 0; j < sizes[i]; j++)
            fprintf(file, "%c%c", 'a' + i, '0' + j);
        fclose(file);
        builder_format(&list, "%s%s", i ? "\n" : "", path);
        shares[i] = 0;
    }
    request.path = builder_finish(&list);
    assert_int_equal(load(NULL, request), QUENCH_OK);
    for (int64_t i = 0; i < samples.count; i++)
        shares[samples.ids[2 * i] - 'a']++;
    free(list.text);
}

static void sources_share_the_samples_fairly(void **state)
{
    (void)state;
    static const int cases[][2][3] = {{{40, 40, 40}, {4, 4, 4}},
                                      {{2, 40, 40}, {2, 5, 5}},
                                      {{40, 40, 2}, {5, 5, 2}},
                                      {{40, 1, 2}, {9, 1, 2}},
                                      {{3, 1, 2}, {3, 1, 2}}};
    int shares[3], chosen[10] = {0};
    write_tokenizer("null", 0);
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        load_sources(cases[i / 2][0],
                     (struct sample_request){.count = 12, .length = 2, .evaluation = i % 2},
                     shares);
        assert_memory_equal(shares, cases[i / 2][1], sizeof shares);
    }
    /* The first source gives most of its choice up again, and what stays is still uniform. */
    for (uint64_t seed = 0; seed < 300; seed++) {
        load_sources((int[]){10, 10, 10},
                     (struct sample_request){.count = 6, .length = 2, .seed = seed}, shares);
        for (int i = 0; i < 12; i += 2)
            chosen[samples.ids[i + 1] - '0'] += samples.ids[i] == 'a';
    }
    for (int i = 0; i < COUNT_OF(chosen); i++)
        assert_in_range(chosen[i], 35, 85);
}

static void bad_files_name_the_cause(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "is empty"},
        {"a\nb\xff", "line 2: not valid UTF-8"},
        {"\xff\xfex", "byte order mark"},
        {"{\"input_ids\": [1]}\n{\"input_ids\": [128]}", "line 2: id 128 is beyond"},
        {"{\"input_ids\": [-1]}", "line 1: -1 is not a token id"},
        {"{\"input_ids\": []}", "too few tokens"},
        {"{\"text\": \"a\"}\n\n{\"text\": \"b", "line 3: bad JSON"},
        {"{\"text\": \"a\"}\n{\"input_ids\": [1]}", "line 2: rows of text and of input_ids"},
        {"{\"text\": 3}", "must be a string"},
        {"{\"text\": \"\\ud800\"}", "half a character"},
        {"{\"body\": \"a\"}", "neither"},
        {"{\"messages\": []}", "no chat template"},
    };
    write_tokenizer("null", 0);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(load(cases[i][0], (struct sample_request){.count = 4, .length = 4}),
                         QUENCH_BAD_INPUT);
        if (!strstr(error.message, cases[i][1]))
            fail_msg("'%s' lacks '%s'", error.message, cases[i][1]);
    }
    FILE *file = create("rows.JSONL");
    fputs("# exported\n{\"text\": \"a\"}\n", file);
    fclose(file);
    assert_int_equal(load(NULL, (struct sample_request){.path = path, .count = 4, .length = 4}),
                     QUENCH_BAD_INPUT);
    assert_non_null(strstr(error.message, "before the first row"));
}

static int compare_hashes(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(uint64_t));
}

/* Here a chat starts with \1, and the tokenizer's start token is ^. */
static void bundled_chats_are_packed_and_any_share_has_every_kind(void **state)
{
    (void)state;
    enum { COUNT = 16, LENGTH = 8192 };
    write_tokenizer(START_TOKEN, 0);
    FILE *file = create("chat_template.jinja");
    fputs("\1{% for m in messages %}{{ m.content }}{% endfor %}", file);
    fclose(file);
    assert_int_equal(load(NULL, (struct sample_request){.count = COUNT, .length = LENGTH}),
                     QUENCH_OK);
    assert_int_equal(samples.starts[samples.count], COUNT * LENGTH);
    assert_int_equal(notes.count, 0);
    int kinds[QUENCH_TEXT_KINDS] = {0};
    for (int i = 0; i < COUNT; i++) {
        const int32_t *ids = samples.ids + samples.starts[i];
        int chats = 0;
        for (int at = 0; at < LENGTH; at++)
            chats += ids[at] == 1;
        assert_int_equal(ids[0], '^');
        assert_true(samples.kinds[i] == QUENCH_TEXT_CHAT ? ids[1] == 1 && chats > 1 : chats == 0);
        kinds[samples.kinds[i]]++;
        for (int kind = 0; i == 3 && kind < QUENCH_TEXT_KINDS; kind++)
            assert_int_equal(kinds[kind], 1);
    }
    assert_in_range(kinds[QUENCH_TEXT_CHAT], 7, 9);
    uint64_t first = samples.fingerprint;
    load(NULL, (struct sample_request){.count = COUNT, .length = LENGTH, .seed = 1});
    assert_true(samples.fingerprint != first);
    assert_int_equal(remove(path), 0);
}

static void bundled_text_is_used_up_and_never_repeated(void **state)
{
    (void)state;
    enum { COUNT = 9999, LENGTH = 700 };
    write_tokenizer("null", 0);
    assert_int_equal(load(NULL, (struct sample_request){.count = COUNT, .length = LENGTH}),
                     QUENCH_OK);
    assert_int_equal(notes.count, 1);
    static uint64_t hashes[COUNT];
    for (int64_t i = 0; i < samples.count; i++)
        hashes[i] = hash_bytes(0, samples.ids + samples.starts[i],
                               4 * (samples.starts[i + 1] - samples.starts[i]));
    qsort(hashes, (size_t)samples.count, sizeof *hashes, compare_hashes);
    for (int64_t i = 1; i < samples.count; i++)
        assert_true(hashes[i] != hashes[i - 1]);
    /* However it is cut, the text has as many tokens. */
    int64_t total = samples.starts[samples.count];
    load(NULL, (struct sample_request){.count = 9, .length = MIB});
    assert_int_equal(samples.starts[samples.count], total);
    assert_in_range(total, 900 * KIB, 2 * MIB);
    samples_free(&samples);
}

static void a_large_vocabulary_and_one_huge_line_stay_within_the_prediction(void **state)
{
    (void)state;
    write_tokenizer("null", 150000);
    FILE *file = create("huge.jsonl");
    fputs("{\"text\": \"", file);
    for (int i = 0; i < 1000000; i++)
        fprintf(file, "%d and so on ", i);
    fputs("\"}", file);
    fclose(file);
    struct sample_request request = {.path = path, .count = 8, .length = 512};
    memory_trim();
    system_reset_peak();
    int64_t before = system_resident_bytes();
    assert_int_equal(load(NULL, request), QUENCH_OK);
    assert_int_equal(samples.count, 8);
#ifdef __SANITIZE_ADDRESS__ /* whose own memory would count */
    skip();
#endif
    int64_t peak = system_peak_bytes() - before;
    assert_in_range(samples_loading_bytes(&model, &request), peak, peak + 20 * MIB);
    assert_true(system_resident_bytes() - before < 2 * MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(windows_and_rows),
        cmocka_unit_test(seeds_choose_distinct_windows),
        cmocka_unit_test(a_chat_has_only_its_templates_start_token),
        cmocka_unit_test(sources_share_the_samples_fairly),
        cmocka_unit_test(bad_files_name_the_cause),
        cmocka_unit_test(bundled_chats_are_packed_and_any_share_has_every_kind),
        cmocka_unit_test(bundled_text_is_used_up_and_never_repeated),
        cmocka_unit_test(a_large_vocabulary_and_one_huge_line_stay_within_the_prediction),
    };
    if (!mkdtemp(folder))
        return 1;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    samples_free(&samples);
    notes_free(&notes);
    return path_remove(folder, &error) == QUENCH_OK ? failed : 1;
}
