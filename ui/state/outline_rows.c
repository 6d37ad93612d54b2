/* Which of the outline's nodes show, and in which order. */
#include "ui/state/outline.h"

struct sibling {
    double key;
    int order, node;
};

static int compare_siblings(const void *left, const void *right)
{
    const struct sibling *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->order - b->order;
}

static bool has_modules(const struct outline *outline, int node)
{
    const struct group *group = outline_group(outline, node);
    return group ? group->totals.modules > 0 : outline->passes[node];
}

static void list_children(struct outline *outline, int parent, outline_sort_key *key,
                          const void *context)
{
    const struct group *group = outline_group(outline, parent);
    struct sibling *siblings =
        must(reallocarray(NULL, group->totals.modules + 1, sizeof *siblings));
    int count = 0;
    for (int node = group->first_child; node >= 0; node = outline->nodes[node].next) {
        if (has_modules(outline, node)) {
            siblings[count] = (struct sibling){key ? key(outline, node, context) : 0, count, node};
            count++;
        }
    }
    if (key)
        qsort(siblings, count, sizeof *siblings, compare_siblings);
    for (int i = 0; i < count; i++) {
        const bool *open = outline_openness(outline, siblings[i].node);
        outline->rows[outline->row_count++] = siblings[i].node;
        if (open && *open)
            list_children(outline, siblings[i].node, key, context);
    }
    free(siblings);
}

int outline_list(struct outline *outline, outline_sort_key *key, const void *context)
{
    outline->row_count = 0;
    list_children(outline, outline->module_count, key, context);
    for (int node = outline->selected; node >= 0; node = outline->nodes[node].parent) {
        for (int row = 0; row < outline->row_count; row++) {
            if (outline->rows[row] == node) {
                outline->selected = node;
                return row;
            }
        }
    }
    if (outline->row_count)
        outline->selected = outline->rows[0];
    return 0;
}

void outline_reveal(struct outline *outline, int node)
{
    outline->selected = node;
    while ((node = outline->nodes[node].parent) > outline->module_count)
        *outline_openness(outline, node) = true;
}

void outline_save_folds(struct outline *outline)
{
    outline->was_selected = outline->selected;
    for (int i = 0; i < outline->group_count; i++)
        outline->groups[i].was_open = outline->groups[i].open[outline->filtered];
}

void outline_restore_folds(struct outline *outline)
{
    outline->selected = outline->was_selected;
    for (int i = 0; i < outline->group_count; i++)
        outline->groups[i].open[outline->filtered] = outline->groups[i].was_open;
}

void outline_fold_all(struct outline *outline)
{
    bool any_open = false;
    for (int i = 1; i < outline->group_count; i++)
        any_open |= outline->groups[i].open[outline->filtered];
    for (int i = 1; i < outline->group_count; i++)
        outline->groups[i].open[outline->filtered] = !any_open && !outline->groups[i].uniform;
}
