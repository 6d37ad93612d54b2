/* Writes a module whose codes come from the source, and not from a method. */
#ifndef QUENCH_CONVERT_REPACKING_H
#define QUENCH_CONVERT_REPACKING_H

#include "engine/convert/conversion.h"

/* For one worker alone. */
void repack_module(struct pipeline *pipeline, struct arenas arenas, struct conversion *conversion,
                   int module);

#endif
