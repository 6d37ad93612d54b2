#include "engine/recipe/gguf_types.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/metadata.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/recipe/contest.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/recipe.h"

/* What the base scheme, a rule or an option asks for. */
struct wish {
    const struct mix *mix; /* NULL keeps the source's type */
    bool pure;
};

struct assigning {
    const struct quench_recipe *recipe;
    const struct quench_model *model;
    struct resolution *resolution;
    struct notes *notes;
    struct wish *wishes; /* the base, then one for each rule */
    struct faults refusals, fallbacks;
};

/* Outside the base scheme, Q4_K is the type and Q4_K_M whatever that mix would choose. */
static struct wish wish_of(const char *scheme)
{
    enum gguf_type type;
    return (struct wish){mix_find(scheme), gguf_type_find(scheme, &type)};
}

static void read_rules(struct assigning *assigning)
{
    for (int i = 0; i < assigning->recipe->rule_count; i++) {
        const struct rule *rule = &assigning->recipe->rules[i];
        if (!rule->scheme || scheme_is_drop(rule->scheme))
            continue;
        assigning->wishes[i + 1] = wish_of(rule->scheme);
        struct scheme unused;
        struct quench_error cause, *fault = NULL;
        if (assigning->resolution->container->parse_scheme(assigning->model, rule->scheme, &unused,
                                                           &cause) != QUENCH_OK)
            fault = faults_add(&assigning->refusals, hash_string(0, rule->scheme));
        if (fault)
            error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s': %s", rule->pattern,
                      cause.message);
    }
}

/* As in llama-quantize, the two options beat any rule, and a tied head is the embedding. */
static struct wish wish_for(const struct assigning *assigning, int module)
{
    const struct decoder *decoder = assigning->model->decoder;
    const int *winners = assigning->resolution->winners;
    bool embedding = module == decoder->embedding;
    bool head = module == decoder->head ||
                (embedding && assigning->model->modules[decoder->head].about.tied);
    const char *option =
        embedding ? recipe_text(assigning->recipe, KEY_TOKEN_EMBEDDING_TYPE) : NULL;
    if (!option && head)
        option = recipe_text(assigning->recipe, KEY_OUTPUT_TENSOR_TYPE);
    if (option)
        return wish_of(option);
    return assigning->wishes[winners[head && winners[module] == NONE ? decoder->head : module] + 1];
}

static enum gguf_type type_wanted(const struct assigning *assigning, struct wish wish, int module)
{
    if (!wish.mix)
        return gguf_element_type(assigning->model->float_type);
    bool informed = assigning->resolution->method->statistic != STATISTIC_NONE;
    return wish.pure ? wish.mix->type : mix_type(wish.mix, assigning->model, module, informed);
}

static int scheme_index(struct blueprint *blueprint, enum gguf_type type)
{
    for (int i = 0; i < blueprint->scheme_count; i++)
        if (blueprint->schemes[i].code == (int)type)
            return i;
    blueprint->schemes[blueprint->scheme_count] = gguf_scheme(type);
    return blueprint->scheme_count++;
}

static void remark_fallback(struct assigning *assigning, int module, enum gguf_type wanted)
{
    const struct quench_module *about = &assigning->model->modules[module].about;
    bool latent = about->role == QUENCH_ROLE_KV_B;
    struct quench_error *fault =
        faults_add(&assigning->fallbacks, latent ? 0 : hash_number(wanted, about->columns));
    struct scheme scheme = gguf_scheme(wanted);
    if (fault)
        assigning->resolution->container->accepts(assigning->model, module, &scheme, fault);
}

static void check_stack(struct assigning *assigning, const struct content *content,
                        enum gguf_type type)
{
    const struct module *modules = assigning->model->modules;
    const int *winners = assigning->resolution->winners;
    for (int i = 1, first = content->module; i < content_module_count(content); i++) {
        int other = first + i * content->stride;
        if (winners[other] == winners[first])
            continue;
        enum gguf_type own = gguf_fallback(
            type_wanted(assigning, wish_for(assigning, other), other), assigning->model, other);
        if (own == type)
            continue;
        struct quench_error *fault = faults_add(&assigning->refusals, 0);
        if (fault)
            error_set(fault, QUENCH_BAD_INPUT,
                      "%s is %s but %s is %s, and GGUF stacks them in one tensor of one type: "
                      "write the rule for all of %s",
                      modules[first].about.name, gguf_traits(type)->name, modules[other].about.name,
                      gguf_traits(own)->name, content->tensor.name);
        return;
    }
}

static enum quench_status assign_content(void *context, const struct content *content,
                                         struct quench_error *error)
{
    (void)error;
    struct assigning *assigning = context;
    struct blueprint *blueprint = &assigning->resolution->blueprint;
    int first = content->module, count = content_module_count(content);
    if (!count || content->kind == CONTENT_VALUE_HALF ||
        module_is_router(&assigning->model->modules[first].about))
        return QUENCH_OK;
    struct wish wish = wish_for(assigning, first);
    enum gguf_type wanted = type_wanted(assigning, wish, first);
    enum gguf_type type = gguf_fallback(wanted, assigning->model, first);
    if (type != wanted)
        remark_fallback(assigning, first, wanted);
    check_stack(assigning, content, type);
    for (int i = 0; wish.mix && i < count; i++)
        blueprint->modules[first + i * content->stride] =
            (struct assignment){QUENCH_QUANTIZE, scheme_index(blueprint, type)};
    return QUENCH_OK;
}

/* llama.cpp refuses tensors that it has no use for, so extras go whatever the rules say. */
static void drop_extras(struct assigning *assigning)
{
    const struct quench_model *model = assigning->model;
    const char *unasked = NULL;
    int count = 0;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *about = &model->modules[i].about;
        int winner = assigning->resolution->winners[i];
        bool asked = winner != NONE && !assigning->wishes[winner + 1].mix &&
                     scheme_is_drop(assigning->recipe->rules[winner].scheme);
        if (about->extra)
            assigning->resolution->blueprint.modules[i].action = QUENCH_DROP;
        if (about->extra && !asked && !count++)
            unasked = about->name;
        struct quench_error *fault =
            asked && !about->extra ? faults_add(&assigning->refusals, 1) : NULL;
        if (fault)
            resolution_allows(assigning->resolution, i, "drop", fault);
    }
    if (count)
        notes_add(assigning->notes, QUENCH_WARNING,
                  "the file holds only the decoder, so %d modules outside it are left out, such as "
                  "%s; a rule that drops them silences this",
                  count, unasked);
}

static void remark_tied_head(const struct assigning *assigning)
{
    const struct decoder *decoder = assigning->model->decoder;
    const int *winners = assigning->resolution->winners;
    const char *option = recipe_text(assigning->recipe, KEY_OUTPUT_TENSOR_TYPE);
    if (!assigning->model->modules[decoder->head].about.tied ||
        (!option && winners[decoder->head] == NONE))
        return;
    struct wish own = wish_for(assigning, decoder->head);
    if (own.mix != wish_for(assigning, decoder->embedding).mix)
        notes_add(assigning->notes, QUENCH_WARNING,
                  "the head is tied to the embedding, so both are token_embd.weight, and the type "
                  "asked for the head has no effect: give only one of them a type");
}

static void assign(struct assigning *assigning)
{
    struct quench_error unused;
    read_rules(assigning);
    contents_visit(assigning->model, assign_content, assigning, &unused);
    drop_extras(assigning);
    remark_tied_head(assigning);
    faults_report(&assigning->refusals, QUENCH_REFUSAL, "cases", assigning->notes);
    faults_report(&assigning->fallbacks, QUENCH_WARNING, "tensors", assigning->notes);
}

enum quench_status gguf_types_assign(const struct quench_recipe *recipe,
                                     struct resolution *resolution, struct notes *notes,
                                     struct quench_error *error)
{
    struct blueprint *blueprint = &resolution->blueprint;
    struct wish base = {mix_find(resolution->base.name), recipe_switch(recipe, KEY_PURE)};
    const char *limit = recipe_text(recipe, KEY_SPLIT_MAX_SIZE);
    if (limit)
        TRY(quench_parse_size(limit, &blueprint->split_bytes, error));
    blueprint->base_name = base.mix->name;
    snprintf(resolution->base.name, sizeof resolution->base.name, "%s",
             base.pure ? gguf_traits(base.mix->type)->name : base.mix->name);
    gguf_check_model(blueprint->model, notes);
    if (!gguf_family_of(blueprint->model))
        return QUENCH_OK;

    free(blueprint->schemes);
    blueprint->schemes = NEW(struct scheme, GGUF_TYPE_LIMIT);
    struct assigning assigning = {recipe, blueprint->model, resolution, notes,
                                  .wishes = NEW(struct wish, recipe->rule_count + 1)};
    bool allocated = blueprint->schemes && assigning.wishes;
    if (allocated) {
        assigning.wishes[0] = base;
        assign(&assigning);
    }
    free(assigning.wishes);
    return allocated ? QUENCH_OK : FAIL_MEMORY(error);
}

void gguf_options_refuse(const struct quench_recipe *recipe, struct notes *notes)
{
    static const enum key keys[] = {KEY_PURE, KEY_TOKEN_EMBEDDING_TYPE, KEY_OUTPUT_TENSOR_TYPE,
                                    KEY_SPLIT_MAX_SIZE};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (recipe->entries[keys[i]].value && strcmp(recipe->entries[keys[i]].value, "false") != 0)
            notes_add(notes, QUENCH_REFUSAL, "--%s is for GGUF: add --format gguf, or leave it out",
                      key_name(keys[i]));
}
