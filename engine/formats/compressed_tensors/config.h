/* The quantization_config of a compressed-tensors output. */
#ifndef QUENCH_FORMATS_COMPRESSED_TENSORS_CONFIG_H
#define QUENCH_FORMATS_COMPRESSED_TENSORS_CONFIG_H

#include "engine/formats/hf/sharding.h"

config_maker compressed_config;
/* Whether its one group will target the class Linear, and name no modules. */
bool compressed_targets_class(const struct qconfig *qconfig);

#endif
