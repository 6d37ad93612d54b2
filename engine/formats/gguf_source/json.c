/* A GGUF file's keys as JSON. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/architecture.h"

json_t *json_of_float(double value)
{
    char text[32];
    for (int digits = 6; digits <= 9; digits++)
        if (snprintf(text, sizeof text, "%.*g", digits, value) &&
            strtof(text, NULL) == (float)value)
            break;
    return isfinite(value) ? json_real(strtod(text, NULL)) : json_string(text);
}

static json_t *json_of_number(enum gguf_kind kind, int64_t integer, double real)
{
    return kind == KIND_F32 || kind == KIND_F64 ? json_of_float(real)
           : kind == KIND_BOOL                  ? json_boolean(integer)
                                                : json_integer(integer);
}

static enum quench_status list_as_json(const struct gguf *gguf, const struct gguf_key *key,
                                       json_t *list, struct quench_error *error)
{
    int bytes = gguf_kind_bytes(key->kind);
    for (int64_t i = 0; i < key->count; i++) {
        struct gguf_key item = {.kind = key->kind};
        uint64_t bits = 0;
        TRY(file_read(gguf->parts, key->items + i * bytes, &bits, bytes, error));
        gguf_key_set_number(&item, bits);
        if (json_array_append_new(list, json_of_number(item.kind, item.integer, item.real)))
            return FAIL_MEMORY(error);
    }
    return QUENCH_OK;
}

enum quench_status gguf_keys_as_json(const struct gguf *gguf, const char *prefix, json_t *object,
                                     struct quench_error *error)
{
    int64_t items = 16 * (int64_t)MOST_LAYERS;
    for (const struct gguf_key *key = gguf->keys; key < gguf->keys + gguf->key_count; key++) {
        if (!string_starts_with(key->name, prefix) ||
            (key->is_array && (key->kind == KIND_STRING || key->count > min64(items, MOST_LAYERS))))
            continue;
        json_t *value = key->is_array ? json_array()
                        : key->text   ? json_string_nocheck(key->text)
                                      : json_of_number(key->kind, key->integer, key->real);
        if (json_object_set_new_nocheck(object, key->name + strlen(prefix), value))
            return FAIL_MEMORY(error);
        if (key->is_array)
            TRY(list_as_json(gguf, key, value, error));
        items -= key->is_array ? key->count : 0;
    }
    return QUENCH_OK;
}
