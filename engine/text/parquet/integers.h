/* Parquet's two packings of integers. Failures are those of the stream's input. */
#ifndef QUENCH_TEXT_PARQUET_INTEGERS_H
#define QUENCH_TEXT_PARQUET_INTEGERS_H

#include "engine/text/input/stream.h"

/* What is left of the last byte that was read. */
struct bits {
    unsigned byte;
    int count;
};

/* The RLE hybrid: small numbers, in runs that either repeat one or pack several. */
struct runs {
    struct byte_stream stream;
    int width;
    uint64_t left, repeated;
    bool packed;
    struct bits bits;
};

/* Stands in a packed run of length 0. */
void runs_start(struct runs *runs, int width);
uint64_t runs_next(struct runs *runs);

enum { MOST_MINIBLOCKS = 256 };

/* DELTA_BINARY_PACKED: the first value, then differences in blocks of bit-packed miniblocks. */
struct deltas {
    struct byte_stream *stream;
    int64_t left;
    int64_t miniblock_count, miniblock_size, miniblock, taken; /* of that miniblock */
    uint64_t value, least; /* the least difference of the block */
    bool started;
    uint8_t widths[MOST_MINIBLOCKS];
    struct bits bits;
};

void deltas_start(struct deltas *deltas, struct byte_stream *stream);
uint64_t deltas_next(struct deltas *deltas);
/* After the last value, skips the padding of its miniblock. */
void deltas_finish(struct deltas *deltas);

#endif
