/* The low-rank correction of a module's rounding, which goes into the emitted adapter. */
#ifndef QUENCH_CONVERT_CORRECTION_H
#define QUENCH_CONVERT_CORRECTION_H

#include "engine/convert/conversion.h"
#include "engine/quant/factoring.h"

/*
 * To be called once the module's codes are in the output, and before it is recorded. Does nothing
 * unless the adapter covers the module. `factoring`, which may be NULL, is what rounded it.
 */
void correction_emit(struct pipeline *pipeline, struct arenas arenas,
                     const struct conversion *conversion, int module,
                     const struct factoring *factoring);

#endif
