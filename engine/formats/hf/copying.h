/* Copies into an output's shards all that is not quantized. */
#ifndef QUENCH_FORMATS_HF_COPYING_H
#define QUENCH_FORMATS_HF_COPYING_H

#include "engine/formats/container.h"

/* The write_rest of a container laid out by sharding_lay_out. */
enum quench_status copy_unquantized(const struct output *output,
                                    const struct quench_observer *observer,
                                    struct quench_error *error);

#endif
