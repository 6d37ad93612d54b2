/* Holds a checkpoint against the weights that its config calls for, and notes where each lies. */
#include <inttypes.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/architecture.h"
#include "engine/model/modules.h"

enum { MOST_PADDING = 1 << 12 };

#define MISMATCH "the weights and config.json do not belong together, so download both again"

struct binding {
    struct architecture *architecture;
    const struct quench_model *model;
    const char *root;
    bool *bound; /* for each module */
    struct sublayer *sublayer;
    enum quench_status status;
    struct quench_error *error;
};

static enum quench_status check_vector(const struct binding *binding, int tensor, int64_t width)
{
    const struct tensor *about = &binding->model->checkpoint.tensors[tensor];
    bool stacked = about->rank == 2 &&
                   about->shape[0] == binding->architecture->decoder->routing.expert_count &&
                   string_ends_with(about->name, "_proj_bias");
    if (about->rank != 1 + stacked || about->shape[stacked] != width ||
        !tensor_type_is_float(about->type))
        return FAIL_INPUT(binding->error,
                          "%s is not the vector of %" PRId64
                          " floats that config.json calls for: " MISMATCH,
                          about->name, width);
    return QUENCH_OK;
}

static enum quench_status fail_missing(const struct binding *binding, const struct weight *weight,
                                       int layer, int expert, const char *suffix)
{
    char name[WEIGHT_NAME_SIZE];
    weight_name(weight, binding->root, layer, expert, name);
    return FAIL_INPUT(binding->error,
                      "the checkpoint lacks %s%s, which config.json calls for: " MISMATCH, name,
                      suffix);
}

/* The forward pass takes constants from config.json, so those stored must be the same. */
static enum quench_status check_integers(const struct binding *binding, const struct weight *weight)
{
    const struct checkpoint *checkpoint = &binding->model->checkpoint;
    const struct tensor *about = &checkpoint->tensors[weight->index];
    int64_t count = weight->rows * max64(weight->taps, 1), stored[NGRAM_MOST_HEADS];
    if (tensor_elements(about) != count ||
        (about->type != TENSOR_I64 && (about->type != TENSOR_I32 || weight->constants)))
        return FAIL_INPUT(binding->error,
                          "%s is not the %" PRId64
                          " integers that config.json calls for: " MISMATCH,
                          about->name, count);
    if (!weight->constants || !binding->model->info.has_weights)
        return QUENCH_OK;
    TRY(checkpoint_read(checkpoint, weight->index, 0, stored, about->bytes, binding->error));
    if (memcmp(stored, weight->constants, (size_t)about->bytes) != 0)
        settings_lack(&binding->architecture->settings, "a %s that config.json does not imply",
                      weight->name);
    return QUENCH_OK;
}

static enum quench_status bind_tensor(const struct binding *binding, struct weight *weight,
                                      int layer)
{
    const char *suffix = weight->bare ? "" : ".weight";
    weight->index = weight_find(weight, &binding->model->checkpoint, binding->root, layer);
    if (weight->index == NONE)
        return fail_missing(binding, weight, layer, NONE, suffix);
    const struct tensor *about = &binding->model->checkpoint.tensors[weight->index];
    if (weight->integers)
        return check_integers(binding, weight);
    int64_t padding = weight->padded ? tensor_elements(about) - weight->rows : 0;
    if (!weight->taps)
        return check_vector(binding, weight->index,
                            weight->rows + (padding > 0 && padding <= MOST_PADDING ? padding : 0));
    if (about->shape[0] != weight->rows || tensor_elements(about) != weight->rows * weight->taps ||
        !tensor_type_is_float(about->type))
        return FAIL_INPUT(binding->error,
                          "%s is not the tensor of %" PRId64 " x %" PRId64
                          " floats that config.json calls for: " MISMATCH,
                          about->name, weight->rows, weight->taps);
    return QUENCH_OK;
}

/* AutoGPTQ gave every module a bias. */
static enum quench_status drop_zero_bias(const struct binding *binding, int index)
{
    const struct quench_model *model = binding->model;
    struct module *module = &model->modules[index];
    int64_t count = tensor_elements(&model->checkpoint.tensors[module->bias]), zeros = 0;
    float *values = NEW(float, count);
    enum quench_status status =
        values ? weights_read_tensor(&model->plain, module->bias, values, binding->error)
               : FAIL_MEMORY(binding->error);
    while (status == QUENCH_OK && zeros < count && values[zeros] == 0)
        zeros++;
    model->uses[module->bias].unused = zeros == count;
    module->bias = zeros == count ? NONE : module->bias;
    free(values);
    return status;
}

static enum quench_status bind_module(const struct binding *binding, struct weight *weight,
                                      int layer, int expert)
{
    const struct quench_module wanted = {.layer = weight->common ? NONE : layer,
                                         .block = weight->block,
                                         .expert = expert,
                                         .role = weight->role};
    int tensor = expert == NONE
                     ? weight_find(weight, &binding->model->checkpoint, binding->root, layer)
                     : NONE;
    int index = tensor != NONE ? binding->model->uses[tensor].first_module
                : weight->role == QUENCH_ROLE_OTHER || weight->parts
                    ? NONE
                    : modules_find(binding->model, &wanted);
    if (index == NONE)
        return fail_missing(binding, weight, layer, expert, ".weight");
    const struct module *module = &binding->model->modules[index];
    weight->index = expert > 0 ? weight->index : index;
    /* Modules are sorted by expert, and any that no operation reads will be refused. */
    if (expert == 0 && binding->sublayer->modules_in_expert++ == 0)
        binding->sublayer->first_expert_module = index;
    binding->bound[index] = true;
    if (module->about.rows != weight->rows || module->about.columns != weight->columns)
        return FAIL_INPUT(binding->error,
                          "%s is %" PRId64 " x %" PRId64 ", where config.json calls for %" PRId64
                          " x %" PRId64 ": " MISMATCH,
                          module->about.name, module->about.rows, module->about.columns,
                          weight->rows, weight->columns);
    if (weight->bias)
        return module->bias == NONE ? fail_missing(binding, weight, layer, expert, ".bias")
                                    : check_vector(binding, module->bias, weight->rows);
    if (module->bias != NONE && checkpoint_decodes(&binding->model->checkpoint, module->tensor))
        TRY(drop_zero_bias(binding, index));
    if (module->bias != NONE)
        settings_lack(&binding->architecture->settings,
                      "the bias of %s, which config.json does not call for", module->about.name);
    return QUENCH_OK;
}

static void bind_weight(void *context, struct weight *weight, int layer, int expert)
{
    struct binding *binding = context;
    if (binding->status == QUENCH_OK)
        binding->status = weight->columns ? bind_module(binding, weight, layer, expert)
                                          : bind_tensor(binding, weight, layer);
}

enum quench_status architecture_bind(struct architecture *architecture,
                                     const struct quench_model *model, const char *root,
                                     struct quench_error *error)
{
    struct decoder *decoder = architecture->decoder;
    struct binding binding = {architecture, model, root, NEW(bool, model->info.module_count),
                              .error = error};
    if (!binding.bound)
        return FAIL_MEMORY(error);
    for (int i = 0; i < decoder->sublayer_count; i++) {
        binding.sublayer = &decoder->sublayers[i];
        sublayer_visit_weights(decoder, binding.sublayer, bind_weight, &binding);
        if (binding.sublayer->hash && !binding.sublayer->hash->modules)
            decoder->tables[decoder->table_count++] =
                sublayer_op(binding.sublayer, OP_NGRAMS)->weights[0].index;
    }
    /* Such as experts past the config's count. */
    for (int i = model->info.module_count - 1; i >= 0 && binding.status == QUENCH_OK; i--)
        if (!binding.bound[i] && !model->modules[i].about.extra)
            binding.status = FAIL_INPUT(error, "config.json has no place for %s: " MISMATCH,
                                        model->modules[i].about.name);
    decoder->embedding =
        decoder->sublayers->ops[sublayer_find(decoder->sublayers, OP_EMBED)].weights[0].index;
    decoder->head = decoder_find(decoder, NONE, QUENCH_BLOCK_NONE, QUENCH_ROLE_HEAD);
    free(binding.bound);
    return binding.status;
}
