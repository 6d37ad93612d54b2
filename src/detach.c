/* Starts `quench resume` in a session of its own, and sees that it gets going. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "src/json.h"
#include "src/launch.h"
#include "src/progress.h"
#include "src/text.h"

enum { MOST_OTHER_ARGUMENTS = 12, POLL_MILLISECONDS = 10, MOST_POLLS = 500 };

struct arguments {
    char **words;
    int count;
    bool failed;
};

PRINTF_LIKE(2, 3) static void add(struct arguments *arguments, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    if (vasprintf(&arguments->words[arguments->count], format, values) < 0)
        arguments->failed = true;
    else
        arguments->count++;
    va_end(values);
}

static void add_resources(struct arguments *arguments, const struct quench_resources *resources)
{
    if (resources->device)
        add(arguments, "--device=%s", resources->device);
    if (resources->max_ram)
        add(arguments, "--max-ram=%" PRId64, resources->max_ram);
    if (resources->max_vram)
        add(arguments, "--max-vram=%" PRId64, resources->max_vram);
    if (resources->threads)
        add(arguments, "--threads=%d", resources->threads);
    if (resources->scratch)
        add(arguments, "--scratch=%s", resources->scratch);
    if (resources->no_reuse)
        add(arguments, "--no-reuse");
}

/* Returns an errno. The child holds on to nothing of the caller's but `stderr_file`. */
static int spawn_self(char **words, int stderr_file, pid_t *child)
{
    /* By its real name where that still exists, so that the process is listed as quench. */
    char path[PATH_MAX];
    const char *program = realpath("/proc/self/exe", path) ? path : "/proc/self/exe";
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t files;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, stderr_file, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
#if defined __GLIBC__ && __GLIBC_MINOR__ >= 34
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
#endif
    int problem = posix_spawn(child, program, &files, &attributes, words, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return problem;
}

static enum quench_status start(struct call *call, const int64_t *runs, int count,
                                const struct quench_resources *resources, int stderr_file,
                                pid_t *child)
{
    struct arguments arguments = {.words =
                                      calloc((size_t)count + MOST_OTHER_ARGUMENTS, sizeof(char *))};
    if (!arguments.words)
        return FAIL_MEMORY(call);
    add(&arguments, "quench");
    add(&arguments, "resume");
    for (int i = 0; i < count; i++)
        add(&arguments, "%" PRId64, runs[i]);
    add(&arguments, "--quiet");
    add(&arguments, "--db=%s", quench_store_path(call->store));
    if (resources)
        add_resources(&arguments, resources);
    int problem = arguments.failed ? ENOMEM : spawn_self(arguments.words, stderr_file, child);
    for (int i = 0; i < arguments.count; i++)
        free(arguments.words[i]);
    free(arguments.words);
    if (problem)
        return FAIL(call, QUENCH_FAILED,
                    "cannot start a background process (%s): `quench resume %" PRId64 "` runs here",
                    strerror(problem), runs[0]);
    return QUENCH_OK;
}

/* The child ended at once: its outcome becomes this process's. */
static enum quench_status take_outcome(struct call *call, int outcome, int stderr_file)
{
    if (WIFEXITED(outcome) && WEXITSTATUS(outcome) == 0)
        return QUENCH_OK;
    struct line output = {0};
    off_t end = lseek(stderr_file, 0, SEEK_END), most = sizeof output.text - 1;
    bool was_read = pread(stderr_file, output.text, (size_t)most, end > most ? end - most : 0) > 0;
    const char *message = was_read ? strstr(output.text, ERROR_PREFIX) : NULL;
    if (!message || !WIFEXITED(outcome) || WEXITSTATUS(outcome) > QUENCH_STOPPED)
        return FAIL(call, QUENCH_FAILED, "the background process died: try without --detach");
    message += strlen(ERROR_PREFIX);
    return FAIL(call, (enum quench_status)WEXITSTATUS(outcome), "%.*s", (int)strcspn(message, "\n"),
                message);
}

/* A run that is still starting may yet be refused. */
static bool any_is_under_way(const struct quench_run_list *list, const int64_t *runs, int count)
{
    for (int i = 0; i < list->count; i++)
        for (int j = 0; j < count; j++)
            if (list->runs[i].id == runs[j] && list->runs[i].status == QUENCH_RUN_RUNNING &&
                strcmp(list->runs[i].phase, "starting") != 0)
                return true;
    return false;
}

/* So that a `quench pause` on the next line finds the run live, and a refusal is not lost. */
static enum quench_status await_start(struct call *call, const int64_t *runs, int count,
                                      pid_t child, int stderr_file)
{
    for (int polls = 0; polls < MOST_POLLS; polls++) {
        int outcome;
        bool ended = waitpid(child, &outcome, WNOHANG) == child;
        TRY(call_list_runs(call));
        if (ended)
            return take_outcome(call, outcome, stderr_file);
        if (any_is_under_way(call->runs, runs, count))
            break;
        poll(NULL, 0, POLL_MILLISECONDS);
    }
    return QUENCH_OK;
}

static enum quench_status report(struct call *call, const int64_t *runs, int count, pid_t child)
{
    progress_say("going on in the background: `quench show %" PRId64 "` follows it, "
                 "`quench pause %" PRId64 "` stops it",
                 runs[0], runs[0]);
    json_t *all = json_array();
    for (int i = 0; i < count; i++) {
        const struct quench_run *run;
        bool found = call_reload_run(call, runs[i], &run) == QUENCH_OK;
        json_append(&all, json_pack("{sI ss? si}", "id", (json_int_t)runs[i], "status",
                                    found ? quench_run_status_name(run->status) : NULL, "pid",
                                    (int)child));
        if (!call->json)
            printf("%" PRId64 "\n", runs[i]);
    }
    enum quench_status status =
        call->json ? json_report(call, json_incref(count > 1 ? all : json_array_get(all, 0)))
                   : QUENCH_OK;
    json_decref(all);
    return status;
}

enum quench_status launch_detached(struct call *call, const int64_t *runs, int count,
                                   const struct quench_resources *resources)
{
    for (int i = 0; i < count; i++) {
        const struct quench_run *run;
        TRY(call_reload_run(call, runs[i], &run));
        if (run->status == QUENCH_RUN_RUNNING)
            return FAIL_USAGE(
                call, "run %" PRId64 " is running already: `quench pause %" PRId64 "` stops it",
                runs[i], runs[i]);
    }
    quench_cards_let_go(); /* one in exclusive mode would not admit the child */
    /* The child's standard error: a file without a name, read only if it fails at once. */
    int stderr_file = memfd_create("quench-errors", MFD_CLOEXEC);
    if (stderr_file < 0)
        return FAIL(call, QUENCH_FAILED, "cannot detach (%s): try without --detach",
                    strerror(errno));
    pid_t child = 0;
    enum quench_status status = start(call, runs, count, resources, stderr_file, &child);
    if (status == QUENCH_OK)
        status = await_start(call, runs, count, child, stderr_file);
    close(stderr_file);
    return status == QUENCH_OK ? report(call, runs, count, child) : status;
}
