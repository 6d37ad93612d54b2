/* Walks the layers with the calibration samples, and quantizes each stage as it is met. */
#ifndef QUENCH_CONVERT_CALIBRATION_H
#define QUENCH_CONVERT_CALIBRATION_H

#include "engine/convert/conversion.h"

/* As far as the conversion has anything pending. */
void calibration_run(struct pipeline *pipeline, struct arenas arenas,
                     struct conversion *conversion);

#endif
