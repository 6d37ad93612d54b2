/* How two checkpoints differ, tensor by tensor, through two buffers of fixed size. */
#ifndef QUENCH_AUDIT_CHANGES_H
#define QUENCH_AUDIT_CHANGES_H

#include "engine/formats/catalog.h"
#include "engine/formats/reader.h"

/* Tensors of equal names, as they are stored. */
enum quench_status changes_as_stored(const struct catalog sides[2],
                                     const struct quench_diff_request *request,
                                     struct quench_error *error);
/* The tensors of `model`, decoded. A NULL reader stands for the model itself. */
enum quench_status changes_as_decoded(const struct quench_model *model,
                                      struct reader *const sides[2],
                                      const struct quench_diff_request *request,
                                      struct quench_error *error);

#endif
