#include "engine/forward/held.h"

#include <stddef.h>

struct held_matrix *held_find(struct held_weights *held, int module)
{
    for (int i = 0; held && i < held->count; i++)
        if (held->matrices[i].module == module)
            return &held->matrices[i];
    return NULL;
}

int64_t held_load(struct worker *worker, const struct held_weights *held,
                  struct held_matrix *matrix, int64_t rows)
{
    int64_t missing = max64(rows - matrix->loaded, 0);
    matrix->rounded |= !worker_load_rows(worker, &held->source, matrix->module, matrix->loaded,
                                         matrix_rows(matrix->weights, matrix->loaded, missing));
    matrix->loaded += missing;
    return missing * matrix->weights.columns;
}

/* The first row shows the source's type. */
struct held_matrix *held_load_exactly(struct worker *worker, struct held_weights *held, int module,
                                      int64_t rows)
{
    struct held_matrix *matrix = held_find(held, module);
    if (!matrix)
        return NULL;
    held_load(worker, held, matrix, 1);
    if (!matrix->rounded)
        held_load(worker, held, matrix, rows);
    return matrix->rounded ? NULL : matrix;
}
