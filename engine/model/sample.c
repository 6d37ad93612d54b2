/* A small llama with random weights and a tokenizer of single bytes. */
#include <math.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/architecture.h"
#include "engine/model/shards.h"

#define END_TOKEN "<|endoftext|>"

enum { BYTE_TOKENS = 256 };

static json_t *make_config(void)
{
    return json_pack("{s[s] ss si si si si si si si sf sf ss sb si si ss}", "architectures",
                     "LlamaForCausalLM", "model_type", "llama", "hidden_size", 256,
                     "intermediate_size", 768, "num_hidden_layers", 4, "num_attention_heads", 4,
                     "num_key_value_heads", 2, "vocab_size", 320, "max_position_embeddings", 4096,
                     "rms_norm_eps", 1e-5, "rope_theta", 1e4, "hidden_act", "silu",
                     "tie_word_embeddings", false, "bos_token_id", BYTE_TOKENS, "eos_token_id",
                     BYTE_TOKENS, "torch_dtype", "bfloat16");
}

/* A printable byte stands for itself, and the others for the code points from 256 on. */
static json_t *make_vocabulary(void)
{
    json_t *vocabulary = json_object();
    for (int byte = 0, spare = 256; byte < BYTE_TOKENS; byte++) {
        bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
        int point = printable ? byte : spare++;
        const char narrow[] = {(char)point, 0};
        const char wide[] = {(char)(0xc0 | point >> 6), (char)(0x80 | (point & 63)), 0};
        if (json_object_set_new(vocabulary, point < 128 ? narrow : wide, json_integer(byte))) {
            json_decref(vocabulary);
            return NULL;
        }
    }
    return vocabulary;
}

static json_t *make_byte_level(void)
{
    return json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false,
                     "trim_offsets", true, "use_regex", true);
}

static json_t *make_tokenizer(void)
{
    json_t *end =
        json_pack("{si ss sb sb sb sb sb}", "id", BYTE_TOKENS, "content", END_TOKEN, "single_word",
                  false, "lstrip", false, "rstrip", false, "normalized", false, "special", true);
    return json_pack("{ss s[o] sn so sn so s{ss so s[]}}", "version", "1.0", "added_tokens", end,
                     "normalizer", "pre_tokenizer", make_byte_level(), "post_processor", "decoder",
                     make_byte_level(), "model", "type", "BPE", "vocab", make_vocabulary(),
                     "merges");
}

static json_t *make_tokenizer_config(void)
{
    return json_pack("{ss ss ss}", "tokenizer_class", "PreTrainedTokenizerFast", "bos_token",
                     END_TOKEN, "eos_token", END_TOKEN);
}

/* Mean 0, variance 1 and nearly normal: a sum of four uniform numbers. */
static float random_normal(uint64_t *state)
{
    uint64_t bits = random_next(state);
    uint64_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return ((float)sum / 0xffff - 2) * sqrtf(3);
}

static void append_header(struct builder *file, const struct checkpoint *checkpoint)
{
    int64_t length = 0, offset = 0;
    builder_append(file, &length, sizeof length);
    builder_format(file, "{\"__metadata__\":{\"format\":\"pt\"}");
    for (int i = 0; i < checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        builder_format(file, ",\"%s\":{\"dtype\":\"BF16\",\"shape\":[", tensor->name);
        for (int axis = 0; axis < tensor->rank; axis++)
            builder_format(file, "%s%d", axis ? "," : "", (int)tensor->shape[axis]);
        builder_format(file, "],\"data_offsets\":[%d,%d]}", (int)offset,
                       (int)(offset + tensor->bytes));
        offset += tensor->bytes;
    }
    builder_format(file, "%-*s", (int)(8 - file->length % 8), "}");
    length = file->length - (int64_t)sizeof length;
    if (!file->failed)
        memcpy(file->text, &length, sizeof length);
}

/* Uneven norm gains give calibration something to find. */
static void append_values(struct builder *file, const struct tensor *tensor, uint64_t *state)
{
    float deviation = tensor->rank == 1 ? 0.3F : 1 / sqrtf((float)tensor->shape[1]);
    for (int64_t left = tensor_elements(tensor); left > 0; left--) {
        uint16_t value = float_to_bf16(deviation * random_normal(state) + (tensor->rank == 1));
        builder_append(file, &value, sizeof value);
    }
}

static enum quench_status write_weights(const char *path, struct quench_error *error)
{
    struct quench_model model = {.config = make_config(), .float_type = ELEMENT_BF16};
    if (!model.config)
        return FAIL_MEMORY(error);
    model.text_config = model.config;
    struct architecture architecture;
    enum quench_status status =
        architecture_open(&architecture, family_find("llama"), &model, error);
    if (status == QUENCH_OK)
        status = architecture_derive(&architecture, &model, error);
    struct builder file = {0};
    uint64_t state = 0;
    append_header(&file, &model.checkpoint);
    for (int i = 0; i < model.checkpoint.tensor_count; i++)
        append_values(&file, &model.checkpoint.tensors[i], &state);
    if (status == QUENCH_OK)
        status = file.failed ? FAIL_MEMORY(error) : file_save(path, file.text, file.length, error);
    free(file.text);
    checkpoint_close(&model.checkpoint);
    architecture_close(&architecture);
    json_decref(model.config);
    return status;
}

/* config.json is last, so that a folder which has it is whole. */
static const struct sample_file {
    const char *name;
    json_t *(*make)(void); /* NULL for the weights */
} FILES[] = {
    {SINGLE_SHARD, NULL},
    {"tokenizer.json", make_tokenizer},
    {"tokenizer_config.json", make_tokenizer_config},
    {"config.json", make_config},
};

static enum quench_status write_file(const char *folder, const struct sample_file *file,
                                     struct quench_error *error)
{
    char *path = string_format("%s/%s", folder, file->name);
    json_t *value = file->make ? file->make() : NULL;
    enum quench_status status = !path || (file->make && !value) ? FAIL_MEMORY(error)
                                : value                         ? json_file_save(path, value, error)
                                                                : write_weights(path, error);
    json_decref(value);
    free(path);
    return status;
}

enum quench_status quench_sample_model_write(const char *folder, const struct quench_model *like,
                                             struct quench_error *error)
{
    (void)like;
    for (int i = 0; i < COUNT_OF(FILES); i++) {
        if (folder_has(folder, FILES[i].name))
            return FAIL_INPUT(error, "%s already has a %s: give a new folder", folder,
                              FILES[i].name);
    }
    TRY(path_make_folders(folder, error));
    for (int i = 0; i < COUNT_OF(FILES); i++)
        TRY(write_file(folder, &FILES[i], error));
    return QUENCH_OK;
}
