/* The serving checks on shapes: the split over cards, and the kernels' tiles. */
#include <inttypes.h>
#include <stdio.h>

#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/recipe/checks.h"
#include "engine/recipe/faults.h"

enum { MARLIN_ROWS = 64, MARLIN_COLUMNS = 128, MARLIN_EXPERT_WIDTH = 64, SMALLEST_GROUP = 32 };

enum cut { CUT_NONE, CUT_ROWS, CUT_COLUMNS };

static enum cut cut_of(const struct quench_module *module)
{
    switch (module->role) {
    case QUENCH_ROLE_Q:
    case QUENCH_ROLE_K:
    case QUENCH_ROLE_V:
    case QUENCH_ROLE_QKV:
    case QUENCH_ROLE_Q_B:
    case QUENCH_ROLE_KV_B:
    case QUENCH_ROLE_GATE:
    case QUENCH_ROLE_UP:
    case QUENCH_ROLE_GATE_UP:
        return CUT_ROWS;
    case QUENCH_ROLE_O:
    case QUENCH_ROLE_DOWN:
        return CUT_COLUMNS;
    default:
        return CUT_NONE;
    }
}

/* One expert stands for its layer's: if they are stored differently, that is reported already. */
static bool is_checked(const struct quench_module *module)
{
    return module->expert <= 0 && !module->extra;
}

static int64_t head_count(const struct quench_model *model, const char *key)
{
    return max64(0, json_integer_value(json_object_get(model->text_config, key)));
}

static uint64_t shape_cause(int check, int64_t size, const struct scheme *scheme)
{
    return hash_number(hash_number((uint64_t)check, (uint64_t)size),
                       scheme ? (uint64_t)scheme->grid.group : 0);
}

/* ---- The split over cards ---- */

static bool check_heads(const struct serving *serving)
{
    const struct quench_model *model = serving->qconfig->model;
    int64_t heads = head_count(model, "num_attention_heads");
    int64_t kv_heads = head_count(model, "num_key_value_heads");
    /* Key heads are repeated when there are more cards than heads. */
    if (heads % serving->cards == 0 &&
        (kv_heads % serving->cards == 0 || serving->cards % kv_heads == 0))
        return true;
    notes_add(serving->notes, serving->severity,
              "%" PRId64 " attention heads with %" PRId64 " key heads do not split over %" PRId64
              " cards: choose a --tensor-parallel that divides both",
              heads, kv_heads ? kv_heads : heads, serving->cards);
    return false;
}

static void explain_group_split(const struct serving *serving, const struct quench_module *module,
                                const struct scheme *scheme, struct quench_error *fault)
{
    int64_t group = scheme->grid.group;
    int64_t share = module->columns / serving->cards, smaller = 128;
    while (smaller >= SMALLEST_GROUP && share % smaller)
        smaller /= 2;
    char choice[48] = "one scale a row (--group-size -1)";
    if (scheme->grid.kind != GRID_INTEGER)
        snprintf(choice, sizeof choice, "FP8_DYNAMIC");
    else if (smaller >= SMALLEST_GROUP)
        snprintf(choice, sizeof choice, "--group-size %" PRId64, smaller);
    error_set(fault, QUENCH_BAD_INPUT,
              "%s has %" PRId64 " columns, %" PRId64 " on each of %" PRId64
              " cards, which cuts through its groups of %" PRId64 ": use %s, or fewer cards%s",
              module->name, module->columns, share, serving->cards, group, choice,
              module->expert >= 0 ? ", or serve with expert parallelism" : "");
}

void check_split(const struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    if (!check_heads(serving))
        return;
    struct faults faults = {0};
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *module = &qconfig->model->modules[i].about;
        if (!is_checked(module) || cut_of(module) != CUT_COLUMNS)
            continue;
        const struct scheme *scheme = qconfig->scheme_count ? qconfig_scheme(qconfig, i) : NULL;
        int64_t group = scheme && scheme->grid.group ? scheme->grid.group : 1;
        if (module->columns % (serving->cards * group) == 0)
            continue;
        struct quench_error *fault = faults_add(&faults, shape_cause(0, module->columns, scheme));
        if (fault && scheme && module->columns % serving->cards == 0)
            explain_group_split(serving, module, scheme, fault);
        else if (fault)
            error_set(fault, QUENCH_BAD_INPUT,
                      "%s has %" PRId64 " columns, which do not split over %" PRId64
                      " cards: choose another --tensor-parallel",
                      module->name, module->columns, serving->cards);
    }
    faults_report(&faults, serving->severity, "places", serving->notes);
}

/* ---- Kernels ---- */

static const char *kernel_objection(const struct serving *serving, const struct scheme *scheme)
{
    const struct grid *grid = &scheme->grid;
    if (grid->kind != GRID_INTEGER)
        return NULL;
    if (scheme->inputs.kind != INPUTS_KEPT)
        return grid->bits == 8 && grid->group && !scheme->packed ? "use W8A8, with one scale a row"
                                                                 : NULL;
    if (format_is(serving, "gptq") && !grid->symmetric)
        return "the gptq format must be symmetric, so remove asym or use --format awq";
    if (grid->bits != 4 && grid->bits != 8)
        return "use 4 or 8 bits";
    if (grid->bits == 8 && !grid->symmetric)
        return "8 bits must be symmetric, so remove asym";
    if (grid->group != 0 && grid->group != 32 && grid->group != 64 && grid->group != 128)
        return "use a group size of 32, 64 or 128, or -1 for one scale a row";
    return NULL;
}

static int64_t rows_on_card(const struct serving *serving, const struct quench_module *module)
{
    int64_t kv_heads = head_count(serving->qconfig->model, "num_key_value_heads");
    bool repeated = kv_heads && (module->role == QUENCH_ROLE_K || module->role == QUENCH_ROLE_V);
    if (cut_of(module) != CUT_ROWS)
        return module->rows;
    return module->rows / (repeated ? min64(serving->cards, kv_heads) : serving->cards);
}

/* The kernel sees fused modules as one matrix. They lie within a few places of the first. */
static int64_t fused_rows_on_card(const struct serving *serving, int first)
{
    enum { REACH = 4 };
    const struct quench_model *model = serving->qconfig->model;
    int64_t rows = 0;
    for (int i = first; i < min64(first + REACH, model->info.module_count); i++)
        if (model->modules[i].about.fused == first)
            rows += rows_on_card(serving, &model->modules[i].about);
    return rows;
}

static void require_multiple(const struct serving *serving, const struct quench_module *module,
                             enum cut side, int64_t size, int64_t unit, struct faults *faults)
{
    struct quench_error *fault =
        size % unit ? faults_add(faults, shape_cause((int)side, size, NULL)) : NULL;
    if (!fault)
        return;
    bool split = serving->cards > 1 && cut_of(module) == side;
    error_set(fault, QUENCH_BAD_INPUT,
              "%s has no kernel for %s, with %" PRId64 " %s%s where Marlin needs a multiple of "
              "%" PRId64 ": %signore such modules, or serve with transformers",
              serving->server, module->name, size, side == CUT_ROWS ? "rows" : "columns",
              split ? " on each card" : "", unit, split ? "use fewer cards, " : "");
}

static void check_tiles(const struct serving *serving, int index, struct faults *faults)
{
    const struct quench_module *module = &serving->qconfig->model->modules[index].about;
    bool cut = cut_of(module) == CUT_COLUMNS;
    int64_t columns = cut ? module->columns / serving->cards : module->columns;
    require_multiple(serving, module, CUT_COLUMNS, columns,
                     cut && module->expert >= 0 ? MARLIN_EXPERT_WIDTH : MARLIN_COLUMNS, faults);
    /* An expert's rows are the columns of its other projections, and a vocabulary is padded. */
    if (module->expert < 0 && module->role != QUENCH_ROLE_HEAD && module->fused == index)
        require_multiple(serving, module, CUT_ROWS, fused_rows_on_card(serving, index), MARLIN_ROWS,
                         faults);
}

/* Joined modules share one matrix of block scales, so only the last may end inside a block. */
static void check_blocks(const struct serving *serving, int index, struct faults *faults)
{
    const struct quench_model *model = serving->qconfig->model;
    const struct quench_module *module = &model->modules[index].about;
    int64_t rows = rows_on_card(serving, module);
    bool followed = index + 1 < model->info.module_count &&
                    model->modules[index + 1].about.fused == module->fused;
    if (cut_of(module) != CUT_ROWS || rows % SCALE_ROWS == 0 || (serving->cards == 1 && !followed))
        return;
    struct quench_error *fault = faults_add(faults, shape_cause(SCALE_ROWS, rows, NULL));
    if (fault)
        error_set(fault, QUENCH_BAD_INPUT,
                  "%s has %" PRId64 " rows%s, and %s needs whole blocks of %d there: use "
                  "FP8_DYNAMIC%s",
                  module->name, rows, serving->cards > 1 ? " on each card" : "", serving->server,
                  SCALE_ROWS, serving->cards > 1 ? ", or fewer cards" : "");
}

static void check_scheme(const struct serving *serving, const struct scheme *scheme)
{
    const char *objection = kernel_objection(serving, scheme);
    if (objection)
        notes_add(serving->notes, serving->severity, "%s has no kernel for %s: %s", serving->server,
                  scheme->name, objection);
    if (scheme->inputs.kind == INPUTS_INT8 && scheme->grid.bits == 4 && !scheme->packed)
        notes_add(serving->notes, QUENCH_WARNING,
                  "vLLM 0.32 has no kernel for %s on NVIDIA cards: for those use %s-packed",
                  scheme->name, scheme->name);
}

void check_kernels(const struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    for (int i = 0; i < qconfig->scheme_count; i++)
        check_scheme(serving, &qconfig->schemes[i]);
    struct faults faults = {0};
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *module = &qconfig->model->modules[i].about;
        const struct scheme *scheme = qconfig_scheme(qconfig, i);
        if (!scheme || !is_checked(module) || quench_role_is_table(module->role))
            continue;
        if (scheme->grid.scaling == SCALING_BLOCK)
            check_blocks(serving, i, &faults);
        /* Marlin serves weight-only schemes. AWQ has slower kernels for the shapes that it cannot.
         */
        if (scheme->inputs.kind == INPUTS_KEPT && !format_is(serving, "awq"))
            check_tiles(serving, i, &faults);
    }
    faults_report(&faults, serving->severity, "places", serving->notes);
}
