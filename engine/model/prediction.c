#include "engine/model/prediction.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/blocks/builder.h"
#include "engine/model/modules.h"

#define MIXER "hyper_connection_mixer."

bool prediction_is_paired(const struct family *family)
{
    return family->layer == single_block_layer;
}

bool prediction_has_root(const struct family *family)
{
    return family->prediction_apart || prediction_is_paired(family);
}

int prediction_number(const struct decoder *decoder, const struct weight *weight, int index)
{
    if (!prediction_is_paired(decoder->family))
        return decoder->family->prediction_apart ? index : decoder->layer_count + index;
    return 2 * index + (weight->block == QUENCH_BLOCK_NONE
                            ? weight->role == ROLE_OUTPUT_NORM
                            : weight->block != QUENCH_BLOCK_ATTENTION);
}

int prediction_weights(const struct decoder *decoder,
                       struct weight weights[PREDICTION_MOST_WEIGHTS])
{
    const struct sublayer *head = &decoder->sublayers[decoder->sublayer_count - 1];
    bool apart = decoder->family->prediction_apart,
         gated = decoder->family->streams == STREAMS_GATED;
    int64_t hidden = decoder->hidden_size, words = decoder->vocabulary_size;
    int64_t all = gated ? decoder->states[STATE_RESIDUAL].width : hidden;
    int64_t rank = sublayer_op(head, OP_LINEAR)->weights[0].rows;
    const char *norm =
        prediction_is_paired(decoder->family) ? "final_layernorm" : "shared_head.norm";
    const struct weight own[] = {
        {apart ? "pre_fc_norm_embedding" : "enorm", ROLE_EMBEDDING_NORM, .rows = hidden},
        {apart ? "pre_fc_norm_hidden" : "hnorm", ROLE_HIDDEN_NORM, .rows = all},
        {gated   ? NULL
         : apart ? "fc"
                 : "eh_proj",
         QUENCH_ROLE_OTHER, hidden, .columns = 2 * hidden},
        {gated   ? NULL
         : apart ? "norm"
                 : norm,
         ROLE_OUTPUT_NORM, .rows = hidden},
        {gated ? "fc_embedding" : NULL, QUENCH_ROLE_OTHER, hidden, .columns = hidden},
        {gated ? "fc_hidden" : NULL, QUENCH_ROLE_OTHER, hidden, .columns = hidden},
        {gated ? MIXER "hc_norm" : NULL, QUENCH_ROLE_OTHER, .rows = all},
        {gated ? MIXER "input_mix_weight_down" : NULL, QUENCH_ROLE_OTHER, rank, .columns = all},
        {gated ? MIXER "input_mix_weight_up" : NULL, QUENCH_ROLE_OTHER, all, .columns = rank},
        {"embed_tokens", QUENCH_ROLE_EMBEDDING, words, .columns = hidden},
        {apart ? "lm_head" : "shared_head.head", QUENCH_ROLE_HEAD, words, .columns = hidden}};
    int count = 0;
    for (int i = 0; i < COUNT_OF(own); i++) {
        if (!own[i].name)
            continue;
        weights[count] = own[i];
        weights[count++].common = apart;
    }
    return count;
}

/* It has full attention, and an indexer of its own if any layer has one. */
const struct sublayer *prediction_sublayer(const struct decoder *decoder, int index)
{
    const struct sublayer *last =
        &decoder->sublayers[decoder->layer_starts[decoder->layer_count] - 1];
    const struct sublayer *found = decoder_last_with(decoder, index ? OP_EXPERTS : OP_SELECT);
    found = found ? found : index ? last : decoder_last_with(decoder, OP_ATTENTION);
    return found ? found : last - 1;
}

bool prediction_has(const struct weight *weight)
{
    return !weight->bare || !string_starts_with(weight->name, "hc_");
}

static bool has_shape(const struct quench_model *model, int tensor, int64_t rows, int64_t taps)
{
    const struct tensor *tensors = model->checkpoint.tensors;
    return tensor != NONE && tensor_type_is_float(tensors[tensor].type) &&
           tensors[tensor].rank == 1 + (taps > 0) && tensors[tensor].shape[0] == rows &&
           tensor_elements(&tensors[tensor]) == rows * max64(taps, 1);
}

static int find_tensor(const struct quench_model *model, const struct weight *weight, int layer)
{
    int ahead = layer - model->decoder->layer_count;
    bool apart = prediction_has_root(model->decoder->family) && ahead >= 0;
    const struct module *inner = model->modules;
    while (inner->about.layer == NONE)
        inner++;
    char root[LONGEST_TENSOR_NAME + 1];
    snprintf(root, sizeof root, "%.*s",
             name_stack_length(inner->about.name) - (int)strlen("layers."), inner->about.name);
    return weight_find(weight, &model->checkpoint, apart ? PREDICTION_ROOT : root,
                       apart ? prediction_number(model->decoder, weight, ahead) : layer);
}

static int find_module(const struct quench_model *model, const struct weight *weight, int layer,
                       int expert)
{
    struct quench_module place = {.layer = layer,
                                  .block = weight->block,
                                  .expert = expert,
                                  .role = weight->role,
                                  .extra = true};
    int tensor = expert == NONE ? find_tensor(model, weight, layer) : NONE;
    int index =
        tensor != NONE && model->uses[tensor].layer == layer && model->uses[tensor].module_count
            ? model->uses[tensor].first_module
        : weight->role == QUENCH_ROLE_OTHER ? NONE
                                            : modules_find(model, &place);
    const struct module *module = &model->modules[index == NONE ? 0 : index];
    bool fits =
        module->about.rows == weight->rows && module->about.columns == weight->columns &&
        (weight->bias ? has_shape(model, module->bias, weight->rows, 0) : module->bias == NONE);
    return fits ? index : NONE;
}

int prediction_find(const struct quench_model *model, const struct weight *weight, int layer)
{
    if (weight->columns)
        return find_module(model, weight, layer, weight->block == QUENCH_BLOCK_EXPERTS ? 0 : NONE);
    int tensor = find_tensor(model, weight, layer);
    return has_shape(model, tensor, weight->rows, weight->taps) ? tensor : NONE;
}

struct census {
    const struct quench_model *model;
    int layer, modules;
    bool missing;
};

static void count_weight(void *context, struct weight *weight, int layer, int expert)
{
    (void)layer;
    struct census *census = context;
    if (!prediction_has(weight))
        return;
    census->modules += weight->columns > 0;
    census->missing |= (expert > 0 ? find_module(census->model, weight, census->layer, expert)
                                   : prediction_find(census->model, weight, census->layer)) == NONE;
}

/* With every weight that it needs, and no matrix besides. */
static bool is_whole(const struct quench_model *model, int layer)
{
    const struct decoder *decoder = model->decoder;
    struct census census = {model, .layer = layer};
    struct weight own[PREDICTION_MOST_WEIGHTS];
    for (int i = 0, count = prediction_weights(decoder, own); i < count; i++)
        if (i < count - 2 || prediction_find(model, &own[i], layer) != NONE)
            count_weight(&census, &own[i], layer, NONE);
    for (int i = 0; i < 2 && !census.missing; i++)
        sublayer_visit_weights(decoder, prediction_sublayer(decoder, i), count_weight, &census);
    for (int i = 0; i < model->info.module_count && !census.missing; i++)
        census.modules -= model->modules[i].about.layer == layer;
    return !census.missing && census.modules == 0;
}

int prediction_count(const struct quench_model *model)
{
    int count = 0;
    while (model->decoder && is_whole(model, model->decoder->layer_count + count))
        count++;
    return count;
}
