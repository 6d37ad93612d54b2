/* adapter_config.json, as PEFT reads it. */
#ifndef QUENCH_MODEL_ADAPTER_CONFIG_H
#define QUENCH_MODEL_ADAPTER_CONFIG_H

#include "engine/model/adapter.h"

/* Refuses a kind of adapter that is no plain sum with the weights it was saved for. */
enum quench_status adapter_config_load(const char *folder, json_t **config,
                                       struct quench_error *error);
bool adapter_config_flag(const json_t *config, const char *key);
/* Sets the update's rank and scale, for the module that PEFT calls `name`. */
enum quench_status adapter_config_scale(const json_t *config, const char *name,
                                        struct update *update, struct quench_error *error);

/* Whether an entry of the list under `key` matches one of the patterns. */
bool adapter_config_lists(const json_t *config, const char *key, const char *patterns);
/* The rows of the module `name` that trainable_token_indices lists. */
enum quench_status adapter_config_tokens(const json_t *config, const char *name, int64_t rows,
                                         const json_t **ids, struct quench_error *error);

#endif
