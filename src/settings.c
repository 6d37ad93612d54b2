#include "src/settings.h"

#include <stdlib.h>
#include <string.h>

#include "src/tensor_types.h"

enum { MOST_THREADS = 1024 };

static enum quench_status load_recipe(struct call *call)
{
    const char *source = call_value(call, "recipe");
    if (source)
        return quench_recipe_load(source, &call->recipe, &call->error);
    if (call_value(call, "model_id"))
        return aliases_recipe(call);
    call->recipe = quench_recipe_new();
    return call->recipe ? QUENCH_OK : FAIL_MEMORY(call);
}

static enum quench_status add_set(struct call *call, int index, const struct setting *setting,
                                  bool optional)
{
    const char *equals = strrchr(setting->value, '=');
    if (!equals || equals == setting->value || !equals[1])
        return FAIL_USAGE(call, "--%s takes PATTERN=SCHEME, such as '*.down_proj=W8A16', not '%s'",
                          setting->key, setting->value);
    char *pattern = strndup(setting->value, (size_t)(equals - setting->value));
    if (!pattern)
        return FAIL_MEMORY(call);
    enum quench_status status = quench_recipe_insert_rule(
        call->recipe, index, (struct quench_rule){pattern, equals + 1, optional}, &call->error);
    free(pattern);
    return status;
}

static int ignore_count(const struct quench_recipe *recipe)
{
    int count = 0;
    while (count < quench_recipe_rule_count(recipe) && !quench_recipe_rule(recipe, count).scheme)
        count++;
    return count;
}

/* The first match wins, so --set overrides a recipe by going before its rules. */
static enum quench_status add_rules(struct call *call)
{
    static const char prefix[] = "optional-";
    for (int i = 0, sets = 0; i < call->setting_count; i++) {
        const struct setting *setting = &call->settings[i];
        bool optional = strncmp(setting->key, prefix, strlen(prefix)) == 0;
        const char *kind = setting->key + (optional ? strlen(prefix) : 0);
        if (strcmp(kind, "ignore") == 0)
            TRY(quench_recipe_insert_rule(call->recipe, ignore_count(call->recipe),
                                          (struct quench_rule){setting->value, NULL, optional},
                                          &call->error));
        else if (strcmp(kind, "set") == 0)
            TRY(add_set(call, ignore_count(call->recipe) + sets++, setting, optional));
        int index = ignore_count(call->recipe) + sets;
        TRY(tensor_types_add(call, setting, &index));
        sets = index - ignore_count(call->recipe);
    }
    return QUENCH_OK;
}

enum quench_status settings_recipe(struct call *call)
{
    if (!call->recipe)
        TRY(load_recipe(call));
    TRY(aliases_apply(call));
    for (int i = 0; quench_option_at(i); i++) {
        const char *key = quench_option_at(i)->key, *value = call_value(call, key);
        if (strcmp(key, "calib") == 0 || strcmp(key, "add-file") == 0)
            TRY(call_list(call, key, &value));
        if (value)
            TRY(quench_recipe_set(call->recipe, key, value, &call->error));
    }
    TRY(aliases_imply_server(call));
    return add_rules(call);
}

enum quench_status settings_resources(struct call *call, struct quench_resources *resources)
{
    int64_t threads = 0;
    TRY(call_number(call, "threads", 1, MOST_THREADS, &threads));
    *resources = (struct quench_resources){
        .device = call_switch(call, "force_cpu") ? "cpu" : call_value(call, "device"),
        .threads = (int)threads,
        .scratch = call_value(call, "scratch"),
        .no_reuse = call_switch(call, "no-reuse"),
    };
    TRY(call_size(call, "max-ram", &resources->max_ram));
    return call_size(call, "max-vram", &resources->max_vram);
}
