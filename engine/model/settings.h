/* Typed values from config.json. The first bad one is remembered, so check once, at the end. */
#ifndef QUENCH_MODEL_SETTINGS_H
#define QUENCH_MODEL_SETTINGS_H

#include <jansson.h>

#include "engine/base/error.h"
#include "engine/model/family.h"

enum { LARGEST_SETTING = 1 << 30, NO_FORWARD_LENGTH = 320 };

struct settings {
    json_t *values; /* only the keys that the family reads, defaults filled in */
    enum quench_status status;
    struct quench_error *error;
    char no_forward[NO_FORWARD_LENGTH]; /* empty while the forward pass has all that is asked */
};

/* One of a family's JSON objects, which may be NULL. Gives NULL when memory runs out. */
json_t *settings_parse(const char *entry);
/* Call settings_close whatever the outcome. */
enum quench_status settings_open(struct settings *settings, const struct family *family,
                                 const json_t *config, bool wrapped, struct quench_error *error);
void settings_close(struct settings *settings);

/* The value of the first of `keys` (separated by spaces) that is there and not null, or NULL. */
json_t *config_first(const json_t *config, const char *keys);
#define TEXT_CONFIG_KEYS "text_config llm_config language_config"
#define EXPERT_COUNT_KEYS "num_local_experts n_routed_experts num_experts"

/* Takes `value`, which is NULL if memory ran out. */
void settings_put(struct settings *settings, const char *key, json_t *value);
/* Whether the family reads that key at all. */
bool settings_has(const struct settings *settings, const char *key);
/* Whether the list under that key has the number. */
bool settings_lists(const struct settings *settings, const char *key, int64_t number);
/* Each gives `absent` for a key that is missing, null or bad. */
int64_t settings_count(struct settings *settings, const char *key, int64_t absent); /* 0 or more */
bool settings_flag(struct settings *settings, const char *key, bool absent);
float settings_scalar(struct settings *settings, const char *key, double absent); /* positive */
/* These two read from any object, such as the RoPE parameters. */
double settings_positive(struct settings *settings, const json_t *object, const char *key,
                         double absent);
const char *settings_text(struct settings *settings, const json_t *object, const char *key,
                          const char *absent);
/* At least 1. With `absent` 0, the key must be there. */
int64_t settings_size(struct settings *settings, const char *key, int64_t absent);

/* Records that config.json is wrong, unless `holds`. */
void settings_require(struct settings *settings, bool holds, const char *format, ...)
    PRINTF_LIKE(3, 4);
void settings_require_memory(struct settings *settings, const void *allocated);
/* Records that the config is sound but asks for something that the forward pass lacks. */
void settings_lack(struct settings *settings, const char *format, ...) PRINTF_LIKE(2, 3);

#endif
