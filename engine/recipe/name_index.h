/*
 * An index of a model's module names. Tens of thousands of names are a few dozen templates, such as
 * "model.layers.#.mlp.experts.#.up_proj", with numbers filled in.
 */
#ifndef QUENCH_RECIPE_NAME_INDEX_H
#define QUENCH_RECIPE_NAME_INDEX_H

#include "engine/model/model.h"

/* Further numbers in a name, and longer ones, count as part of its template. */
enum { NAME_NUMBERS = 2, NUMBER_DIGITS = 4 };

struct name_template {
    const char *parts[NAME_NUMBERS + 1]; /* around the numbers; not terminated but for the last */
    int lengths[NAME_NUMBERS + 1];
    int number_count;
    int first_module;
    int follower; /* the template of the module that last came after one of this */
};

struct name {
    int32_t template;
    uint16_t numbers[NAME_NUMBERS]; /* 0 where there is none */
};

/* Consecutive modules whose names start alike: a layer, as a rule. */
struct name_section {
    int first, end;
    int prefix_length; /* of what they share */
    int layout;        /* equal in sections that differ only in their first number */
};

/* Open addressing. A slot holds an index plus one. */
struct name_slots {
    int *slots;
    uint64_t mask;
};

struct name_index {
    const struct quench_model *model;
    struct name *modules;
    struct name_template *templates;
    struct name_section *sections;
    int module_count, template_count, section_count;
    int largest[NAME_NUMBERS];
    bool ascii; /* every name is */
    int64_t template_capacity, section_capacity;
    struct name_slots by_template, by_name;
};

/* Close it even if it fails. */
enum quench_status name_index_open(struct name_index *names, const struct quench_model *model,
                                   struct quench_error *error);
void name_index_close(struct name_index *names);

static inline const char *name_index_text(const struct name_index *names, int module)
{
    return names->model->modules[module].about.name;
}

/* The module of that name, or NONE. */
int name_index_find(struct name_index *names, const char *text);
/* The module of a template that has the numbers in `text`, or else the template's first. */
int name_index_like(struct name_index *names, int template, const char *text);

#endif
