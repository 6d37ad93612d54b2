/* The emulation must fault where a CPU would, and round as it does. On real AMX, so must that. */
#include <immintrin.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/base/floats.h"
#include "engine/base/numbers.h"
#include "kernels/cpu/amx.h"
#include "tests/tools/emulated_amx.h"
#include "tests/unit/kernel_harness.h"

#if BUILDS_AMX
#define WITH_TILES __attribute__((target("amx-tile,amx-bf16")))
#define TOUCHED(memory) __asm__ volatile("" : : "r"(memory) : "memory")

/* Tile 0 is one sum, tile 1 a row of two pairs, and tile 2 a column of two pairs. */
static const uint8_t SOUND[64] = {1, [16] = 4, [18] = 8, [20] = 4, [48] = 1, 1, 2};

static WITH_TILES float multiply(const uint8_t *config, float sum, const float *a, const float *b)
{
    uint16_t halves[8];
    for (int i = 0; i < 8; i++)
        halves[i] = (uint16_t)(float_bits(i < 4 ? a[i] : b[i - 4]) >> 16);
    TOUCHED(config);
    TOUCHED(halves);
    TOUCHED(&sum);
    _tile_loadconfig(config);
    _tile_loadd(0, &sum, 4);
    _tile_loadd(1, halves, 8);
    _tile_loadd(2, halves + 4, 4);
    _tile_dpbf16ps(0, 1, 2);
    _tile_stored(0, &sum, 4);
    _tile_release();
    return sum;
}

static const float ONES[4] = {1, 1, 1, 1};

static void need_tiles(void)
{
    if (amx_request() != AMX_GRANTED)
        skip();
}

static void products_round_as_the_manual_says(void **state)
{
    (void)state;
    need_tiles();
    assert_near(multiply(SOUND, 1, (float[]){1, 2, 3, 4}, (float[]){5, 6, 7, 8}), 71, 0);
    /* Summed in turn, each of the ones would be lost. */
    assert_near(multiply(SOUND, 0, (float[]){0x1p24F, 1, 0, 1}, ONES), 0x1p24 + 2, 0);
    assert_near(multiply(SOUND, 0x1p24F, (float[]){1, 0, 1, 0}, ONES), 0x1p24 + 2, 0);
    /* Ties go to even, and subnormals count as 0, as operands and as results. */
    assert_near(multiply(SOUND, 0x1p24F, (float[]){3, 0, 0, 0}, ONES), 0x1p24 + 4, 0);
    assert_near(multiply(SOUND, 0, (float[4]){0x1p-130F}, (float[4]){0x1p100F}), 0, 0);
    assert_near(multiply(SOUND, 0, (float[4]){0x1p-70F}, (float[4]){0x1p-70F}), 0, 0);
    assert_true(isnan(multiply(SOUND, 0, (float[4]){INFINITY}, (float[4]){0})));
    volatile float tiny = 0x1p-70F;
    assert_true(tiny * tiny > 0); /* the program's own arithmetic is as it was */
}

static bool faults(const uint8_t *config)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        close(STDERR_FILENO);
        signal(SIGILL, SIG_DFL);
        signal(SIGSEGV, SIG_DFL);
        emulated_amx_start();
        multiply(config, 0, ONES, ONES);
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFSIGNALED(status) || WEXITSTATUS(status) == AMX_FAULT_EXIT_CODE;
}

static void bad_configurations_fault(void **state)
{
    (void)state;
    need_tiles();
    /* Up to two bytes of SOUND, and their new values. */
    static const uint8_t changes[][4] = {
        {0, 0, 0, 0},    /* no palette */
        {0, 9, 0, 9},    /* an unknown one */
        {5, 1, 5, 1},    /* a reserved byte */
        {22, 68, 51, 1}, /* too long a row */
        {22, 4, 51, 17}, /* too many rows */
        {22, 4, 51, 0},  /* columns without rows */
        {32, 4, 56, 1},  /* a ninth tile */
        {20, 0, 50, 0},  /* no tile 2 */
        {16, 3, 20, 3},  /* rows of 3 bytes */
        {18, 4, 18, 4},  /* depths that differ */
        {49, 2, 49, 2},  /* heights that differ */
    };
    assert_false(faults(SOUND));
    for (int i = 0; i < COUNT_OF(changes); i++) {
        uint8_t config[sizeof SOUND];
        memcpy(config, SOUND, sizeof config);
        config[changes[i][0]] = changes[i][1];
        config[changes[i][2]] = changes[i][3];
        if (!faults(config))
            fail_msg("change %d goes unnoticed", i);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_round_as_the_manual_says),
        cmocka_unit_test(bad_configurations_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
int main(void)
{
    print_message("skipped: this compiler lacks AMX\n");
    return 0;
}
#endif
