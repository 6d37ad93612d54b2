/* Data-free rounding by the half-quadratic solver, in any of HQQ's ways to group weights. */
#ifndef QUENCH_CONVERT_HALF_QUADRATIC_H
#define QUENCH_CONVERT_HALF_QUADRATIC_H

#include "engine/convert/conversion.h"

/* Whether a pending module is this file's to round: by its method, or for the sake of its grid. */
bool half_quadratic_takes(const struct conversion *conversion, int module);
void half_quadratic_solve(struct pipeline *pipeline, struct arenas arenas,
                          const struct conversion *conversion, int module);

#endif
