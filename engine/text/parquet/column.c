#include "engine/text/parquet/column.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/parquet/thrift.h"

#define REWRITE "write it again with pyarrow's defaults"

/* Field ids and values, from parquet.thrift. */
enum {
    PAGE_KIND = 1,
    PAGE_SIZE,
    PAGE_STORED_SIZE,
    PAGE_DATA = 5,
    PAGE_DICTIONARY = 7,
    PAGE_DATA_2
};
enum { DATA_COUNT = 1, DATA_ENCODING, DATA_DEFINITION_ENCODING, DATA_REPETITION_ENCODING };
enum { DATA_2_ENCODING = 4, DATA_2_DEFINITION_SIZE, DATA_2_REPETITION_SIZE, DATA_2_COMPRESSED };
enum { KIND_DATA = 0, KIND_DICTIONARY = 2, KIND_DATA_2 = 3 };
enum { PLAIN, PLAIN_DICTIONARY = 2, RLE, DELTA = 5, DELTA_LENGTH, DELTA_PREFIX, RLE_DICTIONARY };
enum { BYTE_STREAM_SPLIT = 9 };

struct page {
    int64_t kind, first, size, stored_size, count;
    int64_t encoding, definition_encoding, repetition_encoding;
    int64_t definition_size,
        repetition_size; /* version 2 keeps its levels uncompressed, in front */
    bool compressed;
};

/* ---- Pages ---- */

static void read_page_details(struct thrift at, bool second, struct page *page)
{
    while (thrift_next(&at)) {
        if (at.id == DATA_COUNT)
            page->count = thrift_count(&at);
        else if (at.id == (second ? DATA_2_ENCODING : DATA_ENCODING))
            page->encoding = thrift_count(&at);
        else if (second && at.id == DATA_2_DEFINITION_SIZE)
            page->definition_size = thrift_count(&at);
        else if (second && at.id == DATA_2_REPETITION_SIZE)
            page->repetition_size = thrift_count(&at);
        else if (second && at.id == DATA_2_COMPRESSED)
            page->compressed = thrift_boolean(&at);
        else if (page->kind == KIND_DATA && at.id == DATA_DEFINITION_ENCODING)
            page->definition_encoding = thrift_count(&at);
        else if (page->kind == KIND_DATA && at.id == DATA_REPETITION_ENCODING)
            page->repetition_encoding = thrift_count(&at);
    }
}

static struct page read_page_header(struct parquet_column *column)
{
    const struct chunk *chunk = &column->field->chunk;
    struct byte_stream *stream = &column->values.stream;
    struct page page = {.definition_encoding = RLE, .repetition_encoding = RLE, .compressed = true};
    int64_t left = chunk->size - (column->next_page - chunk->first);
    byte_stream_open(stream, column->input, column->next_page, left, CODEC_NONE);
    for (struct thrift at = {.stream = stream}; thrift_next(&at);) {
        if (at.id == PAGE_KIND)
            page.kind = thrift_count(&at);
        else if (at.id == PAGE_SIZE)
            page.size = thrift_count(&at);
        else if (at.id == PAGE_STORED_SIZE)
            page.stored_size = thrift_count(&at);
        else if (at.id == PAGE_DATA || at.id == PAGE_DICTIONARY || at.id == PAGE_DATA_2)
            read_page_details(thrift_struct(&at), at.id == PAGE_DATA_2, &page);
    }
    if ((page.size | page.stored_size | page.count | page.definition_size | page.repetition_size) >
        INT32_MAX)
        input_damaged(column->input, "a page is over 2 GiB");
    if (!input_is_sound(column->input))
        return (struct page){0};
    page.first = column->next_page + byte_stream_position(stream);
    column->next_page = page.first + page.stored_size;
    return page;
}

static enum codec codec_of(struct parquet_column *column)
{
    static const int codecs[] = {CODEC_NONE,   CODEC_SNAPPY, CODEC_GZIP, -1 /* LZO */,
                                 CODEC_BROTLI, CODEC_LZ4,    CODEC_ZSTD, CODEC_LZ4};
    int64_t number = column->field->chunk.codec;
    if (number < COUNT_OF(codecs) && codecs[number] >= 0)
        return (enum codec)codecs[number];
    input_refuse(column->input, "is compressed with LZO or an unknown codec: " REWRITE);
    return CODEC_NONE;
}

static void refuse_encoding(struct parquet_column *column, int64_t encoding)
{
    input_refuse(column->input, "has '%s' in encoding %lld, which is not supported: " REWRITE,
                 column->field->name, (long long)encoding);
}

/* Pays for a buffer that grows from `held` to `size` bytes, and gives whether to go on. */
static bool afford(struct parquet_column *column, int64_t held, int64_t size)
{
    *column->room -= max64(size - held, 0);
    if (*column->room < 0)
        input_refuse(column->input, "is damaged, or has a page that needs %s of memory: " REWRITE,
                     quench_format_size(size).text);
    return input_is_sound(column->input);
}

/* Bytes of a value; 0 for a string. */
static int value_width(const struct schema_field *field)
{
    bool narrow = field->type == PHYSICAL_INT32 || field->type == PHYSICAL_FLOAT;
    return field->type == PHYSICAL_BYTES ? 0 : narrow ? 4 : 8;
}

/* A size of -1 is in the page. Levels are copied, since the values that follow are read with them.
 */
static void open_levels(struct parquet_column *column, struct runs *levels, int highest,
                        int64_t encoding, int64_t size)
{
    struct byte_stream *page = &column->values.stream;
    if (highest > 0 && encoding != RLE)
        refuse_encoding(column, encoding);
    if (size < 0)
        size = highest > 0 ? (int64_t)byte_stream_number(page, 4) : 0;
    byte_stream_open_part(&levels->stream, page,
                          afford(column, levels->stream.plain.capacity, size) ? size : 0);
    runs_start(levels, highest > 0 ? 32 - __builtin_clz((unsigned)highest) : 0);
}

/* Grows a buffer to `size` bytes. */
static bool reserve(struct parquet_column *column, struct block *block, int64_t size)
{
    if (afford(column, block->end, size) && !RESERVE(block->bytes, block->capacity, size + 1))
        input_lacks_memory(column->input);
    block->end = max64(block->end, size);
    return input_is_sound(column->input);
}

/* The lengths of a page's strings, or of their shared prefixes, all come before their bytes. */
static void read_lengths(struct parquet_column *column, struct block *lengths)
{
    deltas_start(&column->deltas, &column->values.stream);
    int64_t count = column->deltas.left;
    if (!reserve(column, lengths, 4 * count))
        return;
    for (int64_t i = 0; i < count; i++)
        ((uint32_t *)lengths->bytes)[i] = (uint32_t)deltas_next(&column->deltas);
    deltas_finish(&column->deltas);
    column->value_count = min64(column->value_count, count);
}

/* `size` is that of the decoded values. */
static void open_values(struct parquet_column *column, int64_t size)
{
    struct byte_stream *stream = &column->values.stream;
    int64_t encoding = column->encoding, width = value_width(column->field);
    bool is_boolean = column->field->type == PHYSICAL_BOOLEAN;
    column->value_index = column->held = 0;
    column->value_count = INT64_MAX;
    if (is_boolean && (encoding == PLAIN || encoding == RLE)) {
        runs_start(&column->values, 1);
        byte_stream_take(stream, NULL, encoding == RLE ? 4 : 0); /* their size */
        if (encoding == PLAIN)                                   /* one run of packed bits */
            column->values.left = UINT64_MAX;
    } else if (encoding == RLE_DICTIONARY && !is_boolean) {
        uint8_t bits = 0;
        byte_stream_take(stream, &bits, 1); /* a page of nulls may lack it */
        if (bits > 32)
            input_damaged(column->input, "a dictionary's indices are too wide");
        runs_start(&column->values, (int)min64(bits, 32));
    } else if (encoding == DELTA && width && !is_boolean) {
        deltas_start(&column->deltas, stream);
    } else if ((encoding == DELTA_LENGTH || encoding == DELTA_PREFIX) && !width) {
        if (encoding == DELTA_PREFIX)
            read_lengths(column, &column->prefixes);
        read_lengths(column, &column->lengths);
    } else if (encoding == BYTE_STREAM_SPLIT && width && !is_boolean && size >= 0) {
        column->value_count = size / width;
        if (reserve(column, &column->string, size))
            byte_stream_read(stream, column->string.bytes, size);
    } else if (encoding != PLAIN) {
        refuse_encoding(column, encoding);
    }
}

static void open_data(struct parquet_column *column, const struct page *page)
{
    const struct schema_field *field = column->field;
    struct byte_stream *stream = &column->values.stream;
    bool second = page->kind == KIND_DATA_2;
    int64_t levels = page->repetition_size + page->definition_size;
    enum codec codec = page->compressed ? codec_of(column) : CODEC_NONE;
    byte_stream_open(stream, column->input, page->first, page->stored_size,
                     second ? CODEC_NONE : codec);
    open_levels(column, &column->repetitions, field->repetition, page->repetition_encoding,
                second ? page->repetition_size : -1);
    open_levels(column, &column->definitions, field->definition, page->definition_encoding,
                second ? page->definition_size : -1);
    if (second)
        byte_stream_open(stream, column->input, page->first + levels, page->stored_size - levels,
                         codec);
    column->page_entries_left = page->count;
    column->encoding = page->encoding == PLAIN_DICTIONARY ? RLE_DICTIONARY : page->encoding;
    open_values(column, page->size - (second ? levels : byte_stream_position(stream)));
}

static void next_page(struct parquet_column *column)
{
    struct page page = read_page_header(column);
    struct byte_stream *stream = &column->values.stream;
    if (page.kind == KIND_DATA || page.kind == KIND_DATA_2) {
        open_data(column, &page);
    } else if (page.kind == KIND_DICTIONARY) {
        if (column->dictionary.count > 0)
            input_damaged(column->input, "a column has two dictionaries");
        if (page.encoding != PLAIN && page.encoding != PLAIN_DICTIONARY)
            refuse_encoding(column, page.encoding);
        byte_stream_open(stream, column->input, page.first, page.stored_size, codec_of(column));
        dictionary_free(&column->dictionary);
        dictionary_load(&column->dictionary, stream, page.size, page.count,
                        value_width(column->field), column->room);
    }
}

/* ---- Entries ---- */

static int next_level(struct runs *levels, int highest)
{
    uint64_t level = highest > 0 ? runs_next(levels) : 0;
    if (level > (uint64_t)highest)
        input_damaged(levels->stream.input, "a level is out of range");
    return (int)level;
}

void column_advance(struct parquet_column *column)
{
    if (column->ended)
        input_damaged(column->input, "a column has too few values");
    while (column->entries_left > 0 && !column->page_entries_left && input_is_sound(column->input))
        next_page(column);
    column->ended = column->entries_left == 0 || !input_is_sound(column->input);
    column->repetition = column->definition = 0;
    if (column->ended)
        return;
    column->entries_left--;
    column->page_entries_left--;
    column->repetition = next_level(&column->repetitions, column->field->repetition);
    column->definition = next_level(&column->definitions, column->field->definition);
}

void column_open(struct parquet_column *column, struct input *input,
                 const struct schema_field *field, int64_t *room)
{
    *column = (struct parquet_column){.input = input,
                                      .field = field,
                                      .room = room,
                                      .next_page = field->chunk.first,
                                      .entries_left = field->chunk.value_count,
                                      .values.stream.input = input,
                                      .dictionary.input = input};
    column_advance(column);
}

void column_close(struct parquet_column *column)
{
    byte_stream_close(&column->repetitions.stream);
    byte_stream_close(&column->definitions.stream);
    byte_stream_close(&column->values.stream);
    dictionary_free(&column->dictionary);
    free(column->prefixes.bytes);
    free(column->lengths.bytes);
    free(column->string.bytes);
}

/* ---- Values ---- */

void column_bytes(struct parquet_column *column, void *bytes, int64_t count)
{
    int64_t place = column->place;
    column->place += count;
    if (column->encoding == RLE_DICTIONARY) {
        if (bytes)
            dictionary_read(&column->dictionary, place, bytes, count);
        return;
    }
    int64_t held = column->encoding == DELTA_PREFIX ? min64(column->held - place, count) : 0;
    if (held > 0 && bytes)
        memcpy(bytes, column->string.bytes + place, (size_t)held);
    held = max64(held, 0);
    byte_stream_read(&column->values.stream, bytes ? (uint8_t *)bytes + held : NULL, count - held);
}

/* Steps to a value of a page that was read ahead, and gives whether it is there. */
static bool next_index(struct parquet_column *column, int64_t *index)
{
    *index = column->value_index++;
    if (*index >= column->value_count)
        input_damaged(column->input, "a page has too few values");
    return input_is_sound(column->input);
}

union value {
    int32_t narrow;
    int64_t wide;
    uint32_t length;
    float single;
    double real;
    uint8_t bytes[8];
};

static union value next_value(struct parquet_column *column, int width)
{
    union value value = {.wide = 0};
    int64_t index;
    if (column->encoding == DELTA) {
        value.wide = (int64_t)deltas_next(&column->deltas);
    } else if (column->encoding == BYTE_STREAM_SPLIT) { /* all first bytes, then all second ones */
        for (int i = next_index(column, &index) ? 0 : width; i < width; i++)
            value.bytes[i] = column->string.bytes[i * column->value_count + index];
    } else {
        if (column->encoding == RLE_DICTIONARY)
            column->place = dictionary_find(&column->dictionary, runs_next(&column->values));
        column_bytes(column, &value, width);
    }
    return value;
}

int64_t column_integer(struct parquet_column *column)
{
    if (column->field->type == PHYSICAL_BOOLEAN)
        return (int64_t)runs_next(&column->values);
    union value value = next_value(column, value_width(column->field));
    return column->field->type == PHYSICAL_INT32 ? value.narrow : value.wide;
}

double column_real(struct parquet_column *column)
{
    union value value = next_value(column, value_width(column->field));
    return column->field->type == PHYSICAL_FLOAT ? value.single : value.real;
}

int64_t column_string_length(struct parquet_column *column)
{
    int64_t index;
    if (column->encoding != DELTA_LENGTH && column->encoding != DELTA_PREFIX)
        return next_value(column, sizeof(uint32_t)).length;
    if (!next_index(column, &index))
        return 0;
    int64_t length = ((uint32_t *)column->lengths.bytes)[index];
    if (column->encoding == DELTA_LENGTH)
        return length;
    /* Only as much of a string is held as it shares with the one before or after it. */
    const uint32_t *prefixes = (uint32_t *)column->prefixes.bytes;
    int64_t prefix = prefixes[index],
            next = index + 1 < column->value_count ? prefixes[index + 1] : 0;
    int64_t held = max64(prefix, next);
    if ((index == 0 && prefix > 0) || next > prefix + length)
        input_damaged(column->input, "a prefix is longer than its string");
    if (!reserve(column, &column->string, held))
        return 0;
    byte_stream_read(&column->values.stream, column->string.bytes + prefix, held - prefix);
    column->held = held;
    column->place = 0;
    return prefix + length;
}
