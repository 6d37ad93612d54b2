/* A small MoE checkpoint on disk, and its conversion with codes that a test can predict. */
#ifndef QUENCH_TESTS_FORMATS_FIXTURE_H
#define QUENCH_TESTS_FORMATS_FIXTURE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "engine/formats/container.h"

extern struct quench_error error;

#define ASSERT_OK(call)                                                                            \
    do {                                                                                           \
        if ((call) != QUENCH_OK)                                                                   \
            fail_msg("%s", error.message);                                                         \
    } while (0)

#define ASSERT_REFUSED(call, words)                                                                \
    do {                                                                                           \
        assert_int_equal(call, QUENCH_BAD_INPUT);                                                  \
        if (!strstr(error.message, words))                                                         \
            fail_msg("no \"%s\" in: %s", words, error.message);                                    \
    } while (0)

/* Two layers of three experts, a prediction layer, and a tensor that no family knows. */
enum source_trait {
    SOURCE_TIED = 1,
    SOURCE_FUSED = 2,      /* experts in 3-D */
    SOURCE_TRANSPOSED = 4, /* experts in 3-D, as gpt_oss has them */
    SOURCE_FP8 = 8,        /* attention with block scales */
};

struct fixture {
    char root[64];
    struct quench_model *model;
    struct scheme schemes[8];
    struct qconfig qconfig;
    struct output output;
};

int fixture_setup(void **state);
int fixture_teardown(void **state);

/* Under the fixture's root, valid until a few calls later. */
const char *fixture_path(const struct fixture *fixture, const char *name);
void fixture_save(const struct fixture *fixture, const char *name, const char *text);

/* Writes "source" anew and opens it, with every module kept. */
void fixture_open(struct fixture *fixture, int traits);
/* `scheme` may also be "keep" or "drop". */
void fixture_assign(struct fixture *fixture, const char *glob, const char *scheme);
/* Writes "output" anew, and leaves it open. */
void fixture_convert(struct fixture *fixture, const struct container *container);
/* The weights that a module of the output must have. The caller frees. */
float *fixture_expected(const struct fixture *fixture, int module);

#endif
