/* The table of options, and the checking of their values. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "engine/base/file.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/container.h"
#include "engine/quant/method.h"
#include "engine/recipe/choices.h"
#include "engine/recipe/encoding.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/serving.h"
#include "engine/text/chat/formats.h"
#include "engine/text/hub/dataset.h"
#include "engine/text/sources.h"

enum value_kind {
    VALUE_CHOICE,
    VALUE_SCHEME,
    VALUE_INTEGER,
    VALUE_GROUP,
    VALUE_FRACTION,
    VALUE_SWITCH,
    VALUE_PATH,
    VALUE_SOURCES, /* paths and hub data sets, one on each line */
    VALUE_NAME,
    VALUE_SIZE,
};

struct option {
    struct quench_option about;
    enum value_kind kind;
    const char *fallback;
    choice_list *choices;
    const char *noun; /* for one of the choices */
    int64_t least, most;
};

static const char *format_name_at(int index)
{
    const struct container *container = container_at(index);
    return container ? container->name : NULL;
}

static const char *cache_type_at(int index)
{
    static const char *const types[] = {"keep", "fp8"};
    return index < COUNT_OF(types) ? types[index] : NULL;
}

/* Samples and lengths are bounded so that tokens times any row's bytes stays inside 64 bits. */
static const struct option options[OPTION_COUNT] = {
    [KEY_METHOD] = {{"method", "NAME", "how weights are rounded; best is the most accurate"},
                    VALUE_CHOICE,
                    "best",
                    method_name_at,
                    "method"},
    [KEY_FORMAT] = {{"format", "NAME", "the kind of checkpoint to write"},
                    VALUE_CHOICE,
                    NULL,
                    format_name_at,
                    "format"},
    [KEY_SCHEME] = {{"scheme", "NAME", "the base scheme, such as W4A16 or W4A16-g64-asym"},
                    VALUE_SCHEME},
    [KEY_BITS] = {{"bits", "N", "change the base scheme's bit width"},
                  VALUE_INTEGER,
                  .least = 1,
                  .most = 8},
    [KEY_GROUP_SIZE] = {{"group-size", "N", "columns that share a scale; -1 for a whole row"},
                        VALUE_GROUP,
                        .least = -1,
                        .most = 1 << 20},
    [KEY_ASYM] = {{"asym", NULL, "give the base scheme zero points"}, VALUE_SWITCH, "false"},
    [KEY_POSITIVE_SCALES] = {{"positive-scales", NULL, "choose no negative scales"},
                             VALUE_SWITCH,
                             "false"},
    [KEY_KV_CACHE] = {{"kv-cache", "TYPE", "fp8: calibrate scales for a KV cache of 8 bits"},
                      VALUE_CHOICE,
                      "keep",
                      cache_type_at,
                      "KV cache type"},
    [KEY_AXIS] = {{"axis", "N", "hqq: 1 for groups along the rows, 0 for groups down the matrix"},
                  VALUE_INTEGER,
                  .most = 1},
    [KEY_QUANT_SCALE] = {{"quant-scale", NULL, "hqq: round the base scheme's scales to 8 bits"},
                         VALUE_SWITCH,
                         "false"},
    [KEY_QUANT_ZERO] = {{"quant-zero", NULL, "hqq: round the base scheme's zeros to 8 bits"},
                        VALUE_SWITCH,
                        "false"},
    [KEY_DAMP] = {{"damp", "X", "damping, as a fraction of the Hessian's mean diagonal"},
                  VALUE_FRACTION,
                  "0.01"},
    [KEY_IMATRIX] = {{"imatrix", "FILE",
                      "an importance matrix to round by, in place of calibration"},
                     VALUE_PATH},
    [KEY_CALIB] = {{"calib", "FILE",
                    "text, a table, a folder or hf:OWNER/NAME:SPLIT; may be repeated"},
                   VALUE_SOURCES},
    [KEY_TEXT_COLUMN] = {{"text-column", "NAME", "the column of the rows to calibrate on"},
                         VALUE_NAME},
    [KEY_CHAT_FORMAT] = {{"chat-format", "NAME", "how chat rows are written out"},
                         VALUE_CHOICE,
                         CHAT_FORMAT_AUTO,
                         chat_format_name_at,
                         "chat format"},
    [KEY_ENCODING] = {{"encoding", "NAME", "of text without a byte order mark, if not UTF-8"},
                      VALUE_NAME},
    [KEY_SAMPLES] = {{"samples", "N", "calibration samples"},
                     VALUE_INTEGER,
                     "128",
                     .least = 1,
                     .most = 1 << 20},
    [KEY_SEQ_LEN] = {{"seq-len", "N", "tokens in each sample"},
                     VALUE_INTEGER,
                     "2048",
                     .least = 1,
                     .most = 1 << 20},
    [KEY_SEED] = {{"seed", "N", "picks the calibration windows"},
                  VALUE_INTEGER,
                  "0",
                  .most = INT64_MAX},
    [KEY_CONV_TEMPLATE] = {{"conv-template", "NAME",
                            "mlc: the chat format, if not the model's own"},
                           VALUE_CHOICE,
                           NULL,
                           conv_template_at,
                           "conversation template"},
    [KEY_ADAPTER] = {{"adapter", "DIR", "merge this PEFT LoRA or DoRA adapter while reading"},
                     VALUE_PATH},
    [KEY_EMIT_ADAPTER] = {{"emit-adapter", "RANK",
                           "also write a PEFT adapter that corrects the rounding"},
                          VALUE_INTEGER,
                          .least = 1,
                          .most = 512},
    [KEY_DORA] = {{"dora", NULL, "make the emitted adapter a DoRA"}, VALUE_SWITCH, "false"},
    [KEY_ADD_FILE] = {{"add-file", "FILE", "also copy this file into the output; may be repeated"},
                      VALUE_SOURCES},
    [KEY_SERVE] = {{"serve", "SERVER", "refuse what this server would not load"},
                   VALUE_CHOICE,
                   NULL,
                   server_name_at,
                   "server"},
    [KEY_UNVERIFIED] = {{"unverified", NULL, "write an output that is not known to load"},
                        VALUE_SWITCH,
                        "false"},
    [KEY_TENSOR_PARALLEL] = {{"tensor-parallel", "N",
                              "cards that the server splits the model over"},
                             VALUE_INTEGER,
                             "1",
                             .least = 1,
                             .most = 1024},
    [KEY_CONTEXT] = {{"context", "N", "tokens of KV cache in the memory to serve"},
                     VALUE_INTEGER,
                     "8192",
                     .least = 1,
                     .most = 1 << 30},
    [KEY_CPU_MOE] = {{"cpu-moe", NULL, "the server keeps the routed experts in RAM"},
                     VALUE_SWITCH,
                     "false"},
    [KEY_PURE] = {{"pure", NULL, "GGUF: give every tensor the scheme's main type"},
                  VALUE_SWITCH,
                  "false"},
    [KEY_ROTATE] = {{"rotate", NULL, "GGUF: rotate weights, for the newest llama.cpp only"},
                    VALUE_SWITCH,
                    "false"},
    [KEY_TOKEN_EMBEDDING_TYPE] = {{"token-embedding-type", "TYPE", "GGUF: the embedding's type"},
                                  VALUE_CHOICE,
                                  NULL,
                                  tensor_type_at,
                                  "GGUF type"},
    [KEY_OUTPUT_TENSOR_TYPE] = {{"output-tensor-type", "TYPE", "GGUF: the head's type"},
                                VALUE_CHOICE,
                                NULL,
                                tensor_type_at,
                                "GGUF type"},
    [KEY_SPLIT_MAX_SIZE] = {{"split-max-size", "SIZE", "GGUF: write parts of at most this size"},
                            VALUE_SIZE},
};

static const char *option_name_at(int index)
{
    return index < OPTION_COUNT ? options[index].about.key : NULL;
}

static const char *key_name_at(int index)
{
    return index == KEY_IGNORE ? "ignore" : index == KEY_RULES ? "rules" : option_name_at(index);
}

const char *key_name(enum key key)
{
    return key_name_at((int)key);
}

bool key_is_path(enum key key)
{
    return options[key].kind == VALUE_PATH || key_takes_list(key);
}

bool key_takes_list(enum key key)
{
    return options[key].kind == VALUE_SOURCES;
}

static bool spells_key(const char *text, const char *key)
{
    for (; *key; text++, key++)
        if (*text != *key && !(*text == '_' && *key == '-'))
            return false;
    return !*text;
}

enum quench_status key_find(const char *name, int count, enum key *key, struct quench_error *error)
{
    for (int i = 0; i < count; i++) {
        *key = (enum key)i;
        if (spells_key(name, key_name(*key)))
            return QUENCH_OK;
    }
    choice_refuse(count == KEY_COUNT ? key_name_at : option_name_at, "recipe key", name, error);
    return QUENCH_BAD_INPUT;
}

const struct quench_option *quench_option_at(int index)
{
    return index >= 0 && index < OPTION_COUNT ? &options[index].about : NULL;
}

const char *quench_option_choice(const char *key, int index)
{
    for (int i = 0; i < OPTION_COUNT && index >= 0; i++)
        if (options[i].choices && spells_key(key, options[i].about.key))
            return options[i].choices(index);
    return NULL;
}

const char *quench_scheme_at(const char *format, int index)
{
    const struct container *container = format ? container_find(format) : container_at(0);
    for (int i = 0; container && container->usual_schemes[i]; i++)
        if (i == index)
            return container->usual_schemes[i];
    return NULL;
}

static const struct quench_model any_model = {.float_type = ELEMENT_BF16};

const char *quench_scheme_server(const char *format, const char *scheme)
{
    const struct container *container = format ? container_find(format) : NULL;
    struct quench_error unused;
    struct scheme parsed;
    bool known =
        container && container->parse_scheme(&any_model, scheme, &parsed, &unused) == QUENCH_OK;
    return known && parsed.ik_only ? IK_LLAMA_CPP : NULL;
}

static const char *recipe_format(const struct quench_recipe *recipe)
{
    const char *format = recipe->entries[KEY_FORMAT].value;
    return format ? format : format_name_at(0);
}

static const char *default_scheme(const struct quench_recipe *recipe)
{
    const struct container *container = container_find(recipe_format(recipe));
    const char *name = recipe->entries[KEY_METHOD].value;
    const char *wanted = name ? method_find(name)->scheme : NULL;
    struct scheme scheme;
    struct quench_error unused;
    return wanted && container->parse_scheme(&any_model, wanted, &scheme, &unused) == QUENCH_OK
               ? wanted
               : container->default_scheme;
}

const char *recipe_text(const struct quench_recipe *recipe, enum key key)
{
    if (recipe->entries[key].value)
        return recipe->entries[key].value;
    if (key == KEY_FORMAT)
        return recipe_format(recipe);
    if (key == KEY_METHOD && (recipe->entries[KEY_IMATRIX].value ||
                              container_find(recipe_format(recipe))->write_squares))
        return method_with_imatrix_file()->name;
    if (key == KEY_SCHEME)
        return default_scheme(recipe);
    return options[key].fallback;
}

int64_t recipe_integer(const struct quench_recipe *recipe, enum key key)
{
    const char *text = recipe_text(recipe, key);
    return text ? strtoll(text, NULL, 10) : 0;
}

bool recipe_switch(const struct quench_recipe *recipe, enum key key)
{
    return recipe->entries[key].value && strcmp(recipe->entries[key].value, "true") == 0;
}

const char *quench_recipe_get(const struct quench_recipe *recipe, const char *key)
{
    struct quench_error unused;
    enum key found;
    return key_find(key, OPTION_COUNT, &found, &unused) == QUENCH_OK ? recipe_text(recipe, found)
                                                                     : NULL;
}

enum quench_status switch_parse(const char *text, bool *on, struct quench_error *error)
{
    static const char *const spellings[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        *on = i % 2;
        if (strcasecmp(text, spellings[i]) == 0)
            return QUENCH_OK;
    }
    return FAIL_INPUT(error, "'%.200s' is neither true nor false", text);
}

bool scheme_is_drop(const char *text)
{
    return text && strcasecmp(text, "drop") == 0;
}

enum quench_status scheme_check(const struct quench_recipe *recipe, const char *text,
                                struct quench_error *error)
{
    struct scheme scheme;
    for (int i = 0; container_at(i); i++)
        if (container_at(i)->parse_scheme(&any_model, text, &scheme, error) == QUENCH_OK)
            return QUENCH_OK;
    return container_find(recipe_format(recipe))->parse_scheme(&any_model, text, &scheme, error);
}

static char *tidy_path(const char *path, const char *home)
{
    bool at_home = home && string_starts_with(path, "~/");
    char *tidy = string_format("%s%s", at_home ? home : "", path + at_home);
    for (size_t end = tidy ? strlen(tidy) : 0; end > 1 && tidy[end - 1] == '/'; end--)
        tidy[end - 1] = '\0';
    return tidy;
}

static enum quench_status check_integer(const struct option *option, const char *text,
                                        int64_t *value, struct quench_error *error)
{
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (end == text || *end || errno || *value < option->least || *value > option->most)
        return FAIL_INPUT(error,
                          "%s must be a whole number from %" PRId64 " to %" PRId64 ", not '%.200s'",
                          option->about.key, option->least, option->most, text);
    return QUENCH_OK;
}

static enum quench_status name_option(const struct option *option, enum quench_status status,
                                      struct quench_error *error)
{
    if (status != QUENCH_OK)
        error_prefix(error, "%s", option->about.key);
    return status;
}

/* Leaves the value as it is stored in *clean, or NULL when memory runs out. */
static enum quench_status clean_value(const struct quench_recipe *recipe,
                                      const struct option *option, const char *text, char **clean,
                                      struct quench_error *error)
{
    const char *key = option->about.key;
    int64_t number;
    char *end;
    bool on;
    switch (option->kind) {
    case VALUE_CHOICE:
        if (!choice_find(option->choices, text)) {
            choice_refuse(option->choices, option->noun, text, error);
            return QUENCH_BAD_INPUT;
        }
        text = choice_find(option->choices, text);
        break;
    case VALUE_GROUP:
    case VALUE_INTEGER:
        text = option->kind == VALUE_GROUP && strcasecmp(text, "channel") == 0 ? "-1" : text;
        TRY(check_integer(option, text, &number, error));
        *clean = string_format("%" PRId64, number);
        return QUENCH_OK;
    case VALUE_FRACTION: {
        double value = strtod(text, &end);
        if (end == text || *end || !(value >= 0 && value <= 1))
            return FAIL_INPUT(error, "%s must be a number from 0 to 1, such as %s, not '%.200s'",
                              key, option->fallback, text);
        break;
    }
    case VALUE_SWITCH:
        TRY(name_option(option, switch_parse(text, &on, error), error));
        text = on ? "true" : "false";
        break;
    case VALUE_PATH:
    case VALUE_SOURCES:
        if (!*text || *text == '\n' || string_ends_with(text, "\n") || strstr(text, "\n\n") ||
            !encoding_is_utf8(text))
            return FAIL_INPUT(error, "%s must be a path, in UTF-8", key);
        *clean = sources_map(text, tidy_path, getenv("HOME"));
        return QUENCH_OK;
    case VALUE_NAME:
        if (!*text || !encoding_is_utf8(text))
            return FAIL_INPUT(error, "%s must be a name, in UTF-8", key);
        break;
    case VALUE_SIZE:
        TRY(name_option(option, quench_parse_size(text, &number, error), error));
        break;
    case VALUE_SCHEME:
        TRY(scheme_check(recipe, text, error));
        break;
    }
    *clean = string_copy(text);
    return QUENCH_OK;
}

enum quench_status recipe_set(struct quench_recipe *recipe, enum key key, const char *value,
                              struct quench_error *error)
{
    char *clean = NULL;
    if (value) {
        TRY(clean_value(recipe, &options[key], value, &clean, error));
        if (!clean)
            return FAIL_MEMORY(error);
    }
    free(recipe->entries[key].value);
    recipe->entries[key].value = clean;
    return QUENCH_OK;
}

static char *absolute(const char *path, const char *unused)
{
    (void)unused;
    return path_absolute(path);
}

enum quench_status recipe_pin_paths(struct quench_recipe *recipe, bool calibrated,
                                    struct quench_error *error)
{
    for (int key = 0; key < OPTION_COUNT; key++) {
        char **value = &recipe->entries[key].value;
        if (!*value || !key_is_path((enum key)key))
            continue;
        char *pinned = sources_map(*value, absolute, NULL);
        enum quench_status status =
            pinned ? recipe_set(recipe, (enum key)key, pinned, error) : FAIL_MEMORY(error);
        free(pinned);
        TRY(status);
    }
    char **sources = &recipe->entries[KEY_CALIB].value;
    return calibrated && *sources ? dataset_pin_all(sources, error) : QUENCH_OK;
}

enum quench_status quench_recipe_set(struct quench_recipe *recipe, const char *key,
                                     const char *value, struct quench_error *error)
{
    enum key found;
    TRY(key_find(key, OPTION_COUNT, &found, error));
    return recipe_set(recipe, found, value, error);
}
