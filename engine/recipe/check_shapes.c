/* The serving checks on shapes: the split over cards, and the kernels' tiles. */
#include <inttypes.h>
#include <stdio.h>

#include "engine/base/numbers.h"
#include "engine/recipe/checks.h"

enum { SHORT_SIDE = 64, LONG_SIDE = 128, SMALLEST_GROUP = 32 };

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

static int64_t head_count(const struct quench_model *model, const char *key)
{
    return max64(0, json_integer_value(json_object_get(model->text_config, key)));
}

/* ---- The split over cards ---- */

bool check_heads(struct serving *serving)
{
    const struct quench_model *model = serving->qconfig->model;
    int64_t heads = head_count(model, "num_attention_heads");
    int64_t kv_heads = head_count(model, "num_key_value_heads");
    /* Key heads are repeated when there are more cards than heads. */
    if (heads % serving->cards == 0 &&
        (kv_heads % serving->cards == 0 || serving->cards % kv_heads == 0))
        return true;
    serving_object(serving, LOAD_STOPS, 0,
                   "%" PRId64 " attention heads with %" PRId64
                   " key heads do not split over %" PRId64
                   " cards: choose a --tensor-parallel that divides both",
                   heads, kv_heads ? kv_heads : heads, serving->cards);
    return false;
}

static void object_to_cut_groups(struct serving *serving, const struct quench_module *module,
                                 const struct scheme *scheme)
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
    serving_object(serving, LOAD_STOPS, (uint64_t)(module->columns * group),
                   "%s has %" PRId64 " columns, %" PRId64 " on each of %" PRId64
                   " cards, which cuts through its groups of %" PRId64 ": use %s, or fewer cards%s",
                   module->name, module->columns, share, serving->cards, group, choice,
                   module->expert >= 0 ? ", or serve with expert parallelism" : "");
}

void check_split(struct serving *serving, int index)
{
    const struct quench_module *module = served_module(serving, index);
    const struct scheme *scheme = qconfig_scheme(serving->qconfig, index);
    if (cut_of(module) != CUT_COLUMNS)
        return;
    if (module->columns % serving->cards)
        serving_object(serving, LOAD_STOPS, (uint64_t)module->columns,
                       "%s has %" PRId64 " columns, which do not split over %" PRId64
                       " cards: choose another --tensor-parallel",
                       module->name, module->columns, serving->cards);
    else if (scheme && scheme->grid.group && module->columns / serving->cards % scheme->grid.group)
        object_to_cut_groups(serving, module, scheme);
}

/* ---- Kernels ---- */

static int64_t rows_on_card(const struct serving *serving, const struct quench_module *module)
{
    int64_t kv_heads = head_count(serving->qconfig->model, "num_key_value_heads");
    bool repeated = kv_heads && (module->role == QUENCH_ROLE_K || module->role == QUENCH_ROLE_V);
    if (cut_of(module) != CUT_ROWS)
        return module->rows;
    return module->rows / (repeated ? min64(serving->cards, kv_heads) : serving->cards);
}

/* The kernel sees fused modules as one matrix. */
static int64_t fused_rows_on_card(const struct serving *serving, int first)
{
    const struct quench_model *model = serving->qconfig->model;
    int64_t rows = 0;
    for (int i = first; i < min64(first + FUSED_REACH, model->info.module_count); i++)
        if (model->modules[i].about.fused == first)
            rows += rows_on_card(serving, &model->modules[i].about);
    return rows;
}

static void require_multiple(struct serving *serving, const struct quench_module *module,
                             enum cut side, int64_t size, int64_t unit)
{
    bool split = serving->cards > 1 && cut_of(module) == side;
    if (size % unit)
        serving_object(serving, LOAD_STOPS, (uint64_t)(2 * size + (side == CUT_ROWS)),
                       "%s has no kernel for %s, with %" PRId64 " %s%s where Marlin needs a "
                       "multiple of %" PRId64 ": %signore such modules, or use --format awq",
                       serving->server, module->name, size, side == CUT_ROWS ? "rows" : "columns",
                       split ? " on each card" : "", unit, split ? "use fewer cards, " : "");
}

/* A tile is 64 rows by 128 columns, or 128 by 64. */
void check_tiles(struct serving *serving, int index, bool any_tile)
{
    const struct quench_module *module = served_module(serving, index);
    bool cut = cut_of(module) == CUT_COLUMNS;
    int64_t columns = cut ? module->columns / serving->cards : module->columns;
    /* An expert's rows are the columns of its other projections, and a vocabulary is padded. */
    if (module->expert >= 0) {
        require_multiple(serving, module, CUT_COLUMNS, columns, cut ? SHORT_SIDE : LONG_SIDE);
    } else if (module->fused == index) {
        int64_t rows = fused_rows_on_card(serving, index);
        bool tall = any_tile && round_up(rows, SHORT_SIDE) % LONG_SIDE == 0;
        require_multiple(serving, module, CUT_COLUMNS, columns, tall ? SHORT_SIDE : LONG_SIDE);
        if (!any_tile && module->role != QUENCH_ROLE_HEAD)
            require_multiple(serving, module, CUT_ROWS, rows, SHORT_SIDE);
    }
}

/* Fused modules share one matrix of block scales, so only the last may end inside a block. */
void check_blocks(struct serving *serving, int index)
{
    const struct quench_model *model = serving->qconfig->model;
    const struct quench_module *module = &model->modules[index].about;
    int64_t rows = rows_on_card(serving, module);
    bool followed = index + 1 < model->info.module_count &&
                    model->modules[index + 1].about.fused == module->fused;
    if (cut_of(module) == CUT_ROWS && rows % SCALE_ROWS && (serving->cards > 1 || followed))
        serving_object(serving, LOAD_STOPS, (uint64_t)rows,
                       "%s has %" PRId64 " rows%s, and %s needs whole blocks of %d there: use "
                       "FP8_DYNAMIC%s",
                       module->name, rows, serving->cards > 1 ? " on each card" : "",
                       serving->server, SCALE_ROWS, serving->cards > 1 ? ", or fewer cards" : "");
}
