#include "engine/base/unicode.h"

#include <errno.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/base/file.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"

enum quench_status unicode_open(const char *start, int64_t count, const char *unmarked,
                                iconv_t *converter, struct quench_error *error)
{
    static const struct {
        int length;
        const char *bytes, *encoding;
    } marks[] = {{2, "\xff\xfe", "UTF-16LE"},
                 {2, "\xfe\xff", "UTF-16BE"},
                 {3, UTF8_MARK, NULL},
                 {4, "\xff\xfe\0\0", "UTF-32LE"},
                 {4, "\0\0\xfe\xff", "UTF-32BE"}};
    const char *encoding = unmarked;
    for (int i = 0; i < COUNT_OF(marks); i++)
        if (count >= marks[i].length && memcmp(start, marks[i].bytes, (size_t)marks[i].length) == 0)
            encoding = marks[i].encoding;
    *converter = encoding ? iconv_open("UTF-8", encoding) : NULL;
    if ((intptr_t)*converter != -1)
        return QUENCH_OK;
    *converter = NULL;
    return errno == ENOMEM ? FAIL_MEMORY(error)
                           : FAIL_INPUT(error,
                                        "there is no encoding '%.100s': give one that iconv -l "
                                        "lists, such as WINDOWS-1252, GBK or UTF-16LE",
                                        encoding);
}

int64_t unicode_convert(iconv_t converter, char *bytes, int64_t *count, char *text,
                        int64_t capacity)
{
    char *from = bytes, *to = text;
    size_t left = (size_t)*count;
    iconv(converter, &from, &left, &to, &(size_t){(size_t)capacity});
    memmove(bytes, from, left);
    *count = (int64_t)left;
    return to - text;
}

/* Replaces *text. An index may be tens of megabytes, so UTF-8 is not copied. */
static enum quench_status decode(const char *path, char **text, int64_t count,
                                 struct quench_error *error)
{
    iconv_t converter;
    int64_t left = 0;
    TRY(unicode_open(*text, count, NULL, &converter, error));
    if (converter) {
        char *bytes = *text;
        left = count;
        if ((*text = NEW(char, 2 * count + 1)))
            count = unicode_convert(converter, bytes, &left, *text, 2 * count);
        iconv_close(converter);
        free(bytes);
    }
    if (!*text)
        return FAIL_MEMORY(error);
    if (left > 0 || (int64_t)strlen(*text) < count)
        return FAIL_INPUT(
            error, "%s is not UTF-8, nor UTF-16 with a byte order mark: save it as UTF-8", path);
    if (string_starts_with(*text, UTF8_MARK))
        memmove(*text, *text + 3, (size_t)count - 2);
    return QUENCH_OK;
}

enum quench_status quench_text_load(const char *path, int64_t limit, char **text,
                                    struct quench_error *error)
{
    int64_t count;
    *text = NULL;
    TRY(file_load(path, limit, text, &count, error));
    enum quench_status status = decode(path, text, count, error);
    if (status != QUENCH_OK) {
        free(*text);
        *text = NULL;
    }
    return status;
}

static bool is_printable(utf8proc_int32_t point)
{
    bool reorders = (point >= 0x202a && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
    return utf8proc_category(point) != UTF8PROC_CATEGORY_CC && !reorders && point != 0xfffe &&
           point != 0xffff;
}

struct quench_printable_text quench_printable(const char *text)
{
    enum { LONGEST_PIECE = sizeof "\\xNN" };
    struct quench_printable_text result;
    char *end = result.text, *limit = result.text + sizeof result.text - LONGEST_PIECE;
    while (*text && end <= limit) {
        utf8proc_int32_t point;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)text,
                                                   (utf8proc_ssize_t)strnlen(text, 4), &point);
        if (length > 0 && is_printable(point)) {
            end = mempcpy(end, text, (size_t)length);
            text += length;
        } else {
            end += snprintf(end, LONGEST_PIECE, "\\x%02x", (unsigned char)*text++);
        }
    }
    *end = '\0';
    return result;
}
