/* What each module gets, and which rules come to nothing. */
#include <string.h>

#include "engine/base/hash.h"
#include "engine/formats/hf/targets.h"
#include "engine/recipe/faults.h"
#include "engine/recipe/resolving.h"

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
    bool dropped = resolving_leaves_out(resolving, index) ||
                   (resolution->container->decoder_only && module->extra && module->layer == NONE &&
                    own->action == QUENCH_QUANTIZE);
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

void resolving_assign(const struct resolving *resolving)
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

enum quench_status resolution_allows(const struct resolution *resolution, int module,
                                     const char *scheme, struct quench_error *error)
{
    if (!scheme)
        return QUENCH_OK;
    if (scheme_is_drop(scheme))
        return check_module(resolution, module, NULL, error);
    struct scheme parsed;
    if (module == resolution->shared_head)
        module = resolution->qconfig.model->decoder->embedding;
    TRY(request_parse_for(resolution, module, scheme, &parsed, error));
    if (parsed.mix) /* it asks for its fallbacks */
        parsed = resolution->container->fallback(resolution->qconfig.model, module, &parsed);
    return check_module(resolution, module, &parsed, error);
}
