#include "engine/formats/hqq/slabs.h"

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "kernels/grid_arithmetic.h"

/* LANES is the fixed length of the loops that the compiler is to vectorise. It divides CHUNK. */
enum { CHUNK = 32 * 1024, LANES = 32 };

struct chunk {
    union {
        uint8_t bytes[CHUNK];
        uint32_t words[CHUNK];
    };
    uint8_t codes[CHUNK];
    float scales[CHUNK], zeros[CHUNK];
};

/* Consecutive weights within one slab. */
struct stretch {
    int64_t count;
    int64_t offset, bytes; /* in the file */
    bool wide, leading;    /* its words have 32 bits; it lies in the first slab */
    int shift;
};

struct slabs slabs_of(const struct slab_matrix *matrix)
{
    bool wide = matrix->bits == 3;
    int count = (wide ? 32 : 8) / matrix->bits;
    int64_t rows = matrix->strided ? matrix->group_size : matrix->groups;
    return (struct slabs){.count = count,
                          .rows = divide_up(rows, count),
                          .columns = matrix->strided ? matrix->groups : matrix->group_size,
                          .word_bytes = wide ? 4 : 1,
                          .whole = wide || rows % count == 0};
}

static struct stretch stretch_at(const struct slab_matrix *matrix, int64_t first, int64_t most)
{
    struct slabs slabs = slabs_of(matrix);
    int64_t size = slabs.rows * slabs.columns, slab = first / size, within = first % size;
    int64_t count = min64(min64(most, CHUNK), size - within);
    return (struct stretch){.count = count,
                            .offset = matrix->codes.offset + within * slabs.word_bytes,
                            .bytes = count * slabs.word_bytes,
                            .wide = slabs.word_bytes > 1,
                            .leading = slab == 0,
                            .shift = (slabs.count - 1 - (int)slab) * matrix->bits};
}

/* ---- Writing ---- */

static void overlay(struct chunk *chunk, struct stretch stretch, int bits)
{
    uint32_t kept = stretch.leading ? 0 : ~(((1U << bits) - 1) << stretch.shift);
    for (int64_t k = 0; stretch.wide && k < stretch.count; k += LANES)
        for (int i = 0; i < LANES; i++)
            chunk->words[k + i] = (chunk->words[k + i] & kept) | (uint32_t)chunk->codes[k + i]
                                                                     << stretch.shift;
    for (int64_t k = 0; !stretch.wide && k < stretch.count; k += LANES)
        for (int i = 0; i < LANES; i++)
            chunk->bytes[k + i] =
                (uint8_t)((chunk->bytes[k + i] & kept) | chunk->codes[k + i] << stretch.shift);
}

/* The codes of `count` weights from `first` on, which lie `stride` apart in `codes`. */
static enum quench_status write_codes(const struct slab_matrix *matrix, struct chunk *chunk,
                                      int64_t first, int64_t count, const uint8_t *codes,
                                      int64_t stride, struct quench_error *error)
{
    const struct file *file = matrix->codes.file;
    for (int64_t done = 0; done < count;) {
        struct stretch stretch = stretch_at(matrix, first + done, count - done);
        if (stride == 1)
            memcpy(chunk->codes, codes + done, (size_t)stretch.count);
        else
            for (int64_t k = 0; k < stretch.count; k++)
                chunk->codes[k] = codes[(done + k) * stride];
        if (!stretch.leading)
            TRY(file_read(file, stretch.offset, chunk->words, stretch.bytes, error));
        overlay(chunk, stretch, matrix->bits);
        TRY(file_write(file, stretch.offset, chunk->words, stretch.bytes, error));
        done += stretch.count;
    }
    return QUENCH_OK;
}

static struct position parameter_at(struct position start, enum element type, int64_t group)
{
    return position_after(start, group * element_bytes(type));
}

enum quench_status slabs_write(const struct slab_matrix *matrix,
                               const struct quantized_rows *groups, struct quench_error *error)
{
    int64_t first_group = groups->first_row, count = groups->rows;
    TRY(floats_write(parameter_at(matrix->scales, matrix->scale_type, first_group),
                     matrix->scale_type, groups->scales, count, error));
    TRY(floats_write(parameter_at(matrix->zeros, matrix->zero_type, first_group), matrix->zero_type,
                     groups->zeros, count, error));
    struct chunk *chunk = NEW(struct chunk, 1);
    if (!chunk)
        return FAIL_MEMORY(error);
    int64_t size = matrix->group_size;
    enum quench_status status = QUENCH_OK;
    if (!matrix->strided)
        status =
            write_codes(matrix, chunk, first_group * size, count * size, groups->codes, 1, error);
    for (int64_t member = 0; matrix->strided && member < size && status == QUENCH_OK; member++)
        status = write_codes(matrix, chunk, member * matrix->groups + first_group, count,
                             groups->codes + member, size, error);
    free(chunk);
    return status;
}

/* ---- Reading ---- */

static void extract(struct chunk *chunk, struct stretch stretch, int bits)
{
    uint32_t mask = (1U << bits) - 1;
    for (int64_t k = 0; stretch.wide && k < stretch.count; k += LANES)
        for (int i = 0; i < LANES; i++)
            chunk->codes[k + i] = (uint8_t)(chunk->words[k + i] >> stretch.shift & mask);
    for (int64_t k = 0; !stretch.wide && k < stretch.count; k += LANES)
        for (int i = 0; i < LANES; i++)
            chunk->codes[k + i] = (uint8_t)(chunk->bytes[k + i] >> stretch.shift & mask);
}

/* With strided groups the stretch stays within one row of the view. */
static enum quench_status read_stretch(const struct slab_matrix *matrix, struct chunk *chunk,
                                       int64_t first, struct stretch stretch, float *values,
                                       struct quench_error *error)
{
    int64_t run = matrix->strided ? 1 : matrix->group_size; /* consecutive weights of a group */
    int64_t group = matrix->strided ? first % matrix->groups : first / run;
    int64_t before = first % run, groups = divide_up(before + stretch.count, run);
    TRY(floats_read(parameter_at(matrix->scales, matrix->scale_type, group), matrix->scale_type,
                    chunk->scales, groups, error));
    TRY(floats_read(parameter_at(matrix->zeros, matrix->zero_type, group), matrix->zero_type,
                    chunk->zeros, groups, error));
    TRY(position_read(position_after(matrix->codes, stretch.offset - matrix->codes.offset),
                      chunk->words, stretch.bytes, error));
    extract(chunk, stretch, matrix->bits);
    for (int64_t i = 0, k = 0; i < groups; i++) {
        struct grid_parameters parameters = {chunk->scales[i], chunk->zeros[i]};
        for (int64_t end = min64((i + 1) * run - before, stretch.count); k < end; k++)
            values[k] = grid_decode(parameters, chunk->codes[k]);
    }
    return QUENCH_OK;
}

enum quench_status slabs_read(const struct slab_matrix *matrix, int64_t first, int64_t count,
                              float *values, struct quench_error *error)
{
    struct chunk *chunk = NEW(struct chunk, 1);
    enum quench_status status = chunk ? QUENCH_OK : FAIL_MEMORY(error);
    for (int64_t done = 0; done < count && status == QUENCH_OK;) {
        int64_t at = first + done, most = count - done;
        if (matrix->strided)
            most = min64(most, matrix->groups - at % matrix->groups);
        struct stretch stretch = stretch_at(matrix, at, most);
        status = read_stretch(matrix, chunk, at, stretch, values + done, error);
        done += stretch.count;
    }
    free(chunk);
    return status;
}
