/* Recipes from elsewhere. What cannot be carried over is listed in the recipe's first comment. */
#ifndef QUENCH_RECIPE_IMPORT_IMPORT_H
#define QUENCH_RECIPE_IMPORT_IMPORT_H

#include "engine/recipe/resolve.h"

enum { LARGEST_RECIPE = 16 << 20 };

/* Whether text that is no recipe of quench's looks like a file that import_path takes. */
bool import_recognises(const char *text);
/* Whether it is a file for --custom-q. */
bool import_is_type_list(const char *text);
/*
 * `path` is a checkpoint's folder, a GGUF file, or a file that holds `text`. The first two have a
 * NULL text.
 */
enum quench_status import_path(const char *path, const char *text, struct quench_recipe **result,
                               struct quench_error *error);
/* Warns of what an imported recipe lost, and of its schemes that found no module. */
void import_review(const struct quench_recipe *recipe, const struct resolution *resolution,
                   struct notes *notes);

#endif
