/*
 * Looks, by role. The workbench writes UTF-8 and names styles; the theme turns those into what
 * this terminal can show, down to ASCII without colour.
 */
#ifndef QUENCH_UI_THEME_H
#define QUENCH_UI_THEME_H

#include <stdbool.h>
#include <wchar.h>

enum { SERIES_COUNT = 6, HEAT_COUNT = 9 };

enum style {
    STYLE_PLAIN,
    STYLE_FAINT,
    STYLE_STRONG,
    STYLE_ACCENT,
    STYLE_HEADING,
    STYLE_COLUMNS,
    STYLE_KEY,
    STYLE_BADGE,
    STYLE_SELECTED,
    STYLE_MARKED,
    STYLE_LIT,
    STYLE_CHANGED,
    STYLE_GOOD,
    STYLE_WARNING,
    STYLE_BAD,
    STYLE_PICKED, /* selected, for a glyph that reversing would turn upside down */
    STYLE_SERIES, /* and the SERIES_COUNT - 1 after it */
    STYLE_HEAT = STYLE_SERIES + SERIES_COUNT, /* from cold to hot */
    STYLE_BITS = STYLE_HEAT + HEAT_COUNT,     /* backgrounds for 1 to 8 bits, and for floats */
    STYLE_HALVES = STYLE_BITS + HEAT_COUNT,
    STYLE_COUNT = STYLE_HALVES + HEAT_COUNT * HEAT_COUNT
};

/* Follows the locale and NO_COLOR. */
void theme_start(void);
void theme_toggle_colour(void);
void theme_apply(enum style style);
/* What to draw for a character: itself, its ASCII form, or a sign that it cannot be shown. */
wchar_t theme_glyph(wchar_t character);

/* For "▌": one of STYLE_BITS in each half. STYLE_PLAIN if the terminal cannot show that. */
enum style theme_halves(int left, int right);

/* Series differ in shape as well as colour. */
enum style theme_series_style(int series);
const char *theme_series_marker(int series);

#endif
