/*
 * The model's modules as a foldable tree. Node i below module_count is module i, the root comes
 * next, and every other group comes after its parent.
 */
#ifndef QUENCH_UI_OUTLINE_H
#define QUENCH_UI_OUTLINE_H

#include "engine/quench.h"
#include "ui/support.h"

enum { SEVERAL_RULES = -2 };

/* Over the modules of a node that pass the filter. */
struct totals {
    int modules, marked, lit;
    int64_t parameters, bytes;
    int64_t hessian_bytes; /* the largest */
    double error_sum;
    int error_count;
    double kl, sensitivity; /* as the probe has them, summed */
    int64_t probed_parameters;
    int changeable;     /* the rest describes these alone, so that routers do not make a mixture */
    const char *scheme; /* "BF16" and "dropped" too; NULL if they differ */
    int low_bits, high_bits;
    int rule;
};

/* As it is stored: a scheme, "BF16" or "dropped". */
const char *module_type(const struct quench_model *model, const struct quench_module_plan *plan);
void totals_add(struct totals *sum, const struct totals *part);
/* For each weight, scales included. */
double totals_bits(const struct totals *totals);

enum { MOST_TYPES = 32 };

/* The largest first. */
struct type_shares {
    struct type_share {
        const char *name;
        int bits;
        bool changeable; /* not only routers have it */
        int64_t bytes, parameters;
    } items[MOST_TYPES];
    int count;
    int64_t bytes;
};

/* As many as fit, routers' aside: "Q4_K Q6_K +2". */
struct words types_in_words(const struct type_shares *types, int width);

struct module_error {
    double error;
    const char *scheme; /* under which it was measured; NULL if it was not */
};

/* {0} has none. */
struct module_errors {
    struct module_error *modules;
    struct text_list schemes;
};

struct module_errors module_errors_of(const struct quench_model *model,
                                      const struct quench_run_detail *detail);
void module_errors_free(struct module_errors *errors);

struct node {
    int parent, next, depth;
};

struct group {
    int key; /* unique among its siblings */
    int first_child, last_child;
    int module;   /* the first below it */
    bool uniform; /* its children are one role of many experts */
    bool open[2]; /* without a filter, and with one */
    bool was_open;
    struct words label;
    struct totals totals;
};

struct outline {
    const struct quench_model *model;
    int module_count, group_count;
    bool by_role, filtered;
    bool gguf; /* the plan's format, whose names are then shown and searched */
    struct node *nodes;
    struct group *groups;
    bool *passes, *marked, *lit; /* for each module */
    char *light;                 /* the text that `lit` stands for */
    bool light_is_rule;
    struct module_errors errors;
    double largest_error;                   /* of those that the plan's schemes would give again */
    struct quench_similarity *similarities; /* by layer, from the first */
    int similarity_count;
    const struct quench_plan *plan;
    const struct quench_probe *probe; /* NULL without a plan, too */
    double *kl_parts;                 /* for each module */
    double kl, mean_sensitivity;      /* of the whole model; the second for one weight */
    int *rows;                        /* the nodes that show */
    int row_count;
    int selected, was_selected; /* nodes */
};

void outline_open(struct outline *outline, const struct quench_model *model);
void outline_close(struct outline *outline);
void outline_regroup(struct outline *outline, bool by_role);

/* A filter or a search is a pattern if it looks like one, and else a part of the name. */
bool outline_match(const struct outline *outline, const char *text, bool *matches,
                   struct quench_error *error);
void outline_filter(struct outline *outline, const char *text);
/* Lights up the matches of a rule's pattern, or of a search. */
void outline_light(struct outline *outline, const char *text, bool is_rule);

/* Takes the errors over, and leaves the old ones in their place. */
void outline_swap_errors(struct outline *outline, struct module_errors *errors);
/* Copies the run's layer similarities; NULL for none. */
void outline_set_similarities(struct outline *outline, const struct quench_run_detail *detail);
/* A layer's cosine, or that of the sublayer that the node lies in. NaN if there is none. */
double outline_similarity(const struct outline *outline, int node);
/* Brings the totals up to date. Plan and probe may be NULL, and must last while they are read. */
void outline_sum(struct outline *outline, const struct quench_plan *plan,
                 const struct quench_probe *probe);
/* For each weight, as a multiple of the model's mean. NaN if there is none. */
double outline_sensitivity(const struct outline *outline, const struct totals *totals);
struct totals outline_totals(const struct outline *outline, int node);
void outline_add_types(const struct outline *outline, int node, struct type_shares *types);
struct type_shares outline_types(const struct outline *outline, int node);

typedef double outline_sort_key(const struct outline *outline, int node, const void *context);
/* Lists the rows, siblings by rising key (NULL for running order). Returns the selected row. */
int outline_list(struct outline *outline, outline_sort_key *key, const void *context);

/* NULL for a module. */
struct group *outline_group(const struct outline *outline, int node);
bool *outline_openness(const struct outline *outline, int node);
int outline_first_module(const struct outline *outline, int node);
/* Whether the node is one role of a layer's experts, or a module that is in no such group. */
bool outline_is_tensor(const struct outline *outline, int node);
/* "MTP", "vision", "audio" or "unused". */
const char *outline_extra_kind(const struct quench_module *module);
/* What follows the layer's number. */
const char *outline_name_in_layer(const struct quench_module *module);
/* "ffn_down_exps". Empty unless the format is GGUF and has a name for the module. */
struct words outline_tensor_stem(const struct outline *outline, int module);
const char *outline_label(const struct outline *outline, int node, struct words *buffer);
/* "layer 3 › attention". The caller frees. */
char *outline_path(const struct outline *outline, int node);
bool outline_contains(const struct outline *outline, int node, int module);
/* Selects the node and unfolds what hides it. */
void outline_reveal(struct outline *outline, int node);
/* For a search, which opens rows as it is typed and closes them as it moves on. */
void outline_save_folds(struct outline *outline);
void outline_restore_folds(struct outline *outline);
/* Folds everything if anything is open; else unfolds all but the lists of experts. */
void outline_fold_all(struct outline *outline);

#endif
