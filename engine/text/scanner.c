#include "engine/text/scanner.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/input/codecs.h"
#include "engine/text/input/signatures.h"

enum { LONGEST_STRING = 1 << 14, LARGEST_TREE = 1 << 20, DEEPEST = 200, LONGEST_WORD = 400 };
enum { LOOK_BACK = 64, CONVERTED_AT_ONCE = 1 << 14, HEAD = 1 << 13 };

/* ---- Bytes and characters ---- */

/* Decoded bytes cannot be sought, so going back in them means starting again. */
static void seek(struct scanner *scanner, enum codec codec)
{
    int64_t first = codec == CODEC_NONE && !scanner->converter ? scanner->at.offset : 0;
    byte_stream_open(&scanner->stream, scanner->input, first, scanner->input->size - first, codec);
    scanner->buffer_start = scanner->buffer_end = first;
    scanner->unconverted = 0;
}

static const char *encoding_advice(const struct scanner *scanner)
{
    return scanner->input == &scanner->own
               ? "save it as UTF-8"
               : "name its encoding with --encoding NAME, such as WINDOWS-1252, GBK or UTF-16LE";
}

static int64_t take_utf8(struct scanner *scanner, unsigned char *text, int64_t room)
{
    if (!scanner->converter)
        return byte_stream_take(&scanner->stream, text, room);
    char *bytes = (char *)scanner->buffer + SCANNER_BUFFER;
    int64_t *count = &scanner->unconverted;
    *count += byte_stream_take(&scanner->stream, bytes + *count, CONVERTED_AT_ONCE - *count);
    int64_t length = unicode_convert(scanner->converter, bytes, count, (char *)text, room);
    if (length == 0 && *count > 0)
        input_refuse(scanner->input,
                     "is not in the encoding that its byte order mark or --encoding names, from "
                     "line %lld on: mend that line, or name another",
                     (long long)scanner->at.line);
    return length;
}

static bool fill(struct scanner *scanner)
{
    int64_t offset = scanner->at.offset;
    enum codec codec = scanner->stream.codec;
    if (offset < scanner->buffer_start ||
        (codec == CODEC_NONE && !scanner->converter && offset > scanner->buffer_end))
        seek(scanner, codec);
    while (offset >= scanner->buffer_end) {
        int64_t held = scanner->buffer_end - scanner->buffer_start, kept = min64(held, LOOK_BACK);
        memmove(scanner->buffer, scanner->buffer + held - kept, (size_t)kept);
        scanner->buffer_start = scanner->buffer_end - kept;
        int64_t count = take_utf8(scanner, scanner->buffer + kept, SCANNER_BUFFER - kept);
        scanner->buffer_end += count;
        if (count == 0)
            return false;
    }
    return true;
}

static inline int peek(struct scanner *scanner)
{
    int64_t offset = scanner->at.offset;
    if ((offset < scanner->buffer_start || offset >= scanner->buffer_end) && !fill(scanner))
        return SCANNER_END;
    return scanner->buffer[offset - scanner->buffer_start];
}

static inline int take(struct scanner *scanner)
{
    int byte = peek(scanner);
    scanner->at.offset += byte != SCANNER_END;
    scanner->at.line += byte == '\n';
    return byte;
}

bool scanner_has_bytes(struct scanner *scanner, const char *bytes)
{
    struct text_position start = scanner->at;
    while (*bytes && take(scanner) == (unsigned char)*bytes)
        bytes++;
    scanner->at = start;
    return !*bytes;
}

static enum quench_status begin(struct scanner *scanner, struct input *input, bool unpack)
{
    scanner->input = input;
    scanner->buffer = NEW(unsigned char, SCANNER_BUFFER + CONVERTED_AT_ONCE);
    if (!scanner->buffer)
        return FAIL_MEMORY(scanner->error);
    const char *head = (char *)scanner->buffer, *what;
    seek(scanner, unpack ? codec_of_file(input) : CODEC_NONE);
    peek(scanner);
    if ((what = signature_of(head, min64(scanner->buffer_end, HEAD))))
        input_refuse(input, "is %s", what);
    TRY(input->status);
    TRY(unicode_open(head, scanner->buffer_end, input->encoding, &scanner->converter,
                     scanner->error));
    if (scanner->converter)
        seek(scanner, scanner->stream.codec);
    int64_t mark = scanner_has_bytes(scanner, UTF8_MARK) ? 3 : 0;
    int64_t count = min64(scanner->buffer_end, HEAD) - mark;
    scanner->at.offset = mark;
    if ((what = signature_of(head + mark, count)))
        input_refuse(input, "is %s", what);
    if (memchr(head + mark, 0, (size_t)count))
        input_refuse(
            input,
            "has zero bytes, as binary files and UTF-16 have: if it is text, remove them, or %s",
            encoding_advice(scanner));
    return input->status;
}

enum quench_status scanner_open(struct scanner *scanner, const char *path, const char *advice,
                                struct quench_error *error)
{
    *scanner = (struct scanner){.error = error, .at.line = 1, .advice = advice};
    TRY(input_open_file(&scanner->own, path, error));
    return begin(scanner, &scanner->own, false);
}

enum quench_status scanner_open_input(struct scanner *scanner, struct input *input,
                                      const char *advice)
{
    *scanner = (struct scanner){.error = input->error, .at.line = 1, .advice = advice};
    return begin(scanner, input, true);
}

void scanner_close(struct scanner *scanner)
{
    byte_stream_close(&scanner->stream);
    input_close(&scanner->own);
    if (scanner->converter)
        iconv_close(scanner->converter);
    free(scanner->buffer);
    free(scanner->key.text);
}

enum quench_status scanner_fail(struct scanner *scanner, const char *format, ...)
{
    if (scanner->input->status != QUENCH_OK)
        return scanner->input->status;
    char message[sizeof scanner->error->message];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return FAIL_INPUT(scanner->error, "%s, line %lld: %s", scanner->input->name,
                      (long long)scanner->at.line, message);
}

static enum quench_status fail_syntax(struct scanner *scanner, const char *expected)
{
    return scanner_fail(scanner, "bad JSON: expected %s%s; %s", expected,
                        peek(scanner) == SCANNER_END ? " before the end of the file" : "",
                        scanner->advice);
}

static inline void append_byte(struct builder *text, int byte)
{
    char value = (char)byte;
    if (text->length + 1 < text->capacity)
        text->text[text->length++] = value;
    else
        builder_append(text, &value, 1);
}

/* Appends the character whose first byte has been taken. */
static enum quench_status take_character(struct scanner *scanner, int first, struct builder *text)
{
    if (first < 0x80) {
        append_byte(text, first);
        return QUENCH_OK;
    }
    uint8_t bytes[4] = {(uint8_t)first};
    int count = 1;
    while (count < 4 && (peek(scanner) & 0xc0) == 0x80)
        bytes[count++] = (uint8_t)take(scanner);
    int32_t code;
    if (utf8proc_iterate(bytes, count, &code) != count || (peek(scanner) & 0xc0) == 0x80)
        return scanner_fail(scanner, "not valid UTF-8 at byte %lld: %s",
                            (long long)(scanner->at.offset - count), encoding_advice(scanner));
    builder_append(text, bytes, count);
    return QUENCH_OK;
}

static enum quench_status take_text(struct scanner *scanner, struct builder *text, int64_t limit,
                                    bool one_line)
{
    while (text->length < limit && !text->failed && peek(scanner) != SCANNER_END) {
        int byte = take(scanner);
        if (byte == '\r' && peek(scanner) == '\n')
            continue;
        TRY(take_character(scanner, byte, text));
        if (one_line && (byte == '\n' || byte == '\r'))
            break;
    }
    return text->failed ? FAIL_MEMORY(scanner->error) : scanner->input->status;
}

enum quench_status scanner_text(struct scanner *scanner, struct builder *text, int64_t limit)
{
    return take_text(scanner, text, limit, false);
}

enum quench_status scanner_line(struct scanner *scanner, struct builder *text, int64_t limit)
{
    return take_text(scanner, text, limit, true);
}

/* ---- Strings ---- */

/* Four hexadecimal digits, or -1. */
static int32_t take_code_unit(struct scanner *scanner)
{
    int32_t unit = 0;
    for (int i = 0; i < 4; i++) {
        int byte = peek(scanner), letter = byte | 0x20;
        if (byte >= '0' && byte <= '9')
            unit = unit * 16 + byte - '0';
        else if (letter >= 'a' && letter <= 'f')
            unit = unit * 16 + letter - 'a' + 10;
        else
            return -1;
        take(scanner);
    }
    return unit;
}

static enum quench_status take_code(struct scanner *scanner, struct builder *text)
{
    int32_t code = take_code_unit(scanner);
    if (code < 0)
        return fail_syntax(scanner, "four hexadecimal digits after \\u");
    if (code >= 0xd800 && code < 0xdc00 && scanner_has_bytes(scanner, "\\u")) {
        scanner->at.offset += 2;
        int32_t low = take_code_unit(scanner);
        if (low >= 0xdc00 && low < 0xe000)
            code = 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
    }
    if (code >= 0xd800 && code < 0xe000)
        return scanner_fail(scanner, "\\u%04x is half a character: remove it", (unsigned)code);
    uint8_t bytes[4];
    builder_append(text, bytes, utf8proc_encode_char(code, bytes));
    return QUENCH_OK;
}

static enum quench_status take_escape(struct scanner *scanner, struct builder *text)
{
    static const char names[] = "\"\\/bfnrtu", meanings[] = "\"\\/\b\f\n\r\t";
    int byte = peek(scanner);
    const char *name = byte > 0 ? strchr(names, byte) : NULL;
    if (!name)
        return fail_syntax(scanner, "an escape after the backslash");
    take(scanner);
    if (byte == 'u')
        return take_code(scanner, text);
    append_byte(text, meanings[name - names]);
    return QUENCH_OK;
}

enum quench_status scanner_string_part(struct scanner *scanner, struct builder *text, int64_t limit,
                                       bool *closed)
{
    *closed = false;
    while (!*closed && text->length < limit && !text->failed) {
        int byte = peek(scanner);
        if (byte == SCANNER_END || byte == '\n')
            return fail_syntax(scanner, "a closing quote");
        take(scanner);
        if (byte == '"')
            *closed = true;
        else
            TRY(byte == '\\' ? take_escape(scanner, text) : take_character(scanner, byte, text));
    }
    return text->failed ? FAIL_MEMORY(scanner->error) : QUENCH_OK;
}

enum quench_status scanner_string(struct scanner *scanner, struct builder *text)
{
    bool closed;
    TRY(scanner_expect(scanner, '"'));
    TRY(scanner_string_part(scanner, text, text->length + LONGEST_STRING, &closed));
    return closed ? QUENCH_OK : fail_syntax(scanner, "a name or token of under 16 KiB");
}

/* ---- Values ---- */

int scanner_look(struct scanner *scanner)
{
    int byte;
    while ((byte = peek(scanner)) == ' ' || byte == '\n' || byte == '\r' || byte == '\t')
        take(scanner);
    return byte;
}

enum quench_status scanner_expect(struct scanner *scanner, char byte)
{
    if (scanner_look(scanner) != byte)
        return fail_syntax(scanner, (char[]){'\'', byte, '\'', 0});
    take(scanner);
    return QUENCH_OK;
}

enum quench_status scanner_next(struct scanner *scanner, char bracket, int64_t index, bool *more)
{
    bool object = bracket == '{';
    if (index == 0)
        TRY(scanner_expect(scanner, bracket));
    int byte = scanner_look(scanner);
    *more = byte != (object ? '}' : ']');
    if (*more && index > 0 && byte != ',')
        return fail_syntax(scanner, object ? "',' or '}'" : "',' or ']'");
    if (*more && index > 0) {
        take(scanner);
        *more = scanner_look(scanner) != (object ? '}' : ']'); /* a comma may end the items */
    }
    if (!*more)
        take(scanner);
    if (!*more || !object)
        return QUENCH_OK;
    scanner->key.length = 0;
    TRY(scanner_string(scanner, &scanner->key));
    return scanner_expect(scanner, ':');
}

bool scanner_key_is(const struct scanner *scanner, const char *key)
{
    size_t length = strlen(key);
    return (size_t)scanner->key.length == length && memcmp(scanner->key.text, key, length) == 0;
}

enum quench_status scanner_each(struct scanner *scanner, char bracket, scanner_visit *visit,
                                void *context)
{
    for (int64_t index = 0;; index++) {
        bool more;
        TRY(scanner_next(scanner, bracket, index, &more));
        if (!more)
            return QUENCH_OK;
        TRY(visit(scanner, context));
    }
}

/* A number or a constant, as it is spelled. */
static void take_word(struct scanner *scanner, char word[static LONGEST_WORD])
{
    int length = 0;
    for (int byte = scanner_look(scanner); length < LONGEST_WORD - 1; byte = peek(scanner)) {
        bool letter = (byte | 0x20) >= 'a' && (byte | 0x20) <= 'z';
        if (!letter && (byte < '0' || byte > '9') && byte != '-' && byte != '+' && byte != '.')
            break;
        word[length++] = (char)take(scanner);
    }
    word[length] = 0;
}

enum quench_status scanner_id(struct scanner *scanner, int32_t *id)
{
    char word[LONGEST_WORD], *end;
    take_word(scanner, word);
    long long value = strtoll(word, &end, 10);
    if (!word[0])
        return fail_syntax(scanner, "a token id");
    if ((*end && strcmp(end, ".0") != 0) || end == word || value < 0 || value > INT32_MAX)
        return scanner_fail(scanner, "%.40s is not a token id: ids are whole numbers from 0", word);
    *id = (int32_t)value;
    return QUENCH_OK;
}

/* After the opening quote. */
static enum quench_status skip_string(struct scanner *scanner)
{
    for (bool closed = false; !closed;) {
        scanner->key.length = 0;
        TRY(scanner_string_part(scanner, &scanner->key, LONGEST_STRING, &closed));
    }
    return QUENCH_OK;
}

static enum quench_status take_known_word(struct scanner *scanner, char word[static LONGEST_WORD])
{
    static const char *const constants[] = {"true", "false", "null", "NaN", "Infinity"};
    take_word(scanner, word);
    const char *magnitude = word + (word[0] == '-');
    bool known = *magnitude >= '0' && *magnitude <= '9';
    for (int i = 0; i < COUNT_OF(constants) && !known; i++)
        known = strcmp(magnitude, constants[i]) == 0;
    return known ? QUENCH_OK : fail_syntax(scanner, "a value");
}

static enum quench_status skip_nested(struct scanner *scanner, void *context)
{
    int byte = scanner_look(scanner), depth = *(int *)context + 1;
    if (byte == '"') {
        take(scanner);
        return skip_string(scanner);
    }
    if (byte != '{' && byte != '[') {
        char word[LONGEST_WORD];
        return take_known_word(scanner, word);
    }
    if (depth > DEEPEST)
        return fail_syntax(scanner, "at most 200 levels of nesting");
    return scanner_each(scanner, (char)byte, skip_nested, &depth);
}

enum quench_status scanner_skip(struct scanner *scanner)
{
    return skip_nested(scanner, &(int){0});
}

/* ---- Trees ---- */

struct growth {
    int64_t *room;
    int depth;
    json_t *parent;
};

static enum quench_status grow(struct scanner *scanner, struct growth growth, json_t **tree);

static enum quench_status grow_item(struct scanner *scanner, void *context)
{
    struct growth *growth = context;
    bool member = json_is_object(growth->parent);
    struct builder key = {0};
    if (member) {
        *growth->room -= TREE_VALUE_BYTES + scanner->key.length;
        builder_append(&key, scanner->key.length ? scanner->key.text : "", scanner->key.length);
    }
    json_t *item = NULL;
    enum quench_status status =
        key.failed ? FAIL_MEMORY(scanner->error) : grow(scanner, *growth, &item);
    if (item &&
        (member ? json_object_setn_new_nocheck(growth->parent, key.text, (size_t)key.length, item)
                : json_array_append_new(growth->parent, item)))
        status = FAIL_MEMORY(scanner->error);
    free(key.text);
    return status;
}

static enum quench_status grow_string(struct scanner *scanner, int64_t *room, json_t **tree)
{
    struct builder text = {0};
    bool closed;
    take(scanner);
    enum quench_status status = scanner_string_part(scanner, &text, *room + 1, &closed);
    *room -= text.length;
    if (status == QUENCH_OK && !closed)
        status = skip_string(scanner);
    else if (status == QUENCH_OK)
        *tree = json_stringn_nocheck(text.length ? text.text : "", (size_t)text.length);
    free(text.text);
    return status;
}

static enum quench_status grow_word(struct scanner *scanner, json_t **tree)
{
    char word[LONGEST_WORD], *end;
    TRY(take_known_word(scanner, word));
    errno = 0;
    long long integer = strtoll(word, &end, 10);
    if (word[0] == 't' || word[0] == 'f') {
        *tree = json_boolean(word[0] == 't');
    } else if (!*end && !errno) {
        *tree = json_integer(integer);
    } else {
        double real = strtod(word, &end);
        if (*end && word[0] != 'n')
            return fail_syntax(scanner, "a number");
        *tree = *end || !isfinite(real) ? json_null() : json_real(real);
    }
    return QUENCH_OK;
}

static enum quench_status grow(struct scanner *scanner, struct growth growth, json_t **tree)
{
    int byte = scanner_look(scanner);
    bool nested = byte == '{' || byte == '[';
    *growth.room -= TREE_VALUE_BYTES + nested * TREE_OBJECT_BYTES;
    if (*growth.room < 0 || (nested && growth.depth == DEEPEST))
        return skip_nested(scanner, &growth.depth);
    if (!nested) {
        TRY(byte == '"' ? grow_string(scanner, growth.room, tree) : grow_word(scanner, tree));
        return *tree || *growth.room < 0 ? QUENCH_OK : FAIL_MEMORY(scanner->error);
    }
    growth.depth++;
    growth.parent = byte == '{' ? json_object() : json_array();
    enum quench_status status = growth.parent
                                    ? scanner_each(scanner, (char)byte, grow_item, &growth)
                                    : FAIL_MEMORY(scanner->error);
    if (status == QUENCH_OK && *growth.room >= 0)
        *tree = growth.parent;
    else
        json_decref(growth.parent);
    return status;
}

enum quench_status scanner_tree_within(struct scanner *scanner, int64_t *room, json_t **tree)
{
    *tree = NULL;
    return grow(scanner, (struct growth){.room = room}, tree);
}

enum quench_status scanner_tree(struct scanner *scanner, json_t **tree)
{
    TRY(scanner_tree_within(scanner, &(int64_t){LARGEST_TREE}, tree));
    return *tree ? QUENCH_OK : fail_syntax(scanner, "a setting of under 1 MiB");
}
