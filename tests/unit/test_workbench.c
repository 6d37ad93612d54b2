/* The parts of the workbench that need no terminal: layout, patterns and the table of actions. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "engine/base/file.h"
#include "engine/base/numbers.h"
#include "ui/actions/actions.h"
#include "ui/state/rewrite.h"

static bool holds(struct rect outer, struct rect inner)
{
    return inner.width >= 0 && inner.height >= 0 && inner.x >= outer.x && inner.y >= outer.y &&
           inner.x + inner.width <= outer.x + outer.width &&
           inner.y + inner.height <= outer.y + outer.height;
}

static void check_split(struct rect body, bool insists)
{
    struct split_layout split = layout_split(body, insists);
    assert_true(holds(body, split.list) && split.list.height >= 3 && split.list.width >= 40);
    assert_true(split.detail.height > 0 || !insists);
    if (!split.detail.height)
        return;
    assert_true(holds(body, split.detail));
    assert_true(split.list.x + split.list.width < split.detail.x ||
                split.list.y + split.list.height == split.detail.y);
}

static void every_size_is_tiled_without_gap_or_overlap(void **state)
{
    (void)state;
    for (int width = 0; width <= 320; width++) {
        for (int height = 0; height <= 120; height++) {
            struct screen_layout layout = layout_screen(width, height, width % 9, width % 31);
            assert_int_equal(layout.too_small, width < 40 || height < 10);
            if (layout.too_small)
                continue;
            struct rect parts[] = {layout.title,  layout.tabs,    layout.body,
                                   layout.gauges, layout.message, layout.footer};
            int y = 0;
            for (int i = 0; i < LENGTH(parts); i++) {
                assert_true(parts[i].x == 0 && parts[i].width == width && parts[i].y == y);
                assert_true(parts[i].height >= (i > 0));
                y += parts[i].height;
            }
            assert_int_equal(y, height);
            check_split(layout.body, false);
            check_split(layout.body, true);
            assert_true(holds(layout.body, layout_popup(layout.body, 76, 22)));
        }
    }
}

static void columns_fit_and_the_least_needed_go_first(void **state)
{
    (void)state;
    static const struct column COLUMNS[] = {{"a", 30, 20, 0, false},
                                            {"b", 12, 0, 3, true},
                                            {"c", 8, 4, 1, false},
                                            {"d", 9, 0, 2, true}};
    for (int width = 10; width <= 200; width++) {
        int widths[LENGTH(COLUMNS)], used = 0;
        layout_columns(COLUMNS, LENGTH(COLUMNS), width, widths);
        for (int i = 0; i < LENGTH(COLUMNS); i++) {
            used += widths[i] + (widths[i] > 0);
            assert_in_range(widths[i], i == 0, COLUMNS[i].width + COLUMNS[i].growth);
            assert_true(i == 0 || !widths[i] || widths[i] >= COLUMNS[i].width);
        }
        assert_true(used <= width);
        assert_int_equal(widths[2] > 0, width >= 40);
        assert_int_equal(widths[3] > 0, width >= 50);
        assert_int_equal(widths[1] > 0, width >= 63);
    }
}

static void scrolling_keeps_the_cursor_in_view(void **state)
{
    (void)state;
    for (int count = 1; count < 24; count++) {
        for (int cursor = 0; cursor < count; cursor++) {
            for (int top = -8; top < 32; top++) {
                int first = layout_scroll(top, cursor, count, 7);
                assert_in_range(cursor - first, 0, 6);
                assert_in_range(first, 0, larger(0, count - 7));
            }
        }
    }
}

/* ---- Patterns, judged by the engine's matcher ---- */

struct fixture {
    char folder[32];
    struct quench_model *model;
    struct naming *naming;
    int count;
};

static int open_model(void **state)
{
    static const char CONFIG[] =
        "{\"model_type\": \"qwen3_moe\", \"hidden_size\": 128, \"intermediate_size\": 128,"
        "\"moe_intermediate_size\": 128, \"num_hidden_layers\": 23, \"num_experts\": 112,"
        "\"num_experts_per_tok\": 2, \"num_attention_heads\": 4, \"num_key_value_heads\": 4,"
        "\"head_dim\": 32, \"vocab_size\": 256}";
    static struct fixture fixture = {.folder = "/tmp/quench-test-XXXXXX"};
    struct quench_error error;
    assert_non_null(mkdtemp(fixture.folder));
    char *path = must_format("%s/config.json", fixture.folder);
    assert_int_equal(file_save(path, CONFIG, strlen(CONFIG), &error), QUENCH_OK);
    free(path);
    assert_int_equal(
        quench_model_open(fixture.folder, QUENCH_FETCH_CONFIG, NULL, &fixture.model, &error), 0);
    fixture.count = quench_model_info(fixture.model)->module_count;
    const char **names = ALLOCATE(const char *, fixture.count);
    for (int i = 0; i < fixture.count; i++)
        names[i] = quench_model_module(fixture.model, i)->name;
    fixture.naming = naming_new(names, fixture.count);
    *state = &fixture;
    return 0;
}

static int close_model(void **state)
{
    struct fixture *fixture = *state;
    struct quench_error error;
    naming_free(fixture->naming);
    quench_model_close(fixture->model);
    return path_remove(fixture->folder, &error);
}

static uint8_t *matches_of(const struct fixture *fixture, const char *pattern)
{
    struct quench_error error;
    bool *matches = ALLOCATE(bool, fixture->count);
    assert_int_equal(quench_pattern_match(fixture->model, pattern, matches, &error), QUENCH_OK);
    return (uint8_t *)matches;
}

static void sets_get_the_patterns_a_person_would_write(void **state)
{
    static const char *const PATTERNS[] = {
        "lm_head",
        "model.layers.1.*",
        "*.down_proj",
        "model.layers.12.self_attn.*",
        "model.layers.3.mlp.experts.*.up_proj",
        "model.layers.{3-21}.*",
        "model.layers.{0-22}.self_attn.{q_proj,v_proj}",
        "model.layers.{0,2}.mlp.experts.{10-109}.down_proj",
    };
    const struct fixture *fixture = *state;
    for (int i = 0; i < LENGTH(PATTERNS); i++) {
        uint8_t *memberships = matches_of(fixture, PATTERNS[i]);
        struct text_list found = naming_patterns(fixture->naming, memberships);
        assert_int_equal(found.count, 1);
        assert_string_equal(found.items[0], PATTERNS[i]);
        text_list_free(&found);
        free(memberships);
    }
}

/* Some layers, roles and experts, each either whole or at random. */
static uint8_t *random_set(const struct fixture *fixture, uint64_t *seed)
{
    uint64_t masks[3];
    for (int i = 0; i < 3; i++)
        masks[i] = random_next(seed) % 3 ? random_next(seed) : UINT64_MAX;
    uint8_t *chosen = ALLOCATE(uint8_t, fixture->count);
    for (int i = 0; i < fixture->count; i++) {
        const struct quench_module *module = quench_model_module(fixture->model, i);
        chosen[i] = module->layer >= 0 && masks[0] >> module->layer & masks[1] >> module->role &
                                              masks[2] >> (module->expert + 1) % 61 & 1;
    }
    return chosen;
}

static struct quench_plan *plan_of(const struct fixture *fixture,
                                   const struct quench_recipe *recipe)
{
    struct quench_plan *plan;
    struct quench_error error;
    assert_int_equal(quench_plan_make(fixture->model, recipe, &(struct quench_resources){0}, NULL,
                                      &plan, &error),
                     QUENCH_OK);
    return plan;
}

static void an_edit_changes_its_modules_and_no_others(void **state)
{
    static const char *const SCHEMES[] = {"", "W8A16-g128", "W4A16-g128", "W3A16-g64"};
    const struct fixture *fixture = *state;
    struct quench_recipe *recipe = NULL;
    struct quench_error error;
    struct text_list generated = {0};
    uint64_t seed = 5;
    for (int round = 0; round < 60; round++) {
        if (round % 6 == 0) {
            quench_recipe_free(recipe);
            assert_int_equal(quench_recipe_parse("method: rtn\nignore: ['re:.*self_attn']\n"
                                                 "rules: [{match: '*.o_proj', scheme: W2A16}]",
                                                 &recipe, &error),
                             QUENCH_OK);
        }
        const char *scheme = SCHEMES[random_next(&seed) % LENGTH(SCHEMES)];
        struct quench_plan *before = plan_of(fixture, recipe);
        struct rewrite rewrite = {
            fixture->model,           fixture->naming, before, random_set(fixture, &seed), 1,
            {words_of("%s", scheme)}, &generated};
        rewrite.batches[1] = true;
        rewrite_close_set(fixture->model, false, rewrite.batches);
        assert_int_equal(rewrite_apply(&rewrite, recipe, &error), QUENCH_OK);
        struct quench_plan *after = plan_of(fixture, recipe);
        for (int i = 0; i < fixture->count; i++) {
            const char *was = quench_plan_module(before, i).scheme;
            const char *is = quench_plan_module(after, i).scheme;
            assert_string_equal(is ? is : "", rewrite.batches[i] ? scheme : was ? was : "");
        }
        free(rewrite.batches);
        quench_plan_free(before);
        quench_plan_free(after);
    }
    quench_recipe_free(recipe);
    text_list_free(&generated);
}

/* ---- Actions ---- */

static struct words first_word(const char **words)
{
    int length = (int)strcspn(*words, " ");
    struct words word = words_of("%.*s", length, *words);
    *words += length + ((*words)[length] == ' ');
    return word;
}

static void keys_and_names_mean_one_thing_and_footers_name_actions(void **state)
{
    (void)state;
    for (const struct action *a = ACTIONS; a < ACTIONS + ACTION_COUNT; a++) {
        assert_ptr_equal(action_named(a->name), a);
        for (const char *keys = a->keys; *keys;) {
            struct words key = first_word(&keys);
            for (const struct action *b = ACTIONS; b < a; b++)
                if (a->view == b->view || a->view == ANYWHERE || b->view == ANYWHERE ||
                    (b->view == MODULE_VIEWS && action_is_of(b, a->view)))
                    assert_false(text_has_word(b->keys, key.text));
        }
    }
    for (int view = 0; view < VIEW_COUNT; view++) {
        for (const char *names = VIEWS[view]->footer; *names;) {
            const struct action *action = action_named(first_word(&names).text);
            assert_true(action && (action_is_of(action, view) || action->view == ANYWHERE));
        }
    }
}

/* On failure it prints the rows that the manual should have. */
static void the_manual_lists_every_action(void **state)
{
    (void)state;
    struct quench_error error;
    char *manual;
    int64_t size;
    int missing = 0;
    assert_int_equal(file_load("share/doc/workbench.md", MIB, &manual, &size, &error), QUENCH_OK);
    for (const struct action *action = ACTIONS; action < ACTIONS + ACTION_COUNT; action++) {
        const char *tick = *action->keys ? "`" : "";
        char *row =
            must_format("| %s%s%s | %s | `%s%s%s` | %s |\n", tick, action->keys, tick,
                        action_view_title(action), action->name, action->argument ? " " : "",
                        action->argument ? action->argument : "", action->help);
        if (!strstr(manual, row)) {
            print_error("%s", row);
            missing++;
        }
        free(row);
    }
    free(manual);
    assert_int_equal(missing, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_size_is_tiled_without_gap_or_overlap),
        cmocka_unit_test(columns_fit_and_the_least_needed_go_first),
        cmocka_unit_test(scrolling_keeps_the_cursor_in_view),
        cmocka_unit_test(sets_get_the_patterns_a_person_would_write),
        cmocka_unit_test(an_edit_changes_its_modules_and_no_others),
        cmocka_unit_test(keys_and_names_mean_one_thing_and_footers_name_actions),
        cmocka_unit_test(the_manual_lists_every_action),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
