/* What the openers of quantized sources share. */
#ifndef QUENCH_FORMATS_SOURCE_H
#define QUENCH_FORMATS_SOURCE_H

#include "engine/model/model.h"

/* The unquantized model that the config calls for. Close *plain whatever the outcome. */
enum quench_status model_derive(const struct quench_model *model, struct quench_model **plain,
                                struct quench_error *error);

#endif
