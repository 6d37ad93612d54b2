/* Runs the checks on a card, and remembers which cards have passed. */
#include "kernels/selftest/selftest.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/base/file.h"
#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/base/system.h"
#include "kernels/selftest/harness.h"

#define CHECK_ROW(name) {#name, check_##name},

/* Later checks rely on earlier operations, so the first mismatch is the one to name. */
static const struct check {
    const char *operation;
    void (*run)(struct selftest *test);
} checks[] = {CHECK_ROW(transfers) CARD_OPERATIONS(CHECK_ROW) CHECK_ROW(factor_batch)
                  CHECK_ROW(quantize_batch)};

_Static_assert(COUNT_OF(checks) <= QUENCH_MOST_OPERATIONS, "a report holds every check");

static enum quench_status compare(struct selftest *cpu, struct selftest *card,
                                  const struct check *check, struct quench_error *error)
{
    struct record record = {0};
    card->cases = cpu->cases;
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

static enum quench_status report_check(struct selftest *cpu, struct selftest *card,
                                       struct quench_card *report, struct quench_error *error)
{
    const struct check *check = &checks[report->check_count];
    enum quench_status status = compare(cpu, card, check, error);
    struct quench_operation_check *row = &report->checks[report->check_count++];
    *row = (struct quench_operation_check){check->operation, cpu->cases - report->cases,
                                           .tolerance_used = card->tolerance_used};
    report->cases = cpu->cases;
    if (status != QUENCH_OK)
        snprintf(row->problem, sizeof row->problem, "%.255s",
                 card->status == QUENCH_OK && card->mismatch[0] ? card->mismatch : error->message);
    return status;
}

/* A card that has failed a call does nothing more, until it is opened anew. */
static bool can_go_on(struct selftest *card, int number)
{
    if (card->status != QUENCH_FAILED)
        return card->status == QUENCH_OK;
    struct selftest failed = *card;
    selftest_close(&failed);
    if (failed.backend->let_go)
        failed.backend->let_go(number);
    return selftest_open(card, failed.backend, number, failed.large, failed.error) == QUENCH_OK;
}

static enum quench_status run_checks(const struct backend *backend, int number,
                                     enum selftest_depth depth, struct quench_card *report,
                                     struct quench_error *error)
{
    struct selftest card, cpu = {0};
    struct quench_error latest;
    bool large = depth == SELFTEST_THOROUGH;
    enum quench_status status = selftest_open(&card, backend, number, large, error);
    if (status == QUENCH_OK)
        status = selftest_open(&cpu, &cpu_backend, 0, large, error);
    card.error = cpu.error = &latest;
    for (bool going = status == QUENCH_OK; going && report->check_count < COUNT_OF(checks);) {
        enum quench_status own = report_check(&cpu, &card, report, &latest);
        if (own == QUENCH_OK)
            continue;
        if (status == QUENCH_OK)
            *error = latest;
        status = error->status;
        going = depth != SELFTEST_QUICK && cpu.status == QUENCH_OK && can_go_on(&card, number);
    }
    struct device_speed speed = {0};
    if (status == QUENCH_OK)
        status = selftest_time(backend, card.device, &speed, error);
    report->product_flops = speed.product_flops;
    report->solver_flops = speed.solver_flops;
    selftest_close(&cpu);
    selftest_close(&card);
    memory_trim();
    return status;
}

/* The file that exists if this card has passed with this software and build; NULL if none can. */
static char *pass_record_path(const struct card_description *card)
{
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool own_folder = caches && caches[0] == '/';
    struct stat program;
    if (!(own_folder || (home && *home)) || stat("/proc/self/exe", &program) != 0)
        return NULL;
    uint64_t hash = hash_string(hash_string(card->software, card->name), card->uuid);
    hash = hash_number(hash, (uint64_t)program.st_size);
    hash = hash_bytes(hash, &program.st_mtim, sizeof program.st_mtim);
    return string_format("%s%s/quench/proven/%016llx", own_folder ? caches : home,
                         own_folder ? "" : "/.cache", (unsigned long long)hash);
}

/* A pass has a speed. Where nothing can be written, the card is merely checked every time. */
static void remember(const struct card_description *card, const struct device_speed *speed)
{
    struct quench_error ignored;
    char *path = pass_record_path(card), *folder = path ? path_parent(path) : NULL;
    char *text = speed ? string_format("%.6g %.6g %s %s\n", speed->product_flops,
                                       speed->solver_flops, card->uuid, card->name)
                       : NULL;
    if (path && !speed)
        (void)path_remove(path, &ignored);
    else if (folder && text && path_make_folders(folder, &ignored) == QUENCH_OK)
        (void)file_save(path, text, (int64_t)strlen(text), &ignored);
    free(path);
    free(folder);
    free(text);
}

bool selftest_recall(const struct card_description *card, struct device_speed *speed)
{
    char *path = pass_record_path(card), *text = NULL, *rest;
    double product = 0, solver = 0;
    if (path &&
        file_load(path, KIB, &text, &(int64_t){0}, &(struct quench_error){0}) == QUENCH_OK) {
        product = strtod(text, &rest);
        solver = strtod(rest, NULL);
        free(text);
    }
    free(path);
    bool passed = product > 0 && solver > 0;
    speed->product_flops = passed ? product : 0;
    speed->solver_flops = passed ? solver : 0;
    return passed;
}

enum quench_status selftest_repeat(const struct backend *backend, int card,
                                   enum selftest_depth depth, struct quench_card *report,
                                   struct quench_error *error)
{
    struct card_description about;
    TRY(backend->describe_card(card, &about, error));
    enum quench_status status = run_checks(backend, card, depth, report, error);
    struct device_speed speed = {.product_flops = report->product_flops,
                                 .solver_flops = report->solver_flops};
    /* A card that is short of memory has not failed. */
    if (status != QUENCH_STOPPED)
        remember(&about, status == QUENCH_OK ? &speed : NULL);
    return status;
}

enum quench_status selftest_require(const struct backend *backend, int card,
                                    struct quench_error *error)
{
    struct card_description about;
    if (!backend->describe_card || system_variable(SELFTEST_WAIVER))
        return QUENCH_OK;
    TRY(backend->describe_card(card, &about, error));
    if (selftest_recall(&about, &(struct device_speed){0}))
        return QUENCH_OK;
    return selftest_repeat(backend, card, SELFTEST_QUICK, &(struct quench_card){0}, error);
}

enum quench_status selftest_retime(const struct backend *backend, int card,
                                   struct device_speed *speed, struct quench_error *error)
{
    struct card_description about;
    struct device *device;
    struct device_speed before;
    TRY(backend->describe_card(card, &about, error));
    TRY(backend->open(card, 1, &device, error));
    enum quench_status status = selftest_time(backend, device, speed, error);
    device->close(device);
    if (status == QUENCH_OK && selftest_recall(&about, &before) &&
        speed->product_flops > before.product_flops)
        remember(&about, speed);
    return status;
}
