#include "engine/audit/changes.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/audit/checksum.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"

struct comparer {
    const struct quench_diff_request *request;
    struct reading reading;
    float *values[2];
    int64_t capacity[2];

    /* Of the tensor at hand: */
    struct quench_change change;
    double lost, whole;
};

static enum quench_status begin(struct comparer *comparer, const char *name, int64_t floats,
                                struct quench_error *error)
{
    comparer->change = (struct quench_change){.name = name, .kind = QUENCH_CHANGED};
    comparer->lost = comparer->whole = 0;
    for (int side = 0; side < 2; side++)
        if (!RESERVE(comparer->values[side], comparer->capacity[side], floats))
            return FAIL_MEMORY(error);
    return QUENCH_OK;
}

/* Two NaNs count as equal, and a NaN against a number makes the error unknown. */
static enum quench_status add_values(struct comparer *comparer, int64_t count,
                                     struct quench_error *error)
{
    struct quench_change *change = &comparer->change;
    const float *a = comparer->values[0], *b = comparer->values[1];
    for (int64_t i = 0; i < count; i++) {
        comparer->whole += isfinite(a[i]) ? (double)a[i] * a[i] : 0;
        if (a[i] == b[i] || (isnan(a[i]) && isnan(b[i])))
            continue;
        double gap = fabs((double)a[i] - b[i]);
        change->changed++;
        comparer->lost += gap * gap;
        change->largest = gap > change->largest || isnan(gap) ? gap : change->largest;
    }
    change->count += count;
    return reading_advance(&comparer->reading, count, error);
}

static void report(struct comparer *comparer)
{
    struct quench_change *change = &comparer->change;
    if (change->kind != QUENCH_CHANGED)
        change->error = change->largest = NAN;
    else if (change->changed)
        change->error = comparer->lost / comparer->whole;
    else
        change->kind = QUENCH_SAME;
    comparer->request->visit(comparer->request->context, change);
}

static enum quench_status finish(const struct comparer *comparer, enum quench_status status)
{
    free(comparer->values[0]);
    free(comparer->values[1]);
    return status;
}

/* ---- As stored ---- */

/* Packed codes are no numbers, so they are compared byte by byte. */
static enum quench_status compare_bytes(struct comparer *comparer,
                                        const struct catalog_entry entries[2],
                                        struct quench_error *error)
{
    const char *a = (const char *)comparer->values[0], *b = (const char *)comparer->values[1];
    for (int64_t first = 0; first < entries[0].bytes; first += CATALOG_RUN) {
        int64_t count = min64(CATALOG_RUN, entries[0].bytes - first);
        for (int side = 0; side < 2; side++)
            TRY(file_read(entries[side].start.file, entries[side].start.offset + first,
                          comparer->values[side], count, error));
        for (int64_t i = 0; i < count; i++)
            comparer->change.changed += a[i] != b[i];
        TRY(reading_advance(&comparer->reading, 0, error));
    }
    comparer->change.count = entries[0].bytes;
    comparer->change.largest = comparer->lost = comparer->change.changed ? NAN : 0;
    return reading_advance(&comparer->reading, entries[0].elements, error);
}

static enum quench_status compare_stored(struct comparer *comparer, const struct catalog sides[2],
                                         const int at[2], struct quench_error *error)
{
    const struct catalog_entry entries[2] = {catalog_at(&sides[0], at[0]),
                                             catalog_at(&sides[1], at[1])};
    const struct catalog_entry *a = &entries[0], *b = &entries[1];
    bool floats = a->floats && b->floats;
    if (a->rank != b->rank || memcmp(a->shape, b->shape, a->rank * sizeof *a->shape) != 0 ||
        (!floats && (strcmp(a->type, b->type) != 0 || !a->bytes != !a->elements))) {
        comparer->change.kind = QUENCH_INCOMPARABLE;
        return QUENCH_OK;
    }
    if (!floats)
        return compare_bytes(comparer, entries, error);
    for (int64_t first = 0; first < a->elements; first += CATALOG_RUN) {
        int64_t count = min64(CATALOG_RUN, a->elements - first);
        for (int side = 0; side < 2; side++)
            TRY(catalog_read(&sides[side], at[side], first, comparer->values[side], count, error));
        TRY(add_values(comparer, count, error));
    }
    return QUENCH_OK;
}

static enum quench_status walk_stored(struct comparer *comparer, const struct catalog sides[2],
                                      struct quench_error *error)
{
    for (int at[2] = {0, 0}; at[0] < sides[0].count || at[1] < sides[1].count;) {
        int order = at[0] == sides[0].count   ? 1
                    : at[1] == sides[1].count ? -1
                                              : strcmp(catalog_at(&sides[0], at[0]).name,
                                                       catalog_at(&sides[1], at[1]).name);
        struct catalog_entry entry = catalog_at(&sides[order > 0], at[order > 0]);
        TRY(begin(comparer, entry.name, CATALOG_RUN, error));
        if (order <= 0)
            comparer->change.types[0] = entry.type;
        if (order >= 0)
            comparer->change.types[1] = catalog_at(&sides[1], at[1]).type;
        if (order == 0)
            TRY(compare_stored(comparer, sides, at, error));
        else
            comparer->change.kind = order < 0 ? QUENCH_REMOVED : QUENCH_ADDED;
        report(comparer);
        at[0] += order <= 0;
        at[1] += order >= 0;
    }
    return QUENCH_OK;
}

enum quench_status changes_as_stored(const struct catalog sides[2],
                                     const struct quench_diff_request *request,
                                     struct quench_error *error)
{
    struct comparer comparer = {request, .reading = {request->observer, .what = "comparing"}};
    for (int i = 0; i < sides[0].count; i++)
        comparer.reading.total += catalog_at(&sides[0], i).elements;
    return finish(&comparer, walk_stored(&comparer, sides, error));
}

/* ---- Decoded ---- */

/* Takes the outcomes of both sides' reads. A side refuses to read what it lacks. */
static enum quench_status note_absence(struct comparer *comparer, const enum quench_status read[2],
                                       bool optional)
{
    for (int side = 0; side < 2; side++)
        if (read[side] != QUENCH_OK && (read[side] != QUENCH_BAD_INPUT || !optional))
            return read[side];
    if (read[0] != QUENCH_OK || read[1] != QUENCH_OK)
        comparer->change.kind = read[0] == QUENCH_OK ? QUENCH_REMOVED : QUENCH_ADDED;
    if (read[0] != QUENCH_OK && read[1] != QUENCH_OK)
        comparer->change.name = NULL;
    return QUENCH_OK;
}

static const struct weight_source *weights_of(const struct quench_model *model,
                                              const struct reader *reader)
{
    return reader ? reader_weights(reader) : &model->weights;
}

static enum quench_status compare_module(struct comparer *comparer,
                                         const struct quench_model *model,
                                         struct reader *const sides[2], int module,
                                         struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    int64_t batch = plain_batch_rows(about->columns);
    for (int64_t row = 0; row < about->rows; row += batch) {
        int64_t rows = min64(batch, about->rows - row);
        enum quench_status read[2];
        for (int side = 0; side < 2; side++)
            read[side] = weights_read_f32_rows(weights_of(model, sides[side]), module, row, rows,
                                               comparer->values[side], error);
        TRY(note_absence(comparer, read, about->extra && row == 0));
        if (comparer->change.kind != QUENCH_CHANGED)
            break;
        TRY(add_values(comparer, rows * about->columns, error));
    }
    return QUENCH_OK;
}

/* A tied head is listed only where it fares otherwise than the embedding. */
static enum quench_status walk_modules(struct comparer *comparer, const struct quench_model *model,
                                       struct reader *const sides[2], struct quench_error *error)
{
    double embedding_lost = 0;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *about = &model->modules[i].about;
        char name[2 * LONGEST_TENSOR_NAME];
        snprintf(name, sizeof name, "%s.weight", about->name);
        TRY(begin(comparer, name, plain_batch_rows(about->columns) * about->columns, error));
        TRY(compare_module(comparer, model, sides, i, error));
        embedding_lost = about->role == QUENCH_ROLE_EMBEDDING ? comparer->lost : embedding_lost;
        if (comparer->change.name && !(about->tied && comparer->lost == embedding_lost))
            report(comparer);
    }
    return QUENCH_OK;
}

static enum quench_status walk_decoded(struct comparer *comparer, const struct quench_model *model,
                                       struct reader *const sides[2], struct quench_error *error)
{
    TRY(walk_modules(comparer, model, sides, error));
    for (int i = 0; i < model->checkpoint.tensor_count; i++) {
        const struct tensor *tensor = &model->checkpoint.tensors[i];
        if (model->uses[i].first_module != NONE || model->uses[i].unused ||
            !tensor_type_is_float(tensor->type))
            continue;
        int64_t count = tensor_elements(tensor);
        enum quench_status read[2];
        TRY(begin(comparer, tensor->name, count, error));
        for (int side = 0; side < 2; side++)
            read[side] = weights_read_tensor(weights_of(model, sides[side]), i,
                                             comparer->values[side], error);
        TRY(note_absence(comparer, read, true));
        if (comparer->change.kind == QUENCH_CHANGED)
            TRY(add_values(comparer, count, error));
        if (comparer->change.name)
            report(comparer);
    }
    return QUENCH_OK;
}

enum quench_status changes_as_decoded(const struct quench_model *model,
                                      struct reader *const sides[2],
                                      const struct quench_diff_request *request,
                                      struct quench_error *error)
{
    struct comparer comparer = {
        request, .reading = {request->observer, "comparing", 0, model->info.parameters}};
    return finish(&comparer, walk_decoded(&comparer, model, sides, error));
}
