#include "ui/workbench.h"

#include <unistd.h>

#include "src/settings.h"

static enum quench_status workbench(struct call *call)
{
    const char *recipe = call_value(call, "recipe");
    struct workbench_options options = {
        .model = call->operand_count ? call->operands[0] : NULL,
        .recipe_path = recipe && quench_is_recipe_file(recipe) ? recipe : NULL,
        .output = call_value(call, "output"),
        .database = call_value(call, "db"),
        .mouse = !call_value(call, "mouse") || call_switch(call, "mouse"),
        .read_only = call_switch(call, "read-only"),
    };
    TRY(settings_recipe(call));
    TRY(settings_resources(call, &options.resources));
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        return FAIL_USAGE(call, "the workbench needs a terminal; without one use `quench plan "
                                "MODEL` or `quench run MODEL -o OUT`, and see `quench --help`");
    options.recipe = call->recipe;
    return workbench_run(&options, &call->error);
}

const struct command workbench_command = {
    .name = "",
    .operands = "[MODEL]",
    .summary = "open the workbench",
    .details =
        "Quantizes large language models within the memory you have. Without a command it "
        "opens the workbench. MODEL is a folder, a GGUF file or a hub id; RUN is a run's number.",
    .most_operands = 1,
    .groups = TAKES_RECIPE | TAKES_RESOURCES | TAKES_DATABASE,
    .options =
        (const struct cli_option[]){
            {"output", "OUT", "where the workbench's first run writes", NULL},
            {"mouse", NULL, "use the mouse (the default); --no-mouse leaves it to the terminal",
             NULL},
            {"read-only", NULL, "look and plan, but change no file and no run", NULL},
            {0},
        },
    .run = workbench,
};
