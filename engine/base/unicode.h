/* Bytes as text, through iconv. A byte order mark names the encoding; else it is UTF-8. */
#ifndef QUENCH_BASE_UNICODE_H
#define QUENCH_BASE_UNICODE_H

#include <iconv.h>

#include "engine/base/error.h"

#define UTF8_MARK "\xef\xbb\xbf"

/*
 * Opens a converter to UTF-8 for the file that starts with these bytes, or gives NULL if it is
 * UTF-8 already. `unmarked` is the encoding of a file without a mark, or NULL. The mark comes out
 * as UTF8_MARK.
 */
enum quench_status unicode_open(const char *start, int64_t count, const char *unmarked,
                                iconv_t *converter, struct quench_error *error);
/* Gives the length of the text. What was not converted moves to the start of `bytes`. */
int64_t unicode_convert(iconv_t converter, char *bytes, int64_t *count, char *text,
                        int64_t capacity);

#endif
