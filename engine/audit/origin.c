#include "engine/audit/origin.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/hub/cache.h"
#include "engine/recipe/import/yaml_tree.h"

#define HUB_PAGE "https://huggingface.co/%s"

/* ---- The card ---- */

static bool is_rule(const char *line)
{
    return string_starts_with(line, "---") && strchr("\n", line[3 + strspn(line + 3, " \t\r")]);
}

const char *front_matter_find(const char *card, const char **end)
{
    card += strspn(card, " \t\r\n");
    const char *start = is_rule(card) ? strchr(card, '\n') : NULL;
    for (const char *at = start; at; at = strchr(at + 1, '\n')) {
        *end = at + 1;
        if (is_rule(*end))
            return start + 1;
    }
    return NULL;
}

/* Trainer's cards name the base model as it was given, which is often a path. */
static bool is_public(const char *key, const char *text)
{
    return text && *text && !strchr("/.~", *text) && !string_starts_with(text, "file:") &&
           strcmp(quench_printable(text).text, text) == 0 &&
           (strcmp(key, "base_model") != 0 || hub_is_plain_id(text));
}

static json_t *select_members(const json_t *all)
{
    static const char *const keys[] = {"license",  "license_name", "license_link", "pipeline_tag",
                                       "language", "tags",         "base_model"};
    enum { FIRST_LIST = 4 };
    json_t *chosen = json_object();
    for (int i = 0; chosen && i < COUNT_OF(keys); i++) {
        json_t *value = json_object_get(all, keys[i]), *list = json_array();
        bool failed = !list;
        for (size_t n = 0; n < (json_is_array(value) ? json_array_size(value) : 1); n++) {
            json_t *item = json_is_array(value) ? json_array_get(value, n) : value;
            if (is_public(keys[i], json_string_value(item)))
                failed |= json_array_append(list, item) != 0;
        }
        if (json_array_size(list))
            failed |= json_object_set(chosen, keys[i],
                                      i < FIRST_LIST ? json_array_get(list, 0) : list) != 0;
        json_decref(list);
        if (failed) {
            json_decref(chosen);
            return NULL;
        }
    }
    return chosen;
}

json_t *origin_front_matter(const char *folder)
{
    struct quench_error error = {QUENCH_OK};
    char *path = string_format("%s/README.md", folder), *card = NULL;
    const char *start, *end;
    json_t *all = NULL;
    if (path && quench_text_load(path, 16 * MIB, &card, &error) == QUENCH_OK &&
        (start = front_matter_find(card, &end))) {
        card[end - card] = '\0';
        yaml_tree_parse(start, &all, &error);
    }
    json_t *chosen = path && error.status != QUENCH_FAILED ? select_members(all) : NULL;
    json_decref(all);
    free(card);
    free(path);
    return chosen;
}

/* ---- GGUF ---- */

/* Takes the value over. */
static void put(json_t **keys, const char *key, json_t *value)
{
    if (json_object_set_new(*keys, key, value) != 0) {
        json_decref(*keys);
        *keys = NULL;
    }
}

static void put_text(json_t **keys, const char *key, const char *text, size_t length)
{
    if (length)
        put(keys, key, json_stringn_nocheck(text, length));
}

/* "135M", "0.6B", "8x7B", "A3B": the length of such a word at the start, or 0. */
static size_t size_word_length(const char *text)
{
    size_t start = *text == 'A' || *text == 'E', end = start + strspn(text + start, "0123456789.x");
    return isdigit((unsigned char)text[start]) && text[end] && strchr("KMBTmb", text[end]) &&
                   strchr("-", text[end + 1])
               ? end + 1
               : 0;
}

/* GGUF's convention for names is BASENAME-SIZE-FINETUNE. */
static void put_name_parts(json_t **keys, const char *name, double parameters)
{
    const char *size = strchr(name, '-');
    while (size && !size_word_length(size + 1))
        size = strchr(size + 1, '-');
    if (!size) {
        int power = (int)fmin(fmax(floor(log10(parameters) / 3), 1), 4);
        double scaled = parameters / pow(1000, power);
        put(keys, "general.size_label",
            json_sprintf("%.*f%c", scaled < 9.5, scaled, " KMBT"[power]));
        return;
    }
    const char *end = size;
    while (*end && size_word_length(end + 1))
        end += 1 + size_word_length(end + 1);
    put_text(keys, "general.basename", name, (size_t)(size - name));
    put_text(keys, "general.size_label", size + 1, (size_t)(end - size - 1));
    put_text(keys, "general.finetune", end + 1, *end ? strlen(end + 1) : 0);
}

static void put_card(json_t **keys, const json_t *card)
{
    static const char *const names[][2] = {{"license", "general.license"},
                                           {"license_name", "general.license.name"},
                                           {"license_link", "general.license.link"},
                                           {"tags", "general.tags"},
                                           {"language", "general.languages"}};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (json_object_get(card, names[i][0]))
            put(keys, names[i][1], json_incref(json_object_get(card, names[i][0])));
    const json_t *parents = json_object_get(card, "base_model");
    if (parents)
        put(keys, "general.base_model.count", json_integer((json_int_t)json_array_size(parents)));
    for (size_t i = 0; i < json_array_size(parents); i++) {
        const char *id = json_string_value(json_array_get(parents, i)), *name = strchr(id, '/') + 1;
        char key[64];
        snprintf(key, sizeof key, "general.base_model.%zu.name", i);
        put_text(keys, key, name, strlen(name));
        snprintf(key, sizeof key, "general.base_model.%zu.organization", i);
        put_text(keys, key, id, (size_t)(name - 1 - id));
        snprintf(key, sizeof key, "general.base_model.%zu.repo_url", i);
        put(keys, key, json_sprintf(HUB_PAGE, id));
    }
}

static void put_file_name(json_t **keys, const char *key, const char *path)
{
    const char *name = path_name(strrchr(path, '\\') ? strrchr(path, '\\') + 1 : path);
    put(keys, key, json_string_nocheck(quench_printable(name).text));
}

json_t *origin_gguf_keys(const struct qconfig *qconfig, bool calibrated,
                         const struct imatrix *imatrix)
{
    const struct quench_model *model = qconfig->model;
    struct model_name name = hub_name_of(model->info.source);
    json_t *card = origin_front_matter(model->folder), *keys = card ? json_object() : NULL;
    if (!gguf_inherits_keys(model)) { /* a GGUF source's own are copied */
        put_name_parts(&keys, name.name, (double)model->info.parameters);
        if (*name.id)
            put(&keys, "general.source.repo_url", json_sprintf(HUB_PAGE, name.id));
        put_card(&keys, card);
    }
    json_decref(card);
    if (imatrix->file.path) {
        put_file_name(&keys, "quantize.imatrix.file", imatrix->file.path);
        put(&keys, "quantize.imatrix.entries_count", json_integer(imatrix->count));
    }
    const char *dataset = calibrated ? qconfig->calibration.name : imatrix->dataset;
    int64_t chunks = calibrated ? qconfig->calibration.samples : imatrix->chunks;
    if (*dataset)
        put_file_name(&keys, "quantize.imatrix.dataset", dataset);
    if (chunks > 0)
        put(&keys, "quantize.imatrix.chunks_count", json_integer(chunks));
    return keys;
}
