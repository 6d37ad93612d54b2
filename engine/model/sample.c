/* Random weights and a tokenizer of single bytes: a small llama, or another model's shapes. */
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "engine/base/floats.h"
#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/pool.h"
#include "engine/base/string.h"
#include "engine/base/system.h"
#include "engine/model/architecture.h"
#include "engine/model/shards.h"

#define END_TOKEN "<|endoftext|>"

enum { BYTE_TOKENS = 256, PIECE_VALUES = 1 << 16 };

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

static int64_t bytes_of(const struct tensor *tensor)
{
    return tensor_elements(tensor) * element_bytes(ELEMENT_BF16);
}

/* With its length before it, and spaces after. */
static void append_header(struct builder *header, const struct checkpoint *checkpoint)
{
    int64_t length = 0, offset = 0;
    builder_append(header, &length, sizeof length);
    builder_format(header, "{\"__metadata__\":{\"format\":\"pt\"}");
    for (int i = 0; i < checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        builder_format(header, ",\"%s\":{\"dtype\":\"BF16\",\"shape\":[", tensor->name);
        for (int axis = 0; axis < tensor->rank; axis++)
            builder_format(header, "%s%lld", axis ? "," : "", (long long)tensor->shape[axis]);
        builder_format(header, "],\"data_offsets\":[%lld,%lld]}", (long long)offset,
                       (long long)offset + bytes_of(tensor));
        offset += bytes_of(tensor);
    }
    builder_format(header, "%-*s", (int)(8 - header->length % 8), "}");
    length = header->length - (int64_t)sizeof length;
    if (!header->failed)
        memcpy(header->text, &length, sizeof length);
}

struct filling {
    struct file file;
    int64_t start; /* of the data in the file */
    const struct tensor *tensor;
    int64_t before; /* the values of earlier tensors */
    pthread_mutex_t lock;
    struct quench_error failure;
};

/* A value depends only on its place in the file. Uneven norm gains give calibration work. */
static void write_piece(void *context, int64_t piece, int thread)
{
    (void)thread;
    struct filling *filling = context;
    const struct tensor *tensor = filling->tensor;
    bool is_gain = tensor->rank <= 1;
    float deviation = is_gain ? 0.3F : 1 / sqrtf((float)tensor->shape[tensor->rank - 1]);
    int64_t first = filling->before + piece * PIECE_VALUES;
    int64_t count = min64(PIECE_VALUES, tensor_elements(tensor) - piece * PIECE_VALUES);
    uint16_t values[PIECE_VALUES];
    uint64_t state = (uint64_t)first * UINT64_C(0x9e3779b97f4a7c15); /* random_next adds that */
    for (int64_t i = 0; i < count; i++)
        values[i] = float_to_bf16(deviation * random_normal(&state) + (float)is_gain);
    struct quench_error error;
    if (file_write(&filling->file, filling->start + 2 * first, values, 2 * count, &error) ==
        QUENCH_OK)
        return;
    pthread_mutex_lock(&filling->lock);
    filling->failure = error;
    pthread_mutex_unlock(&filling->lock);
}

static enum quench_status write_values(struct filling *filling, const struct checkpoint *checkpoint,
                                       struct quench_error *error)
{
    struct pool *pool;
    TRY(pool_open(system_cores(), &pool, error));
    for (int i = 0; i < checkpoint->tensor_count && filling->failure.status == QUENCH_OK; i++) {
        filling->tensor = &checkpoint->tensors[i];
        int64_t values = tensor_elements(filling->tensor);
        pool_run(pool, divide_up(values, PIECE_VALUES), write_piece, filling);
        filling->before += values;
    }
    pool_close(pool);
    if (filling->failure.status == QUENCH_OK)
        return file_sync(&filling->file, error);
    *error = filling->failure;
    return error->status;
}

static enum quench_status write_weights(const char *path, const struct checkpoint *checkpoint,
                                        struct quench_error *error)
{
    struct builder header = {0};
    append_header(&header, checkpoint);
    struct filling filling = {.start = header.length, .lock = PTHREAD_MUTEX_INITIALIZER};
    enum quench_status status =
        header.failed ? FAIL_MEMORY(error) : file_open(&filling.file, path, FILE_UPDATE, error);
    if (status == QUENCH_OK)
        status = file_write(&filling.file, 0, header.text, header.length, error);
    if (status == QUENCH_OK)
        status = write_values(&filling, checkpoint, error);
    file_close(&filling.file);
    free(header.text);
    if (status != QUENCH_OK)
        (void)path_remove(path, &(struct quench_error){0});
    return status;
}

static enum quench_status check_shapes(const struct quench_model *model, const char *folder,
                                       struct quench_error *error)
{
    const struct checkpoint *checkpoint = &model->checkpoint;
    int64_t bytes = 0, free_bytes = path_free_bytes(folder);
    bool plain = checkpoint->tensor_count && !json_object_get(model->config, "quantization_config");
    for (int i = 0; i < checkpoint->tensor_count; i++) {
        const char *name = checkpoint->tensors[i].name;
        plain &= tensor_type_is_float(checkpoint->tensors[i].type) &&
                 !name[strspn(name, PLAIN_CHARACTERS)];
        bytes += bytes_of(&checkpoint->tensors[i]);
    }
    if (!plain)
        return FAIL_INPUT(error,
                          "--like needs a model that is not quantized, and whose tensors are "
                          "known and all hold floats: name another");
    if (free_bytes >= 0 && bytes > free_bytes)
        return FAIL(error, QUENCH_NO_FIT,
                    "the disk of %s has %s free, and the model takes %s: make room, or lower "
                    "num_hidden_layers in a copy of its config.json",
                    folder, quench_format_size(free_bytes).text, quench_format_size(bytes).text);
    return QUENCH_OK;
}

/* config.json is last, so that a folder which has it is whole. */
static const char *const FILES[] = {SINGLE_SHARD, "tokenizer.json", "tokenizer_config.json",
                                    "config.json"};

static enum quench_status write_model(const char *folder, const struct quench_model *model,
                                      struct quench_error *error)
{
    for (int i = 0; i < COUNT_OF(FILES); i++)
        if (folder_has(folder, FILES[i]))
            return FAIL_INPUT(error, "%s already has a %s: give a new folder", folder, FILES[i]);
    TRY(check_shapes(model, folder, error));
    TRY(path_make_folders(folder, error));
    json_t *values[] = {NULL, make_tokenizer(), make_tokenizer_config(),
                        json_incref(model->config)};
    enum quench_status status = QUENCH_OK;
    for (int i = 0; i < COUNT_OF(FILES); i++) {
        char *path = string_format("%s/%s", folder, FILES[i]);
        if (status == QUENCH_OK)
            status = !path || (i && !values[i]) ? FAIL_MEMORY(error)
                     : i                        ? json_file_save(path, values[i], error)
                                                : write_weights(path, &model->checkpoint, error);
        json_decref(values[i]);
        free(path);
    }
    return status;
}

enum quench_status quench_sample_model_write(const char *folder, const struct quench_model *like,
                                             struct quench_error *error)
{
    if (like)
        return write_model(folder, like, error);
    struct quench_model model = {.config = make_config(), .float_type = ELEMENT_BF16};
    if (!model.config)
        return FAIL_MEMORY(error);
    model.text_config = model.config;
    struct architecture architecture;
    enum quench_status status =
        architecture_open(&architecture, family_find("llama"), &model, error);
    if (status == QUENCH_OK)
        status = architecture_derive(&architecture, &model, error);
    if (status == QUENCH_OK)
        status = write_model(folder, &model, error);
    checkpoint_close(&model.checkpoint);
    architecture_close(&architecture);
    json_decref(model.config);
    return status;
}
