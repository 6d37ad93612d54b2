/* Patterns over module names: an exact name, a glob, or "re:" and a regular expression. */
#ifndef QUENCH_RECIPE_PATTERN_H
#define QUENCH_RECIPE_PATTERN_H

#include "engine/formats/tensor_names.h"
#include "engine/recipe/name_index.h"

#define REGEX_PREFIX "re:"
/* Before a regular expression that is searched for in the names of GGUF tensors. */
#define TENSOR_PREFIX "gguf:"

enum pattern_kind { PATTERN_EXACT, PATTERN_GLOB, PATTERN_REGEX, PATTERN_TENSOR };

enum pattern_kind pattern_kind(const char *pattern);
enum quench_status pattern_check(const char *pattern, struct quench_error *error);

/* Lists the modules that match, in order. `modules` has room for all of the model's. */
enum quench_status pattern_select(struct name_index *names, const char *pattern, int *modules,
                                  int *count, struct quench_error *error);
/* The same by llama.cpp's names alone, as tensor_names_select. */
enum quench_status pattern_select_tensors(const struct quench_model *model, const char *pattern,
                                          int *modules, int *count, struct tensor_name *unquantized,
                                          struct quench_error *error);

/* For trying a pattern, other than an exact name, on ASCII names one by one. */
struct matcher;

/* Close *result even if this fails. */
enum quench_status pattern_open(const char *pattern, struct matcher **result,
                                struct quench_error *error);
enum quench_status pattern_test(struct matcher *matcher, const char *name, bool *matches,
                                struct quench_error *error);
void pattern_close(struct matcher *matcher);

#endif
