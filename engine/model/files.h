/* The files beside a model's weights: which names belong to a model, and whose copy counts. */
#ifndef QUENCH_MODEL_FILES_H
#define QUENCH_MODEL_FILES_H

#include "engine/model/model.h"

/* What an output calls the source's README.md, which describes other weights. */
#define SOURCE_CARD "README-source.md"

enum model_file {
    MODEL_FILE_NONE,
    MODEL_FILE_VOCABULARY,
    MODEL_FILE_TOKENIZER_CONFIG,
    MODEL_FILE_TEMPLATE,
    MODEL_FILE_CONFIG, /* of generation, a processor or sentence-transformers */
    MODEL_FILE_LICENCE,
    MODEL_FILE_COUNT,
};

#define TEMPLATES_FOLDER "additional_chat_templates"

/* By its name inside the folder. Remote code has no fixed names, and so is MODEL_FILE_NONE. */
enum model_file model_file_kind(const char *name);

/*
 * The folder in which the model has the file, or NULL. A merged adapter's file comes first, and its
 * vocabulary, tokenizer config or template hides all of the base's files of that kind.
 */
const char *model_file_folder(const struct quench_model *model, const char *name);
/* The file from which its vocabulary is read: tokenizer.json, or one that stands in; or NULL. */
const char *model_vocabulary_file(const struct quench_model *model);
/* 0 if it is not there. */
int64_t model_file_bytes(const struct quench_model *model, const char *name);

#endif
