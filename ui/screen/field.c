#include "ui/screen/field.h"

#include <glob.h>

#include "ui/screen/terminal.h"

void field_set(struct field *field, const char *text)
{
    SET_TEXT(field->text, "%s", text);
    field->cursor = (int)strlen(field->text);
}

/* The next boundary between characters. */
static int step(const struct field *field, int at, int direction)
{
    int length = (int)strlen(field->text);
    do
        at = clamp(at + direction, 0, length);
    while (at > 0 && (field->text[at] & 0xc0) == 0x80);
    return at;
}

static int word_start(const struct field *field)
{
    int at = larger(0, field->cursor - 1);
    while (at > 0 && !strchr(" /.=", field->text[at - 1]))
        at--;
    return at;
}

static bool cut(struct field *field, int from, int to)
{
    memmove(field->text + from, field->text + to, strlen(field->text + to) + 1);
    field->cursor = from;
    return to > from;
}

static bool insert(struct field *field, char byte)
{
    char *at = field->text + field->cursor;
    if (strlen(field->text) + 1 >= sizeof field->text)
        return false;
    memmove(at + 1, at, strlen(at) + 1);
    *at = byte;
    field->cursor++;
    return true;
}

static bool complete_path(struct field *field)
{
    glob_t found;
    char *pattern = must_format("%s*", field->text);
    bool any = glob(pattern, GLOB_MARK | GLOB_TILDE, NULL, &found) == 0;
    if (any) {
        char *first = found.gl_pathv[0];
        const char *last = found.gl_pathv[found.gl_pathc - 1];
        size_t shared = 0;
        while (first[shared] && first[shared] == last[shared])
            shared++;
        first[shared] = '\0';
        field_set(field, first);
    }
    globfree(&found);
    free(pattern);
    return any;
}

bool field_handle(struct field *field, const struct key *key)
{
    int at = field->cursor, length = (int)strlen(field->text);
    if (key->typed)
        return insert(field, key->typed);
    if (key_is(key, "Backspace"))
        return cut(field, step(field, at, -1), at);
    if (key_is(key, "Delete Ctrl-D"))
        return cut(field, at, step(field, at, 1));
    if (key_is(key, "Ctrl-U"))
        return cut(field, 0, at);
    if (key_is(key, "Ctrl-K"))
        return cut(field, at, length);
    if (key_is(key, "Ctrl-W"))
        return cut(field, word_start(field), at);
    if (key_is(key, "Tab"))
        return complete_path(field);
    if (key_is(key, "Left Right"))
        field->cursor = step(field, at, key_is(key, "Left") ? -1 : 1);
    else if (key_is(key, "Home Ctrl-A"))
        field->cursor = 0;
    else if (key_is(key, "End Ctrl-E"))
        field->cursor = length;
    return false;
}

void field_draw(const struct field *field, struct canvas canvas, int x, int y)
{
    char *before = must(strndup(field->text, field->cursor));
    struct canvas line = canvas_part(canvas, 0, y, canvas.area.width - 1, 1);
    x = canvas_put_end(line, x, 0, STYLE_PLAIN, before);
    canvas_put(canvas, x, y, STYLE_PLAIN, field->text + field->cursor);
    terminal_place_cursor(canvas.area.x + x, canvas.area.y + y);
    free(before);
}
