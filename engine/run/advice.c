#include "engine/run/advice.h"

#include <inttypes.h>
#include <stdio.h>

#include "engine/pipeline/peak.h"
#include "engine/run/commit.h"

/* An error of 1 is that of storing zeros. Even 2 bits without data stay far below this. */
static const double RUINOUS_ERROR = 0.9;

struct problems {
    int fallbacks, ruined;
    char first_ruined[128];
};

static enum quench_status count_problems(void *context, const struct module_record *record,
                                         const char *output, struct quench_error *error)
{
    (void)output, (void)error;
    struct problems *problems = context;
    problems->fallbacks += record->result.fallback != NULL;
    if (record->result.error >= RUINOUS_ERROR && !problems->ruined++)
        snprintf(problems->first_ruined, sizeof problems->first_ruined, "%s", record->result.name);
    return QUENCH_OK;
}

static enum quench_status advise_on_modules(struct run_context *ctx, struct quench_error *error)
{
    struct problems problems = {0};
    char text[384];
    TRY(store_visit_modules(ctx->store, ctx->run.id, count_problems, &problems, error));
    if (problems.fallbacks) {
        snprintf(text, sizeof text,
                 "%d modules needed a fallback, which 'quench show %" PRId64
                 "' lists; more calibration text usually helps",
                 problems.fallbacks, ctx->run.id);
        TRY(commit_warning(ctx, text, error));
    }
    if (!problems.ruined)
        return QUENCH_OK;
    snprintf(text, sizeof text,
             "almost nothing is left of %s (%d such modules in all), as when weights are too small "
             "for fp16 scales: keep them with --ignore, or choose another format or scheme",
             problems.first_ruined, problems.ruined);
    return commit_warning(ctx, text, error);
}

static enum quench_status advise_on_activations(struct run_context *ctx, struct quench_error *error)
{
    struct quench_run_detail *detail;
    struct quench_similarity worst = {0};
    TRY(quench_store_run(ctx->store, ctx->run.id, &detail, error));
    for (int i = 0; i < detail->similarity_count; i++)
        if (detail->similarities[i].peak > worst.peak)
            worst = detail->similarities[i];
    quench_run_detail_free(detail);
    /* Other text may well reach twice what the calibration's did. */
    if (worst.peak < F16_LARGEST / 2)
        return QUENCH_OK;
    char text[256];
    snprintf(text, sizeof text,
             "activations reach %.6g in layer %d, and fp16 ends at 65504: run this model in bf16 "
             "or fp32, since fp16 %s give NaN",
             worst.peak, worst.layer, worst.peak > F16_LARGEST ? "will" : "may");
    return commit_warning(ctx, text, error);
}

enum quench_status advice_give(struct run_context *ctx, struct quench_error *error)
{
    TRY(advise_on_modules(ctx, error));
    return ctx->conversion.calibrated ? advise_on_activations(ctx, error) : QUENCH_OK;
}
