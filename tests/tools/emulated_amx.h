/*
 * AMX for a CPU that has none. The program's own machine code runs: each tile instruction traps as
 * illegal, and a signal handler decodes it and carries it out as Intel's manual describes.
 * Link with --wrap=amx_request and --wrap=cpu_open_variant. Where the CPU has AMX, it does nothing.
 *
 * EMULATED_AMX=withheld acts as a Linux that refuses the tiles, and EMULATED_AMX=faulty as a
 * multiplier that loses a term.
 */
#ifndef QUENCH_TESTS_EMULATED_AMX_H
#define QUENCH_TESTS_EMULATED_AMX_H

#include <stdbool.h>

/* Where a real CPU would raise #UD or #GP, the process says why and ends with this code. */
enum { AMX_FAULT_EXIT_CODE = 70 };

/* Takes SIGILL. False if this CPU has AMX, or lacks the AVX2 that the variant needs. */
bool emulated_amx_start(void);

#endif
