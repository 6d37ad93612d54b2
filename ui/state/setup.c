#include "ui/state/setup.h"

#include <ctype.h>
#include <inttypes.h>

enum { LARGEST_COUNT = 1 << 24 };

static const struct quench_option SETTINGS[SETTING_COUNT] = {
    {"device", "DEVICE", "auto, cpu, or cards such as cuda:0,cuda:1"},
    {"max-ram", "SIZE", "RAM for the whole process, such as 8G; by default 90% of what is free"},
    {"max-vram", "SIZE", "memory on each card, such as 24G; by default what is free"},
    {"threads", "N", "threads that compute; by default one for each core"},
    {"scratch", "DIR", "where activations spill; by default beside the output"},
    {"no-reuse", NULL, "convert every layer, even one that an earlier run has"},
    {"output", "PATH", "where the result goes; a number is added if it is taken"},
    {"base-model", "ID", "the original's hub id, for a card; by default the source's"},
    {"license", "ID", "its licence, such as apache-2.0; by default as the source's card says"},
    {"eval-text", "FILE", "held-out text for evaluation; by default the bundled one"},
    {"eval-samples", "N", "windows of that text to score"},
    {"eval-seq-len", "N", "tokens in each window"},
};

static char *exact_size(int64_t bytes)
{
    int unit = 0;
    for (; bytes && bytes % 1024 == 0 && unit < 4; unit++)
        bytes /= 1024;
    return bytes ? must_format("%" PRId64 "%.*s", bytes, unit > 0, &" KMGT"[unit]) : NULL;
}

struct setup setup_from_options(const struct workbench_options *options)
{
    const struct quench_resources *resources = &options->resources;
    struct setup setup = {
        .recipe = must(options->recipe ? quench_recipe_copy(options->recipe) : quench_recipe_new()),
        .settings[SETTING_MAX_RAM] = exact_size(resources->max_ram),
        .settings[SETTING_MAX_VRAM] = exact_size(resources->max_vram),
        .settings[SETTING_THREADS] =
            resources->threads ? must_format("%d", resources->threads) : NULL,
    };
    text_replace(&setup.settings[SETTING_DEVICE], resources->device);
    text_replace(&setup.settings[SETTING_SCRATCH], resources->scratch);
    text_replace(&setup.settings[SETTING_NO_REUSE], resources->no_reuse ? "true" : NULL);
    text_replace(&setup.settings[SETTING_OUTPUT], options->output);
    return setup;
}

struct setup setup_copy(const struct setup *setup)
{
    struct setup copy = {.recipe = must(quench_recipe_copy(setup->recipe))};
    for (int i = 0; i < SETTING_COUNT; i++)
        text_replace(&copy.settings[i], setup->settings[i]);
    return copy;
}

void setup_free(struct setup *setup)
{
    quench_recipe_free(setup->recipe);
    for (int i = 0; i < SETTING_COUNT; i++)
        free(setup->settings[i]);
    *setup = (struct setup){0};
}

const struct quench_option *setup_option_at(int index)
{
    int recipe_options = 0;
    while (quench_option_at(recipe_options))
        recipe_options++;
    if (index < recipe_options)
        return quench_option_at(index);
    return index - recipe_options < SETTING_COUNT ? &SETTINGS[index - recipe_options] : NULL;
}

static int find_setting(const char *key)
{
    for (int i = 0; i < SETTING_COUNT; i++)
        if (strcmp(SETTINGS[i].key, key) == 0)
            return i;
    return -1;
}

const char *setup_get(const struct setup *setup, const char *key)
{
    int setting = find_setting(key);
    return setting < 0 ? quench_recipe_get(setup->recipe, key) : setup->settings[setting];
}

char *setup_text_settings(const struct setup *setup)
{
    static const char *const keys[] = {"calib",   "text-column", "chat-format", "encoding",
                                       "samples", "seq-len",     "seed",        "adapter"};
    char *settings = must(strdup(""));
    for (int i = 0; i < LENGTH(keys); i++) {
        const char *value = setup_get(setup, keys[i]);
        char *shorter = settings;
        settings = must_format("%s\t%s", shorter, value ? value : "");
        free(shorter);
    }
    return settings;
}

const char *setup_scheme_hint(const struct setup *setup)
{
    return strncmp(quench_scheme_at(setup_get(setup, "format"), 0), "W", 1) == 0
               ? "any scheme, such as W4A16-g32-asym"
               : "type to narrow the list";
}

/* 0 unless the text is a count. */
static int count_in(const char *text)
{
    char *end = NULL;
    long count = text ? strtol(text, &end, 10) : 0;
    return count > 0 && count <= LARGEST_COUNT && !*end ? (int)count : 0;
}

static int64_t size_in(const char *text)
{
    int64_t bytes = 0;
    struct quench_error error;
    return text && quench_parse_size(text, &bytes, &error) == QUENCH_OK ? bytes : 0;
}

static enum quench_status check_value(const struct quench_option *option, const char *value,
                                      struct quench_error *error)
{
    int64_t bytes;
    const char *wanted = NULL;
    if (!option->value_name)
        wanted = text_has_word("true false", value) ? NULL : "true or false";
    else if (strcmp(option->value_name, "SIZE") == 0)
        return quench_parse_size(value, &bytes, error);
    else if (strcmp(option->value_name, "N") == 0 && !count_in(value))
        wanted = "a whole number above 0";
    if (!wanted)
        return QUENCH_OK;
    SET_TEXT(error->message, "%s takes %s, not '%s'", option->key, wanted, value);
    return error->status = QUENCH_BAD_INPUT;
}

enum quench_status setup_set(struct setup *setup, const char *key, const char *value,
                             struct quench_error *error)
{
    int setting = find_setting(key);
    if (setting < 0)
        return quench_recipe_set(setup->recipe, key, value, error);
    if (value && check_value(&SETTINGS[setting], value, error) != QUENCH_OK)
        return error->status;
    bool off = value && !SETTINGS[setting].value_name && strcmp(value, "false") == 0;
    text_replace(&setup->settings[setting], off ? NULL : value);
    return QUENCH_OK;
}

struct quench_resources setup_resources(const struct setup *setup)
{
    return (struct quench_resources){
        .device = setup->settings[SETTING_DEVICE],
        .max_ram = size_in(setup->settings[SETTING_MAX_RAM]),
        .max_vram = size_in(setup->settings[SETTING_MAX_VRAM]),
        .threads = count_in(setup->settings[SETTING_THREADS]),
        .scratch = setup->settings[SETTING_SCRATCH],
        .no_reuse = setup->settings[SETTING_NO_REUSE] != NULL,
    };
}

struct quench_eval_request setup_eval_request(const struct setup *setup)
{
    return (struct quench_eval_request){
        .only_missing = !setup->settings[SETTING_NO_REUSE],
        .text = setup->settings[SETTING_EVAL_TEXT],
        .samples = count_in(setup->settings[SETTING_EVAL_SAMPLES]),
        .seq_len = count_in(setup->settings[SETTING_EVAL_SEQ_LEN]),
    };
}

static void put_word(FILE *out, const char *word)
{
    bool plain = *word;
    for (const char *at = word; *at; at++)
        plain &= isalnum((unsigned char)*at) || strchr("-_./:,=+@", *at);
    fputs(plain ? "" : "'", out);
    for (; *word; word++)
        fprintf(out, "%.*s", *word == '\'' ? 4 : 1, *word == '\'' ? "'\\''" : word);
    fputs(plain ? "" : "'", out);
}

char *shell_word(const char *word)
{
    char *text = NULL;
    size_t size;
    FILE *out = must(open_memstream(&text, &size));
    put_word(out, word);
    fclose(out);
    return must(text);
}

static void put_option(FILE *out, const char *key, const char *value)
{
    if (!value)
        return;
    fprintf(out, " %s%s ", key[1] ? "--" : "-", key);
    put_word(out, value);
}

static void put_resources(FILE *out, const struct setup *setup)
{
    for (int i = 0; i < SETTING_NO_REUSE; i++)
        put_option(out, SETTINGS[i].key, setup->settings[i]);
}

char *setup_command(const struct setup *setup, const char *verb, const char *model,
                    const char *output)
{
    char *text = NULL, *arguments = must(quench_recipe_arguments(setup->recipe));
    size_t size;
    FILE *out = must(open_memstream(&text, &size));
    fprintf(out, "quench %s ", verb);
    put_word(out, model);
    put_option(out, "o", output);
    fprintf(out, "%s%s", *arguments && *arguments != ' ' ? " " : "", arguments);
    put_resources(out, setup);
    fputs(output && setup->settings[SETTING_NO_REUSE] ? " --no-reuse" : "", out);
    fclose(out);
    free(arguments);
    return must(text);
}

char *setup_eval_command(const struct setup *setup, const struct quench_eval_request *request,
                         const char *reference)
{
    char *text = NULL;
    size_t size;
    FILE *out = must(open_memstream(&text, &size));
    fputs("quench eval", out);
    for (int i = 0; i < request->output_count; i++) {
        fputc(' ', out);
        put_word(out, request->outputs[i].path);
    }
    put_option(out, "reference", reference);
    for (int i = SETTING_EVAL_TEXT; i < SETTING_COUNT; i++)
        put_option(out, SETTINGS[i].key + strlen("eval-"), setup->settings[i]);
    put_resources(out, setup);
    fclose(out);
    return must(text);
}

char *setup_ladder_command(const struct setup *setup, const char *model, const char *folder,
                           const char *rungs)
{
    char *text = NULL;
    size_t size;
    FILE *out = must(open_memstream(&text, &size));
    struct setup plain = setup_copy(setup);
    setup_set(&plain, "scheme", NULL, &(struct quench_error){0}); /* which would be a rung */
    char *command = setup_command(&plain, "ladder", model, folder);
    fprintf(out, "%s%s", command, rungs);
    for (int i = SETTING_BASE_MODEL; i < SETTING_COUNT; i++)
        put_option(out, SETTINGS[i].key, setup->settings[i]);
    fclose(out);
    free(command);
    setup_free(&plain);
    return must(text);
}
