/* A stretch of an input, read in order and decoded on the way, in memory that does not grow. */
#ifndef QUENCH_TEXT_INPUT_STREAM_H
#define QUENCH_TEXT_INPUT_STREAM_H

#include "engine/text/input/input.h"

enum codec {
    CODEC_NONE,
    CODEC_SNAPPY,
    CODEC_GZIP,
    CODEC_ZSTD,
    CODEC_BROTLI,
    CODEC_LZ4,
};

struct block {
    uint8_t *bytes;
    int64_t at, end, capacity;
};

/* {0} is a closed stream. Failures are the input's. */
struct byte_stream {
    struct input *input;
    enum codec codec;
    int64_t first, next, end; /* in the input */
    struct block packed, plain;
    int64_t decoded;  /* up to the end of `plain` */
    int64_t promised; /* by snappy's header */
    bool in_frame;
    void *library;
};

/* The stream may be open already, and then keeps its buffers. */
void byte_stream_open(struct byte_stream *stream, struct input *input, int64_t first, int64_t count,
                      enum codec codec);
/* Opens it over the next `count` bytes of another stream, which are copied. */
void byte_stream_open_part(struct byte_stream *stream, struct byte_stream *whole, int64_t count);
void byte_stream_close(struct byte_stream *stream);

/* Up to `count` bytes, and fewer only at the end. With NULL they are skipped. */
int64_t byte_stream_take(struct byte_stream *stream, void *bytes, int64_t count);
/* All of them; otherwise the input is damaged, and they are zeros. */
void byte_stream_read(struct byte_stream *stream, void *bytes, int64_t count);
/* Little-endian, of 0 to 8 bytes. */
uint64_t byte_stream_number(struct byte_stream *stream, int size);
/* Seven bits to a byte, lowest first. */
uint64_t byte_stream_varint(struct byte_stream *stream);

/* Decoded bytes taken so far. */
static inline int64_t byte_stream_position(const struct byte_stream *stream)
{
    return stream->decoded - (stream->plain.end - stream->plain.at);
}

#endif
