/* What the parts that make config.json from a GGUF file share. The first failure sticks. */
#ifndef QUENCH_FORMATS_GGUF_SOURCE_READING_H
#define QUENCH_FORMATS_GGUF_SOURCE_READING_H

#include <stdio.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/formats/gguf/matrix.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/settings.h"

struct reading {
    const struct gguf *gguf;
    const struct family *family;
    const struct gguf_family *traits;
    json_t *keys, *config; /* the former without the architecture's name */
    int layers;
    enum quench_status status;
    struct quench_error *error;
};

void gguf_config_put_rope(struct reading *self, int64_t head_size);
/* Recurrent layers, indexers, residual streams and n-gram tables. */
void gguf_config_put_mixers(struct reading *self);

static inline bool require(struct reading *self, bool holds, const char *fault)
{
    if (!holds && self->status == QUENCH_OK)
        self->status =
            FAIL_INPUT(self->error, "%s %s: " GGUF_USE_ORIGINAL, self->gguf->parts[0].path, fault);
    return self->status == QUENCH_OK;
}

/* Takes the value. */
static inline void set(struct reading *self, json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) && self->status == QUENCH_OK)
        self->status = FAIL_MEMORY(self->error);
}

static inline void append(struct reading *self, json_t *list, json_t *value)
{
    if (json_array_append_new(list, value) && self->status == QUENCH_OK)
        self->status = FAIL_MEMORY(self->error);
}

static inline bool family_reads(const struct reading *self, const char *key)
{
    char quoted[64];
    snprintf(quoted, sizeof quoted, "'%s':", key);
    return strstr(self->family->keys, quoted) != NULL;
}

/* Only if the family has that key. */
static inline void put(struct reading *self, const char *key, json_t *value)
{
    if (family_reads(self, key) || strstr(COMMON_KEYS, key))
        set(self, self->config, key, value);
    else
        json_decref(value);
}

static inline void put_integer(struct reading *self, const char *key, int64_t value)
{
    put(self, key, json_integer(value));
}

/* If the file has that key. */
static inline void copy(struct reading *self, json_t *object, const char *own, const char *key)
{
    json_t *value = json_object_get(self->keys, key);
    if (value)
        set(self, object, own, json_incref(value));
}

static inline double real(const struct reading *self, const char *key, double absent)
{
    const json_t *value = json_object_get(self->keys, key);
    return json_is_number(value) ? json_number_value(value) : absent;
}

/* A key may hold one number for all layers, or one for each. */
static inline int64_t of_layer(const struct reading *self, const char *key, int layer,
                               int64_t absent)
{
    const json_t *value = json_object_get(self->keys, key);
    value = json_is_array(value) ? json_array_get(value, (size_t)layer) : value;
    return json_is_integer(value)   ? min64(max64(json_integer_value(value), 0), LARGEST_SETTING)
           : json_is_boolean(value) ? json_is_true(value)
                                    : absent;
}

static inline const struct gguf_tensor *tensor_of(const struct reading *self, int layer,
                                                  const char *name)
{
    return gguf_tensor(self->gguf, gguf_name(layer, name, "").text);
}

/* The first values of a tensor of floats, at most `room`. Gives their number. */
static inline int64_t read_vector(struct reading *self, int layer, const char *name, float *values,
                                  int64_t room)
{
    const struct gguf_tensor *tensor = tensor_of(self, layer, name);
    enum element type;
    if (!tensor || !gguf_type_element(tensor->type, &type) || self->status != QUENCH_OK)
        return 0;
    int64_t count = min64(gguf_tensor_elements(tensor), room);
    self->status = floats_read((struct position){&self->gguf->parts[tensor->part], tensor->offset},
                               type, values, count, self->error);
    return self->status == QUENCH_OK ? count : 0;
}

/* The size of one of a tensor's axes, innermost first; 0 if there is no such tensor. */
static inline int64_t size_of(const struct reading *self, int layer, const char *name, int axis)
{
    const struct gguf_tensor *tensor = tensor_of(self, layer, name);
    return tensor ? tensor->shape[axis] : 0;
}

#endif
