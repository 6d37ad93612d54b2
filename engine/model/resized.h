/* A model under another size of vocabulary, or with a head of its own in place of a tied one. */
#ifndef QUENCH_MODEL_RESIZED_H
#define QUENCH_MODEL_RESIZED_H

#include "engine/model/model.h"

/* Modules keep their numbers. Added rows are zeros. The result reads from `base`. */
enum quench_status model_resize(const struct quench_model *base, int64_t vocabulary, bool untie,
                                struct quench_model **result, struct quench_error *error);

#endif
