#include "engine/formats/hf/dynamic.h"

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/formats/hf/targets.h"

/* Loaders know that the ends of a model and its routers are kept. */
static bool needs_rules(const struct qconfig *qconfig, int leading)
{
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *module = &qconfig->model->modules[i].about;
        const struct assignment *assignment = &qconfig->modules[i];
        bool usually_kept = quench_role_is_table(module->role) ||
                            module->role == QUENCH_ROLE_HEAD || module_is_router(module);
        if (assignment->action == QUENCH_QUANTIZE ? assignment->scheme != leading : !usually_kept)
            return true;
    }
    return false;
}

/* With NONE, rules that keep modules as they are. False when memory runs out. */
static bool add_rules(json_t *rules, const struct qconfig *qconfig, int scheme)
{
    const struct grid *grid = scheme == NONE ? NULL : &qconfig->schemes[scheme].grid;
    json_t *patterns = targets_patterns(qconfig, scheme);
    json_t *changes = grid ? json_pack("{s:i, s:I, s:b}", "bits", grid->bits, "group_size",
                                       dynamic_group_size(grid), "sym", grid->symmetric)
                           : json_object();
    bool made = patterns && changes;
    for (size_t i = 0; made && i < json_array_size(patterns); i++) {
        char *key = string_format("%c:%s", grid ? '+' : '-',
                                  json_string_value(json_array_get(patterns, i)));
        made = key && json_object_set(rules, key, changes) == 0;
        free(key);
    }
    json_decref(changes);
    json_decref(patterns);
    return made;
}

/* GPTQModel tries the negative rules first and vLLM keeps the file's order, so they lead. */
json_t *dynamic_add(json_t *config, const struct qconfig *qconfig, int leading)
{
    if (!config || !needs_rules(qconfig, leading))
        return config;
    json_t *rules = json_object();
    bool made =
        json_object_set_new(config, "dynamic", rules) == 0 && add_rules(rules, qconfig, NONE);
    for (int i = 0; made && i < qconfig->scheme_count; i++)
        made = i == leading || add_rules(rules, qconfig, i);
    if (made)
        return config;
    json_decref(config);
    return NULL;
}
