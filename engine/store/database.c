#include "engine/store/database.h"

#include <errno.h>
#include <math.h>
#include <sys/vfs.h>

#include "engine/base/file.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/base/system.h"

enum { BUSY_MILLISECONDS = 30000, HASTY_MILLISECONDS = 50, RETRY_MILLISECONDS = 10 };

static enum quench_status failure(const struct quench_store *store, int code,
                                  struct quench_error *error)
{
    const char *path = store->path, *cause = sqlite3_errmsg(store->connection);
    int system_code = sqlite3_system_errno(store->connection);
    /* SQLite knows a full disk only where it writes pages. */
    if (code == SQLITE_IOERR && (system_code == ENOSPC || system_code == EDQUOT))
        code = SQLITE_FULL;
    int detail = sqlite3_extended_errcode(store->connection);
    if (detail == SQLITE_IOERR_LOCK || detail == SQLITE_IOERR_RDLOCK ||
        detail == SQLITE_IOERR_CHECKRESERVEDLOCK)
        return FAIL_INPUT(error,
                          "the file system cannot lock the run database %s, as with Lustre "
                          "mounted without flock: name a file on a local disk with --db",
                          path);
    switch (code) {
    case SQLITE_NOMEM:
        return FAIL_MEMORY(error);
    case SQLITE_FULL:
        return FAIL(error, QUENCH_STOPPED,
                    "the disk that holds the run database %s is full: make room and go on", path);
    case SQLITE_BUSY:
        return FAIL(error, QUENCH_FAILED,
                    "another process keeps the run database %s locked: let it end and try again",
                    path);
    case SQLITE_CANTOPEN:
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
    case SQLITE_PERM:
    case SQLITE_READONLY:
        return FAIL_INPUT(error, "cannot use %s as the run database (%s): name another with --db",
                          path, cause);
    default:
        return FAIL(error, QUENCH_FAILED, "the run database %s: %s", path, cause);
    }
}

static int bind_value(sqlite3_stmt *statement, int at, const struct value *value)
{
    switch (value->kind) {
    case VALUE_INTEGER:
        return sqlite3_bind_int64(statement, at, value->integer);
    case VALUE_REAL:
        return sqlite3_bind_double(statement, at, value->real);
    case VALUE_TEXT:
        return sqlite3_bind_text(statement, at, value->data, -1, SQLITE_STATIC);
    default:
        return sqlite3_bind_blob(statement, at, value->data, (int)value->integer, SQLITE_STATIC);
    }
}

enum quench_status database_read(struct quench_store *store, const char *sql,
                                 const struct value *values, row_reader *read, void *context,
                                 struct quench_error *error)
{
    sqlite3_stmt *statement = NULL;
    int code = sqlite3_prepare_v2(store->connection, sql, -1, &statement, NULL);
    for (int i = 0; code == SQLITE_OK && values && values[i].kind != VALUE_END; i++)
        code = bind_value(statement, i + 1, &values[i]);
    while (code == SQLITE_OK || code == SQLITE_ROW) {
        code = sqlite3_step(statement);
        if (code == SQLITE_ROW && read && !read(context, statement))
            code = SQLITE_NOMEM;
    }
    enum quench_status status = code == SQLITE_DONE ? QUENCH_OK : failure(store, code, error);
    sqlite3_finalize(statement);
    return status;
}

enum quench_status database_write(struct quench_store *store, const char *sql,
                                  const struct value *values, struct quench_error *error)
{
    return database_read(store, sql, values, NULL, NULL, error);
}

static bool read_number(void *context, sqlite3_stmt *row)
{
    *(int64_t *)context = sqlite3_column_int64(row, 0);
    return true;
}

enum quench_status database_number(struct quench_store *store, const char *sql,
                                   const struct value *values, int64_t *number,
                                   struct quench_error *error)
{
    return database_read(store, sql, values, read_number, number, error);
}

enum quench_status database_script(struct quench_store *store, const char *sql,
                                   struct quench_error *error)
{
    int code = sqlite3_exec(store->connection, sql, NULL, NULL, NULL);
    return code == SQLITE_OK ? QUENCH_OK : failure(store, code, error);
}

const char *row_text(sqlite3_stmt *row, int column)
{
    const unsigned char *text = sqlite3_column_text(row, column);
    return text ? (const char *)text : "";
}

double row_real(sqlite3_stmt *row, int column)
{
    return sqlite3_column_type(row, column) == SQLITE_NULL ? NAN
                                                           : sqlite3_column_double(row, column);
}

void store_set_patience(struct quench_store *store, bool patient)
{
    sqlite3_busy_timeout(store->connection, patient ? BUSY_MILLISECONDS : HASTY_MILLISECONDS);
}

enum quench_status store_begin(struct quench_store *store, struct quench_error *error)
{
    return database_script(store, "BEGIN IMMEDIATE", error);
}

enum quench_status store_end(struct quench_store *store, enum quench_status status,
                             struct quench_error *error)
{
    if (status == QUENCH_OK)
        status = database_script(store, "COMMIT", error);
    if (status != QUENCH_OK && !sqlite3_get_autocommit(store->connection))
        sqlite3_exec(store->connection, "ROLLBACK", NULL, NULL, NULL);
    return status;
}

static enum quench_status choose_path(const char *given, char **path, struct quench_error *error)
{
    const char *named = given ? given : system_variable("QUENCH_DB");
    const char *data = system_variable("XDG_DATA_HOME"), *home = system_variable("HOME");
    if (named ? !*named : !data && !home)
        return FAIL_INPUT(error, "there is no place for the run database: name a file with --db");
    char *chosen = named  ? string_copy(named)
                   : data ? string_format("%s/quench/runs.db", data)
                          : string_format("%s/.local/share/quench/runs.db", home);
    *path = chosen ? path_absolute(chosen) : NULL;
    free(chosen);
    return *path ? QUENCH_OK : FAIL_MEMORY(error);
}

/* A write-ahead log needs shared memory, which processes on different machines do not have. */
static bool is_on_network(const char *path)
{
    static const uint32_t kinds[] = {
        0x6969,     /* NFS */
        0x517b,     /* SMB */
        0xfe534d42, /* SMB2 */
        0xff534d42, /* CIFS */
        0x0bd00bd0, /* Lustre */
        0x47504653, /* GPFS */
        0x19830326, /* BeeGFS */
        0x18031977, /* Weka */
        0xaad7aaea, /* PanFS */
        0x01161970, /* GFS2 */
        0x7461636f, /* OCFS2 */
        0x00c36400, /* Ceph */
        0x5346414f, /* AFS */
        0x01021997, /* 9P */
        0x65735546, /* FUSE: sshfs, Gluster and object stores */
    };
    struct statfs system;
    if (statfs(path, &system) != 0)
        return false;
    for (int i = 0; i < COUNT_OF(kinds); i++)
        if ((uint32_t)system.f_type == kinds[i])
            return true;
    return false;
}

static enum quench_status choose_journal(struct quench_store *store, struct quench_error *error)
{
    const char *sql =
        is_on_network(store->path) ? "PRAGMA journal_mode = DELETE" : "PRAGMA journal_mode = WAL";
    /* When two processes change the mode at once, SQLite fails one without waiting. */
    int code = sqlite3_exec(store->connection, sql, NULL, NULL, NULL);
    for (int tries = 0; code == SQLITE_BUSY && tries < 200; tries++) {
        sqlite3_sleep(RETRY_MILLISECONDS);
        code = sqlite3_exec(store->connection, sql, NULL, NULL, NULL);
    }
    return code == SQLITE_OK ? QUENCH_OK : failure(store, code, error);
}

static enum quench_status open_connection(struct quench_store *store, struct quench_error *error)
{
    char *folder = path_parent(store->path);
    enum quench_status status = folder ? path_make_folders(folder, error) : FAIL_MEMORY(error);
    free(folder);
    TRY(status);
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    int code = sqlite3_open_v2(store->path, &store->connection, flags, NULL);
    if (code != SQLITE_OK)
        return failure(store, code, error);
    sqlite3_busy_timeout(store->connection, BUSY_MILLISECONDS);
    int64_t version;
    TRY(schema_check(store, &version, error));
    TRY(choose_journal(store, error));
    /* The cache is in KiB, and is most of the plan's STORE_WORKING_BYTES. */
    TRY(database_script(store,
                        "PRAGMA synchronous = EXTRA; PRAGMA foreign_keys = ON;"
                        "PRAGMA cache_size = -768; PRAGMA mmap_size = 0",
                        error));
    return schema_migrate(store, version, error);
}

enum quench_status quench_store_open(const char *path, struct quench_store **result,
                                     struct quench_error *error)
{
    *result = NULL;
    struct quench_store *store = NEW(struct quench_store, 1);
    if (!store)
        return FAIL_MEMORY(error);
    enum quench_status status = choose_path(path, &store->path, error);
    if (status == QUENCH_OK)
        status = open_connection(store, error);
    if (status == QUENCH_OK)
        *result = store;
    else
        quench_store_close(store);
    return status;
}

bool quench_store_exists(const char *path)
{
    char *chosen = NULL;
    struct quench_error ignored;
    bool exists = choose_path(path, &chosen, &ignored) == QUENCH_OK && path_exists(chosen);
    free(chosen);
    return exists;
}

void quench_store_close(struct quench_store *store)
{
    if (!store)
        return;
    sqlite3_close(store->connection);
    free(store->path);
    free(store);
}

const char *quench_store_path(const struct quench_store *store)
{
    return store->path;
}

enum quench_status quench_store_remember(struct quench_store *store, const char *key,
                                         const char *value, struct quench_error *error)
{
    if (!value)
        return database_write(store, "DELETE FROM memos WHERE key = ?", VALUES(TEXT(key)), error);
    return database_write(store, "REPLACE INTO memos VALUES (?, ?)", VALUES(TEXT(key), TEXT(value)),
                          error);
}

static bool read_memo(void *context, sqlite3_stmt *row)
{
    char **value = context;
    *value = string_copy(row_text(row, 0));
    return *value != NULL;
}

enum quench_status quench_store_recall(struct quench_store *store, const char *key, char **value,
                                       struct quench_error *error)
{
    *value = NULL;
    return database_read(store, "SELECT value FROM memos WHERE key = ?", VALUES(TEXT(key)),
                         read_memo, value, error);
}
