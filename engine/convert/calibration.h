/* Runs the calibration samples through the layers, and quantizes each stage in turn. */
#ifndef QUENCH_CONVERT_CALIBRATION_H
#define QUENCH_CONVERT_CALIBRATION_H

#include "engine/convert/conversion.h"

/* As far as the conversion has anything pending. */
void calibration_run(struct pipeline *pipeline, struct arenas arenas,
                     struct conversion *conversion);

#endif
