#include "engine/quant/method.h"

#include <stddef.h>
#include <strings.h>

#include "engine/base/numbers.h"

#define IMATRIX .name = "imatrix", .statistic = STATISTIC_SQUARES, .search_level = SEARCH_SCALES

/* From the least accurate to the most. */
static const struct method methods[] = {
    {.name = "rtn", .forward_passes = 0, .statistic = STATISTIC_NONE},
    {.name = "hqq", .forward_passes = 0, .statistic = STATISTIC_NONE, .half_quadratic = true},
    {IMATRIX, .forward_passes = 1},
    {.name = "gptq", .forward_passes = 1, .statistic = STATISTIC_HESSIAN},
    {.name = "qqq",
     .forward_passes = 1,
     .statistic = STATISTIC_HESSIAN,
     .search_level = SEARCH_SCALES,
     .scheme = "W4A8"},
    {.name = "best",
     .forward_passes = 2,
     .statistic = STATISTIC_HESSIAN,
     .search_level = SEARCH_POLISH,
     .cross_term = 0.75,
     .relative_damp = 0.3,
     .row_gain = true},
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
    static const struct method method = {IMATRIX, .forward_passes = 0};
    return &method;
}

const char *method_name_at(int index)
{
    return index < COUNT_OF(methods) ? methods[index].name : NULL;
}
