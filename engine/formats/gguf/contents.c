#include "engine/formats/gguf/contents.h"

#include <math.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/model/family.h"
#include "engine/model/prediction.h"

/* The first failure sticks. */
struct walk {
    const struct quench_model *model;
    const struct gguf_family *family;
    const struct qconfig *qconfig; /* optional */
    content_visitor *visit;
    void *context;
    int layer;
    bool extra;
    int factor; /* the last tensor in ROLE_FIRST_FACTOR */
    enum quench_status status;
    struct quench_error *error;
};

int content_slab_count(const struct content *content)
{
    if (content->parts)
        return content->part_count;
    if (content->kind == CONTENT_ROWS || content->kind == CONTENT_COLUMNS)
        return (int)content->tensor.shape[2] * (content->joined ? 2 : 1);
    return content->module != NONE;
}

struct slab content_slab(const struct quench_model *model, const struct content *content, int index)
{
    if (content->parts) {
        int64_t start = 0;
        for (int i = 0; i < index; i++)
            start += model->modules[content->parts[i]].about.rows;
        return (struct slab){content->parts[index], 0,
                             model->modules[content->parts[index]].about.rows, start};
    }
    int expert = content->joined ? index / 2 : index, second = content->joined ? index % 2 : 0;
    int module = content->module + expert * content->stride + second * content->joined;
    int64_t all = content->tensor.shape[1];
    int64_t rows = content->joined ? model->modules[module].about.rows : all;
    return (struct slab){module, content->first, rows, expert * all + second * (all - rows)};
}

static enum gguf_type type_of(const struct walk *walk, int module)
{
    return module == NONE
               ? GGUF_F32
               : gguf_module_type(walk->model, module, qconfig_storage(walk->qconfig, module));
}

static void emit(struct walk *walk, struct content content, struct gguf_name name)
{
    struct gguf_tensor *tensor = &content.tensor;
    memcpy(tensor->name, name.text, GGUF_NAME_ROOM);
    for (int i = tensor->rank; i < GGUF_MAX_RANK; i++)
        tensor->shape[i] = 1;
    content.extra = walk->extra;
    if (walk->qconfig) {
        tensor->type = content.integers ? GGUF_I32 : type_of(walk, content.module);
        tensor->bytes = gguf_tensor_bytes(tensor);
    }
    if (walk->status == QUENCH_OK)
        walk->status = walk->visit(walk->context, &content, walk->error);
}

static struct content vector_of(int source, int64_t length)
{
    return (struct content){
        CONTENT_ELEMENTS, {.rank = 1, .shape = {length}}, NONE, .source = source, .gain = 1};
}

/* ---- Matrices ---- */

/* `count` of the module's reordered rows, from `first` on, with their biases. */
static void rows(struct walk *walk, int index, const char *stem, int64_t first, int64_t count,
                 int joined)
{
    const struct decoder *decoder = walk->model->decoder;
    const struct module *module = &walk->model->modules[index];
    const struct quench_module *about = &module->about;
    struct content content = {CONTENT_ROWS,
                              {.rank = about->role == QUENCH_ROLE_SHARED_GATE ? 1 : 2,
                               .shape = {about->columns, count, decoder->routing.expert_count}},
                              index,
                              .joined = joined,
                              .first = first};
    struct content bias = vector_of(module->bias, count);
    bias.order = gguf_row_order(walk->model, about->layer, about->role);
    bias.first = first;
    if (about->expert != NONE) { /* whose biases are one tensor, [experts, rows] */
        int64_t experts = content.tensor.shape[2];
        content.tensor.rank = 3;
        content.stride = decoder_last_with(decoder, OP_EXPERTS)->modules_in_expert;
        bias.tensor = (struct gguf_tensor){.rank = 2, .shape = {count, experts}};
        bias.order.groups *= experts;
        bias.first *= experts;
    }
    emit(walk, content, gguf_name(about->layer, stem, ".weight"));
    if (walk->qconfig && type_of(walk, index) == GGUF_NVFP4)
        emit(walk,
             (struct content){
                 CONTENT_SCALES,
                 {.rank = 1, .shape = {about->expert == NONE ? 1 : content.tensor.shape[2]}},
                 .module = NONE},
             gguf_name(about->layer, stem, ".scale"));
    if (module->bias != NONE)
        emit(walk, bias, gguf_name(about->layer, stem, ".bias"));
}

/* llama.cpp applies kv_b's halves to the query and to the output, and so caches only latents. */
static void latent_halves(struct walk *walk, int module)
{
    const struct decoder *decoder = walk->model->decoder;
    const struct attention *shape = decoder_attention(decoder, gguf_full_layer(decoder));
    int64_t rank = walk->model->modules[module].about.columns;
    int64_t unrotated = shape->head_size - gguf_rotary_size(walk->model);
    struct gguf_tensor keys = {.rank = 3, .shape = {unrotated, rank, shape->heads}};
    struct gguf_tensor values = {.rank = 3, .shape = {rank, shape->value_size, shape->heads}};
    emit(walk, (struct content){CONTENT_KEY_HALF, keys, .module = module},
         gguf_name(walk->layer, GGUF_KEY_HALF, ".weight"));
    emit(walk, (struct content){CONTENT_VALUE_HALF, values, .module = module},
         gguf_name(walk->layer, GGUF_VALUE_HALF, ".weight"));
}

/*
 * A pair that the rules give two types, or a tensor scale, stays apart, which llama.cpp takes too.
 * ik_llama.cpp takes most pairs only so, and llama.cpp rotates them only so.
 */
static void matrix(struct walk *walk, int index)
{
    const struct module *modules = walk->model->modules;
    const struct quench_module *about = &modules[index].about;
    struct gguf_join join = gguf_join_of(walk->model, index);
    const char *second = gguf_second_stem(about);
    if (about->role == QUENCH_ROLE_KV_B) {
        latent_halves(walk, index);
    } else if (gguf_is_column_half(about)) { /* they come in the order of their names */
        struct gguf_tensor both = {.rank = 2, .shape = {2 * about->columns, about->rows}};
        if (!gguf_is_column_half(&modules[index - 1].about))
            emit(walk, (struct content){CONTENT_COLUMNS, both, index, .joined = 1},
                 gguf_module_name(about));
    } else if (join.usual && walk->qconfig && !qconfig_is_for_ik(walk->qconfig) &&
               !walk->qconfig->rotation_block && type_of(walk, join.first) != GGUF_NVFP4 &&
               type_of(walk, join.first) == type_of(walk, join.second)) {
        if (index == join.first)
            rows(walk, index, join.stem, 0, about->rows + modules[join.second].about.rows,
                 join.second - index);
    } else if (second) {
        struct permutation order = gguf_row_order(walk->model, about->layer, about->role);
        int64_t last = order.groups
                           ? order.groups * order.unit * max64(order.sizes[order.parts - 1], 1)
                           : gguf_index_size(walk->model->decoder);
        rows(walk, index, gguf_module_stem(about), 0, about->rows - last, 0);
        rows(walk, index, second, about->rows - last, last, 0);
    } else if (!about->tied) {
        rows(walk, index, gguf_module_stem(about), 0, about->rows, 0);
    }
}

/* A file has one n-gram table: the parts of Qwen's, or all of DeepSeek's. */
static void table(struct walk *walk, const struct weight *weight, const int *parts)
{
    const struct decoder *decoder = walk->model->decoder;
    if (!parts && weight->index != decoder->tables[0])
        return;
    struct content content = {CONTENT_ROWS, .parts = parts ? parts : decoder->tables};
    const struct quench_module *first = &walk->model->modules[content.parts[0]].about;
    content.module = content.parts[0];
    content.part_count = parts ? (int)divide_up(weight->rows, first->rows) : decoder->table_count;
    struct slab last = content_slab(walk->model, &content, content.part_count - 1);
    content.tensor =
        (struct gguf_tensor){.rank = 2, .shape = {weight->columns, last.start + last.rows}};
    emit(walk, content, gguf_module_name(first));
}

/* ---- Small tensors ---- */

/* llama.cpp fixes Gemma 3's attention scale by the model's size. Any other goes into q's norm. */
static float query_gain(const struct walk *walk)
{
    enum { LAYERS_OF_27B = 62 };
    const struct decoder *decoder = walk->model->decoder;
    const struct attention *shape = decoder_attention(decoder, walk->layer);
    int64_t size = decoder->layer_count == LAYERS_OF_27B ? decoder->hidden_size / shape->heads
                                                         : shape->head_size;
    float gain = shape->scale * sqrtf((float)size);
    return fabsf(gain - 1) > 1e-6F ? gain : 1;
}

/* Mamba's and KDA's tensors have axes that only serve llama.cpp's broadcasting. */
static struct gguf_tensor vector_shape(const struct decoder *decoder, const struct weight *weight)
{
    int role = weight->role;
    bool by_head = role == ROLE_LOG_RATES || (weight->name && strcmp(weight->name, "D") == 0);
    enum mixer mixer = by_head || role == ROLE_STATE_NORM || role == ROLE_CONVOLUTION
                           ? gguf_mixer(decoder)
                           : MIXER_NONE;
    int64_t length = weight->rows;
    if (mixer == MIXER_KDA && weight->taps)
        return (struct gguf_tensor){.rank = 3, .shape = {weight->taps, 1, length}};
    if (weight->taps && length == 1 && role == ROLE_SECOND_FACTOR)
        return (struct gguf_tensor){.rank = 1, .shape = {weight->taps}};
    if (weight->taps)
        return (struct gguf_tensor){.rank = 2, .shape = {weight->taps, length}};
    if (mixer != MIXER_MAMBA)
        return (struct gguf_tensor){.rank = 1, .shape = {length}};
    int64_t rows =
        by_head
            ? length
            : sublayer_op(decoder_last_with(decoder, OP_DELTA_RULE), OP_DELTA_RULE)->heads.count;
    return (struct gguf_tensor){.rank = 2, .shape = {length / rows, rows}};
}

static void vector(struct walk *walk, const struct weight *weight, float offset, int layer)
{
    if (weight->role == ROLE_FIRST_FACTOR) {
        walk->factor = weight->index;
        return;
    }
    struct content content = vector_of(weight->index, weight->rows);
    content.multiplied = weight->role == ROLE_SECOND_FACTOR;
    content.factor = walk->factor;
    if (weight->block == QUENCH_BLOCK_ATTENTION)
        content.order = gguf_row_order(walk->model, layer, weight->role);
    content.offset = offset;
    content.integers = weight->integers;
    content.tensor = vector_shape(walk->model->decoder, weight);
    content.order.unit *= max64(weight->taps, 1);
    content.order.first *= max64(weight->taps, 1);
    if (weight->role == ROLE_LOG_RATES)
        content.function = FUNCTION_NEGATIVE_EXP;
    if (weight->role == ROLE_Q_NORM && walk->family->fixed_scale)
        content.gain = query_gain(walk);
    bool second_norm = walk->extra && walk->family->single_blocks &&
                       weight->role == ROLE_INPUT_NORM && weight->block != QUENCH_BLOCK_ATTENTION;
    emit(walk, content,
         second_norm ? gguf_name(layer, "post_attention_norm", ".weight")
                     : gguf_vector_name(walk->family, weight, layer));
}

static void rope_factors(struct walk *walk, const float *frequencies, const char *stem)
{
    struct gguf_tensor tensor = {.rank = 1, .shape = {walk->model->decoder->ropes[0].width / 2}};
    emit(walk, (struct content){CONTENT_ROPE_FACTORS, tensor, NONE, .frequencies = frequencies},
         gguf_name(NONE, stem, ".weight"));
}

/* ---- Layers ---- */

/* Extras are looked up by name, and passed over if the checkpoint lacks them. */
static void visit_weight(struct walk *walk, struct weight weight, float offset)
{
    weight.block = weight.common ? QUENCH_BLOCK_NONE : weight.block;
    if (walk->extra)
        weight.index = prediction_find(walk->model, &weight, walk->layer);
    else if (weight.common && walk->layer > 0)
        return;
    if (weight.index != NONE && weight.columns)
        matrix(walk, weight.index);
    else if (weight.index != NONE)
        vector(walk, &weight, offset, weight.common && !walk->extra ? NONE : walk->layer);
}

/* The converter keeps those that are stored for a layer which reads an earlier layer's. */
enum { UNUSED_KEYS = 3 };

static struct weight unused_key(const struct decoder *decoder, int layer, int index)
{
    const struct attention *shape = decoder_attention(decoder, layer);
    int64_t width = shape->kv_heads * shape->head_size;
    struct weight weight = (const struct weight[UNUSED_KEYS]){
        {"k_proj", QUENCH_ROLE_K, width, .columns = decoder->hidden_size},
        {"v_proj", QUENCH_ROLE_V, width, .columns = decoder->hidden_size},
        {"k_norm", ROLE_K_NORM, .rows = shape->head_size}}[index];
    weight.parent = "self_attn";
    weight.block = QUENCH_BLOCK_ATTENTION;
    return weight;
}

/* DeepSeek V4's models for images route an image's tokens by a bias of their own. */
static void image_router_bias(struct walk *walk)
{
    const struct routing *routing = &walk->model->decoder->routing;
    if (routing->kind != ROUTING_SQRT_SOFTPLUS)
        return;
    walk->extra = true;
    visit_weight(walk,
                 (struct weight){"ffn.gate.bias_vl", ROLE_ROUTER_BIAS, routing->expert_count,
                                 .bare = true, .block = QUENCH_BLOCK_MLP},
                 0);
    walk->extra = false;
}

static void visit_sublayer(struct walk *walk, const struct sublayer *sublayer)
{
    for (int i = 1; sublayer && i < sublayer->op_count; i++) {
        const struct op *op = &sublayer->ops[i];
        if (op->kind == OP_NGRAMS) { /* whose other weights become keys */
            table(walk, op->weights, sublayer->hash->modules);
            continue;
        }
        for (int k = 0; k < OP_MAX_WEIGHTS && op->weights[k].name; k++)
            if (!walk->extra || prediction_has(&op->weights[k]))
                visit_weight(walk, op->weights[k], op->kind == OP_NORM ? op->norm.offset : 0);
        if (op->kind == OP_EXPERTS) {
            image_router_bias(walk);
            visit_sublayer(walk, sublayer->routed);
            visit_sublayer(walk, sublayer->shared);
        }
        bool shares = op->kind == OP_ATTENTION && !op->attention.cached &&
                      !(walk->qconfig && walk->qconfig->drops[EXTRA_UNUSED]);
        for (int k = 0; shares && k < UNUSED_KEYS; k++) {
            walk->extra = true;
            visit_weight(walk, unused_key(walk->model->decoder, walk->layer, k), 0);
            walk->extra = false;
        }
        /* llama.cpp wants weights for the norms of q and k that have none. */
        int role = sublayer->ops[op->in[0]].weights[0].role;
        if (op->kind == OP_NORM && walk->model->decoder->family->qk_norm == QK_NORM_PLAIN &&
            (role == QUENCH_ROLE_Q || role == QUENCH_ROLE_K))
            vector(walk,
                   &(struct weight){.role = role == QUENCH_ROLE_Q ? ROLE_Q_NORM : ROLE_K_NORM,
                                    op->norm.width,
                                    .block = QUENCH_BLOCK_ATTENTION,
                                    NONE},
                   op->norm.offset, walk->layer);
    }
}

static enum quench_status visit_all(struct walk walk, int prediction_layers)
{
    const struct decoder *decoder = walk.model->decoder;
    walk.family = gguf_family_of(walk.model);
    if (!walk.family)
        return QUENCH_OK;
    const struct rope *rope = &decoder->ropes[0];
    if (rope->scaling == ROPE_LONG) {
        rope_factors(&walk, rope->long_frequencies, "rope_factors_long");
        rope_factors(&walk, rope->frequencies, "rope_factors_short");
    } else if (rope->scaling == ROPE_LLAMA3 || walk.family->scalings >> ROPE_PROPORTIONAL & 1) {
        rope_factors(&walk, rope->frequencies, "rope_freqs");
    }
    for (int i = 0; i < decoder->sublayer_count; i++) {
        walk.layer = decoder->sublayers[i].layer;
        visit_sublayer(&walk, &decoder->sublayers[i]);
    }
    struct weight own[PREDICTION_MOST_WEIGHTS];
    int count = prediction_weights(decoder, own);
    walk.extra = true;
    for (walk.layer = decoder->layer_count; walk.layer < decoder->layer_count + prediction_layers;
         walk.layer++) {
        for (int i = 0; i < 2; i++)
            visit_sublayer(&walk, prediction_sublayer(decoder, i));
        for (int i = 0; i < count; i++)
            visit_weight(&walk, own[i], decoder->family->gain_offset);
    }
    return walk.status;
}

int contents_prediction_layers(const struct qconfig *qconfig)
{
    const struct gguf_family *family = gguf_family_of(qconfig->model);
    return family && family->predicts && !qconfig->drops[EXTRA_PREDICTION]
               ? qconfig->prediction_layers
               : 0;
}

bool contents_hold_extra(const struct qconfig *qconfig, int tensor)
{
    const struct quench_model *model = qconfig->model;
    const struct tensor_use *use = &model->uses[tensor];
    if (use->layer == NONE || !gguf_family_of(model))
        return false;
    int ahead = use->layer - model->decoder->layer_count;
    for (int i = 0; ahead < 0 && i < UNUSED_KEYS - 1; i++) {
        struct weight weight = unused_key(model->decoder, use->layer, i);
        if (use->module_count && prediction_find(model, &weight, use->layer) == use->first_module)
            return !qconfig->drops[EXTRA_UNUSED];
    }
    return ahead >= 0 && ahead < contents_prediction_layers(qconfig);
}

enum quench_status contents_visit(const struct quench_model *model, content_visitor *visit,
                                  void *context, struct quench_error *error)
{
    return visit_all((struct walk){model, .visit = visit, context, .error = error},
                     contents_prediction_layers(
                         &(struct qconfig){model, .prediction_layers = prediction_count(model)}));
}

enum quench_status contents_visit_output(const struct qconfig *qconfig, content_visitor *visit,
                                         void *context, struct quench_error *error)
{
    return visit_all(
        (struct walk){qconfig->model, .qconfig = qconfig, visit, context, .error = error},
        contents_prediction_layers(qconfig));
}
