/* Runs the checks on a card, and remembers which cards have passed. */
#include "kernels/selftest/selftest.h"

#include <string.h>
#include <sys/stat.h>

#include "engine/base/file.h"
#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "kernels/selftest/harness.h"

#define CHECK_ROW(name) {#name, check_##name},

/* The first mismatch ends the self-test, since later checks rely on earlier operations. */
static const struct check {
    const char *operation;
    void (*run)(struct selftest *test);
} checks[] = {CHECK_ROW(transfers) CARD_OPERATIONS(CHECK_ROW) CHECK_ROW(quantize_batch)};

static enum quench_status compare(struct selftest *cpu, struct selftest *card,
                                  const struct check *check, struct quench_error *error)
{
    struct record record = {0};
    enum quench_status status = selftest_run(cpu, check->run, &record);
    if (status == QUENCH_OK)
        status = selftest_run(card, check->run, &record);
    free(record.values);
    TRY(status);
    if (cpu->mismatch[0])
        return FAIL(error, QUENCH_FAILED,
                    "the CPU fails the check of '%s' (%s): this is a bug in quench",
                    check->operation, cpu->mismatch);
    if (card->mismatch[0])
        return FAIL(error, QUENCH_FAILED,
                    "%s is refused: its '%s' gives wrong results (%s). Use another card, or "
                    "--device cpu",
                    card->device->name, check->operation, card->mismatch);
    return QUENCH_OK;
}

static enum quench_status run_checks(const struct backend *backend, int number, bool large,
                                     int *cases, struct quench_error *error)
{
    struct selftest card, cpu = {0};
    enum quench_status status = selftest_open(&card, backend, number, large, error);
    if (status == QUENCH_OK)
        status = selftest_open(&cpu, &cpu_backend, 0, large, error);
    for (int i = 0; i < COUNT_OF(checks) && status == QUENCH_OK; i++)
        status = compare(&cpu, &card, &checks[i], error);
    *cases = card.cases;
    selftest_close(&cpu);
    selftest_close(&card);
    memory_trim();
    return status;
}

/* The file that exists if this card has passed with this driver and build; NULL if none can. */
static char *pass_record_path(const struct card_description *card)
{
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool own_folder = caches && caches[0] == '/';
    struct stat program;
    if (!(own_folder || (home && *home)) || stat("/proc/self/exe", &program) != 0)
        return NULL;
    uint64_t hash = hash_string(hash_string(0, card->name), card->identity);
    hash = hash_number(hash, (uint64_t)program.st_size);
    hash = hash_bytes(hash, &program.st_mtim, sizeof program.st_mtim);
    return string_format("%s%s/quench/proven/%016llx", own_folder ? caches : home,
                         own_folder ? "" : "/.cache", (unsigned long long)hash);
}

/* Where nothing can be written, the card is merely checked every time. */
static void remember(const char *path, const struct card_description *card, bool passed)
{
    struct quench_error ignored;
    char *folder = path_parent(path), *text = string_format("%s %s\n", card->name, card->identity);
    if (!passed)
        (void)path_remove(path, &ignored);
    else if (folder && text && path_make_folders(folder, &ignored) == QUENCH_OK)
        (void)file_save(path, text, (int64_t)strlen(text), &ignored);
    free(folder);
    free(text);
}

static enum quench_status check_once(const struct backend *backend, int number, bool again,
                                     bool large, int *cases, struct quench_error *error)
{
    struct card_description card;
    TRY(backend->describe_card(number, &card, error));
    char *path = pass_record_path(&card);
    enum quench_status status = QUENCH_OK;
    if (again || !path || !path_exists(path)) {
        status = run_checks(backend, number, large, cases, error);
        /* A card that is short of memory has not failed. */
        if (path && status != QUENCH_STOPPED)
            remember(path, &card, status == QUENCH_OK);
    }
    free(path);
    return status;
}

enum quench_status selftest_require(const struct backend *backend, int card,
                                    struct quench_error *error)
{
    int cases;
    return backend->describe_card ? check_once(backend, card, false, false, &cases, error)
                                  : QUENCH_OK;
}

enum quench_status selftest_repeat(const struct backend *backend, int card, bool large, int *cases,
                                   struct quench_error *error)
{
    return check_once(backend, card, true, large, cases, error);
}
