#include "engine/audit/card.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/audit/markdown.h"
#include "engine/base/memory.h"
#include "engine/base/string.h"
#include "engine/formats/repack.h"
#include "engine/recipe/serving.h"
#include "engine/text/sources.h"

enum {

    QUOTES = CARD_WORST_MODULES + 5,
    OWN_TEXT_BYTES = 2048,
    SCHEME_ROW_BYTES = 160,
};

struct error_tally {
    int count;
    double sum, largest;
};

int64_t card_room(const struct qconfig *qconfig)
{
    return OWN_TEXT_BYTES +
           (qconfig->model->checkpoint.stored ? REPACK_NOT_APPLICABLE * REPACK_SENTENCE_BYTES : 0) +
           QUOTES * (2 * LONGEST_QUOTE + 8) + 2 * (int64_t)qconfig->scheme_count * SCHEME_ROW_BYTES;
}

bool card_open(struct model_card *card, const struct doc_inputs *inputs)
{
    *card = (struct model_card){
        inputs, .tallies = NEW(struct error_tally, 2 * (int64_t)inputs->qconfig->scheme_count)};
    return card->tallies != NULL;
}

void card_add(struct model_card *card, int module, const struct quench_module_result *result)
{
    int scheme = card->inputs->qconfig->modules[module].scheme;
    struct error_tally *tally =
        &card->tallies[2 * scheme + (strcmp(result->error_kind, "output") == 0)];
    tally->count++;
    tally->sum += result->error;
    tally->largest = fmax(tally->largest, result->error);
    card->fallbacks += result->fallback != NULL;

    int at = card->worst_count;
    card->worst_count += at < CARD_WORST_MODULES;
    for (; at > 0 && card->worst[at - 1].error < result->error; at--)
        if (at < CARD_WORST_MODULES)
            card->worst[at] = card->worst[at - 1];
    if (at < CARD_WORST_MODULES) {
        card->worst[at].module = module;
        card->worst[at].error = result->error;
    }
}

static void put_quoted(struct builder *text, const char *label, const char *foreign)
{
    builder_format(text, "| %s | ", label);
    markdown_quote(text, foreign);
    builder_format(text, " |\n");
}

static void put_facts(struct builder *text, const struct doc_inputs *inputs)
{
    const struct quench_plan_summary *summary = inputs->summary;
    const struct quench_model_info *info = &inputs->qconfig->model->info;
    const char *adapter = quench_recipe_get(inputs->recipe, "adapter");
    const char *calibration = quench_recipe_get(inputs->recipe, "calib");
    builder_format(text, "# Quantized with quench " PACKAGE_VERSION "\n\n| | |\n|---|---|\n");
    if (info->source[0] != '/')
        put_quoted(text, "Source", info->source);
    put_quoted(text, "Architecture", info->architecture);
    builder_format(text, "| Source weights | %" PRId64 " parameters in %s, %s |\n",
                   info->parameters, info->type, quench_format_size(info->bytes).text);
    if (adapter)
        put_quoted(text, "Merged adapter", path_name(adapter));
    builder_format(text, "| Method | %s |\n| Format | %s |\n| Base scheme | %s |\n",
                   summary->method, summary->format, summary->scheme);
    builder_format(text, "| Weights | %s, %.3f bits per weight |\n",
                   quench_format_size(summary->output_bytes).text, summary->bits_per_weight);
    if (inputs->qconfig->fp8_cache)
        builder_format(text, "| KV cache | FP8, with calibrated scales |\n");
    if (summary->calibrated) {
        char *names = sources_names(calibration ? calibration : "quench's own", true);
        put_quoted(text, "Calibration text", names ? names : "");
        text->failed |= !names;
        free(names);
        builder_format(text, "| Calibration tokens | %" PRId64 " |\n", summary->calibration_tokens);
    }
    if (summary->adapter_bytes)
        builder_format(text, "| Correcting adapter | %s of rank %" PRId64 ", %s |\n",
                       inputs->qconfig->adapter_dora ? "DoRA" : "LoRA",
                       inputs->qconfig->adapter_rank,
                       quench_format_size(summary->adapter_bytes).text);
}

static void put_loader(void *context, const char *server, enum load_outcome outcome,
                       const char *detail)
{
    static const char *const verdicts[] = {[LOAD_WHOLE] = "yes",
                                           [LOAD_AS_SOURCE] = "no, nor its source",
                                           [LOAD_WRONG] = "no: **wrong weights**",
                                           [LOAD_STOPS] = "no"};
    builder_format(context, "| %s | %s | ", server, verdicts[outcome]);
    markdown_quote_up_to(context, detail, 3 * LONGEST_QUOTE);
    builder_format(context, " |\n");
}

static bool may_have_negative_scales(const struct doc_inputs *inputs)
{
    bool signed_scales = false;
    for (int i = 0; i < inputs->qconfig->scheme_count; i++)
        signed_scales |= inputs->qconfig->schemes[i].grid.signed_scales;
    return signed_scales && method_find(inputs->summary->method)->search_level >= SEARCH_SCALES;
}

static void put_loaders(struct builder *text, const struct doc_inputs *inputs)
{
    const char *format = inputs->summary->format;
    builder_format(text, "\n## What loads it\n\n| Loader | Loads it | Remarks |\n|---|---|---|\n");
    text->failed |= !serving_survey(inputs->qconfig, format, put_loader, text);
    if (inputs->qconfig->rotation_block)
        builder_format(text, "\n**Its " ROTATION_NEEDS ".**\n");
    if (quench_server_takes("vllm", format) && !container_find(format)->decoded &&
        may_have_negative_scales(inputs))
        builder_format(text, "\nScales may be negative. Do not set `VLLM_MARLIN_INPUT_DTYPE=int8`, "
                             "with which vLLM 0.32\nmisreads them, or else quantize with "
                             "`--positive-scales`.\n");
}

static void put_source(struct builder *text, const struct doc_inputs *inputs)
{
    struct notes notes = {0};
    repack_review(container_find(inputs->summary->format), inputs->qconfig, false, &notes);
    for (int64_t i = 0; i < notes.count; i++)
        builder_format(text, "%s- %s.\n", i ? "" : "\n## The source was already quantized\n\n",
                       notes.items[i].text);
    text->failed |= notes.failed;
    notes_free(&notes);
}

static void put_errors(struct builder *text, const struct model_card *card)
{
    const struct qconfig *qconfig = card->inputs->qconfig;
    builder_format(
        text, "\n## Measured error\n\nA module's error is its squared error relative to the "
              "original, on its weights or on\n"
              "its outputs over the calibration tokens. No adapter's correction is counted.\n\n"
              "| Scheme | Measured on | Modules | Mean | Largest |\n|---|---|--:|--:|--:|\n");
    for (int i = 0; i < 2 * qconfig->scheme_count; i++) {
        const struct error_tally *tally = &card->tallies[i];
        if (tally->count)
            builder_format(text, "| %s | %s | %d | %.3g | %.3g |\n", qconfig->schemes[i / 2].name,
                           i % 2 ? "outputs" : "weights", tally->count, tally->sum / tally->count,
                           tally->largest);
    }
    builder_format(text, "\n| Worst modules | Error |\n|---|--:|\n");
    for (int i = 0; i < card->worst_count; i++) {
        builder_format(text, "| ");
        markdown_quote(text, qconfig->model->modules[card->worst[i].module].about.name);
        builder_format(text, " | %.3g |\n", card->worst[i].error);
    }
    if (card->fallbacks)
        builder_format(text, "\nModules that needed a fallback: %d.\n", card->fallbacks);
}

char *card_finish(struct model_card *card, bool embedded)
{
    struct builder text = {0};
    const char *const *names = embedded ? DOC_KEYS : DOC_FILES;
    put_facts(&text, card->inputs);
    put_loaders(&text, card->inputs);
    put_source(&text, card->inputs);
    if (card->worst_count)
        put_errors(&text, card);
    builder_format(&text,
                   "\n## Checking it\n\n`%s` holds the recipe, and `%s` the checksums that\n"
                   "`quench verify` checks. This card is sealed with the weights, so it holds no\n"
                   "later results: `quench eval` measures perplexity and KL divergence, and\n"
                   "`quench card` puts them into a README.md.\n",
                   names[DOC_RECIPE], names[DOC_MANIFEST]);
    free(card->tallies);
    card->tallies = NULL;
    return builder_finish(&text);
}
