/* A card's self-test, before its first use: every operation must agree with the CPU's. */
#ifndef QUENCH_KERNELS_SELFTEST_SELFTEST_H
#define QUENCH_KERNELS_SELFTEST_SELFTEST_H

#include "kernels/kernels.h"

/*
 * Checks the card, unless it has passed before with this driver and this build. A mismatch is
 * QUENCH_FAILED, and names the operation. It opens and closes the card by itself, and does nothing
 * for a backend without cards.
 */
enum quench_status selftest_require(const struct backend *backend, int card,
                                    struct quench_error *error);

/* Checks the card now, and remembers the verdict. `large` inputs take about 100 MiB. */
enum quench_status selftest_repeat(const struct backend *backend, int card, bool large, int *cases,
                                   struct quench_error *error);

/* Times the main operations, each on the largest matrices that take a fraction of a second. */
enum quench_status selftest_benchmark(const struct backend *backend, int card, int threads,
                                      struct quench_speed timings[QUENCH_SPEED_COUNT],
                                      struct quench_error *error);

#endif
