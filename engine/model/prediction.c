#include "engine/model/prediction.h"

#include <stdio.h>
#include <string.h>

#include "engine/model/architecture.h"
#include "engine/model/modules.h"

struct weight prediction_weight(const struct decoder *decoder, int index)
{
    static const struct {
        const char *names[2]; /* within the layer; under PREDICTION_ROOT */
        int role;
    } own[PREDICTION_WEIGHTS] = {{{"eh_proj", "fc"}, QUENCH_ROLE_OTHER},
                                 {{"enorm", "pre_fc_norm_embedding"}, ROLE_EMBEDDING_NORM},
                                 {{"hnorm", "pre_fc_norm_hidden"}, ROLE_HIDDEN_NORM},
                                 {{"shared_head.norm", "norm"}, ROLE_OUTPUT_NORM},
                                 {{"embed_tokens", "embed_tokens"}, QUENCH_ROLE_EMBEDDING},
                                 {{"shared_head.head", "lm_head"}, QUENCH_ROLE_HEAD}};
    bool apart = decoder->family->prediction_apart, table = index >= PREDICTION_NEEDED_WEIGHTS;
    int64_t hidden = decoder->hidden_size;
    return (struct weight){own[index].names[apart], own[index].role,
                           table ? decoder->vocabulary_size : hidden,
                           table        ? hidden
                           : index == 0 ? 2 * hidden
                                        : 0,
                           .common = apart};
}

static bool is_vector(const struct quench_model *model, int tensor, int64_t length)
{
    const struct tensor *tensors = model->checkpoint.tensors;
    return tensor != NONE && tensor_type_is_float(tensors[tensor].type) &&
           tensors[tensor].rank == 1 && tensors[tensor].shape[0] == length;
}

static int find_module(const struct quench_model *model, const struct weight *weight, int layer,
                       int expert)
{
    int index = modules_find(model, &(struct quench_module){.layer = layer,
                                                            .block = weight->block,
                                                            .expert = expert,
                                                            .role = weight->role,
                                                            .extra = true});
    const struct module *module = &model->modules[index == NONE ? 0 : index];
    bool fits =
        module->about.rows == weight->rows && module->about.columns == weight->columns &&
        (weight->bias ? is_vector(model, module->bias, weight->rows) : module->bias == NONE);
    return fits ? index : NONE;
}

int prediction_find(const struct quench_model *model, const struct weight *weight, int layer)
{
    if (weight->columns)
        return find_module(model, weight, layer, weight->block == QUENCH_BLOCK_EXPERTS ? 0 : NONE);
    int ahead = layer - model->decoder->layer_count;
    bool apart = model->decoder->family->prediction_apart && ahead >= 0;
    const struct module *inner = model->modules;
    while (inner->about.layer == NONE)
        inner++;
    char root[LONGEST_TENSOR_NAME + 1], name[WEIGHT_NAME_SIZE];
    snprintf(root, sizeof root, "%.*s",
             name_stack_length(inner->about.name) - (int)strlen("layers."), inner->about.name);
    stpcpy(weight_name(weight, apart ? PREDICTION_ROOT : root, apart ? ahead : layer, NONE, name),
           weight->bare ? "" : ".weight");
    int tensor = checkpoint_find(&model->checkpoint, name);
    return is_vector(model, tensor, weight->rows) ? tensor : NONE;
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
    census->modules += weight->columns > 0;
    census->missing |= (expert > 0 ? find_module(census->model, weight, census->layer, expert)
                                   : prediction_find(census->model, weight, census->layer)) == NONE;
}

/* With every weight that it needs, and no matrix besides. */
static bool is_whole(const struct quench_model *model, int layer)
{
    const struct decoder *decoder = model->decoder;
    const int *last = &decoder->layer_starts[decoder->layer_count - 1];
    struct census census = {model, .layer = layer};
    for (int i = 0; i < PREDICTION_WEIGHTS; i++) {
        struct weight weight = prediction_weight(decoder, i);
        if (i < PREDICTION_NEEDED_WEIGHTS || prediction_find(model, &weight, layer) != NONE)
            count_weight(&census, &weight, layer, NONE);
    }
    for (int i = last[0]; i < last[1] && !census.missing; i++)
        sublayer_visit_weights(decoder, &decoder->sublayers[i], count_weight, &census);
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
