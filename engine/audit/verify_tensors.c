/* An output's tensors, as its own headers list them, against the manifest. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/audit/verify.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/catalog.h"

struct census {
    struct verifying *verifying;
    struct catalog catalog;
    bool *listed, *accounted; /* for each tensor of the output, and of the source if there is one */
};

static int find(const struct catalog *catalog, const char *name)
{
    int index = catalog_seek(catalog, name);
    return index < catalog->count && strcmp(catalog_at(catalog, index).name, name) == 0 ? index
                                                                                        : NONE;
}

static enum quench_status check_present(void *context, const char *name, const json_t *bytes,
                                        struct quench_error *error)
{
    (void)error;
    struct census *census = context;
    int index = find(&census->catalog, name);
    if (index == NONE) {
        FAULT(census->verifying, "the tensor %s is missing", name);
        return QUENCH_OK;
    }
    census->listed[index] = true;
    if (catalog_at(&census->catalog, index).bytes != json_integer_value(bytes))
        FAULT(census->verifying, "the tensor %s has another size than it was written with", name);
    return QUENCH_OK;
}

/* Whether any tensor belongs to the module of the source's "NAME.weight". */
static bool has_module(const struct catalog *catalog, const char *name)
{
    char stem[LONGEST_TENSOR_NAME + 1];
    snprintf(stem, sizeof stem, "%.*s", (int)(strlen(name) - strlen("weight")), name);
    int index = catalog_seek(catalog, stem);
    return index < catalog->count && string_starts_with(catalog_at(catalog, index).name, stem);
}

/* Only safetensors keep the source's names. */
static enum quench_status check_fate(void *context, const char *name, const json_t *value,
                                     struct quench_error *error)
{
    (void)error;
    struct census *census = context;
    struct verifying *verifying = census->verifying;
    const struct catalog *catalog = &census->catalog;
    const char *fate = json_is_string(value) ? json_string_value(value) : "";
    verifying->verdict->source_tensor_count++;
    verifying->verdict->dropped_count += strcmp(fate, FATE_DROPPED) == 0;
    if ((strcmp(fate, FATE_KEPT) == 0 && find(catalog, name) == NONE) ||
        (strcmp(fate, FATE_QUANTIZED) == 0 && catalog->kind == CATALOG_SAFETENSORS &&
         string_ends_with(name, ".weight") && !has_module(catalog, name)))
        FAULT(verifying, "nothing in the output holds the source's %s, which was %s", name, fate);
    if (!verifying->source)
        return QUENCH_OK;
    int index = checkpoint_find(&verifying->source->checkpoint, name);
    if (index != NONE)
        census->accounted[index] = true;
    else if (checkpoint_find(checkpoint_stored(&verifying->source->checkpoint), name) == NONE)
        FAULT(verifying, "the output was made from a model with %s, which this source lacks", name);
    return QUENCH_OK;
}

static enum quench_status account(struct census *census, struct quench_error *error)
{
    struct verifying *verifying = census->verifying;
    TRY(manifest_visit(verifying->manifest, "tensors", check_present, census, error));
    for (int i = 0; i < census->catalog.count; i++)
        if (!census->listed[i])
            FAULT(verifying, "the tensor %s is not in the manifest",
                  catalog_at(&census->catalog, i).name);
    TRY(manifest_visit(verifying->manifest, "source_tensors", check_fate, census, error));
    for (int i = 0; verifying->source && i < verifying->source->checkpoint.tensor_count; i++)
        if (!census->accounted[i])
            FAULT(verifying, "the source's tensor %s is not accounted for",
                  verifying->source->checkpoint.tensors[i].name);
    return QUENCH_OK;
}

/* GGUF's blocks are decoded, which shows their scales. */
static enum quench_status check_finite(struct census *census, float *values,
                                       struct quench_error *error)
{
    const struct catalog *catalog = &census->catalog;
    struct reading reading = {census->verifying->observer, .what = "checking values"};
    for (int i = 0; i < catalog->count; i++)
        reading.total += catalog_at(catalog, i).floats ? catalog_at(catalog, i).elements : 0;
    for (int i = 0; i < catalog->count; i++) {
        struct catalog_entry entry = catalog_at(catalog, i);
        int64_t bad = 0;
        for (int64_t first = 0; entry.floats && first < entry.elements; first += CATALOG_RUN) {
            int64_t count = min64(CATALOG_RUN, entry.elements - first);
            TRY(catalog_read(catalog, i, first, values, count, error));
            for (int64_t j = 0; j < count; j++)
                bad += !isfinite(values[j]);
            TRY(reading_advance(&reading, count, error));
        }
        if (bad)
            FAULT(census->verifying,
                  "%s is NaN or infinite in %" PRId64 " of its %" PRId64 " values", entry.name, bad,
                  entry.elements);
    }
    return QUENCH_OK;
}

enum quench_status verify_tensors(struct verifying *verifying, struct quench_error *error)
{
    struct census census = {.verifying = verifying};
    if (catalog_open(&census.catalog, verifying->path, error) != QUENCH_OK) {
        FAULT(verifying, "the tensors cannot be read: %s", error->message);
        return QUENCH_OK;
    }
    verifying->verdict->tensor_count = census.catalog.count;
    census.listed = NEW(bool, census.catalog.count);
    census.accounted =
        NEW(bool, verifying->source ? verifying->source->checkpoint.tensor_count : 0);
    float *values = NEW(float, CATALOG_RUN);
    enum quench_status status = census.listed && census.accounted && values
                                    ? check_finite(&census, values, error)
                                    : FAIL_MEMORY(error);
    if (status == QUENCH_OK && verifying->manifest && !verifying->requantized)
        status = account(&census, error);
    free(values);
    free(census.listed);
    free(census.accounted);
    catalog_close(&census.catalog);
    return status;
}
