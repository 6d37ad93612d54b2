/* The names that llama.cpp gives a model's tensors. A rule may use them, whatever the format. */
#ifndef QUENCH_FORMATS_TENSOR_NAMES_H
#define QUENCH_FORMATS_TENSOR_NAMES_H

#include "engine/model/model.h"

struct tensor_name {
    char text[64];
    bool absent; /* it is of a prediction layer that the file would not hold */
};

/* Whether the pattern has a word that is typical of them. */
bool tensor_names_meant(const char *pattern);

typedef enum quench_status name_test(void *context, const char *name, bool *matches,
                                     struct quench_error *error);
/*
 * Lists the modules whose tensors match, in order. `modules` has room for all of the model's.
 * *unquantized gets a matching name that holds no module, such as a norm's, or else stays as it is.
 */
enum quench_status tensor_names_select(const struct quench_model *model, name_test *test,
                                       void *context, int *modules, int *count,
                                       struct tensor_name *unquantized, struct quench_error *error);

/* A pattern's longest word, and the middle of a name ("attn_q") that is fewest edits from it. */
struct nearest_stem {
    struct tensor_name word, stem;
    int edits;
};

struct nearest_stem tensor_names_nearest(const struct quench_model *model, const char *pattern);

#endif
