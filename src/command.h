/* A command, and one call of it. */
#ifndef QUENCH_SRC_COMMAND_H
#define QUENCH_SRC_COMMAND_H

#include <jansson.h>

#include "engine/quench.h"

#define PRINTF_LIKE(format_at, values_at) __attribute__((format(printf, format_at, values_at)))
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Returns from the calling function unless the call succeeds. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        enum quench_status try_status = (call);                                                    \
        if (try_status != QUENCH_OK)                                                               \
            return try_status;                                                                     \
    } while (0)

struct cli_option {
    const char *key;        /* without the dashes; NULL ends a list */
    const char *value_name; /* NULL for a switch; ending in "..." if several values may follow */
    const char *help;
    const char *means; /* the key that this is another name for, or NULL */
};

/* Options that several commands share. */
enum option_group {
    TAKES_RECIPE = 1 << 0,
    TAKES_RESOURCES = 1 << 1,
    TAKES_DATABASE = 1 << 2,
    TAKES_QUIET = 1 << 3,
    TAKES_JSON = 1 << 4,
    TAKES_ALIASES = 1 << 5,
    TAKES_RANKS = 1 << 6, /* no options: under mpirun or srun it works as a team */
    TAKES_PROFILE = 1 << 7,
};

struct call;

struct command {
    const char *name;     /* "" for the workbench */
    const char *operands; /* as the usage line shows them */
    const char *summary;
    const char *details; /* lines for --help, or NULL */
    int least_operands, most_operands;
    unsigned groups;
    const struct cli_option *options; /* its own, or NULL */
    enum quench_status (*run)(struct call *call);
};

/* In the order of --help, ending with NULL. */
extern const struct command *const commands[];

extern const struct command workbench_command, inspect_command, plan_command, map_command,
    probe_command, fit_command, run_command, resume_command, pause_command, cancel_command,
    runs_command, show_command, label_command, delete_command, compare_command, eval_command,
    ladder_command, card_command, verify_command, diff_command, imatrix_command, recipe_command,
    collect_command, tokenize_command, sample_model_command, doctor_command;

struct setting {
    const char *key, *value; /* a switch's value is "true" or "false" */
};

struct call {
    const struct command *command;
    const char **operands;
    struct setting *settings; /* in the order given */
    int operand_count, setting_count;
    bool json;
    bool reported; /* standard output has its JSON value already */
    struct quench_error error;
    json_t *error_details; /* more members for {"error": ...}, or NULL */

    /* What a command opens here is closed when it returns. */
    struct quench_store *store;
    struct quench_model *model;
    struct quench_recipe *recipe;
    struct quench_plan *plan;
    struct quench_probe *probe;
    struct quench_run_list *runs;
    char *list;
};

void call_set_error(struct call *call, enum quench_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);
#define FAIL(call, status, ...) (call_set_error(call, status, __VA_ARGS__), status)
#define FAIL_USAGE(call, ...) FAIL(call, QUENCH_BAD_INPUT, __VA_ARGS__)
#define FAIL_MEMORY(call) FAIL(call, QUENCH_FAILED, "out of memory: free some and try again")

/* The last value given, or NULL. */
const char *call_value(const struct call *call, const char *key);
/* Every value given, one on each line, or NULL. It lasts until the next call. */
enum quench_status call_list(struct call *call, const char *key, const char **list);
bool call_switch(const struct call *call, const char *key);
/* These two leave the result alone if the option is absent. */
enum quench_status call_number(struct call *call, const char *key, int64_t least, int64_t most,
                               int64_t *number);
enum quench_status call_size(struct call *call, const char *key, int64_t *bytes);

/* Opens call->store, if it is not open. */
enum quench_status call_open_store(struct call *call);
/* Reads call->runs afresh, which ends the life of the runs that were found before. */
enum quench_status call_list_runs(struct call *call);
/* The run that an operand names, as call->runs has it. */
enum quench_status call_find_run(struct call *call, const char *word,
                                 const struct quench_run **run);
/* The run as it is now. */
enum quench_status call_reload_run(struct call *call, int64_t id, const struct quench_run **run);
/* Opens call->model, showing the progress of a download. */
enum quench_status call_open_model(struct call *call, const char *source, enum quench_fetch fetch);
/* Frees the plan, the model and the recipe. */
void call_drop_model(struct call *call);
void call_close(struct call *call);

bool is_integer(const char *word);

#endif
