/* quench_fit: from a target to bytes, and from bytes to the recipe with the least divergence. */
#include "engine/plan/allocation.h"

#include <inttypes.h>
#include <math.h>

#include "engine/recipe/recipe.h"

/* A fit should reach this share of its target. */
static const double LEAST_FILL = 0.99;
/* A server takes this share of a card, and needs some of that for its activations and kernels. */
static const double CARD_SHARE = 0.9;
static const int64_t CARD_WORKING_BYTES = GIB;

enum { MOST_ROUNDS = 8, ROUNDS_TO_CONVERGE = 2 };

struct fit_request {
    const struct quench_model *model;
    const struct quench_probe *probe;
    struct quench_target target;
    struct quench_recipe *pinned;
    struct quench_plan *plan; /* of that */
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

static int64_t bytes_beside_weights(const struct quench_plan *plan)
{
    return plan->summary.serve_cache_bytes + plan->summary.adapter_bytes +
           recipe_integer(plan->recipe, KEY_TENSOR_PARALLEL) * CARD_WORKING_BYTES;
}

static int64_t target_bytes(const struct quench_plan *plan, struct quench_target target)
{
    double cards = (double)recipe_integer(plan->recipe, KEY_TENSOR_PARALLEL);
    double bytes = target.card_bytes ? CARD_SHARE * cards * (double)target.card_bytes -
                                           (double)bytes_beside_weights(plan)
                                     : target.bits_per_weight * (double)plan->totals.parameters / 8;
    return target.bytes ? target.bytes : (int64_t)fmax(0, fmin(bytes, 0x1p62));
}

static double bits_of(const struct quench_plan *plan, int64_t bytes)
{
    return 8 * (double)bytes / (double)max64(plan->totals.parameters, 1);
}

static enum quench_status refuse_small(const struct fit_request *request,
                                       const struct quench_fit *fit, struct quench_error *error)
{
    const struct quench_plan *plan = request->plan;
    error_set(error, QUENCH_NO_FIT,
              "the least possible size is %s (%" PRId64 " bytes, %.2f bits per weight): %s%s",
              quench_format_size(fit->least_bytes).text, fit->least_bytes,
              ceil(100 * bits_of(plan, fit->least_bytes)) / 100,
              request->target.card_bytes ? "use a shorter --context or more cards" : "ask for more",
              request->pinned->rule_count ? ", or pin fewer modules" : "");
    if (request->target.card_bytes)
        error_prefix(error,
                     "with %s of KV cache for %" PRId64 " tokens, %s is left for the weights",
                     quench_format_size(plan->summary.serve_cache_bytes).text,
                     plan->summary.serve_context, quench_format_size(fit->target_bytes).text);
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

static void note_range(const struct allocation *allocation, struct quench_fit *fit)
{
    fit->least_bytes = fit->most_bytes = allocation->fixed_bytes;
    for (int i = 0; i < allocation->bundle_count; i++) {
        const struct knapsack_item *bundle = &allocation->bundles[i];
        fit->least_bytes += bundle->options[0].bytes;
        fit->most_bytes += bundle->options[bundle->count - 1].bytes;
    }
}

/*
 * The bundles' bytes need not add up to the plan's: padding varies, and a pinned rule's automatic
 * group depends on the other rules. So the plan corrects the sum until the two agree.
 */
static enum quench_status converge(const struct fit_request *request, struct allocation *allocation,
                                   struct quench_fit *fit, struct quench_plan **plan,
                                   struct quench_error *error)
{
    int64_t enough = (int64_t)ceil(LEAST_FILL * (double)fit->target_bytes);
    for (int round = 0; round < MOST_ROUNDS; round++) {
        quench_recipe_free(fit->recipe);
        quench_plan_free(*plan);
        *plan = NULL;
        fit->recipe = quench_recipe_copy(request->pinned);
        if (!fit->recipe || !knapsack_solve(allocation->bundles, allocation->bundle_count,
                                            fit->target_bytes - allocation->fixed_bytes,
                                            enough - allocation->fixed_bytes))
            return FAIL_MEMORY(error);
        TRY(allocation_write(allocation, fit->recipe, error));
        TRY(plan_of(request->model, fit->recipe, plan, error));
        fit->output_bytes = (*plan)->summary.output_bytes;
        int64_t fixed =
            fit->output_bytes - knapsack_bytes(allocation->bundles, allocation->bundle_count);
        bool converged = fixed == allocation->fixed_bytes ||
                         (round >= ROUNDS_TO_CONVERGE && fit->output_bytes <= fit->target_bytes);
        allocation->fixed_bytes = fixed;
        if (converged)
            break;
    }
    note_range(allocation, fit);
    fit->lands = fit->output_bytes >= enough && fit->output_bytes <= fit->target_bytes;
    return QUENCH_OK;
}

static enum quench_status check_result(const struct fit_request *request,
                                       const struct quench_plan *plan, struct quench_fit *fit,
                                       struct quench_error *error)
{
    if (quench_plan_check(plan, error) == QUENCH_BAD_INPUT)
        return QUENCH_BAD_INPUT;
    if (fit->output_bytes > fit->target_bytes)
        return refuse_small(request, fit, error);
    if (!fit->lands && fit->most_bytes <= fit->target_bytes && !request->target.card_bytes)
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
    enum quench_status status =
        allocation_open(&allocation, request->plan, request->probe, server, error);
    if (status == QUENCH_OK && (!allocation.bundle_count || !allocation.scheme_count))
        status = FAIL_INPUT(error, "the recipe's rules leave a fit nothing to choose: remove one");
    if (status == QUENCH_OK)
        status = converge(request, &allocation, fit, &plan, error);
    if (status == QUENCH_OK)
        status = check_result(request, plan, fit, error);
    quench_plan_free(plan);
    allocation_free(&allocation);
    return status;
}

/* Unless a server is named, what transformers loaded it still should, if that can meet the size. */
static enum quench_status fit_pinned(const struct fit_request *request, struct quench_fit *fit,
                                     struct quench_error *error)
{
    const struct quench_plan *plan = request->plan;
    const struct container *container = plan->resolution.container;
    if (container->accepts_all || container->decoded)
        return FAIL_INPUT(error,
                          "the %s format has one size for all modules, so there is nothing to fit: "
                          "use --format compressed-tensors, gguf, gptq or hqq",
                          container->name);
    fit->target_bytes = target_bytes(plan, request->target);
    const char *named = recipe_text(plan->recipe, KEY_SERVE);
    if (!named && allocation_objections(plan, &plan->resolution.qconfig, "transformers") == 0) {
        enum quench_status status = fit_for(request, "transformers", fit, error);
        bool is_full = fit->lands || fit->output_bytes == fit->most_bytes;
        if (status == QUENCH_FAILED || (status == QUENCH_OK && is_full))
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
    struct fit_request request = {model, probe ? probe : guess, target, quench_recipe_copy(recipe),
                                  NULL};
    enum quench_status status = request.probe && request.pinned ? QUENCH_OK : FAIL_MEMORY(error);
    if (status == QUENCH_OK) {
        quench_recipe_unfit(request.pinned);
        status = plan_of(model, request.pinned, &request.plan, error);
    }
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
