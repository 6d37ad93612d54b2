#include "ui/screen/canvas.h"

#include <curses.h>
#include <math.h>
#include <stdarg.h>

enum { LABEL_WIDTH = 12 };

struct canvas canvas_of(struct rect area)
{
    return (struct canvas){.area = area, .top = area.y, .bottom = area.y + area.height};
}

struct canvas canvas_part(struct canvas canvas, int x, int y, int width, int height)
{
    width = clamp(width, 0, canvas.area.width - x);
    canvas.area = (struct rect){canvas.area.x + x, canvas.area.y + y, width, larger(height, 0)};
    canvas.top = larger(canvas.top, canvas.area.y);
    canvas.bottom = smaller(canvas.bottom, canvas.area.y + height);
    return canvas;
}

struct canvas canvas_inset(struct canvas canvas, int margin)
{
    canvas.area.x += margin;
    canvas.area.width = larger(0, canvas.area.width - 2 * margin);
    return canvas;
}

bool canvas_shows(struct canvas canvas, int y)
{
    return canvas.area.y + y >= canvas.top && canvas.area.y + y < canvas.bottom;
}

/* Steps over one character. Bad UTF-8 reads as a control character. */
static wchar_t next_glyph(const char **text)
{
    const unsigned char *bytes = (const unsigned char *)*text;
    int length = bytes[0] < 0xc2 ? 1 : bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    wchar_t character = length > 1 ? bytes[0] & (0xff >> (length + 1)) : bytes[0];
    int read = 1;
    for (; read < length && (bytes[read] & 0xc0) == 0x80; read++)
        character = character << 6 | (bytes[read] & 0x3f);
    *text += read;
    bool valid = read == length && (length > 1) == (bytes[0] >= 0x80);
    return theme_glyph(valid ? character : 0);
}

static int glyph_width(wchar_t glyph)
{
    return glyph < 0x80 ? 1 : wcwidth(glyph);
}

int canvas_text_width(const char *text)
{
    int width = 0;
    while (*text)
        width += glyph_width(next_glyph(&text));
    return width;
}

/* The end of as much of `text` as fits in `width` columns. */
static const char *fitting_end(const char *text, int width)
{
    for (const char *next = text; *text; text = next)
        if ((width -= glyph_width(next_glyph(&next))) < 0)
            break;
    return text;
}

static int put_span(struct canvas canvas, int x, int y, enum style style, const char *text,
                    const char *end)
{
    theme_apply(canvas.selected ? STYLE_SELECTED : style);
    while (text < end) {
        wchar_t glyph = next_glyph(&text);
        int after = x + glyph_width(glyph);
        if (x >= 0 && after <= canvas.area.width && canvas_shows(canvas, y))
            mvaddnwstr(canvas.area.y + y, canvas.area.x + x, &glyph, 1);
        x = after;
    }
    return x;
}

int canvas_fill(struct canvas canvas, int x, int y, int count, enum style style, const char *glyph)
{
    for (int i = 0; i < count; i++)
        x = put_span(canvas, x, y, style, glyph, strchr(glyph, '\0'));
    return x;
}

int canvas_put(struct canvas canvas, int x, int y, enum style style, const char *text)
{
    int width = canvas.area.width - x;
    const char *end = fitting_end(text, width);
    if (!*end)
        return put_span(canvas, x, y, style, text, end);
    x = put_span(canvas, x, y, style, text, fitting_end(text, width - 1));
    return canvas_fill(canvas, x, y, 1, style, "…");
}

int canvas_print(struct canvas canvas, int x, int y, enum style style, const char *format, ...)
{
    char text[2048];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    return canvas_put(canvas, x, y, style, text);
}

int canvas_put_end(struct canvas canvas, int x, int y, enum style style, const char *text)
{
    int excess = canvas_text_width(text) - (canvas.area.width - x);
    if (excess > 0) {
        x = canvas_fill(canvas, x, y, 1, style, "…");
        while (excess >= 0 && *text)
            excess -= glyph_width(next_glyph(&text));
    }
    return canvas_put(canvas, x, y, style, text);
}

int canvas_put_right(struct canvas canvas, int y, enum style style, const char *text)
{
    int x = larger(0, canvas.area.width - canvas_text_width(text));
    canvas_put(canvas, x, y, style, text);
    return x;
}

int canvas_bar(struct canvas canvas, int x, int y, int width, enum style style, double fraction)
{
    int filled = fraction > 0 ? clamp((int)lround(fmin(fraction, 1) * width), 1, width) : 0;
    filled = smaller(filled, width);
    x = canvas_fill(canvas, x, y, filled, style, "■");
    return canvas_fill(canvas, x, y, width - filled, STYLE_FAINT, "·");
}

int canvas_wrap(struct canvas canvas, int x, int y, enum style style, const char *text)
{
    do {
        const char *end = fitting_end(text, larger(2, canvas.area.width - x));
        const char *gap = memchr(text, '\n', end - text + (*end != '\0'));
        if (!gap && *end)
            gap = memrchr(text, ' ', end - text + 1);
        put_span(canvas, x, y++, style, text, gap ? gap : end);
        text = gap ? gap + 1 : end;
    } while (*text);
    return y;
}

int canvas_heading(struct canvas canvas, int y, const char *title)
{
    int x = canvas_put(canvas, 0, y, STYLE_HEADING, title) + 1;
    canvas_fill(canvas, x, y, canvas.area.width - x, STYLE_FAINT, "─");
    return y + 1;
}

int canvas_fact(struct canvas canvas, int y, const char *label, const char *format, ...)
{
    char text[2048];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    canvas_put(canvas, 0, y, STYLE_FAINT, label);
    return canvas_wrap(canvas, LABEL_WIDTH, y, STYLE_PLAIN, text);
}

struct canvas canvas_box(struct canvas canvas, const char *title)
{
    static const char *const EDGES[][3] = {{"╭", "─", "╮"}, {"│", " ", "│"}, {"╰", "─", "╯"}};
    int width = canvas.area.width, height = canvas.area.height;
    for (int y = 0; y < height; y++) {
        const char *const *edge = EDGES[(y > 0) + (y == height - 1)];
        canvas_put(canvas, 0, y, STYLE_ACCENT, edge[0]);
        canvas_fill(canvas, 1, y, width - 2, STYLE_ACCENT, edge[1]);
        canvas_put(canvas, width - 1, y, STYLE_ACCENT, edge[2]);
    }
    canvas_print(canvas_inset(canvas, 2), 0, 0, STYLE_STRONG, " %s ", title);
    return canvas_part(canvas, 1, 1, width - 2, height - 2);
}

void canvas_notice(struct canvas canvas, const char *headline, const char *advice)
{
    int width = larger(canvas_text_width(headline), smaller(canvas_text_width(advice), 64));
    canvas = canvas_inset(canvas, larger(1, (canvas.area.width - width) / 2));
    int y = canvas_wrap(canvas, 0, larger(0, canvas.area.height / 2 - 2), STYLE_STRONG, headline);
    canvas_wrap(canvas, 0, y, STYLE_FAINT, advice);
}
