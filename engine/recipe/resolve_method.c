/* Which method a recipe gets. */
#include <string.h>

#include "engine/base/string.h"
#include "engine/recipe/check_method.h"
#include "engine/recipe/resolving.h"

/* The half-quadratic solver is chosen unasked only for its own grids. */
static const struct method *best_data_free_method(const struct scheme *base)
{
    const struct method *best = NULL;
    for (int i = 0; method_name_at(i); i++) {
        const struct method *method = method_find(method_name_at(i));
        if (!method->forward_passes && (!method->half_quadratic || grid_has_free_zero(&base->grid)))
            best = method;
    }
    return best;
}

static void refuse_calibration(const struct resolving *resolving)
{
    struct builder names = {0};
    for (int i = 0; method_name_at(i); i++)
        if (method_find(method_name_at(i))->forward_passes == 0)
            builder_format(&names, "%s%s", names.length ? " or " : "", method_name_at(i));
    char *text = builder_finish(&names);
    resolving->notes->failed |= !text;
    notes_add(resolving->notes, QUENCH_REFUSAL,
              "%s needs calibration, which cannot run on this model (%s): use --method %s",
              resolving->resolution->method->name, resolving->model->info.no_forward,
              text ? text : "");
    free(text);
}

/* Whether a file supplies the statistics. Reading or writing one suits the imatrix method alone. */
static bool settle_imatrix(const struct resolving *resolving)
{
    struct resolution *resolution = resolving->resolution;
    const char *path = recipe_text(resolving->recipe, KEY_IMATRIX);
    bool weighs = resolution->method->statistic == STATISTIC_SQUARES;
    if (resolution->container->write_squares && (path || !weighs)) {
        notes_add(resolving->notes, QUENCH_REFUSAL,
                  "an importance matrix is gathered from the model: leave out %s",
                  path ? "--imatrix" : "--method");
        resolution->method = method_find(method_with_imatrix_file()->name);
    } else if (path && !weighs) {
        notes_add(resolving->notes, QUENCH_REFUSAL,
                  "%s would not use the importance matrix: give --method imatrix, or leave out "
                  "--imatrix",
                  resolution->method->name);
    } else if (path) {
        resolution->imatrix_path = path;
        resolution->method = method_with_imatrix_file();
    }
    return resolution->imatrix_path != NULL;
}

void resolving_choose_method(const struct resolving *resolving)
{
    const char *name = recipe_text(resolving->recipe, KEY_METHOD);
    const struct method *method = resolving->resolution->method = method_find(name);
    const struct scheme *base = &resolving->requests[0].scheme;
    if (settle_imatrix(resolving))
        return;
    bool asked = strcmp(name, "best") != 0 || recipe_text(resolving->recipe, KEY_CALIB);
    const struct method *fallback = asked ? NULL : best_data_free_method(base);
    if (fallback && scheme_needs_no_data(base))
        method = resolving->resolution->method = fallback;
    if (!method->forward_passes || !resolving->model->info.no_forward)
        return;
    if (!fallback) {
        refuse_calibration(resolving);
        return;
    }
    resolving->resolution->method = fallback;
    notes_add(resolving->notes, QUENCH_WARNING,
              "using %s, since calibration cannot run on this model (%s)", fallback->name,
              resolving->model->info.no_forward);
}
