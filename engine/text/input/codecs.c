#include "engine/text/input/codecs.h"

#include <brotli/decode.h>
#include <snappy-c.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"

enum {
    BLOCK = 1 << 15,
    SNAPPY_BLOCK = 1 << 16,
    SNAPPY_HEADER = 5, /* the decoded length, as a varint */
    LARGEST_UNBROKEN_SNAPPY = 1 << 22,
    ZSTD_WINDOW_BITS = 23, /* 8 MiB, which levels up to 19 use */
};

static bool make_room(struct byte_stream *stream, struct block *block, int64_t count)
{
    if (!RESERVE(block->bytes, block->capacity, count + 1))
        input_lacks_memory(stream->input);
    return input_is_sound(stream->input);
}

/* Moves what waits in the block to `start`, and reads on until `count` bytes wait there. */
static bool top_up(struct byte_stream *stream, struct block *block, int64_t start, int64_t count)
{
    int64_t waiting = block->end - block->at;
    int64_t more = max64(min64(count - waiting, stream->end - stream->next), 0);
    if (!make_room(stream, block, start + waiting + more))
        return false;
    memmove(block->bytes + start, block->bytes + block->at, (size_t)waiting);
    block->at = start;
    block->end = start + waiting + more;
    stream->next += more;
    return input_read(stream->input, stream->next - more, block->bytes + start + waiting, more);
}

/* ---- gzip, zstd and Brotli ---- */

static void step_gzip(struct byte_stream *stream)
{
    z_stream *zlib = stream->library;
    if (!zlib) {
        zlib = stream->library = NEW(z_stream, 1);
        if (!zlib || inflateInit2(zlib, MAX_WBITS + 32) != Z_OK) { /* 32: either header */
            input_lacks_memory(stream->input);
            return;
        }
    }
    zlib->next_in = stream->packed.bytes + stream->packed.at;
    zlib->avail_in = (uInt)(stream->packed.end - stream->packed.at);
    zlib->next_out = stream->plain.bytes;
    zlib->avail_out = BLOCK;
    int outcome = inflate(zlib, Z_NO_FLUSH);
    stream->packed.at = stream->packed.end - zlib->avail_in;
    stream->plain.end = BLOCK - zlib->avail_out;
    stream->in_frame = outcome != Z_STREAM_END;
    if (outcome == Z_STREAM_END)
        inflateReset(zlib); /* another member may follow */
    else if (outcome == Z_MEM_ERROR)
        input_lacks_memory(stream->input);
    else if (outcome != Z_OK && outcome != Z_BUF_ERROR)
        input_damaged(stream->input, "bad gzip data");
}

static void step_zstd(struct byte_stream *stream)
{
    if (!stream->library) {
        stream->library = ZSTD_createDCtx();
        if (!stream->library) {
            input_lacks_memory(stream->input);
            return;
        }
        ZSTD_DCtx_setParameter(stream->library, ZSTD_d_windowLogMax, ZSTD_WINDOW_BITS);
    }
    struct block *packed = &stream->packed;
    ZSTD_inBuffer in = {packed->bytes, (size_t)packed->end, (size_t)packed->at};
    ZSTD_outBuffer out = {stream->plain.bytes, BLOCK, 0};
    size_t outcome = ZSTD_decompressStream(stream->library, &out, &in);
    packed->at = (int64_t)in.pos;
    stream->plain.end = (int64_t)out.pos;
    stream->in_frame = outcome != 0;
    if (ZSTD_getErrorCode(outcome) == ZSTD_error_frameParameter_windowTooLarge)
        input_refuse(stream->input, "needs a zstd window of over 8 MiB: unpack it, or compress it "
                                    "at level 19 or less");
    else if (ZSTD_getErrorCode(outcome) == ZSTD_error_memory_allocation)
        input_lacks_memory(stream->input);
    else if (ZSTD_isError(outcome))
        input_damaged(stream->input, "bad zstd data");
}

static void step_brotli(struct byte_stream *stream)
{
    if (!stream->library && !(stream->library = BrotliDecoderCreateInstance(NULL, NULL, NULL))) {
        input_lacks_memory(stream->input);
        return;
    }
    struct block *packed = &stream->packed;
    size_t left = (size_t)(packed->end - packed->at), room = BLOCK;
    BrotliDecoderResult outcome = BrotliDecoderDecompressStream(
        stream->library, &left, &(const uint8_t *){packed->bytes + packed->at}, &room,
        &(uint8_t *){stream->plain.bytes}, NULL);
    packed->at = packed->end - (int64_t)left;
    stream->plain.end = BLOCK - (int64_t)room;
    stream->in_frame = outcome != BROTLI_DECODER_RESULT_SUCCESS;
    if (outcome == BROTLI_DECODER_RESULT_ERROR || (!stream->in_frame && left > 0))
        input_damaged(stream->input, "bad Brotli data");
}

static void decode_frames(struct byte_stream *stream, void (*step)(struct byte_stream *stream))
{
    struct block *packed = &stream->packed;
    while (stream->plain.end == 0 && make_room(stream, &stream->plain, BLOCK)) {
        if (packed->at == packed->end && !top_up(stream, packed, 0, BLOCK))
            return;
        bool drained = packed->at == packed->end;
        if (drained && !stream->in_frame)
            return;
        step(stream);
        if (drained && stream->in_frame && stream->plain.end == 0)
            input_damaged(stream->input, "the compressed data ends too soon");
    }
}

/* ---- snappy ----
 *
 * Its library decodes only whole buffers, and a Parquet page may have hundreds of MiB. But its
 * encoder works in independent blocks of 64 KiB, so each can be handed over with its own header.
 */

/* The length of the elements that decode to `count` bytes, or -1 if none end there. */
static int64_t snappy_extent(const uint8_t *bytes, int64_t length, int64_t count)
{
    static const int copy_sizes[] = {0, 2, 3, 5};
    int64_t at = 0;
    while (count > 0 && at < length) {
        int kind = bytes[at] & 3, code = bytes[at] >> 2;
        if (kind > 0) {
            count -= kind == 1 ? 4 + (code & 7) : 1 + code;
            at += copy_sizes[kind];
            continue;
        }
        int extra = code < 60 ? 0 : code - 59;
        int64_t literal = extra ? 0 : code;
        if (at + 1 + extra > length)
            return -1;
        memcpy(&literal, bytes + at + 1, (size_t)extra);
        count -= literal + 1;
        at += 1 + extra + literal + 1;
    }
    return count == 0 && at <= length ? at : -1;
}

static bool decode_snappy_block(struct byte_stream *stream, int64_t count)
{
    struct block *packed = &stream->packed;
    int64_t most = (int64_t)snappy_max_compressed_length((size_t)count);
    if (!top_up(stream, packed, SNAPPY_HEADER, most) || !make_room(stream, &stream->plain, count))
        return false;
    int64_t extent = snappy_extent(packed->bytes + packed->at, packed->end - packed->at, count);
    for (int i = 0; i < SNAPPY_HEADER; i++)
        packed->bytes[i] = (uint8_t)((count >> 7 * i & 0x7f) | (i + 1 < SNAPPY_HEADER) << 7);
    size_t length = (size_t)count;
    if (extent < 0 ||
        snappy_uncompress((const char *)packed->bytes, (size_t)(SNAPPY_HEADER + extent),
                          (char *)stream->plain.bytes, &length) != SNAPPY_OK)
        return false;
    packed->at += extent;
    stream->plain.end = count;
    return true;
}

static void start_snappy(struct byte_stream *stream)
{
    struct block *packed = &stream->packed;
    stream->next = stream->first;
    stream->promised = packed->at = packed->end = 0;
    stream->in_frame = true;
    bool more = top_up(stream, packed, 0, SNAPPY_HEADER);
    for (; more && packed->at < packed->end; packed->at++) {
        stream->promised |= (int64_t)(packed->bytes[packed->at] & 0x7f) << 7 * packed->at;
        more = packed->bytes[packed->at] >= 0x80;
    }
}

static void decode_snappy(struct byte_stream *stream)
{
    if (!stream->in_frame)
        start_snappy(stream);
    int64_t count = min64(stream->promised - stream->decoded, SNAPPY_BLOCK);
    if (count <= 0 || decode_snappy_block(stream, count))
        return;
    if (stream->promised > LARGEST_UNBROKEN_SNAPPY) {
        input_refuse(stream->input, "is damaged, or has a snappy page of over 4 MiB that is not in "
                                    "blocks: write it again with pyarrow");
        return;
    }
    start_snappy(stream);
    if (stream->promised > stream->decoded && stream->promised <= LARGEST_UNBROKEN_SNAPPY &&
        decode_snappy_block(stream, stream->promised))
        stream->plain.at = stream->decoded;
    else
        input_damaged(stream->input, "bad snappy data");
}

/* ---- LZ4 ----
 *
 * Its library decodes only whole blocks, and a Parquet page is one. A block is a series of a token,
 * literals, and a match in the last 64 KiB; the last has no match. Hadoop wraps blocks in frames:
 * the decoded size, then blocks, each led by its own size.
 */

struct lz4 {
    int64_t block_left, frame_left, literals, match, offset, made;
    int token; /* -1 once its match has been read */
    bool framed;
    uint8_t window[1 << 16];
};

static int64_t take_packed(struct byte_stream *stream, int size)
{
    struct block *packed = &stream->packed;
    int64_t number = 0; /* big-endian */
    ((struct lz4 *)stream->library)->block_left -= size;
    for (int i = 0; i < size; i++) {
        if (packed->at == packed->end && top_up(stream, packed, 0, BLOCK) && !packed->end)
            input_damaged(stream->input, "the compressed data ends too soon");
        number = input_is_sound(stream->input) ? number << 8 | packed->bytes[packed->at++] : 0;
    }
    return number;
}

/* The four bits of a length go on in bytes, for as long as all their bits are set. */
static int64_t take_length(struct byte_stream *stream, int64_t length)
{
    for (int64_t more = length == 15 ? 255 : 0; more == 255; length += more)
        more = take_packed(stream, 1);
    return length;
}

/* False at the end. */
static bool step_lz4(struct byte_stream *stream, struct lz4 *lz4)
{
    if (lz4->block_left <= 0) {
        if (!lz4->framed ||
            (stream->packed.at == stream->packed.end && stream->next == stream->end))
            return false;
        lz4->frame_left = lz4->frame_left > 0 ? lz4->frame_left : take_packed(stream, 4);
        int64_t size = take_packed(stream, 4);
        lz4->block_left = size;
        lz4->token = -1;
    } else if (lz4->token < 0) {
        lz4->token = (int)take_packed(stream, 1);
        lz4->literals = take_length(stream, lz4->token >> 4);
    } else {
        lz4->offset = __builtin_bswap16((uint16_t)take_packed(stream, 2));
        lz4->match = 4 + take_length(stream, lz4->token & 15);
        lz4->token = -1;
        if (lz4->offset == 0 || lz4->offset > lz4->made)
            input_damaged(stream->input, "bad LZ4 data");
    }
    return true;
}

static void decode_lz4(struct byte_stream *stream)
{
    struct block *plain = &stream->plain, *packed = &stream->packed;
    struct lz4 *lz4 = stream->library;
    if (!lz4 && top_up(stream, packed, 0, BLOCK) && (lz4 = stream->library = NEW(struct lz4, 1))) {
        /* A bare block starts with literals, and so with a byte of 16 or more. */
        lz4->framed = packed->end > 8 && packed->bytes[0] < 16;
        lz4->block_left = lz4->framed ? 0 : stream->end - stream->first;
        lz4->token = -1;
    }
    if (!lz4)
        input_lacks_memory(stream->input);
    if (!make_room(stream, plain, BLOCK) || !lz4)
        return;
    while (plain->end < BLOCK && input_is_sound(stream->input)) {
        if (lz4->literals + lz4->match == 0) {
            if (!step_lz4(stream, lz4))
                return;
            continue;
        }
        uint8_t byte = lz4->literals ? (uint8_t)take_packed(stream, 1)
                                     : lz4->window[(uint16_t)(lz4->made - lz4->offset)];
        --*(lz4->literals ? &lz4->literals : &lz4->match);
        lz4->frame_left--;
        plain->bytes[plain->end++] = lz4->window[(uint16_t)lz4->made++] = byte;
    }
}

/* ---- Any ---- */

void codec_decode(struct byte_stream *stream)
{
    if (stream->codec == CODEC_NONE)
        top_up(stream, &stream->plain, 0, BLOCK);
    else if (stream->codec == CODEC_SNAPPY)
        decode_snappy(stream);
    else if (stream->codec == CODEC_LZ4)
        decode_lz4(stream);
    else
        decode_frames(stream, stream->codec == CODEC_GZIP   ? step_gzip
                              : stream->codec == CODEC_ZSTD ? step_zstd
                                                            : step_brotli);
}

void codec_release(struct byte_stream *stream)
{
    if (stream->library && stream->codec == CODEC_GZIP)
        inflateEnd(stream->library);
    if (stream->codec == CODEC_ZSTD)
        ZSTD_freeDCtx(stream->library);
    else if (stream->codec == CODEC_BROTLI)
        BrotliDecoderDestroyInstance(stream->library);
    else
        free(stream->library);
    stream->library = NULL;
}

enum codec codec_of_file(struct input *input)
{
    return input_starts_with(input, "\x1f\x8b", 2)           ? CODEC_GZIP
           : input_starts_with(input, "\x28\xb5\x2f\xfd", 4) ? CODEC_ZSTD
                                                             : CODEC_NONE;
}
