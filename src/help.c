#include "src/help.h"

#include <string.h>

#include "src/options.h"
#include "src/text.h"

enum { HELP_COLUMN = 30 };

static void print_entry(const char *term, const char *meaning)
{
    if (strlen(term) + 4 > HELP_COLUMN)
        printf("  %s\n%*s", term, HELP_COLUMN, "");
    else
        printf("  %-*s", HELP_COLUMN - 2, term);
    text_wrapped(HELP_COLUMN, meaning);
}

static const char *choice_at(const char *key, int index)
{
    return strcmp(key, "recipe") == 0 ? quench_preset_at(index) : quench_option_choice(key, index);
}

struct listing {
    const char *section; /* of the last option */
    const struct quench_recipe *defaults;
};

static const char *default_of(const struct listing *listing, const struct cli_option *option)
{
    if (!listing->defaults || !option->value_name || strcmp(listing->section, "Recipe") != 0)
        return NULL;
    for (int i = 0; quench_option_at(i); i++)
        if (strcmp(quench_option_at(i)->key, option->key) == 0)
            return quench_recipe_get(listing->defaults, option->key);
    return NULL;
}

static void print_option(void *context, const char *section, const struct cli_option *option)
{
    struct listing *listing = context;
    if (strcmp(listing->section, section) != 0)
        text_heading("%s", section);
    listing->section = section;
    struct line term = {0}, meaning = {0};
    if (option_letter(option->key))
        line_add(&term, "-%c, ", option_letter(option->key));
    line_add(&term, "--%s", option->key);
    if (option->value_name)
        line_add(&term, " %s", option->value_name);
    if (option->means)
        line_add(&meaning, "as --%s", option->means);
    if (option->help)
        line_add(&meaning, "%s", option->help);
    if (default_of(listing, option))
        line_add(&meaning, " (default: %s)", default_of(listing, option));
    for (int i = 0; choice_at(option->key, i); i++)
        line_add(&meaning, "%s%s%s", i ? ", " : " [", choice_at(option->key, i),
                 choice_at(option->key, i + 1) ? "" : "]");
    print_entry(term.text, meaning.text);
}

static void print_commands(void)
{
    text_heading("Commands");
    for (int i = 0; commands[i]; i++) {
        struct line term = {0};
        line_add(&term, "%s %s", commands[i]->name, commands[i]->operands);
        if (*commands[i]->name)
            print_entry(term.text, commands[i]->summary);
    }
}

void help_print(const struct command *command)
{
    bool is_program = !*command->name;
    printf("usage: quench %s%s%s%s[options]\n", command->name, is_program ? "" : " ",
           command->operands, *command->operands ? " " : "");
    if (is_program)
        puts("       quench COMMAND [arguments] [options]");
    putchar('\n');
    text_wrapped(0, command->details ? command->details : command->summary);
    if (is_program)
        print_commands();
    struct quench_recipe *defaults = quench_recipe_new();
    options_visit(command, print_option, &(struct listing){"", defaults});
    quench_recipe_free(defaults);
    if (is_program) {
        putchar('\n');
        text_wrapped(0, "`quench COMMAND --help` says more. Exit codes: 0 done, 1 failed, 2 bad "
                        "usage or input, 3 does not fit, 4 stopped and resumable.");
    }
}
