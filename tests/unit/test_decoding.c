/*
 * A card decodes the weights that it has just rounded, and a smaller or a resumed run reads them
 * from the output. So the two must be equal, for every scheme of a container that says they are.
 */
#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/plan/plan.h"
#include "tests/unit/formats_fixture.h"

enum { ROWS = 128, COLUMNS = 256, WEIGHTS = ROWS * COLUMNS, WORKSPACE_BYTES = 16 << 20 };

struct tile {
    float weights[WEIGHTS], scales[WEIGHTS], zeros[WEIGHTS], units[WEIGHTS];
    float decoded[WEIGHTS], read[WEIGHTS];
    uint8_t codes[WEIGHTS];
};

static struct buffer buffer_of(void *data)
{
    return (struct buffer){(uintptr_t)data};
}

static void round_and_decode(struct tile *tile, const struct grid *grid, enum search_level level)
{
    struct device *device;
    struct buffer workspace;
    uint64_t random = level;
    for (int i = 0; i < WEIGHTS; i++)
        tile->weights[i] =
            ((float)(random_next(&random) % 20001) / 10000 - 1) / (float)(1 + i % 37);
    ASSERT_OK(cpu_backend.open(0, 1, &device, &error));
    ASSERT_OK(device->allocate(device, WORKSPACE_BYTES, &workspace, &error));
    device->set_workspace(device, workspace, WORKSPACE_BYTES);
    struct decode_op op = {{buffer_of(tile->decoded), ELEMENT_F32, ROWS, COLUMNS, COLUMNS},
                           *grid,
                           buffer_of(tile->codes),
                           buffer_of(tile->scales),
                           buffer_of(tile->zeros),
                           buffer_of(tile->units)};
    DEVICE_RUN(device, quantize, {buffer_of(tile->weights), ELEMENT_F32, ROWS, COLUMNS, COLUMNS},
               *grid, .codes = op.codes, .scales = op.scales, .zeros = op.zeros, .units = op.units,
               .search_level = level, .tensor_scale = 2345.6F);
    device->decode(device, &op);
    ASSERT_OK(device->finish(device, &error));
    device->release(device, workspace, WORKSPACE_BYTES);
    device->close(device);
}

static void compare(struct fixture *fixture, const struct resolution *resolution, int module)
{
    const struct container *container = resolution->container;
    const struct scheme *scheme = qconfig_scheme(&resolution->qconfig, module);
    struct tile *tile = NEW(struct tile, 1);
    struct quantized_rows rows = {0, ROWS, tile->codes, tile->scales, tile->zeros, tile->units};
    ASSERT_OK(path_remove(fixture_path(fixture, "output"), &error));
    ASSERT_OK(output_open(&fixture->output, container, &resolution->qconfig,
                          fixture_path(fixture, "output"), &error));
    for (enum search_level level = SEARCH_DEFAULT; level <= SEARCH_SCALES; level++) {
        round_and_decode(tile, &scheme->grid, level);
        ASSERT_OK(container->write_rows(&fixture->output, module, &rows, &error));
        ASSERT_OK(container->read_rows(&fixture->output, module, 0, ROWS, tile->read, &error));
        for (int i = 0; i < WEIGHTS; i++)
            if (tile->read[i] != tile->decoded[i])
                fail_msg("%s in %s reads %a for %a", scheme->name, container->name, tile->read[i],
                         tile->decoded[i]);
    }
    output_close(&fixture->output);
    free(tile);
}

/* False if the scheme leaves the module, the first layer's k_proj, as floats. */
static bool check_scheme(struct fixture *fixture, const char *format, const char *scheme)
{
    struct quench_recipe *recipe;
    struct quench_plan *plan;
    int module = 0;
    while (!strstr(fixture->model->modules[module].about.name, "k_proj"))
        module++;
    ASSERT_OK(quench_recipe_parse("method: gptq", &recipe, &error));
    ASSERT_OK(quench_recipe_set(recipe, "format", format, &error));
    ASSERT_OK(quench_recipe_set(recipe, "scheme", scheme, &error));
    ASSERT_OK(quench_plan_make(fixture->model, recipe, &(struct quench_resources){.device = "cpu"},
                               "model.gguf", &plan, &error));
    bool quantized = qconfig_scheme(&plan->resolution.qconfig, module);
    if (quantized)
        compare(fixture, &plan->resolution, module);
    quench_plan_free(plan);
    quench_recipe_free(recipe);
    return quantized;
}

static void containers_read_what_a_device_decodes(void **state)
{
    static const char *const others[][2] = {{"compressed-tensors", "W4A16-g32-asym"},
                                            {"gptq", "W3A16-g64-asym"}};
    struct fixture *fixture = *state;
    int checked = 0;
    ASSERT_OK(quench_sample_model_write(fixture_path(fixture, "source"), NULL, &error));
    ASSERT_OK(quench_model_open(fixture_path(fixture, "source"), QUENCH_FETCH_WEIGHTS, NULL,
                                &fixture->model, &error));
    for (int i = 0; container_at(i); i++)
        for (int k = 0; container_at(i)->reads_as_grid && container_at(i)->usual_schemes[k]; k++)
            checked +=
                check_scheme(fixture, container_at(i)->name, container_at(i)->usual_schemes[k]);
    for (int i = 0; i < COUNT_OF(others); i++)
        assert_true(check_scheme(fixture, others[i][0], others[i][1]));
    assert_true(checked > 40);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(containers_read_what_a_device_decodes)};
    return cmocka_run_group_tests(tests, fixture_setup, fixture_teardown);
}
