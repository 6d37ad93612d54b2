#include "ui/screen/theme.h"

#include <curses.h>
#include <langinfo.h>

#include "ui/support.h"

enum { OWN = -1 }; /* the terminal's own colour */

static const struct {
    short foreground, background;
    attr_t coloured, monochrome;
} LOOKS[STYLE_HEAT] = {
    [STYLE_PLAIN] = {OWN, OWN, A_NORMAL, A_NORMAL},
    [STYLE_FAINT] = {OWN, OWN, A_DIM, A_DIM},
    [STYLE_STRONG] = {OWN, OWN, A_BOLD, A_BOLD},
    [STYLE_ACCENT] = {COLOR_CYAN, OWN, A_NORMAL, A_NORMAL},
    [STYLE_HEADING] = {COLOR_CYAN, OWN, A_BOLD, A_BOLD},
    [STYLE_COLUMNS] = {OWN, OWN, A_BOLD | A_UNDERLINE, A_BOLD | A_UNDERLINE},
    [STYLE_KEY] = {COLOR_CYAN, OWN, A_BOLD, A_BOLD},
    [STYLE_BADGE] = {OWN, OWN, A_REVERSE | A_BOLD, A_REVERSE | A_BOLD},
    [STYLE_SELECTED] = {COLOR_BLACK, COLOR_CYAN, A_NORMAL, A_REVERSE},
    [STYLE_MARKED] = {COLOR_YELLOW, OWN, A_BOLD, A_BOLD},
    [STYLE_LIT] = {COLOR_BLACK, COLOR_YELLOW, A_NORMAL, A_BOLD | A_UNDERLINE},
    [STYLE_CHANGED] = {COLOR_MAGENTA, OWN, A_BOLD, A_BOLD},
    [STYLE_GOOD] = {COLOR_GREEN, OWN, A_NORMAL, A_NORMAL},
    [STYLE_WARNING] = {COLOR_YELLOW, OWN, A_NORMAL, A_NORMAL},
    [STYLE_BAD] = {COLOR_RED, OWN, A_BOLD, A_BOLD},
    [STYLE_PICKED] = {COLOR_WHITE, COLOR_MAGENTA, A_BOLD, A_BOLD | A_UNDERLINE},
    [STYLE_SERIES] = {COLOR_CYAN, OWN, A_NORMAL, A_NORMAL},
    {COLOR_YELLOW, OWN, A_NORMAL, A_NORMAL},
    {COLOR_MAGENTA, OWN, A_NORMAL, A_NORMAL},
    {COLOR_GREEN, OWN, A_NORMAL, A_NORMAL},
    {COLOR_BLUE, OWN, A_BOLD, A_NORMAL},
    {COLOR_RED, OWN, A_NORMAL, A_NORMAL},
};

/* For STYLE_HEAT and STYLE_BITS, on terminals of 8 and of 256 colours. */
static const short RAMPS[2][2 * HEAT_COUNT] = {
    {COLOR_BLUE, COLOR_BLUE, COLOR_CYAN, COLOR_CYAN, COLOR_GREEN, COLOR_YELLOW, COLOR_RED,
     COLOR_RED, COLOR_RED, COLOR_MAGENTA, COLOR_RED, COLOR_YELLOW, COLOR_GREEN, COLOR_CYAN,
     COLOR_CYAN, COLOR_BLUE, COLOR_BLUE, COLOR_WHITE},
    {61, 68, 38, 36, 107, 178, 208, 196, 196, 162, 203, 215, 150, 79, 74, 69, 141, 138},
};

static const struct {
    const wchar_t *glyphs;
    const char *ascii; /* one for each glyph */
} FORMS[] = {
    {L"─│┤└┌┐┘╭╮╰╯┃╌┬", "-|+++++++++#-+"},
    {L"▁▂▃▄▅▆▇█░▒▓■━", "_.,-=+*#.:+#="},
    {L"▸▾›‹→←↑↓▶", ">v><><^v>"},
    {L"●▲◆▼○✓✗", "*^%vo+x"},
    {L"·×–…±", ".x-~~"},
};

static bool unicode, coloured;

void theme_start(void)
{
    const char *no_colour = getenv("NO_COLOR");
    unicode = strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
    if (!no_colour || !*no_colour)
        theme_toggle_colour();
}

void theme_toggle_colour(void)
{
    coloured = !coloured && has_colors() && start_color() == OK && use_default_colors() == OK;
    for (int style = 0; coloured && style < STYLE_HEAT; style++)
        init_pair((short)(style + 1), LOOKS[style].foreground, LOOKS[style].background);
    for (int i = 0; coloured && i < 2 * HEAT_COUNT; i++) {
        short colour = RAMPS[COLORS >= 256][i], pair = (short)(STYLE_HEAT + i + 1);
        if (i < HEAT_COUNT)
            init_pair(pair, colour, OWN);
        else
            init_pair(pair, COLOR_BLACK, colour);
    }
    for (int i = 0; theme_halves(0, 0) && i < HEAT_COUNT * HEAT_COUNT; i++)
        init_pair((short)(STYLE_HALVES + i + 1), RAMPS[1][HEAT_COUNT + i / HEAT_COUNT],
                  RAMPS[1][HEAT_COUNT + i % HEAT_COUNT]);
}

enum style theme_halves(int left, int right)
{
    return coloured && unicode && COLORS >= 256 ? STYLE_HALVES + left * HEAT_COUNT + right
                                                : STYLE_PLAIN;
}

void theme_apply(enum style style)
{
    enum style look = style < STYLE_HEAT ? style : STYLE_PLAIN;
    if (coloured)
        attr_set(LOOKS[look].coloured, (short)(style + 1), NULL);
    else
        attr_set(LOOKS[look].monochrome, 0, NULL);
}

wchar_t theme_glyph(wchar_t character)
{
    if (character >= ' ' && character <= '~')
        return character;
    /* Marks without width are shown too: they can reorder a line, or hide a difference. */
    if (unicode)
        return wcwidth(character) > 0 ? character : L'\uFFFD';
    for (int i = 0; character && i < LENGTH(FORMS); i++) {
        const wchar_t *found = wcschr(FORMS[i].glyphs, character);
        if (found)
            return (unsigned char)FORMS[i].ascii[found - FORMS[i].glyphs];
    }
    return '?';
}

enum style theme_series_style(int series)
{
    return STYLE_SERIES + series % SERIES_COUNT;
}

const char *theme_series_marker(int series)
{
    static const char *const MARKERS[] = {"●", "▲", "■", "◆", "▼", "○", "+"};
    return MARKERS[series % LENGTH(MARKERS)];
}
