/* Draws the dialog that is open. */
#include "ui/app.h"

enum { MENU_WIDTH = 80, QUESTION_WIDTH = 64 };

static void click_row(struct app *app, const char *row)
{
    dialog_choose(app, (int)strtol(row, NULL, 10));
}

static void draw_row(const struct dialog *dialog, struct canvas line, int index, int label_width)
{
    struct choice typed = {.label = (char *)dialog->field.text, .note = (char *)dialog->typed_note};
    const struct choice *choice = index == DIALOG_TYPED ? &typed : &dialog->choices[index];
    const char *note = choice->note ? choice->note : "";
    canvas_fill(line, 0, 0, line.area.width, STYLE_PLAIN, " ");
    line = canvas_inset(line, 1);
    int x = choice->hotkey ? canvas_print(line, 0, 0, STYLE_KEY, "%c  ", choice->hotkey) : 0;
    x = canvas_put_end(canvas_part(line, 0, 0, *note ? label_width : line.area.width, 1), x, 0,
                       choice->refused ? STYLE_FAINT : STYLE_PLAIN, choice->label);
    canvas_print(line, larger(x, label_width) + 2, 0, STYLE_FAINT, "%s%s",
                 choice->refused ? "✗ " : "", note);
}

/* Returns the column where notes begin. */
static int draw_rows(struct app *app, struct canvas canvas)
{
    struct dialog *dialog = &app->dialog;
    int count, *rows = dialog_rows(dialog, &count), height = canvas.area.height, label_width = 0;
    dialog->cursor = clamp(dialog->cursor, 0, count - 1);
    dialog->top = layout_scroll(dialog->top, dialog->cursor, count, height);
    if (dialog->typed_note)
        label_width = canvas_text_width(dialog->field.text);
    for (int i = 0; i < dialog->count; i++)
        label_width = larger(label_width, canvas_text_width(dialog->choices[i].label));
    for (int row = dialog->top; row < smaller(count, dialog->top + height); row++) {
        struct canvas line = canvas_part(canvas, 0, row - dialog->top, canvas.area.width, 1);
        line.selected = row == dialog->cursor;
        draw_row(dialog, line, rows[row], smaller(label_width, canvas.area.width * 3 / 4));
        app_add_hotspot(app, line, click_row, row);
    }
    if (!count)
        canvas_put(canvas, 1, 0, STYLE_FAINT, *dialog->field.text ? "No match" : dialog->text);
    free(rows);
    return smaller(label_width, canvas.area.width * 3 / 4) + 3;
}

static void draw_menu(struct app *app, struct rect bounds)
{
    struct dialog *dialog = &app->dialog;
    int rows = clamp(dialog->count + 1, 2, MOST_MENU_ROWS);
    struct rect area = layout_popup(bounds, larger(MENU_WIDTH, bounds.width / 2), rows + 4);
    struct canvas inside = canvas_box(canvas_of(area), dialog->title);
    int x = canvas_put(inside, 1, 0, STYLE_KEY, "› ");
    if (!*dialog->field.text)
        canvas_put(inside, x, 0, STYLE_FAINT, dialog->typed_note ? dialog->typed_note : "");
    field_draw(&dialog->field, inside, x, 0);
    canvas_fill(inside, 0, 1, inside.area.width, STYLE_FAINT, "─");
    x = draw_rows(app, canvas_part(inside, 0, 2, inside.area.width, inside.area.height - 2));
    if (dialog->columns[0])
        canvas_print(inside, x - 1, 1, STYLE_STRONG, " %s ", dialog->columns);
}

static void draw_question(struct app *app, struct rect bounds)
{
    struct dialog *dialog = &app->dialog;
    int width = smaller(QUESTION_WIDTH, bounds.width);
    struct canvas unseen = canvas_of((struct rect){.width = width - 4});
    int lines = canvas_wrap(unseen, 0, 0, STYLE_PLAIN, dialog->text);
    struct rect area = layout_popup(bounds, width, lines + dialog->count + 3);
    struct canvas inside = canvas_box(canvas_of(area), dialog->title);
    int top = larger(0, inside.area.height - dialog->count);
    canvas_wrap(canvas_part(inside, 1, 0, width - 4, top), 0, 0, STYLE_PLAIN, dialog->text);
    draw_rows(app, canvas_part(inside, 0, top, inside.area.width, inside.area.height - top));
}

void dialog_draw(struct app *app, const struct screen_layout *layout)
{
    struct dialog *dialog = &app->dialog;
    struct rect bounds = {0, layout->body.y, layout->body.width,
                          layout->message.y - layout->body.y};
    if (dialog->kind != DIALOG_NONE)
        app->hotspot_count = 0;
    if (dialog->kind == DIALOG_MENU) {
        draw_menu(app, bounds);
    } else if (dialog->kind == DIALOG_QUESTION) {
        draw_question(app, bounds);
    } else if (dialog->kind == DIALOG_PROMPT) {
        struct canvas line = canvas_part(canvas_of(layout->message), 0, layout->message.height - 1,
                                         layout->message.width, 1);
        struct canvas label = canvas_part(line, 0, 0, line.area.width / 2, 1);
        field_draw(&dialog->field, line,
                   canvas_print(label, 1, 0, STYLE_KEY, "%s:", dialog->title) + 1, 0);
    }
}
