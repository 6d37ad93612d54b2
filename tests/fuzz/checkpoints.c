/* Targets that open files: models, quantized checkpoints, adapters and importance matrices. */
#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/catalog.h"
#include "engine/formats/container.h"
#include "engine/formats/imatrix.h"
#include "engine/formats/reader.h"
#include "engine/model/adapter.h"
#include "tests/fuzz/fuzz.h"

/* Reads the first and the last row of each module, through `reader` if there is one. */
static enum quench_status read_edges(const struct quench_model *model, const struct reader *reader,
                                     struct quench_error *error)
{
    for (int i = 0; i < 2 * model->info.module_count; i++) {
        const struct quench_module *module = quench_model_module(model, i / 2);
        int64_t row = i % 2 ? module->rows - 1 : 0;
        float *values = NEW(float, module->columns);
        enum element type;
        enum quench_status status =
            reader ? weights_read_rows(reader_weights(reader), i / 2, row, 1, values, &type, error)
                   : weights_read_rows(&model->weights, i / 2, row, 1, values, &type, error);
        free(values);
        TRY(status);
    }
    return QUENCH_OK;
}

static void look_at_tensor(void *context, const struct quench_tensor *tensor)
{
    (void)context;
    REQUIRE(strlen(tensor->type) && tensor->name && tensor->bytes >= 0);
}

/* Plans by a format and a method that the input picks. */
static enum quench_status plan(const struct quench_model *model, uint64_t choice,
                               struct quench_error *error)
{
    int formats = 1;
    while (container_at(formats))
        formats++;
    struct quench_recipe *recipe = quench_recipe_new();
    const char *format = container_at((int)(choice % (uint64_t)formats))->name;
    REQUIRE(quench_recipe_set(recipe, "format", format, error) == QUENCH_OK);
    REQUIRE(quench_recipe_set(recipe, "method", choice >> 63 ? "rtn" : NULL, error) == QUENCH_OK);
    struct quench_resources resources = {.device = "cpu", .max_ram = GIB, .threads = 1};
    struct quench_plan *made;
    enum quench_status status = quench_plan_make(model, recipe, &resources, NULL, &made, error);
    quench_recipe_free(recipe);
    TRY(status);
    const struct quench_plan_summary *summary = quench_plan_summary(made);
    REQUIRE(summary->output_bytes >= 0 && summary->min_ram_bytes > 0);
    REQUIRE(summary->serve_cache_bytes >= 0 && summary->scratch_bytes >= 0);
    quench_plan_tensors(made, look_at_tensor, NULL);
    quench_plan_free(made);
    return QUENCH_OK;
}

FUZZ_TARGET(model)
{
    struct quench_model *model;
    TRY(quench_model_open(input->path, QUENCH_FETCH_CONFIG, NULL, &model, error));
    enum quench_status status = plan(model, hash_bytes(0, input->bytes, input->count), error);
    if (status == QUENCH_OK && model->info.has_weights)
        status = read_edges(model, NULL, error);
    quench_model_close(model);
    return status;
}

FUZZ_TARGET(reader)
{
    struct reader *reader;
    TRY(reader_open(input->path, input->model, &reader, error));
    enum quench_status status = read_edges(input->model, reader, error);
    reader_close(reader);
    return status;
}

FUZZ_TARGET(adapter)
{
    struct quench_model *merged;
    TRY(model_merge(input->model, input->path, &merged, error));
    enum quench_status status = read_edges(merged, NULL, error);
    quench_model_close(merged);
    return status;
}

FUZZ_TARGET(gguf)
{
    struct quench_gguf *file;
    TRY(quench_gguf_open(input->path, &file, error));
    const struct quench_gguf_info *info = quench_gguf_info(file);
    REQUIRE(info->parameters >= 0 && info->bytes >= 0 && info->scheme && info->type);
    for (int i = 0; i < info->tensor_count; i++) {
        struct quench_tensor tensor = quench_gguf_tensor(file, i);
        look_at_tensor(NULL, &tensor);
    }
    quench_gguf_close(file);
    return QUENCH_OK;
}

FUZZ_TARGET(catalog)
{
    struct catalog catalog;
    TRY(catalog_open(&catalog, input->path, error));
    for (int i = 0; i < catalog.count; i++) {
        struct catalog_entry entry = catalog_at(&catalog, i);
        float last;
        if (entry.floats && entry.elements)
            REQUIRE(catalog_read(&catalog, i, entry.elements - 1, &last, 1, error) == QUENCH_OK);
    }
    catalog_close(&catalog);
    return QUENCH_OK;
}

FUZZ_TARGET(verify)
{
    struct quench_verdict verdict;
    enum quench_status status = quench_verify(input->path, input->model, NULL, &verdict, error);
    if (status == QUENCH_OK && verdict.fault_count)
        status = FAIL_INPUT(error, "%s", verdict.notes[0].text);
    quench_verdict_free(&verdict);
    return status;
}

static enum quench_status read_importance(const struct imatrix *imatrix,
                                          const struct quench_module *module,
                                          struct quench_error *error)
{
    const struct imatrix_entry *entry = imatrix_find(imatrix, module);
    if (!entry)
        return QUENCH_OK;
    float *sums = NEW(float, module->columns);
    int64_t tokens;
    enum quench_status status = imatrix_read(imatrix, entry, (int)max64(module->expert, 0), sums,
                                             module->columns, &tokens, error);
    free(sums);
    return status;
}

FUZZ_TARGET(imatrix)
{
    struct imatrix imatrix;
    TRY(imatrix_open(&imatrix, input->path, error));
    struct quench_recipe *recipe = quench_recipe_new();
    struct quench_resources resources = {.device = "cpu", .max_ram = GIB, .threads = 1};
    struct quench_plan *made = NULL;
    uint64_t fingerprint;
    REQUIRE(quench_recipe_set(recipe, "imatrix", input->path, error) == QUENCH_OK);
    REQUIRE(quench_plan_make(input->model, recipe, &resources, NULL, &made, error) == QUENCH_OK);
    enum quench_status status = quench_plan_check(made, error);
    if (status == QUENCH_OK)
        status = imatrix_scan(&imatrix, &fingerprint, error);
    /* What the plan lets through must be readable. */
    for (int i = 0; status == QUENCH_OK && i < input->model->info.module_count; i++)
        if (quench_plan_module(made, i).scheme)
            REQUIRE(read_importance(&imatrix, quench_model_module(input->model, i), error) ==
                    QUENCH_OK);
    quench_plan_free(made);
    quench_recipe_free(recipe);
    imatrix_close(&imatrix);
    return status;
}
