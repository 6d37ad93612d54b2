#include "engine/formats/gguf/header.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/wrong_file.h"

#define AGAIN "download or make it again"

enum {
    BUFFER_BYTES = 1 << 14,
    LONGEST_TEXT = 1 << 16,
    MOST_KEYS = 1 << 16,
    MOST_TENSORS = 1 << 20,
    MOST_TEXT = 64 << 20,
};

static const int64_t MOST_ELEMENTS = INT64_C(1) << 48;

int gguf_kind_bytes(enum gguf_kind kind)
{
    static const int bytes[KIND_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    return bytes[kind];
}

int64_t gguf_tensor_elements(const struct gguf_tensor *tensor)
{
    return tensor->shape[0] * tensor->shape[1] * tensor->shape[2] * tensor->shape[3];
}

const struct gguf_key *gguf_key(const struct gguf *gguf, const char *name)
{
    for (int64_t i = 0; i < gguf->key_count; i++)
        if (strcmp(gguf->keys[i].name, name) == 0)
            return &gguf->keys[i];
    return NULL;
}

int64_t gguf_integer(const struct gguf *gguf, const char *name, int64_t absent)
{
    const struct gguf_key *key = gguf_key(gguf, name);
    bool whole = key && !key->is_array && key->kind != KIND_STRING && key->kind != KIND_F32 &&
                 key->kind != KIND_F64;
    return whole ? key->integer : absent;
}

const char *gguf_text(const struct gguf *gguf, const char *name, const char *absent)
{
    const struct gguf_key *key = gguf_key(gguf, name);
    return key && key->text ? key->text : absent;
}
/* ---- Parsing ---- */

/* The first failure sticks, and all that is read after it is zero. */
struct cursor {
    const struct file *file;
    struct gguf *gguf;
    int64_t size, at, buffer_start, buffer_end;
    enum quench_status status;
    struct quench_error *error;
    unsigned char buffer[BUFFER_BYTES];
};

static bool require(struct cursor *cursor, bool holds, const char *fault)
{
    if (!holds && cursor->status == QUENCH_OK)
        cursor->status =
            FAIL_INPUT(cursor->error, "%s is damaged: %s, near byte %" PRId64 "; " AGAIN,
                       cursor->file->path, fault, cursor->at);
    return cursor->status == QUENCH_OK;
}

static bool has_bytes(struct cursor *cursor, uint64_t count, int bytes)
{
    return require(cursor, count <= (uint64_t)(cursor->size - cursor->at) / (uint64_t)bytes,
                   "its header runs past the end of the file");
}

static void take(struct cursor *cursor, void *bytes, int64_t count)
{
    memset(bytes, 0, (size_t)count);
    for (int64_t done = 0; done < count && has_bytes(cursor, (uint64_t)(count - done), 1);) {
        if (cursor->at >= cursor->buffer_end) {
            cursor->buffer_start = cursor->at;
            cursor->buffer_end = min64(cursor->at + BUFFER_BYTES, cursor->size);
            cursor->status = file_read(cursor->file, cursor->at, cursor->buffer,
                                       cursor->buffer_end - cursor->at, cursor->error);
            continue;
        }
        int64_t part = min64(count - done, cursor->buffer_end - cursor->at);
        memcpy((char *)bytes + done, cursor->buffer + (cursor->at - cursor->buffer_start),
               (size_t)part);
        cursor->at += part;
        done += part;
    }
}

static uint64_t take_number(struct cursor *cursor, int bytes)
{
    uint64_t number = 0;
    take(cursor, &number, bytes);
    return number;
}

static void skip(struct cursor *cursor, uint64_t count, int bytes)
{
    if (has_bytes(cursor, count, bytes))
        cursor->at += (int64_t)count * bytes;
}

static void *allocate(struct cursor *cursor, int64_t count, size_t size)
{
    void *memory = cursor->status == QUENCH_OK ? memory_new(count, size) : NULL;
    if (!memory && cursor->status == QUENCH_OK)
        cursor->status = FAIL_MEMORY(cursor->error);
    cursor->gguf->table_bytes += count * (int64_t)size + 16;
    return memory;
}

static char *take_text(struct cursor *cursor)
{
    uint64_t length = take_number(cursor, 8);
    if (!has_bytes(cursor, length, 1))
        return NULL;
    int64_t kept = min64((int64_t)length, LONGEST_TEXT);
    char *text = allocate(cursor, kept + 1, 1);
    if (text)
        take(cursor, text, kept);
    skip(cursor, length - (uint64_t)kept, 1);
    return text;
}

void gguf_key_set_number(struct gguf_key *key, uint64_t bits)
{
    uint64_t sign = (UINT64_C(1) << (8 * gguf_kind_bytes(key->kind) % 64)) / 2;
    if (key->kind == KIND_F32) {
        key->real = float_from_bits((uint32_t)bits);
    } else if (key->kind == KIND_F64) {
        memcpy(&key->real, &bits, sizeof bits);
    } else {
        bool is_signed = key->kind == KIND_I8 || key->kind == KIND_I16 || key->kind == KIND_I32;
        key->integer = (int64_t)(is_signed ? (bits ^ sign) - sign : bits);
        key->real = (double)key->integer;
    }
}

static void take_value(struct cursor *cursor, struct gguf_key *key)
{
    if (key->kind != KIND_STRING) {
        gguf_key_set_number(key, take_number(cursor, gguf_kind_bytes(key->kind)));
        return;
    }
    key->text_offset = cursor->at + 8;
    key->text = take_text(cursor);
    key->text_bytes = cursor->at - key->text_offset;
}

static void take_key(struct cursor *cursor, struct gguf_key *key)
{
    key->start = cursor->at;
    key->name = take_text(cursor);
    uint64_t kind = take_number(cursor, 4), count = 1;
    key->is_array = kind == KIND_ARRAY;
    if (key->is_array) {
        kind = take_number(cursor, 4);
        count = take_number(cursor, 8);
    }
    if (!require(cursor, kind < KIND_COUNT && kind != KIND_ARRAY, "a key has an unknown type") ||
        !has_bytes(cursor, count, 1))
        return;
    key->kind = (enum gguf_kind)kind;
    key->count = (int64_t)count;
    key->items = key->end = cursor->at;
    if (count == 0)
        return;
    take_value(cursor, key);
    if (key->kind != KIND_STRING)
        skip(cursor, count - 1, gguf_kind_bytes(key->kind));
    for (uint64_t i = 1; key->kind == KIND_STRING && i < count && cursor->status == QUENCH_OK; i++)
        skip(cursor, take_number(cursor, 8), 1);
    key->end = cursor->at;
    require(cursor, cursor->gguf->table_bytes < MOST_TEXT, "its keys hold too much text");
}

static void take_shape(struct cursor *cursor, struct gguf_tensor *tensor)
{
    uint64_t rank = take_number(cursor, 4);
    if (!require(cursor, rank <= GGUF_MAX_RANK, "a tensor has over four dimensions"))
        return;
    tensor->rank = (int)rank;
    int64_t limit = MOST_ELEMENTS;
    for (int i = 0; i < GGUF_MAX_RANK; i++) {
        uint64_t extent = i < tensor->rank ? take_number(cursor, 8) : 1;
        if (!require(cursor, extent <= (uint64_t)limit, "a tensor is impossibly large"))
            return;
        tensor->shape[i] = (int64_t)extent;
        limit /= max64(tensor->shape[i], 1);
    }
}

static void take_tensor(struct cursor *cursor, struct gguf_tensor *tensor)
{
    uint64_t length = take_number(cursor, 8);
    if (!require(cursor, length < GGUF_NAME_ROOM, "a tensor's name is over 63 bytes"))
        return;
    take(cursor, tensor->name, (int64_t)length);
    take_shape(cursor, tensor);
    uint64_t type = take_number(cursor, 4), offset = take_number(cursor, 8);
    const struct gguf_traits *traits = gguf_traits((int64_t)type);
    if (!require(cursor, type <= INT16_MAX && offset <= 8 * (uint64_t)MOST_ELEMENTS,
                 "a tensor's record makes no sense") ||
        !require(cursor, !traits || tensor->shape[0] % traits->block == 0,
                 "a tensor's rows are not whole blocks"))
        return;
    tensor->type = (enum gguf_type)type;
    tensor->offset = (int64_t)offset;
    tensor->bytes = traits ? gguf_tensor_bytes(tensor) : 0;
}

/* Tensors follow each other, so one of an unknown type reaches to the next. */
static enum quench_status locate_tensors(struct cursor *cursor)
{
    struct gguf *gguf = cursor->gguf;
    int64_t alignment = gguf_integer(gguf, "general.alignment", GGUF_ALIGNMENT);
    if (!require(cursor, alignment > 0 && alignment <= GIB && !(alignment & (alignment - 1)),
                 "general.alignment is no power of two"))
        return cursor->status;
    int64_t start = round_up(cursor->at, alignment), end = start;
    for (int64_t i = 0; i < gguf->tensor_count; i++) {
        struct gguf_tensor *tensor = &gguf->tensors[i];
        int64_t next = i + 1 < gguf->tensor_count ? start + tensor[1].offset : cursor->size;
        tensor->offset += start;
        if (!gguf_traits(tensor->type))
            tensor->bytes = max64(next - tensor->offset, 0);
        if (!require(cursor, tensor->offset == round_up(end, alignment),
                     "its tensors do not follow each other"))
            return cursor->status;
        end = tensor->offset + tensor->bytes;
        if (end > cursor->size)
            return FAIL_INPUT(cursor->error,
                              "%s is cut short: it has %" PRId64
                              " bytes, and %s ends at byte %" PRId64 "; " AGAIN,
                              cursor->file->path, cursor->size, tensor->name, end);
    }
    return QUENCH_OK;
}

static enum quench_status check_start(struct cursor *cursor)
{
    const char *path = cursor->file->path;
    char start[WRONG_FILE_BYTES + 1] = "";
    TRY(file_read(cursor->file, 0, start, min64(cursor->size, sizeof start - 1), cursor->error));
    TRY(wrong_file_refuse(path, start, cursor->error));
    if (memcmp(start, GGUF_MAGIC, 4) != 0)
        return FAIL_INPUT(cursor->error, "%s is not a GGUF file: " AGAIN, path);
    cursor->at = 4;
    uint64_t version = take_number(cursor, 4);
    TRY(cursor->status);
    if (version && version % (1U << 24) == 0)
        return FAIL_INPUT(cursor->error,
                          "%s is big-endian: convert it with llama.cpp's gguf-convert-endian",
                          path);
    if (version != 2 && version != GGUF_VERSION)
        return FAIL_INPUT(cursor->error,
                          "%s is GGUF version %" PRIu64 ", and quench reads 2 and 3: " AGAIN, path,
                          version);
    return QUENCH_OK;
}

enum quench_status gguf_parse_header(const struct file *file, struct gguf *gguf,
                                     struct quench_error *error)
{
    struct cursor cursor = {.file = file, .gguf = gguf, .size = file_size(file), .error = error};
    TRY(check_start(&cursor));
    uint64_t tensors = take_number(&cursor, 8), keys = take_number(&cursor, 8);
    if (!require(&cursor, tensors <= MOST_TENSORS && keys <= MOST_KEYS,
                 "it counts too many keys or tensors"))
        return cursor.status;
    gguf->keys = allocate(&cursor, (int64_t)keys, sizeof *gguf->keys);
    while (gguf->keys && cursor.status == QUENCH_OK && gguf->key_count < (int64_t)keys)
        take_key(&cursor, &gguf->keys[gguf->key_count++]);
    has_bytes(&cursor, tensors, 24);
    gguf->tensors = allocate(&cursor, (int64_t)tensors, sizeof *gguf->tensors);
    while (gguf->tensors && cursor.status == QUENCH_OK && gguf->tensor_count < (int64_t)tensors)
        take_tensor(&cursor, &gguf->tensors[gguf->tensor_count++]);
    TRY(cursor.status);
    return locate_tensors(&cursor);
}
