/* A plan's KL divergence, as a probe predicts it. */
#include <math.h>

#include "engine/plan/plan.h"
#include "engine/probe/sensitivity.h"

enum { REMEMBERED_SCHEMES = 64 };

bool plan_keeps_codes(const struct quench_plan *plan, int module, const struct scheme *scheme)
{
    return !plan->resolution.qconfig.rotation_block &&
           repack_fate(plan->resolution.container, plan->model, module, scheme) <
               REPACK_ROUNDED_AGAIN;
}

double quench_plan_kl(const struct quench_plan *plan, const struct quench_probe *probe,
                      double *parts)
{
    const struct qconfig *qconfig = &plan->resolution.qconfig;
    struct {
        const struct scheme *scheme;
        struct treatment treatment;
    } known[REMEMBERED_SCHEMES] = {0}, *slot;
    double sum = 0;
    for (int i = 0; i < plan->model->info.module_count; i++) {
        int owner = i == plan->resolution.shared_head ? plan->model->decoder->embedding : i;
        const struct scheme *scheme = qconfig_scheme(qconfig, owner);
        double part = 0;
        if (scheme && !plan_keeps_codes(plan, owner, scheme)) {
            slot = &known[(scheme - qconfig->schemes) % REMEMBERED_SCHEMES];
            if (slot->scheme != scheme)
                slot->treatment = treatment_of(scheme, plan->resolution.method);
            slot->scheme = scheme;
            part = sensitivity_divergence(probe, i, &slot->treatment);
        }
        sum += part;
        if (parts)
            parts[i] = part;
    }
    return plan->conversion.writes_squares ? NAN : sum;
}

double quench_plan_sensitivity(const struct quench_plan *plan, const struct quench_probe *probe,
                               int module)
{
    struct treatment treatment = treatment_of_reference(plan->resolution.method);
    return sensitivity_divergence(probe, module, &treatment);
}
