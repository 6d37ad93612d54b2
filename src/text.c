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

struct text_style text_style = {"", "", "", "#"};

void text_start(void)
{
    if (!isatty(STDOUT_FILENO))
        return;
    const char *refused = getenv("NO_COLOR"), *terminal = getenv("TERM");
    if (!(refused && *refused) && terminal && strcmp(terminal, "dumb") != 0) {
        text_style.bold = "\033[1m";
        text_style.dim = "\033[2m";
        text_style.plain = "\033[0m";
    }
    locale_t locale = newlocale(LC_CTYPE_MASK, "", NULL);
    if (locale && strcmp(nl_langinfo_l(CODESET, locale), "UTF-8") == 0)
        text_style.block = "\u25a0";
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
    char *end = bar.text, *limit = bar.text + sizeof bar.text - strlen(text_style.block);
    for (int i = 0; i < width && i + 0.5 < fraction * width && end < limit; i++)
        end = stpcpy(end, text_style.block);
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
    printf("%s%s%s\n", text_style.bold, SAFE(title.text), text_style.plain);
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

int text_width(const char *text, size_t length)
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
        int width = text_width(text, length);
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
    printf("  %s%-*s%s ", text_style.dim, LABEL_WIDTH - 1, label, text_style.plain);
    if (isatty(STDOUT_FILENO))
        text_wrapped(LABEL_WIDTH + 2, SAFE(value.text));
    else
        puts(SAFE(value.text)); /* one line, for grep */
}

void text_recipe(const char *method, const char *scheme, const char *format)
{
    struct words words = words_recipe(method, scheme, format);
    if (strcmp(format, "imatrix") == 0)
        text_field("recipe", "%s", words.text);
    else if (strcmp(words.text, scheme) == 0)
        text_field("recipe", "%s, %s", scheme, format);
    else
        text_field("recipe", "%s, %s, %s", method, scheme, format);
}
