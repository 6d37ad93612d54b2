#include "engine/quant/method.h"

#include <stddef.h>
#include <strings.h>

#include "engine/base/numbers.h"

#define IMATRIX .name = "imatrix", .statistic = STATISTIC_SQUARES, .effort = EFFORT_SEARCHED

/* From the least accurate to the most. */
static const struct method methods[] = {
    {.name = "rtn", .streams = 0, .statistic = STATISTIC_NONE},
    {.name = "hqq", .streams = 0, .statistic = STATISTIC_NONE, .half_quadratic = true},
    {IMATRIX, .streams = 1},
    {.name = "gptq", .streams = 1, .statistic = STATISTIC_HESSIAN},
    {.name = "qqq",
     .streams = 1,
     .statistic = STATISTIC_HESSIAN,
     .effort = EFFORT_SEARCHED,
     .scheme = "W4A8"},
    {.name = "best",
     .streams = 2,
     .statistic = STATISTIC_HESSIAN,
     .effort = EFFORT_POLISHED,
     .cross_term = 0.75,
     .relative_damp = 0.3,
     .adds_openers = true,
     .edition = 1},
};

const struct method *method_find(const char *name)
{
    for (int i = 0; i < COUNT_OF(methods); i++)
        if (strcasecmp(methods[i].name, name) == 0)
            return &methods[i];
    return NULL;
}

const struct method *method_with_imatrix_file(void)
{
    static const struct method method = {IMATRIX, .streams = 0};
    return &method;
}

const char *method_name_at(int index)
{
    return index < COUNT_OF(methods) ? methods[index].name : NULL;
}
