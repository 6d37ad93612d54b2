/* The floating-point type of a model's unquantized weights. */
#ifndef QUENCH_MODEL_PRECISION_H
#define QUENCH_MODEL_PRECISION_H

#include "engine/model/model.h"

enum tensor_type element_tensor_type(enum element type);
/* False if the type is none of the three. */
bool tensor_type_element(enum tensor_type type, enum element *element);

/* Sets float_type from the config. */
void precision_from_config(struct quench_model *model);
/*
 * Sets float_type and info.type from the headers, which are trusted over the config. Tensors that
 * must be decoded take that type.
 */
void precision_from_tensors(struct quench_model *model);

#endif
