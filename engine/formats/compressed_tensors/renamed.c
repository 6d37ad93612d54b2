#include "engine/formats/compressed_tensors/renamed.h"

#include <string.h>

#include "engine/base/json.h"
#include "engine/formats/hf/targets.h"

#include "engine/model/verified.h"

struct renaming {
    json_t *names; /* as keys, so that each is there once */
    bool failed;
};

/* Takes `name`. */
static void add(struct renaming *renaming, json_t *name)
{
    renaming->failed |=
        !name || json_object_set_new(renaming->names, json_string_value(name), json_null());
    json_decref(name);
}

static void add_in_layer(struct renaming *renaming, const json_t *line,
                         const struct quench_module *module)
{
    struct short_name within = name_within_layer(module);
    const json_t *loaded = json_object_get(line, "loaded");
    const char *stack = json_string_value(json_object_get(line, "layers"));
    const char *layers = json_string_value(json_object_get(loaded, "layers"));
    const json_t *names = json_object_get(json_object_get(loaded, "modules"), within.text);
    for (size_t i = 0; i < (names ? json_array_size(names) : layers != NULL); i++)
        add(renaming,
            json_sprintf("%s%d.%s", layers ? layers : stack, module->layer,
                         names ? json_string_value(json_array_get(names, i)) : within.text));
}

static void add_all(struct renaming *renaming, const json_t *line, const struct qconfig *qconfig,
                    int scheme)
{
    const json_t *loaded = json_object_get(line, "loaded");
    int head = NONE;
    bool extras_kept = true;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *module = &qconfig->model->modules[i].about;
        int own = qconfig_scheme(qconfig, i) ? qconfig->modules[i].scheme : NONE;
        if (module->extra)
            extras_kept &= own == NONE || module->layer >= 0;
        else if (module->role == QUENCH_ROLE_HEAD)
            head = own;
        else if (module->layer >= 0 && module->expert < 0 && own == scheme)
            add_in_layer(renaming, line, module);
    }
    if (head == scheme && json_object_get(loaded, "head"))
        add(renaming, json_incref(json_object_get(loaded, "head")));
    size_t i;
    const json_t *other;
    json_array_foreach(json_object_get(loaded, "others"), i, other)
    {
        if (scheme == NONE && extras_kept)
            add(renaming, json_sprintf("re:%s(\\.|$)", json_string_value(other)));
    }
}

/* targets_list knows the families, but for a bare decoder, which transformers gives a prefix. */
static const char FAMILY_LINES[] =
    "[{\"layers\": \"layers.\", \"loaded\": {\"layers\": \"model.layers.\"}}]";

json_t *targets_with_renamed(const struct qconfig *qconfig, int scheme)
{
    const struct quench_model *model = qconfig->model;
    json_t *list = targets_list(qconfig, scheme), *line;
    json_t *lines =
        verified_as_family(model) ? json_loads(FAMILY_LINES, 0, NULL) : verified_lines(model);
    struct renaming renaming = {.names = json_object()};
    size_t i;
    json_array_foreach(lines, i, line)
    {
        /* DeepSeek V4 is published without "model.". */
        bool rooted = json_says(line, "layers", "model.layers.") &&
                      strcmp(model_stack(model).text, "layers.") == 0;
        if ((rooted || verified_is_of_stack(line, model)) && json_object_get(line, "loaded"))
            add_all(&renaming, line, qconfig, scheme);
    }
    const char *name;
    json_array_foreach(list, i, line) json_object_del(renaming.names, json_string_value(line));
    json_object_foreach(renaming.names, name, line) renaming.failed |=
        json_array_append_new(list, json_string(name)) != 0;
    if (renaming.failed || !lines || !renaming.names) {
        json_decref(list);
        list = NULL;
    }
    json_decref(renaming.names);
    json_decref(lines);
    return list;
}
