/* What the steps of recipe_resolve share. They are listed in their order. */
#ifndef QUENCH_RECIPE_RESOLVING_H
#define QUENCH_RECIPE_RESOLVING_H

#include "engine/recipe/recipe.h"
#include "engine/recipe/resolve.h"

/* Why a module does not get what its rule asks for. The greatest that applies to a rule is told. */
enum overruling { OBEYED, BY_ROUTER, BY_ROTATION, BY_OPTION, BY_DROPPING, BY_TYING, BY_FALLBACK };

/* What the base scheme, a rule or an option asks for. */
struct scheme_request {
    enum quench_action action;
    struct scheme scheme;
    enum overruling overruling;
};

/* As in llama-quantize, options give the embedding and the head a type, and beat any rule. */
enum { TYPE_OPTION_COUNT = 2 };

struct resolving {
    const struct quench_recipe *recipe;
    const struct quench_model *model;
    struct resolution *resolution;
    struct notes *notes;
    struct scheme_request *requests;                  /* the base, then one for each rule */
    struct scheme_request options[TYPE_OPTION_COUNT]; /* QUENCH_KEEP if not given */
};

enum quench_status requests_read_base(const struct resolving *resolving,
                                      struct quench_error *error);
void resolving_choose_method(const struct resolving *resolving);
/* Those of the options and the rules, once these are matched. Then every group is settled. */
enum quench_status requests_read(struct resolving *resolving, struct quench_error *error);
/* Gives each module what is asked for it, or says why not. */
void resolving_assign(const struct resolving *resolving);

/* An embedding that is the head too takes the head's wish, unless it has one of its own. */
const struct scheme_request *request_asked(const struct resolving *resolving, int index);
/* The same, as the format allows. NULL for a module that is kept whatever the schemes are. */
const struct scheme_request *request_for(const struct resolving *resolving, int index);
bool resolving_leaves_out(const struct resolving *resolving, int index);
/* A scheme that names no group gets the largest up to the recipe's that suits the module. */
enum quench_status request_parse_for(const struct resolution *resolution, int module,
                                     const char *text, struct scheme *scheme,
                                     struct quench_error *error);

#endif
