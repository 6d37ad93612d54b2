#include "src/tensor_types.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGEST_FILE = 16 << 20 };

enum quench_status tensor_types_add(struct call *call, const struct setting *setting, int *index)
{
    const char *key = setting->key, *value = setting->value;
    bool custom = strcmp(key, "custom-q") == 0, single = strcmp(key, "tensor-type") == 0;
    if (!custom && !single && strcmp(key, "tensor-type-file") != 0)
        return QUENCH_OK;
    char *text = NULL;
    int first = *index;
    enum quench_status status = QUENCH_OK;
    if (!single && !(custom && strchr(value, '=') && access(value, F_OK) != 0))
        status = quench_text_load(value, LARGEST_FILE, &text, &call->error);
    if (status == QUENCH_OK)
        status = quench_recipe_insert_types(call->recipe, index, text ? text : value,
                                            custom   ? QUENCH_CUSTOM_Q
                                            : single ? QUENCH_ONE_TYPE
                                                     : QUENCH_TYPE_FILE,
                                            &call->error);
    free(text);
    if (status != QUENCH_OK)
        return FAIL(call, status, "--%s: %s", key, call->error.message);
    return *index > first ? QUENCH_OK
                          : FAIL_USAGE(call, "--%s: '%.200s' holds no REGEX=TYPE", key, value);
}
