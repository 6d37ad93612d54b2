/* The quantization_config of an HQQ checkpoint, as transformers spells it. */
#ifndef QUENCH_FORMATS_HQQ_CONFIG_H
#define QUENCH_FORMATS_HQQ_CONFIG_H

#include "engine/formats/scheme.h"

/* NULL when memory runs out. */
json_t *hqq_config(const struct qconfig *qconfig);
/* The most RAM that it takes. */
int64_t hqq_config_bytes(const struct qconfig *qconfig);

#endif
