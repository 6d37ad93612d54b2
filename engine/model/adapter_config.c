#include "engine/model/adapter_config.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/family.h"
#include "engine/model/regex.h"

#define MERGE_IN_PEFT "merge it with PEFT's merge_and_unload, and convert the result"

enum { DEFAULT_RANK = 8, DEFAULT_ALPHA = 8, LARGEST_RANK = 1 << 16 };

static const char *const FLAGS[] = {"use_dora", "use_rslora", "fan_in_fan_out"};
static const char *const PATTERNS[] = {"rank_pattern", "alpha_pattern"};
/* PEFT's variants are switched on by keys of these forms, so one that comes later is refused too.
 */
#define VARIANTS "use_* *_config layer_replication alora_invocation_tokens"
/* Those of them that quench applies, or that only steer the training. */
#define HARMLESS                                                                                   \
    "use_dora use_rslora loftq_config eva_config corda_config astra_config "                       \
    "lora_ga_config megatron_config runtime_config velora_config monteclora_config"
/* These initialisations rewrite the base's weights, and the adapter fits only the rewritten ones.
 */
static const char *const REWRITING[] = {"pissa", "olora", "corda", "loftq", "lora_ga", "astra"};

static bool is_set(const json_t *value)
{
    return value && !json_is_null(value) && !json_is_false(value) &&
           !(json_is_array(value) && !json_array_size(value));
}

bool adapter_config_flag(const json_t *config, const char *key)
{
    return json_is_true(json_object_get(config, key));
}

static enum quench_status check_kind(json_t *config, struct quench_error *error)
{
    const char *kind = json_string_value(json_object_get(config, "peft_type"));
    const char *start = json_string_value(json_object_get(config, "init_lora_weights"));
    if (!kind)
        return FAIL_INPUT(error, ADAPTER_CONFIG " names no peft_type: save it again with PEFT");
    if (strcasecmp(kind, "LORA") != 0)
        return FAIL_INPUT(
            error, "its peft_type is '%.40s', and quench merges 'LORA': " MERGE_IN_PEFT, kind);
    const char *key;
    json_t *value;
    json_object_foreach(config, key, value)
    {
        if (is_set(value) && name_matches(key, VARIANTS) && !name_matches(key, HARMLESS))
            return FAIL_INPUT(error, "quench does not merge adapters with %.60s: " MERGE_IN_PEFT,
                              key);
    }
    for (int i = 0; start && i < COUNT_OF(REWRITING); i++)
        if (strncasecmp(start, REWRITING[i], strlen(REWRITING[i])) == 0)
            return FAIL_INPUT(error,
                              "init_lora_weights is %.40s, so it fits a base that PEFT rewrites "
                              "while loading: " MERGE_IN_PEFT,
                              start);
    return QUENCH_OK;
}

static enum quench_status check_types(const json_t *config, struct quench_error *error)
{
    for (int i = 0; i < COUNT_OF(FLAGS); i++)
        if (is_set(json_object_get(config, FLAGS[i])) && !adapter_config_flag(config, FLAGS[i]))
            return FAIL_INPUT(error, "%s must be true or false, without quotes", FLAGS[i]);
    for (int i = 0; i < COUNT_OF(PATTERNS); i++) {
        const json_t *patterns = json_object_get(config, PATTERNS[i]);
        if (is_set(patterns) && !json_is_object(patterns))
            return FAIL_INPUT(error, "%s must map patterns to numbers", PATTERNS[i]);
    }
    return QUENCH_OK;
}

enum quench_status adapter_config_load(const char *folder, json_t **config,
                                       struct quench_error *error)
{
    if (!folder_has(folder, ADAPTER_CONFIG))
        return FAIL_INPUT(error, "there is no " ADAPTER_CONFIG
                                 " there: give the folder that PEFT's save_pretrained wrote");
    TRY(folder_load_json(folder, ADAPTER_CONFIG, config, error));
    TRY(check_kind(*config, error));
    return check_types(*config, error);
}

/* The pattern must match all of the name, or all that follows one of its dots. */
static enum quench_status match_suffix(const char *pattern, const char *name, bool *matches,
                                       struct quench_error *error)
{
    char *whole = string_format("(.*\\.)?(%s)$", pattern);
    if (!whole)
        return FAIL_MEMORY(error);
    enum quench_status status = regex_match(whole, name, matches, error);
    free(whole);
    if (status == QUENCH_BAD_INPUT)
        error_prefix(error, "the pattern '%.200s' in " ADAPTER_CONFIG, pattern);
    return status;
}

/* The first pattern that matches, else the plain key. Without either, *number stays. */
static enum quench_status find_number(const json_t *config, const char *key, const char *patterns,
                                      const char *name, double *number, struct quench_error *error)
{
    const json_t *chosen = json_object_get(config, key);
    const char *pattern;
    json_t *value;
    json_object_foreach(json_object_get(config, patterns), pattern, value)
    {
        bool matches = false;
        TRY(match_suffix(pattern, name, &matches, error));
        if (matches) {
            chosen = value;
            break;
        }
    }
    if (chosen && !json_is_number(chosen))
        return FAIL_INPUT(error, "%s for %s must be a finite number%s", key, name,
                          json_quotes_advice(chosen));
    *number = chosen ? json_number_value(chosen) : *number;
    return QUENCH_OK;
}

enum quench_status adapter_config_scale(const json_t *config, const char *name,
                                        struct update *update, struct quench_error *error)
{
    double rank = DEFAULT_RANK, alpha = DEFAULT_ALPHA;
    TRY(find_number(config, "r", "rank_pattern", name, &rank, error));
    TRY(find_number(config, "lora_alpha", "alpha_pattern", name, &alpha, error));
    if (rank < 1 || rank > LARGEST_RANK || rank != floor(rank))
        return FAIL_INPUT(error, "r for %s must be a whole number from 1 to %d", name,
                          LARGEST_RANK);
    update->rank = (int64_t)rank;
    update->scale =
        (float)(alpha / (adapter_config_flag(config, "use_rslora") ? sqrt(rank) : rank));
    return QUENCH_OK;
}

bool adapter_config_lists(const json_t *config, const char *key, const char *patterns)
{
    const json_t *list = json_object_get(config, key);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (name_matches(name_or(json_string_value(json_array_get(list, i)), ""), patterns))
            return true;
    return false;
}

enum quench_status adapter_config_tokens(const json_t *config, const char *name, int64_t rows,
                                         const json_t **ids, struct quench_error *error)
{
    json_t *given = json_object_get(config, "trainable_token_indices"), *value;
    const char *key;
    *ids = given;
    /* A tied head that is not named takes the embedding's. */
    json_object_foreach(given, key, value)
    {
        if (string_ends_with(name, key) || json_object_size(given) == 1)
            *ids = value;
    }
    bool valid = json_array_size(*ids) > 0;
    for (size_t i = 0; i < json_array_size(*ids); i++) {
        value = json_array_get(*ids, i);
        valid &= json_is_integer(value) && json_integer_value(value) >= 0 &&
                 json_integer_value(value) < rows;
    }
    return valid ? QUENCH_OK
                 : FAIL_INPUT(error,
                              "trainable_token_indices must list rows of %s. If tokens were added, "
                              "save the adapter again with save_embedding_layers=True",
                              name);
}
