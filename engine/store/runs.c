#include "engine/store/runs.h"

#include <inttypes.h>
#include <limits.h>
#include <stddef.h>
#include <string.h>
#include <time.h>

#include "engine/base/file.h"
#include "engine/base/lock.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"

enum column_type { AS_STATUS, AS_TEXT, AS_OPTIONAL_TEXT, AS_BOOL, AS_INT, AS_INT64, AS_REAL };

/* Columns that are written together. */
enum column_group { FIXED = 1, PROGRESS = 2, RESOURCES = 4, ALL_GROUPS = 7 };

struct column {
    const char *name;
    size_t offset; /* in struct stored_run */
    enum column_type type;
    enum column_group group;
};

#define RUN(member) #member, offsetof(struct stored_run, run.member)
#define RESOURCE(member) #member, offsetof(struct stored_run, resources.member)

static const struct column columns[] = {
    {RUN(created), AS_INT64, FIXED},
    {RUN(nonce), AS_INT64, FIXED},
    {RUN(name), AS_TEXT, FIXED},
    {RUN(note), AS_TEXT, FIXED},
    {RUN(model), AS_TEXT, FIXED},
    {RUN(output), AS_TEXT, FIXED},
    {RUN(recipe), AS_TEXT, FIXED},
    {RUN(method), AS_TEXT, FIXED},
    {RUN(format), AS_TEXT, FIXED},
    {RUN(scheme), AS_TEXT, FIXED},
    {RUN(scheme_label), AS_TEXT, FIXED},
    {RUN(status), AS_STATUS, PROGRESS},
    {RUN(kernels), AS_TEXT, PROGRESS},
    {RUN(message), AS_TEXT, PROGRESS},
    {RUN(phase), AS_TEXT, PROGRESS},
    {RUN(source_fingerprint), AS_INT64, PROGRESS},
    {RUN(token_fingerprint), AS_INT64, PROGRESS},
    {RUN(output_fingerprint), AS_INT64, PROGRESS},
    {RUN(calibration_tokens), AS_INT64, PROGRESS},
    {RUN(layer_count), AS_INT, PROGRESS},
    {RUN(layers_done), AS_INT, PROGRESS},
    {RUN(layers_reused), AS_INT, PROGRESS},
    {RUN(fraction), AS_REAL, PROGRESS},
    {RUN(seconds), AS_REAL, PROGRESS},
    {RUN(seconds_left), AS_REAL, PROGRESS},
    {RUN(predicted_seconds), AS_REAL, PROGRESS},
    {RUN(predicted_ram_bytes), AS_INT64, PROGRESS},
    {RUN(ram_peak_bytes), AS_INT64, PROGRESS},
    {RUN(output_bytes), AS_INT64, PROGRESS},
    {RUN(bits_per_weight), AS_REAL, PROGRESS},
    {RESOURCE(device), AS_OPTIONAL_TEXT, RESOURCES},
    {RESOURCE(max_ram), AS_INT64, RESOURCES},
    {RESOURCE(max_vram), AS_INT64, RESOURCES},
    {RESOURCE(threads), AS_INT, RESOURCES},
    {RESOURCE(scratch), AS_OPTIONAL_TEXT, RESOURCES},
    {RESOURCE(no_reuse), AS_BOOL, RESOURCES},
};

static const char *const status_names[] = {
    [QUENCH_RUN_QUEUED] = "queued",           [QUENCH_RUN_RUNNING] = "running",
    [QUENCH_RUN_INTERRUPTED] = "interrupted", [QUENCH_RUN_FAILED] = "failed",
    [QUENCH_RUN_CANCELLED] = "cancelled",     [QUENCH_RUN_DONE] = "done",
};

const char *quench_run_status_name(enum quench_run_status status)
{
    return status_names[status];
}

static enum quench_run_status status_named(const char *name)
{
    for (int i = 0; i < COUNT_OF(status_names); i++)
        if (strcmp(name, status_names[i]) == 0)
            return (enum quench_run_status)i;
    return QUENCH_RUN_FAILED;
}

static struct value column_value(const struct column *column, const struct stored_run *run)
{
    const void *member = (const char *)run + column->offset;
    switch (column->type) {
    case AS_STATUS:
        return TEXT(status_names[*(const enum quench_run_status *)member]);
    case AS_TEXT:
    case AS_OPTIONAL_TEXT:
        return TEXT(*(const char *const *)member);
    case AS_BOOL:
        return INTEGER(*(const bool *)member);
    case AS_INT:
        return INTEGER(*(const int *)member);
    case AS_INT64:
        return INTEGER(*(const int64_t *)member);
    default:
        return REAL(*(const double *)member);
    }
}

static void column_read(const struct column *column, sqlite3_stmt *row, int at,
                        struct region *region, struct stored_run *run)
{
    void *member = (char *)run + column->offset;
    switch (column->type) {
    case AS_STATUS:
        *(enum quench_run_status *)member = status_named(row_text(row, at));
        break;
    case AS_TEXT:
    case AS_OPTIONAL_TEXT:
        if (column->type == AS_TEXT || *row_text(row, at))
            *(const char **)member = region_text(region, row_text(row, at));
        break;
    case AS_BOOL:
        *(bool *)member = sqlite3_column_int(row, at);
        break;
    case AS_INT:
        *(int *)member = sqlite3_column_int(row, at);
        break;
    case AS_INT64:
        *(int64_t *)member = sqlite3_column_int64(row, at);
        break;
    case AS_REAL:
        *(double *)member = row_real(row, at);
        break;
    }
}

/* A statement under construction. */
struct statement {
    struct builder sql;
    struct value values[COUNT_OF(columns) + 2];
    int count;
};

/* Appends "(a, b, ...) JOINT (?, ?, ...)" for the columns of those groups, and their values. */
static void add_columns(struct statement *statement, const struct stored_run *run, unsigned groups,
                        const char *joint)
{
    for (int i = 0; i < COUNT_OF(columns); i++) {
        if (columns[i].group & groups) {
            builder_format(&statement->sql, "%c%s", statement->count ? ',' : '(', columns[i].name);
            statement->values[statement->count++] = column_value(&columns[i], run);
        }
    }
    builder_format(&statement->sql, ") %s (?", joint);
    for (int i = 1; i < statement->count; i++)
        builder_format(&statement->sql, ",?");
    builder_format(&statement->sql, ")");
}

static enum quench_status execute(struct quench_store *store, struct statement *statement,
                                  row_reader *read, void *context, struct quench_error *error)
{
    char *sql = builder_finish(&statement->sql);
    enum quench_status status =
        sql ? database_read(store, sql, statement->values, read, context, error)
            : FAIL_MEMORY(error);
    free(sql);
    return status;
}

static enum quench_status no_such_run(const struct quench_store *store, int64_t run,
                                      struct quench_error *error)
{
    return FAIL_INPUT(error, "there is no run %" PRId64 " in %s: `quench runs` lists them", run,
                      store->path);
}

/* After a statement that was meant for that run. */
static enum quench_status check_changed(struct quench_store *store, int64_t run,
                                        struct quench_error *error)
{
    return sqlite3_changes(store->connection) ? QUENCH_OK : no_such_run(store, run, error);
}

static enum quench_status update(struct quench_store *store, const struct stored_run *run,
                                 enum column_group group, struct quench_error *error)
{
    struct statement statement = {0};
    builder_format(&statement.sql, "UPDATE runs SET ");
    add_columns(&statement, run, group, "=");
    builder_format(&statement.sql, " WHERE id = ?");
    statement.values[statement.count] = INTEGER(run->run.id);
    TRY(execute(store, &statement, NULL, NULL, error));
    return check_changed(store, run->run.id, error);
}

enum quench_status store_add_run(struct quench_store *store, const struct quench_run *run,
                                 const struct quench_resources *resources, int64_t *id,
                                 struct quench_error *error)
{
    struct stored_run row = {.run = *run};
    if (resources)
        row.resources = *resources;
    row.run.created = time(NULL);
    sqlite3_randomness(sizeof row.run.nonce, &row.run.nonce);
    struct statement statement = {0};
    builder_format(&statement.sql, "INSERT INTO runs ");
    add_columns(&statement, &row, ALL_GROUPS, "VALUES");
    TRY(execute(store, &statement, NULL, NULL, error));
    *id = sqlite3_last_insert_rowid(store->connection);
    return QUENCH_OK;
}

enum quench_status store_update_run(struct quench_store *store, const struct quench_run *run,
                                    struct quench_error *error)
{
    return update(store, &(struct stored_run){.run = *run}, PROGRESS, error);
}

enum quench_status store_set_resources(struct quench_store *store, int64_t run,
                                       const struct quench_resources *resources,
                                       struct quench_error *error)
{
    return update(store, &(struct stored_run){.run.id = run, .resources = *resources}, RESOURCES,
                  error);
}

enum quench_status store_move_run(struct quench_store *store, int64_t run, const char *model,
                                  const char *output, const char *recipe,
                                  struct quench_error *error)
{
    return database_write(store,
                          "UPDATE runs SET former_model = coalesce(former_model, model),"
                          " former_recipe = coalesce(former_recipe, recipe),"
                          " model = ?, output = ?, recipe = ? WHERE id = ?",
                          VALUES(TEXT(model), TEXT(output), TEXT(recipe), INTEGER(run)), error);
}

enum quench_status store_settle_move(struct quench_store *store, int64_t run, bool same,
                                     struct quench_error *error)
{
    return database_write(store,
                          "UPDATE runs SET model = iif(?2, model, former_model),"
                          " recipe = iif(?2, recipe, former_recipe), former_model = NULL,"
                          " former_recipe = NULL WHERE id = ?1 AND former_model IS NOT NULL",
                          VALUES(INTEGER(run), INTEGER(same)), error);
}

enum quench_status store_find_output(struct quench_store *store, const char *output,
                                     uint64_t fingerprint, int64_t *run, struct quench_error *error)
{
    *run = 0;
    return database_number(
        store,
        "WITH there AS (SELECT * FROM runs WHERE status = 'done' AND output = ?1)"
        " SELECT id FROM there WHERE ?2 IN (0, output_fingerprint)"
        " OR (output_fingerprint = 0 AND id = (SELECT max(id) FROM there))"
        " ORDER BY output_fingerprint = ?2 DESC, id DESC LIMIT 1",
        VALUES(TEXT(output), INTEGER(fingerprint)), run, error);
}

enum quench_status quench_store_label(struct quench_store *store, int64_t run, const char *name,
                                      const char *note, struct quench_error *error)
{
    TRY(database_write(
        store, "UPDATE runs SET name = coalesce(?, name), note = coalesce(?, note) WHERE id = ?",
        VALUES(TEXT(name), TEXT(note), INTEGER(run)), error));
    return check_changed(store, run, error);
}

enum quench_status store_delete_run(struct quench_store *store, int64_t run,
                                    struct quench_error *error)
{
    TRY(database_write(store, "DELETE FROM runs WHERE id = ?", VALUES(INTEGER(run)), error));
    return check_changed(store, run, error);
}

enum quench_status store_delete_unbegun(struct quench_store *store, const char *output, int64_t run,
                                        struct quench_error *error)
{
    return database_write(
        store,
        "DELETE FROM runs WHERE output = ? AND id != ? AND status = 'running' AND seconds = 0",
        VALUES(TEXT(output), INTEGER(run)), error);
}

enum quench_status store_set_request(struct quench_store *store, int64_t run,
                                     enum run_request request, struct quench_error *error)
{
    TRY(database_write(store, "UPDATE runs SET request = ? WHERE id = ?",
                       VALUES(INTEGER(request), INTEGER(run)), error));
    return check_changed(store, run, error);
}

enum quench_status store_get_request(struct quench_store *store, int64_t run,
                                     enum run_request *request, struct quench_error *error)
{
    int64_t number = -1;
    TRY(database_number(store, "SELECT request FROM runs WHERE id = ?", VALUES(INTEGER(run)),
                        &number, error));
    if (number < 0)
        return no_such_run(store, run, error);
    *request = (enum run_request)number;
    return QUENCH_OK;
}

bool store_run_is_live(const char *output, int64_t run)
{
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s" PARTIAL_SUFFIX "/" PARTIAL_LOCK, output);
    return length < (int)sizeof path && lock_is_held(path, run);
}

/* Selects the id and every column. */
static enum quench_status select_runs(struct quench_store *store, int64_t first, int64_t last,
                                      row_reader *read, void *context, struct quench_error *error)
{
    struct statement statement = {.values = {INTEGER(first), INTEGER(last)}};
    builder_format(&statement.sql, "SELECT id");
    for (int i = 0; i < COUNT_OF(columns); i++)
        builder_format(&statement.sql, ",%s", columns[i].name);
    builder_format(&statement.sql, " FROM runs WHERE id BETWEEN ? AND ? ORDER BY id DESC");
    return execute(store, &statement, read, context, error);
}

struct run_reading {
    struct region *region;
    struct stored_run *run;
};

static bool read_run(void *context, sqlite3_stmt *row)
{
    struct run_reading *reading = context;
    *reading->run = (struct stored_run){.run.id = sqlite3_column_int64(row, 0)};
    for (int i = 0; i < COUNT_OF(columns); i++)
        column_read(&columns[i], row, i + 1, reading->region, reading->run);
    if (!*reading->run->run.scheme_label)
        reading->run->run.scheme_label = reading->run->run.scheme;
    return !reading->region->failed;
}

static bool seems_dead(const struct quench_run *run)
{
    return run->status == QUENCH_RUN_RUNNING && !store_run_is_live(run->output, run->id);
}

/* Reads a finished run's evaluations. A run that seems dead may only have ended since it was read,
 * so it is read once more. */
static enum quench_status complete_run(struct quench_store *store, struct region *region,
                                       struct quench_run *run, struct quench_error *error)
{
    if (run->status == QUENCH_RUN_DONE)
        return evaluations_read(store, region, run, error);
    if (!seems_dead(run))
        return QUENCH_OK;
    struct stored_run again = {.run = *run};
    TRY(select_runs(store, run->id, run->id, read_run, &(struct run_reading){region, &again},
                    error));
    *run = again.run;
    if (seems_dead(run)) {
        run->status = QUENCH_RUN_INTERRUPTED;
        run->message = "its process ended";
    }
    return QUENCH_OK;
}

enum quench_status runs_read_one(struct quench_store *store, int64_t id, struct region *region,
                                 struct stored_run *run, struct quench_error *error)
{
    *run = (struct stored_run){0};
    TRY(select_runs(store, id, id, read_run, &(struct run_reading){region, run}, error));
    return run->run.id ? complete_run(store, region, &run->run, error)
                       : no_such_run(store, id, error);
}

struct owned_run {
    struct stored_run stored;
    struct region region;
};

enum quench_status store_load_run(struct quench_store *store, int64_t run,
                                  struct stored_run **result, struct quench_error *error)
{
    *result = NULL;
    struct owned_run *owned = NEW(struct owned_run, 1);
    if (!owned)
        return FAIL_MEMORY(error);
    enum quench_status status = runs_read_one(store, run, &owned->region, &owned->stored, error);
    if (status == QUENCH_OK)
        *result = &owned->stored;
    else
        store_run_free(&owned->stored);
    return status;
}

void store_run_free(struct stored_run *run)
{
    struct owned_run *owned = (struct owned_run *)run;
    if (owned)
        region_free(&owned->region);
    free(owned);
}

struct owned_list {
    struct quench_run_list list;
    struct quench_run *runs;
    int64_t capacity;
    struct region region;
};

static bool read_listed_run(void *context, sqlite3_stmt *row)
{
    struct owned_list *owned = context;
    struct stored_run stored;
    if (!RESERVE(owned->runs, owned->capacity, owned->list.count + 1) ||
        !read_run(&(struct run_reading){&owned->region, &stored}, row))
        return false;
    owned->runs[owned->list.count++] = stored.run;
    return true;
}

enum quench_status quench_store_runs(struct quench_store *store, struct quench_run_list **result,
                                     struct quench_error *error)
{
    *result = NULL;
    struct owned_list *owned = NEW(struct owned_list, 1);
    if (!owned)
        return FAIL_MEMORY(error);
    enum quench_status status = select_runs(store, 1, INT64_MAX, read_listed_run, owned, error);
    for (int i = 0; status == QUENCH_OK && i < owned->list.count; i++)
        status = complete_run(store, &owned->region, &owned->runs[i], error);
    owned->list.runs = owned->runs;
    if (status == QUENCH_OK)
        *result = &owned->list;
    else
        quench_run_list_free(&owned->list);
    return status;
}

void quench_run_list_free(struct quench_run_list *list)
{
    struct owned_list *owned = (struct owned_list *)list;
    if (!owned)
        return;
    region_free(&owned->region);
    free(owned->runs);
    free(owned);
}
