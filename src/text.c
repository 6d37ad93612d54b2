#include "src/text.h"

#include <langinfo.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

enum { LABEL_WIDTH = 14, WIDEST_PROSE = 100, NARROWEST_PROSE = 60 };

static struct {
    const char *bold, *dim, *plain;
    const char *block;
} style = {"", "", "", "#"};

void text_start(void)
{
    if (!isatty(STDOUT_FILENO))
        return;
    const char *refused = getenv("NO_COLOR"), *terminal = getenv("TERM");
    if (!(refused && *refused) && terminal && strcmp(terminal, "dumb") != 0) {
        style.bold = "\033[1m";
        style.dim = "\033[2m";
        style.plain = "\033[0m";
    }
    locale_t locale = newlocale(LC_CTYPE_MASK, "", NULL);
    if (locale && strcmp(nl_langinfo_l(CODESET, locale), "UTF-8") == 0)
        style.block = "\u25a0";
    if (locale)
        freelocale(locale);
}

int text_columns(int descriptor)
{
    struct winsize size;
    return ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

struct words text_figure(double number)
{
    return isfinite(number) ? words_of("%.4g", number) : words_of("-");
}

struct words text_fixed(double number, int decimals, const char *unit)
{
    return isfinite(number) ? words_of("%.*f%s", decimals, number, unit) : words_of("-");
}

struct words text_bar(double fraction, int width)
{
    struct words bar = {""};
    char *end = bar.text, *limit = bar.text + sizeof bar.text - strlen(style.block);
    for (int i = 0; i < width && i + 0.5 < fraction * width && end < limit; i++)
        end = stpcpy(end, style.block);
    return bar;
}

PRINTF_LIKE(2, 0) static void line_add_list(struct line *line, const char *format, va_list values)
{
    size_t used = strlen(line->text);
    vsnprintf(line->text + used, sizeof line->text - used, format, values);
}

void line_add(struct line *line, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    line_add_list(line, format, values);
    va_end(values);
}

PRINTF_LIKE(1, 0) static void print_title(const char *format, va_list values)
{
    struct line title = {0};
    line_add_list(&title, format, values);
    printf("%s%s%s\n", style.bold, SAFE(title.text), style.plain);
}

void text_title(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    print_title(format, values);
    va_end(values);
}

void text_heading(const char *format, ...)
{
    putchar('\n');
    va_list values;
    va_start(values, format);
    print_title(format, values);
    va_end(values);
}

static int display_width(const char *text, size_t length)
{
    int width = 0;
    for (const char *end = text + length; text < end;) {
        utf8proc_int32_t point;
        utf8proc_ssize_t used =
            utf8proc_iterate((const utf8proc_uint8_t *)text, end - text, &point);
        width += used > 1 ? utf8proc_charwidth(point) : 1;
        text += used > 1 ? used : 1;
    }
    return width;
}

void text_wrapped(int indent, const char *text)
{
    int limit = (int)fmax(NARROWEST_PROSE, fmin(text_columns(STDOUT_FILENO), WIDEST_PROSE));
    for (int column = indent; *text; text += strspn(text, " ")) {
        size_t length = strcspn(text, " ");
        int width = display_width(text, length);
        if (column > indent && column + 1 + width > limit)
            column = printf("\n%*s", indent, "") - 1;
        else if (column > indent)
            column += printf(" ");
        fwrite(text, 1, length, stdout);
        column += width;
        text += length;
    }
    putchar('\n');
}

void text_field(const char *label, const char *format, ...)
{
    struct line value = {0};
    va_list values;
    va_start(values, format);
    line_add_list(&value, format, values);
    va_end(values);
    printf("  %s%-*s%s ", style.dim, LABEL_WIDTH - 1, label, style.plain);
    if (isatty(STDOUT_FILENO))
        text_wrapped(LABEL_WIDTH + 2, SAFE(value.text));
    else
        puts(SAFE(value.text)); /* one line, for grep */
}

void table_add(struct table *table, const char *format, ...)
{
    if (!table->stream && !table->failed)
        table->stream = open_memstream(&table->cells, &table->length);
    va_list values;
    va_start(values, format);
    table->failed |= !table->stream || vfprintf(table->stream, format, values) < 0;
    va_end(values);
}

struct cell {
    const char *text;
    size_t length;
    int row, column;
};

static bool next_cell(struct cell *cell, const char *cells)
{
    if (!cell->text) {
        cell->text = cells;
    } else {
        char separator = cell->text[cell->length];
        cell->text += cell->length + (separator != '\0');
        cell->row += separator == '\n';
        cell->column = separator == '\n' ? 0 : cell->column + 1;
    }
    cell->length = strcspn(cell->text, "\t\n");
    return *cell->text != '\0';
}

static void print_cells(const struct table *table, const int *widths)
{
    int last_letter = (int)strlen(table->alignment) - 1, owed = 0; /* spaces, held back at ends */
    for (struct cell cell = {0}; next_cell(&cell, table->cells);) {
        int padding = widths[cell.column] - display_width(cell.text, cell.length);
        bool right = table->alignment[cell.column < last_letter ? cell.column : last_letter] == 'r';
        owed += 2 + (right ? padding : 0);
        if (cell.length) {
            printf("%*s%s%.*s%s", owed, "", cell.row ? "" : style.dim, (int)cell.length, cell.text,
                   cell.row ? "" : style.plain);
            owed = 0;
        }
        owed += right ? 0 : padding;
        if (cell.text[cell.length] != '\t') {
            putchar('\n');
            owed = 0;
        }
    }
}

static bool align_and_print(const struct table *table)
{
    int columns = 1;
    for (struct cell cell = {0}; next_cell(&cell, table->cells);)
        columns = cell.column < columns ? columns : cell.column + 1;
    int *widths = calloc((size_t)columns, sizeof *widths);
    if (!widths)
        return false;
    for (struct cell cell = {0}; next_cell(&cell, table->cells);) {
        int width = display_width(cell.text, cell.length);
        widths[cell.column] = width > widths[cell.column] ? width : widths[cell.column];
    }
    print_cells(table, widths);
    free(widths);
    return true;
}

enum quench_status table_print(struct call *call, struct table *table)
{
    bool printed = table->stream && fclose(table->stream) == 0 && !table->failed && table->cells &&
                   align_and_print(table);
    free(table->cells);
    return printed ? QUENCH_OK : FAIL_MEMORY(call);
}
