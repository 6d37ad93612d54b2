/* Reading checkpoints that are written here, byte by byte, and the tables made from them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/base/floats.h"
#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/base/system.h"
#include "engine/model/fingerprint.h"

#define LAYER "model.layers.0."

static char folder[64];
static struct quench_error error;

static int make_folder(void **state)
{
    (void)state;
    snprintf(folder, sizeof folder, "/tmp/quench-model-XXXXXX");
    return mkdtemp(folder) ? 0 : -1;
}

static int remove_folder(void **state)
{
    (void)state;
    return path_remove(folder, &error);
}

static void write_file(const char *name, const void *bytes, int64_t count)
{
    assert_int_equal(save_in_folder(folder, name, bytes, count, &error), QUENCH_OK);
}

/* With ' for ". */
static void write_json(const char *name, const char *json)
{
    char text[1024];
    int length = snprintf(text, sizeof text, "%s", json);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    write_file(name, text, length);
}

struct entry {
    const char *name;
    enum tensor_type type; /* F32, BF16 or a type of one byte */
    int64_t shape[3];
};

/* Element i of any tensor. Exact in bf16. */
static float value_at(int64_t i)
{
    return (float)(i * 7 % 251 + 1);
}

static uint8_t byte_at(int64_t i)
{
    return (uint8_t)(i * 7 % 127 + (i % 3 ? 0 : 128));
}

static void append_element(struct builder *data, enum tensor_type type, int64_t i)
{
    float single = value_at(i);
    uint16_t half = float_to_bf16(single);
    uint8_t byte = byte_at(i);
    const void *stored = type == TENSOR_F32 ? (void *)&single : &byte;
    builder_append(data, type == TENSOR_BF16 ? &half : stored, tensor_type_bytes(type));
}

/* The caller frees the text. */
static struct builder make_shard(const struct entry *entries, int count)
{
    struct builder file = {0}, data = {0};
    builder_format(&file, "length..{");
    for (const struct entry *entry = entries; entry < entries + count; entry++) {
        int64_t elements = 1, begin = data.length;
        builder_format(&file, "%s\"%s\":{\"dtype\":\"%s\",\"shape\":[", entry == entries ? "" : ",",
                       entry->name, tensor_type_name(entry->type));
        for (int axis = 0; axis < 3 && entry->shape[axis]; elements *= entry->shape[axis++])
            builder_format(&file, "%s%" PRId64, axis ? "," : "", entry->shape[axis]);
        for (int64_t i = 0; i < elements; i++)
            append_element(&data, entry->type, i);
        builder_format(&file, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", begin, data.length);
    }
    builder_format(&file, "}");
    int64_t length = file.length - 8;
    memcpy(file.text, &length, sizeof length);
    builder_append(&file, data.text, data.length);
    free(data.text);
    return file;
}

static void write_shard(const char *name, const struct entry *entries, int count)
{
    struct builder file = make_shard(entries, count);
    write_file(name, file.text, file.length);
    free(file.text);
}

static struct quench_model *open_model(void)
{
    struct quench_model *model;
    if (quench_model_open(folder, QUENCH_FETCH_CONFIG, NULL, &model, &error) != QUENCH_OK)
        fail_msg("%s", error.message);
    return model;
}

static int module_named(const struct quench_model *model, const char *name)
{
    for (int i = 0; i < model->info.module_count; i++) {
        if (strcmp(model->modules[i].about.name, name) == 0)
            return i;
    }
    fail_msg("no module %s", name);
    return NONE;
}

/* E4M3 by its definition: a sign, 4 bits of exponent with bias 7, and 3 of fraction. */
static float e4m3(uint8_t byte)
{
    int exponent = byte >> 3 & 15;
    float size = (float)(exponent > 0) + (float)(byte & 7) / 8;
    return (byte & 128 ? -size : size) * exp2f((float)max64(exponent, 1) - 7);
}

static void fp8_blocks_may_be_partial_and_scales_elsewhere(void **state)
{
    (void)state;
    enum { EXPERTS = 2, ROWS = 130, COLUMNS = 200 };
    const struct entry weights = {
        LAYER "mlp.experts.down_proj", TENSOR_F8_E4M3, {EXPERTS, ROWS, COLUMNS}};
    write_shard("a.safetensors", &weights, 1);
    write_json("config.json", "{'model_type': 'novel', 'quantization_config':"
                              " {'quant_method': 'fp8', 'weight_block_size': [128, 64]}}");
    for (int as_bytes = 0; as_bytes < 2; as_bytes++) {
        const struct entry scales = {LAYER "mlp.experts.down_proj_scale_inv",
                                     as_bytes ? TENSOR_U8 : TENSOR_F32,
                                     {EXPERTS, 2, 4}};
        write_shard("b.safetensors", &scales, 1);
        struct quench_model *model = open_model();
        assert_int_equal(model->info.parameters, EXPERTS * ROWS * COLUMNS);
        static float values[(ROWS - 3) * COLUMNS];
        enum element type;
        assert_int_equal(weights_read_rows(&model->weights, 1, 3, ROWS - 3, values, &type, &error),
                         QUENCH_OK);
        assert_int_equal(type, ELEMENT_F32);
        for (int i = 0; i < COUNT_OF(values); i++) {
            int row = 3 + i / COLUMNS, column = i % COLUMNS,
                block = 8 + row / 128 * 4 + column / 64;
            float scale = as_bytes ? exp2f((float)byte_at(block) - 127) : value_at(block);
            assert_true(values[i] == e4m3(byte_at((ROWS + row) * COLUMNS + column)) * scale);
        }
        quench_model_close(model);
    }
}

/* Rows 1 and 2 must be the stored elements first + row * row_step + column * column_step. */
static void assert_rows(const struct quench_model *model, const char *name, int64_t first,
                        int64_t row_step, int64_t column_step)
{
    int module = module_named(model, name);
    int64_t columns = model->modules[module].about.columns;
    uint16_t values[64];
    enum element type;
    assert_int_equal(weights_read_rows(&model->weights, module, 1, 2, values, &type, &error),
                     QUENCH_OK);
    assert_int_equal(type, ELEMENT_BF16);
    for (int64_t i = 0; i < 2 * columns; i++)
        assert_true(bf16_to_float(values[i]) ==
                    value_at(first + (1 + i / columns) * row_step + i % columns * column_step));
    int64_t rows = model->modules[module].about.rows;
    assert_int_equal(weights_read_rows(&model->weights, module, rows, 1, values, &type, &error),
                     QUENCH_FAILED);
}

static void stacked_experts_are_cut_apart(void **state)
{
    (void)state;
    write_json("config.json", "{'model_type': 'novel', 'hidden_size': 5}");
    const struct entry plain = {
        LAYER "block_sparse_moe.input_linear.weight", TENSOR_BF16, {3, 8, 5}};
    write_shard("model.safetensors", &plain, 1);
    struct quench_model *model = open_model();
    assert_int_equal(model->info.module_count, 6);
    assert_rows(model, LAYER "block_sparse_moe.experts.2.gate_proj", 80, 5, 1);
    assert_rows(model, LAYER "block_sparse_moe.experts.2.up_proj", 100, 5, 1);
    quench_model_close(model);

    const struct entry turned[] = {{LAYER "mlp.experts.gate_up_proj", TENSOR_BF16, {3, 5, 10}},
                                   {LAYER "mlp.experts.down_proj", TENSOR_BF16, {3, 5, 5}}};
    write_shard("model.safetensors", turned, COUNT_OF(turned));
    model = open_model();
    assert_rows(model, LAYER "mlp.experts.2.gate_up_proj", 100, 1, 10);
    assert_rows(model, LAYER "mlp.experts.1.down_proj", 25, 1, 5);
    quench_model_close(model);
}

static void names_give_order_roles_and_fusion(void **state)
{
    (void)state;
    static const struct {
        const char *name, *facts; /* block, role, layer, expert, fused, extra */
    } expected[] = {
        {"model.embed_tokens", "none embedding -1 -1 0 0"},
        {"model.layers.2.self_attn.q_proj", "attention q 2 -1 1 0"},
        {"model.layers.2.self_attn.k_proj", "attention k 2 -1 1 0"},
        {"model.layers.2.self_attn.o_proj", "attention o 2 -1 3 0"},
        {"model.layers.2.mlp.gate", "mlp router 2 -1 4 0"},
        {"model.layers.2.mlp.experts.9.w1", "experts gate 2 9 5 0"},
        {"model.layers.2.mlp.experts.9.w3", "experts up 2 9 5 0"},
        {"model.layers.2.mlp.experts.10.w2", "experts down 2 10 5 0"},
        {"model.layers.2.mlp.shared_expert.gate_proj", "shared_expert gate 2 -1 8 0"},
        {"model.layers.2.mlp.shared_expert.up_proj", "shared_expert up 2 -1 8 0"},
        {"model.layers.10.linear_attn.in_proj_qkv", "attention qkv 10 -1 10 0"},
        {"model.layers.10.linear_attn.in_proj_z", "attention attn_gate 10 -1 10 0"},
        {"model.layers.10.mystery", "none other 10 -1 12 0"},
        {"lm_head", "none head -1 -1 13 0"},
        {"mtp.layers.0.mlp.up_proj", "mlp up 11 -1 14 1"},
        {"model.layers.11.eh_proj", "none other 11 -1 15 1"},
        {"visual.blocks.0.attn.q_proj", "none other -1 -1 16 1"},
    };
    char names[COUNT_OF(expected)][64], facts[64];
    struct entry entries[COUNT_OF(expected)];
    for (int i = 0; i < COUNT_OF(expected); i++) {
        snprintf(names[i], sizeof names[i], "%s.weight", expected[i].name);
        entries[i] = (struct entry){names[i], TENSOR_BF16, {2, 2}};
    }
    write_shard("model.safetensors", entries, COUNT_OF(entries));
    write_json("config.json", "{'model_type': 'novel', 'num_hidden_layers': 11}");
    struct quench_model *model = open_model();
    assert_int_equal(model->info.module_count, COUNT_OF(expected));
    assert_int_equal(model->info.parameters, 4 * (COUNT_OF(expected) - 2));
    for (int i = 0; i < COUNT_OF(expected); i++) {
        const struct quench_module *module = quench_model_module(model, i);
        snprintf(facts, sizeof facts, "%s %s %d %d %d %d", quench_block_name(module->block),
                 quench_role_name(module->role), module->layer, module->expert, module->fused,
                 module->extra);
        assert_string_equal(module->name, expected[i].name);
        assert_string_equal(facts, expected[i].facts);
    }
    quench_model_close(model);
}

/* A shard either is refused, or has only tensors that lie inside it. */
static void damaged_shards_are_refused_or_readable(void **state)
{
    (void)state;
    const struct entry entries[] = {{"a.weight", TENSOR_BF16, {2, 3}}, {"b", TENSOR_F32, {4}}};
    struct builder sound = make_shard(entries, COUNT_OF(entries));
    char path[128], bytes[256];
    snprintf(path, sizeof path, "%s/model.safetensors", folder);
    struct file file;
    assert_int_equal(file_open(&file, path, FILE_UPDATE, &error), QUENCH_OK);
    for (int64_t at = 0; at < sound.length; at++) {
        for (const char *change = "09-\"]\xff"; change; change = *change ? change + 1 : NULL) {
            int64_t length = *change ? sound.length : at;
            assert_int_equal(file_write(&file, 0, sound.text, sound.length, &error), QUENCH_OK);
            assert_int_equal(file_write(&file, at, change, 1, &error), QUENCH_OK);
            assert_int_equal(file_resize(&file, length, &error), QUENCH_OK);
            struct checkpoint checkpoint;
            enum quench_status status = checkpoint_open(folder, &checkpoint, &error);
            assert_true(status == QUENCH_BAD_INPUT || (status == QUENCH_OK && length > at));
            for (int i = 0; i < checkpoint.tensor_count; i++) {
                int64_t count = checkpoint.tensors[i].bytes;
                assert_in_range(count, 0, length);
                assert_int_equal(checkpoint_read(&checkpoint, i, 0, bytes, count, &error),
                                 QUENCH_OK);
            }
            checkpoint_close(&checkpoint);
        }
    }
    file_close(&file);
    free(sound.text);
}

#define SIZES "'hidden_size': 64, 'intermediate_size': 64, 'num_hidden_layers': 6, 'head_dim': 8,"

static void old_and_new_spellings_give_the_same_decoder(void **state)
{
    (void)state;
    static const char *const spellings[] = {
        "{'model_type': 'gemma3', 'torch_dtype': 'float16', 'text_config': {" SIZES
        " 'rope_scaling': {'type': 'linear', 'factor': 8}, 'rope_local_base_freq': 256}}",
        "{'model_type': 'gemma3_text', 'dtype': 'float16', 'torch_dtype': 'float32'," SIZES
        " 'rope_parameters': {'sliding_attention': {'rope_theta': 256},"
        " 'full_attention': {'rope_type': 'linear', 'factor': 8, 'rope_theta': 1e6}}}",
    };
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        write_json("config.json", spellings[i]);
        struct quench_model *model = open_model();
        const struct decoder *decoder = model->decoder;
        const struct rope *local = decoder_op(decoder, 4, OP_ROPE)->rope.table;
        const struct rope *full = decoder_op(decoder, 5, OP_ROPE)->rope.table;
        assert_int_equal(model->float_type, ELEMENT_F16);
        assert_int_equal(decoder_attention(decoder, 4)->window, 4096);
        assert_int_equal(decoder_attention(decoder, 5)->window, 0);
        assert_float_equal(local->frequencies[2], 1.0 / 16, 1e-8);
        assert_float_equal(full->frequencies[2], 1e-3 / 8, 1e-10);
        assert_true(model->modules[decoder->head].about.tied);
        assert_int_equal(model->modules[decoder->head].tensor,
                         model->modules[decoder->embedding].tensor);
        quench_model_close(model);
    }
}

/* Pages of code, which a first open touches, belong to the program and not to the model. */
static void assert_memory_is_bounded(void)
{
    quench_model_close(open_model());
    memory_trim();
    system_reset_peak();
    int64_t before = system_resident_bytes(), counter_lag = 512 * KIB;
    struct quench_model *model = open_model();
    int64_t held = system_resident_bytes() - before, peak = system_peak_bytes() - before;
    assert_in_range(model->table_bytes, held - counter_lag, held * 5 / 4 + counter_lag);
    assert_in_range(model->table_bytes + model->opening_bytes, peak - counter_lag, 2 * peak);
    quench_model_close(model);
}

static void memory_figures_are_upper_bounds(void **state)
{
    (void)state;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip();
#endif
    write_json("config.json", "{'model_type': 'deepseek_v3', 'hidden_size': 7168,"
                              " 'intermediate_size': 18432, 'num_hidden_layers': 61,"
                              " 'quantization_config': {'quant_method': 'fp8'}}");
    assert_memory_is_bounded();

    enum { COUNT = 20000 };
    static char names[COUNT][64];
    static struct entry entries[COUNT];
    for (int i = 0; i < COUNT; i++) {
        snprintf(names[i], sizeof names[i], LAYER "mlp.experts.%d.up_proj.weight", i);
        entries[i] = (struct entry){names[i], TENSOR_BF16, {1, 1}};
    }
    write_shard("model.safetensors", entries, COUNT);
    write_json("config.json", "{'model_type': 'novel'}");
    assert_memory_is_bounded();
}

/* After reading a stretch from the middle of a tensor, and one from its start. */
static uint64_t weights_hash(int64_t count)
{
    uint64_t value;
    static char bytes[20000];
    struct quench_model *model = open_model();
    const struct checkpoint *checkpoint = &model->checkpoint;
    assert_int_equal(checkpoint_hash_begin(checkpoint, &error), QUENCH_OK);
    assert_int_equal(checkpoint_read(checkpoint, 0, 2 * count, bytes, count, &error), QUENCH_OK);
    assert_int_equal(checkpoint_read(checkpoint, 0, 0, bytes, count, &error), QUENCH_OK);
    assert_int_equal(checkpoint_hash_finish(checkpoint, NULL, &value, &error), QUENCH_OK);
    quench_model_close(model);
    return value;
}

static void the_hash_follows_the_weights_and_not_the_reads(void **state)
{
    (void)state;
    const struct entry entry = {LAYER "mlp.up_proj.weight", TENSOR_BF16, {300, 100}};
    write_shard("model.safetensors", &entry, 1);
    write_json("config.json", "{'model_type': 'novel'}");
    uint64_t first = weights_hash(0);
    const int64_t counts[] = {1, 4096, 5000, 20000};
    for (int i = 0; i < COUNT_OF(counts); i++)
        assert_int_equal(weights_hash(counts[i]), first);
    char path[128];
    struct file file;
    snprintf(path, sizeof path, "%s/model.safetensors", folder);
    assert_int_equal(file_open(&file, path, FILE_UPDATE, &error), QUENCH_OK);
    assert_int_equal(file_write(&file, file_size(&file) - 30000, "new", 3, &error), QUENCH_OK);
    file_close(&file);
    assert_int_not_equal(weights_hash(5000), first);
}

static void note_id(void *list, const char *id)
{
    builder_format(list, "%s;", id);
}

static void the_cache_lists_models_that_have_a_config(void **state)
{
    (void)state;
    write_json("models--a--one-1.5/refs/main", "abc\n");
    write_json("models--a--one-1.5/snapshots/abc/config.json", "{}");
    write_json("models--b--empty/refs/main", "abc");
    write_json("datasets--c--d/refs/main", "abc");
    write_json("datasets--c--d/snapshots/abc/config.json", "{}");
    setenv("HF_HUB_CACHE", folder, 1);
    struct builder list = {0};
    quench_hub_cached(note_id, &list);
    char *text = builder_finish(&list);
    assert_string_equal(text, "a/one-1.5;");
    free(text);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, make_folder, remove_folder)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(fp8_blocks_may_be_partial_and_scales_elsewhere),
        IN_FOLDER(stacked_experts_are_cut_apart),
        IN_FOLDER(names_give_order_roles_and_fusion),
        IN_FOLDER(damaged_shards_are_refused_or_readable),
        IN_FOLDER(old_and_new_spellings_give_the_same_decoder),
        IN_FOLDER(memory_figures_are_upper_bounds),
        IN_FOLDER(the_hash_follows_the_weights_and_not_the_reads),
        IN_FOLDER(the_cache_lists_models_that_have_a_config),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
