/* Finds the command, runs it, and reports its failure. */
#include "src/cli.h"

#include <errno.h>
#include <string.h>

#include "src/help.h"
#include "src/json.h"
#include "src/launch.h"
#include "src/options.h"
#include "src/profile_report.h"
#include "src/progress.h"
#include "src/text.h"

const struct command *const commands[] = {
    &workbench_command,    &inspect_command, &plan_command,
    &map_command,          &probe_command,   &fit_command,
    &run_command,          &ladder_command,  &resume_command,
    &pause_command,        &cancel_command,  &runs_command,
    &show_command,         &label_command,   &delete_command,
    &compare_command,      &eval_command,    &card_command,
    &verify_command,       &diff_command,    &imatrix_command,
    &recipe_command,       &collect_command, &tokenize_command,
    &sample_model_command, &doctor_command,  NULL,
};

static enum quench_status check_operands(struct call *call)
{
    const struct command *command = call->command;
    if (call->operand_count < command->least_operands)
        return FAIL_USAGE(call, "too few arguments; the usage is: quench %s %s", command->name,
                          command->operands);
    if (call->operand_count > command->most_operands)
        return FAIL_USAGE(call, "unexpected argument '%s'; the usage is: quench %s%s%s",
                          call->operands[command->most_operands], command->name,
                          *command->name && *command->operands ? " " : "", command->operands);
    return QUENCH_OK;
}

static enum quench_status print_version(struct call *call)
{
    if (call->json)
        return json_report(call, json_pack("{ss}", "version", PACKAGE_VERSION));
    puts("quench " PACKAGE_VERSION);
    return QUENCH_OK;
}

static enum quench_status dispatch(struct call *call, int argc, char **argv)
{
    enum quench_status parsed = options_parse(call, argc, argv);
    if (!call->command)
        return parsed;
    if (call->command->groups & TAKES_RANKS) {
        int rank;
        enum quench_status joined = quench_ranks_join(&rank, &call->error);
        if (rank > 0)
            return joined == QUENCH_OK ? launch_follower(call) : QUENCH_OK;
        TRY(joined);
    }
    TRY(parsed);
    if (call_switch(call, "help")) {
        help_print(call->command);
        return QUENCH_OK;
    }
    if (call_switch(call, "version"))
        return print_version(call);
    TRY(check_operands(call));
    progress_set_quiet(call_switch(call, "quiet"));
    TRY(profile_start(call));
    enum quench_status status = call->command->run(call);
    /* Work that was stopped has a profile too. */
    enum quench_status printed = call->json ? QUENCH_OK : profile_print(call);
    return status == QUENCH_OK ? printed : status;
}

static void report_failure(struct call *call)
{
    fflush(stdout);
    progress_clear();
    fprintf(stderr, ERROR_PREFIX "%s\n", SAFE(call->error.message));
    if (call->json && !call->reported) {
        json_t *object = json_object();
        json_add(&object, "error", json_text(call->error.message));
        json_object_update(object, call->error_details);
        profile_add(call, &object);
        json_report(call, object);
    }
}

int cli_main(int argc, char **argv)
{
    struct call call = {0};
    text_start();
    enum quench_status status = dispatch(&call, argc, argv);
    if (status == QUENCH_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = FAIL(&call, QUENCH_FAILED, "cannot write to standard output: %s", strerror(errno));
    if (status != QUENCH_OK)
        report_failure(&call);
    call_close(&call);
    fflush(stdout);
    quench_cards_let_go();
    quench_ranks_leave();
    return (int)status;
}
