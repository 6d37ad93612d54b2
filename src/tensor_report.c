#include "src/tensor_report.h"

#include <inttypes.h>

#include "src/json.h"
#include "src/table.h"

enum quench_status tensors_print(struct call *call, tensor_getter *get, const void *owner,
                                 int count)
{
    struct text_table table = {.alignment = "llrr"};
    text_heading("Tensors");
    table_add(&table, "name\ttype\tshape\tsize\n");
    for (int i = 0; i < count; i++) {
        struct quench_tensor tensor = get(owner, i);
        table_add(&table, "%s\t%s\t", SAFE(tensor.name), tensor.type);
        for (int axis = 0; axis < tensor.rank; axis++)
            table_add(&table, "%s%" PRId64, axis ? " x " : "", tensor.shape[axis]);
        table_add(&table, "\t%s\n", SIZE(tensor.bytes));
    }
    return table_print(call, &table);
}

json_t *tensors_value(tensor_getter *get, const void *owner, int count)
{
    json_t *tensors = json_array();
    for (int i = 0; i < count; i++) {
        struct quench_tensor tensor = get(owner, i);
        json_t *object = json_object(), *shape = json_array();
        for (int axis = 0; axis < tensor.rank; axis++)
            json_append(&shape, json_integer(tensor.shape[axis]));
        JSON_ADD(object, &tensor, name, json_text);
        JSON_ADD(object, &tensor, type, json_text);
        json_add(&object, "shape", shape);
        JSON_ADD(object, &tensor, bytes, json_integer);
        json_append(&tensors, object);
    }
    return tensors;
}
