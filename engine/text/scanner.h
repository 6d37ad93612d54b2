/*
 * Reads text and JSON through one small buffer, for files whose tree would not
 * fit in memory. Errors name the file and the line.
 */
#ifndef QUENCH_TEXT_SCANNER_H
#define QUENCH_TEXT_SCANNER_H

#include <jansson.h>

#include "engine/base/string.h"
#include "engine/base/unicode.h"
#include "engine/text/input/stream.h"

enum { SCANNER_END = -1, SCANNER_BUFFER = 1 << 16 };

/* What jansson takes for a value, and for an object or a member, besides their text. */
enum { TREE_VALUE_BYTES = 96, TREE_OBJECT_BYTES = 160 };

struct text_position {
    int64_t offset, line;
};

struct scanner {
    struct input *input; /* a failed read looks like the end, and is kept there */
    struct input own;
    struct byte_stream stream;
    struct quench_error *error;
    struct text_position at; /* in the decoded bytes; it may be set to an earlier value */
    int64_t buffer_start, buffer_end;
    unsigned char *buffer;
    iconv_t converter;   /* NULL for UTF-8 */
    int64_t unconverted; /* bytes, which wait after the buffer */
    struct builder key;  /* of the member that scanner_next stands at */
    const char *advice;  /* ends the message about a syntax error */
};

/* Starts after a byte order mark, and refuses what is no text. Close it whatever the outcome. */
enum quench_status scanner_open(struct scanner *scanner, const char *path, const char *advice,
                                struct quench_error *error);
/* The same for an input, which may also be compressed with gzip or zstd. */
enum quench_status scanner_open_input(struct scanner *scanner, struct input *input,
                                      const char *advice);
void scanner_close(struct scanner *scanner);

/* Bad input at the current line. */
enum quench_status scanner_fail(struct scanner *scanner, const char *format, ...) PRINTF_LIKE(2, 3);

bool scanner_has_bytes(struct scanner *scanner, const char *bytes);
/* Skips white space, and gives the next byte without taking it. */
int scanner_look(struct scanner *scanner);

/* Appends whole characters until `text` has `limit` bytes or the file ends. CRLF becomes LF. */
enum quench_status scanner_text(struct scanner *scanner, struct builder *text, int64_t limit);
/* The same, but it also stops after a line's end. */
enum quench_status scanner_line(struct scanner *scanner, struct builder *text, int64_t limit);

/* Takes `byte`, which must come next. */
enum quench_status scanner_expect(struct scanner *scanner, char byte);
/*
 * Steps to item number `index` of the array or object whose opening bracket is `bracket`, taking
 * brackets, commas and an object's key. Clears *more after the last item.
 */
enum quench_status scanner_next(struct scanner *scanner, char bracket, int64_t index, bool *more);
bool scanner_key_is(const struct scanner *scanner, const char *key);

/* Calls `visit` at each item of the array or object that comes next. It must take the value. */
typedef enum quench_status scanner_visit(struct scanner *scanner, void *context);
enum quench_status scanner_each(struct scanner *scanner, char bracket, scanner_visit *visit,
                                void *context);

/* After the opening quote: as scanner_text, up to the closing quote, which sets *closed. */
enum quench_status scanner_string_part(struct scanner *scanner, struct builder *text, int64_t limit,
                                       bool *closed);
/* Appends a string that is short, as names and tokens are. */
enum quench_status scanner_string(struct scanner *scanner, struct builder *text);
enum quench_status scanner_id(struct scanner *scanner, int32_t *id);
enum quench_status scanner_skip(struct scanner *scanner);
/*
 * A value as a tree, which the caller releases. Its memory is taken from *room; if that goes below
 * 0, the value is skipped and *tree is NULL. NaN and Infinity read as null.
 */
enum quench_status scanner_tree_within(struct scanner *scanner, int64_t *room, json_t **tree);
/* A small value as a tree, which the caller releases. */
enum quench_status scanner_tree(struct scanner *scanner, json_t **tree);

#endif
