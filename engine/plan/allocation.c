/* quench_fit: from a target to bytes, and from bytes to the recipe with the least divergence. */
#include "engine/plan/allocation.h"

#include <inttypes.h>
#include <math.h>

#include "engine/recipe/recipe.h"
#include "engine/recipe/serving.h"

/* A fit should reach this share of its target. */
static const double LEAST_FILL = 0.99;
/* A server takes this share of a card or of RAM, and needs some of that for its activations and
 * kernels. */
static const double CARD_SHARE = 0.9;
static const int64_t CARD_WORKING_BYTES = GIB;

enum { MOST_ROUNDS = 8, ROUNDS_TO_CONVERGE = 2 };

struct fit_request {
    const struct quench_model *model;
    const struct quench_probe *probe;
    struct quench_target target;
    struct quench_recipe *pinned;
    struct quench_plan *plan; /* of that */
    int64_t budgets[SIDE_COUNT];
};

/* What a run may use changes no size. */
static enum quench_status plan_of(const struct quench_model *model,
                                  const struct quench_recipe *recipe, struct quench_plan **plan,
                                  struct quench_error *error)
{
    return quench_plan_make_for(model, recipe, (struct quench_token_count){0},
                                &(struct quench_resources){.device = "cpu"}, NULL, plan, error);
}

/* ---- Targets ---- */

/* A target for a machine says where the experts go. Without llama.cpp it takes vLLM to do that. */
static enum quench_status place_experts(const struct fit_request *request,
                                        struct quench_error *error)
{
    struct quench_target target = request->target;
    struct quench_recipe *recipe = request->pinned;
    bool split = target.card_bytes && target.ram_bytes;
    if (split && !request->model->info.expert_count)
        return FAIL_INPUT(error, "the model has no routed experts to keep in RAM: fit it to the "
                                 "card or to RAM alone");
    if (split && !recipe_text(recipe, KEY_SERVE) &&
        quench_server_takes("vllm", recipe_text(recipe, KEY_FORMAT)))
        TRY(recipe_set(recipe, KEY_SERVE, "vllm", error));
    return target.card_bytes || target.ram_bytes
               ? recipe_set(recipe, KEY_CPU_MOE, split ? "true" : NULL, error)
               : QUENCH_OK;
}

static void set_budgets(struct fit_request *request)
{
    const struct quench_plan *plan = request->plan;
    struct quench_target target = request->target;
    struct quench_serving serving = quench_plan_serving(plan);
    double ram = CARD_SHARE * (double)target.ram_bytes;
    double bytes = target.bits_per_weight * (double)plan->totals.parameters / 8;
    if (target.card_bytes)
        bytes = (double)serving.cards * (floor(CARD_SHARE * (double)target.card_bytes) -
                                         (double)(serving.card_cache_bytes + CARD_WORKING_BYTES));
    else if (target.ram_bytes)
        bytes = ram - (double)(plan->summary.serve_cache_bytes + plan->summary.adapter_bytes +
                               CARD_WORKING_BYTES);
    request->budgets[SIDE_CARDS] =
        target.bytes ? target.bytes : (int64_t)fmax(0, fmin(bytes, 0x1p61));
    request->budgets[SIDE_RAM] = target.card_bytes ? (int64_t)fmin(ram, 0x1p61) : 0;
}

static double bits_of(const struct quench_plan *plan, int64_t bytes)
{
    return 8 * (double)bytes / (double)max64(plan->totals.parameters, 1);
}

/* `load` is the least that the side needs. */
static enum quench_status refuse_small(const struct fit_request *request,
                                       const struct quench_fit *fit, enum side side, int64_t load,
                                       struct quench_error *error)
{
    const struct quench_plan *plan = request->plan;
    struct quench_target target = request->target;
    struct quench_serving serving = quench_plan_serving(plan);
    const char *pins = request->pinned->rule_count ? ", or pin fewer modules" : "";
    if (side == SIDE_RAM)
        return FAIL(error, QUENCH_NO_FIT,
                    "the routed experts need at least %s, and 90%% of that RAM is %s: give more "
                    "RAM%s%s",
                    quench_format_size(load).text, quench_format_size(request->budgets[side]).text,
                    plan->resolution.container->choose_mix ? "" : ", or use --format gguf", pins);
    const char *way_out = !target.card_bytes && !target.ram_bytes ? "ask for more"
                          : !target.card_bytes                    ? "use a shorter --context"
                          : serving.expert_bytes && !serving.cpu_moe
                              ? "use a shorter --context, more cards, or --ram for the experts"
                              : "use a shorter --context or more cards";
    if (serving.cpu_moe && target.card_bytes)
        error_set(error, QUENCH_NO_FIT, "all but the routed experts need at least %s: %s%s",
                  quench_format_size(load).text, way_out, pins);
    else
        error_set(error, QUENCH_NO_FIT,
                  "the least possible size is %s (%" PRId64 " bytes, %.2f bits per weight): %s%s",
                  quench_format_size(fit->least_bytes).text, fit->least_bytes,
                  ceil(100 * bits_of(plan, fit->least_bytes)) / 100, way_out, pins);
    if (target.card_bytes || target.ram_bytes)
        error_prefix(error,
                     "with %s of KV cache for %" PRId64 " tokens, %s is left for the weights",
                     quench_format_size(serving.cards * serving.card_cache_bytes).text,
                     plan->summary.serve_context, quench_format_size(request->budgets[side]).text);
    else
        error_prefix(error, "no recipe fits in %s", quench_format_size(fit->target_bytes).text);
    return QUENCH_NO_FIT;
}

static enum quench_status refuse_large(const struct fit_request *request,
                                       const struct quench_fit *fit, struct quench_error *error)
{
    return FAIL_INPUT(error,
                      "no recipe fills %s: the most that a fit can use is %s (%" PRId64
                      " bytes, %.2f bits per weight): ask for less, or keep modules whole with "
                      "--ignore",
                      quench_format_size(fit->target_bytes).text,
                      quench_format_size(fit->most_bytes).text, fit->most_bytes,
                      floor(100 * bits_of(request->plan, fit->most_bytes)) / 100);
}

/* ---- Fitting ---- */

static int side_count(const struct allocation *allocation, enum side side)
{
    return allocation->side_starts[side + 1] - allocation->side_starts[side];
}

static struct knapsack_item *side_bundles(const struct allocation *allocation, enum side side)
{
    return allocation->bundles + allocation->side_starts[side];
}

static int64_t side_load(const struct allocation *allocation, enum side side)
{
    return allocation->fixed_bytes[side] +
           knapsack_bytes(side_bundles(allocation, side), side_count(allocation, side));
}

static int64_t enough_of(int64_t budget)
{
    return (int64_t)ceil(LEAST_FILL * (double)budget);
}

/* Each figure is the output's size, moved by as much as the sides' loads would move. */
static void note_range(const struct fit_request *request, const struct allocation *allocation,
                       struct quench_fit *fit)
{
    fit->target_bytes = fit->least_bytes = fit->most_bytes = fit->output_bytes;
    fit->lands = fit->is_full = true;
    for (enum side side = 0; side < SIDE_COUNT; side++) {
        int64_t load = side_load(allocation, side), budget = request->budgets[side], spare = 0;
        for (int i = 0; i < side_count(allocation, side); i++) {
            const struct knapsack_item *bundle = &side_bundles(allocation, side)[i];
            int64_t chosen = bundle->options[bundle->chosen].bytes;
            fit->least_bytes -= chosen - bundle->options[0].bytes;
            spare += bundle->options[bundle->count - 1].bytes - chosen;
        }
        fit->target_bytes += budget - load;
        fit->most_bytes += spare;
        fit->lands &= load >= enough_of(budget) && load <= budget;
        fit->is_full &= load >= enough_of(budget) || !spare;
    }
}

/*
 * Each side is a knapsack of its own. The bundles' bytes need not add up to the plan's: padding
 * varies, and a pinned rule's automatic group depends on the other rules. So the plan corrects the
 * sums until the two agree.
 */
static enum quench_status converge(const struct fit_request *request, struct allocation *allocation,
                                   struct quench_fit *fit, struct quench_plan **plan,
                                   struct quench_error *error)
{
    for (int round = 0; round < MOST_ROUNDS; round++) {
        quench_recipe_free(fit->recipe);
        quench_plan_free(*plan);
        *plan = NULL;
        fit->recipe = quench_recipe_copy(request->pinned);
        for (enum side side = 0; side < SIDE_COUNT; side++) {
            int64_t budget = request->budgets[side], fixed = allocation->fixed_bytes[side];
            if (!fit->recipe ||
                (side_count(allocation, side) &&
                 !knapsack_solve(side_bundles(allocation, side), side_count(allocation, side),
                                 budget - fixed, enough_of(budget) - fixed)))
                return FAIL_MEMORY(error);
        }
        TRY(allocation_write(allocation, fit->recipe, error));
        TRY(plan_of(request->model, fit->recipe, plan, error));
        fit->output_bytes = (*plan)->summary.output_bytes;
        bool converged = true;
        for (enum side side = 0; side < SIDE_COUNT; side++) {
            int64_t load = allocation_load(*plan, allocation->to_cards, side);
            int64_t missed = load - side_load(allocation, side);
            converged &= !missed || (round >= ROUNDS_TO_CONVERGE && load <= request->budgets[side]);
            allocation->fixed_bytes[side] += missed;
        }
        if (converged)
            break;
    }
    note_range(request, allocation, fit);
    return QUENCH_OK;
}

static enum quench_status check_result(const struct fit_request *request,
                                       const struct allocation *allocation,
                                       const struct quench_plan *plan, struct quench_fit *fit,
                                       struct quench_error *error)
{
    if (quench_plan_check(plan, error) == QUENCH_BAD_INPUT)
        return QUENCH_BAD_INPUT;
    for (enum side side = 0; side < SIDE_COUNT; side++)
        if (side_load(allocation, side) > request->budgets[side])
            return refuse_small(request, fit, side, side_load(allocation, side), error);
    if (!fit->lands && fit->most_bytes <= fit->target_bytes && !request->target.card_bytes &&
        !request->target.ram_bytes)
        return refuse_large(request, fit, error);
    fit->bits_per_weight = plan->summary.bits_per_weight;
    fit->kl = quench_plan_kl(plan, request->probe, NULL);
    return allocation_annotate(fit, request->pinned, plan, request->probe, error);
}

static enum quench_status fit_for(const struct fit_request *request, const char *server,
                                  struct quench_fit *fit, struct quench_error *error)
{
    struct allocation allocation;
    struct quench_plan *plan = NULL;
    enum quench_status status = allocation_open(&allocation, request->plan, request->probe, server,
                                                request->target.card_bytes > 0, error);
    if (status == QUENCH_OK && (!allocation.bundle_count || !allocation.scheme_count))
        status = FAIL_INPUT(error, "the recipe's rules leave a fit nothing to choose: remove one");
    if (status == QUENCH_OK)
        status = converge(request, &allocation, fit, &plan, error);
    if (status == QUENCH_OK)
        status = check_result(request, &allocation, plan, fit, error);
    quench_plan_free(plan);
    allocation_free(&allocation);
    return status;
}

/* Unless a server is named, what transformers loaded it still should, if that can meet the size. */
static enum quench_status fit_pinned(struct fit_request *request, struct quench_fit *fit,
                                     struct quench_error *error)
{
    const struct quench_plan *plan = request->plan;
    const struct container *container = plan->resolution.container;
    if (container->accepts_all || container->decoded)
        return FAIL_INPUT(error,
                          "the %s format has one size for all modules, so there is nothing to fit: "
                          "use --format compressed-tensors, gguf, gptq, hqq or mlx",
                          container->name);
    set_budgets(request);
    const char *named = recipe_text(plan->recipe, KEY_SERVE);
    if (!named && qconfig_ik_scheme(&plan->resolution.qconfig))
        named = IK_LLAMA_CPP;
    if (!named && allocation_objections(plan, &plan->resolution.qconfig, "transformers") == 0) {
        enum quench_status status = fit_for(request, "transformers", fit, error);
        if (status == QUENCH_FAILED || (status == QUENCH_OK && fit->is_full))
            return status;
    }
    return fit_for(request, named, fit, error);
}

enum quench_status quench_fit(const struct quench_model *model, const struct quench_recipe *recipe,
                              const struct quench_probe *probe, struct quench_target target,
                              struct quench_fit *fit, struct quench_error *error)
{
    *fit = (struct quench_fit){0};
    if (!model->decoder)
        return FAIL_INPUT(error,
                          "a fit needs a probe, which cannot run on this model (%s): choose "
                          "schemes with --set",
                          model->info.no_forward);
    struct quench_probe *guess = probe ? NULL : sensitivity_guess(model);
    struct fit_request request = {model, probe ? probe : guess, target,
                                  .pinned = quench_recipe_copy(recipe)};
    enum quench_status status = request.probe && request.pinned ? QUENCH_OK : FAIL_MEMORY(error);
    if (status == QUENCH_OK) {
        quench_recipe_unfit(request.pinned);
        status = place_experts(&request, error);
    }
    if (status == QUENCH_OK)
        status = plan_of(model, request.pinned, &request.plan, error);
    if (status == QUENCH_OK)
        status = fit_pinned(&request, fit, error);
    if (status != QUENCH_OK) {
        quench_recipe_free(fit->recipe);
        fit->recipe = NULL;
    }
    quench_plan_free(request.plan);
    quench_recipe_free(request.pinned);
    quench_probe_free(guess);
    return status;
}
