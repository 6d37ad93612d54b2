/* Times every call to a device, once quench_profile_start has been called. */
#ifndef QUENCH_KERNELS_PROFILE_H
#define QUENCH_KERNELS_PROFILE_H

#include "kernels/kernels.h"

/* Replaces the device's functions by timed ones. Closing it adds its times to the process's. */
enum quench_status profile_attach(struct device *device, struct quench_error *error);

#endif
