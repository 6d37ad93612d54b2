/*
 * From a scheme for each module to few rules. The commonest scheme is the base. A role whose own
 * commonest differs gets a rule for all layers, with the exceptions before it, and roles that
 * agree in both scheme and layers share a rule.
 */
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/plan/allocation.h"
#include "engine/recipe/recipe.h"

/* In place of a scheme's name. */
static const char KEPT[] = "";

/* The modules of one name in every layer. */
struct column {
    char *ending;         /* a regular expression for what follows the layer's number */
    const char **schemes; /* for each layer; NULL where there is nothing to choose */
    const char *usual;
};

struct clause {
    const struct column *column; /* NULL once it is written */
    const char *scheme;
    char *layers;
};

struct scheme_table {
    const struct quench_model *model;
    int layer_count;
    char *beginning; /* what comes before the layer's number */
    struct column columns[MOST_KINDS];
    const char *base;
    struct clause *clauses;
    int64_t clause_count, clause_capacity;
};

static bool same(const char *a, const char *b)
{
    return a && b && (a == b || strcmp(a, b) == 0);
}

/* ---- Names ---- */

static void append_escaped(struct builder *regex, const char *text, const char *end)
{
    for (; text < end; text++)
        builder_format(regex, "%s%c", strchr("\\^$.[]|()?*+{}", *text) ? "\\" : "", *text);
}

/* Where ".NUMBER." first begins; the name's end if nowhere. */
static const char *find_number(const char *name, int number, const char **after)
{
    char word[16];
    snprintf(word, sizeof word, ".%d.", number);
    const char *found = strstr(name, word);
    *after = found ? found + strlen(word) : name + strlen(name);
    return found ? found : *after;
}

static bool open_column(struct scheme_table *table, struct column *column,
                        const struct quench_module *module)
{
    struct builder beginning = {0}, ending = {0};
    const char *rest, *last;
    append_escaped(&beginning, module->name, find_number(module->name, module->layer, &rest));
    append_escaped(&ending, rest, find_number(rest, module->expert, &last));
    if (*last)
        builder_format(&ending, "\\.\\d+\\.");
    append_escaped(&ending, last, last + strlen(last));
    free(table->beginning);
    table->beginning = builder_finish(&beginning);
    column->ending = builder_finish(&ending);
    column->schemes = NEW(const char *, table->layer_count);
    return table->beginning && column->ending && column->schemes;
}

static void append_digits(struct builder *regex, unsigned digits)
{
    bool several = digits & (digits - 1);
    builder_format(regex, "%s", several ? "[" : "");
    for (int first = 0, last; first < 10; first = last + 1) {
        last = first;
        if (!(digits >> first & 1))
            continue;
        while (digits >> (last + 1) & 1)
            last++;
        builder_format(regex, "%d", first);
        if (last > first)
            builder_format(regex, "%s%d", last > first + 1 ? "-" : "", last);
    }
    builder_format(regex, "%s", several ? "]" : "");
}

static unsigned last_digits(const struct scheme_table *table, const struct column *column,
                            const char *scheme, int tens)
{
    unsigned digits = 0;
    for (int layer = 10 * tens; layer < min64(10 * tens + 10, table->layer_count); layer++)
        digits |= (unsigned)(!scheme || same(column->schemes[layer], scheme)) << layer % 10;
    return digits;
}

/* The layers in which the column has that scheme, or all for NULL: "([0-3]|[12][0-9]|35)". */
static char *layers_regex(const struct scheme_table *table, const struct column *column,
                          const char *scheme)
{
    struct builder regex = {0};
    int parts = 0;
    for (int tens = 0, next; 10 * tens < table->layer_count; tens = next) {
        unsigned digits = last_digits(table, column, scheme, tens);
        for (next = tens + 1;
             tens && next < 10 && last_digits(table, column, scheme, next) == digits;)
            next++;
        if (!digits)
            continue;
        builder_format(&regex, "%s", parts++ ? "|" : "");
        if (tens >= 10)
            builder_format(&regex, "%d", tens);
        else if (tens)
            append_digits(&regex, (1U << next) - (1U << tens));
        append_digits(&regex, digits);
    }
    char *bare = builder_finish(&regex);
    char *whole = bare ? string_format(parts > 1 ? "(%s)" : "%s", bare) : NULL;
    free(bare);
    return whole;
}

/* Prediction layers are numbered after the others, and no rule of a fit may take them. */
static char *all_layers_regex(const struct scheme_table *table)
{
    for (int i = 0; i < table->model->info.module_count; i++)
        if (table->model->modules[i].about.layer >= table->layer_count)
            return layers_regex(table, NULL, NULL);
    return string_copy("\\d+");
}

/* ---- Clauses ---- */

static int count_uses(const struct scheme_table *table, const struct column *first,
                      const struct column *end, const char *scheme)
{
    int count = 0;
    for (const struct column *column = first; column < end; column++)
        for (int layer = 0; column->schemes && layer < table->layer_count; layer++)
            count += same(column->schemes[layer], scheme);
    return count;
}

/* `fallback` wins a draw. */
static const char *commonest(const struct scheme_table *table, const struct allocation *allocation,
                             const struct column *first, const struct column *end,
                             const char *fallback)
{
    int most = count_uses(table, first, end, fallback);
    for (int i = 0; i < allocation->scheme_count; i++) {
        int count = count_uses(table, first, end, allocation->schemes[i].name);
        fallback = count > most ? allocation->schemes[i].name : fallback;
        most = (int)max64(most, count);
    }
    return fallback;
}

static bool add_clause(struct scheme_table *table, struct clause clause)
{
    if (!clause.layers ||
        !RESERVE(table->clauses, table->clause_capacity, table->clause_count + 1)) {
        free(clause.layers);
        return false;
    }
    table->clauses[table->clause_count++] = clause;
    return true;
}

static bool add_exceptions(struct scheme_table *table, const struct column *column)
{
    for (int layer = 0; layer < table->layer_count; layer++) {
        const char *scheme = column->schemes[layer];
        bool is_new = scheme && !same(scheme, column->usual);
        for (int earlier = 0; is_new && earlier < layer; earlier++)
            is_new = !same(column->schemes[earlier], scheme);
        if (is_new && !add_clause(table, (struct clause){column, scheme,
                                                         layers_regex(table, column, scheme)}))
            return false;
    }
    return true;
}

/* ---- Rules ---- */

static enum quench_status add_rule(struct quench_recipe *recipe, const char *pattern,
                                   const char *scheme, struct quench_error *error)
{
    struct quench_rule rule = {pattern, *scheme ? scheme : NULL, false};
    return quench_recipe_insert_rule(recipe, recipe->rule_count, rule, error);
}

static bool is_alike(const struct clause *a, const struct clause *b)
{
    return b->column && same(a->scheme, b->scheme) && same(a->layers, b->layers);
}

/* The length of the whole dotted words with which the endings of all alike clauses begin. */
static size_t common_length(const struct clause *first, const struct clause *end)
{
    const char *ending = first->column->ending;
    size_t length = strlen(ending);
    for (const struct clause *other = first + 1; other < end; other++)
        while (is_alike(first, other) && length &&
               (ending[length - 1] != '.' || strncmp(ending, other->column->ending, length) != 0))
            length--;
    return length;
}

static enum quench_status write_clause(const struct scheme_table *table, struct clause *first,
                                       struct quench_recipe *recipe, struct quench_error *error)
{
    struct clause *end = table->clauses + table->clause_count;
    const char *ending = first->column->ending;
    size_t common = common_length(first, end);
    struct builder regex = {0};
    builder_format(&regex, "re:%s\\.%s\\.%.*s", table->beginning, first->layers, (int)common,
                   ending);
    for (struct clause *other = first; ending[common] && other < end; other++) {
        if (!is_alike(first, other))
            continue;
        builder_format(&regex, "%c%s", other == first ? '(' : '|', other->column->ending + common);
        other->column = NULL;
    }
    builder_format(&regex, "%s$", ending[common] ? ")" : "");
    char *pattern = builder_finish(&regex);
    enum quench_status status =
        pattern ? add_rule(recipe, pattern, first->scheme, error) : FAIL_MEMORY(error);
    free(pattern);
    return status;
}

/* Modules outside the layers get their rules at once. */
static enum quench_status fill_table(struct scheme_table *table,
                                     const struct allocation *allocation,
                                     struct quench_recipe *recipe, struct quench_error *error)
{
    for (int i = 0; i < table->model->info.module_count; i++) {
        if (allocation->bundle_of[i] == NONE)
            continue;
        const struct quench_module *module = &table->model->modules[i].about;
        const struct scheme *scheme = allocation_scheme(allocation, i);
        if (module->layer == NONE) {
            if (scheme)
                TRY(add_rule(recipe, module->name, scheme->name, error));
            continue;
        }
        struct column *column = &table->columns[module->block * QUENCH_ROLE_COUNT + module->role];
        if (!column->schemes && !open_column(table, column, module))
            return FAIL_MEMORY(error);
        column->schemes[module->layer] = scheme ? scheme->name : KEPT;
    }
    return QUENCH_OK;
}

static enum quench_status write_table(struct scheme_table *table,
                                      const struct allocation *allocation,
                                      struct quench_recipe *recipe, struct quench_error *error)
{
    TRY(fill_table(table, allocation, recipe, error));
    struct column *first = table->columns, *end = first + MOST_KINDS;
    table->base = commonest(table, allocation, first, end, allocation->schemes[0].name);
    for (struct column *column = first; column < end; column++) {
        column->usual = commonest(table, allocation, column, column + 1, table->base);
        if (column->schemes && !add_exceptions(table, column))
            return FAIL_MEMORY(error);
    }
    for (const struct column *column = first; column < end; column++)
        if (!same(column->usual, table->base) &&
            !add_clause(table, (struct clause){column, column->usual, all_layers_regex(table)}))
            return FAIL_MEMORY(error);
    for (int64_t i = 0; i < table->clause_count; i++)
        if (table->clauses[i].column)
            TRY(write_clause(table, &table->clauses[i], recipe, error));
    TRY(recipe_set(recipe, KEY_BITS, NULL, error));
    if (allocation->plan->resolution.container->choose_mix)
        TRY(recipe_set(recipe, KEY_PURE, "true", error));
    return recipe_set(recipe, KEY_SCHEME, table->base, error);
}

enum quench_status allocation_write(const struct allocation *allocation,
                                    struct quench_recipe *recipe, struct quench_error *error)
{
    const struct quench_model *model = allocation->plan->model;
    struct scheme_table table = {.model = model, .layer_count = model->info.layer_count};
    enum quench_status status = write_table(&table, allocation, recipe, error);
    for (int i = 0; i < MOST_KINDS; i++) {
        free(table.columns[i].ending);
        free((void *)table.columns[i].schemes);
    }
    for (int64_t i = 0; i < table.clause_count; i++)
        free(table.clauses[i].layers);
    free(table.clauses);
    free(table.beginning);
    return status;
}
