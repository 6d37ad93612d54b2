/*
 * From a scheme for each module to few rules. The commonest scheme is the base. A role whose own
 * commonest differs gets a rule for all its layers, with the exceptions before it, and roles that
 * agree in both scheme and layers share a rule: model.layers.{0-2,9}.mlp.{gate_proj,up_proj}.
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
    char *beginning, *ending; /* globs for what lies before and after ".LAYER." */
    const char **schemes;     /* for each layer; NULL where there is nothing to choose */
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
    struct column *columns;
    const char *base;
    struct clause *clauses;
    int64_t column_count, column_capacity, clause_count, clause_capacity;
};

static bool same(const char *a, const char *b)
{
    return a && b && (a == b || strcmp(a, b) == 0);
}

/* ---- Names ---- */

static const char *find_number(const char *name, int number)
{
    char word[16];
    snprintf(word, sizeof word, ".%d.", number);
    return strstr(name, word);
}

/* A glob for what precedes the first ".NUMBER.", or for all. *name moves past that. */
static char *take_until_number(const char **name, int number)
{
    const char *start = *name, *found = find_number(start, number);
    *name = found ? strchr(found + 1, '.') + 1 : start + strlen(start);
    return quench_glob_literal(start, (size_t)((found ? found : *name) - start));
}

static void column_free(struct column *column)
{
    free(column->beginning);
    free(column->ending);
    free((void *)column->schemes);
}

/* One role can have two names, where layers differ in their attention. NONE without memory. */
static int find_column(struct scheme_table *table, const struct quench_module *module)
{
    const char *rest = module->name;
    struct column column = {take_until_number(&rest, module->layer),
                            .schemes = NEW(const char *, table->layer_count)};
    char *middle = take_until_number(&rest, module->expert);
    char *last = quench_glob_literal(rest, strlen(rest));
    column.ending =
        middle && last ? string_format("%s%s%s", middle, *last ? ".*." : "", last) : NULL;
    free(middle);
    free(last);
    int index = 0;
    while (index < table->column_count &&
           !(same(table->columns[index].ending, column.ending) &&
             same(table->columns[index].beginning, column.beginning)))
        index++;
    if (index == table->column_count && column.beginning && column.ending && column.schemes &&
        RESERVE(table->columns, table->column_capacity, index + 1))
        table->columns[table->column_count++] = column;
    else
        column_free(&column);
    return index < table->column_count ? index : NONE;
}

/* The layers in which the column has that scheme, or with `rest` all from its first to its last. */
static char *layers_glob(const struct scheme_table *table, const struct column *column,
                         const char *scheme, bool rest)
{
    uint8_t *memberships = NEW(uint8_t, table->layer_count);
    for (int layer = 0; memberships && layer < table->layer_count; layer++)
        memberships[layer] = !column->schemes[layer]                        ? QUENCH_MEMBER_EITHER
                             : rest || same(column->schemes[layer], scheme) ? QUENCH_MEMBER_IN
                                                                            : QUENCH_MEMBER_OUT;
    char *glob = memberships ? quench_glob_numbers(memberships, table->layer_count) : NULL;
    free(memberships);
    return glob;
}

/* ---- Clauses ---- */

static int count_uses(const struct scheme_table *table, const struct column *first,
                      const struct column *end, const char *scheme)
{
    int count = 0;
    for (const struct column *column = first; column < end; column++)
        for (int layer = 0; layer < table->layer_count; layer++)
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
        if (is_new &&
            !add_clause(table,
                        (struct clause){column, scheme, layers_glob(table, column, scheme, false)}))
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
    return b->column && same(a->scheme, b->scheme) && same(a->layers, b->layers) &&
           same(a->column->beginning, b->column->beginning);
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
    struct builder glob = {0};
    builder_format(&glob, "%s.%s.%.*s", first->column->beginning, first->layers, (int)common,
                   ending);
    for (struct clause *other = first; ending[common] && other < end; other++) {
        if (!is_alike(first, other))
            continue;
        builder_format(&glob, "%c%s", other == first ? '{' : ',', other->column->ending + common);
        other->column = other == first ? other->column : NULL;
    }
    builder_format(&glob, "%s", ending[common] ? "}" : "");
    char *pattern = builder_finish(&glob);
    enum quench_status status =
        pattern ? add_rule(recipe, pattern, first->scheme, error) : FAIL_MEMORY(error);
    free(pattern);
    return status;
}

static enum quench_status add_lone_rule(struct quench_recipe *recipe,
                                        const struct quench_module *module, const char *scheme,
                                        struct quench_error *error)
{
    const char *experts = module->expert >= 0 ? strstr(module->name, ".experts.") : NULL;
    char *pattern = experts ? string_format("%.*s.experts.*%s", (int)(experts - module->name),
                                            module->name, strrchr(module->name, '.'))
                            : string_copy(module->name);
    enum quench_status status =
        pattern ? add_rule(recipe, pattern, scheme, error) : FAIL_MEMORY(error);
    free(pattern);
    return status;
}

/* Modules outside the layers get their rules at once. */
static enum quench_status fill_table(struct scheme_table *table,
                                     const struct allocation *allocation,
                                     struct quench_recipe *recipe, struct quench_error *error)
{
    int columns[QUENCH_ROLE_COUNT], bundles[QUENCH_ROLE_COUNT]; /* of the last in each role */
    memset(columns, NONE, sizeof columns);
    memset(bundles, NONE, sizeof bundles);
    for (int i = 0; i < table->model->info.module_count; i++) {
        if (allocation->bundle_of[i] == NONE)
            continue;
        const struct quench_module *module = &table->model->modules[i].about;
        const struct scheme *scheme = allocation_scheme(allocation, i);
        if (module->layer == NONE ||
            (module->extra &&
             (strstr(module->name, "mtp") || !find_number(module->name, module->layer)))) {
            if (scheme && module->expert <= 0)
                TRY(add_lone_rule(recipe, module, scheme->name, error));
            continue;
        }
        int *column = &columns[module->role];
        if (module->expert <= 0 || allocation->bundle_of[i] != bundles[module->role])
            *column = find_column(table, module);
        if (*column == NONE)
            return FAIL_MEMORY(error);
        bundles[module->role] = allocation->bundle_of[i];
        table->columns[*column].schemes[module->layer] = scheme ? scheme->name : KEPT;
    }
    return QUENCH_OK;
}

static enum quench_status write_table(struct scheme_table *table,
                                      const struct allocation *allocation,
                                      struct quench_recipe *recipe, struct quench_error *error)
{
    TRY(fill_table(table, allocation, recipe, error));
    struct column *first = table->columns, *end = first + table->column_count;
    table->base = commonest(table, allocation, first, end, allocation->schemes[0].name);
    for (struct column *column = first; column < end; column++) {
        column->usual = commonest(table, allocation, column, column + 1, table->base);
        if (!add_exceptions(table, column))
            return FAIL_MEMORY(error);
    }
    for (const struct column *column = first; column < end; column++)
        if (!same(column->usual, table->base) &&
            !add_clause(table, (struct clause){column, column->usual,
                                               layers_glob(table, column, NULL, true)}))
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
    for (int i = 0; i < model->info.module_count; i++)
        table.layer_count = (int)max64(table.layer_count, model->modules[i].about.layer + 1);
    enum quench_status status = write_table(&table, allocation, recipe, error);
    for (int64_t i = 0; i < table.column_count; i++)
        column_free(&table.columns[i]);
    for (int64_t i = 0; i < table.clause_count; i++)
        free(table.clauses[i].layers);
    free(table.clauses);
    free(table.columns);
    return status;
}
