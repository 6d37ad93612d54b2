/* The recipe as a whole: undo, and its life as a YAML file. */
#include <errno.h>
#include <glob.h>
#include <unistd.h>

#include "ui/actions/actions.h"
#include "ui/screen/terminal.h"

void act_undo(struct app *app, IGNORED)
{
    if (draft_travel(&app->draft, -1))
        app_after_edit(app);
}

void act_redo(struct app *app, IGNORED)
{
    if (draft_travel(&app->draft, 1))
        app_after_edit(app);
}

static void write_recipe(struct app *app, const char *path)
{
    struct quench_error error;
    const struct quench_recipe *recipe = draft_setup(&app->draft)->recipe;
    if (!app_check(app, quench_recipe_save(recipe, path, &error), &error))
        return;
    char *arguments = must(quench_recipe_arguments(recipe)), *word = shell_word(path);
    draft_mark_saved(&app->draft, path);
    app->edits_unrecorded = true;
    app_say(app, STYLE_GOOD, "✓ Saved %s.", path);
    app_log_command(app,
                    must_format("quench recipe%s%s -o %s", *arguments ? " " : "", arguments, word));
    free(arguments);
    free(word);
}

void act_save(struct app *app, const char *name)
{
    const char *own = app->draft.path;
    if (!name) {
        dialog_prompt(app, act_save, "Save the recipe as", own ? own : "recipe.yaml");
        return;
    }
    struct quench_error error;
    char *path = text_expand_home(name);
    if (own && strcmp(own, path) == 0)
        write_recipe(app, path);
    else if (*path && app_check(app, quench_recipe_check_path(path, &error), &error))
        dialog_guard_file(app, write_recipe, path);
    free(path);
}

static void offer_recipes(struct app *app)
{
    glob_t found;
    const char *preset;
    dialog_menu(app, act_load, "Load a recipe",
                "YAML, a checkpoint or a --custom-q file; Tab completes");
    if (glob("*.{yaml,yml}", GLOB_BRACE, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            dialog_add_choice(app, found.gl_pathv[i], "file");
    globfree(&found);
    for (int i = 0; (preset = quench_preset_at(i)); i++)
        dialog_add_choice(app, preset, "preset");
}

static bool has_only_tensor_rules(const struct quench_recipe *recipe)
{
    for (int i = 0; i < quench_recipe_rule_count(recipe); i++)
        if (strncmp(quench_recipe_rule(recipe, i).pattern, "gguf:", strlen("gguf:")) != 0)
            return false;
    char *arguments = must(quench_recipe_arguments(recipe));
    bool bare = strstr(arguments, "--format gguf --set ") == arguments + (*arguments == ' ');
    free(arguments);
    return bare;
}

/* A --custom-q file has only rules, so in a GGUF recipe it replaces only those. Takes `loaded`. */
static struct quench_recipe *with_present_options(const struct app *app,
                                                  struct quench_recipe *loaded, const char *path)
{
    const struct quench_recipe *present = draft_setup(&app->draft)->recipe;
    if (strcmp(quench_recipe_get(present, "format"), "gguf") != 0 || quench_is_recipe_file(path) ||
        !has_only_tensor_rules(loaded))
        return loaded;
    struct quench_recipe *recipe = must(quench_recipe_copy(present));
    struct quench_error error;
    quench_recipe_unfit(recipe);
    while (quench_recipe_rule_count(recipe))
        quench_recipe_remove_rule(recipe, 0);
    for (int i = 0; i < quench_recipe_rule_count(loaded); i++)
        if (quench_recipe_insert_rule(recipe, i, quench_recipe_rule(loaded, i), &error) !=
            QUENCH_OK)
            must(NULL); /* it was taken once, so only memory can lack */
    quench_recipe_free(loaded);
    return recipe;
}

void act_load(struct app *app, const char *name)
{
    struct quench_recipe *recipe;
    struct quench_error error;
    if (!name) {
        offer_recipes(app);
        return;
    }
    char *path = text_expand_home(name);
    if (app_check(app, quench_recipe_load(path, &recipe, &error), &error)) {
        recipe = with_present_options(app, recipe, path);
        app_edit_recipe(app, recipe, words_of("loaded %s", text_after_last(path, '/')).text);
        draft_mark_saved(&app->draft, quench_is_recipe_file(path) ? path : NULL);
    }
    free(path);
}

static char *read_text(const char *path)
{
    char *text = NULL;
    size_t size = 0;
    FILE *file = fopen(path, "re");
    if (!file || getdelim(&text, &size, '\0', file) < 0)
        text_replace(&text, file && feof(file) ? "" : NULL);
    if (file)
        fclose(file);
    return text;
}

/* What the user's editor makes of the text; NULL, with a message, if it failed. */
static char *edit_text(struct app *app, const char *text)
{
    const char *folder = getenv("TMPDIR");
    char *path = must_format("%s/quench-recipe-XXXXXX.yaml", folder && *folder ? folder : "/tmp");
    char *edited = NULL;
    char *arguments[] = {"sh", "-c", "eval \"${VISUAL:-${EDITOR:-vi}}\" '\"$0\"'", path, NULL};
    int descriptor = mkstemps(path, (int)strlen(".yaml"));
    if (descriptor < 0 || dprintf(descriptor, "%s", text) < 0)
        app_say(app, STYLE_BAD, "✗ Cannot write %s: %s.", path, strerror(errno));
    else if (terminal_lend(arguments) != 0 || !(edited = read_text(path)))
        app_say(app, STYLE_BAD, "✗ The editor failed, so nothing has changed; check $EDITOR.");
    if (descriptor >= 0) {
        close(descriptor);
        unlink(path);
    }
    free(path);
    return edited;
}

void act_editor(struct app *app, IGNORED)
{
    struct quench_recipe *recipe;
    struct quench_error error;
    char *yaml = must(quench_recipe_yaml(draft_setup(&app->draft)->recipe));
    app_record_edits(app);
    char *edited = edit_text(app, app->rejected_yaml ? app->rejected_yaml : yaml);
    if (edited && strcmp(edited, yaml) == 0) {
        text_replace(&app->rejected_yaml, NULL);
        app_say(app, STYLE_PLAIN, "The recipe is as it was.");
    } else if (edited && quench_recipe_parse(edited, &recipe, &error) == QUENCH_OK) {
        app_edit_recipe(app, recipe, "changes made in the editor");
    } else if (edited) {
        text_replace(&app->rejected_yaml, edited);
        app_say(app, STYLE_BAD, "✗ E reopens your text: %s", error.message);
    }
    free(edited);
    free(yaml);
}
