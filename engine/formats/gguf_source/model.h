/*
 * A GGUF file as a model. Its keys become config.json and the tokenizer's files, in a folder of the
 * user's cache, and its tensors are read under the names that this config calls for.
 */
#ifndef QUENCH_FORMATS_GGUF_SOURCE_MODEL_H
#define QUENCH_FORMATS_GGUF_SOURCE_MODEL_H

#include "engine/base/json.h"
#include "engine/formats/gguf/writer.h"
#include "engine/formats/scheme.h"

#define GGUF_USE_ORIGINAL "start from the Hugging Face model that it was made from"

/* Fills in an empty model, which is to be closed whatever the outcome. */
enum quench_status gguf_open_model(struct quench_model *model, const char *path,
                                   struct quench_error *error);

/* As path_absolute, but a link keeps its name, by which the other parts are found. */
char *gguf_absolute_name(const char *path);
/* NULL unless the model is a GGUF file. */
const struct gguf *gguf_of_source(const struct quench_model *model);

/* Whether a GGUF output takes its keys from the source: not if an adapter has files of its own. */
bool gguf_inherits_keys(const struct quench_model *model);
enum quench_status gguf_inherit_keys(struct gguf_writer *writer, const struct qconfig *qconfig);

/* The caller releases *config whatever the outcome. */
enum quench_status gguf_read_config(const struct gguf *gguf, json_t **config,
                                    struct quench_error *error);
/* The shortest decimal that is this f32, so that 1e-5 stays 1e-5. */
json_t *json_of_float(double value);
/* The keys that start so, without that start, but for lists of strings and very long lists. */
enum quench_status gguf_keys_as_json(const struct gguf *gguf, const char *prefix, json_t *object,
                                     struct quench_error *error);
/* DeepSeek V4.1's, one for each token, into `ids` unless that is NULL. *count: how many differ. */
enum quench_status gguf_read_merged_ids(const struct gguf *gguf, int32_t *ids, int64_t *count,
                                        struct quench_error *error);
/* Holds any n-gram tables' hashes to the file's, and gives the decoder its merged ids. */
enum quench_status gguf_read_hashes(struct quench_model *model, struct quench_error *error);
/*
 * The tokenizer's files, if quench knows its kind, and generation_config.json. *bytes is the RAM
 * that this took.
 */
enum quench_status gguf_save_tokenizer(const struct gguf *gguf, const char *folder, int64_t *bytes,
                                       struct quench_error *error);

#endif
