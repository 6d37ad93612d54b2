#include "src/options.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct cli_option recipe_source_options[] = {
    {"recipe", "FILE",
     "a YAML recipe, quench's or llm-compressor's; a quantized checkpoint to imitate; or a preset. "
     "Other options override it",
     NULL},
    {0},
};

static const struct cli_option rule_options[] = {
    {"ignore", "PATTERN", "leave these modules as they are: a name, a glob or re:REGEX", NULL},
    {"set", "PATTERN=SCHEME", "give these modules a scheme; the first match wins", NULL},
    {"optional-ignore", "PATTERN", "as --ignore, but it may match nothing", NULL},
    {"optional-set", "PATTERN=SCHEME", "as --set, but it may match nothing", NULL},
    {"tensor-type", "REGEX=TYPE", "as llama-quantize's: a type for these GGUF tensors", NULL},
    {"tensor-type-file", "FILE", "several of those, separated by white space", NULL},
    {"custom-q", "RULES|FILE", "as ik_llama.cpp's: REGEX=TYPE,REGEX=TYPE, or a file of them", NULL},
    {0},
};

static const struct cli_option resource_options[] = {
    {"device", "DEVICE",
     "cards such as cuda:0,cuda:1, or a kind; auto, the default, is the cards that help, else the "
     "CPU "
     "[auto, cpu, cuda]",
     NULL},
    {"max-ram", "SIZE", "for the whole process, such as 4G (default: 90% of what is free)", NULL},
    {"max-vram", "SIZE", "for each card (default: what is free)", NULL},
    {"threads", "N", "the most to use (default: one for each core)", NULL},
    {"scratch", "DIR", "where activations spill (default: beside the output)", NULL},
    {"no-reuse", NULL, "copy no layers from earlier runs, and use no stored probe", NULL},
    {0},
};

static const struct cli_option database_options[] = {
    {"db", "FILE", "the run database (default: $QUENCH_DB, then $XDG_DATA_HOME/quench/runs.db)",
     NULL},
    {0},
};

static const struct cli_option quiet_options[] = {{"quiet", NULL, "show no progress", NULL}, {0}};

static const struct cli_option profile_options[] = {
    {"profile", NULL, "report the time of each operation on each device", NULL},
    {0},
};

static const struct cli_option json_options[] = {
    {"json", NULL, "print one JSON value and nothing else", NULL},
    {0},
};

static const struct cli_option universal_options[] = {
    {"help", NULL, "show this help", NULL},
    {"version", NULL, "show the version", NULL},
    {0},
};

static const struct {
    char letter;
    const char *key;
} letters[] = {{'o', "output"}, {'q', "quiet"}, {'h', "help"}, {'V', "version"}};

char option_letter(const char *key)
{
    for (int i = 0; i < COUNT_OF(letters); i++)
        if (strcmp(letters[i].key, key) == 0)
            return letters[i].letter;
    return 0;
}

static void visit_list(bool taken, const char *section, const struct cli_option *options,
                       option_visitor *visit, void *context)
{
    for (; taken && options && options->key; options++)
        visit(context, section, options);
}

static bool is_own(const struct command *command, const char *key)
{
    const struct cli_option *option = command->options;
    while (option && option->key && strcmp(option->key, key) != 0)
        option++;
    return option && option->key;
}

void options_visit(const struct command *command, option_visitor *visit, void *context)
{
    unsigned groups = command->groups;
    visit_list(true, "Options", command->options, visit, context);
    visit_list(groups & TAKES_DATABASE, "Options", database_options, visit, context);
    visit_list(groups & TAKES_JSON, "Options", json_options, visit, context);
    visit_list(groups & TAKES_QUIET, "Options", quiet_options, visit, context);
    visit_list(groups & TAKES_PROFILE, "Options", profile_options, visit, context);
    visit_list(true, "Options", universal_options, visit, context);
    visit_list(groups & TAKES_RECIPE, "Recipe", recipe_source_options, visit, context);
    for (int i = 0; (groups & TAKES_RECIPE) && quench_option_at(i); i++) {
        const struct quench_option *option = quench_option_at(i);
        if (!is_own(command, option->key))
            visit(context, "Recipe",
                  &(struct cli_option){option->key, option->value_name, option->help, NULL});
    }
    visit_list(groups & TAKES_RECIPE, "Recipe", rule_options, visit, context);
    visit_list(groups & TAKES_RESOURCES, "Resources", resource_options, visit, context);
    visit_list(groups & TAKES_ALIASES, "As in ktransformers' convert_gpu_weights.py", alias_options,
               visit, context);
}

/* One word that starts with a dash, and what the search for it has found. */
struct lookup {
    char key[64];
    const char *value; /* after "=", or NULL */
    struct cli_option found;
    bool negated; /* a switch, as --no-KEY */
    const char *nearest;
    int nearness;
};

static void match_option(void *context, const char *section, const struct cli_option *option)
{
    (void)section;
    struct lookup *lookup = context;
    bool negated = !option->value_name && strncmp(lookup->key, "no-", 3) == 0 &&
                   strcmp(lookup->key + 3, option->key) == 0;
    if (negated || strcmp(lookup->key, option->key) == 0) {
        lookup->found = *option;
        lookup->negated = negated;
    } else if (quench_is_nearer(lookup->key, option->key, &lookup->nearness)) {
        lookup->nearest = option->key;
    }
}

static struct lookup look_up(const struct command *command, const char *word)
{
    struct lookup lookup = {0};
    const char *key = word + 1 + (word[1] == '-');
    size_t length = strcspn(key, "=");
    lookup.value = key[length] ? key + length + 1 : NULL;
    snprintf(lookup.key, sizeof lookup.key, "%.*s", (int)length, key);
    for (int i = 0; i < COUNT_OF(letters); i++)
        if (key == word + 1 && length == 1 && *key == letters[i].letter)
            snprintf(lookup.key, sizeof lookup.key, "%s", letters[i].key);
    options_visit(command, match_option, &lookup);
    return lookup;
}

static bool is_option(const char *word)
{
    return word[0] == '-' && word[1];
}

static bool takes_next_word(const char *word)
{
    for (int i = 0; commands[i]; i++) {
        struct lookup lookup = look_up(commands[i], word);
        if (lookup.found.key)
            return lookup.found.value_name && !lookup.value;
    }
    return false;
}

static const struct command *command_named(const char *name)
{
    for (int i = 0; *name && commands[i]; i++)
        if (strcmp(commands[i]->name, name) == 0)
            return commands[i];
    return NULL;
}

/* A word that names no command is the workbench's MODEL, unless it looks like a typo. */
static enum quench_status check_not_misspelt(struct call *call, const char *word, bool alone)
{
    if (strchr(word, '/') || access(word, F_OK) == 0)
        return QUENCH_OK;
    const char *nearest = NULL;
    for (int i = 0, nearness = 0; commands[i]; i++)
        if (*commands[i]->name && quench_is_nearer(word, commands[i]->name, &nearness))
            nearest = commands[i]->name;
    if (nearest)
        return FAIL_USAGE(call, "'%s' is no command and no folder; did you mean '%s'?", word,
                          nearest);
    if (!alone)
        return FAIL_USAGE(call, "'%s' is no command: `quench --help` lists them", word);
    return QUENCH_OK;
}

/* The command is the first word that is no option or value. *at is its index, or 0. */
static enum quench_status find_command(struct call *call, int argc, char **argv, int *at)
{
    int i = 1;
    while (i < argc && is_option(argv[i]) && strcmp(argv[i], "--") != 0)
        i += 1 + takes_next_word(argv[i]);
    call->command = &workbench_command;
    *at = 0;
    if (i >= argc || is_option(argv[i]))
        return QUENCH_OK;
    const struct command *named = command_named(argv[i]);
    if (!named)
        return check_not_misspelt(call, argv[i], i + 1 == argc || is_option(argv[i + 1]));
    call->command = named;
    *at = i;
    return QUENCH_OK;
}

static enum quench_status refuse_option(struct call *call, const char *word,
                                        const struct lookup *lookup)
{
    const char *name = call->command->name, *space = *name ? " " : "";
    for (int i = 0; commands[i]; i++)
        if (look_up(commands[i], word).found.key)
            return FAIL_USAGE(call, "`quench%s%s` does not take --%s: see `quench%s%s --help`",
                              space, name, lookup->key, space, name);
    if (lookup->nearest)
        return FAIL_USAGE(call, "unknown option %s; did you mean --%s?", word, lookup->nearest);
    return FAIL_USAGE(call, "unknown option %s: `quench%s%s --help` lists them", word, space, name);
}

static void add_setting(struct call *call, const struct cli_option *option, const char *value)
{
    call->settings[call->setting_count++] =
        (struct setting){option->means ? option->means : option->key, value};
}

static enum quench_status parse_switch(struct call *call, const struct lookup *lookup)
{
    const char *value = lookup->value ? lookup->value : "true";
    if (strcmp(value, "true") != 0 && strcmp(value, "false") != 0)
        return FAIL_USAGE(call, "--%s takes no value but true or false", lookup->key);
    bool on = (strcmp(value, "true") == 0) != lookup->negated;
    add_setting(call, &lookup->found, on ? "true" : "false");
    return QUENCH_OK;
}

/* Moves *at to the last word that the option uses. */
static enum quench_status parse_option(struct call *call, int argc, char **argv, int *at)
{
    struct lookup lookup = look_up(call->command, argv[*at]);
    const struct cli_option *option = &lookup.found;
    if (!option->key)
        return refuse_option(call, argv[*at], &lookup);
    if (!option->value_name)
        return parse_switch(call, &lookup);
    if (lookup.value) {
        add_setting(call, option, lookup.value);
    } else if (strstr(option->value_name, "...")) {
        add_setting(call, option, ""); /* so that an empty list shows */
        while (*at + 1 < argc && !is_option(argv[*at + 1]))
            add_setting(call, option, argv[++*at]);
    } else if (*at + 1 < argc && strncmp(argv[*at + 1], "--", 2) != 0) {
        add_setting(call, option, argv[++*at]);
    } else {
        return FAIL_USAGE(call, "--%s needs a value: --%s %s", option->key, option->key,
                          option->value_name);
    }
    return QUENCH_OK;
}

/* `quench help [COMMAND]` */
static enum quench_status parse_help(struct call *call, const char *topic)
{
    call->command = topic ? command_named(topic) : &workbench_command;
    if (!call->command)
        return FAIL_USAGE(call, "'%s' is no command: `quench --help` lists them", topic);
    add_setting(call, &universal_options[0], "true");
    return QUENCH_OK;
}

enum quench_status options_parse(struct call *call, int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        call->json |= strcmp(argv[i], "--json") == 0;
    call->operands = calloc((size_t)argc + 1, sizeof *call->operands);
    call->settings = calloc((size_t)argc + 1, sizeof *call->settings);
    if (!call->operands || !call->settings)
        return FAIL_MEMORY(call);
    if (argc > 1 && strcmp(argv[1], "help") == 0)
        return parse_help(call, argc > 2 ? argv[2] : NULL);
    int command_at;
    TRY(find_command(call, argc, argv, &command_at));
    bool options_ended = false;
    for (int i = 1; i < argc; i++) {
        if (!options_ended && strcmp(argv[i], "--") == 0)
            options_ended = true;
        else if (!options_ended && is_option(argv[i]))
            TRY(parse_option(call, argc, argv, &i));
        else if (i != command_at)
            call->operands[call->operand_count++] = argv[i];
    }
    if (call_value(call, "model_id"))
        call->operands[call->operand_count++] = call_value(call, "model_id");
    call->json = call_switch(call, "json");
    return QUENCH_OK;
}
