#include "engine/formats/hqq/config.h"

#include <stdio.h>
#include <string.h>

struct tag {
    char text[LONGEST_TENSOR_NAME + 1];
};

/* The name without "model", "layers" and numbers: self_attn.q_proj. */
static struct tag tag_of(const char *name)
{
    struct tag tag = {""};
    while (*name) {
        size_t length = strcspn(name, "."), used = strlen(tag.text);
        if (strspn(name, "0123456789") < length && strncmp(name, "model.", length + 1) != 0 &&
            strncmp(name, "layers.", length + 1) != 0)
            snprintf(tag.text + used, sizeof tag.text - used, "%s%.*s", used ? "." : "",
                     (int)length, name);
        name += length + (name[length] != '\0');
    }
    return tag;
}

static json_t *settings_of(const struct scheme *scheme)
{
    const struct grid *grid = &scheme->grid;
    return json_pack("{s:{s:i, s:b, s:o, s:b, s:b, s:i, s:b}, s:n, s:n, s:b}",
                     "weight_quant_params", "nbits", grid->bits, "channel_wise", true, "group_size",
                     grid->group ? json_integer(grid->group) : json_null(), "optimize", true,
                     "round_zero", false, "axis", !scheme->strided, "view_as_float", false,
                     "scale_quant_params", "zero_quant_params", "offload_meta", false);
}

/* A tag has the settings of its first module. A loader takes each module's own from its tensors. */
static bool add_quantized(const struct qconfig *qconfig, json_t *by_tag)
{
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct scheme *scheme = qconfig_scheme(qconfig, i);
        struct tag tag = tag_of(qconfig->model->modules[i].about.name);
        if (scheme && !json_object_get(by_tag, tag.text) &&
            json_object_set_new(by_tag, tag.text, settings_of(scheme)) != 0)
            return false;
    }
    return true;
}

static bool is_skipped(const struct qconfig *qconfig, int module)
{
    return qconfig->modules[module].action == QUENCH_KEEP &&
           !quench_role_is_table(qconfig->model->modules[module].about.role);
}

/* By tag, unless other modules of the tag are quantized. */
static bool add_skipped(const struct qconfig *qconfig, const json_t *by_tag, json_t *skipped)
{
    json_t *seen = json_object();
    bool made = seen != NULL;
    for (int i = 0; made && i < qconfig->model->info.module_count; i++) {
        const char *name = qconfig->model->modules[i].about.name;
        struct tag tag = tag_of(name);
        if (!is_skipped(qconfig, i) || json_object_get(seen, tag.text))
            continue;
        if (json_object_get(by_tag, tag.text))
            made = json_array_append_new(skipped, json_string(name)) == 0;
        else
            made = json_array_append_new(skipped, json_string(tag.text)) == 0 &&
                   json_object_set_new(seen, tag.text, json_true()) == 0;
    }
    json_decref(seen);
    return made;
}

json_t *hqq_config(const struct qconfig *qconfig)
{
    json_t *by_tag = json_object(), *skipped = json_array(), *config = NULL;
    if (by_tag && skipped && add_quantized(qconfig, by_tag) &&
        add_skipped(qconfig, by_tag, skipped))
        config = json_pack("{s:s, s:o, s:O}", "quant_method", "hqq", "quant_config",
                           qconfig->scheme_count == 1 ? settings_of(qconfig->schemes)
                                                      : json_incref(by_tag),
                           "skip_modules", skipped);
    json_decref(by_tag);
    json_decref(skipped);
    return config;
}

int64_t hqq_config_bytes(const struct qconfig *qconfig)
{
    enum { BYTES_PER_NAME = 320 }; /* in the tree and in its text */
    int64_t names = 0;
    for (int i = 0; i < qconfig->model->info.module_count; i++)
        names += is_skipped(qconfig, i);
    return names * BYTES_PER_NAME;
}
