#include "engine/formats/hf/inventory.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/string.h"
#include "engine/formats/hf/expert_size.h"
#include "engine/formats/hf/kv_scales.h"
#include "engine/formats/plain.h"
#include "engine/model/adapter.h"

static const char *const TABLE_SUFFIXES[] = {".weight", ".scale"};

struct stored_tensor stored_matrix(const char *suffix, enum tensor_type type, int64_t rows,
                                   int64_t columns)
{
    int64_t row_bytes = columns * tensor_type_bytes(type);
    if (rows == 0)
        return (struct stored_tensor){suffix, type, 1, {columns}, row_bytes, false};
    return (struct stored_tensor){suffix, type, 2, {rows, columns}, rows * row_bytes, false};
}

void stored_tensor_visit(const char *stem, const struct stored_tensor *tensor,
                         quench_tensor_visitor *visit, void *context)
{
    char name[2 * LONGEST_TENSOR_NAME];
    snprintf(name, sizeof name, "%s%s", stem, tensor->suffix);
    visit(context, &(struct quench_tensor){name, tensor_type_name(tensor->type), tensor->rank,
                                           tensor->shape, tensor->bytes});
}

int next_module_inside(const struct quench_model *model, int tensor, int previous)
{
    if (previous == NONE)
        return model->uses[tensor].first_module;
    if (model->checkpoint.tensors[tensor].rank <= 2)
        return NONE;
    int layer = model->modules[previous].about.layer;
    for (int i = previous + 1; i < model->info.module_count; i++) {
        if (model->modules[i].tensor == tensor)
            return i;
        if (model->modules[i].about.layer != layer)
            break;
    }
    return NONE;
}

enum tensor_type written_type(const struct quench_model *model, int tensor)
{
    const struct tensor_use *use = &model->uses[tensor];
    enum tensor_type type = model->checkpoint.tensors[tensor].type;
    enum element element;
    if (use->first_module == NONE || tensor_type_element(type, &element))
        return type;
    return type == TENSOR_F64 ? TENSOR_F32 : element_tensor_type(model->float_type);
}

bool table_as_released(const struct quench_model *model, int module, int stored[2])
{
    static const enum tensor_type types[] = {TENSOR_F8_E4M3, TENSOR_F8_E8M0};
    const struct checkpoint *files = checkpoint_stored(&model->checkpoint);
    const struct module *table = &model->modules[module];
    if (table->about.role != QUENCH_ROLE_LAYER_EMBEDDING ||
        adapter_touches(model->adapter, table->tensor))
        return false;
    for (int i = 0; i < 2; i++) {
        char name[2 * LONGEST_TENSOR_NAME];
        snprintf(name, sizeof name, "%s%s", table->about.name, TABLE_SUFFIXES[i]);
        stored[i] = checkpoint_find(files, name);
        const struct tensor *tensor = stored[i] == NONE ? NULL : &files->tensors[stored[i]];
        if (!tensor || tensor->type != types[i] || tensor->rank != 2 ||
            tensor->shape[0] != table->about.rows)
            return false;
    }
    return true;
}

/* Extra modules come last. */
static int first_extra_module(const struct quench_model *model)
{
    int first = model->info.module_count;
    while (first > 0 && model->modules[first - 1].about.extra)
        first--;
    return first;
}

bool qconfig_unties_head(const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    int head = first_extra_module(model) - 1; /* in running order, as the embedding is first */
    if (head < 0 || model->modules[head].about.role != QUENCH_ROLE_HEAD)
        return false;
    return qconfig_scheme(qconfig, head) ||
           (model->modules[0].about.role == QUENCH_ROLE_EMBEDDING && qconfig_scheme(qconfig, 0));
}

static bool drops_layers(const struct qconfig *qconfig, int first_extra, int first, int last)
{
    bool any = false;
    for (int i = first_extra; i < qconfig->model->info.module_count; i++) {
        int layer = qconfig->model->modules[i].about.layer;
        if (layer < first || layer > last)
            continue;
        if (qconfig->modules[i].action != QUENCH_DROP)
            return false;
        any = true;
    }
    return any;
}

bool qconfig_drops_layers(const struct qconfig *qconfig, int first, int last)
{
    return drops_layers(qconfig, first_extra_module(qconfig->model), first, last);
}

/* The tensor named by the first `length` bytes of `name` and ".weight", or NONE. */
static int find_weight(const struct quench_model *model, const char *name, size_t length)
{
    char weight[512];
    if (snprintf(weight, sizeof weight, "%.*s.weight", (int)length, name) >= (int)sizeof weight)
        return NONE;
    return checkpoint_find(&model->checkpoint, weight);
}

struct inventory inventory_start(const struct qconfig *qconfig, module_packing *packing)
{
    return (struct inventory){
        .qconfig = qconfig, .packing = packing, .first_extra = first_extra_module(qconfig->model)};
}

/* A fused tensor can stay whole only while all the experts of its layer are kept. */
static void enter_layer(struct inventory *inventory, int first)
{
    const struct qconfig *qconfig = inventory->qconfig;
    const struct quench_model *model = qconfig->model;
    int layer = model->modules[first].about.layer, end = first;
    inventory->experts_apart = false;
    for (; end < model->info.module_count && model->modules[end].about.layer == layer; end++)
        inventory->experts_apart |=
            model->modules[end].about.expert >= 0 && qconfig->modules[end].action != QUENCH_KEEP;
    inventory->experts_apart &= inventory->packing != NULL;
    inventory->layer_end = end;
}

static void describe_source(const struct quench_model *model, int index,
                            struct inventory_item *item)
{
    const struct tensor *tensor = &model->checkpoint.tensors[index];
    struct stored_tensor *stored = item->tensors;
    item->kind = ITEM_SOURCE;
    item->index = index;
    item->name = tensor->name;
    item->parameters = tensor_elements(tensor);
    item->tensor_count = 1;
    stored->suffix = "";
    stored->type = written_type(model, index);
    stored->rank = tensor->rank;
    memcpy(stored->shape, tensor->shape, sizeof stored->shape);
    stored->bytes = item->parameters * tensor_type_bytes(stored->type);
}

/* False, with the item as it was, unless table_as_released. */
static bool describe_table(const struct quench_model *model, int index, struct inventory_item *item)
{
    const struct quench_module *module = &model->modules[index].about;
    int stored[2];
    if (!table_as_released(model, index, stored))
        return false;
    *item = (struct inventory_item){ITEM_TABLE, index, module->name, module->rows * module->columns,
                                    .tensor_count = 2};
    for (int i = 0; i < item->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint_stored(&model->checkpoint)->tensors[stored[i]];
        item->tensors[i] =
            stored_matrix(TABLE_SUFFIXES[i], tensor->type, tensor->shape[0], tensor->shape[1]);
    }
    return true;
}

/* Packed if there are both a scheme and a packing, else as floats. */
static void describe_module(const struct quench_model *model, int index,
                            const struct scheme *scheme, module_packing *packing,
                            struct inventory_item *item)
{
    const struct module *module = &model->modules[index];
    item->index = index;
    item->name = module->about.name;
    item->parameters = module->about.rows * module->about.columns;
    if (scheme && packing) {
        item->kind = ITEM_PACKED;
        item->tensor_count = packing(&module->about, scheme, item->tensors);
        return;
    }
    item->kind = ITEM_MATRIX;
    item->tensor_count = 1;
    item->tensors[0] = stored_matrix(".weight", written_type(model, module->tensor),
                                     module->about.rows, module->about.columns);
}

/* False if the module adds nothing to the output. */
static bool item_for_module(struct inventory *inventory, int index, struct inventory_item *item)
{
    const struct qconfig *qconfig = inventory->qconfig;
    const struct quench_model *model = qconfig->model;
    const struct module *module = &model->modules[index];
    const struct scheme *scheme = qconfig_scheme(qconfig, index);
    if (index >= inventory->layer_end)
        enter_layer(inventory, index);
    if (qconfig->modules[index].action == QUENCH_DROP ||
        (module->about.tied && !qconfig_unties_head(qconfig)))
        return false;
    if (!scheme && describe_table(model, index, item))
        return true;
    if ((scheme && inventory->packing) || module->about.tied ||
        (inventory->experts_apart && model->checkpoint.tensors[module->tensor].rank > 2)) {
        describe_module(model, index, scheme, inventory->packing, item);
        return true;
    }
    if (model->uses[module->tensor].first_module != index)
        return false;
    describe_source(model, module->tensor, item);
    return true;
}

/* A bias goes with its module; norms and the like go with the last module of their layer. */
static bool goes_with_dropped(const struct inventory *inventory, int tensor)
{
    const struct qconfig *qconfig = inventory->qconfig;
    const struct quench_model *model = qconfig->model;
    const char *name = model->checkpoint.tensors[tensor].name;
    if (string_ends_with(name, ".bias")) {
        int weight = find_weight(model, name, strlen(name) - strlen(".bias"));
        if (weight != NONE && model->uses[weight].first_module != NONE)
            return qconfig->modules[model->uses[weight].first_module].action == QUENCH_DROP;
    }
    int layer = model->uses[tensor].layer;
    return drops_layers(qconfig, inventory->first_extra, layer, layer);
}

static bool item_for_cache(struct inventory *inventory, int layer, struct inventory_item *item)
{
    const struct quench_model *model = inventory->qconfig->model;
    if (!kv_scales_stem(model, layer, inventory->cache_name))
        return false;
    *item = (struct inventory_item){ITEM_CACHE, layer, inventory->cache_name, .tensor_count = 2};
    for (int i = 0; i < item->tensor_count; i++)
        item->tensors[i] =
            stored_matrix(KV_SCALE_SUFFIXES[i], element_tensor_type(model->float_type), 0, 1);
    return true;
}

bool inventory_next(struct inventory *inventory, struct inventory_item *item)
{
    const struct quench_model *model = inventory->qconfig->model;
    while (inventory->module < model->info.module_count)
        if (item_for_module(inventory, inventory->module++, item))
            return true;
    while (inventory->tensor < model->checkpoint.tensor_count) {
        int tensor = inventory->tensor++;
        const struct tensor_use *use = &model->uses[tensor];
        if (use->first_module != NONE || use->unused ||
            (use->extra && goes_with_dropped(inventory, tensor)))
            continue;
        describe_source(model, tensor, item);
        return true;
    }
    while (inventory->qconfig->fp8_cache && inventory->cache < model->info.layer_count)
        if (item_for_cache(inventory, inventory->cache++, item))
            return true;
    return false;
}

int64_t item_bytes(const struct inventory_item *item)
{
    int64_t bytes = 0;
    for (int i = 0; i < item->tensor_count; i++)
        bytes += item->tensors[i].bytes;
    return bytes;
}

int64_t inventory_module_bytes(const struct quench_model *model, int module,
                               const struct scheme *scheme, module_packing *packing)
{
    if (!scheme && model->modules[module].about.tied)
        return 0;
    struct inventory_item item;
    if (scheme || !describe_table(model, module, &item))
        describe_module(model, module, scheme, packing, &item);
    return item_bytes(&item);
}

struct layout_totals inventory_measure(const struct qconfig *qconfig, module_packing *packing)
{
    struct layout_totals totals = {0};
    struct inventory inventory = inventory_start(qconfig, packing);
    struct expert_sizes sizes = {0};
    for (struct inventory_item item;;) {
        const struct expert_size *known = NULL;
        if (packing && inventory.module < inventory.layer_end)
            known = expert_size_find(&sizes, qconfig, inventory.module);
        if (known) {
            inventory.module++;
            totals.tensor_count += known->tensor_count;
            totals.tensor_bytes += known->bytes;
            totals.parameters += known->rows * known->columns;
            continue;
        }
        if (!inventory_next(&inventory, &item))
            return totals;
        totals.tensor_count += item.tensor_count;
        totals.tensor_bytes += item_bytes(&item);
        totals.parameters += item.parameters;
        if (item.kind == ITEM_PACKED)
            expert_size_keep(&sizes, qconfig, item.index, item_bytes(&item), item.tensor_count);
    }
}

void inventory_list_tensors(const struct qconfig *qconfig, module_packing *packing,
                            quench_tensor_visitor *visit, void *context)
{
    struct inventory inventory = inventory_start(qconfig, packing);
    for (struct inventory_item item; inventory_next(&inventory, &item);)
        for (int i = 0; i < item.tensor_count; i++)
            stored_tensor_visit(item.name, &item.tensors[i], visit, context);
}
