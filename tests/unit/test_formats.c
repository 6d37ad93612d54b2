#include <math.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/base/floats.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/formats/bits.h"
#include "engine/formats/compressed_tensors/container.h"
#include "engine/formats/compressed_tensors/packed.h"
#include "engine/formats/hf/dense.h"
#include "engine/formats/hf/sharding.h"
#include "engine/formats/reader.h"
#include "tests/unit/formats_fixture.h"

static const struct container *const packed = &compressed_tensors_container;

/* ---- Checks on a finished output ---- */

static void check_sizes(const struct fixture *fixture, const struct checkpoint *written)
{
    const struct container *container = fixture->output.container;
    struct layout_totals totals = container->measure(&fixture->qconfig);
    int64_t bytes = 0, module_bytes = 0;
    for (int i = 0; i < written->tensor_count; i++) {
        const struct tensor *tensor = &written->tensors[i];
        assert_int_equal(tensor->offset % tensor_type_bytes(tensor->type), 0);
        bytes += tensor->bytes;
        if (tensor->rank > 1 || string_ends_with(tensor->name, ".weight_shape"))
            module_bytes += tensor->bytes;
    }
    assert_int_equal(totals.tensor_count, written->tensor_count);
    assert_int_equal(totals.tensor_bytes, bytes);

    for (int i = 0; i < written->shard_count; i++) {
        int64_t header;
        ASSERT_OK(file_read(&written->shards[i], 0, &header, 8, &error));
        bytes -= file_size(&written->shards[i]) - 8 - header;
    }
    assert_int_equal(bytes, 0);

    for (int i = 0; i < fixture->model->info.module_count; i++)
        if (fixture->qconfig.modules[i].action != QUENCH_DROP)
            module_bytes -=
                container->module_bytes(fixture->model, i, qconfig_scheme(&fixture->qconfig, i));
    if (!qconfig_unties_head(&fixture->qconfig))
        assert_int_equal(module_bytes, 0);
}

static void check_module(const struct fixture *fixture, const struct reader *reader, int module)
{
    const struct quench_module *about = &fixture->model->modules[module].about;
    int64_t columns = about->columns, count = about->rows * columns, middle = about->rows / 3;
    float *expected = fixture_expected(fixture, module);
    float *values = NEW(float, count);
    enum element type;
    ASSERT_OK(
        weights_read_rows(reader_weights(reader), module, 0, about->rows, values, &type, &error));
    floats_widen(values, type, count);
    assert_memory_equal(values, expected, count * sizeof *values);
    if (qconfig_scheme(&fixture->qconfig, module)) {
        ASSERT_OK(fixture->output.container->read_rows(&fixture->output, module, middle, middle,
                                                       values, &error));
        assert_memory_equal(values, expected + middle * columns, middle * columns * sizeof *values);
    }
    free(values);
    free(expected);
}

static void check_other_tensors(const struct fixture *fixture, const struct checkpoint *written)
{
    const struct checkpoint *source = &fixture->model->checkpoint;
    for (int i = 0; i < source->tensor_count; i++) {
        const struct tensor_use *use = &fixture->model->uses[i];
        int copy = checkpoint_find(written, source->tensors[i].name);
        if (use->first_module != NONE)
            continue;
        if (use->extra && qconfig_drops_layers(&fixture->qconfig, use->layer, use->layer)) {
            assert_int_equal(copy, NONE);
            continue;
        }
        char before[256], after[256];
        int64_t bytes = source->tensors[i].bytes;
        assert_int_not_equal(copy, NONE);
        ASSERT_OK(checkpoint_read(source, i, 0, before, bytes, &error));
        ASSERT_OK(checkpoint_read(written, copy, 0, after, bytes, &error));
        assert_memory_equal(before, after, bytes);
    }
}

static void convert_and_check(struct fixture *fixture, const struct container *container)
{
    fixture_convert(fixture, container);
    struct checkpoint written;
    ASSERT_OK(checkpoint_open(fixture->output.folder, &written, &error));
    check_sizes(fixture, &written);
    check_other_tensors(fixture, &written);
    checkpoint_close(&written);

    struct reader *reader;
    ASSERT_OK(reader_open(fixture->output.folder, fixture->model, &reader, &error));
    for (int i = 0; i < fixture->model->info.module_count; i++)
        if (fixture->qconfig.modules[i].action != QUENCH_DROP)
            check_module(fixture, reader, i);
    reader_close(reader);
}

static bool output_has(const struct fixture *fixture, const char *tensor)
{
    struct checkpoint written;
    ASSERT_OK(checkpoint_open(fixture->output.folder, &written, &error));
    bool found = checkpoint_find(&written, tensor) != NONE;
    checkpoint_close(&written);
    return found;
}

/* `path` is keys joined by slashes. A NULL `expected` means absent. */
static void check_config(const struct fixture *fixture, const char *path, const char *expected)
{
    json_t *config;
    ASSERT_OK(json_file_load(fixture_path(fixture, "output/config.json"), &config, &error));
    json_t *value = config;
    char *keys = string_copy(path), *rest = keys;
    while (rest)
        value = json_object_get(value, strsep(&rest, "/"));
    char *text = value ? json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT) : NULL;
    assert_string_equal(text ? text : "(absent)", expected ? expected : "(absent)");
    free(text);
    free(keys);
    json_decref(config);
}

/* ---- Tests ---- */

static void codes_straddle_words_as_in_compressed_tensors(void **state)
{
    (void)state;
    uint8_t codes[32], stream[12 + BITS_SLACK];
    for (int i = 0; i < 32; i++)
        codes[i] = i % 8;
    bits_pack(stream, codes, 32, 3);
    const uint32_t words[] = {0x88FAC688, 0xC688FAC6, 0xFAC688FA};
    assert_memory_equal(stream, words, sizeof words);
}

static void every_width_and_length_packs_bit_by_bit(void **state)
{
    uint64_t random = 0;
    (void)state;
    for (int bits = 1; bits <= 8; bits++) {
        for (int count = 1; count <= 70; count++) {
            uint8_t codes[70], back[70 + BITS_SLACK], stream[72 + BITS_SLACK], plain[72] = {0};
            for (int i = 0; i < count; i++)
                codes[i] = random_next(&random) % (1U << bits);
            for (int i = 0; i < count * bits; i++)
                plain[i / 8] |= (codes[i / bits] >> i % bits & 1) << i % 8;
            memset(stream, 0xff, sizeof stream);
            bits_pack(stream, codes, count, bits);
            assert_memory_equal(stream, plain, 4 * bits_words(count, bits));
            bits_unpack(back, stream, count, bits);
            assert_memory_equal(back, codes, count);
        }
    }
}

static void schemes_have_one_name(void **state)
{
    static const char *const names[][2] = {{"w4a16", "W4A16"},
                                           {"W4A16_ASYM", "W4A16-asym"},
                                           {"W3A16-asym-G64", "W3A16-g64-asym"},
                                           {"W8A16-channel-sym", "W8A16-channel"}};
    struct fixture *fixture = *state;
    struct scheme scheme;
    fixture_open(fixture, 0);
    for (int i = 0; i < COUNT_OF(names); i++) {
        ASSERT_OK(packed->parse_scheme(fixture->model, names[i][0], &scheme, &error));
        assert_string_equal(scheme.name, names[i][1]);
    }
    ASSERT_REFUSED(packed->parse_scheme(fixture->model, "W5A16", &scheme, &error), "5-bit");
    ASSERT_REFUSED(packed->parse_scheme(fixture->model, "W4A16-g", &scheme, &error), "unknown");
    ASSERT_REFUSED(packed->parse_scheme(fixture->model, "W4A16-g3", &scheme, &error), "range");
    ASSERT_OK(packed->parse_scheme(fixture->model, "W4A16-g64", &scheme, &error));
    ASSERT_REFUSED(packed->accepts(fixture->model, 1, &scheme, &error), "W4A16-g32");
}

static void assign_mixture(struct fixture *fixture)
{
    fixture_assign(fixture, "*.[01].self_attn.[qkv]_proj", "W8A16-channel-asym");
    fixture_assign(fixture, "*.0.self_attn.o_proj", "W2A16-g16-asym");
    fixture_assign(fixture, "*.0.mlp.experts.*", "W3A16-g8-asym");
    fixture_assign(fixture, "*.1.mlp.experts.[02].*", "W4A16-g8");
}

static void every_source_form_round_trips_in_every_container(void **state)
{
    static const int forms[] = {0, SOURCE_TIED | SOURCE_FUSED, SOURCE_TRANSPOSED, SOURCE_FP8};
    struct fixture *fixture = *state;
    for (int i = 0; i < COUNT_OF(forms); i++) {
        fixture_open(fixture, forms[i]);
        assign_mixture(fixture);
        convert_and_check(fixture, packed);
        assert_true(output_has(fixture, "model.layers.1.mlp.experts.1.down_proj.weight"));
        convert_and_check(fixture, &dense_container);
        check_config(fixture, "quantization_config", NULL);
        assert_int_equal(output_has(fixture, "model.layers.0.mlp.experts.down_proj"),
                         (forms[i] & (SOURCE_FUSED | SOURCE_TRANSPOSED)) != 0);
    }
}

static void kept_experts_stay_fused(void **state)
{
    struct fixture *fixture = *state;
    fixture_open(fixture, SOURCE_FUSED);
    fixture_assign(fixture, "*.0.mlp.experts.*", "W4A16-g8");
    convert_and_check(fixture, packed);
    assert_true(output_has(fixture, "model.layers.1.mlp.experts.gate_up_proj"));
    assert_false(output_has(fixture, "model.layers.0.mlp.experts.gate_up_proj"));
}

static void quantizing_either_end_unties_the_head(void **state)
{
    static const char *const ends[] = {"lm_head", "model.embed_tokens"};
    struct fixture *fixture = *state;
    for (int i = 0; i < 4; i++) {
        const struct container *container = i % 2 ? &dense_container : packed;
        fixture_open(fixture, SOURCE_TIED);
        fixture_convert(fixture, container);
        check_config(fixture, "tie_word_embeddings", "true");
        assert_false(output_has(fixture, "lm_head.weight"));
        fixture_assign(fixture, ends[i / 2], "W8A16-g32");
        convert_and_check(fixture, container);
        check_config(fixture, "tie_word_embeddings", "false");
    }
}

static void a_dropped_layer_leaves_nothing(void **state)
{
    struct fixture *fixture = *state;
    fixture_open(fixture, SOURCE_FUSED);
    fixture_assign(fixture, "model.layers.2.*", "drop");
    for (int i = 0; i < 2; i++) {
        convert_and_check(fixture, i ? &dense_container : packed);
        assert_false(output_has(fixture, "model.layers.2.input_layernorm.weight"));
        assert_false(output_has(fixture, "model.layers.2.mlp.experts.down_proj"));
        check_config(fixture, "num_nextn_predict_layers", "0");
    }
    fixture_assign(fixture, "model.layers.2.mlp.experts.1.*", "keep");
    convert_and_check(fixture, packed);
    check_config(fixture, "num_nextn_predict_layers", "1");
    output_close(&fixture->output);
    ASSERT_REFUSED(output_open(&fixture->output, &dense_container, &fixture->qconfig,
                               fixture_path(fixture, "partial"), &error),
                   "cannot drop a part");
}

static enum quench_status lay_out_small(const struct qconfig *qconfig, struct layout *layout,
                                        struct quench_error *fault)
{
    return sharding_lay_out(qconfig, compressed_tensors_packing, 12000, layout, fault);
}

static void shards_keep_a_module_together(void **state)
{
    static struct container small;
    struct fixture *fixture = *state;
    small = *packed;
    small.lay_out = lay_out_small;
    fixture_open(fixture, 0);
    assign_mixture(fixture);
    convert_and_check(fixture, &small);
    assert_true(fixture->output.layout.file_count > 10);
    assert_true(path_exists(fixture_path(fixture, "output/model.safetensors.index.json")));

    struct checkpoint written;
    ASSERT_OK(checkpoint_open(fixture->output.folder, &written, &error));
    for (int i = 0; i < written.tensor_count; i++) /* by name, so a module's tensors follow */
        if (strstr(written.tensors[i].name, ".weight_s") ||
            strstr(written.tensors[i].name, "_zero"))
            assert_int_equal(written.tensors[i].shard, written.tensors[i - 1].shard);
    checkpoint_close(&written);
}

static void opening_again_keeps_the_data(void **state)
{
    struct fixture *fixture = *state;
    char *before, *after;
    int64_t size, size_after;
    fixture_open(fixture, 0);
    assign_mixture(fixture);
    fixture_convert(fixture, packed);
    ASSERT_OK(file_load(fixture->output.files[0].path, GIB, &before, &size, &error));
    output_close(&fixture->output);
    ASSERT_OK(output_open(&fixture->output, packed, &fixture->qconfig,
                          fixture_path(fixture, "output"), &error));
    ASSERT_OK(file_load(fixture->output.files[0].path, GIB, &after, &size_after, &error));
    assert_int_equal(size, size_after);
    assert_memory_equal(before, after, size);
    free(before);
    free(after);
}

static void the_config_names_exactly_what_was_written(void **state)
{
    struct fixture *fixture = *state;
    fixture_open(fixture, SOURCE_TIED);
    fixture_assign(fixture, "*_proj", "W4A16-g8");
    fixture_convert(fixture, packed);
    check_config(fixture, "quantization_config/config_groups/group_0/targets", "[\"Linear\"]");
    check_config(fixture, "quantization_config/ignore",
                 "[\"model.layers.0.mlp.gate\",\"model.layers.1.mlp.gate\",\"lm_head\","
                 "\"model.layers.2.mlp.gate\"]");

    fixture_assign(fixture, "*", "keep");
    fixture_assign(fixture, "*.0.self_attn.o_proj", "W8A16-channel");
    fixture_assign(fixture, "*.[01].mlp.experts.*.up_proj", "W3A16-g8-asym");
    fixture->qconfig.modules[1] = (struct assignment){QUENCH_QUANTIZE, 1};
    fixture_assign(fixture, "*.1.mlp.experts.[02].down_proj", "W2A16-g8");
    fixture_convert(fixture, packed);
    check_config(fixture, "quantization_config/config_groups/group_0/targets",
                 "[\"re:model\\\\.layers\\\\.(0|1)\\\\.mlp\\\\.experts\\\\.\\\\d+\\\\.up_proj$\"]");
    check_config(fixture, "quantization_config/config_groups/group_1/targets",
                 "[\"model.layers.0.self_attn.q_proj\",\"model.layers.0.self_attn.o_proj\"]");
    check_config(fixture, "quantization_config/config_groups/group_1/weights",
                 "{\"num_bits\":8,\"type\":\"int\",\"symmetric\":true,\"strategy\":\"channel\","
                 "\"group_size\":null,\"dynamic\":false,\"actorder\":null}");
    check_config(fixture, "quantization_config/config_groups/group_2/targets",
                 "[\"re:model\\\\.layers\\\\.(1)\\\\.mlp\\\\.experts\\\\.(0|2)\\\\.down_proj$\"]");
    check_config(fixture, "quantization_config/config_groups/group_3", NULL);
}

static void side_files_are_copied_through_links(void **state)
{
    static const char *const left[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                       "quantize_config.json", "original/consolidated.pth",
                                       ".git/HEAD"};
    struct fixture *fixture = *state;
    char name[64], *text;
    int64_t size;
    fixture_open(fixture, 0);
    for (int i = 0; i < COUNT_OF(left); i++) {
        snprintf(name, sizeof name, "source/%s", left[i]);
        fixture_save(fixture, name, "stale");
    }
    fixture_save(fixture, "source/additional_chat_templates/tools.jinja", "tools");
    fixture_save(fixture, "blobs/1", "{{ a }}\r\n");
    assert_int_equal(symlink("../blobs/1", fixture_path(fixture, "source/chat_template.jinja")), 0);
    fixture_convert(fixture, packed);

    struct stat facts;
    assert_int_equal(lstat(fixture_path(fixture, "output/chat_template.jinja"), &facts), 0);
    assert_true(S_ISREG(facts.st_mode));
    ASSERT_OK(
        file_load(fixture_path(fixture, "output/chat_template.jinja"), KIB, &text, &size, &error));
    assert_string_equal(text, "{{ a }}\r\n");
    free(text);
    assert_true(path_exists(fixture_path(fixture, "output/additional_chat_templates/tools.jinja")));
    for (int i = 0; i < COUNT_OF(left); i++) {
        snprintf(name, sizeof name, "output/%s", left[i]);
        assert_false(path_exists(fixture_path(fixture, name)));
    }
}

static void scales_must_be_finite_as_stored(void **state)
{
    static const float bad[] = {NAN, INFINITY, 3.4e38F};
    struct fixture *fixture = *state;
    const uint8_t codes[96] = {7};
    fixture_open(fixture, 0);
    fixture_assign(fixture, "*.0.self_attn.q_proj", "W4A16-channel");
    for (int i = 0; i < 2 * COUNT_OF(bad); i++) {
        const struct container *container = i % 2 ? &dense_container : packed;
        fixture_convert(fixture, container);
        struct quantized_rows rows = {0, 1, codes, &bad[i / 2], &(float){8}, NULL};
        ASSERT_REFUSED(container->write_rows(&fixture->output, 1, &rows, &error),
                       "model.layers.0.self_attn.q_proj");
    }
    assert_true(floats_fit(&(float){65519}, ELEMENT_F16, 1));
    assert_false(floats_fit(&(float){-65520}, ELEMENT_F16, 1));
}

static void column_groups_and_byte_zeros_decode(void **state)
{
    struct fixture *fixture = *state;
    struct {
        uint32_t codes;
        float scales[2];
        int32_t groups[4];
        int8_t zeros[4];
    } stored = {0xf960, {0.5F, 2}, {1, 0, 0, 1}, {-2, 3}};
    struct file file;
    ASSERT_OK(file_open(&file, fixture->root, FILE_SCRATCH, &error));
    ASSERT_OK(file_write(&file, 0, &stored, sizeof stored, &error));
    struct packed_matrix matrix = {.rows = 1,
                                   .columns = 4,
                                   .scale_rows = 1,
                                   .group_size = 2,
                                   .bits = 4,
                                   .scale_type = TENSOR_F32,
                                   .codes = {&file, 0},
                                   .scales = {&file, 4},
                                   .column_groups = {&file, 12},
                                   .zeros = {&file, 28},
                                   .byte_zeros = true};
    float values[4];
    const float expected[] = {(-8 - 3) * 2, (-2 + 2) * 0.5F, (1 + 2) * 0.5F, (7 - 3) * 2};
    ASSERT_OK(packed_read(&matrix, (struct packed_request){.rows = 1, .values = values}, &error));
    assert_memory_equal(values, expected, sizeof expected);
    ASSERT_OK(file_write(&file, 16, &(int32_t){2}, 4, &error));
    ASSERT_REFUSED(
        packed_read(&matrix, (struct packed_request){.rows = 1, .values = values}, &error),
        "g_idx");
    file_close(&file);
}

static void the_reader_names_what_it_cannot_read(void **state)
{
    static const char *const configs[][2] = {
        {"\"bitsandbytes\"", "bitsandbytes"},
        {"\"compressed-tensors\", \"config_groups\": {\"g\": {\"weights\": {\"num_bits\": 4}}}",
         "_proj.weight_packed"},
        {"\"compressed-tensors\", \"config_groups\": {\"g\": {\"weights\": {\"num_bits\": 7}}}",
         "before 0.18"},
        {"\"compressed-tensors\", \"config_groups\": {\"g\": {\"weights\": {\"num_bits\": 8},"
         "\"input_activations\": {}}}",
         "weight-only"}};
    struct fixture *fixture = *state;
    struct reader *reader;
    fixture_open(fixture, 0);
    fixture_assign(fixture, "*_proj", "W8A16-g8");
    fixture_convert(fixture, packed);
    for (int i = 0; i < COUNT_OF(configs); i++) {
        char *text =
            string_format("{\"quantization_config\": {\"quant_method\": %s}}", configs[i][0]);
        fixture_save(fixture, "output/config.json", text);
        free(text);
        ASSERT_REFUSED(reader_open(fixture->output.folder, fixture->model, &reader, &error),
                       configs[i][1]);
    }
    fixture_assign(fixture, "*.1.self_attn.v_proj", "drop");
    fixture_convert(fixture, packed);
    ASSERT_REFUSED(reader_open(fixture->output.folder, fixture->model, &reader, &error),
                   "no model.layers.1.self_attn.v_proj");
}

#define WITH_FIXTURE(test) cmocka_unit_test_setup_teardown(test, fixture_setup, fixture_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(codes_straddle_words_as_in_compressed_tensors),
        cmocka_unit_test(every_width_and_length_packs_bit_by_bit),
        WITH_FIXTURE(schemes_have_one_name),
        WITH_FIXTURE(every_source_form_round_trips_in_every_container),
        WITH_FIXTURE(kept_experts_stay_fused),
        WITH_FIXTURE(quantizing_either_end_unties_the_head),
        WITH_FIXTURE(a_dropped_layer_leaves_nothing),
        WITH_FIXTURE(shards_keep_a_module_together),
        WITH_FIXTURE(opening_again_keeps_the_data),
        WITH_FIXTURE(the_config_names_exactly_what_was_written),
        WITH_FIXTURE(side_files_are_copied_through_links),
        WITH_FIXTURE(scales_must_be_finite_as_stored),
        WITH_FIXTURE(column_groups_and_byte_zeros_decode),
        WITH_FIXTURE(the_reader_names_what_it_cannot_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
