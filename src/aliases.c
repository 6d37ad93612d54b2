/* The options of ktransformers' convert_gpu_weights.py, so that its command lines work here. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/options.h"
#include "src/settings.h"

const struct cli_option alias_options[] = {
    {"model_id", "MODEL",
     "MODEL, with --recipe experts-only --method gptq --scheme W8A16 --samples 512 --damp 0.1 "
     "--seed 42 --serve ktransformers",
     NULL},
    {"output_dir", "OUT", NULL, "output"},
    {"quant_type", "SCHEME", NULL, "scheme"},
    {"quant_method", "METHOD", NULL, "method"},
    {"num_calibration_samples", "N", NULL, "samples"},
    {"max_sequence_length", "N", NULL, "seq-len"},
    {"dampening_frac", "X", NULL, "damp"},
    {"random_seed", "N", NULL, "seed"},
    {"max_gpu_memory", "SIZE", NULL, "max-vram"},
    {"max_cpu_memory", "SIZE", NULL, "max-ram"},
    {"force_cpu", NULL, "as --device cpu", NULL},
    {"ignore_patterns", "PATTERN...", "replace the preset's ignores, but for the dense layers",
     NULL},
    {"dataset", "FILE|ID", "as --calib FILE, or --calib hf:ID", NULL},
    {"dataset_split", "NAME", "the split of that hub data set", NULL},
    {"torch_dtype", "TYPE", "ignored: weights keep the source's type", NULL},
    {"trust_remote_code", NULL, "ignored: no code of the model's is ever run", NULL},
    {0},
};

static const struct setting script_defaults[] = {
    {"method", "gptq"},  {"scheme", "W8A16"}, {"samples", "512"},
    {"seq-len", "2048"}, {"damp", "0.1"},     {"seed", "42"},
};

enum quench_status aliases_recipe(struct call *call)
{
    TRY(quench_recipe_load("experts-only", &call->recipe, &call->error));
    for (int i = 0; i < COUNT_OF(script_defaults); i++)
        TRY(quench_recipe_set(call->recipe, script_defaults[i].key, script_defaults[i].value,
                              &call->error));
    return QUENCH_OK;
}

/* The script ignores the dense layers' MLPs whatever its list says. */
static bool covers_dense_layers(const char *pattern)
{
    return strstr(pattern, "mlp") && strstr(pattern, "down");
}

static enum quench_status replace_ignores(struct call *call)
{
    bool from_preset = call_value(call, "model_id") && !call_value(call, "recipe");
    for (int i = quench_recipe_rule_count(call->recipe) - 1; from_preset && i >= 0; i--) {
        struct quench_rule rule = quench_recipe_rule(call->recipe, i);
        if (!rule.scheme && !covers_dense_layers(rule.pattern))
            quench_recipe_remove_rule(call->recipe, i);
    }
    /* Such lists are written for many architectures at once, so a pattern may match nothing. */
    for (int i = 0; i < call->setting_count; i++) {
        const struct setting *setting = &call->settings[i];
        if (strcmp(setting->key, "ignore_patterns") == 0 && *setting->value)
            TRY(quench_recipe_insert_rule(call->recipe, quench_recipe_rule_count(call->recipe),
                                          (struct quench_rule){setting->value, NULL, true},
                                          &call->error));
    }
    return QUENCH_OK;
}

static enum quench_status set_dataset(struct call *call, const char *dataset, const char *split)
{
    bool at_hub = access(dataset, F_OK) != 0 && strchr(dataset, '/') && !strchr("/.~", *dataset);
    const char *prefix = at_hub && strncmp(dataset, "hf:", 3) != 0 ? "hf:" : "";
    split = at_hub ? split : NULL;
    char *source;
    if (asprintf(&source, "%s%s%s%s", prefix, dataset, split ? ":" : "", split ? split : "") < 0)
        return FAIL_MEMORY(call);
    enum quench_status status = quench_recipe_set(call->recipe, "calib", source, &call->error);
    free(source);
    return status;
}

enum quench_status aliases_apply(struct call *call)
{
    const char *dataset = call_value(call, "dataset"), *split = call_value(call, "dataset_split");
    if (dataset || split)
        TRY(set_dataset(call, dataset ? dataset : "HuggingFaceH4/ultrachat_200k", split));
    return call_value(call, "ignore_patterns") ? replace_ignores(call) : QUENCH_OK;
}

/* The preset experts-only implies ktransformers too. Neither holds against another's --format. */
enum quench_status aliases_imply_server(struct call *call)
{
    static const char implied[] = "ktransformers";
    const char *server = quench_recipe_get(call->recipe, "serve");
    const char *format = quench_recipe_get(call->recipe, "format");
    bool implies = server ? strcmp(server, implied) == 0 && call_value(call, "format")
                          : call_value(call, "model_id") != NULL;
    if (!implies || call_value(call, "serve"))
        return QUENCH_OK;
    return quench_recipe_set(call->recipe, "serve",
                             quench_server_takes(implied, format) ? implied : NULL, &call->error);
}
