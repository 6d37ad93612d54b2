#include "ui/dialog.h"

#include <stdarg.h>
#include <unistd.h>

#include "ui/app.h"

void dialog_close(struct dialog *dialog)
{
    for (int i = 0; i < dialog->count; i++) {
        free(dialog->choices[i].value);
        free(dialog->choices[i].label);
        free(dialog->choices[i].note);
    }
    free(dialog->choices);
    *dialog = (struct dialog){.subject = dialog->subject, .context = dialog->context};
}

static struct dialog *begin(struct app *app, enum dialog_kind kind, action_function *accept,
                            const char *title)
{
    struct dialog *dialog = &app->dialog;
    dialog_close(dialog);
    dialog->kind = kind;
    dialog->accept = accept;
    SET_TEXT(dialog->title, "%s", title);
    return dialog;
}

void dialog_prompt(struct app *app, action_function *accept, const char *title, const char *text)
{
    field_set(&begin(app, DIALOG_PROMPT, accept, title)->field, text);
}

void dialog_menu(struct app *app, action_function *accept, const char *title,
                 const char *typed_note)
{
    begin(app, DIALOG_MENU, accept, title)->typed_note = typed_note;
}

void dialog_ask(struct app *app, action_function *accept, const char *title, const char *format,
                ...)
{
    struct dialog *dialog = begin(app, DIALOG_QUESTION, accept, title);
    va_list values;
    va_start(values, format);
    vsnprintf(dialog->text, sizeof dialog->text, format, values);
    va_end(values);
}

struct choice *dialog_add_choice(struct app *app, const char *value, const char *note)
{
    struct dialog *dialog = &app->dialog;
    dialog->choices = must(reallocarray(dialog->choices, dialog->count + 1, sizeof(struct choice)));
    struct choice *choice = &dialog->choices[dialog->count++];
    *choice = (struct choice){0};
    text_replace(&choice->value, value);
    text_replace(&choice->label, value);
    text_replace(&choice->note, note);
    return choice;
}

void dialog_add_answer(struct app *app, char hotkey, const char *value, const char *label)
{
    struct choice *choice = dialog_add_choice(app, value, "");
    text_replace(&choice->label, label);
    choice->hotkey = hotkey;
}

void dialog_guard_file(struct app *app, action_function *write, const char *path)
{
    if (access(path, F_OK) != 0) {
        write(app, path);
        return;
    }
    dialog_ask(app, write, "Replace", "%s exists. Replace it?", path);
    dialog_add_answer(app, 'n', NULL, "No, keep it");
    dialog_add_answer(app, 'y', path, "Yes, replace it");
}

int *dialog_rows(const struct dialog *dialog, int *count)
{
    const char *typed = dialog->field.text;
    int *rows = ALLOCATE(int, dialog->count + 1), exact = DIALOG_TYPED;
    for (int i = 0; *typed && i < dialog->count; i++)
        exact = strcasecmp(dialog->choices[i].label, typed) == 0 ? i : exact;
    bool offer = *typed && dialog->typed_note && exact == DIALOG_TYPED;
    bool is_path = offer && strchr("/.~", *typed);
    *count = 0;
    if (exact != DIALOG_TYPED || is_path)
        rows[(*count)++] = exact;
    for (int i = 0; i < dialog->count; i++)
        if (i != exact && strcasestr(dialog->choices[i].label, typed))
            rows[(*count)++] = i;
    if (offer && !is_path)
        rows[(*count)++] = DIALOG_TYPED;
    return rows;
}

static void finish(struct app *app, const char *answer)
{
    action_function *accept = app->dialog.accept;
    char *copy = NULL;
    text_replace(&copy, answer);
    dialog_close(&app->dialog);
    if (copy)
        accept(app, copy);
    free(copy);
}

void dialog_choose(struct app *app, int row)
{
    struct dialog *dialog = &app->dialog;
    int count, *rows = dialog_rows(dialog, &count);
    if (row < count && rows[row] == DIALOG_TYPED)
        finish(app, dialog->field.text);
    else if (row < count && dialog->choices[rows[row]].refused)
        app_say(app, STYLE_WARNING, "%s", dialog->choices[rows[row]].note);
    else if (row < count)
        finish(app, dialog->choices[rows[row]].value);
    free(rows);
}

static int movement(const struct dialog *dialog, const struct key *key)
{
    bool letters = dialog->kind == DIALOG_QUESTION;
    if (key_is(key, "Up Ctrl-P WheelUp") || (letters && key_is(key, "k")))
        return -1;
    if (key_is(key, "Down Ctrl-N WheelDown") || (letters && key_is(key, "j")))
        return 1;
    return key_is(key, "PgUp") ? -MOST_MENU_ROWS / 2 : key_is(key, "PgDn") ? MOST_MENU_ROWS / 2 : 0;
}

void dialog_handle(struct app *app, const struct key *key)
{
    struct dialog *dialog = &app->dialog;
    if (key_is(key, "Esc")) {
        if (dialog->follow)
            dialog->follow(app, NULL);
        dialog_close(dialog);
    } else if (key_is(key, "Enter")) {
        if (dialog->kind == DIALOG_PROMPT)
            finish(app, dialog->field.text);
        else
            dialog_choose(app, dialog->cursor);
    } else if (movement(dialog, key)) {
        dialog->cursor += movement(dialog, key);
    } else if (dialog->kind == DIALOG_QUESTION) {
        for (int i = 0; key->typed && i < dialog->count; i++) {
            if (dialog->choices[i].hotkey == key->typed) {
                dialog_choose(app, i);
                break;
            }
        }
    } else if (field_handle(&dialog->field, key)) {
        dialog->cursor = 0;
        if (dialog->follow)
            dialog->follow(app, dialog->field.text);
    }
}
