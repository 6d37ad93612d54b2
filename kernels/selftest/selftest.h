/* A card's self-test, before its first use: every operation must agree with the CPU's. */
#ifndef QUENCH_KERNELS_SELFTEST_SELFTEST_H
#define QUENCH_KERNELS_SELFTEST_SELFTEST_H

#include "kernels/kernels.h"

/* The variable with which a user lets cards work unchecked. */
#define SELFTEST_WAIVER "QUENCH_SKIP_SELF_TEST"

/*
 * Checks the card, unless it has passed before with this software and this build. A mismatch is
 * QUENCH_FAILED, and names the operation. It opens and closes the card by itself, and does nothing
 * for a backend without cards.
 */
enum quench_status selftest_require(const struct backend *backend, int card,
                                    struct quench_error *error);

enum selftest_depth {
    SELFTEST_QUICK,    /* up to the first mismatch */
    SELFTEST_WHOLE,    /* every operation, whatever fails */
    SELFTEST_THOROUGH, /* and on large inputs, which take about 100 MiB */
};

/* Checks and times the card now, and remembers the outcome. It adds to `report`, a {0} at first. */
enum quench_status selftest_repeat(const struct backend *backend, int card,
                                   enum selftest_depth depth, struct quench_card *report,
                                   struct quench_error *error);

/* The speed that is remembered with a card's pass. False if it has not passed. */
bool selftest_recall(const struct card_description *card, struct device_speed *speed);
/* Times a card as it is now. If it has passed and was slower then, the new speed is remembered. */
enum quench_status selftest_retime(const struct backend *backend, int card,
                                   struct device_speed *speed, struct quench_error *error);
/* Times a bf16 and an f32 product on an open device, in some tens of milliseconds. */
enum quench_status selftest_time(const struct backend *backend, struct device *device,
                                 struct device_speed *speed, struct quench_error *error);

/* Times the main operations, each on the largest matrices that take a fraction of a second. */
enum quench_status selftest_benchmark(const struct backend *backend, int card, int threads,
                                      struct quench_speed timings[QUENCH_SPEED_COUNT],
                                      struct quench_error *error);

#endif
