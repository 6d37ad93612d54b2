#include "tests/unit/formats_fixture.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>

#include "engine/base/floats.h"
#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/plain.h"

/* Rows that are no multiple of 32, and a width whose 3-bit codes end inside a word. */
enum { HIDDEN = 96, HEAD = 16, WIDTH = 40, EXPERTS = 3, VOCABULARY = 75, LAYERS = 2, BLOCK = 32 };

struct quench_error error;

int fixture_setup(void **state)
{
    struct fixture *fixture = *state = NEW(struct fixture, 1);
    snprintf(fixture->root, sizeof fixture->root, "/tmp/quench-formats-XXXXXX");
    return mkdtemp(fixture->root) ? 0 : -1;
}

static void close_all(struct fixture *fixture)
{
    output_close(&fixture->output);
    free(fixture->qconfig.modules);
    quench_model_close(fixture->model);
}

int fixture_teardown(void **state)
{
    struct fixture *fixture = *state;
    close_all(fixture);
    enum quench_status status = path_remove(fixture->root, &error);
    free(fixture);
    return (int)status;
}

const char *fixture_path(const struct fixture *fixture, const char *name)
{
    static char paths[4][256];
    static unsigned next;
    char *path = paths[next++ % COUNT_OF(paths)];
    snprintf(path, sizeof paths[0], "%s/%s", fixture->root, name);
    return path;
}

void fixture_save(const struct fixture *fixture, const char *name, const char *text)
{
    char *folder = path_parent(fixture_path(fixture, name));
    ASSERT_OK(path_make_folders(folder, &error));
    ASSERT_OK(file_save(fixture_path(fixture, name), text, (int64_t)strlen(text), &error));
    free(folder);
}

/* ---- The source ---- */

struct source {
    int traits;
    char prefix[32];
    struct builder header, data;
    uint64_t random;
};

/* Axes of 0 are left out. */
static void add(struct source *source, const char *name, enum tensor_type type, int count, int rows,
                int columns)
{
    int64_t start = source->data.length;
    for (int64_t i = 0; i < max64(count, 1) * max64(rows, 1) * columns; i++) {
        uint64_t random = random_next(&source->random);
        uint16_t half = float_to_bf16((float)(random % 2001) / 1000 - 1);
        uint32_t bits = type == TENSOR_BF16  ? half
                        : type == TENSOR_F32 ? (uint32_t)half << 16
                                             : random & 0xb7; /* never NaN as FP8 */
        builder_append(&source->data, &bits, tensor_type_bytes(type));
    }
    builder_format(&source->header, "%c\"%s%s\":{\"dtype\":\"%s\",\"shape\":[", start ? ',' : '{',
                   source->prefix, name, tensor_type_name(type));
    if (count)
        builder_format(&source->header, "%d,", count);
    if (rows)
        builder_format(&source->header, "%d,", rows);
    builder_format(&source->header, "%d],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", columns,
                   start, source->data.length);
}

static void add_attention(struct source *source, char part, int rows, int columns)
{
    char name[64];
    snprintf(name, sizeof name, "self_attn.%c_proj.weight", part);
    add(source, name, source->traits & SOURCE_FP8 ? TENSOR_F8_E4M3 : TENSOR_BF16, 0, rows, columns);
    snprintf(name, sizeof name, "self_attn.%c_proj.weight_scale_inv", part);
    if (source->traits & SOURCE_FP8)
        add(source, name, TENSOR_F32, 0, divide_up(rows, BLOCK), divide_up(columns, BLOCK));
}

static void add_experts(struct source *source)
{
    if (source->traits & SOURCE_FUSED) {
        add(source, "mlp.experts.gate_up_proj", TENSOR_BF16, EXPERTS, 2 * WIDTH, HIDDEN);
        add(source, "mlp.experts.down_proj", TENSOR_BF16, EXPERTS, HIDDEN, WIDTH);
    } else if (source->traits & SOURCE_TRANSPOSED) {
        add(source, "mlp.experts.gate_up_proj", TENSOR_BF16, EXPERTS, HIDDEN, 2 * WIDTH);
        add(source, "mlp.experts.down_proj", TENSOR_BF16, EXPERTS, WIDTH, HIDDEN);
    } else {
        static const char *const parts[] = {"gate", "up", "down"};
        for (int i = 0; i < 3 * EXPERTS; i++) {
            char name[64];
            bool down = i % 3 == 2;
            snprintf(name, sizeof name, "mlp.experts.%d.%s_proj.weight", i / 3, parts[i % 3]);
            add(source, name, TENSOR_BF16, 0, down ? HIDDEN : WIDTH, down ? WIDTH : HIDDEN);
        }
    }
}

static void add_layer(struct source *source, int layer)
{
    snprintf(source->prefix, sizeof source->prefix, "model.layers.%d.", layer);
    add(source, "input_layernorm.weight", TENSOR_BF16, 0, 0, HIDDEN);
    add(source, "post_attention_layernorm.weight", TENSOR_BF16, 0, 0, HIDDEN);
    add(source, "self_attn.q_norm.weight", TENSOR_BF16, 0, 0, HEAD);
    add(source, "self_attn.k_norm.weight", TENSOR_BF16, 0, 0, HEAD);
    add_attention(source, 'q', 3 * HEAD, HIDDEN);
    add_attention(source, 'k', HEAD, HIDDEN);
    add_attention(source, 'v', HEAD, HIDDEN);
    add_attention(source, 'o', HIDDEN, 3 * HEAD);
    add(source, "mlp.gate.weight", TENSOR_BF16, 0, EXPERTS, HIDDEN);
    add_experts(source);
}

static void write_weights(const struct fixture *fixture, int traits)
{
    struct source source = {.traits = traits};
    add(&source, "model.embed_tokens.weight", TENSOR_BF16, 0, VOCABULARY, HIDDEN);
    add(&source, "model.norm.weight", TENSOR_BF16, 0, 0, HIDDEN);
    add(&source, "odd \\\"name\\\"\\t", TENSOR_U8, 0, 0, 3);
    if (!(traits & SOURCE_TIED))
        add(&source, "lm_head.weight", TENSOR_BF16, 0, VOCABULARY, HIDDEN);
    for (int layer = 0; layer <= LAYERS; layer++)
        add_layer(&source, layer);
    builder_format(&source.header, "}");

    struct builder file = {0};
    builder_append(&file, &source.header.length, 8);
    builder_append(&file, source.header.text, source.header.length);
    builder_append(&file, source.data.text, source.data.length);
    ASSERT_OK(file_save(fixture_path(fixture, "source/model.safetensors"), file.text, file.length,
                        &error));
    free(file.text);
    free(source.header.text);
    free(source.data.text);
}

void fixture_open(struct fixture *fixture, int traits)
{
    close_all(fixture);
    char *config = string_format(
        "{\"model_type\": \"%s\", \"hidden_size\": %d, \"head_dim\": %d, \"num_experts\": %d,"
        "\"moe_intermediate_size\": %d, \"intermediate_size\": %d, \"vocab_size\": %d,"
        "\"num_hidden_layers\": %d, \"num_nextn_predict_layers\": 1, \"num_attention_heads\": 3,"
        "\"num_key_value_heads\": 1, \"num_experts_per_tok\": 2, \"torch_dtype\": \"bfloat16\","
        "\"tie_word_embeddings\": %s%s}",
        traits & SOURCE_TRANSPOSED ? "other_moe" : "qwen3_moe", HIDDEN, HEAD, EXPERTS, WIDTH, WIDTH,
        VOCABULARY, LAYERS, traits & SOURCE_TIED ? "true" : "false",
        traits & SOURCE_FP8 ? ", \"quantization_config\": {\"quant_method\": \"fp8\","
                              "\"fmt\": \"e4m3\", \"weight_block_size\": [32, 32]}"
                            : "");
    fixture_save(fixture, "source/config.json", config);
    free(config);
    write_weights(fixture, traits);
    ASSERT_OK(quench_model_open(fixture_path(fixture, "source"), QUENCH_FETCH_CONFIG, NULL,
                                &fixture->model, &error));
    fixture->qconfig =
        (struct qconfig){.model = fixture->model,
                         .schemes = fixture->schemes,
                         .modules = NEW(struct assignment, fixture->model->info.module_count)};
}

/* ---- The conversion ---- */

void fixture_assign(struct fixture *fixture, const char *glob, const char *scheme)
{
    struct qconfig *qconfig = &fixture->qconfig;
    struct assignment assignment = {strcmp(scheme, "drop") == 0 ? QUENCH_DROP : QUENCH_KEEP, 0};
    if (scheme[0] == 'W') {
        assignment = (struct assignment){QUENCH_QUANTIZE, qconfig->scheme_count++};
        ASSERT_OK(container_at(0)->parse_scheme(fixture->model, scheme,
                                                &fixture->schemes[assignment.scheme], &error));
    }
    int matches = 0;
    for (int i = 0; i < fixture->model->info.module_count; i++) {
        if (fnmatch(glob, fixture->model->modules[i].about.name, 0) == 0) {
            qconfig->modules[i] = assignment;
            matches++;
        }
    }
    assert_true(matches > 0);
}

static unsigned draw(int module, int kind, int64_t index, unsigned limit)
{
    return hash_number(hash_number(kind, module), index) % limit;
}

static float code_at(const struct grid *grid, int module, int64_t index)
{
    return draw(module, 0, index, 1U << grid->bits);
}

static float scale_at(int module, int64_t index)
{
    return ((float)draw(module, 1, index, 200) - 50) / 4096;
}

static float zero_at(const struct grid *grid, int module, int64_t index)
{
    return grid->symmetric ? 1U << (grid->bits - 1) : draw(module, 2, index, 1U << grid->bits);
}

/* The last rows first: the order must not matter. */
static void write_module(const struct fixture *fixture, int module, const struct grid *grid)
{
    const struct quench_module *about = &fixture->model->modules[module].about;
    int64_t columns = about->columns, groups = grid_group_count(grid, columns);
    int64_t tile = ROW_ALIGNMENT * (1 + module % 2);
    uint8_t codes[2 * ROW_ALIGNMENT * HIDDEN];
    float scales[2 * ROW_ALIGNMENT * HIDDEN], zeros[2 * ROW_ALIGNMENT * HIDDEN];
    for (int64_t first = (about->rows - 1) / tile * tile; first >= 0; first -= tile) {
        struct quantized_rows rows = {first, min64(about->rows - first, tile), codes, scales, zeros,
                                      NULL};
        for (int64_t i = 0; i < rows.rows * columns; i++)
            codes[i] = (uint8_t)code_at(grid, module, first * columns + i);
        for (int64_t i = 0; i < rows.rows * groups; i++) {
            scales[i] = scale_at(module, first * groups + i);
            zeros[i] = zero_at(grid, module, first * groups + i);
        }
        ASSERT_OK(fixture->output.container->write_rows(&fixture->output, module, &rows, &error));
    }
}

void fixture_convert(struct fixture *fixture, const struct container *container)
{
    output_close(&fixture->output);
    ASSERT_OK(path_remove(fixture_path(fixture, "output"), &error));
    ASSERT_OK(output_open(&fixture->output, container, &fixture->qconfig,
                          fixture_path(fixture, "output"), &error));
    for (int i = 0; i < fixture->model->info.module_count; i++)
        if (qconfig_scheme(&fixture->qconfig, i))
            write_module(fixture, i, &qconfig_scheme(&fixture->qconfig, i)->grid);
    ASSERT_OK(container->write_rest(&fixture->output, NULL, &error));
}

float *fixture_expected(const struct fixture *fixture, int module)
{
    const struct quench_module *about = &fixture->model->modules[module].about;
    const struct scheme *scheme = qconfig_scheme(&fixture->qconfig, module);
    int64_t count = about->rows * about->columns;
    float *values = NEW(float, count);
    if (!scheme) {
        enum element type;
        ASSERT_OK(weights_read_rows(&fixture->model->weights, module, 0, about->rows, values, &type,
                                    &error));
        floats_widen(values, type, count);
    }
    for (int64_t i = 0; scheme && i < count; i++) {
        int64_t group = i / grid_group_size(&scheme->grid, about->columns);
        values[i] = (code_at(&scheme->grid, module, i) - zero_at(&scheme->grid, module, group)) *
                    scale_at(module, group);
    }
    if (!scheme || fixture->output.container == container_find("dense"))
        for (int64_t i = 0; i < count; i++)
            values[i] = bf16_to_float(float_to_bf16(values[i]));
    return values;
}
