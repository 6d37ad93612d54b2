#include "engine/model/precision.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/model/settings.h"
#include "engine/model/tensor_list.h"

static const struct {
    enum tensor_type type;
    const char *torch_name;
} ELEMENTS[] = {
    [ELEMENT_F32] = {TENSOR_F32, "float32"},
    [ELEMENT_BF16] = {TENSOR_BF16, "bfloat16"},
    [ELEMENT_F16] = {TENSOR_F16, "float16"},
};

enum tensor_type element_tensor_type(enum element type)
{
    return ELEMENTS[type].type;
}

bool tensor_type_element(enum tensor_type type, enum element *element)
{
    for (int i = 0; i < COUNT_OF(ELEMENTS); i++) {
        if (ELEMENTS[i].type == type) {
            *element = (enum element)i;
            return true;
        }
    }
    return false;
}

void precision_from_config(struct quench_model *model)
{
    const json_t *outer = config_first(model->config, "dtype torch_dtype");
    const char *type =
        json_string_value(outer ? outer : config_first(model->text_config, "dtype torch_dtype"));
    model->float_type = ELEMENT_BF16;
    for (int i = 0; type && i < COUNT_OF(ELEMENTS); i++) {
        if (strcmp(type, ELEMENTS[i].torch_name) == 0)
            model->float_type = (enum element)i;
    }
}

void precision_from_tensors(struct quench_model *model)
{
    struct checkpoint *checkpoint = &model->checkpoint;
    int64_t elements[TENSOR_TYPE_COUNT] = {0};
    for (int i = 0; i < checkpoint->tensor_count; i++)
        if (!checkpoint_decodes(checkpoint, i))
            elements[checkpoint->tensors[i].type] += tensor_elements(&checkpoint->tensors[i]);
    for (int i = 0; i < COUNT_OF(ELEMENTS); i++) {
        if (elements[ELEMENTS[i].type] > elements[element_tensor_type(model->float_type)])
            model->float_type = (enum element)i;
    }
    enum tensor_type most = element_tensor_type(model->float_type);
    for (int i = 0; i < checkpoint->tensor_count; i++) {
        if (checkpoint_decodes(checkpoint, i)) {
            checkpoint->tensors[i].type = most;
            tensor_measure(&checkpoint->tensors[i]);
        }
    }
    for (enum tensor_type type = 0; type < TENSOR_TYPE_COUNT; type++)
        most = elements[type] > elements[most] ? type : most;
    model->info.type = tensor_type_name(most);
}
