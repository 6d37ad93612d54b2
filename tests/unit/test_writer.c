/* The writer's ring, which only matrices of real size fill, with a container that is slow. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

#include <cmocka.h>

#include "engine/base/memory.h"
#include "engine/convert/writer.h"

enum { PIECES = 600, LARGE_PIECES = 60, MARK_STEP = 1 << 20 };

static struct {
    int written, recorded, spoiled, failing;
} seen;

/* A piece has its module's number at every MARK_STEP of the ring, and `rows` bytes. */
static int64_t first_mark(const uint8_t *piece)
{
    return (int64_t)(-(uintptr_t)piece % MARK_STEP);
}

static enum quench_status write_rows(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error)
{
    (void)output;
    usleep(module < LARGE_PIECES ? 1000 : 100);
    if (module == seen.failing)
        return FAIL(error, QUENCH_STOPPED, "no space");
    for (int64_t at = first_mark(rows->codes); at < rows->rows; at += MARK_STEP)
        seen.spoiled += rows->codes[at] != (uint8_t)module;
    seen.spoiled += module != seen.written++;
    return QUENCH_OK;
}

static enum quench_status record(void *context, int module,
                                 const struct quench_module_result *result,
                                 struct quench_error *error)
{
    (void)context, (void)error;
    seen.spoiled += module != seen.recorded++ || module >= seen.written || result->tokens != module;
    return QUENCH_OK;
}

static enum quench_status write_all(int failing, struct quench_error *error)
{
    struct container container = {.write_rows = write_rows};
    struct output output = {.container = &container};
    struct conversion conversion = {.output = &output, .recorder.record = record};
    struct device device = {0};
    struct worker worker = {
        .device = &device, .host_limit = 3 * (int64_t)WRITER_PIECE_BYTES, .error = error};
    char *memory = malloc((size_t)worker.host_limit);
    struct writer writer;
    uint64_t random = 1;
    seen.written = seen.recorded = seen.spoiled = 0;
    seen.failing = failing;
    writer_open(&writer, &(struct arenas){&worker, .host.start = (uintptr_t)memory}, &conversion);
    for (int module = 0; module < PIECES; module++) {
        int64_t bytes = 1 + (int64_t)(random_next(&random) %
                                      (module < LARGE_PIECES ? WRITER_PIECE_BYTES : 4096));
        uint8_t *piece = writer_reserve(&writer, bytes);
        for (int64_t at = first_mark(piece); piece && at < bytes; at += MARK_STEP)
            piece[at] = (uint8_t)module;
        writer_write(&writer, module, &(struct quantized_rows){.rows = bytes, .codes = piece});
        writer_record(&writer, module, &(struct quench_module_result){.tokens = module});
    }
    writer_close(&writer);
    free(memory);
    assert_int_equal(seen.spoiled, 0);
    return worker.status;
}

static void pieces_arrive_whole_and_in_order(void **state)
{
    (void)state;
    struct quench_error error;
    assert_int_equal(write_all(NONE, &error), QUENCH_OK);
    assert_int_equal(seen.recorded, PIECES);
}

static void nothing_is_recorded_after_a_failure(void **state)
{
    (void)state;
    const int failing[] = {7, PIECES - 1};
    for (int i = 0; i < COUNT_OF(failing); i++) {
        struct quench_error error;
        assert_int_equal(write_all(failing[i], &error), QUENCH_STOPPED);
        assert_string_equal(error.message, "no space");
        assert_int_equal(seen.recorded, failing[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(pieces_arrive_whole_and_in_order),
                                       cmocka_unit_test(nothing_is_recorded_after_a_failure)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
