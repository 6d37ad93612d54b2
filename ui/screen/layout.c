#include "ui/screen/layout.h"

#include "ui/support.h"

enum { WIDE = 150, TALL_BODY = 28 };

static struct rect take_rows(struct rect *area, int height)
{
    struct rect rows = {area->x, area->y, area->width, height};
    area->y += height;
    area->height -= height;
    return rows;
}

struct screen_layout layout_screen(int width, int height, int gauge_rows, int message_rows)
{
    struct screen_layout layout = {.too_small = width < LEAST_WIDTH || height < LEAST_HEIGHT};
    if (layout.too_small)
        return layout;
    struct rect rest = {0, 0, width, height};
    int gauges = height < 18 ? 1 : clamp(gauge_rows, 1, height / 4);
    int message = clamp(message_rows, 1, height / 4);
    layout.title = take_rows(&rest, height < 14 ? 0 : 1);
    layout.tabs = take_rows(&rest, 1);
    layout.body = take_rows(&rest, rest.height - gauges - message - 1);
    layout.gauges = take_rows(&rest, gauges);
    layout.message = take_rows(&rest, message);
    layout.footer = take_rows(&rest, 1);
    return layout;
}

struct split_layout layout_split(struct rect area, bool forced)
{
    struct split_layout split = {.list = area, .beside = area.width >= WIDE};
    if (split.beside) {
        int width = clamp(area.width / 3, 50, 72);
        split.list.width -= width + 1;
        split.detail = (struct rect){area.x + area.width - width, area.y, width, area.height};
    } else if (forced || area.height >= TALL_BODY) {
        int height = clamp(larger(area.height / 3, 10), 0, area.height - 3);
        split.list = take_rows(&area, area.height - height);
        split.detail = area;
    }
    return split;
}

struct rect layout_popup(struct rect area, int width, int height)
{
    width = smaller(width, area.width);
    height = smaller(height, area.height);
    return (struct rect){area.x + (area.width - width) / 2, area.y + (area.height - height) / 2,
                         width, height};
}

static int least_needed(const struct column *columns, int count, const int *widths)
{
    int least = -1;
    for (int i = 0; i < count; i++)
        if (widths[i] && columns[i].priority > (least < 0 ? 0 : columns[least].priority))
            least = i;
    return least;
}

void layout_columns(const struct column *columns, int count, int width, int *widths)
{
    int spare = width;
    for (int i = 0; i < count; i++) {
        widths[i] = columns[i].width;
        spare -= widths[i] + (widths[i] > 0);
    }
    for (int drop; spare < 0 && (drop = least_needed(columns, count, widths)) >= 0;) {
        spare += widths[drop] + 1;
        widths[drop] = 0;
    }
    for (; spare < 0; spare++) {
        int widest = 0;
        for (int i = 1; i < count; i++)
            widest = widths[i] > widths[widest] ? i : widest;
        widths[widest]--;
    }
    for (int before = -1; spare != before;) {
        before = spare;
        for (int i = 0; i < count && spare > 0; i++) {
            if (widths[i] && widths[i] < columns[i].width + columns[i].growth) {
                widths[i]++;
                spare--;
            }
        }
    }
}

int layout_scroll(int top, int cursor, int count, int height)
{
    return clamp(clamp(top, cursor - height + 1, cursor), 0, count - height);
}
