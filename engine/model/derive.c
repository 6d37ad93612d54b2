/* The tensor list of a model of which only config.json is here. */
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/architecture.h"
#include "engine/model/precision.h"
#include "engine/model/prediction.h"
#include "engine/model/tensor_list.h"

struct derivation {
    const struct architecture *architecture;
    const struct quench_model *model;
    const char *root;
    struct tensor_list list;
    int prediction; /* the prediction layer that is being derived, from 0; or NONE */
    bool too_large;
    char name[WEIGHT_NAME_SIZE];
};

/* Takes the name from derivation->name. Sizes of 0 are axes that the tensor lacks. */
static void add(struct derivation *derivation, enum tensor_type type, int64_t experts, int64_t rows,
                int64_t columns)
{
    struct tensor tensor = {.name = derivation->name, .type = type, .shard = -1};
    const int64_t sizes[] = {experts, rows, columns};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        if (sizes[i])
            tensor.shape[tensor.rank++] = sizes[i];
    }
    if (tensor_measure(&tensor))
        tensor_list_add(&derivation->list, &tensor);
    else
        derivation->too_large = true;
}

/* `experts` is 0 unless the weight stands for a 3-D tensor. */
static void add_weight(struct derivation *derivation, const struct weight *weight, int layer,
                       int expert, int64_t experts)
{
    const struct quench_model *model = derivation->model;
    enum tensor_type plain = weight->integers ? TENSOR_I64
                             : weight->f32    ? TENSOR_F32
                                              : element_tensor_type(model->float_type);
    char *end = weight_name(
        weight, derivation->root,
        derivation->prediction == NONE
            ? layer
            : prediction_number(derivation->architecture->decoder, weight, derivation->prediction),
        expert, derivation->name);
    if (weight->bias) {
        stpcpy(end, experts ? "_bias" : ".bias");
        add(derivation, plain, experts, weight->rows, 0);
    }
    stpcpy(end, weight->bare ? "" : ".weight");
    if (weight->taps)
        add(derivation, plain, weight->rows, weight->role == ROLE_CONVOLUTION, weight->taps);
    else if (experts && derivation->architecture->family->experts->interleaved)
        add(derivation, plain, experts, weight->columns, weight->rows);
    else
        add(derivation, plain, experts, weight->rows, weight->columns);
}

static void derive_weight(void *context, struct weight *weight, int layer, int expert)
{
    struct derivation *derivation = context;
    const struct architecture *architecture = derivation->architecture;
    const struct expert_names *names = architecture->family->experts;
    if ((weight->role == QUENCH_ROLE_HEAD && architecture->tied) || (weight->common && layer > 0) ||
        (derivation->prediction != NONE && !prediction_has(weight)))
        return;
    if (expert == NONE || !names->stacked_down) {
        add_weight(derivation, weight, layer, expert, 0);
    } else if (expert == 0 && weight->role != QUENCH_ROLE_UP) {
        bool down = weight->role == QUENCH_ROLE_DOWN;
        struct weight stacked = *weight;
        stacked.parent = NULL;
        stacked.bare = names->stacked_bare;
        stacked.name = down ? names->stacked_down : names->stacked_gate_up;
        stacked.rows *= weight->role == QUENCH_ROLE_GATE ? 2 : 1;
        add_weight(derivation, &stacked, layer, NONE, architecture->decoder->routing.expert_count);
    }
}

static void derive_prediction_layer(struct derivation *derivation, int index)
{
    const struct decoder *decoder = derivation->architecture->decoder;
    const struct family *family = decoder->family;
    derivation->prediction = index;
    derivation->root = prediction_has_root(family) ? PREDICTION_ROOT : derivation->root;
    for (int i = 0; i < 2; i++)
        sublayer_visit_weights(decoder, prediction_sublayer(decoder, i), derive_weight, derivation);
    struct weight own[PREDICTION_MOST_WEIGHTS];
    int count = prediction_weights(decoder, own) - (family->prediction_has_head ? 0 : 2);
    for (int i = 0; i < count && !(own[i].common && index); i++) {
        if (own[i].role == QUENCH_ROLE_HEAD) /* so that its name has the root too */
            own[i].role = QUENCH_ROLE_OTHER;
        add_weight(derivation, &own[i], NONE, NONE, 0);
    }
}

enum quench_status architecture_derive(const struct architecture *architecture,
                                       struct quench_model *model, struct quench_error *error)
{
    struct derivation derivation = {
        .architecture = architecture,
        .model = model,
        .root = model->text_config == model->config
                    ? name_or(architecture->family->names.root, "model.")
                : architecture->family->wrapped_root ? architecture->family->wrapped_root
                                                     : "language_model.model.",
        .prediction = NONE,
    };
    const struct decoder *decoder = architecture->decoder;
    for (int i = 0; i < decoder->sublayer_count; i++)
        sublayer_visit_weights(decoder, &decoder->sublayers[i], derive_weight, &derivation);
    for (int i = 0; i < architecture->prediction_layers; i++)
        derive_prediction_layer(&derivation, i);
    enum quench_status status =
        derivation.too_large
            ? FAIL_INPUT(error, "config.json: its sizes are too large for any model; correct them")
            : tensor_list_finish(&derivation.list, &model->checkpoint, error);
    tensor_list_free(&derivation.list);
    return status;
}
