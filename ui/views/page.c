/* What views draw with: scrolled pages, scroll bars and detail panes. */
#include "ui/app.h"

struct canvas page_begin(struct app *app, struct canvas canvas)
{
    struct view_state *state = &app->views[app->view];
    state->top = state->cursor;
    canvas.area.y -= state->top;
    canvas.area.height += state->top;
    return canvas_inset(canvas, 1);
}

void page_end(struct app *app, struct canvas canvas, int height)
{
    struct view_state *state = &app->views[app->view];
    state->page = canvas.area.height;
    state->count = larger(0, height - state->page) + 1;
    state->cursor = smaller(state->cursor, state->count - 1);
    view_draw_scrollbar(canvas, state->top, height);
}

void view_draw_scrollbar(struct canvas canvas, int top, int count)
{
    int height = canvas.area.height;
    if (count <= height)
        return;
    int length = larger(1, height * height / count);
    int start = (int)((int64_t)top * (height - length) / (count - height));
    for (int y = 0; y < height; y++) {
        bool thumb = y >= start && y < start + length;
        canvas_put(canvas, canvas.area.width - 1, y, thumb ? STYLE_ACCENT : STYLE_FAINT,
                   thumb ? "┃" : "│");
    }
}

struct canvas view_begin_detail(const struct split_layout *split, const char *title)
{
    struct canvas canvas = canvas_inset(canvas_of(split->detail), 1);
    int y = canvas_heading(canvas, 0, title);
    return canvas_part(canvas, 0, y, canvas.area.width, canvas.area.height - y);
}
