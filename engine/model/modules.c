#include "engine/model/modules.h"

#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/architecture.h"
#include "engine/model/family.h"
#include "engine/model/prediction.h"
#include "engine/model/tensor_list.h"

#define WEIGHT ".weight"

/* A module before the table is sorted. */
struct draft {
    uint64_t order;
    int tensor, expert;
    enum quench_role role;
};

struct drafting {
    struct quench_model *model;
    const struct module_rules *rules;
    struct tensor_place *places; /* one for each tensor */
    struct draft *drafts;
    int64_t count, capacity;
    int embedding, head; /* tensors */
    bool transposed;     /* experts in 3-D are stored [E, in, out] */
    bool conv1d;         /* the layers' matrices are stored [in, out], as GPT-2's are */
    bool *delta;         /* for each layer: it has Kimi's delta attention (KDA) */
    bool any_delta;
};

/* Sorts into running order: section, layer, block, expert, role. */
static uint64_t running_order(const struct quench_module *module)
{
    uint64_t section = module->extra                                  ? 3 + (module->layer < 0)
                       : module->layer >= 0                           ? 1
                       : module->role <= QUENCH_ROLE_LAYER_PROJECTION ? 0
                                                                      : 2;
    uint64_t block = module->block == QUENCH_BLOCK_NONE ? 0xff : module->block;
    bool last = module->role == QUENCH_ROLE_O || module->role == QUENCH_ROLE_HEAD;
    uint64_t role = last ? QUENCH_ROLE_COUNT : module->role;
    return section << 56 | (uint64_t)(module->layer + 1) << 40 | block << 32 |
           (uint64_t)(module->expert + 1) << 8 | role;
}

int modules_find(const struct quench_model *model, const struct quench_module *place)
{
    uint64_t wanted = running_order(place);
    for (int low = 0, high = model->info.module_count; low < high;) {
        int middle = (low + high) / 2;
        uint64_t order = running_order(&model->modules[middle].about);
        if (order == wanted)
            return middle;
        if (order < wanted)
            low = middle + 1;
        else
            high = middle;
    }
    return NONE;
}

/* Whether the tensor is all of a layer's experts in one. */
static bool is_stacked(const struct tensor *tensor, const struct tensor_place *place)
{
    return tensor->rank == 3 && tensor->shape[0] <= MOST_EXPERTS && place->expert < 0 &&
           (place->block == QUENCH_BLOCK_EXPERTS || place->block == QUENCH_BLOCK_MLP) &&
           place->role >= QUENCH_ROLE_GATE && place->role <= QUENCH_ROLE_DOWN;
}

static bool holds_modules(const struct drafting *drafting, int index)
{
    const struct tensor *tensor = &drafting->model->checkpoint.tensors[index];
    if (!tensor_type_is_float(tensor->type) || !tensor->bytes || drafting->places[index].small)
        return false;
    return (tensor->rank == 2 && string_ends_with(tensor->name, WEIGHT) &&
            !string_ends_with(tensor->name, "norm" WEIGHT)) ||
           is_stacked(tensor, &drafting->places[index]);
}

/* Shapes tell, except in a square tensor, which is why gpt_oss is asked for by name. */
static bool looks_transposed(const struct quench_model *model, const struct tensor *tensor,
                             enum quench_role role)
{
    int hidden_axis = role == QUENCH_ROLE_DOWN ? 1 : 2;
    return strcmp(model->info.architecture, "gpt_oss") == 0 ||
           (tensor->shape[hidden_axis] != model->info.hidden_size &&
            tensor->shape[3 - hidden_axis] == model->info.hidden_size);
}

/* The decoder has one embedding and one head. Other matrices that it cannot use are extras. */
static void settle_module(struct drafting *drafting, int index)
{
    const struct tensor *tensor = &drafting->model->checkpoint.tensors[index];
    struct tensor_place *place = &drafting->places[index];
    if (tensor->rank == 3) {
        place->block = QUENCH_BLOCK_EXPERTS;
        drafting->transposed |= looks_transposed(drafting->model, tensor, place->role);
    }
    /* Publishers store keys and values even for layers that read an earlier layer's. */
    place->extra |= (place->role == QUENCH_ROLE_K || place->role == QUENCH_ROLE_V) &&
                    drafting->rules->decoder && !place->built &&
                    decoder_op(drafting->rules->decoder, place->layer, OP_ATTENTION)->kind &&
                    !decoder_attention(drafting->rules->decoder, place->layer)->cached;
    if (place->extra)
        return;
    drafting->conv1d |= string_ends_with(tensor->name, ".c_attn" WEIGHT) &&
                        tensor->shape[1] == 3 * tensor->shape[0];
    if (place->layer >= 0 && string_ends_with(tensor->name, ".f_a_proj" WEIGHT))
        drafting->delta[place->layer] = drafting->any_delta = true;
    int *single = place->role == QUENCH_ROLE_EMBEDDING ? &drafting->embedding
                  : place->role == QUENCH_ROLE_HEAD    ? &drafting->head
                                                       : NULL;
    if (single && place->layer < 0 && *single == NONE)
        *single = index;
    else if (single)
        place->role = QUENCH_ROLE_OTHER;
    place->extra = place->role == QUENCH_ROLE_OTHER && !place->built &&
                   (place->layer < 0 || drafting->rules->decoder);
}

/* A matrix under the name that its block gives it has the role that the block gives it. */
static void place_as_built(void *context, struct weight *weight, int layer, int expert)
{
    const struct drafting *drafting = context;
    int tensor =
        (weight->columns || weight->taps) && expert == NONE
            ? weight_find(weight, &drafting->model->checkpoint, drafting->rules->stack->root, layer)
            : NONE;
    if (tensor == NONE)
        return;
    struct tensor_place *place = &drafting->places[tensor];
    place->small = !weight->columns;
    if (place->small)
        return;
    place->fusion = (int)place->role == weight->role ? place->fusion : FUSION_NONE;
    place->role = weight->role;
    place->block = weight->block;
    place->sensitive |= weight->kept;
    place->extra = false;
    place->built = true;
}

static void place_tensors(struct drafting *drafting)
{
    struct quench_model *model = drafting->model;
    const struct decoder *decoder = drafting->rules->decoder;
    for (int i = 0; i < model->checkpoint.tensor_count; i++)
        drafting->places[i] = name_place(model->checkpoint.tensors[i].name, drafting->rules->stack,
                                         model->info.layer_count);
    for (int i = 0;
         decoder && prediction_is_paired(decoder->family) && i < model->checkpoint.tensor_count;
         i++)
        if (drafting->places[i].layer > decoder->layer_count)
            drafting->places[i].layer = (drafting->places[i].layer + decoder->layer_count) / 2;
    for (int i = 0; decoder && i < decoder->sublayer_count; i++)
        sublayer_visit_weights(decoder, &decoder->sublayers[i], place_as_built, drafting);
    for (int i = 0; i < model->checkpoint.tensor_count; i++) {
        if (holds_modules(drafting, i))
            settle_module(drafting, i);
        model->uses[i].layer = drafting->places[i].layer;
        model->uses[i].extra = drafting->places[i].extra;
    }
}

static struct quench_module describe(const struct drafting *drafting, const struct draft *draft)
{
    const struct tensor_place *place = &drafting->places[draft->tensor];
    return (struct quench_module){.role = draft->role,
                                  .block = place->block,
                                  .layer = place->layer,
                                  .expert = draft->expert,
                                  .extra = place->extra};
}

static enum quench_status add_draft(struct drafting *drafting, int tensor, int expert,
                                    enum quench_role role, struct quench_error *error)
{
    if (drafting->count == MOST_TENSORS)
        return FAIL_INPUT(error, "the model has over %d matrices, more than quench takes",
                          MOST_TENSORS);
    if (!RESERVE(drafting->drafts, drafting->capacity, drafting->count + 1))
        return FAIL_MEMORY(error);
    struct draft draft = {.tensor = tensor, .expert = expert, .role = role};
    struct quench_module about = describe(drafting, &draft);
    draft.order = running_order(&about);
    drafting->drafts[drafting->count++] = draft;
    return QUENCH_OK;
}

/* Interleaved gate and up stay one module. So do transposed ones of an unknown family, which may
 * be. */
static bool splits_gate_up(const struct drafting *drafting)
{
    const struct decoder *decoder = drafting->rules->decoder;
    const struct expert_names *names = decoder ? decoder->family->experts : NULL;
    return names ? !names->interleaved : !drafting->transposed;
}
static enum quench_status draft_tensor(struct drafting *drafting, int index,
                                       struct quench_error *error)
{
    const struct tensor *tensor = &drafting->model->checkpoint.tensors[index];
    const struct tensor_place *place = &drafting->places[index];
    if (tensor->rank == 2)
        return add_draft(drafting, index, place->expert, place->role, error);
    bool split = place->role == QUENCH_ROLE_GATE_UP && splits_gate_up(drafting) &&
                 tensor->shape[drafting->transposed ? 2 : 1] % 2 == 0;
    for (int expert = 0; expert < tensor->shape[0]; expert++) {
        TRY(add_draft(drafting, index, expert, split ? QUENCH_ROLE_GATE : place->role, error));
        if (split)
            TRY(add_draft(drafting, index, expert, QUENCH_ROLE_UP, error));
    }
    return QUENCH_OK;
}

static int by_running_order(const void *a, const void *b)
{
    const struct draft *left = a, *right = b;
    if (left->order != right->order)
        return left->order < right->order ? -1 : 1;
    return left->tensor - right->tensor;
}

/* Named as the same expert would be if stored by itself: "mlp.experts.3.up_proj". */
static void cut_from_stack(const struct drafting *drafting, struct module *module, char *name)
{
    const struct tensor *tensor = &drafting->model->checkpoint.tensors[module->tensor];
    const struct tensor_place *place = &drafting->places[module->tensor];
    struct quench_module *about = &module->about;
    int64_t rows = tensor->shape[drafting->transposed ? 2 : 1];
    bool half = about->role != place->role;
    module->transposed = drafting->transposed;
    about->rows = half ? rows / 2 : rows;
    about->columns = tensor->shape[drafting->transposed ? 1 : 2];
    module->first_row = about->expert * rows;
    if (half && about->role == QUENCH_ROLE_UP)
        module->first_row += about->rows;
    name[place->leaf] = '\0';
    char *end = stpcpy(name + place->leaf, string_ends_with(name, ".experts.") ? "" : "experts.");
    end = name_add_number(end, about->expert);
    /* transformers finds Mixtral's experts under no other names. */
    if (strcmp(drafting->model->info.architecture, "mixtral") == 0)
        stpcpy(end, about->role == QUENCH_ROLE_GATE ? "w1"
                    : about->role == QUENCH_ROLE_UP ? "w3"
                                                    : "w2");
    else
        stpcpy(stpcpy(end, quench_role_name(about->role)), "_proj");
}

/* vLLM joins KDA's gates with its q, k and v. Its publishers keep all of it, and kv_b_proj. */
static bool is_sensitive(const struct drafting *drafting, const struct tensor_place *place)
{
    if (place->extra || place->layer < 0)
        return (place->built && place->sensitive) || place->role == QUENCH_ROLE_LAYER_EMBEDDING ||
               place->role == QUENCH_ROLE_LAYER_PROJECTION;
    return place->sensitive || (drafting->any_delta && place->role == QUENCH_ROLE_KV_B) ||
           (drafting->delta[place->layer] && place->block == QUENCH_BLOCK_ATTENTION);
}

static struct module make_module(const struct drafting *drafting, const struct draft *draft,
                                 struct builder *names)
{
    const struct checkpoint *checkpoint = &drafting->model->checkpoint;
    const struct tensor *tensor = &checkpoint->tensors[draft->tensor];
    struct module module = {describe(drafting, draft), .tensor = draft->tensor, .bias = NONE};
    char name[LONGEST_TENSOR_NAME + 64];
    char *end = stpcpy(name, tensor->name);
    module.sensitive = is_sensitive(drafting, &drafting->places[draft->tensor]);
    module.transposed = drafting->conv1d && module.about.layer >= 0 && !module.about.extra;
    module.about.rows = tensor->shape[module.transposed];
    module.about.columns = tensor->shape[!module.transposed];
    module.about.tied = draft->role == QUENCH_ROLE_HEAD && draft->tensor == drafting->embedding;
    if (tensor->rank == 3) {
        stpcpy(end, "_bias");
        module.bias = checkpoint_find_near(checkpoint, name, draft->tensor);
        cut_from_stack(drafting, &module, name);
    } else {
        end = module.about.tied ? stpcpy(name, "lm_head") : end - strlen(WEIGHT);
        stpcpy(end, ".bias");
        /* DeepSeek V4 gives that name to the correction by which experts are chosen. */
        const struct decoder *decoder = drafting->rules->decoder;
        if (!decoder || draft->role != QUENCH_ROLE_ROUTER ||
            decoder->routing.kind != ROUTING_SQRT_SOFTPLUS)
            module.bias = checkpoint_find_near(checkpoint, name, draft->tensor);
        *end = '\0';
    }
    builder_append(names, name, (int64_t)strlen(name) + 1);
    return module;
}

/* vLLM joins the gates of Kimi's attention with the other matrices that read its input. */
static enum fusion fusion_of(const struct drafting *drafting, int tensor)
{
    static const char *const gates[] = {".b_proj.", ".f_a_proj.", ".g_a_proj.", ".g_proj."};
    const struct tensor_place *place = &drafting->places[tensor];
    bool gated = drafting->any_delta && place->block == QUENCH_BLOCK_ATTENTION && !place->extra;
    for (int i = 0; gated && i < COUNT_OF(gates); i++)
        if (strstr(drafting->model->checkpoint.tensors[tensor].name, gates[i]))
            return drafting->delta[place->layer] ? FUSION_QKV : FUSION_LATENTS;
    return place->fusion;
}

/* Servers also hold all of a layer's routed experts as one. */
static void join_modules(const struct drafting *drafting)
{
    int firsts[FUSION_COUNT], block_start = 0;
    for (int i = 0; i < drafting->count; i++) {
        struct quench_module *module = &drafting->model->modules[i].about;
        const struct draft *draft = &drafting->drafts[i];
        if (i == 0 || draft->order >> 32 != draft[-1].order >> 32) {
            block_start = i;
            memset(firsts, NONE, sizeof firsts);
        }
        enum fusion fusion = fusion_of(drafting, draft->tensor);
        if (fusion == FUSION_NONE || firsts[fusion] == NONE)
            firsts[fusion] = i;
        module->fused = module->block == QUENCH_BLOCK_EXPERTS ? block_start : firsts[fusion];
    }
}

/* Joined modules need one scheme, so if one is kept all are. */
static void share_sensitivity(struct module *modules, int count)
{
    for (int i = 0; i < count; i++)
        modules[modules[i].about.fused].sensitive |= modules[i].sensitive;
    for (int i = 0; i < count; i++)
        modules[i].sensitive = modules[modules[i].about.fused].sensitive;
}

static enum quench_status make_table(const struct drafting *drafting, struct quench_error *error)
{
    struct quench_model *model = drafting->model;
    struct builder names = {0};
    model->modules = NEW(struct module, drafting->count);
    if (!model->modules)
        return FAIL_MEMORY(error);
    for (int i = 0; i < drafting->count; i++)
        model->modules[i] = make_module(drafting, &drafting->drafts[i], &names);
    model->table_bytes += drafting->count * (int64_t)sizeof(struct module) + names.length;
    model->opening_bytes += names.length;
    model->names = memory_shrink(builder_finish(&names), names.length + 1);
    if (!model->names)
        return FAIL_MEMORY(error);
    const char *name = model->names;
    for (int i = 0; i < drafting->count; i++, name += strlen(name) + 1) {
        struct module *module = &model->modules[i];
        struct tensor_use *use = &model->uses[module->tensor];
        module->about.name = name;
        if (!module->about.tied && use->module_count++ == 0)
            use->first_module = i;
    }
    model->info.module_count = (int)drafting->count;
    join_modules(drafting);
    share_sensitivity(model->modules, model->info.module_count);
    return QUENCH_OK;
}

static enum quench_status draft_modules(struct drafting *drafting, struct quench_error *error)
{
    place_tensors(drafting);
    for (int i = 0; i < drafting->model->checkpoint.tensor_count; i++) {
        if (holds_modules(drafting, i))
            TRY(draft_tensor(drafting, i, error));
    }
    if (drafting->rules->tied && drafting->head == NONE && drafting->embedding != NONE)
        TRY(add_draft(drafting, drafting->embedding, -1, QUENCH_ROLE_HEAD, error));
    if (!drafting->count)
        return FAIL_INPUT(error, "the checkpoint holds no weight matrix: give a language model");
    qsort(drafting->drafts, (size_t)drafting->count, sizeof(struct draft), by_running_order);
    return make_table(drafting, error);
}

enum quench_status modules_make(struct quench_model *model, const struct module_rules *rules,
                                struct quench_error *error)
{
    int64_t tensors = model->checkpoint.tensor_count;
    struct drafting drafting = {.model = model,
                                .rules = rules,
                                .places = NEW(struct tensor_place, tensors),
                                .delta = NEW(bool, model->info.layer_count + 1),
                                .embedding = NONE,
                                .head = NONE};
    enum quench_status status =
        drafting.places && drafting.delta ? draft_modules(&drafting, error) : FAIL_MEMORY(error);
    model->opening_bytes += tensors * (int64_t)sizeof(struct tensor_place) +
                            2 * drafting.count * (int64_t)sizeof(struct draft);
    free(drafting.places);
    free(drafting.delta);
    free(drafting.drafts);
    return status;
}

/* A layer's routed experts count as fused, but only each one's gate and up share a matrix. */
int modules_next_joined(const struct quench_model *model, int module, int previous)
{
    const struct quench_module *own = &model->modules[module].about;
    int first = own->expert == NONE ? own->fused : module;
    while (first > own->fused && model->modules[first - 1].about.expert == own->expert)
        first--;
    for (int i = previous == NONE ? first : previous + 1; i < model->info.module_count; i++) {
        const struct quench_module *other = &model->modules[i].about;
        if (other->layer != own->layer || other->block != own->block ||
            other->expert != own->expert)
            break;
        if (other->fused == own->fused &&
            (other->role == QUENCH_ROLE_DOWN) == (own->role == QUENCH_ROLE_DOWN))
            return i;
    }
    return NONE;
}
