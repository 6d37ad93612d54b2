#include "engine/text/parquet/integers.h"

#include "engine/base/numbers.h"

/* Lowest first. */
static uint64_t take_bits(struct byte_stream *stream, struct bits *bits, int width)
{
    uint64_t number = 0;
    for (int done = 0, part; done < width; done += part) {
        if (bits->count == 0)
            *bits = (struct bits){(unsigned)byte_stream_number(stream, 1), 8};
        part = (int)min64(min64(bits->count, 8), width - done);
        number |= (uint64_t)(bits->byte & ((1U << part) - 1)) << done;
        *bits = (struct bits){bits->byte >> part, bits->count - part};
    }
    return number;
}

void runs_start(struct runs *runs, int width)
{
    *runs = (struct runs){runs->stream, width, .packed = true};
}

/* A run starts with its length, above a bit that says whether it packs groups of eight. */
uint64_t runs_next(struct runs *runs)
{
    if (runs->left == 0) {
        uint64_t header = byte_stream_varint(&runs->stream);
        runs->packed = header & 1;
        runs->left = (header >> 1) * (runs->packed ? 8 : 1);
        runs->repeated =
            runs->packed ? 0 : byte_stream_number(&runs->stream, (runs->width + 7) / 8);
        if (runs->left == 0) {
            input_damaged(runs->stream.input, "a run of values is empty");
            return 0;
        }
    }
    runs->left--;
    return runs->packed ? take_bits(&runs->stream, &runs->bits, runs->width) : runs->repeated;
}

/* The sign is in the lowest bit. */
static uint64_t take_signed(struct byte_stream *stream)
{
    uint64_t zigzag = byte_stream_varint(stream);
    return zigzag >> 1 ^ -(zigzag & 1);
}

void deltas_start(struct deltas *deltas, struct byte_stream *stream)
{
    uint64_t size = byte_stream_varint(stream), parts = byte_stream_varint(stream);
    uint64_t count = byte_stream_varint(stream);
    *deltas = (struct deltas){stream, .value = take_signed(stream)};
    if (parts < 1 || parts > MOST_MINIBLOCKS || size < parts || size % (8 * parts) ||
        (size | count) > INT32_MAX) {
        input_damaged(stream->input, "bad delta encoding");
        return;
    }
    deltas->left = (int64_t)count;
    deltas->miniblock_count = (int64_t)parts;
    deltas->miniblock = deltas->miniblock_count - 1;
    deltas->taken = deltas->miniblock_size = (int64_t)(size / parts);
}

uint64_t deltas_next(struct deltas *deltas)
{
    struct byte_stream *stream = deltas->stream;
    if (deltas->left-- <= 0)
        input_damaged(stream->input, "a page has too few values");
    if (!deltas->started || !input_is_sound(stream->input)) {
        deltas->started = true;
        return deltas->value;
    }
    if (deltas->taken == deltas->miniblock_size) {
        deltas->taken = 0;
        deltas->miniblock = (deltas->miniblock + 1) % deltas->miniblock_count;
        if (deltas->miniblock == 0) {
            deltas->least = take_signed(stream);
            byte_stream_read(stream, deltas->widths, deltas->miniblock_count);
        }
    }
    deltas->taken++;
    int width = deltas->widths[deltas->miniblock];
    if (width > 64)
        input_damaged(stream->input, "bad delta encoding");
    return deltas->value += deltas->least + take_bits(stream, &deltas->bits, (int)min64(width, 64));
}

void deltas_finish(struct deltas *deltas)
{
    int64_t bits = (deltas->miniblock_size - deltas->taken) * deltas->widths[deltas->miniblock];
    byte_stream_read(deltas->stream, NULL, bits / 8);
}
