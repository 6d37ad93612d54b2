#include "engine/model/settings.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"

json_t *settings_parse(const char *entry)
{
    char *text = string_copy(entry ? entry : "{}");
    if (!text)
        return NULL;
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_t *object = json_loads(text, 0, NULL);
    free(text);
    return object;
}

json_t *config_first(const json_t *config, const char *keys)
{
    while (*keys) {
        size_t length = strcspn(keys, " ");
        json_t *value = json_object_getn(config, keys, length);
        if (value && !json_is_null(value) && !json_is_unheld_number(value))
            return value;
        keys += length + (keys[length] == ' ');
    }
    return NULL;
}

/* A null in the config displaces the default: mistral then has no window. */
static bool take_values(json_t *values, const json_t *config)
{
    const char *key;
    json_t *unused;
    json_object_foreach(values, key, unused)
    {
        json_t *given = strcmp(key, "num_experts") == 0 ? config_first(config, EXPERT_COUNT_KEYS)
                                                        : json_object_get(config, key);
        if (given && json_object_set(values, key, given))
            return false;
    }
    return true;
}

/* `path` is "key" or "object.key". */
static json_t *config_at(const json_t *config, const char *path)
{
    const char *dot = strchr(path, '.');
    return dot ? json_object_get(json_object_getn(config, path, (size_t)(dot - path)), dot + 1)
               : json_object_get(config, path);
}

static bool take_aliases(json_t *values, const json_t *config, const struct family *family)
{
    json_t *aliases = settings_parse(family->aliases), *key;
    const char *path;
    bool taken = aliases != NULL;
    json_object_foreach(aliases, path, key)
    {
        json_t *given = config_at(config, path);
        taken &= !given || json_object_set(values, json_string_value(key), given) == 0;
    }
    json_decref(aliases);
    return taken;
}

void settings_put(struct settings *settings, const char *key, json_t *value)
{
    settings_require_memory(settings,
                            json_object_set_new(settings->values, key, value) ? NULL : key);
}

enum quench_status settings_open(struct settings *settings, const struct family *family,
                                 const json_t *config, bool wrapped, struct quench_error *error)
{
    *settings = (struct settings){.values = settings_parse(COMMON_KEYS), .error = error};
    json_t *own = settings_parse(family->keys), *only = settings_parse(family->only), *known;
    json_t *sizes = settings_parse(wrapped ? family->wrapped_keys : NULL);
    if (!only || json_object_update(settings->values, own) ||
        json_object_update(settings->values, sizes) || !take_values(settings->values, config) ||
        !take_aliases(settings->values, config, family))
        settings->status = FAIL_MEMORY(error);
    const char *key;
    json_object_foreach(only, key, known)
    {
        const json_t *given = config_at(config, key);
        bool same_number = json_is_number(given) &&
                           json_number_value(given) == json_number_value(known) &&
                           json_is_number(known);
        if (given && !json_is_null(given) && !json_equal(given, known) && !same_number)
            settings_lack(settings, "this config's %s", key);
    }
    if (json_is_false(json_object_get(config, "is_causal")))
        settings_lack(settings, "attention in both directions (is_causal is false)");
    if (family->prepare && settings->status == QUENCH_OK)
        family->prepare(settings);
    json_decref(own);
    json_decref(sizes);
    json_decref(only);
    return settings->status;
}

void settings_close(struct settings *settings)
{
    json_decref(settings->values);
    settings->values = NULL;
}

void settings_require(struct settings *settings, bool holds, const char *format, ...)
{
    if (holds || settings->status != QUENCH_OK)
        return;
    char fault[256];
    va_list values;
    va_start(values, format);
    vsnprintf(fault, sizeof fault, format, values);
    va_end(values);
    settings->status =
        FAIL_INPUT(settings->error, "config.json: %s; correct it or download it again", fault);
}

void settings_require_memory(struct settings *settings, const void *allocated)
{
    if (!allocated && settings->status == QUENCH_OK)
        settings->status = FAIL_MEMORY(settings->error);
}

void settings_lack(struct settings *settings, const char *format, ...)
{
    if (settings->no_forward[0])
        return;
    char feature[NO_FORWARD_LENGTH - 64];
    va_list values;
    va_start(values, format);
    vsnprintf(feature, sizeof feature, format, values);
    va_end(values);
    snprintf(settings->no_forward, sizeof settings->no_forward, "quench has no forward pass for %s",
             feature);
}

bool settings_has(const struct settings *settings, const char *key)
{
    return json_object_get(settings->values, key);
}

bool settings_lists(const struct settings *settings, const char *key, int64_t number)
{
    size_t i;
    const json_t *listed;
    json_array_foreach(json_object_get(settings->values, key), i, listed)
    {
        if (json_is_integer(listed) && json_integer_value(listed) == number)
            return true;
    }
    return false;
}

int64_t settings_count(struct settings *settings, const char *key, int64_t absent)
{
    const json_t *value = config_first(settings->values, key);
    double number = json_is_number(value) ? json_number_value(value) : -1;
    bool sound = number >= 0 && number <= LARGEST_SETTING && number == (double)(int64_t)number;
    settings_require(settings, !value || sound, "%s must be a whole number, at most %d%s", key,
                     LARGEST_SETTING, json_quotes_advice(value));
    return sound ? (int64_t)number : absent;
}

int64_t settings_size(struct settings *settings, const char *key, int64_t absent)
{
    int64_t size = settings_count(settings, key, absent);
    settings_require(settings, size > 0, "%s is missing or zero", key);
    return size > 0 ? size : 1;
}

bool settings_flag(struct settings *settings, const char *key, bool absent)
{
    const json_t *value = config_first(settings->values, key);
    settings_require(settings, !value || json_is_boolean(value) || json_is_integer(value),
                     "%s must be true or false%s", key, json_quotes_advice(value));
    return value ? json_is_true(value) || json_integer_value(value) : absent;
}

double settings_positive(struct settings *settings, const json_t *object, const char *key,
                         double absent)
{
    const json_t *value = json_is_unheld_number(json_object_get(object, key))
                              ? json_false()
                              : config_first(object, key);
    bool sound = json_number_value(value) >= 1e-30 && json_number_value(value) <= 1e30;
    settings_require(settings, !value || sound, "%s must be a positive number%s", key,
                     json_quotes_advice(value));
    return sound ? json_number_value(value) : absent;
}

float settings_scalar(struct settings *settings, const char *key, double absent)
{
    return (float)settings_positive(settings, settings->values, key, absent);
}

const char *settings_text(struct settings *settings, const json_t *object, const char *key,
                          const char *absent)
{
    const json_t *value = config_first(object, key);
    settings_require(settings, !value || json_is_string(value), "%s must be a string", key);
    return json_is_string(value) ? json_string_value(value) : absent;
}
