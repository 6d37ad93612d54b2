/* The run database: its file, runs, records, comparisons and exports. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "engine/base/file.h"
#include "engine/base/lock.h"
#include "engine/base/numbers.h"
#include "engine/plan/resources.h"
#include "engine/store/database.h"

#define PATH "runs.db"

static struct quench_error error;
static struct quench_store *store;
static char folder[PATH_MAX];

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != QUENCH_OK)                                                                   \
            fail_msg("%s", error.message);                                                         \
    } while (0)

static void assert_contains(const char *text, const char *words)
{
    if (!strstr(text, words))
        fail_msg("no \"%s\" in \"%s\"", words, text);
}

static void assert_refused(enum quench_status status, const char *words)
{
    assert_int_equal(status, QUENCH_BAD_INPUT);
    assert_contains(error.message, words);
}

/* Each test works in a folder of its own. */
static int set_up(void **state)
{
    (void)state;
    snprintf(folder, sizeof folder, "%s/quench-store-XXXXXX", P_tmpdir);
    return !mkdtemp(folder) || chdir(folder) != 0 || quench_store_open(PATH, &store, &error);
}

static int tear_down(void **state)
{
    (void)state;
    quench_store_close(store);
    return chdir("/") != 0 || path_remove(folder, &error);
}

static struct quench_run finished(const char *output)
{
    return (struct quench_run){.status = QUENCH_RUN_DONE,
                               .model = "org/model",
                               .output = output,
                               .recipe = "",
                               .method = "gptq",
                               .format = "dense",
                               .scheme = "W4A16",
                               .source_fingerprint = 7,
                               .token_fingerprint = 9,
                               .calibration_tokens = 64,
                               .layer_count = 2,
                               .layers_done = 2};
}

static int64_t add(struct quench_run run)
{
    int64_t id;
    assert_ok(store_add_run(store, &run, &(struct quench_resources){0}, &id, &error));
    return id;
}

static void put(int64_t run, int index, int layer, double module_error, uint64_t key)
{
    char name[64];
    snprintf(name, sizeof name, "model.layers.%d.mlp.experts.%d.down_proj", layer, index);
    struct module_record record = {
        .result = {name, "W4A16", layer, index, module_error, "output", .tokens = 64},
        .index = index,
        .key = key,
        .checksum = UINT64_MAX - (uint64_t)index,
        .file = "model.safetensors",
        .placement = {.piece_count = 2, .pieces = {{8, 16}, {5 * GIB + index, 3 * GIB}}},
    };
    assert_ok(store_put_module(store, run, &record, &error));
}

static struct quench_run_detail *detail_of(int64_t run)
{
    struct quench_run_detail *detail;
    assert_ok(quench_store_run(store, run, &detail, &error));
    return detail;
}

static int64_t number_of(const char *sql)
{
    int64_t number = -1;
    assert_ok(database_number(store, sql, NULL, &number, &error));
    return number;
}

static void file_is_stamped_and_durable(void **state)
{
    (void)state;
    assert_int_equal(number_of("PRAGMA application_id"), 0x514e4348);
    assert_int_equal(number_of("PRAGMA user_version"), 5);
    assert_true(number_of("PRAGMA synchronous") >= 2);
    assert_int_equal(number_of("SELECT journal_mode = 'wal' FROM pragma_journal_mode"), 1);
}

static void other_files_are_refused(void **state)
{
    (void)state;
    struct quench_store *other;
    assert_ok(database_script(store, "PRAGMA user_version = 99", &error));
    assert_refused(quench_store_open(PATH, &other, &error), "newer quench (schema 99");
    assert_ok(database_script(store, "PRAGMA user_version = 0; PRAGMA application_id = 0", &error));
    assert_refused(quench_store_open(PATH, &other, &error), "another program's");
    assert_int_equal(number_of("PRAGMA user_version"), 0);
    const char *text = "These are somebody's notes, and no database at all.\n";
    assert_ok(file_save("notes", text, (int64_t)strlen(text), &error));
    assert_refused(quench_store_open("notes", &other, &error), "--db");
    assert_refused(quench_store_open(".", &other, &error), "--db");
    assert_null(other);
}

static void default_path_follows_the_environment(void **state)
{
    (void)state;
    const char *steps[][3] = {{"HOME", "home", "/home/.local/share/quench/runs.db"},
                              {"XDG_DATA_HOME", "data", "/data/quench/runs.db"},
                              {"QUENCH_DB", "a/b.db", "/a/b.db"}};
    unsetenv("XDG_DATA_HOME");
    unsetenv("QUENCH_DB");
    for (int i = 0; i < COUNT_OF(steps); i++) {
        struct quench_store *other;
        setenv(steps[i][0], steps[i][1], 1);
        assert_ok(quench_store_open(NULL, &other, &error));
        assert_contains(quench_store_path(other), steps[i][2]);
        quench_store_close(other);
    }
}

static void processes_create_and_write_at_once(void **state)
{
    (void)state;
    enum { PROCESSES = 6 };
    quench_store_close(store);
    for (int i = 0; i < PROCESSES; i++) {
        if (fork() == 0) {
            int64_t id;
            struct quench_run run = finished("out");
            _exit(quench_store_open("new.db", &store, &error) ||
                  store_add_run(store, &run, NULL, &id, &error));
        }
    }
    int failures = 0;
    for (int outcome; wait(&outcome) > 0;)
        failures += outcome != 0;
    assert_ok(quench_store_open("new.db", &store, &error));
    assert_int_equal(failures, 0);
    assert_int_equal(number_of("SELECT count(*) FROM runs"), PROCESSES);
}

static void runs_keep_what_they_are_given(void **state)
{
    (void)state;
    struct quench_run run = finished("out");
    struct quench_resources resources = {.device = "cpu", .max_ram = 9 * GIB, .no_reuse = true};
    assert_ok(store_add_run(store, &run, &resources, &run.id, &error));
    assert_ok(quench_store_label(store, run.id, "first", "a note", &error));
    assert_ok(quench_store_label(store, run.id, NULL, "another", &error));
    run.token_fingerprint = UINT64_MAX;
    run.seconds = 1.5;
    run.bits_per_weight = NAN;
    assert_ok(store_update_run(store, &run, &error));

    struct stored_run *stored;
    assert_ok(store_load_run(store, run.id, &stored, &error));
    assert_string_equal(stored->run.name, "first");
    assert_string_equal(stored->run.note, "another");
    assert_string_equal(stored->run.message, "");
    assert_true(stored->run.token_fingerprint == UINT64_MAX);
    assert_true(stored->run.seconds == 1.5 && isnan(stored->run.bits_per_weight));
    assert_in_range(stored->run.created, time(NULL) - 60, time(NULL));
    assert_string_equal(stored->resources.device, "cpu");
    assert_null(stored->resources.scratch);
    assert_true(stored->resources.max_ram == 9 * GIB && stored->resources.no_reuse);
    store_run_free(stored);

    enum run_request request;
    assert_ok(store_set_request(store, run.id, REQUEST_CANCEL, &error));
    assert_ok(store_get_request(store, run.id, &request, &error));
    assert_int_equal(request, REQUEST_CANCEL);
}

static void deletion_is_whole_and_ids_are_not_reused(void **state)
{
    (void)state;
    int64_t id = add(finished("out"));
    put(id, 0, 0, 0.1, 1);
    assert_ok(store_add_warning(store, id, "careful", &error));
    assert_ok(store_delete_run(store, id, &error));
    assert_int_equal(number_of("SELECT (SELECT count(*) FROM modules) + count(*) FROM warnings"),
                     0);
    assert_refused(store_delete_run(store, id, &error), "no run 1");
    assert_refused(quench_store_label(store, id, "x", NULL, &error), "no run 1");
    assert_int_equal(add(finished("out")), id + 1);
}

static void transactions_roll_back(void **state)
{
    (void)state;
    int64_t id = add(finished("out"));
    for (int round = 0; round < 3; round++) {
        enum quench_status status = round == 1 ? QUENCH_STOPPED : QUENCH_OK;
        assert_ok(store_begin(store, &error));
        put(id, round, 0, 0.1, 1);
        assert_ok(store_add_warning(store, id, "careful", &error));
        assert_ok(store_add_timing(store, id, "solve", 2, &error));
        assert_int_equal(store_end(store, status, &error), status);
    }
    struct quench_run_detail *detail = detail_of(id);
    assert_int_equal(detail->module_count, 2);
    assert_int_equal(detail->warning_count, 1);
    assert_true(detail->timing_count == 1 && detail->timings[0].seconds == 4);
    quench_run_detail_free(detail);
}

static enum quench_run_status newest_status(void)
{
    struct quench_run_list *list;
    assert_ok(quench_store_runs(store, &list, &error));
    enum quench_run_status status = list->runs[0].status;
    quench_run_list_free(list);
    return status;
}

static void a_run_is_live_while_its_byte_is_locked(void **state)
{
    (void)state;
    struct quench_run run = finished("out");
    run.status = QUENCH_RUN_RUNNING;
    int64_t earlier = add(finished("out")), id = add(run);
    struct file lock;
    assert_ok(path_make_folders("out" PARTIAL_SUFFIX, &error));
    assert_ok(file_open(&lock, "out" PARTIAL_SUFFIX "/" PARTIAL_LOCK, FILE_UPDATE, &error));
    assert_true(lock_take(&lock, earlier));
    assert_int_equal(newest_status(), QUENCH_RUN_INTERRUPTED);
    assert_true(lock_take(&lock, id));
    assert_int_equal(newest_status(), QUENCH_RUN_RUNNING);
    file_close(&lock);
    assert_int_equal(newest_status(), QUENCH_RUN_INTERRUPTED);
}

enum { WALKED = 150 }; /* several pages */

/* Expects WALKED records of "new", then as many of "old". It writes, as a job's visitor may. */
static enum quench_status check_record(void *context, const struct module_record *record,
                                       const char *output, struct quench_error *failure)
{
    int *seen = context;
    assert_string_equal(output, *seen < WALKED ? "new" : "old");
    assert_int_equal(record->index, *seen % WALKED);
    assert_true(record->checksum == UINT64_MAX - (uint64_t)record->index);
    assert_int_equal(record->placement.piece_count, 2);
    assert_true(record->placement.pieces[1].offset == 5 * GIB + record->index);
    assert_null(record->result.fallback);
    ++*seen;
    return quench_store_remember(store, "absent", NULL, failure);
}

static void records_are_walked_in_order(void **state)
{
    (void)state;
    struct quench_run unfinished = finished("partial");
    unfinished.status = QUENCH_RUN_INTERRUPTED;
    assert_ok(store_begin(store, &error));
    int64_t runs[3];
    runs[0] = add(finished("old"));
    runs[1] = add(finished("new"));
    runs[2] = add(unfinished);
    for (int run = 0; run < COUNT_OF(runs); run++)
        for (int i = WALKED - 1; i >= 0; i--)
            put(runs[run], i, 0, 0.1, UINT64_MAX);
    put(runs[0], WALKED, 1, 0.1, 2);
    assert_ok(store_end(store, QUENCH_OK, &error));
    int seen = 0;
    assert_ok(store_visit_modules(store, runs[1], check_record, &seen, &error));
    assert_int_equal(seen, WALKED);
    seen = 0;
    assert_ok(store_visit_key(store, UINT64_MAX, check_record, &seen, &error));
    assert_int_equal(seen, 2 * WALKED);
}

static void a_large_run_stays_small_and_quick(void **state)
{
    (void)state;
    enum { MODULES = 45000 };
    int64_t id = add(finished("out"));
    sqlite3_memory_highwater(true);
    assert_ok(store_begin(store, &error));
    for (int i = 0; i < MODULES; i++)
        put(id, i, i / 500, 0.1, random_next(&(uint64_t){(uint64_t)i}));
    assert_ok(store_end(store, QUENCH_OK, &error));
    assert_in_range(sqlite3_memory_highwater(false), 1, STORE_WORKING_BYTES);

    int pages, unused;
    sqlite3_db_release_memory(store->connection);
    sqlite3_db_status(store->connection, SQLITE_DBSTATUS_CACHE_MISS, &pages, &unused, true);
    assert_int_equal(newest_status(), QUENCH_RUN_DONE);
    assert_ok(store_visit_key(store, 1, check_record, &unused, &error));
    sqlite3_db_status(store->connection, SQLITE_DBSTATUS_CACHE_MISS, &pages, &unused, false);
    assert_in_range(pages, 1, 10);

    struct quench_run_detail *detail = detail_of(id);
    assert_int_equal(detail->module_count, MODULES);
    assert_int_equal(detail->modules[MODULES - 1].expert, MODULES - 1);
    quench_run_detail_free(detail);
}

static void texts_are_remembered(void **state)
{
    (void)state;
    char *value;
    assert_ok(quench_store_remember(store, "draft", "one", &error));
    assert_ok(quench_store_remember(store, "draft", "two", &error));
    assert_ok(quench_store_recall(store, "draft", &value, &error));
    assert_string_equal(value, "two");
    free(value);
    assert_ok(quench_store_remember(store, "draft", NULL, &error));
    assert_ok(quench_store_recall(store, "draft", &value, &error));
    assert_null(value);
}

static int64_t add_scored(const char *output, const char *recipe, int64_t bytes, double kl,
                          uint64_t tokens)
{
    struct quench_run run = finished(output);
    run.recipe = recipe;
    run.output_bytes = bytes;
    run.name = "<a, \"b\">\x1b\xff";
    int64_t id = add(run);
    struct quench_evaluation scores = {.tokens = 10, .fingerprint = tokens, .kl_mean = kl};
    if (!isnan(kl))
        assert_ok(store_put_evaluation(store, id, &scores, &error));
    return id;
}

#define RULE_A "- {match: a, scheme: W8A16}\n"
#define RULE_B "- {match: b, scheme: W3A16}\n"

static struct quench_comparison *compare_four(void)
{
    int64_t runs[4];
    runs[0] = add_scored("a", "rules:\n" RULE_A RULE_B, 100, 0.3, 1);
    runs[1] = add_scored("b", "seed: 5\nrules:\n" RULE_B RULE_A, 200, 0.1, 1);
    runs[2] = add_scored("c", "ignore: [c]\nrules:\n" RULE_A RULE_B, 200, 0.2, 2);
    runs[3] = add_scored("d", "rules:\n" RULE_A RULE_B, 50, NAN, 0);
    put(runs[0], 10, 0, 0.25, 1);
    put(runs[1], 2, 0, 0.5, 1);
    put(runs[1], 10, 0, 1, 1);
    put(runs[1], 11, 1, 2, 1);
    struct quench_comparison *comparison;
    assert_ok(quench_compare(store, runs, COUNT_OF(runs), &comparison, &error));
    return comparison;
}

static void runs_are_compared(void **state)
{
    (void)state;
    struct quench_comparison *comparison = compare_four();
    assert_int_equal(comparison->module_count, 3);
    const struct quench_compared_module *modules = comparison->modules;
    assert_contains(modules[0].name, "experts.2.");
    assert_true(isnan(modules[0].errors[0]) && modules[0].errors[1] == 0.5);
    assert_true(modules[1].errors[0] == 0.25 && modules[1].errors[1] == 1);
    const double *means = comparison->layer_errors;
    assert_true(means[0] == 0.25 && isnan(means[1]) && means[2] == 0.75 && means[3] == 2);
    assert_memory_equal(comparison->on_front, ((bool[]){true, true, false, false}), 4);

    const char *expected[][5] = {{"seed", "0", "5", "0", "0"},
                                 {"rule c", "-", "-", "ignore", "-"},
                                 {"rule order", "1 2", "2 1", "1 2", "1 2"}};
    assert_int_equal(comparison->difference_count, COUNT_OF(expected));
    for (int i = 0; i < COUNT_OF(expected); i++) {
        assert_string_equal(comparison->differences[i].key, expected[i][0]);
        for (int run = 0; run < 4; run++)
            assert_string_equal(comparison->differences[i].values[run], expected[i][run + 1]);
    }
    assert_int_equal(comparison->warning_count, 1);
    assert_contains(comparison->warnings[0], "runs 1 and 3 were evaluated on different tokens");
    quench_comparison_free(comparison);
    assert_refused(quench_compare(store, (int64_t[]){1, 9}, 2, &comparison, &error), "no run 9");
}

static void module_errors_of_best_are_not_set_against_others(void **state)
{
    (void)state;
    struct quench_run best = finished("b"), again = finished("c");
    best.method = again.method = "best";
    int64_t runs[3];
    runs[0] = add(finished("a"));
    runs[1] = add(best);
    runs[2] = add(again);
    for (int i = 0; i < COUNT_OF(runs); i++)
        put(runs[i], 0, 0, 0.25, 1);
    struct quench_comparison *comparison;
    assert_ok(quench_compare(store, runs, 2, &comparison, &error));
    assert_int_equal(comparison->warning_count, 1);
    assert_contains(comparison->warnings[0], "runs 1 and 2 differ in method");
    quench_comparison_free(comparison);
    assert_ok(quench_compare(store, runs + 1, 2, &comparison, &error));
    assert_int_equal(comparison->warning_count, 0);
    quench_comparison_free(comparison);
}

static char *exported(const struct quench_comparison *comparison, const char *path)
{
    char *text;
    int64_t length;
    assert_ok(quench_comparison_save(comparison, path, &error));
    assert_ok(file_load(path, MIB, &text, &length, &error));
    return text;
}

static void exports_survive_gaps_and_odd_names(void **state)
{
    (void)state;
    struct quench_comparison *comparison = compare_four();
    char *text = exported(comparison, "c.json");
    json_t *report = json_loads(text, 0, NULL);
    json_t *errors =
        json_object_get(json_array_get(json_object_get(report, "modules"), 0), "errors");
    assert_true(json_is_null(json_array_get(errors, 0)));
    assert_true(json_real_value(json_array_get(errors, 1)) == 0.5);
    json_decref(report);
    free(text);

    text = exported(comparison, "c.csv");
    assert_contains(text, "\nrun,name,,\"<a, \"\"b\"\">");
    assert_contains(text, "\nrun,kl_mean,,0.3,0.1,,\n");
    assert_contains(text, "\nevaluation,kl_mean,,,,0.2,\n");
    assert_contains(text, ".experts.2.down_proj,0,,0.5,,\n");
    free(text);

    text = exported(comparison, "c.svg");
    assert_contains(text, "&#60;a, \"b\"&#62;\\x1b\\xff");
    assert_null(strstr(text, "nan"));
    free(text);
    assert_refused(quench_comparison_save(comparison, "c.png", &error), ".csv, .json or .svg");
    quench_comparison_free(comparison);
}

static void names_are_made_printable(void **state)
{
    (void)state;
    assert_string_equal(quench_printable("a\t\u5c42\xc2\x9b\xe5").text,
                        "a\\x09\u5c42\\xc2\\x9b\\xe5");
    char long_name[4096] = "";
    memset(long_name, '\n', sizeof long_name - 1);
    assert_int_equal(strlen(quench_printable(long_name).text), 1020);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(file_is_stamped_and_durable),
        TEST(other_files_are_refused),
        TEST(default_path_follows_the_environment),
        TEST(processes_create_and_write_at_once),
        TEST(runs_keep_what_they_are_given),
        TEST(deletion_is_whole_and_ids_are_not_reused),
        TEST(transactions_roll_back),
        TEST(a_run_is_live_while_its_byte_is_locked),
        TEST(records_are_walked_in_order),
        TEST(a_large_run_stays_small_and_quick),
        TEST(texts_are_remembered),
        TEST(runs_are_compared),
        TEST(module_errors_of_best_are_not_set_against_others),
        TEST(exports_survive_gaps_and_odd_names),
        cmocka_unit_test(names_are_made_printable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
