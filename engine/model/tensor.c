/* Tensor types, and finding and reading the tensors of an open checkpoint. */
#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/base/numbers.h"
#include "engine/model/fingerprint.h"
#include "engine/model/safetensors.h"

static const struct {
    const char *name;
    int bytes;
} TYPES[TENSOR_TYPE_COUNT] = {
    [TENSOR_F32] = {"F32", 4},         [TENSOR_BF16] = {"BF16", 2},
    [TENSOR_F16] = {"F16", 2},         [TENSOR_F64] = {"F64", 8},
    [TENSOR_F8_E4M3] = {"F8_E4M3", 1}, [TENSOR_F8_E5M2] = {"F8_E5M2", 1},
    [TENSOR_F8_E8M0] = {"F8_E8M0", 1}, [TENSOR_BOOL] = {"BOOL", 1},
    [TENSOR_I8] = {"I8", 1},           [TENSOR_U8] = {"U8", 1},
    [TENSOR_I16] = {"I16", 2},         [TENSOR_U16] = {"U16", 2},
    [TENSOR_I32] = {"I32", 4},         [TENSOR_U32] = {"U32", 4},
    [TENSOR_I64] = {"I64", 8},         [TENSOR_U64] = {"U64", 8},
};

const char *tensor_type_name(enum tensor_type type)
{
    return TYPES[type].name;
}

int64_t tensor_type_bytes(enum tensor_type type)
{
    return TYPES[type].bytes;
}

bool tensor_type_is_float(enum tensor_type type)
{
    return type <= TENSOR_F8_E8M0;
}

int64_t tensor_elements(const struct tensor *tensor)
{
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

static int find_between(const struct tensor *tensors, const char *name, int64_t low, int64_t high)
{
    while (low < high) {
        int64_t middle = (low + high) / 2;
        int order = strcmp(name, tensors[middle].name);
        if (order == 0)
            return (int)middle;
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    return -1;
}

int checkpoint_find(const struct checkpoint *checkpoint, const char *name)
{
    return find_between(checkpoint->tensors, name, 0, checkpoint->tensor_count);
}

int checkpoint_find_near(const struct checkpoint *checkpoint, const char *name, int near)
{
    const struct tensor *tensors = checkpoint->tensors;
    int64_t direction = strcmp(name, tensors[near].name) < 0 ? -1 : 1, far = near + direction;
    while (far >= 0 && far < checkpoint->tensor_count &&
           (strcmp(name, tensors[far].name) < 0) == (direction < 0))
        far += far - near;
    return find_between(tensors, name, max64(min64(near, far), 0),
                        min64(max64(near, far) + 1, checkpoint->tensor_count));
}

static enum quench_status check_range(const struct tensor *tensor, int64_t first, int64_t count,
                                      int64_t size, struct quench_error *error)
{
    if (tensor->shard < 0)
        return FAIL_INPUT(error, "the data of %s is not here: download the model's weights",
                          tensor->name);
    if (first < 0 || count < 0 || first > size - count)
        return FAIL(error, QUENCH_FAILED, "cannot read %" PRId64 " from %" PRId64 " in %s", count,
                    first, tensor->name);
    return QUENCH_OK;
}

enum quench_status checkpoint_read(const struct checkpoint *checkpoint, int tensor, int64_t offset,
                                   void *bytes, int64_t count, struct quench_error *error)
{
    const struct tensor *about = &checkpoint->tensors[tensor];
    assert(!checkpoint_decodes(checkpoint, tensor));
    if (checkpoint->stored)
        return checkpoint_read(checkpoint->stored, about->origin, offset, bytes, count, error);
    TRY(check_range(about, offset, count, about->bytes, error));
    TRY(file_read(&checkpoint->shards[about->shard], about->offset + offset, bytes, count, error));
    return checkpoint_hash_add(checkpoint, tensor, offset, bytes, count, error);
}

static float byte_values[3][256]; /* E4M3, E5M2, E8M0 */

/* E4M3 has no infinity and one NaN of each sign. E5M2 is the high byte of an f16. */
static void fill_byte_values(void)
{
    for (int byte = 0; byte < 256; byte++) {
        int exponent = byte >> 3 & 15, fraction = byte & 7;
        float size = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
        byte_values[0][byte] = (byte & 127) == 127 ? NAN : byte & 128 ? -size : size;
        byte_values[1][byte] = f16_to_float((uint16_t)(byte << 8));
        byte_values[2][byte] = byte == 255 ? NAN : ldexpf(1, byte - 127);
    }
}

enum { CHUNK = 2048 };

union chunk {
    uint8_t bytes[CHUNK];
    uint16_t halves[CHUNK];
    double doubles[CHUNK];
    int32_t words[CHUNK];
    int64_t longs[CHUNK];
};

static void widen(enum tensor_type type, const union chunk *stored, float *restrict values,
                  int64_t count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (type == TENSOR_BF16) {
        for (int64_t i = 0; i < count; i++)
            values[i] = bf16_to_float(stored->halves[i]);
    } else if (type == TENSOR_F16) {
        for (int64_t i = 0; i < count; i++)
            values[i] = f16_to_float(stored->halves[i]);
    } else if (type == TENSOR_I32 || type == TENSOR_I64) {
        for (int64_t i = 0; i < count; i++)
            values[i] = type == TENSOR_I32 ? (float)stored->words[i] : (float)stored->longs[i];
    } else if (type == TENSOR_F64) {
        for (int64_t i = 0; i < count; i++)
            values[i] = (float)stored->doubles[i];
    } else {
        pthread_once(&once, fill_byte_values);
        const float *table = byte_values[type - TENSOR_F8_E4M3];
        for (int64_t i = 0; i < count; i++)
            values[i] = table[stored->bytes[i]];
    }
}

enum quench_status checkpoint_read_floats(const struct checkpoint *checkpoint, int tensor,
                                          int64_t first, float *values, int64_t count,
                                          struct quench_error *error)
{
    const struct tensor *about = &checkpoint->tensors[tensor];
    if (!tensor_type_is_float(about->type) && about->type != TENSOR_I32 &&
        about->type != TENSOR_I64)
        return FAIL_INPUT(error, "%s holds %s, where floating-point numbers are needed",
                          about->name, tensor_type_name(about->type));
    TRY(check_range(about, first, count, tensor_elements(about), error));
    int64_t size = tensor_type_bytes(about->type);
    /* One read, to the end of `values`: widening from the front never overtakes unread bytes. */
    bool in_place = size <= 4;
    char *tail = (char *)values + count * max64(4 - size, 0);
    if (in_place)
        TRY(checkpoint_read(checkpoint, tensor, first * size, tail, count * size, error));
    for (int64_t done = 0; done < count && about->type != TENSOR_F32; done += CHUNK) {
        union chunk stored;
        int64_t part = min64(CHUNK, count - done);
        if (in_place)
            memcpy(&stored, tail + done * size, (size_t)(part * size));
        else
            TRY(checkpoint_read(checkpoint, tensor, (first + done) * size, &stored, part * size,
                                error));
        widen(about->type, &stored, values + done, part);
    }
    return QUENCH_OK;
}
