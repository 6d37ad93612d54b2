#include "engine/model/files.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/base/folder.h"
#include "engine/model/adapter.h"

/* These may also end in .txt, .md, .rst or .pdf. */
#define LICENCES                                                                                   \
    "LICEN[CS]E LICEN[CS]E?MODEL LICEN[CS]E?CODE LICEN[CS]E?MIT LICEN[CS]E?APACHE "                \
    "LICEN[CS]E?LLAMA MODEL?LICEN[CS]E *LICEN[CS]E?AGREEMENT COPYING NOTICE USE?POLICY"

static const char *const NAMES[MODEL_FILE_COUNT] = {
    [MODEL_FILE_VOCABULARY] =
        "tokenizer.json tokenizer.[0-9]*.json tokenizer*.model tokenizer.model.v[0-9]* tekken.json "
        "vocab.json vocab.txt merges.txt bpe.codes emoji.json *.tiktoken tiktoken.model *.spm "
        "spm.model spiece.model sentencepiece*.model",
    [MODEL_FILE_TOKENIZER_CONFIG] =
        "tokenizer_config.json special_tokens_map.json added_tokens.json",
    [MODEL_FILE_TEMPLATE] = "*chat_template*.jinja chat_template.json " TEMPLATES_FOLDER
                            " " TEMPLATES_FOLDER "/*.jinja",
    [MODEL_FILE_CONFIG] = "generation_config.json *processor_config.json "
                          "audio_tokenizer_config.json modules.json sentence_*_config.json "
                          "config_sentence_transformers.json",
    [MODEL_FILE_LICENCE] = "README.md " LICENCES,
};

enum model_file model_file_kind(const char *name)
{
    for (int kind = MODEL_FILE_NONE + 1; kind < MODEL_FILE_COUNT; kind++)
        if (name_matches(name, NAMES[kind]))
            return (enum model_file)kind;
    if (!name_matches(name, "*.txt *.md *.rst *.pdf"))
        return MODEL_FILE_NONE;
    char stem[NAME_MAX + 1];
    snprintf(stem, sizeof stem, "%.*s", (int)(strrchr(name, '.') - name), name);
    return name_matches(stem, LICENCES) ? MODEL_FILE_LICENCE : MODEL_FILE_NONE;
}

const char *model_file_folder(const struct quench_model *model, const char *name)
{
    const struct adapter *adapter = model->adapter;
    enum model_file kind = adapter ? model_file_kind(name) : MODEL_FILE_NONE;
    /* The base's licence and card still hold, and PEFT's README.md is a blank form. */
    if (adapter && kind != MODEL_FILE_LICENCE && folder_has(adapter->folder, name))
        return adapter->folder;
    return folder_has(model->folder, name) && !(adapter && adapter->hides[kind]) ? model->folder
                                                                                 : NULL;
}

const char *model_vocabulary_file(const struct quench_model *model)
{
    static const char *const names[] = {"tokenizer.json", "tekken.json",     "vocab.json",
                                        "tiktoken.model", "tokenizer.model", NULL};
    const char *const *name = names;
    while (*name && (!model_file_folder(model, *name) ||
                     (strcmp(*name, "vocab.json") == 0 && !model_file_folder(model, "merges.txt"))))
        name++;
    return *name;
}

int64_t model_file_bytes(const struct quench_model *model, const char *name)
{
    const char *folder = model_file_folder(model, name);
    char path[PATH_MAX];
    struct stat facts;
    snprintf(path, sizeof path, "%s/%s", folder ? folder : "", name);
    return folder && stat(path, &facts) == 0 ? facts.st_size : 0;
}
