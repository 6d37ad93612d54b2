#include "engine/model/verified.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/bundled.h"
#include "engine/base/json.h"
#include "engine/model/family.h"
#include "engine/model/names.h"
#include "engine/model/source.h"

json_t *verified_lines(const struct quench_model *model)
{
    char start[128];
    snprintf(start, sizeof start, "{\"type\":\"%.100s\",", model->info.architecture);
    json_t *lines = json_array();
    for (const char *line = bundled_find("architectures.jsonl")->text;
         lines && (line = strstr(line, start)); line++) {
        if (json_array_append_new(lines, json_loadb(line, strcspn(line, "\n"), 0, NULL)) != 0) {
            json_decref(lines);
            return NULL;
        }
    }
    return lines;
}

const char *model_class(const struct quench_model *model)
{
    return json_string_value(json_array_get(json_object_get(model->config, "architectures"), 0));
}

/* Kimi's publishers spell as KimiK25 what transformers calls Kimi_K25. */
static bool same_class(const char *a, const char *b)
{
    for (;; a++, b++) {
        a += strspn(a, "_");
        b += strspn(b, "_");
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return *a == *b;
    }
}

bool verified_is_of_class(const json_t *line, const struct quench_model *model)
{
    const char *class = model_class(model),
               *inner = json_string_value(json_object_get(line, "text_type"));
    return (!class || same_class(class, json_string_value(json_object_get(line, "class")))) &&
           (!inner || json_says(model->text_config, "model_type", inner));
}

bool verified_is_of_stack(const json_t *line, const struct quench_model *model)
{
    return json_says(line, "layers", model_stack(model).text);
}

struct short_name model_stack(const struct quench_model *model)
{
    struct short_name stack = {""};
    for (int i = 0; i < model->info.module_count && !stack.text[0]; i++) {
        const struct quench_module *module = &model->modules[i].about;
        if (module->layer >= 0 && !module->extra)
            memcpy(stack.text, module->name, (size_t)name_stack_length(module->name));
    }
    return stack;
}

struct short_name name_within_layer(const struct quench_module *module)
{
    const char *name = module->name + name_stack_length(module->name);
    name += strspn(name, "0123456789");
    name += *name == '.';
    const char *experts = module->expert >= 0 ? strstr(name, "experts.") : NULL;
    const char *number = experts ? experts + strlen("experts.") : "";
    struct short_name within;
    snprintf(within.text, sizeof within.text, "%.*s%s%s",
             (int)(experts ? (size_t)(number - name) : strlen(name)), name, experts ? "#" : "",
             number + strspn(number, "0123456789"));
    return within;
}

bool verified_as_family(const struct quench_model *model)
{
    const struct family *family = source_family(model);
    return family && !family->listed_only && family == family_find(model->info.architecture);
}
