#include "engine/text/input/signatures.h"

#include <stdbool.h>
#include <string.h>
#include <strings.h>

#include "engine/base/numbers.h"

#define ARCHIVE "archive: unpack it, and give the files or their folder"
#define EXPORT ": save its text as a plain file"
#define PAGE "a web page or XML, as a failed download leaves: fetch the file itself"
#define MESSAGE "a server's error message, as a failed download leaves: fetch the file again"

enum { LONGEST_MESSAGE = 400 };

static const struct {
    int offset;
    const char *bytes, *what;
} magic_numbers[] = {
    {0, "PK\3\4", "a zip archive or an Office file: unpack it, or save it as text or CSV"},
    {0, "\xd0\xcf\x11\xe0", "an Office file: save it as text or CSV"},
    {257, "ustar", "a tar " ARCHIVE},
    {0, "7z\xbc\xaf", "a 7z " ARCHIVE},
    {0, "Rar!\x1a", "a RAR " ARCHIVE},
    {0, "!<arch>\n", "an ar " ARCHIVE},
    {0, "\x1f\x8b", "compressed with gzip: unpack it"},
    {0, "\x28\xb5\x2f\xfd", "compressed with zstd: unpack it"},
    {1, "7zXZ", "compressed with xz: unpack it"},
    {4, "1AY&SY", "compressed with bzip2: unpack it"},
    {0, "\x04\x22\x4d\x18", "compressed with LZ4: unpack it"},
    {0, "PAR1\x15", "Parquet inside a compressed file: unpack it"},
    {0, "%PDF-", "a PDF" EXPORT},
    {0, "%!PS", "PostScript" EXPORT},
    {0, "{\\rtf", "an RTF document" EXPORT},
    {0, "\x89PNG", "an image: give text"},
    {0, "\xff\xd8\xff", "an image: give text"},
    {0, "GGUF\3", "a GGUF file: give text"},
    {0, "SQLite format 3", "a database: save its rows as JSONL or CSV"},
    {0, "\x93NUMPY", "a numpy array: save the ids as JSONL rows of input_ids"},
    {0, "\x80\4\x95", "a pickle: save its rows as JSONL or Parquet"},
    {0, "\x80\5\x95", "a pickle: save its rows as JSONL or Parquet"},
    {0, "version https://git-lfs", "a Git LFS pointer: run git lfs pull"},
    {0, "/annex/objects/", "a git-annex pointer: run git annex get"},
    {0, "outs:\n- md5:", "a DVC pointer: run dvc pull"},
};

/* These come after any white space, in any letter case. */
static const char *const pages[] = {"<!doctype", "<html",   "<head>", "<body",   "<title>",
                                    "<h1>",      "<meta ",  "<?xml ", "<error>", "<script",
                                    "<div ",     "http/1.", "http/2 "};
static const char *const messages[] = {"400: ",
                                       "401: ",
                                       "403: ",
                                       "404: ",
                                       "429: ",
                                       "403 forbidden",
                                       "404 not found",
                                       "404 page",
                                       "not found",
                                       "entry not found",
                                       "repository not found",
                                       "revision not found",
                                       "unauthorized",
                                       "access denied",
                                       "access to dataset",
                                       "invalid username or password",
                                       "invalid credentials",
                                       "found. redirecting",
                                       "temporary redirect",
                                       "too many requests",
                                       "internal server error",
                                       "bad gateway",
                                       "service unavailable"};

static bool starts_with_any(const char *text, int64_t count, const char *const *words, int choices)
{
    for (int i = 0; i < choices; i++)
        if ((int64_t)strlen(words[i]) <= count &&
            strncasecmp(text, words[i], strlen(words[i])) == 0)
            return true;
    return false;
}

const char *signature_of(const char *start, int64_t count)
{
    bool binary = memchr(start, 0, (size_t)count);
    for (int i = 0; i < COUNT_OF(magic_numbers); i++) {
        int64_t offset = magic_numbers[i].offset, length = (int64_t)strlen(magic_numbers[i].bytes);
        if (offset + length <= count && (binary || offset < 257) && /* tar's is part of words */
            memcmp(start + offset, magic_numbers[i].bytes, (size_t)length) == 0)
            return magic_numbers[i].what;
    }
    if (binary)
        return NULL;
    for (; count > 0 && strchr(" \t\r\n", *start); count--)
        start++;
    bool commented = count > 4 && memcmp(start, "<!--", 4) == 0;
    if (starts_with_any(start, count, pages, COUNT_OF(pages)) ||
        (commented && memmem(start, (size_t)count, "<html", 5)))
        return PAGE;
    return count < LONGEST_MESSAGE && starts_with_any(start, count, messages, COUNT_OF(messages))
               ? MESSAGE
               : NULL;
}
