#include "engine/recipe/resolve.h"
#include "engine/model/prediction.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/hf/targets.h"
#include "engine/formats/repack.h"
#include "engine/model/adapter.h"
#include "engine/recipe/cache.h"
#include "engine/recipe/check_method.h"
#include "engine/recipe/check_verified.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/import/import.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/rule_match.h"
#include "engine/recipe/serving.h"
#include "engine/text/preview.h"

enum { LARGEST_GROUP = 128, SMALLEST_GROUP = 32 };

/* Why a module does not get what its rule asks for. The greatest that applies to a rule is told. */
enum overruling { OBEYED, BY_ROUTER, BY_ROTATION, BY_OPTION, BY_DROPPING, BY_TYING, BY_FALLBACK };

/* What the base scheme, a rule or an option asks for. */
struct scheme_request {
    enum quench_action action;
    struct scheme scheme;
    enum overruling overruling;
};

/* As in llama-quantize, these options give the embedding and the head a type, and beat any rule. */
static const enum key TYPE_OPTIONS[] = {KEY_TOKEN_EMBEDDING_TYPE, KEY_OUTPUT_TENSOR_TYPE};

struct resolving {
    const struct quench_recipe *recipe;
    const struct quench_model *model;
    struct resolution *resolution;
    struct notes *notes;
    struct scheme_request *requests;                       /* the base, then one for each rule */
    struct scheme_request options[COUNT_OF(TYPE_OPTIONS)]; /* QUENCH_KEEP if not given */
};

/* ---- The method ---- */

/* The half-quadratic solver is chosen unasked only for its own grids. */
static const struct method *best_data_free_method(const struct scheme *base)
{
    const struct method *best = NULL;
    for (int i = 0; method_name_at(i); i++) {
        const struct method *method = method_find(method_name_at(i));
        if (!method->forward_passes && (!method->half_quadratic || grid_has_free_zero(&base->grid)))
            best = method;
    }
    return best;
}

static void refuse_calibration(const struct resolving *resolving)
{
    struct builder names = {0};
    for (int i = 0; method_name_at(i); i++)
        if (method_find(method_name_at(i))->forward_passes == 0)
            builder_format(&names, "%s%s", names.length ? " or " : "", method_name_at(i));
    char *text = builder_finish(&names);
    resolving->notes->failed |= !text;
    notes_add(resolving->notes, QUENCH_REFUSAL,
              "%s needs calibration, which cannot run on this model (%s): use --method %s",
              resolving->resolution->method->name, resolving->model->info.no_forward,
              text ? text : "");
    free(text);
}

/* Whether a file supplies the statistics. Reading or writing one suits the imatrix method alone. */
static bool settle_imatrix(const struct resolving *resolving)
{
    struct resolution *resolution = resolving->resolution;
    const char *path = recipe_text(resolving->recipe, KEY_IMATRIX);
    bool weighs = resolution->method->statistic == STATISTIC_SQUARES;
    if (resolution->container->write_squares && (path || !weighs)) {
        notes_add(resolving->notes, QUENCH_REFUSAL,
                  "an importance matrix is gathered from the model: leave out %s",
                  path ? "--imatrix" : "--method");
        resolution->method = method_find(method_with_imatrix_file()->name);
    } else if (path && !weighs) {
        notes_add(resolving->notes, QUENCH_REFUSAL,
                  "%s would not use the importance matrix: give --method imatrix, or leave out "
                  "--imatrix",
                  resolution->method->name);
    } else if (path) {
        resolution->imatrix_path = path;
        resolution->method = method_with_imatrix_file();
    }
    return resolution->imatrix_path != NULL;
}

static void choose_method(const struct resolving *resolving)
{
    const char *name = recipe_text(resolving->recipe, KEY_METHOD);
    const struct method *method = resolving->resolution->method = method_find(name);
    const struct scheme *base = &resolving->requests[0].scheme;
    if (settle_imatrix(resolving))
        return;
    bool asked = strcmp(name, "best") != 0 || recipe_text(resolving->recipe, KEY_CALIB);
    const struct method *fallback = asked ? NULL : best_data_free_method(base);
    if (fallback && scheme_needs_no_data(base))
        method = resolving->resolution->method = fallback;
    if (!method->forward_passes || !resolving->model->info.no_forward)
        return;
    if (!fallback) {
        refuse_calibration(resolving);
        return;
    }
    resolving->resolution->method = fallback;
    notes_add(resolving->notes, QUENCH_WARNING,
              "using %s, since calibration cannot run on this model (%s)", fallback->name,
              resolving->model->info.no_forward);
}

/* ---- Schemes ---- */

/* Halves `group` until it divides the width. A width that no group divides leaves it as it is. */
static int64_t group_dividing(int64_t group, int64_t columns)
{
    while (columns % SMALLEST_GROUP == 0 && (columns & (group - 1)))
        group /= 2;
    return group;
}

static enum quench_status settle_group(const struct container *container, struct scheme *scheme,
                                       int64_t group, struct quench_error *error)
{
    if (scheme->grid.group != GROUP_AUTOMATIC)
        return QUENCH_OK;
    scheme->grid.group = group;
    return container->name_scheme(scheme, error);
}

static enum quench_status read_hqq_options(const struct resolving *resolving, struct scheme *scheme,
                                           struct quench_error *error)
{
    const struct quench_recipe *recipe = resolving->recipe;
    const struct container *container = resolving->resolution->container;
    if (recipe_text(recipe, KEY_AXIS))
        scheme->strided = recipe_integer(recipe, KEY_AXIS) == 0;
    scheme->byte_scales |= recipe_switch(recipe, KEY_QUANT_SCALE);
    scheme->byte_zeros |= recipe_switch(recipe, KEY_QUANT_ZERO);
    if (grid_has_free_zero(&scheme->grid))
        return container->name_scheme(scheme, error);
    if (scheme_needs_no_data(scheme))
        return FAIL_INPUT(error,
                          "the %s format has no axis 0, quant-scale or quant-zero: remove them, or "
                          "use --format hqq",
                          container->name);
    return QUENCH_OK;
}

static enum quench_status read_base(const struct resolving *resolving, struct scheme *scheme,
                                    struct quench_error *error)
{
    const struct quench_recipe *recipe = resolving->recipe;
    const struct container *container = resolving->resolution->container;
    TRY(container->parse_scheme(resolving->model, recipe_text(recipe, KEY_SCHEME), scheme, error));
    bool bits = recipe_text(recipe, KEY_BITS), group = recipe_text(recipe, KEY_GROUP_SIZE);
    bool asymmetric = recipe_switch(recipe, KEY_ASYM);
    if (bits)
        scheme->grid.bits = (int)recipe_integer(recipe, KEY_BITS);
    if (group)
        scheme->grid.group = max64(0, recipe_integer(recipe, KEY_GROUP_SIZE));
    scheme->grid.symmetric &= !asymmetric;
    TRY(read_hqq_options(resolving, scheme, error));
    bool settled = scheme->grid.group != GROUP_AUTOMATIC;
    return settled && (bits || group || asymmetric) ? container->name_scheme(scheme, error)
                                                    : QUENCH_OK;
}

/* A rule whose scheme the format lacks is refused, and keeps its modules. */
static void read_rule_requests(const struct resolving *resolving)
{
    struct faults faults = {0};
    for (int i = 0; i < resolving->recipe->rule_count; i++) {
        const struct rule *rule = &resolving->recipe->rules[i];
        struct scheme_request *request = &resolving->requests[i + 1];
        request->action = scheme_is_drop(rule->scheme) ? QUENCH_DROP : QUENCH_KEEP;
        if (!rule->scheme || request->action == QUENCH_DROP)
            continue;
        struct quench_error cause;
        if (resolving->resolution->container->parse_scheme(resolving->model, rule->scheme,
                                                           &request->scheme, &cause) == QUENCH_OK) {
            request->action = QUENCH_QUANTIZE;
            continue;
        }
        struct quench_error *fault = faults_add(&faults, hash_string(0, rule->scheme));
        if (fault)
            error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s': %s", rule->pattern,
                      cause.message);
    }
    faults_report(&faults, QUENCH_REFUSAL, "rules", resolving->notes);
}

static void note_stand_ins(const struct resolving *resolving)
{
    for (int i = 0; i <= resolving->recipe->rule_count; i++) {
        if (!resolving->requests[i].scheme.stands_in)
            continue;
        notes_add(resolving->notes, QUENCH_NOTE,
                  "types with interleaved rows, such as %.60s, are written as their plain types, "
                  "which have the same values and size: ik_llama.cpp's -rtr interleaves on loading",
                  i ? resolving->recipe->rules[i - 1].scheme
                    : recipe_text(resolving->recipe, KEY_SCHEME));
        return;
    }
}

/* The options of a format with mixes, which the others refuse. */
static enum quench_status read_mix_options(struct resolving *resolving, struct quench_error *error)
{
    static const enum key keys[] = {KEY_PURE, KEY_ROTATE, KEY_TOKEN_EMBEDDING_TYPE,
                                    KEY_OUTPUT_TENSOR_TYPE, KEY_SPLIT_MAX_SIZE};
    const struct quench_recipe *recipe = resolving->recipe;
    const struct container *container = resolving->resolution->container;
    for (int i = 0; !container->choose_mix && i < COUNT_OF(keys); i++)
        if (recipe->entries[keys[i]].value && strcmp(recipe->entries[keys[i]].value, "false") != 0)
            notes_add(resolving->notes, QUENCH_REFUSAL,
                      "--%s is for GGUF: add --format gguf, or leave it out", key_name(keys[i]));
    if (!container->choose_mix)
        return QUENCH_OK;
    container->choose_mix(&resolving->requests[0].scheme, recipe_switch(recipe, KEY_PURE));
    for (int i = 0; i < COUNT_OF(TYPE_OPTIONS); i++) {
        const char *type = recipe_text(recipe, TYPE_OPTIONS[i]);
        resolving->options[i].action = type ? QUENCH_QUANTIZE : QUENCH_KEEP;
        if (type)
            TRY(container->parse_scheme(resolving->model, type, &resolving->options[i].scheme,
                                        error));
    }
    struct quench_error reason;
    if (recipe_switch(recipe, KEY_ROTATE) &&
        container->rotation_block(resolving->model, &resolving->resolution->qconfig.rotation_block,
                                  &reason) != QUENCH_OK)
        notes_add(resolving->notes, QUENCH_REFUSAL, "%s", reason.message);
    const char *limit = recipe_text(recipe, KEY_SPLIT_MAX_SIZE);
    return limit ? quench_parse_size(limit, &resolving->resolution->qconfig.split_bytes, error)
                 : QUENCH_OK;
}

/* An embedding that is the head too takes the head's wish, unless it has one of its own. */
static const struct scheme_request *request_asked(const struct resolving *resolving, int index)
{
    const struct resolution *resolution = resolving->resolution;
    const struct quench_module *module = &resolving->model->modules[index].about;
    bool first = module->role == QUENCH_ROLE_EMBEDDING && !module->extra;
    bool embedding = first || (module->role == QUENCH_ROLE_LAYER_EMBEDDING &&
                               resolution->winners[index] == NONE);
    bool shared = first && resolution->shared_head != NONE;
    bool head = shared || (module->role == QUENCH_ROLE_HEAD && !module->extra);
    for (int i = 0; i < COUNT_OF(TYPE_OPTIONS); i++)
        if ((i ? head : embedding) && resolving->options[i].action == QUENCH_QUANTIZE)
            return &resolving->options[i];
    int winner = resolution->winners[index];
    return &resolving->requests[1 + (winner == NONE && shared
                                         ? resolution->winners[resolution->shared_head]
                                         : winner)];
}

static bool is_left_out(const struct resolving *resolving, int index)
{
    const struct container *container = resolving->resolution->container;
    const struct module *module = &resolving->model->modules[index];
    /* Servers would fuse them with the queries, and stop if they are stored otherwise. */
    if (targets_is_unused(resolving->model, &module->about) && !container->decoded)
        return true;
    return module->about.extra && container->decoder_only &&
           !(container->holds_extra &&
             container->holds_extra(&resolving->resolution->qconfig, module->tensor));
}

/* NULL for a module that is kept whatever the schemes are. */
static const struct scheme_request *request_for(const struct resolving *resolving, int index)
{
    static const struct scheme_request drop = {.action = QUENCH_DROP};
    const struct quench_module *module = &resolving->model->modules[index].about;
    const struct scheme_request *request = request_asked(resolving, index);
    const struct container *container = resolving->resolution->container;
    bool decoder_only = container->decoder_only;
    bool spared = container->spares && container->spares(resolving->model, index);
    /* An importance matrix serves GGUF's mixes, which quantize the sensitive modules too. */
    bool measured =
        container->write_squares && module->layer != NONE && !quench_role_is_table(module->role);
    bool needs_rule = module->extra || (resolving->model->modules[index].sensitive && !measured) ||
                      module->role == QUENCH_ROLE_EMBEDDING || module->role == QUENCH_ROLE_HEAD;
    if (is_left_out(resolving, index))
        return &drop;
    if (request->action == QUENCH_KEEP ||
        (decoder_only && module->extra && module->layer == NONE) ||
        (request == resolving->requests && (spared || (needs_rule && !decoder_only))))
        return NULL;
    bool schemeless = module_is_router(module) || index == resolving->resolution->shared_head ||
                      qconfig_cannot_rotate(&resolving->resolution->qconfig, index);
    return request->action == QUENCH_QUANTIZE && schemeless ? NULL : request;
}

/* The module's width, or the source's group if a scheme of the same bits then keeps its codes. */
static int64_t width_to_divide(const struct resolving *resolving, int index, struct scheme scheme)
{
    const struct module *module = &resolving->model->modules[index];
    if (!module->source || !module->source->grid.group ||
        module->source->grid.bits != scheme.grid.bits)
        return module->about.columns;
    scheme.grid.group = module->source->grid.group;
    bool keeps = module->about.columns % scheme.grid.group == 0 &&
                 repack_fate(resolving->resolution->container, resolving->model, index, &scheme) <
                     REPACK_ROUNDED_AGAIN;
    return keeps ? scheme.grid.group : module->about.columns;
}

static enum quench_status settle_groups(const struct resolving *resolving,
                                        struct quench_error *error)
{
    int64_t group = resolving->resolution->automatic_group;
    for (int i = 0; i < resolving->model->info.module_count; i++) {
        const struct scheme_request *request = request_for(resolving, i);
        if (request && request->scheme.grid.group == GROUP_AUTOMATIC)
            group = group_dividing(group, width_to_divide(resolving, i, request->scheme));
    }
    resolving->resolution->automatic_group = group;
    for (int i = 0; i <= resolving->recipe->rule_count; i++)
        if (resolving->requests[i].action == QUENCH_QUANTIZE)
            TRY(settle_group(resolving->resolution->container, &resolving->requests[i].scheme,
                             group, error));
    return QUENCH_OK;
}

/* ---- Modules ---- */

static int qconfig_index(struct qconfig *qconfig, const struct scheme *scheme)
{
    for (int i = 0; i < qconfig->scheme_count; i++)
        if (strcmp(qconfig->schemes[i].name, scheme->name) == 0)
            return i;
    qconfig->schemes[qconfig->scheme_count] = *scheme;
    return qconfig->scheme_count++;
}

/* `scheme` is NULL to drop the module. */
static enum quench_status check_module(const struct resolution *resolution, int index,
                                       const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_model *model = resolution->qconfig.model;
    const struct quench_module *module = &model->modules[index].about;
    if (!scheme && !module->extra)
        return FAIL_INPUT(error,
                          "%s cannot be dropped, since the decoder needs it: drop is for extras "
                          "such as MTP layers, so ignore it instead",
                          module->name);
    if (scheme && module_is_router(module))
        return FAIL_INPUT(error, "%s is a router, and routers are never quantized", module->name);
    return scheme ? resolution->container->accepts(model, index, scheme, error) : QUENCH_OK;
}

/* The last verdict for a role. A layer's experts are alike, so they share it. */
struct verdict {
    const struct quench_module *module;
    const struct scheme_request *request;
    struct assignment assignment; /* QUENCH_KEEP if it is refused */
    bool falls_back;
    uint64_t cause;
};

static bool verdict_applies(const struct verdict *verdict, const struct quench_module *module,
                            const struct scheme_request *request)
{
    const struct quench_module *judged = verdict->module;
    return verdict->request == request && module->expert >= 0 && judged->expert >= 0 &&
           module->layer == judged->layer && module->rows == judged->rows &&
           module->columns == judged->columns;
}

static struct verdict judge(const struct resolving *resolving, int index,
                            const struct scheme_request *request, struct quench_error *reason)
{
    struct resolution *resolution = resolving->resolution;
    const struct container *container = resolution->container;
    const struct quench_model *model = resolution->qconfig.model;
    const struct quench_module *module = &model->modules[index].about;
    bool quantized = request->action == QUENCH_QUANTIZE;
    bool informed = resolution->method->statistic != STATISTIC_NONE;
    bool varies = container->choose_mix ? request->scheme.mix
                                        : container->mix_type && request == resolving->requests;
    struct scheme scheme =
        varies ? container->mix_type(&resolution->qconfig, index, &request->scheme, informed)
               : request->scheme;
    struct verdict verdict = {.module = module, .request = request};
    if (check_module(resolution, index, quantized ? &scheme : NULL, reason) != QUENCH_OK) {
        bool expected =
            module->role == QUENCH_ROLE_KV_B || module->role == QUENCH_ROLE_LAYER_PROJECTION;
        verdict.falls_back = quantized && container->fallback;
        if (quantized && !(verdict.falls_back && expected))
            verdict.cause = hash_number(hash_string(module->tied, scheme.name), module->columns);
        if (!verdict.falls_back)
            return verdict;
        scheme = container->fallback(model, index, &scheme);
    }
    verdict.assignment = (struct assignment){
        request->action, quantized ? qconfig_index(&resolution->qconfig, &scheme) : 0};
    return verdict;
}

/* Whether the module is the shared head, and the embedding is asked to be something else. */
static bool loses_to_embedding(const struct resolving *resolving, int index)
{
    if (index != resolving->resolution->shared_head)
        return false;
    const struct scheme_request *own = request_asked(resolving, index);
    const struct scheme_request *other =
        request_asked(resolving, resolving->model->decoder->embedding);
    return own != resolving->requests &&
           (own->action != other->action || strcmp(own->scheme.name, other->scheme.name) != 0);
}

/* A rule is shown to win only the modules that get what it asks for. A mix asks for its fallbacks.
 */
static void count_win(const struct resolving *resolving, int index, bool falls_back)
{
    struct resolution *resolution = resolving->resolution;
    const struct quench_module *module = &resolving->model->modules[index].about;
    const struct scheme_request *asked = request_asked(resolving, index);
    int rule = resolution->winners[index];
    struct scheme_request *own = &resolving->requests[rule + 1];
    bool dropped =
        is_left_out(resolving, index) || (resolution->container->decoder_only && module->extra &&
                                          module->layer == NONE && own->action == QUENCH_QUANTIZE);
    bool unrotated =
        qconfig_cannot_rotate(&resolution->qconfig, index) && own->action == QUENCH_QUANTIZE;
    enum overruling why = asked != own                                                 ? BY_OPTION
                          : loses_to_embedding(resolving, index)                       ? BY_TYING
                          : dropped && own->action != QUENCH_DROP                      ? BY_DROPPING
                          : unrotated                                                  ? BY_ROTATION
                          : falls_back && !own->scheme.mix                             ? BY_FALLBACK
                          : module_is_router(module) && own->action == QUENCH_QUANTIZE ? BY_ROUTER
                                                                                       : OBEYED;
    resolution->pinned[index] = asked != resolving->requests;
    if (rule == NONE || why == OBEYED)
        return;
    own->overruling = why > own->overruling ? why : own->overruling;
    resolution->overruled[index] = true;
    resolution->rules[rule].wins--;
    resolution->rules[rule].overruled++;
}

/* Of the rules that are left without a win. Fallbacks have their own warnings. */
static void remark_overruled(const struct resolving *resolving)
{
    static const char *const reasons[] = {
        [BY_ROUTER] = "routers are never quantized: remove it",
        [BY_ROTATION] = "--rotate keeps linear attention's gates as they are: remove it",
        [BY_OPTION] = "--token-embedding-type and --output-tensor-type beat any rule: remove one",
        [BY_DROPPING] = "the format leaves those modules out, or keeps them as they are",
        [BY_TYING] = "the head is tied to the embedding: give only one of them a type"};
    struct faults faults[2] = {0};
    for (int i = 0; i < resolving->recipe->rule_count; i++) {
        const struct rule *rule = &resolving->recipe->rules[i];
        enum overruling why = resolving->requests[i + 1].overruling;
        if (rule->optional || resolving->resolution->rules[i].wins || !why || why == BY_FALLBACK)
            continue;
        bool refused = why == BY_TYING && resolving->options[0].action == QUENCH_KEEP;
        struct quench_error *fault = faults_add(&faults[refused], (uint64_t)i);
        if (fault)
            error_set(fault, QUENCH_BAD_INPUT, "the rule '%.300s' has no effect, since %s",
                      rule->pattern, reasons[why]);
    }
    faults_report(&faults[true], QUENCH_REFUSAL, "rules", resolving->notes);
    faults_report(&faults[false], QUENCH_WARNING, "rules", resolving->notes);
    if (resolving->options[1].action == QUENCH_QUANTIZE &&
        resolving->resolution->shared_head != NONE &&
        loses_to_embedding(resolving, resolving->resolution->shared_head))
        notes_add(resolving->notes, QUENCH_WARNING, "--output-tensor-type has no effect, since %s",
                  reasons[BY_TYING]);
}

static void assign_modules(const struct resolving *resolving)
{
    struct resolution *resolution = resolving->resolution;
    const struct container *container = resolution->container;
    struct verdict verdicts[QUENCH_ROLE_COUNT] = {0};
    struct faults refusals = {0}, fallbacks = {0}, dropped = {0};
    struct quench_error reason = {0};
    bool wanted = container->decoder_only || /* it has a use as a mere conversion or merge */
                  (container->decoded && recipe_text(resolving->recipe, KEY_ADAPTER));
    for (int i = 0; i < resolving->model->info.module_count; i++) {
        const struct scheme_request *request = request_for(resolving, i);
        const struct quench_module *module = &resolving->model->modules[i].about;
        struct verdict *verdict = &verdicts[module->role];
        if (request && !verdict_applies(verdict, module, request))
            *verdict = judge(resolving, i, request, &reason);
        count_win(resolving, i,
                  i == resolution->shared_head ? verdicts[QUENCH_ROLE_EMBEDDING].falls_back
                                               : request && verdict->falls_back);
        if (!request)
            continue;
        wanted |= request->action == QUENCH_QUANTIZE;
        resolution->qconfig.modules[i] = verdict->assignment;
        struct quench_error *fault =
            verdict->assignment.action == QUENCH_KEEP    ? faults_add(&refusals, verdict->cause)
            : verdict->falls_back && module->expert <= 0 ? faults_add(&fallbacks, verdict->cause)
                                                         : NULL;
        if (fault)
            *fault = reason;
        if (request->action != request_asked(resolving, i)->action &&
            !targets_is_unused(resolving->model, module) && (fault = faults_add(&dropped, 0)))
            error_set(fault, QUENCH_BAD_INPUT,
                      "the output leaves out some of what lies outside the decoder, such "
                      "as %s; a rule that drops it silences this",
                      module->name);
    }
    faults_report(&refusals, QUENCH_REFUSAL, "modules", resolving->notes);
    remark_overruled(resolving);
    faults_report(&dropped, QUENCH_WARNING, "modules", resolving->notes);
    faults_report(&fallbacks, QUENCH_WARNING, "tensors", resolving->notes);
    if (!wanted)
        notes_add(resolving->notes, QUENCH_REFUSAL, "the recipe quantizes nothing: %s",
                  resolving->model->info.expert_count
                      ? "it ignores every module, so remove an ignore"
                      : "this model has no experts and every other module is ignored, so remove "
                        "an ignore or choose another preset");
}

/* GGUF's types are defined with signed scales, and its kernels read them so. */
static void keep_scales_positive(const struct resolving *resolving)
{
    struct qconfig *qconfig = &resolving->resolution->qconfig;
    if (resolving->resolution->container->choose_mix)
        notes_add(resolving->notes, QUENCH_REFUSAL,
                  "GGUF's types have signed scales: leave out --positive-scales");
    for (int i = 0; i < qconfig->scheme_count; i++)
        qconfig->schemes[i].grid.signed_scales = false;
}

static void check_together(const struct resolving *resolving)
{
    const struct resolution *resolution = resolving->resolution;
    struct quench_error reason;
    if (resolution->container->accepts_all &&
        resolution->container->accepts_all(&resolution->qconfig, &reason) != QUENCH_OK)
        notes_add(resolving->notes, QUENCH_REFUSAL, "%s", reason.message);
}

static enum quench_status resolve(struct resolving *resolving, struct quench_error *error)
{
    const struct quench_recipe *recipe = resolving->recipe;
    struct resolution *resolution = resolving->resolution;
    struct scheme_request *base = &resolving->requests[0];
    base->action = QUENCH_QUANTIZE;
    TRY(read_base(resolving, &base->scheme, error));
    choose_method(resolving);
    TRY(rules_match(recipe, resolution, resolving->notes, error));
    TRY(read_mix_options(resolving, error));
    read_rule_requests(resolving);
    note_stand_ins(resolving);
    for (int i = 0; i < resolving->model->info.module_count; i++) {
        const struct quench_module *module = &resolving->model->modules[i].about;
        if (module->extra && request_asked(resolving, i)->action == QUENCH_DROP)
            resolution->qconfig.drops[extra_kind_of(resolving->model, module->layer)] = true;
    }
    TRY(settle_groups(resolving, error));
    resolution->base = base->scheme;
    assign_modules(resolving);
    if (recipe_switch(recipe, KEY_POSITIVE_SCALES))
        keep_scales_positive(resolving);
    import_review(recipe, resolution, resolving->notes);
    check_together(resolving);
    if (strcmp(recipe_text(recipe, KEY_KV_CACHE), "fp8") == 0)
        resolution->qconfig.fp8_cache = method_check_cache(resolution, resolving->notes);
    method_check(resolution, resolving->notes);
    if (resolution->container->review)
        resolution->container->review(&resolution->qconfig, resolving->notes);
    resolution->allows_unverified = recipe_switch(recipe, KEY_UNVERIFIED);
    verified_check(resolution, recipe_text(recipe, KEY_SERVE), resolving->notes);
    serving_check(resolution, recipe_text(recipe, KEY_SERVE),
                  recipe_integer(recipe, KEY_TENSOR_PARALLEL), resolving->notes);
    return QUENCH_OK;
}

/* The default context is cut to the model's; one that was asked for is only remarked on. */
static int64_t choose_context(const struct quench_recipe *recipe, const struct quench_model *model,
                              struct notes *notes)
{
    int64_t context = recipe_integer(recipe, KEY_CONTEXT), longest = cache_longest_context(model);
    if (!longest || context <= longest)
        return context;
    if (!recipe->entries[KEY_CONTEXT].value)
        return longest;
    notes_add(notes, QUENCH_NOTE,
              "a context of %" PRId64 " tokens is longer than the model's %" PRId64, context,
              longest);
    return context;
}

static struct sample_request recipe_calibration(const struct quench_recipe *recipe)
{
    return (struct sample_request){.path = recipe_text(recipe, KEY_CALIB),
                                   .column = recipe_text(recipe, KEY_TEXT_COLUMN),
                                   .chat_format = recipe_text(recipe, KEY_CHAT_FORMAT),
                                   .encoding = recipe_text(recipe, KEY_ENCODING),
                                   .count = recipe_integer(recipe, KEY_SAMPLES),
                                   .length = recipe_integer(recipe, KEY_SEQ_LEN),
                                   .seed = (uint64_t)recipe_integer(recipe, KEY_SEED)};
}

enum quench_status quench_preview_make(const struct quench_model *model,
                                       const struct quench_recipe *recipe,
                                       const struct quench_observer *observer,
                                       struct quench_preview **result, struct quench_error *error)
{
    struct sample_request request = recipe_calibration(recipe);
    struct quench_model *merged = NULL; /* an adapter may bring its own tokenizer */
    if (recipe_text(recipe, KEY_ADAPTER))
        TRY(model_merge(model, recipe_text(recipe, KEY_ADAPTER), &merged, error));
    enum quench_status status =
        preview_make(merged ? merged : model, &request, observer, result, error);
    quench_model_close(merged);
    return status;
}

enum quench_status recipe_resolve(const struct quench_recipe *recipe,
                                  const struct quench_model *model, struct resolution *resolution,
                                  struct notes *notes, struct quench_error *error)
{
    const struct container *container = container_find(recipe_text(recipe, KEY_FORMAT));
    int most_schemes = recipe->rule_count + 1; /* and the types that mixes and fallbacks bring */
    for (const char *const *name = container->usual_schemes; *name; name++)
        most_schemes++;
    *resolution = (struct resolution){
        .container = container,
        .shared_head =
            container->ties_head && container->ties_head(model) ? model->decoder->head : NONE,
        .automatic_group = container->usual_group ? container->usual_group : LARGEST_GROUP,
        .damp = strtod(recipe_text(recipe, KEY_DAMP), NULL),
        .calibration = recipe_calibration(recipe),
        .qconfig = {.model = model,
                    .schemes = NEW(struct scheme, most_schemes),
                    .modules = NEW(struct assignment, model->info.module_count),
                    .adapter_rank = recipe_integer(recipe, KEY_EMIT_ADAPTER),
                    .adapter_dora = recipe_switch(recipe, KEY_DORA),
                    .prediction_layers = prediction_count(model),
                    .base_name = recipe_text(recipe, KEY_SCHEME),
                    .serves_ik = serving_is_ik(recipe_text(recipe, KEY_SERVE)),
                    .added_files = recipe_text(recipe, KEY_ADD_FILE),
                    .conv_template = recipe_text(recipe, KEY_CONV_TEMPLATE)},
        .winners = NEW(int, model->info.module_count),
        .overruled = NEW(bool, model->info.module_count),
        .pinned = NEW(bool, model->info.module_count),
        .rules = NEW(struct quench_rule_plan, recipe->rule_count),
    };
    struct resolving resolving = {recipe, model, resolution, notes,
                                  .requests = NEW(struct scheme_request, recipe->rule_count + 1)};
    bool allocated = resolution->qconfig.schemes && resolution->qconfig.modules &&
                     resolution->winners && resolution->overruled && resolution->pinned &&
                     resolution->rules && resolving.requests;
    enum quench_status status = allocated ? resolve(&resolving, error) : FAIL_MEMORY(error);
    free(resolving.requests);
    resolution->serve_context = choose_context(recipe, model, notes);
    resolution->serve_cache_bytes = cache_bytes(&resolution->qconfig, resolution->serve_context);
    if (status == QUENCH_OK && notes->failed)
        status = FAIL_MEMORY(error);
    if (status != QUENCH_OK)
        resolution_free(resolution);
    return status;
}

void resolution_free(struct resolution *resolution)
{
    if (!resolution)
        return;
    free(resolution->qconfig.schemes);
    free(resolution->qconfig.modules);
    free(resolution->winners);
    free(resolution->overruled);
    free(resolution->pinned);
    free(resolution->rules);
    *resolution = (struct resolution){0};
}

enum quench_status resolution_allows(const struct resolution *resolution, int module,
                                     const char *scheme, struct quench_error *error)
{
    const struct quench_model *model = resolution->qconfig.model;
    if (!scheme)
        return QUENCH_OK;
    if (scheme_is_drop(scheme))
        return check_module(resolution, module, NULL, error);
    struct scheme parsed;
    TRY(resolution->container->parse_scheme(model, scheme, &parsed, error));
    int64_t group =
        group_dividing(resolution->automatic_group, model->modules[module].about.columns);
    TRY(settle_group(resolution->container, &parsed, group, error));
    return check_module(resolution, module, &parsed, error);
}
