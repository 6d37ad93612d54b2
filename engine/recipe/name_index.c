#include "engine/recipe/name_index.h"

#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/recipe/encoding.h"

/* Reads a number that has no leading zero and is followed by a dot. Returns that dot, or NULL. */
static const char *read_number(const char *text, uint16_t *number)
{
    int digits = 0, value = 0;
    for (; digits < NUMBER_DIGITS && text[digits] >= '0' && text[digits] <= '9'; digits++)
        value = value * 10 + text[digits] - '0';
    if (!digits || text[digits] != '.' || (digits > 1 && *text == '0'))
        return NULL;
    *number = (uint16_t)value;
    return text + digits;
}

static struct name_template split_name(const char *text, struct name *name)
{
    struct name_template template = {.parts = {text}};
    *name = (struct name){0};
    for (const char *dot = strchr(text, '.'); dot && template.number_count < NAME_NUMBERS;
         dot = strchr(dot + 1, '.')) {
        int part = template.number_count;
        const char *after = read_number(dot + 1, &name->numbers[part]);
        if (!after)
            continue;
        template.lengths[part] = (int)(dot + 1 - template.parts[part]);
        template.parts[++template.number_count] = after;
    }
    template.lengths[template.number_count] = (int)strlen(template.parts[template.number_count]);
    return template;
}

/* Whether splitting `text` would give this template. If so, reads its numbers. */
static bool template_fits(const struct name_template *template, const char *text, struct name *name)
{
    *name = (struct name){0};
    for (int i = 0; i < template->number_count; i++) {
        if (strncmp(text, template->parts[i], (size_t) template->lengths[i]) != 0)
            return false;
        text = read_number(text + template->lengths[i], &name->numbers[i]);
        if (!text)
            return false;
    }
    return strcmp(text, template->parts[template->number_count]) == 0;
}

/* The slot that holds the template of `text`, or the empty one that would. */
static int *template_slot(const struct name_index *names, const struct name_template *template,
                          const char *text)
{
    uint64_t hash = 0;
    for (int i = 0; i <= template->number_count; i++)
        hash = hash_bytes(hash, template->parts[i], template->lengths[i]);
    for (struct name unused;; hash++) {
        int *slot = &names->by_template.slots[hash & names->by_template.mask];
        if (!*slot || template_fits(&names->templates[*slot - 1], text, &unused))
            return slot;
    }
}

static int *name_slot(const struct name_index *names, struct name name)
{
    uint64_t key =
        (uint64_t)name.template << 32 | (uint64_t)name.numbers[0] << 16 | name.numbers[1];
    for (uint64_t hash = random_next(&key);; hash++) {
        int *slot = &names->by_name.slots[hash & names->by_name.mask];
        if (!*slot || memcmp(&names->modules[*slot - 1], &name, sizeof name) == 0)
            return slot;
    }
}

static bool look_up_template(struct name_index *names, int module)
{
    const char *text = name_index_text(names, module);
    struct name_template template = split_name(text, &names->modules[module]);
    int *slot = template_slot(names, &template, text);
    if (!*slot) {
        if (!RESERVE(names->templates, names->template_capacity, names->template_count + 1))
            return false;
        template.first_module = module;
        names->ascii &= encoding_is_ascii(text);
        names->templates[names->template_count++] = template;
        *slot = names->template_count;
    }
    names->modules[module].template = *slot - 1;
    return true;
}

/* Templates recur in cycles, so the one that followed last time is nearly always right. */
static bool index_module(struct name_index *names, int module)
{
    if (module == 0)
        return look_up_template(names, module);
    struct name *name = &names->modules[module];
    int previous = names->modules[module - 1].template;
    int guess = names->templates[previous].follower;
    if (template_fits(&names->templates[guess], name_index_text(names, module), name))
        name->template = guess;
    else if (!look_up_template(names, module))
        return false;
    names->templates[previous].follower = name->template;
    return true;
}

static bool continues_section(const struct name_index *names, int module)
{
    if (module == 0)
        return false;
    const struct name_section *last = &names->sections[names->section_count - 1];
    return last->prefix_length &&
           strncmp(name_index_text(names, module), name_index_text(names, last->first),
                   (size_t)last->prefix_length) == 0;
}

static bool extend_sections(struct name_index *names, int module)
{
    if (continues_section(names, module)) {
        names->sections[names->section_count - 1].end++;
        return true;
    }
    if (!RESERVE(names->sections, names->section_capacity, names->section_count + 1))
        return false;
    const struct name_template *template = &names->templates[names->modules[module].template];
    const char *number = name_index_text(names, module) + template->lengths[0];
    int length = template->number_count ? template->lengths[0] + (int)strcspn(number, ".") + 1 : 0;
    names->sections[names->section_count++] = (struct name_section){module, module + 1, length, 0};
    return true;
}

static bool same_layout(const struct name_index *names, struct name_section a,
                        struct name_section b)
{
    if (a.end - a.first != b.end - b.first)
        return false;
    for (int i = 0; i < a.end - a.first; i++) {
        struct name left = names->modules[a.first + i], right = names->modules[b.first + i];
        if (left.template != right.template || left.numbers[1] != right.numbers[1])
            return false;
    }
    return true;
}

static struct name_slots slots_new(int count)
{
    int64_t size = 2;
    while (size < 2 * (int64_t)count)
        size *= 2;
    return (struct name_slots){NEW(int, size), (uint64_t)size - 1};
}

enum quench_status name_index_open(struct name_index *names, const struct quench_model *model,
                                   struct quench_error *error)
{
    int count = model->info.module_count;
    *names = (struct name_index){.model = model,
                                 .module_count = count,
                                 .ascii = true,
                                 .modules = NEW(struct name, count),
                                 .by_template = slots_new(count),
                                 .by_name = slots_new(count)};
    if (!names->modules || !names->by_template.slots || !names->by_name.slots)
        return FAIL_MEMORY(error);
    for (int i = 0; i < count; i++) {
        if (!index_module(names, i) || !extend_sections(names, i))
            return FAIL_MEMORY(error);
        for (int n = 0; n < NAME_NUMBERS; n++)
            names->largest[n] = (int)max64(names->largest[n], names->modules[i].numbers[n]);
    }
    for (int i = 1; i < names->section_count; i++) {
        struct name_section *section = &names->sections[i];
        section->layout = section[-1].layout + !same_layout(names, section[-1], *section);
    }
    return QUENCH_OK;
}

void name_index_close(struct name_index *names)
{
    free(names->modules);
    free(names->templates);
    free(names->sections);
    free(names->by_template.slots);
    free(names->by_name.slots);
}

/* The table of whole names is filled on first use: most recipes have no exact name. */
static int find_module(struct name_index *names, struct name name)
{
    if (!*name_slot(names, names->modules[0]))
        for (int i = 0; i < names->module_count; i++)
            *name_slot(names, names->modules[i]) = i + 1;
    return *name_slot(names, name) - 1;
}

int name_index_find(struct name_index *names, const char *text)
{
    struct name name;
    struct name_template template = split_name(text, &name);
    name.template = *template_slot(names, &template, text) - 1;
    return name.template == NONE ? NONE : find_module(names, name);
}

int name_index_like(struct name_index *names, int template, const char *text)
{
    struct name name;
    split_name(text, &name);
    name.template = template;
    for (int n = names->templates[template].number_count; n < NAME_NUMBERS; n++)
        name.numbers[n] = 0;
    int module = find_module(names, name);
    return module == NONE ? names->templates[template].first_module : module;
}
