/* Text reports on standard output: headings, fields and figures. */
#ifndef QUENCH_SRC_TEXT_H
#define QUENCH_SRC_TEXT_H

#include "src/command.h"
#include "ui/words.h"

#define ERROR_PREFIX "quench: "

/* Each gives a string that lives to the end of the statement. Unknown figures show as "-". */
#define SAFE(foreign) (quench_printable(foreign).text)
#define SIZE(bytes) (quench_format_size(bytes).text)
#define COUNT(number) (words_exact(number).text)
#define AMOUNT(number) (words_count(number).text)
#define DURATION(seconds) (words_duration(seconds).text)
#define FIGURE(number) (text_figure(number).text)
#define FIXED(number, decimals, unit) (text_fixed(number, decimals, unit).text)
#define BAR(fraction, width) (text_bar(fraction, width).text)

struct words text_figure(double number); /* four significant digits */
struct words text_fixed(double number, int decimals, const char *unit);
struct words text_bar(double fraction, int width);

/* A short text built in pieces, cut off if it overflows. Start from {0}. */
struct line {
    char text[2048];
};

void line_add(struct line *line, const char *format, ...) PRINTF_LIKE(2, 3);

extern struct text_style {
    const char *bold, *dim, *plain;
    const char *block;
} text_style;

/* Chooses that emphasis and glyph to suit standard output. */
void text_start(void);
/* In columns. */
int text_width(const char *text, size_t length);
/* Of the terminal behind a descriptor; 80 if there is none. */
int text_columns(int descriptor);

/* A heading is a title after an empty line. */
void text_title(const char *format, ...) PRINTF_LIKE(1, 2);
void text_heading(const char *format, ...) PRINTF_LIKE(1, 2);
/* A label and its value, which is made safe and wrapped. */
void text_field(const char *label, const char *format, ...) PRINTF_LIKE(2, 3);
/* The field "recipe". */
void text_recipe(const char *method, const char *scheme, const char *format);
/* Goes on from column `indent`, and ends the line. */
void text_wrapped(int indent, const char *text);

#endif
