/* The tables. A file's user_version counts the migrations that it has had. */
#include <inttypes.h>

#include "engine/base/numbers.h"
#include "engine/store/database.h"

enum { APPLICATION_ID = 0x514e4348 }; /* "QNCH" */

/* Add to the end, and never change one that has shipped. */
static const char *const migrations[] = {
    "CREATE TABLE runs ("
    "  id INTEGER PRIMARY KEY AUTOINCREMENT, created INTEGER NOT NULL,"
    "  name TEXT, note TEXT, model TEXT, output TEXT, recipe TEXT,"
    "  method TEXT, format TEXT, scheme TEXT,"
    "  status TEXT NOT NULL, request INTEGER NOT NULL DEFAULT 0,"
    "  kernels TEXT, message TEXT, phase TEXT,"
    "  source_fingerprint INTEGER, token_fingerprint INTEGER, calibration_tokens INTEGER,"
    "  layer_count INTEGER, layers_done INTEGER, layers_reused INTEGER, fraction REAL,"
    "  seconds REAL, seconds_left REAL, predicted_seconds REAL,"
    "  predicted_ram_bytes INTEGER, ram_peak_bytes INTEGER,"
    "  output_bytes INTEGER, bits_per_weight REAL,"
    "  device TEXT, max_ram INTEGER, max_vram INTEGER, threads INTEGER, scratch TEXT,"
    "  no_reuse INTEGER,"
    "  eval_tokens INTEGER, eval_fingerprint INTEGER, perplexity REAL, reference_perplexity REAL,"
    "  kl_mean REAL, kl_error REAL, kl_median REAL, kl_p99 REAL, top1_agreement REAL);"

    /* `pieces` holds pairs of offset and length, 64-bit little-endian. */
    "CREATE TABLE modules ("
    "  run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, position INTEGER NOT NULL,"
    "  name TEXT, scheme TEXT, layer INTEGER, expert INTEGER,"
    "  error REAL, error_kind TEXT, tokens INTEGER, fallback TEXT, lp_error REAL,"
    "  key INTEGER, checksum INTEGER, file TEXT, pieces BLOB,"
    "  PRIMARY KEY (run, position)) WITHOUT ROWID;"
    "CREATE INDEX modules_by_key ON modules (key, run DESC, position);"

    "CREATE TABLE similarities ("
    "  run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, layer INTEGER NOT NULL,"
    "  key INTEGER, whole REAL, attention REAL, feed_forward REAL,"
    "  PRIMARY KEY (run, layer)) WITHOUT ROWID;"
    "CREATE INDEX similarities_by_key ON similarities (key);"

    "CREATE TABLE warnings ("
    "  id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,"
    "  text TEXT NOT NULL, UNIQUE (run, text));"

    "CREATE TABLE timings ("
    "  id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,"
    "  phase TEXT NOT NULL, seconds REAL, UNIQUE (run, phase));"

    "CREATE TABLE memos (key TEXT PRIMARY KEY, value TEXT NOT NULL);",

    /* A probe's `figures` are little-endian f32, in a layout that its key covers. */
    "CREATE TABLE probes ("
    "  key INTEGER PRIMARY KEY, created INTEGER NOT NULL, model TEXT, seconds REAL,"
    "  tokens INTEGER, tokens_offered INTEGER, figures BLOB NOT NULL);"
    "ALTER TABLE similarities ADD COLUMN peak REAL;",

    /* See struct source_record, and store_move_run. */
    "CREATE TABLE hashes (stamp INTEGER PRIMARY KEY, hash INTEGER NOT NULL);"
    "CREATE TABLE sources ("
    "  run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,"
    "  outline INTEGER, stamp INTEGER, sum INTEGER, blocks BLOB);"
    "ALTER TABLE runs ADD COLUMN output_fingerprint INTEGER NOT NULL DEFAULT 0;"
    "ALTER TABLE runs ADD COLUMN nonce INTEGER NOT NULL DEFAULT 0;"
    "ALTER TABLE runs ADD COLUMN former_model TEXT;"
    "ALTER TABLE runs ADD COLUMN former_recipe TEXT;",

    /* The evaluation columns of `runs` stay, unused: a run of the last release may still be going.
     */
    "CREATE TABLE evaluations ("
    "  id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL REFERENCES runs ON DELETE "
    "CASCADE,"
    "  tokens INTEGER, fingerprint INTEGER, perplexity REAL, reference_perplexity REAL,"
    "  kl_mean REAL, kl_error REAL, kl_median REAL, kl_p99 REAL, top1_agreement REAL,"
    "  text TEXT, overlaps INTEGER, kl_p999 REAL, kl_max REAL, perplexity_error REAL,"
    "  kinds BLOB, block_kl BLOB, worst BLOB," /* as in struct quench_evaluation, little-endian */
    "  UNIQUE (run, fingerprint));"
    "INSERT INTO evaluations SELECT NULL, id, eval_tokens, eval_fingerprint, perplexity,"
    "  reference_perplexity, kl_mean, kl_error, kl_median, kl_p99, top1_agreement,"
    "  'an unnamed text of ' || eval_tokens || ' tokens', 0, NULL, NULL, NULL, NULL, NULL, NULL"
    "  FROM runs WHERE eval_tokens > 0;"
    "ALTER TABLE runs ADD COLUMN scheme_label TEXT;"
    "UPDATE runs SET scheme_label = (SELECT iif(count(DISTINCT scheme) > 1, 'mixed', min(scheme))"
    "  FROM modules WHERE run = runs.id) WHERE recipe LIKE '%match:%' AND status = 'done';"

    /* It has one row at most: see samples.c. */
    "CREATE TABLE samples ("
    "  id INTEGER PRIMARY KEY, key INTEGER, fingerprint INTEGER, longest INTEGER,"
    "  starts BLOB, ids BLOB, notes BLOB);",

    "ALTER TABLE similarities ADD COLUMN key_peak REAL;"
    "ALTER TABLE similarities ADD COLUMN value_peak REAL;",
};

struct header {
    int64_t application, version, objects;
};

static bool read_header(void *context, sqlite3_stmt *row)
{
    *(struct header *)context = (struct header){
        sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1), sqlite3_column_int64(row, 2)};
    return true;
}

enum quench_status schema_check(struct quench_store *store, int64_t *version,
                                struct quench_error *error)
{
    struct header header = {0};
    TRY(database_read(store,
                      "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
                      " FROM pragma_application_id, pragma_user_version",
                      NULL, read_header, &header, error));
    bool is_new = !header.application && !header.version && !header.objects;
    if (!is_new && (header.application != APPLICATION_ID || header.version < 1))
        return FAIL_INPUT(error, "%s is another program's database: name another file with --db",
                          store->path);
    if (header.version > COUNT_OF(migrations))
        return FAIL_INPUT(error,
                          "%s was written by a newer quench (schema %" PRId64
                          "; this one reads up to %d): update quench, or name another with --db",
                          store->path, header.version, COUNT_OF(migrations));
    *version = header.version;
    return QUENCH_OK;
}

static enum quench_status apply_migrations(struct quench_store *store, struct quench_error *error)
{
    int64_t version;
    TRY(schema_check(store, &version, error)); /* another process may have been first */
    for (; version < COUNT_OF(migrations); version++)
        TRY(database_script(store, migrations[version], error));
    char stamp[96];
    snprintf(stamp, sizeof stamp, "PRAGMA application_id = %d; PRAGMA user_version = %d",
             APPLICATION_ID, COUNT_OF(migrations));
    return database_script(store, stamp, error);
}

enum quench_status schema_migrate(struct quench_store *store, int64_t version,
                                  struct quench_error *error)
{
    if (version == COUNT_OF(migrations))
        return QUENCH_OK;
    TRY(store_begin(store, error));
    return store_end(store, apply_migrations(store, error), error);
}
