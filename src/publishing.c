#include "src/publishing.h"

#include <stdlib.h>

#include "src/eval_report.h"
#include "src/progress.h"
#include "src/text.h"

enum quench_status publish_card(struct call *call, const struct quench_model_card_request *request,
                                json_t **report)
{
    struct quench_model_card *card;
    TRY(quench_model_card_write(call->store, request, &card, &call->error));
    for (int i = 0; i < card->warning_count; i++)
        progress_warn(card->warnings[i]);
    json_decref(*report);
    *report = json_object();
    json_add(report, "card", json_text(card->path));
    JSON_ADD(*report, card, output_count, json_integer);
    JSON_ADD(*report, card, upload, json_text);
    if (!call->json) {
        printf("Wrote %s, for %s. To upload:\n  ", SAFE(card->path),
               words_plural(card->output_count, "output").text);
        for (const char *at = card->upload; *at; at++) /* too long for SAFE */
            putchar((unsigned char)*at < ' ' ? '?' : *at);
        putchar('\n');
    }
    quench_model_card_free(card);
    return QUENCH_OK;
}

static enum quench_status evaluate(struct call *call, const struct quench_eval_request *request,
                                   const struct quench_resources *resources)
{
    struct quench_evaluations results;
    progress_say("evaluating %s", words_plural(request->output_count, "output").text);
    enum quench_status status = eval_carry_out(call, request, resources, &results);
    for (int i = 0; status == QUENCH_OK && !call->json && i < results.count;
         i += request->output_count) {
        status = evaluations_print(call, request, results.items + i);
        putchar('\n');
    }
    free(results.items);
    return status;
}

/* An evaluation that fails still leaves a card, with the figures that there are. */
enum quench_status publish_ladder(struct call *call, const struct quench_ladder *ladder,
                                  json_t **report)
{
    enum quench_status status =
        ladder->eval.output_count ? evaluate(call, &ladder->eval, &ladder->resources) : QUENCH_OK;
    struct quench_error failure = call->error;
    if (status == QUENCH_STOPPED)
        return FAIL(call, status, "%s: `quench resume %lld` starts it again", failure.message,
                    (long long)ladder->card.runs[0]);
    TRY(publish_card(call, &ladder->card, report));
    call->error = failure;
    return status;
}
