/* What takes the keyboard for a moment: a prompt on the message line, a menu or a question. */
#ifndef QUENCH_UI_DIALOG_H
#define QUENCH_UI_DIALOG_H

#include "ui/screen/field.h"

struct app;

/* With a NULL argument, an action that needs one opens a dialog that calls it again. */
typedef void action_function(struct app *app, const char *argument);

enum dialog_kind { DIALOG_NONE, DIALOG_PROMPT, DIALOG_MENU, DIALOG_QUESTION };

enum { DIALOG_TYPED = -1, MOST_MENU_ROWS = 18 };

struct choice {
    char *value, *label, *note;
    char hotkey;
    bool refused; /* shown greyed; the note says why */
};

struct dialog {
    enum dialog_kind kind;
    char title[160], text[1200];
    char columns[96]; /* a menu's: titles over the notes */
    struct field field;
    action_function *accept; /* called once the dialog has closed */
    action_function *follow; /* a prompt's: told of each change, and given NULL on Esc */
    const char *typed_note;  /* a menu's: offers the typed text as a choice; NULL not to */
    struct choice *choices;
    int count, cursor, top;
    /* What the dialog is about. These two last until the next one opens. */
    int64_t subject;
    char *context;
};

void dialog_prompt(struct app *app, action_function *accept, const char *title, const char *text);
/* Typing narrows a menu. */
void dialog_menu(struct app *app, action_function *accept, const char *title,
                 const char *typed_note);
struct choice *dialog_add_choice(struct app *app, const char *value, const char *note);
void dialog_ask(struct app *app, action_function *accept, const char *title, const char *format,
                ...) FORMATS(4);
/* An answer without a value only closes the question. */
void dialog_add_answer(struct app *app, char hotkey, const char *value, const char *label);
/* Calls `write` with the path: at once if nothing is there, else if the user agrees. */
void dialog_guard_file(struct app *app, action_function *write, const char *path);

void dialog_close(struct dialog *dialog);
void dialog_handle(struct app *app, const struct key *key);
/* The choices that show, as indices or DIALOG_TYPED: an exact match first. The caller frees. */
int *dialog_rows(const struct dialog *dialog, int *count);
void dialog_choose(struct app *app, int row);

#endif
