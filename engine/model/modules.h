/* The table of weight matrices, made from tensor names alone. */
#ifndef QUENCH_MODEL_MODULES_H
#define QUENCH_MODEL_MODULES_H

#include "engine/model/model.h"
#include "engine/model/names.h"

struct module_rules {
    const struct stack *stack;
    bool tied;                     /* the embedding serves as head, unless one is stored */
    bool stored_head_is_copy;      /* and so adds no parameters */
    const struct decoder *decoder; /* unbound; NULL in an unknown family */
};

/* Needs info's layer_count and hidden_size. Fills modules, names, and the rest of `uses`. */
enum quench_status modules_make(struct quench_model *model, const struct module_rules *rules,
                                struct quench_error *error);
/* The decoder's module with the layer, block, expert and role of `place`, or NONE. */
int modules_find(const struct quench_model *model, const struct quench_module *place);
/*
 * Goes through the modules that servers join with this one into one matrix, itself included. Start
 * with NONE; NONE ends.
 */
int modules_next_joined(const struct quench_model *model, int module, int previous);

#endif
